"""Rewrites the loops that cannot be gone through backwards as they are."""

from __future__ import annotations

import collections
from collections.abc import Sequence

import numpy as np
from jax import lax

from ...lowering.analysis.footprints import Footprints
from ...lowering.analysis.forms import Forms
from ...lowering.importer.control import counted_loop
from ...lowering.importer.memory import read_whole, write_whole
from ...lowering.ir import (
    AccessOp,
    ForOp,
    Kernel,
    LoadOp,
    Op,
    RefType,
    Region,
    Value,
    ViewOp,
    WhileOp,
)
from ...lowering.rewriter import Rewriter, drop_dead_code
from .adjoints import rebased
from .tapes import MOST_BYTES, most_iterations, size_in_bytes


def with_reversible_loops(kernel: Kernel) -> Kernel | None:
    """Gives None if it finds nothing to change.

    A `while` that writes nothing runs once to count its iterations, and then as a `for`. A `for`
    that is too long for a tape of what it loads gets that memory as a carry, which is computed
    again from checkpoints like any other.
    """
    counter = _Counter(kernel)
    carrier = _Carrier(counter.run())
    mended = drop_dead_code(carrier.run())
    return mended if counter.has_changed or carrier.has_changed else None


class _Counter(Rewriter):
    has_changed = False

    def rewrite_op(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        if not isinstance(op, WhileOp) or op.effectful:
            return self.copy(op, operands)
        self.has_changed = True
        zero, regions = self.constant(0, np.int32), []
        for old in op.regions:
            count, *carry = args = [Value(zero.type), *map(self.like, old.args)]
            with self.region(args) as new:
                more = [self.apply(lax.add, count, 1)] if old is op.body else []
                new.results = (*more, *self._inlined(old, carry))
            regions.append(new)
        start = [zero, *operands]
        count, *_ = self.add("while", start, [x.type for x in start], regions=regions)
        return counted_loop(self, zero, count, operands, lambda _, xs: self._inlined(op.body, xs))

    def _inlined(self, region: Region, args: Sequence[Value]) -> list[Value]:
        self.mapping.update(zip(region.args, args))
        self.rewrite_ops(region.ops)
        return self.lookup(region.results)


class _Carrier(Rewriter):
    has_changed = False

    def __init__(self, kernel: Kernel) -> None:
        super().__init__(kernel)
        footprints = Footprints(kernel)
        self._carried: dict[Op, dict[Value, None]] = collections.defaultdict(dict)
        for memory in footprints.written:
            uses = footprints.of(memory)
            for use in uses if len({use.ref for use in uses}) == 1 else ():
                if isinstance(use.op, LoadOp):
                    self._note_load(footprints.forms, use.op, [x.op for x in use.place.loops])

    def _note_load(self, forms: Forms, load: LoadOp, loops: list[Op]) -> None:
        ref, size = load.ref.root, size_in_bytes(load.results)
        for loop in reversed(loops):
            if not isinstance(loop, ForOp) or any(ref in op.results for op in loop.body.walk()):
                return
            size *= most_iterations(forms, loop) or 1
            if size > MOST_BYTES and size_in_bytes([ref]) <= MOST_BYTES:
                self._carried[loop][ref] = None

    def rewrite_op(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        if isinstance(op, ViewOp):  # Each access makes its own.
            return op.results
        if isinstance(op, AccessOp):
            view = rebased(self, op.ref, *self.lookup([op.ref.root]))
            return self.copy(op, [view, *operands[1:]])
        if not isinstance(op, ForOp) or op not in self._carried:
            return self.copy(op, operands)
        self.has_changed, refs, count = True, list(self._carried[op]), len(op.results)
        outer = self.lookup(refs)

        def body(counter: Value, carry: Sequence[Value]) -> Sequence[Value]:
            self.mapping.update(zip(op.body.args, [counter, *carry]))
            own = self._allocated(refs)
            for ref, contents in zip(own, carry[count:]):
                write_whole(self, ref, contents)
            self.rewrite_ops(op.body.ops)
            return [*self.lookup(op.body.results), *(read_whole(self, ref) for ref in own)]

        carry = [*operands[2:], *(read_whole(self, ref) for ref in outer)]
        results = counted_loop(self, operands[0], operands[1], carry, body)
        self.mapping.update(zip(refs, outer))
        for old, ref, contents in zip(refs, outer, results[count:]):
            if old in op.body.refs_written():
                write_whole(self, ref, contents)
        return results[:count]

    def _allocated(self, refs: Sequence[Value]) -> list[Value]:
        for old in refs:
            (ref,) = self.add("alloc", (), [RefType(old.shape, old.dtype)])
            ref.name, self.mapping[old] = old.name, ref
        return self.lookup(refs)
