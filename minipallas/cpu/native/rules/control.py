"""The grid, loops and branches. A scalar crosses their edges in a register, an array in memory."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence

from ....lowering.analysis.integers import is_arithmetic
from ....lowering.guards import when
from ....lowering.ir import (
    ConstantOp,
    ForOp,
    GridOp,
    HintOp,
    LoadOp,
    Op,
    ScopeOp,
    StoreOp,
    Value,
    WhileOp,
    names_with,
)
from ....lowering.table import TABLE, defer
from ...hints import failed_check
from ...instrument import INT32
from ..arrays import Array, filled
from ..assembly import Variable
from ..elements import register_kind
from ..emitter import Emitter
from ..windows import Window
from .registry import BACKEND, emits

# A longer body is unlikely to recur, so a function of its own would save nothing.
_MOST_OPS_OF_A_COPY = 12


class _Slots:
    """Where some values are kept from one region to the next."""

    def __init__(self, context: Emitter, values: Sequence[Value]) -> None:
        self._context, self._values = context, values
        self._places: list[Variable | Window] = [
            context.code.variable(register_kind(x.dtype))
            if x.size == 1
            else context.temporary(x.shape, x.dtype)
            for x in values
        ]

    def get(self) -> list[Array]:
        return [
            self._context.load(place)
            if isinstance(place, Window)
            else filled(x.shape, x.dtype, place.get())
            for x, place in zip(self._values, self._places)
        ]

    def set(self, arrays: Sequence[Array]) -> None:
        """Sets all slots as if at once, since one's new contents may read another's old ones."""
        context, pending = self._context, list(arrays)
        for number, place in enumerate(self._places):
            if isinstance(place, Variable):
                place.set(context.scalar(pending[number]))
            elif pending[number].window != place:
                pending[number + 1 :] = [
                    context.apart_from(place.memory, x) for x in pending[number + 1 :]
                ]
                context.assign(place, pending[number])


@emits("program_id")
def program_id(context: Emitter, op: GridOp) -> Array:
    return filled((), INT32, context.point[op.axis])


@emits("num_programs")
def num_programs(context: Emitter, op: GridOp) -> Array:
    return filled((), INT32, context.sizes[op.axis])


@emits("device_id")
def device_id(context: Emitter, op: Op) -> Array:
    return filled((), INT32, context.device)


@emits("for")
def counted_loop(
    context: Emitter, op: ForOp, lower: Array, upper: Array, *carry: Array
) -> list[Array]:
    slots = _Slots(context, op.results)
    slots.set(carry)
    limits = context.scalar(lower), context.scalar(upper)
    around = context.code.nest() if _is_a_short_copy(op) else contextlib.nullcontext()
    with around, context.code.loop(*limits) as counter:
        slots.set(context.run(op.body, [filled((), lower.dtype, counter), *slots.get()]))
    return slots.get()


def _is_a_short_copy(op: ForOp) -> bool:
    """Whether a loop only loads, stores and computes integers.

    Unrolled DMAs make hundreds of such loops, which can share a function.
    """
    moves = (isinstance(x, LoadOp | StoreOp | ConstantOp) or is_arithmetic(x) for x in op.body.ops)
    return not op.results and len(op.body.ops) <= _MOST_OPS_OF_A_COPY and all(moves)


@emits("while")
def while_loop(context: Emitter, op: WhileOp, *carry: Array) -> list[Array]:
    code, slots = context.code, _Slots(context, op.results)
    slots.set(carry)
    with code.forever() as exit_:
        (goes_on,) = context.run(op.condition, slots.get(), borrows=True)
        with code.when(code.negated(context.scalar(goes_on))):
            code.leave(exit_)
        slots.set(context.run(op.body, slots.get()))
    return slots.get()


@emits("cond")
def branch(context: Emitter, op: Op, index: Array) -> list[Array]:
    code, slots = context.code, _Slots(context, op.results)
    chosen = code.cast("zext", context.scalar(index), "i32")
    for number, region in enumerate(op.regions):
        if region.ops or region.results:
            with code.when(code.binary("icmp eq", chosen, number)):
                slots.set(context.run(region))
    return slots.get()


@emits("scope")
def scope(context: Emitter, op: ScopeOp) -> list[Array]:
    return context.run(op.body)


@emits(*names_with(HintOp))
def ignore_hint(context: Emitter, op: Op, x: Array) -> Array:
    return x


@emits("delay")
def no_delay(context: Emitter, op: Op, nanoseconds: Array) -> None:
    pass


@emits("debug_check", guard=when(lambda op: op.params["enabled"] and op.operand.size == 1))
def debug_check(context: Emitter, op: Op, condition: Array) -> None:
    context.fail(op, context.code.negated(context.scalar(condition)), failed_check(op))


TABLE.add(*(defer(op, "hints", BACKEND) for op in ("prng_seed", "prng_random_bits")))
