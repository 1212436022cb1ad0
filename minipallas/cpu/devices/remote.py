"""Remote copies and signals between CPU devices, for both of the CPU's paths.

The sender posts a message, and the receiver applies it when it waits for that semaphore. Every
device runs the same code, so a message need only name a destination and give its indices.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from jax import lax

from ...core.errors import MinipallasError, SemaphoreError
from ...lowering.analysis.integers import bounds_of
from ...lowering.ir import (
    ArrayType,
    DmaStartOp,
    DmaWaitOp,
    Facts,
    Kernel,
    Op,
    RefIndexOp,
    Region,
    SemaphoreReadOp,
    SemaphoreSignalOp,
    SemaphoreWaitOp,
    Value,
    ViewOp,
)
from ...lowering.ir.indexing import Dim, Index, Range
from ...lowering.passes.copies import bytes_in, copy_end, copy_shape, deliver
from ..instrument import INT32, INT64, SCALAR
from ..options import Options
from .mailbox import NO_DESTINATION, Link, Message
from .sync import DMA_NOTES, SyncLowering, never_ends

# The host gives this in place of a destination's number if no message has come.
_NO_MESSAGE = -2
_Receiver = DmaWaitOp | SemaphoreWaitOp | SemaphoreReadOp


@dataclasses.dataclass(frozen=True, eq=False)
class ConnectedKernel(Kernel):
    """A kernel that runs on `devices` devices. If there are several, they send messages."""

    devices: int = 1


def connected_devices(kernel: Kernel) -> int:
    """How many devices share a lowered kernel's mailbox. A kernel without one counts as 1."""
    return kernel.devices if isinstance(kernel, ConnectedKernel) else 1


def lower_sync(kernel: Kernel, options: Options, for_native: bool = False) -> Kernel:
    """Lowers the copies and semaphore ops that the table defers. See `SyncLowering`."""
    devices = math.prod(size for _, size in kernel.mesh)
    if devices == 1 or not _senders(kernel):
        return SyncLowering(kernel, options, for_native).run()
    connected = ConnectedKernel(**vars(kernel), devices=devices)
    return _RemoteLowering(connected, options, for_native).run()


def _senders(kernel: Kernel) -> list[DmaStartOp | SemaphoreSignalOp]:
    ops = (op for op in kernel.body.walk() if isinstance(op, DmaStartOp | SemaphoreSignalOp))
    return [op for op in ops if op.device is not None]


def _fields(ref: Value) -> list[int | Value]:
    """The starts and sizes in the views that lead from a root to `ref`, in order."""
    indices = (view.access.index for view in reversed(ref.views) if isinstance(view, RefIndexOp))
    return [
        field
        for index in indices
        for dim in index.dims
        for field in ((dim.start, dim.size) if isinstance(dim, Range) else (dim.start,))
    ]


def _with_fields(index: Index, fields: Iterator[Any]) -> Index:
    """`index` with new starts and sizes, which come in the order of `_fields`."""

    def replaced(dim: Dim) -> Dim:
        if isinstance(dim, Range):
            return Range(next(fields), next(fields), dim.stride)
        return type(dim)(next(fields))

    return dataclasses.replace(index, dims=tuple(map(replaced, index.dims)))


def _type_of(field: int | Value) -> ArrayType:
    if isinstance(field, Value):
        return ArrayType(field.shape, field.dtype)
    return SCALAR if abs(field) < 2**31 else ArrayType((), INT64)


def _outline(op: DmaStartOp) -> list[Any]:
    """All that the receiver must know of a copy, other than the values of its `_fields`."""
    types = map(_type_of, _fields(op.destination))

    def outline(view: ViewOp) -> Any:
        return (
            _with_fields(view.access.index, types) if isinstance(view, RefIndexOp) else view.params
        )

    views = [(x.name, x.result.type, outline(x)) for x in reversed(op.destination.views)]
    shape = copy_shape(op.source, op.destination)
    return [op.semaphore.root, op.destination.root, views, shape, op.adds, op.location]


@dataclasses.dataclass
class _Destination:
    """Copies that differ only in their indices, as those of an unrolled loop do.

    Each wait has the code that stores them once, and not once for each copy.
    """

    copies: list[DmaStartOp]

    @functools.cached_property
    def varying(self) -> dict[int, Facts]:
        """The `_fields` that a message must carry, by position, with what holds for all copies."""
        found = {}
        for position, given in enumerate(zip(*(_fields(op.destination) for op in self.copies))):
            if isinstance(given[0], Value) or len(set(given)) > 1:
                lows, highs = zip(
                    *(bounds_of(x) if isinstance(x, Value) else (x, x) for x in given)
                )
                found[position] = Facts((min(lows), max(highs)))
        return found


