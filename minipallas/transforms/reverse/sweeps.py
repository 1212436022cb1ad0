"""The forward sweep, which computes again what the backward pass through a region needs.

The backward pass through a region starts with a sweep of it. The sweep runs all of the region, and
*owns* the memories that the region allocates: what nested ops read from them goes onto tapes, as
do the carries of the region's own loops. So later sweeps of the nested regions need nothing else:
they take from the tapes what was read, and skip the writes. The memories that outlive a step are
owned by the *replay*, a sweep that runs through all the steps which depend on each other.

Everything is recorded. `pruning.py` then removes the tapes that nothing reads.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

import numpy as np
from jax import lax

from ...lowering.analysis.footprints import Footprints
from ...lowering.analysis.integers import counter_facts
from ...lowering.ir import (
    AccessOp,
    AddUpdateOp,
    AllocOp,
    ForOp,
    LoadOp,
    LoopOp,
    Op,
    RefType,
    Region,
    Value,
    ViewOp,
)
from ...lowering.ir.indexing import Access
from ...lowering.rewriter import Rewriter
from .adjoints import Place, fill_with_zeros, rebased
from .custom import RuleKeeper, has_own_rule, in_its_grid, masks_of
from .padding.gates import lenient_gate
from .pullbacks import forward_pass
from .tapes import MOST_BYTES, Iteration, Tape, most_iterations, size_in_bytes

# Stands for the state of a TPU's generator, which is treated as a memory.
GENERATOR = Value(RefType((), np.dtype(np.int32)), name="the generator")


def memory_used(op: Op) -> Value | None:
    """The buffer or allocation that `op` reads or writes."""
    if op.name in ("prng_seed", "prng_random_bits"):
        return GENERATOR
    return op.ref.root if isinstance(op, AccessOp) else None


def seeds_first(region: Region) -> bool:
    """Whether `region` always seeds the generator before it draws from it."""
    first = next((op for op in region.walk() if memory_used(op) is GENERATOR), None)
    return first is not None and first.name == "prng_seed" and first in region.ops


def _loads_of_settled_memory(region: Region) -> Iterator[Op]:
    """The loads from an allocation that nothing writes any more. They need no tape."""
    settled = {op.result for op in region.ops if isinstance(op, AllocOp)}
    for op in reversed(region.ops):
        alone = Region((), [op], ())
        settled -= alone.refs_written() if settled else set()
        for inner in alone.walk() if settled else ():
            if isinstance(inner, LoadOp) and inner.ref.root in settled:
                yield inner
        for inner_region in op.regions:
            yield from _loads_of_settled_memory(inner_region)


class Sweeper(Rewriter, RuleKeeper):
    """Builds sweeps of a kernel's regions.

    Args:
        active: the values and memories that need a cotangent.
        unset: the refs that may be read before they are written.

    Attributes:
        tapes: all that were made, by their refs. Those of the replay have no `alloc`.
        iterations: those of the loops around the op at hand, the outermost first.
    """

    def __init__(self, footprints: Footprints, unset: set[Value], active: set[Value]) -> None:
        super().__init__(footprints.kernel)
        self.kernel_name, self.forms = self.kernel.name, footprints.forms
        self.order, self._unset, self._active = 1, unset, active
        self.tapes: dict[Value, Tape] = {}
        self.iterations: list[Iteration] = []
        written = footprints.written
        self._lasting = {ref for ref, memory in footprints.memory.items() if memory in written}
        self._constant = footprints.memory.keys() - self._lasting
        self._settled = set(_loads_of_settled_memory(self.kernel.body))
        self._tape_of: dict[Value, Tape] = {}
        # Of the sweep that is under way: its ops, and how many loops are around it.
        self._ops, self._first_iteration = self.ops, 0
        self._owned: set[Value] = set()
        self._real: set[Value] = set()
        self._is_replay = False

    def replay(self) -> Region:
        """One step of the replay."""
        owned = self._lasting if seeds_first(self.kernel.body) else {*self._lasting, GENERATOR}
        with self.region() as step:
            self.start_sweep(owned, is_replay=True)
            self._real.add(GENERATOR)
            self.rewrite_ops(self.kernel.body.ops)
        return step

    def sweep(self, region: Region) -> None:
        """Appends the sweep of a region whose arguments are mapped."""
        owned = {op.result for op in region.ops if isinstance(op, AllocOp)}
        if region is self.kernel.body and seeds_first(region):
            owned.add(GENERATOR)
        self.start_sweep(owned)
        self.rewrite_ops(region.ops)

    def start_sweep(self, owned: set[Value], is_replay: bool = False) -> None:
        self._ops, self._first_iteration = self.ops, len(self.iterations)
        self._owned, self._real, self._is_replay = owned, set(owned), is_replay

    @contextlib.contextmanager
    def in_iteration(self, loop: ForOp, counter: Value) -> Iterator[None]:
        """The scope of a `for`'s body, in the iteration where its counter has this value."""
        self.mapping[loop.counter] = counter
        number = self.convert(self.apply(lax.sub, counter, *self.lookup([loop.lower])), np.int32)
        most = most_iterations(self.forms, loop)
        if most is not None and most < 2**31:
            number = self.apply(lax.clamp, 0, number, most - 1)  # It only tells the analyses.
        self.iterations.append(Iteration(number, most))
        yield
        self.iterations.pop()

    def carry_tapes(self, loop: ForOp) -> list[Tape] | None:
        """The tapes of a loop's carries, if the last sweep of its region could fill them."""
        tapes = [self._tape_of.get(arg) for arg in loop.carried]
        return [tape for tape in tapes if tape] if all(tapes) else None

    def new_tape(self, value: Value, limits: Sequence[int | None], source: Op) -> Tape:
        """Allocates a tape where the sweep has got to in its own region."""
        tape = Tape.of(value, limits, source)
        self.tapes[tape.ref] = tape
        if not self._is_replay:
            tape.ref.producer = Op.make("alloc", (), (tape.ref,), {}, location=source.location)
            self._ops.append(tape.ref.producer)
        return tape

    def rewrite_op(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        memory = memory_used(op)
        if isinstance(op, ViewOp):  # Each access makes its own.
            return op.results
        if isinstance(op, AllocOp):
            self._real.add(op.result)
            (ref,) = self.copy(op, operands)
            if op.result in self._unset:
                fill_with_zeros(self, ref)
            return [ref]
        if isinstance(op, LoopOp):
            return self._loop(op, operands)
        if has_own_rule(op):
            return self._function(op.with_values(operands, op.results), op.operands)
        if memory is None:
            return self.copy(op, operands)
        if op in self._settled:
            return self._use(op, operands, memory)
        if memory not in self._real and memory not in self._constant:
            return [self._tape_of[x].recall(self, self.iterations) for x in op.results]
        results = self._use(op, operands, memory)
        if memory in self._owned and (self._is_replay or self.ops is not self._ops):
            limits = [each.most for each in self.iterations[self._first_iteration :]]
            for old, new in zip(op.results, results):
                self._tape_of[old] = self.new_tape(old, limits, op)
                self._tape_of[old].record(self, self.iterations, new)
        return results

    def _function(self, op: Op, old_operands: Sequence[Value]) -> Sequence[Value]:
        """As in plain JAX, a function that is differentiated gets its value from its rule.

        Its masks become marks on its operands, which a second derivative can see.
        """
        operands = [
            self.apply(lenient_gate, value, mask, is_source=True) if mask else value
            for value, mask in zip(op.operands, masks_of(op)[0])
        ]
        varied = [n for n, operand in enumerate(old_operands) if operand in self._active]
        with in_its_grid(self, op):
            return self.splice(forward_pass(op, varied), operands)

    def _use(self, op: Op, operands: list[Value], memory: Value) -> Sequence[Value]:
        if memory is GENERATOR:
            return self.copy(op, operands)
        (root,) = self.lookup([memory])
        if isinstance(op, AddUpdateOp):
            Place(self, self.forms, op, root).add(*Access.unpack(operands, op.params).values)
            return ()
        return self.copy(op, [rebased(self, op.operand, root), *operands[1:]])

    def _loop(self, op: LoopOp, operands: list[Value]) -> Sequence[Value]:
        if not isinstance(op, ForOp):
            self.iterations.append(Iteration(self.constant(0, np.int32), None))
            results = self.copy(op, operands)
            self.iterations.pop()
            return results
        carried, most = op.carried, most_iterations(self.forms, op)
        is_own = self.ops is self._ops and not self._is_replay
        if is_own and most is not None and most * size_in_bytes(carried) <= MOST_BYTES:
            self._tape_of.update((x, self.new_tape(x, [most], op)) for x in carried)
        else:
            is_own = False
        counter, *carry = map(self.like, op.body.args)
        counter.facts = counter_facts(*operands[:2])
        with self.region([counter, *carry]) as body, self.in_iteration(op, counter):
            for old, new in zip(carried, carry if is_own else ()):
                self._tape_of[old].record(self, self.iterations, new)
            body.results = tuple(self.one_iteration(op, carry))
        return self.copy(op, operands, regions=(body,))

    def one_iteration(self, loop: ForOp, carry: Sequence[Value]) -> list[Value]:
        """Appends the body of a `for`, as a part of the sweep that is under way."""
        body = loop.body
        self.mapping.update(zip(body.args[1:], carry))
        self.rewrite_ops(body.ops)
        return self.lookup(body.results)
