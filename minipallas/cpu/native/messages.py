"""The code that sends signals and copies to other devices, and takes theirs."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator

import numpy as np

from ...core.errors import MinipallasError, UnsupportedOpError
from ...lowering.analysis.linear import Linear
from ...lowering.ir import DmaStartOp, Kernel, Op, SemaphoreSignalOp, SyncOp, Value
from ..devices.arrivals import Arrivals, no_such_device
from ..devices.mailbox import Message
from ..devices.sync import never_ends
from .arrays import Array
from .assembly import Reg, integer
from .emitter import LABEL, Emitter
from .links import Link, bytes_at
from .positions import Lanes
from .windows import Window, factors

_OFFSET = np.dtype(np.int64)


def expose_targets(context: Emitter, kernel: Kernel) -> None:
    """Tells the host where the memory is that other devices copy to."""
    buffers = {buffer.ref: buffer for buffer in kernel.buffers}
    for number, root in enumerate(context.arrivals.targets):
        window, array = context.values[root], buffers[root].array
        assert isinstance(window, Window)
        size = math.prod(array.shape) * array.dtype.itemsize
        context.host(
            lambda link, *words: link.expose(*words[:3]),
            integer(number),
            window.memory.base,
            integer(size),
        )


def position_of(context: Emitter, sem: Window) -> Reg:
    """That of one semaphore in its array."""
    return context.positions.compute(context.positions.divided(sem.offsets[0], 4)[0], "i32")


def _receiver(context: Emitter, op: SyncOp) -> Reg:
    assert op.device is not None
    device, devices = context.scalar(context.array(op.device)), context.arrivals.devices
    is_outside = context.code.binary("icmp uge", device, devices)
    context.fail(op, is_outside, functools.partial(no_such_device, devices), device)
    return device


def send_signal(context: Emitter, op: SemaphoreSignalOp, sem: Window, amount: Reg) -> None:
    root = op.semaphore.root

    def send(link: Link, device: int, position: int, amount: int, *_: int) -> None:
        link.send(device, (root, position), Message(amount))

    context.host(send, _receiver(context, op), position_of(context, sem), amount)


def send_copy(
    context: Emitter, op: DmaStartOp, data: Array, target: Window, sem: Window, amount: Reg
) -> None:
    """`target` is a window on this device's memory, which is laid out as the receiver's is."""
    root, site = op.semaphore.root, context.arrivals.targets.index(op.destination.root)
    offsets, piece = _offsets(context, target)
    count = math.prod(offsets.shape)
    stored = context.temporary(data.shape, data.dtype)
    context.assign(stored, data)

    def send(
        link: Link, device: int, position: int, amount: int, at: int, data_at: int, _: int
    ) -> None:
        starts = bytes_at(at, count * _OFFSET.itemsize).view(_OFFSET)
        pieces, exists = bytes_at(data_at, count * piece).reshape(count, piece), starts >= 0
        link.send(device, (root, position), Message(amount, site, (starts[exists], pieces[exists])))

    words = _receiver(context, op), position_of(context, sem), amount
    context.host(send, *words, offsets.memory.base, stored.memory.base)


def _offsets(context: Emitter, target: Window) -> tuple[Window, int]:
    """Stores where each piece of `target` starts, or -1 if it does not exist. Gives their size."""
    code, positions, rank = context.code, context.positions, _outer_rank(target)
    outer, inner, parts = target.shape[:rank], target.shape[rank:], len(target.offsets)
    offsets = context.temporary((*outer, parts), _OFFSET)
    with code.nest():
        for position in positions.points(outer):
            first = target.view(positions, (), (*position, *[Linear(0)] * len(inner)))
            for part, form in enumerate(first.offsets):
                offset = integer(-1) if first.is_outside else positions.compute(form)
                for limit in () if first.is_outside else first.limits:
                    offset = code.select(positions.is_below(*limit), offset, integer(-1))
                context.accessor.write(offsets, (*position, Linear(part)), Lanes(), offset)
    return offsets, math.prod(inner) * target.dtype.itemsize // parts


def _outer_rank(window: Window) -> int:
    """How many axes come before those whose elements lie end to end, and all exist or none."""
    rank, size = len(window.shape), window.dtype.itemsize
    growths = [factors(form, rank) for form, _ in window.limits]
    while rank and window.strides is not None:
        is_dense = window.strides[rank - 1] == size
        is_unlimited = all(growth is not None and not growth[rank - 1] for growth in growths)
        if window.shape[rank - 1] != 1 and not (is_dense and is_unlimited):
            break
        rank -= 1
        size *= window.shape[rank]
    return rank


def receive(context: Emitter, op: Op, root: Value, sem: Window, count: Reg, amount: Reg) -> Reg:
    """Waits until `count` and what arrives make up `amount`. Gives what has arrived."""
    location = op.location

    def wait(link: Link, position: int, count: int, amount: int, *_: int) -> int:
        def deadlock(arrived: int) -> MinipallasError:
            error = never_ends(root, f"on device {link.device}", position, count + arrived, amount)
            error.location = location
            return error

        return link.receive((root, position), amount - count, deadlock)

    return context.host(wait, position_of(context, sem), count, amount)


def drain(context: Emitter, root: Value, sem: Window) -> Reg:
    """Gives what has arrived, without waiting."""
    return context.host(
        lambda link, position, *_: link.drain((root, position)), position_of(context, sem)
    )


def blocked_targets(kernel: Kernel, target: object) -> Iterator[MinipallasError]:
    """Offsets mean the same on every device only in memory that is not seen through a block."""
    blocks = {buffer.ref for buffer in kernel.buffers if not buffer.is_whole}
    for op in Arrivals.of(kernel).senders:
        if isinstance(op, DmaStartOp) and op.destination.root in blocks:
            yield UnsupportedOpError(
                target=LABEL,
                op=op.describe(),
                reason="it copies to a block of an array on another device",
                remedy="Copy to scratch, or to an array in pl.ANY.",
                location=op.location,
            )