class _RemoteLowering(SyncLowering):
    def __init__(self, kernel: Kernel, options: Options, for_native: bool):
        super().__init__(kernel, options, for_native)
        senders = _senders(kernel)
        copies = [op for op in senders if isinstance(op, DmaStartOp)]
        # A message may arrive before the scope of its semaphore or its destination begins.
        self.reached = {op.semaphore.root for op in senders}
        self.reached |= {op.destination.root for op in copies}
        self._destinations: list[_Destination] = []
        self._numbers: dict[Op, int] = {}
        outlines: list[Any] = []
        for op in copies:
            if (outline := _outline(op)) not in outlines:
                outlines.append(outline)
                self._destinations.append(_Destination([]))
            self._numbers[op] = outlines.index(outline)
            self._destinations[self._numbers[op]].copies.append(op)
        self._number = NO_DESTINATION  # The destination of the op that is being rewritten.

    def rewrite_op(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        self._number = self._numbers.get(op, NO_DESTINATION)
        if isinstance(op, _Receiver) and op.semaphore.root in self.reached:
            self._receive_for(op.with_values(operands, ()))
        return super().rewrite_op(op, operands)

    def after_step(self) -> None:
        super().after_step()
        checked, location = self.options.checked, self.location

        def leave(link: Link) -> None:
            for other, (root, _) in link.leave():
                if checked:
                    problem = f"of device {other} is not 0 when the kernel ends"
                    raise SemaphoreError(semaphore=root.name, problem=problem, location=location)

        with self.when(self.is_last_step()):
            self.host(leave, [])

    # Sending

    def semaphore_signal(self, op: SemaphoreSignalOp) -> None:
        if op.device is None:
            return super().semaphore_signal(op)
        return self._send(op.device, op.semaphore, op.amount, [])

    def transfer(self, op: DmaStartOp, shape: tuple[int, ...], signal: Value) -> None:
        if op.device is None:
            return super().transfer(op, shape, signal)
        data = self.load(copy_end(self, op.source, shape), **DMA_NOTES)
        fields = _fields(op.destination)
        indices = [
            x if isinstance(x, Value) else self.constant(x, _type_of(x).dtype)
            for x in (fields[position] for position in self._destinations[self._number].varying)
        ]
        return self._send(op.device, op.semaphore, signal, [data, *indices])

    def _send(self, device: Value, sem: Value, amount: Value, payload: list[Value]) -> None:
        devices, root, number = connected_devices(self.kernel), sem.root, self._number

        def send(link: Link, receiver: Any, position: Any, amount: Any, *arrays: Any) -> None:
            message = Message(int(amount), number, [np.array(array) for array in arrays])
            link.send(int(receiver), (root, int(position)), message)

        self.require_device(device, devices)
        self.host(send, [device, self.position(sem), amount, *payload])

    # Receiving

    def require_count(self, sem: Value, amount: Value) -> None:
        """Checks only a semaphore for which `_receive_until` has not made sure of the count."""
        if sem.root not in self.lookup(list(self.reached)):
            super().require_count(sem, amount)

    def _receive_for(self, op: _Receiver) -> None:
        """Takes the messages that a wait or a read of a semaphore must see."""
        if isinstance(op, DmaWaitOp):
            self._receive_until(op.semaphore, bytes_in(self, op.awaited))
        elif isinstance(op, SemaphoreWaitOp):
            self._receive_until(op.semaphore, op.amount)
        else:
            self._receive_arrived(op.semaphore)

    def _receive_until(self, sem: Value, amount: Value) -> None:
        """Waits for messages until the semaphore holds `amount`."""
        root, location = sem.root, self.location

        def receive(link: Link, position: Any, count: Any, amount: Any) -> list[int]:
            def deadlock() -> MinipallasError:
                error = never_ends(root)(f"on device {link.device}", position, count, amount)
                error.location = location
                return error

            message = link.receive((root, int(position)), deadlock)
            return [message.destination, message.amount]

        with self.region() as test:
            test.results = (self.apply(lax.lt, self.count(sem), amount),)
        with self.region() as body:
            self._apply_message(sem, receive, [self.count(sem), amount])
        self.add("while", (), (), regions=[test, body])

    def _receive_arrived(self, sem: Value) -> None:
        """Takes the messages that are there already."""
        root = sem.root

        def poll(link: Link, position: Any) -> list[int]:
            message = link.poll((root, int(position)))
            return [_NO_MESSAGE, 0] if message is None else [message.destination, message.amount]

        with self.region() as test:
            test.results = (self.apply(lax.ne, self._apply_message(sem, poll, []), _NO_MESSAGE),)
        self.add("while", (), (), regions=[test, Region((), [], ())])

    def _apply_message(
        self, sem: Value, fetch: Callable[..., list[int]], operands: list[Value]
    ) -> Value:
        """Applies the message that `fetch` takes, and returns the number of its destination."""
        chosen, amount = self.host(fetch, [self.position(sem), *operands], [SCALAR] * 2)
        location = self.location
        for number, destination in enumerate(self._destinations):
            if self.lookup([destination.copies[0].semaphore.root]) == [sem.root]:
                with self.when(self.apply(lax.eq, chosen, number)):
                    self._store_payload(destination, sem, amount)
        self.location = location
        self.increase(sem, self.convert(amount, INT32))
        return chosen

    def _store_payload(self, destination: _Destination, sem: Value, amount: Value) -> None:
        op = destination.copies[0]
        shape, fields = copy_shape(op.source, op.destination), _fields(op.destination)
        types = [ArrayType(shape, op.destination.dtype)]
        types += [_type_of(fields[position]) for position in destination.varying]
        self.location = op.location
        data, *indices = self.host(Link.payload, [], types)
        for index, (position, facts) in zip(indices, destination.varying.items()):
            index.facts, fields[position] = facts, index
        ref = self._view_like(op.destination, iter(fields))
        deliver(self, copy_end(self, ref, shape), data, op.adds, **DMA_NOTES)
        self.mark_in_flight(ref, shape, sem, amount, writes=True)

    def _view_like(self, model: Value, fields: Iterator[int | Value]) -> Value:
        """Makes the views of `model` again, with these starts and sizes."""
        (ref,) = self.lookup([model.root])
        for view in reversed(model.views):
            operands, params = [ref], dict(view.params)
            if isinstance(view, RefIndexOp):
                index = _with_fields(view.access.index, fields)
                operands, params = view.access.replace(ref=ref, index=index).pack()
            (ref,) = self.copy(view, operands, params={**view.params, **params})
        return ref
