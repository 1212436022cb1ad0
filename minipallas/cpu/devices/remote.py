"""Remote copies and signals between CPU devices.

The sender posts a message, and the receiver applies it when it waits for that semaphore. Every
device runs the same code, so a message need only name the op that sent it and give its indices.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax import lax

from ...core.errors import MinipallasError, SemaphoreError
from ...lowering.ir import (
    ArrayType,
    DmaStartOp,
    Kernel,
    Op,
    Region,
    SemaphoreReadOp,
    SemaphoreSignalOp,
    Value,
)
from ...lowering.passes.copies import copy_end, copy_shape, deliver
from ..instrument import INT32, SCALAR, ConnectedKernel
from ..options import Options
from .arrivals import Arrivals, no_such_device
from .mailbox import Mailbox, Message
from .sync import DMA_NOTES, SyncLowering, never_ends


def lower_sync(kernel: Kernel, options: Options) -> Kernel:
    arrivals = Arrivals.of(kernel)
    if arrivals.senders:
        connected = ConnectedKernel(**vars(kernel), mailbox=Mailbox(arrivals.devices))
        return RemoteLowering(connected, options).run()
    return SyncLowering(kernel, options).run()


def _indices(ref: Value) -> list[Value]:
    """The computed parts of the views that lead from a root to `ref`."""
    return [x for view in reversed(ref.views) for x in view.operands if not x.is_ref]


class RemoteLowering(SyncLowering):
    mailbox: Mailbox

    def __init__(self, kernel: Kernel, options: Options) -> None:
        super().__init__(kernel, options)
        self._copies = [op for op in self.arrivals.senders if isinstance(op, DmaStartOp)]
        self._site = -1  # The number among those of the op at hand, or -1.
        self._signalled = set(map(self._arrival, self.arrivals.senders))

    def _arrival(self, op: DmaStartOp | SemaphoreSignalOp) -> Value:
        """The semaphores of which `op` signals one on the other device."""
        return self.lookup([op.semaphore.root])[0]

    def after_step(self) -> None:
        super().after_step()
        mailbox, checked, location = self.mailbox, self.options.checked, self.location

        def leave(device: np.ndarray) -> None:
            for other, (root, _) in mailbox.leave(int(device)):
                if checked:
                    problem = f"of device {other} is not 0 when the kernel ends"
                    raise SemaphoreError(semaphore=root.name, problem=problem, location=location)

        with self.when(self.is_step(last=True)):
            self.host(leave, [self.device()])

    # Sending

    def rewrite_op(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        self._site = self._copies.index(op) if op in self._copies else -1
        return super().rewrite_op(op, operands)

    def semaphore_signal(self, op: SemaphoreSignalOp) -> None:
        if op.device is None:
            return super().semaphore_signal(op)
        return self._send(op.device, op.semaphore, op.amount, [])

    def transfer(self, op: DmaStartOp, shape: tuple[int, ...], signal: Value) -> None:
        if op.device is None:
            return super().transfer(op, shape, signal)
        data = self.load(copy_end(self, op.source, shape), **DMA_NOTES)
        return self._send(op.device, op.semaphore, signal, [data, *_indices(op.destination)])

    def _send(self, device: Value, sem: Value, amount: Value, payload: list[Value]) -> None:
        mailbox, root, site = self.mailbox, sem.root, self._site

        def send(sender: Any, other: Any, position: Any, amount: Any, *arrays: Any) -> None:
            message = Message(int(amount), site, [np.array(array) for array in arrays])
            mailbox.send(int(sender), int(other), (root, int(position)), message)

        is_outside = self.apply(lax.ge, self.convert(device, np.uint32), mailbox.devices)
        self.report(
            is_outside, functools.partial(no_such_device, mailbox.devices), lambda: [device]
        )
        self.host(send, [self.device(), device, self.position(sem), amount, *payload])

    # Receiving

    def wait_for(self, sem: Value, amount: Value) -> None:
        if sem.root not in self._signalled:
            return super().wait_for(sem, amount)
        mailbox, root, location = self.mailbox, sem.root, self.location

        def deadlock(device: Any, *details: Any) -> MinipallasError:
            error = never_ends(root, f"on device {device}", *details)
            error.location = location
            return error

        def receive(device: Any, position: Any, count: Any, amount: Any) -> list[int]:
            failure = functools.partial(deadlock, device, position, count, amount)
            message = mailbox.receive(int(device), (root, int(position)), failure)
            return [message.site, message.amount]

        with self.region() as test:
            test.results = (self.apply(lax.lt, self.count(sem), amount),)
        with self.region() as body:
            self._take(sem, receive, [self.count(sem), amount])
        self.add("while", (), (), regions=[test, body])
        return None

    def semaphore_read(self, op: SemaphoreReadOp) -> list[Value]:
        mailbox, sem, root = self.mailbox, op.semaphore, op.semaphore.root

        def poll(device: Any, position: Any) -> list[int]:
            message = mailbox.poll(int(device), (root, int(position)))
            return [-2, 0] if message is None else [message.site, message.amount]

        if root in self._signalled:
            with self.region() as test:
                test.results = (self.apply(lax.ne, self._take(sem, poll, []), -2),)
            self.add("while", (), (), regions=[test, Region((), [], ())])
        return [self.count(sem)]

    def _take(self, sem: Value, fetch: Callable[..., list[int]], operands: list[Value]) -> Value:
        """Applies one message, and returns its site."""
        site, amount = self.host(
            fetch, [self.device(), self.position(sem), *operands], [SCALAR] * 2
        )
        for number, op in enumerate(self._copies):
            if self._arrival(op) is sem.root:
                with self.when(self.apply(lax.eq, site, number)):
                    self._store_payload(op, sem, amount)
        self.increase(sem, self.convert(amount, INT32))
        return site

    def _store_payload(self, op: DmaStartOp, sem: Value, amount: Value) -> None:
        mailbox, dst, shape = self.mailbox, op.destination, copy_shape(op.source, op.destination)
        types = [ArrayType(shape, dst.dtype), *(index.type for index in _indices(dst))]
        self.location = op.location
        data, *received = self.host(lambda d: mailbox.payload(int(d)), [self.device()], types)
        (ref,), remaining = self.lookup([dst.root]), iter(received)
        for view in reversed(dst.views):
            (ref,) = self.copy(view, [ref, *(next(remaining) for _ in view.operands[1:])])
        deliver(self, copy_end(self, ref, shape), data, op.adds, **DMA_NOTES)
        self.started(ref, shape, sem, amount, writes=True)
