"""DMA and semaphores within one core. A copy happens as soon as it starts."""

from __future__ import annotations

import functools
import math

import numpy as np

from ....core import compat
from ....core.memory import dma_semaphore
from ....lowering.analysis.linear import Linear
from ....lowering.ir import Op, Value
from ....lowering.target import Target
from ...devices.sync import never_ends
from ..arrays import Array, filled, mapped
from ..assembly import Reg, integer
from ..capabilities import FLOATS, INTEGERS
from ..copies import copy
from ..emitter import Emitter
from ..positions import Held, Lanes, lane_axis, replaced
from ..windows import Window
from .arithmetic import combine
from .registry import emits


def _is_local(op: Op, target: Target) -> str | None:
    if op.params.get("has_device") or op.params.get("has_core"):
        return "it addresses another device or core"
    if op.params.get("add") and op.operands[0].dtype not in INTEGERS | FLOATS:
        return f"it adds {op.operands[0].dtype}"
    return None


def _count(context: Emitter, sem: Window) -> Reg:
    return context.accessor.read(sem, (), Lanes())


def _increase(context: Emitter, sem: Window, amount: Reg) -> None:
    context.accessor.write(
        sem, (), Lanes(), context.code.binary("add", _count(context, sem), amount)
    )


def _wait(
    context: Emitter, op: Op, value: Value, sem: Window, amount: Reg, decrement: bool = True
) -> None:
    """Nothing else is running, so the count must be there already."""
    code, count = context.code, _count(context, sem)
    position = context.positions.compute(context.positions.divided(sem.offsets[0], 4)[0], "i32")
    error = functools.partial(never_ends, value.root)
    context.fail(op, code.binary("icmp slt", count, amount), error, position, count, amount)
    if decrement:
        _increase(context, sem, code.binary("sub", integer(0, "i32"), amount))


@emits("semaphore_signal", guard=_is_local)
def semaphore_signal(context: Emitter, op: Op, sem: Window, amount: Array) -> None:
    _increase(context, sem, context.scalar(amount))


@emits("semaphore_wait")
def semaphore_wait(context: Emitter, op: Op, sem: Window, amount: Array) -> None:
    _wait(context, op, op.operands[0], sem, context.scalar(amount), op.params["decrement"])


@emits("semaphore_read")
def semaphore_read(context: Emitter, op: Op, sem: Window) -> Array:
    return filled((), op.result.dtype, _count(context, sem))


def _bytes_in(context: Emitter, ref: Value, window: Window) -> Reg:
    bits = 8 if ref.dtype == np.bool_ else compat.itemsize_bits(ref.dtype)
    static = math.prod(size for size in ref.shape if size is not None)
    total = integer(-(-static * bits // 8), "i32")
    for given, size in zip(ref.shape, window.sizes or ()):
        if given is None:
            total = context.code.binary("mul", total, context.positions.compute(size, "i32"))
    return total


@emits("dma_start", guard=_is_local)
def dma_start(context: Emitter, op: Op, source: Window, target: Window, *sems: Window) -> None:
    with context.code.nest():
        _copy(context, source, target, op.params["add"])
    size = _bytes_in(context, op.operands[0], source)
    for sem in sems:
        counts_bytes = sem.dtype == dma_semaphore
        _increase(
            context,
            sem,
            size if counts_bytes else context.code.intrinsic("smin", size, integer(1, "i32")),
        )


def _copy(context: Emitter, source: Window, target: Window, adds: bool) -> None:
    """Goes only as far as a computed size says. Along the lanes, the windows' limits see to it."""
    code, positions = context.code, context.positions
    shape, origin = tuple(map(min, source.shape, target.shape)), (Linear(0),) * len(source.shape)
    sizes = enumerate(source.sizes or target.sizes or ())
    axis, size = next(((a, n) for a, n in sizes if n.terms and a != lane_axis(shape)), (0, None))
    if size is None or not math.prod(shape):
        source, target = (x.part(positions, origin, shape) for x in (source, target))
        data = context.load(source)
        if adds:
            add = functools.partial(combine, code, "add", data.dtype)
            data = mapped(add, data.dtype, [context.load(target), data])
        return copy(context.accessor, target, data)
    end = code.intrinsic("smin", positions.compute(size), integer(shape[axis]))
    with code.loop(integer(0), end) as counter:
        starts = replaced(origin, axis, Linear.of(Held(counter, (0, shape[axis] - 1))))
        row = (*shape[:axis], 1, *shape[axis + 1 :])
        _copy(
            context, source.part(positions, starts, row), target.part(positions, starts, row), adds
        )


@emits("dma_wait", guard=_is_local)
def dma_wait(context: Emitter, op: Op, source: Window, target: Window, sem: Window) -> None:
    side = 0 if op.params["side"] == "source" else 1
    size = _bytes_in(context, op.operands[side], (source, target)[side])
    _wait(context, op, op.operands[2], sem, size)
