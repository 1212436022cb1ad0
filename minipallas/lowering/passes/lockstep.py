"""Runs the programs that meet at a `subcore_barrier` in turns, from one barrier to the next.

Those programs are the steps of the grid's last axis. Run one after another to the end, the first
would wait for ever. So that axis gets a single step, and each stretch of code between two barriers
becomes a loop over the programs. What a program keeps across a barrier, be it a value or a ref,
goes into its own row of a ref that has a row for each.

A loop or a branch that holds a barrier runs once for all programs, which must therefore agree on
its course. That is checked as the kernel runs.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence

import jax.numpy as jnp
import numpy as np
from jax import lax

from ..importer.indexers import as_ref, select
from ..ir import (
    AllocOp,
    BarrierSemaphoreOp,
    ChoiceOp,
    ConstantOp,
    ForOp,
    IndexedOp,
    Kernel,
    LoopOp,
    Op,
    ProgramIdOp,
    RefIndexOp,
    RefType,
    Region,
    SubcoreBarrierOp,
    Value,
    ViewOp,
    WhileOp,
)
from ..ir.indexing import Access, Index, Point, Range
from ..rewriter import Rewriter
from .order.guards import forbid

_DISAGREEMENT = (
    "the subcores of a core disagree on a loop or a branch that holds a subcore_barrier. "
    "Move the barrier out of it"
)


def run_in_lockstep(kernel: Kernel, marks: bool = False) -> Kernel:
    """With `marks`, the barriers stay and each turn is marked, for a pass that looks for races."""
    *outer, last = kernel.grid
    return _Lockstep(kernel, marks).run().replace(grid=(*outer, dataclasses.replace(last, size=1)))


def _within(ops: Sequence[Op]) -> Iterator[Op]:
    for op in ops:
        yield op
        for region in op.regions:
            yield from region.walk()


def _holds_a_barrier(op: Op) -> bool:
    return any(isinstance(x, SubcoreBarrierOp) for x in _within([op]))


def _uses(ops: Sequence[Op]) -> list[Value]:
    """The values that some ops use, at any depth, in a fixed order."""
    used = (
        value
        for op in _within(ops)
        for value in (*op.operands, *(x for region in op.regions for x in region.results))
    )
    return list(dict.fromkeys(used))


def _is_repeatable(op: Op) -> bool:
    """Whether an op is better made again in each stretch that needs it than kept."""
    return isinstance(op, ConstantOp | ProgramIdOp | ViewOp | BarrierSemaphoreOp)


class _Lockstep(Rewriter):
    """`_rows` has the ref with a row for each program, for each value or ref that is kept."""

    def __init__(self, kernel: Kernel, marks: bool) -> None:
        super().__init__(kernel)
        self._marks = marks
        self._axis, self._count = len(kernel.grid) - 1, kernel.grid[-1].size or 0
        self._rows: dict[Value, Value] = {}
        self._repeated: set[Op] = set()
        self._program: Value | None = None

    def run(self) -> Kernel:
        with self.region() as body:
            self._share(self.kernel.body, ())
        return self.kernel.replace(body=body)

    # The code that runs once for all programs

    def _share(self, region: Region, result_rows: Sequence[Value]) -> None:
        """Appends a region that all programs go through together. Its results go to those rows."""
        stretch: list[Op] = []
        self._repeated.update(filter(_is_repeatable, region.ops))
        for position, op in enumerate(region.ops):
            self.location = op.location
            if isinstance(op, AllocOp) and op.result.space == "vmem_shared":
                self.rewrite_ops([op])
            elif isinstance(op, AllocOp):
                self._rows[op.result] = self._new_rows(op.result)
            elif _holds_a_barrier(op):
                later = self._needed([*_uses(region.ops[position:]), *region.results])
                kept = [x for each in stretch for x in each.results if x in later]
                self._rows.update((x, self._new_rows(x)) for x in kept)
                self._take_turns(stretch, kept, [self._rows[x] for x in kept])
                self._share_op(op)
                stretch = []
            else:
                stretch.append(op)
        self._take_turns(stretch, region.results, result_rows)

    def _needed(self, used: list[Value]) -> set[Value]:
        """The values that must be kept so that `used` can be had again."""
        found = set()
        while used:
            value = used.pop()
            if value.producer in self._repeated:
                used += value.producer.operands
            else:
                found.add(value)
        return found

    def _share_op(self, op: Op) -> None:
        if isinstance(op, SubcoreBarrierOp):
            if self._marks:
                self.copy(op, ())
            return
        rows = list(map(self._new_rows, op.results))
        assert isinstance(op, LoopOp | ChoiceOp)
        operands = [] if isinstance(op, WhileOp) else list(map(self._agreed, op.deciders))
        if isinstance(op, LoopOp):
            self._take_turns([], op.carry, rows)
            for region in op.regions:
                self._rows.update(zip(op.carry_in(region), rows))
        regions = []
        for region in op.regions:
            counters = [self.like(op.counter)] if isinstance(op, ForOp) else []
            self.mapping.update(zip(region.args, counters))
            with self.region(counters) as new:
                if isinstance(op, WhileOp) and region is op.condition:
                    flags = self._new_rows(region.results[0])
                    self._share(region, [flags])
                    new.results = (self._common_element(flags),)
                else:
                    self._share(region, rows)
            regions.append(new)
        self.location = op.location
        self.add(op.name, operands, (), op.params, regions=regions)
        self._rows.update(zip(op.results, rows))

    def _agreed(self, decider: Value) -> Value:
        """A scalar that must be the same in every program."""
        if isinstance(decider.producer, ConstantOp):
            return self.copy(decider.producer, ())[0]
        rows = self._new_rows(decider)
        self._take_turns([], [decider], [rows])
        return self._common_element(rows)

    def _common_element(self, rows: Value) -> Value:
        first, every = self.load(Access(rows, Index((Point(0),)))), self.load(Access.whole(rows))
        differs = self.apply(lambda x, y: jnp.any(lax.ne(x, y)), every, first)
        forbid(self, differs, _DISAGREEMENT, self.location)
        return first

    def _new_rows(self, value: Value) -> Value:
        space = value.space if value.is_ref else "default"
        (rows,) = self.add("alloc", (), [RefType((self._count, *value.shape), value.dtype, space)])
        rows.name = value.name or "a value that is kept across a barrier"
        return rows

    # The code of one program

    def _take_turns(self, ops: list[Op], results: Sequence[Value], rows: Sequence[Value]) -> None:
        """Appends a loop in which each program runs `ops`, and then stores its `results`."""
        if not ops and not results:
            return
        outer, own = dict(self.mapping), {x for op in ops for x in op.results}
        with self.counting(self.constant(self._count, np.int32)) as self._program:
            for value in (*_uses(ops), *results):
                if value not in own:
                    self._recall(value)
            if self._marks and ops:
                self.add("subcore_turn", [self._program], ())
            self.rewrite_ops(ops)
            for value, row in zip(self.lookup(results), rows):
                self.store(self._own_row(row), value)
        self.mapping = outer

    def _recall(self, value: Value) -> None:
        """Makes a value of an earlier stretch available in this one."""
        if value in self.mapping:
            return
        if value in self._rows:
            row = self._own_row(self._rows[value])
            self.mapping[value] = as_ref(self, row) if value.is_ref else self.load(row)
        elif value.producer in self._repeated:
            for operand in value.producer.operands:
                self._recall(operand)
            self.rewrite_ops([value.producer])

    def rewrite_op(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        if isinstance(op, ProgramIdOp) and op.axis == self._axis:
            assert self._program is not None
            return [self._program]
        if isinstance(op, IndexedOp) and isinstance(operands[0].producer, RefIndexOp):
            access = Access.unpack(operands, op.params)
            merged = select(self, access.ref, access.index)
            operands, params = access.replace(ref=merged.ref, index=merged.index).pack()
            return self.copy(op, operands, params={**op.params, **params})
        return self.copy(op, operands)

    def _own_row(self, rows: Value) -> Access:
        assert self._program is not None
        return Access(rows, Index((Point(self._program), *(Range(0, n) for n in rows.shape[1:]))))
