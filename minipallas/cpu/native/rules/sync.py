"""DMA and semaphores. A local copy happens when it starts, and a remote one when it is awaited."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ....core import compat
from ....core.language.memory import dma_semaphore
from ....lowering.analysis.linear import Linear
from ....lowering.ir import (
    DmaStartOp,
    DmaWaitOp,
    Kernel,
    Op,
    SemaphoreReadOp,
    SemaphoreSignalOp,
    SemaphoreWaitOp,
    SyncOp,
    Value,
)
from ....lowering.passes.copies import Pieces, lower_copy, signal_of
from ....lowering.rewriter import Rewriter
from ....lowering.table import TABLE, defer, is_deferred, native
from ....lowering.target import Target
from ...devices.arrivals import Arrivals
from ...devices.sync import never_ends
from .. import messages
from ..arrays import Array, filled
from ..assembly import Reg, integer
from ..emitter import Emitter
from ..positions import Lanes
from ..windows import Window
from .registry import BACKEND, emits


def _is_for_this_core(op: SyncOp, target: Target) -> str | None:
    return "it addresses another core" if op.may_address_another_core else None


def _can_copy(op: DmaStartOp, target: Target) -> str | None:
    if op.adds and op.device is not None:
        return "it adds to memory on another device"
    return _is_for_this_core(op, target)


def _count(context: Emitter, sem: Window) -> Reg:
    return context.accessor.read(sem, (), Lanes())


def _increase(context: Emitter, sem: Window, amount: Reg) -> None:
    context.accessor.write(
        sem, (), Lanes(), context.code.binary("add", _count(context, sem), amount)
    )


def _wait(
    context: Emitter, op: DmaWaitOp | SemaphoreWaitOp, sem: Window, amount: Reg, decrement: bool
) -> None:
    """Unless other devices signal the semaphore, the count must be there already."""
    code, count, root = context.code, _count(context, sem), op.semaphore.root
    is_short = code.binary("icmp slt", count, amount)
    if root in context.arrivals.semaphores:
        with code.when(is_short):
            _increase(context, sem, messages.receive(context, op, root, sem, count, amount))
    else:
        error = functools.partial(never_ends, root)
        context.fail(op, is_short, error, messages.position_of(context, sem), count, amount)
    if decrement:
        _increase(context, sem, code.binary("sub", integer(0, "i32"), amount))


@emits("semaphore_signal", guard=_is_for_this_core)
def semaphore_signal(
    context: Emitter, op: SemaphoreSignalOp, sem: Window, amount: Array, *_: Array
) -> None:
    if op.device is not None and context.arrivals.devices > 1:
        return messages.send_signal(context, op, sem, context.scalar(amount))
    return _increase(context, sem, context.scalar(amount))


@emits("semaphore_wait")
def semaphore_wait(context: Emitter, op: SemaphoreWaitOp, sem: Window, amount: Array) -> None:
    _wait(context, op, sem, context.scalar(amount), op.decrements)


@emits("semaphore_read")
def semaphore_read(context: Emitter, op: SemaphoreReadOp, sem: Window) -> Array:
    if (root := op.semaphore.root) in context.arrivals.semaphores:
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


def _send(
    context: Emitter, op: DmaStartOp, source: Window, target: Window, sem: Window, *rest: Any
) -> None:
    size = _bytes_in(context, op.source, source)

    def signal(sem: Window) -> Reg:
        counts_bytes = sem.dtype == dma_semaphore
        return size if counts_bytes else context.code.intrinsic("smin", size, integer(1, "i32"))

    shape, origin = tuple(map(min, source.shape, target.shape)), (Linear(0),) * len(source.shape)
    source, target = (end.part(context.positions, origin, shape) for end in (source, target))
    messages.send_copy(context, op, context.load(source), target, sem, signal(sem))
    if op.source_semaphore is not None:
        _increase(context, rest[0], signal(rest[0]))


# A guard cannot see the mesh, so the pass gives this rule to the copies that leave the device.
_SEND = native("dma_start", _send, BACKEND)


def lower_copies(kernel: Kernel) -> Kernel:
    """Turns each copy that stays on its device into accesses and signals."""
    return _Copier(kernel).run()


class _Copier(Rewriter):
    def __init__(self, kernel: Kernel) -> None:
        super().__init__(kernel)
        self._senders = set[Op](Arrivals.of(kernel).senders)

    def rewrite_op(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        if not (isinstance(op, DmaStartOp) and is_deferred(op, "dma")):
            return self.copy(op, operands)
        if op in self._senders:
            return self.copy(op, operands, rule=_SEND)
        start, local = op.with_values(operands, ()), {"has_device": False, "has_core": False}
        lower_copy(self, start.source, start.destination, start.adds, Pieces.ROWS)
        for sem in start.semaphores:
            self.add("semaphore_signal", [sem, signal_of(self, start.source, sem)], (), local)
        return ()


@emits("dma_wait")
def dma_wait(
    context: Emitter, op: DmaWaitOp, source: Window, target: Window, sem: Window, *_: Array
) -> None:
    size = _bytes_in(context, op.awaited, source if op.awaits_source else target)
    _wait(context, op, sem, size, decrement=True)


TABLE.add(
    defer("dma_start", "dma", BACKEND, guard=_can_copy),
    defer("get_barrier_semaphore", "arrivals", BACKEND),
)
