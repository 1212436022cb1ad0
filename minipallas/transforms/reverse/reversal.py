"""The backward pass through one step of the grid."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from ...core.errors import MinipallasError
from ...lowering.analysis.footprints import Footprints
from ...lowering.analysis.integers import bounds_of
from ...lowering.failures import failure_summary
from ...lowering.importer.control import counted_loop
from ...lowering.ir import (
    AccessOp,
    AddUpdateOp,
    AllocOp,
    CondOp,
    ForOp,
    LoadOp,
    Op,
    RefBitcastOp,
    RefPadOp,
    RefType,
    Region,
    StoreOp,
    Trait,
    Value,
    WhileOp,
)
from .adjoints import Place, fill_with_zeros
from .checkpoints import Stretch, Stretches, row_in_stretch
from .custom import custom_of, in_its_grid
from .flow import Flow
from .padding.own_rules import on_real_elements
from .pullbacks import pullback
from .refusals import CUSTOM_VJP, refusal
from .sweeps import Sweeper
from .tapes import Iteration, Tape, most_iterations

Cotangents = dict[Value, Value]


def adjoint_type(ref: Value) -> RefType:
    """Sums are kept in at least 32 bits."""
    return RefType(
        ref.shape, np.dtype(np.float32) if ref.dtype.itemsize < 4 else ref.dtype, ref.space
    )


class Adjoint(NamedTuple):
    """The ref that holds the cotangent of each element of a memory.

    Attributes:
        sums: whether an element may get several terms. If not, a load's cotangent is just stored.
        changes: whether a store to the memory clears it. If not, nothing would read the zeros.
    """

    ref: Value
    sums: bool = True
    changes: bool = True


class Reverser(Sweeper):
    """Builds a step's replay and its backward pass.

    Args:
        active: the values and memories that need a cotangent.
        adjoints: for the ref of each active buffer, its adjoint.
    """

    def __init__(
        self,
        footprints: Footprints,
        flow: Flow,
        active: set[Value],
        adjoints: Mapping[Value, Adjoint],
    ) -> None:
        super().__init__(footprints, flow.unset, active)
        self._footprints, self._adjoints = footprints, dict(adjoints)
        self._sparse: set[Value] = set()

    def step_back(self) -> Region:
        with self.region() as step:
            self._reverse(self.kernel.body, {})
        return step

    def _reverse(self, region: Region, cotangents: Cotangents) -> None:
        """Takes `cotangents` from those of the region's results to those of what it is given."""
        for op in region.ops:
            if isinstance(op, AllocOp) and op.result in self._active:
                self.location = op.location
                (ref,) = self.add("alloc", (), [adjoint_type(op.result)])
                ref.name, self._adjoints[op.result] = f"cotangent of {op.result.name}", Adjoint(ref)
                if self._is_sparsely_used(op.result):
                    self._sparse.add(op.result)
                else:
                    fill_with_zeros(self, ref)
        self.sweep(region)
        for op in reversed(region.ops):
            given = [cotangents.pop(result, None) for result in op.results]
            self.location = op.location
            if isinstance(op, AccessOp):
                self._access(op, given, cotangents)
            elif op.regions and (any(given) or self._writes_active_memory(op)):
                self._control_flow(op, given, cotangents)
            elif any(given):
                self._value(op, given, cotangents)

    def _is_sparsely_used(self, memory: Value) -> bool:
        """Whether all that is read of it has been stored, and that is less than half of it."""
        stored = 0
        for use in self._footprints.of(memory):
            if isinstance(use.op, StoreOp):
                loops = (x.op for x in use.place.loops)
                counts = (isinstance(x, ForOp) and most_iterations(self.forms, x) for x in loops)
                stored += use.op.value.size * math.prod(n or memory.size for n in counts)
        return memory not in self._unset and 2 * stored < memory.size

    def _use(self, op: Op, operands: list[Value], memory: Value) -> Sequence[Value]:
        """The sweep clears just those parts of a sparse memory's adjoint that will be used."""
        if isinstance(op, StoreOp) and memory in self._sparse & self._owned:
            Place(self, self.forms, op, self._adjoints[memory].ref).clear()
        return super()._use(op, operands, memory)

    def _add(self, cotangents: Cotangents, value: Value, term: Value) -> None:
        if value in self._active and term.constant != 0:
            term, total = self.convert(term, value.dtype), cotangents.get(value)
            cotangents[value] = term if total is None else self.apply(lax.add, total, term)

    def _or_zeros(self, cotangent: Value | None, value: Value) -> Value:
        return cotangent or self.full(value.shape, 0, value.dtype)

    # Values

    def _value(self, op: Op, given: Sequence[Value | None], cotangents: Cotangents) -> None:
        varied = [n for n, operand in enumerate(op.operands) if operand in self._active]
        seeds = {n: cotangent for n, cotangent in enumerate(given) if cotangent}
        try:
            traced = pullback(op, varied, list(seeds))
        except (NotImplementedError, ValueError, TypeError) as failure:
            if isinstance(failure, MinipallasError):
                raise
            raise self._no_derivative(op, failure) from None
        operands = self.lookup(op.operands)
        op_now = op.with_values(operands, op.results)
        with self.region() as region, in_its_grid(self, op_now):
            region.results = tuple(self.splice(traced, [*operands, *seeds.values()]))
        if (custom := custom_of(op)) and custom.masked:
            region = on_real_elements(self.kernel, op_now, region, seeds, varied)
        self.ops += region.ops
        for position, term in zip(varied, region.results):
            self._add(cotangents, op.operands[position], term)

    def _no_derivative(self, op: Op, failure: Exception) -> MinipallasError:
        custom = custom_of(op)
        what = f"the rule of a {custom.name}" if custom else op.describe()
        return refusal(
            self.kernel.name,
            f"differentiating {what} {failure_summary(failure)}",
            op.location,
            "Put the op in a function with a jax.custom_jvp or jax.custom_vjp, or give it "
            "lax.stop_gradient of its operand.",
        )

    # Memory

    def _writes_active_memory(self, op: Op) -> bool:
        inner = (x for region in op.regions for x in region.walk())
        writes = (x for x in inner if isinstance(x, AccessOp) and not isinstance(x, LoadOp))
        return any(x.ref.root in self._adjoints for x in writes)

    def _access(self, op: AccessOp, given: Sequence[Value | None], cotangents: Cotangents) -> None:
        access = op.access
        if isinstance(op, LoadOp) and given[0] and access.other in self._active:
            (mask,) = self.lookup([access.mask])
            self._add(cotangents, access.other, self.apply(_where_not, mask, given[0]))
        adjoint = self._adjoints.get(access.ref.root)
        if adjoint is None or (isinstance(op, LoadOp) and not given[0]):
            return
        self._require_derivative(op)
        place = Place(self, self.forms, op, adjoint.ref)
        if given and given[0]:
            (place.add if adjoint.sums else place.write)(given[0])
        elif isinstance(op, AddUpdateOp):
            self._add(cotangents, access.values[0], place.read())
        else:
            if access.values[0] in self._active:
                self._add(cotangents, access.values[0], place.read_winners())
            if adjoint.changes:
                place.clear()

    def _require_derivative(self, op: AccessOp) -> None:
        if op.has(Trait.ATOMIC):
            kind = op.params.get("kind", "cas")
            reason = f"atomic_{kind} has no derivative"
            if kind == "add":
                reason = "it uses what atomic_add returns, which depends on the order of the steps"
            remedy = (
                "Write each step's value to a block of its own, and combine them after the call."
            )
            raise refusal(self.kernel.name, reason, op.location, remedy)
        for view in op.ref.views:
            if isinstance(view, RefBitcastOp | RefPadOp):
                reason = f"a view that is made by {view.name} has no derivative"
                remedy = f"Load from the ref itself, and change the value. Or: {CUSTOM_VJP}"
                raise refusal(self.kernel.name, reason, op.location, remedy)

    # Control flow

    def _control_flow(self, op: Op, given: Sequence[Value | None], cotangents: Cotangents) -> None:
        """The cotangents of the values that its regions use go through the op as sums."""
        if isinstance(op, WhileOp):
            raise refusal(
                self.kernel.name,
                "it has a while_loop that writes to a ref, and is not a counted loop",
                op.location,
                "Use a fori_loop over the most iterations there may be, and keep the carry as it "
                "is, with jnp.where or lax.cond, once the condition fails.",
            )
        free = [value for value in _free_values(op) if value in self._active]
        sums = [self._or_zeros(cotangents.get(value), value) for value in free]
        if isinstance(op, CondOp):
            branches = [self._branch(x, given, dict(zip(free, sums))) for x in op.regions]
            types = [value.type for value in free]
            totals = self.add("cond", self.lookup(op.operands), types, regions=branches)
            cotangents.update(zip(free, totals))
            return
        assert isinstance(op, ForOp)
        carried = [n for n in range(len(op.carry)) if self._is_carried(op, n)]
        state = [self._or_zeros(given[n], op.results[n]) for n in carried]
        back = functools.partial(self._iteration_back, op, carried, free)
        results = self._loop_back(op, [*state, *sums], back)
        cotangents.update(zip(free, results[len(carried) :]))
        for number, result in zip(carried, results):
            self._add(cotangents, op.data[number], result)

    def _is_carried(self, loop: ForOp, number: int) -> bool:
        return not self._active.isdisjoint([loop.results[number], loop.carried[number]])

    def _branch(self, branch: Region, given: Sequence[Value | None], sums: Cotangents) -> Region:
        free = list(sums)
        with self.region() as region:
            for result, cotangent in zip(branch.results, given):
                if cotangent:
                    self._add(sums, result, cotangent)
            self._reverse(branch, sums)
            region.results = tuple(sums[value] for value in free)
        return region

    def _iteration_back(
        self,
        loop: ForOp,
        carried: Sequence[int],
        free: Sequence[Value],
        carry: Sequence[Value],
        state: Sequence[Value],
    ) -> list[Value]:
        """`carry` is what the iteration began with. `state` are the cotangents after it."""
        body = loop.body
        self.mapping.update(zip(body.args[1:], carry))
        cotangents = dict(zip(free, state[len(carried) :]))
        for number, cotangent in zip(carried, state):
            self._add(cotangents, body.results[number], cotangent)
        self._reverse(body, cotangents)
        args = [body.args[1 + number] for number in carried]
        return [self._or_zeros(cotangents.get(value), value) for value in (*args, *free)]

    def _loop_back(
        self, loop: ForOp, state: Sequence[Value], back: Callable[..., Sequence[Value]]
    ) -> Sequence[Value]:
        lower, upper = self.lookup(loop.deciders)
        if (tapes := self.carry_tapes(loop)) is not None:
            return self._iterations_back(loop, lower, upper, tapes, state, back)
        stretches = Stretches.of(self.forms, loop)
        self.start_sweep(set())
        checkpoints = [self.new_tape(arg, [stretches.levels + 1], loop) for arg in loop.carried]
        first = [Iteration(self.constant(0, np.int32), stretches.levels + 1)]
        for tape, value in zip(checkpoints, self.lookup(loop.carry)):
            tape.record(self, first, value)

        def stretch(number: Value, state: Sequence[Value]) -> Sequence[Value]:
            place = stretches.place(self, lower, upper, number)
            tapes = self._run_up_to(loop, stretches, place, checkpoints)
            return self._iterations_back(
                loop, place.start, place.stop, tapes, state, back, stretches.length
            )

        count = stretches.number(self, lower, upper)
        return counted_loop(self, self.constant(0, count.dtype), count, state, stretch)

    def _run_up_to(
        self, loop: ForOp, stretches: Stretches, place: Stretch, checkpoints: Sequence[Tape]
    ) -> list[Tape]:
        """Runs a loop again from a checkpoint, and keeps the carries of one stretch."""
        self.start_sweep(set())
        tapes = [self.new_tape(arg, [stretches.length], loop) for arg in loop.carried]

        def forward(counter: Value, carry: Sequence[Value]) -> Sequence[Value]:
            row = row_in_stretch(self, counter, place.start, stretches.length)
            for tape, value in zip(tapes, carry):
                tape.record(self, [row], value)
            is_checkpoint, slot = stretches.slot(self, place, counter)
            with self.region() as otherwise, self.region() as keep:
                for tape, value in zip(checkpoints, carry):
                    tape.record(self, [slot], value)
            self.add("cond", [is_checkpoint], (), regions=[otherwise, keep])
            with self.in_iteration(loop, self._as_counter(loop, counter)):
                return self.one_iteration(loop, carry)

        slot = stretches.slot(self, place, place.resumed)[1]
        carry = [tape.recall(self, [slot]) for tape in checkpoints]
        counted_loop(self, place.resumed, place.stop, carry, forward)
        return tapes

    def _iterations_back(
        self,
        loop: ForOp,
        start: Value,
        stop: Value,
        tapes: Sequence[Tape],
        state: Sequence[Value],
        back: Callable[..., Sequence[Value]],
        length: int | None = None,
    ) -> Sequence[Value]:
        """With a `length`, the tapes are those of a stretch."""

        def body(number: Value, state: Sequence[Value]) -> Sequence[Value]:
            counter = self._as_counter(loop, self.apply(_mirrored, number, start, stop))
            with self.in_iteration(loop, counter):
                iterations = self.iterations
                if length is not None:
                    iterations = [row_in_stretch(self, counter, start, length)]
                return back([tape.recall(self, iterations) for tape in tapes], state)

        return counted_loop(self, start, stop, state, body)

    def _as_counter(self, loop: ForOp, value: Value) -> Value:
        """Clamps `value` needlessly, to give the analyses the bounds of the loop's counter."""
        low, high = bounds_of(loop.counter)
        return self.apply(lax.clamp, low, value, high)


def _free_values(op: Op) -> list[Value]:
    """The arrays from outside that the regions of `op` use."""
    ops = [inner for region in op.regions for inner in region.walk()]
    regions = [*op.regions, *(region for inner in ops for region in inner.regions)]
    made = {x for inner in ops for x in inner.results} | {x for each in regions for x in each.args}
    used = [x for inner in ops for x in inner.operands] + [x for r in regions for x in r.results]
    return [value for value in dict.fromkeys(used) if value not in made and not value.is_ref]


def _where_not(mask: jnp.ndarray, x: jnp.ndarray) -> jnp.ndarray:
    return lax.select(mask, jnp.zeros_like(x), x)


def _mirrored(number: jnp.ndarray, start: jnp.ndarray, stop: jnp.ndarray) -> jnp.ndarray:
    return stop - 1 - (number - start)
