"""DMA and semaphores. A local copy happens when it starts, and a remote one when it is awaited."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

from ....core import compat
from ....core.memory import dma_semaphore
from ....lowering.analysis.linear import Linear
from ....lowering.ir import Op, Value
from ....lowering.table import TABLE, defer
from ....lowering.target import Target
from ...devices.sync import never_ends
from .. import messages
from ..arrays import Array, filled, mapped
from ..assembly import Reg, integer
from ..capabilities import FLOATS, INTEGERS
from ..copies import copy
from ..emitter import Emitter
from ..positions import Held, Lanes, lane_axis, replaced
from ..windows import Window
from .arithmetic import combine
from .registry import BACKEND, emits


def _is_for_this_core(op: Op, target: Target) -> str | None:
    is_other = op.params["has_core"] and op.operands[-1].constant != 0
    return "it addresses another core" if is_other else None


def _can_copy(op: Op, target: Target) -> str | None:
    if op.params["add"] and op.params["has_device"]:
        return "it adds to memory on another device"
    if op.params["add"] and op.operands[0].dtype not in INTEGERS | FLOATS:
        return f"it adds {op.operands[0].dtype}"
    return _is_for_this_core(op, target)


def _is_sent(context: Emitter, op: Op) -> bool:
    return op.params["has_device"] and context.arrivals.devices > 1


def _count(context: Emitter, sem: Window) -> Reg:
    return context.accessor.read(sem, (), Lanes())


def _increase(context: Emitter, sem: Window, amount: Reg) -> None:
    context.accessor.write(
        sem, (), Lanes(), context.code.binary("add", _count(context, sem), amount)
    )


def _wait(
    context: Emitter, op: Op, value: Value, sem: Window, amount: Reg, decrement: bool = True
) -> None:
    """Unless other devices signal the semaphore, the count must be there already."""
    code, count = context.code, _count(context, sem)
    is_short = code.binary("icmp slt", count, amount)
    if value.root in context.arrivals.semaphores:
        with code.when(is_short):
            _increase(context, sem, messages.receive(context, op, value.root, sem, count, amount))
    else:
        error = functools.partial(never_ends, value.root)
        context.fail(op, is_short, error, messages.position_of(context, sem), count, amount)
    if decrement:
        _increase(context, sem, code.binary("sub", integer(0, "i32"), amount))


@emits("semaphore_signal", guard=_is_for_this_core)
def semaphore_signal(context: Emitter, op: Op, sem: Window, amount: Array, *_: Array) -> None:
    if _is_sent(context, op):
        return messages.send_signal(context, op, sem, context.scalar(amount))
    return _increase(context, sem, context.scalar(amount))


@emits("semaphore_wait")
def semaphore_wait(context: Emitter, op: Op, sem: Window, amount: Array) -> None:
    _wait(context, op, op.operands[0], sem, context.scalar(amount), op.params["decrement"])


@emits("semaphore_read")
def semaphore_read(context: Emitter, op: Op, sem: Window) -> Array:
    if (root := op.operands[0].root) in context.arrivals.semaphores:
        _increase(context, sem, messages.drain(context, root, sem))
    return filled((), op.result.dtype, _count(context, sem))


def _bytes_in(context: Emitter, ref: Value, window: Window) -> Reg:
    bits = 8 if ref.dtype == np.bool_ else compat.itemsize_bits(ref.dtype)
    static = math.prod(size for size in ref.shape if size is not None)
    total = integer(-(-static * bits // 8), "i32")
    for given, size in zip(ref.shape, window.sizes or ()):
        if given is None:
            total = context.code.binary("mul", total, context.positions.compute(size, "i32"))
    return total


@emits("dma_start", guard=_can_copy)
def dma_start(
    context: Emitter, op: Op, source: Window, target: Window, sem: Window, *rest: Any
) -> None:
    size = _bytes_in(context, op.operands[0], source)

    def signal(sem: Window) -> Reg:
        counts_bytes = sem.dtype == dma_semaphore
        return size if counts_bytes else context.code.intrinsic("smin", size, integer(1, "i32"))

    if _is_sent(context, op):
        source, target = _common_parts(context, source, target)
        messages.send_copy(context, op, context.load(source), target, sem, signal(sem))
    else:
        with context.code.nest():
            _copy(context, source, target, op.params["add"])
        _increase(context, sem, signal(sem))
    if op.params["has_src_sem"]:
        _increase(context, rest[0], signal(rest[0]))


def _common_parts(context: Emitter, source: Window, target: Window) -> list[Window]:
    shape, origin = tuple(map(min, source.shape, target.shape)), (Linear(0),) * len(source.shape)
    return [window.part(context.positions, origin, shape) for window in (source, target)]


def _copy(context: Emitter, source: Window, target: Window, adds: bool) -> None:
    """Goes only as far as a computed size says. Along the lanes, the windows' limits see to it."""
    code, positions = context.code, context.positions
    shape, origin = tuple(map(min, source.shape, target.shape)), (Linear(0),) * len(source.shape)
    sizes = enumerate(source.sizes or target.sizes or ())
    axis, size = next(((a, n) for a, n in sizes if n.terms and a != lane_axis(shape)), (0, None))
    if size is None or not math.prod(shape):
        source, target = _common_parts(context, source, target)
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


@emits("dma_wait")
def dma_wait(
    context: Emitter, op: Op, source: Window, target: Window, sem: Window, *_: Array
) -> None:
    side = 0 if op.params["side"] == "source" else 1
    size = _bytes_in(context, op.operands[side], (source, target)[side])
    _wait(context, op, op.operands[2], sem, size)


TABLE.add(defer("get_barrier_semaphore", "arrivals", BACKEND))
