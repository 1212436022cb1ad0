"""Turns DMA and semaphores into loads and stores. A copy happens as soon as it starts."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax import lax

from ...core.errors import MinipallasError, OutOfBoundsError, SemaphoreError
from ...lowering.ir import (
    AllocOp,
    BarrierSemaphoreOp,
    DmaStartOp,
    DmaWaitOp,
    Kernel,
    Op,
    ScopeOp,
    SemaphoreReadOp,
    SemaphoreSignalOp,
    SemaphoreWaitOp,
    SyncOp,
    Value,
)
from ...lowering.ir.indexing import Access, Index, Point
from ...lowering.ir.ops.memory import all_of
from ...lowering.passes.copies import Pieces, bytes_in, copy_end, copy_shape, lower_copy, signal_of
from ...lowering.table import is_deferred
from ..faults import Fault
from ..instrument import INT32, SCALAR, Instrumenter, first_where
from ..options import Options

# The notes of an access that is one end of a copy. Checked mode's messages use them.
DMA_NOTES = {"what": "a DMA"}


class SyncLowering(Instrumenter):
    """Lowers the ops that the table defers to "sync".

    For XLA, every semaphore becomes scratch of the whole call. With `for_native`, one that no other
    device reaches stays in its scope, so that threads can share the programs. Native code also has
    its own rules to read, signal and wait for a local semaphore. So its schedule can count the
    signals and the waits, and a wait can fail without a call of the host.

    Attributes:
        reached: the refs, of the old kernel, that other devices signal or copy to.
    """

    def __init__(self, kernel: Kernel, options: Options, for_native: bool):
        super().__init__(kernel, options)
        self._for_native = for_native
        self._is_alone = all(size == 1 for _, size in kernel.mesh)
        self.reached: set[Value] = set()

    def before_step(self) -> None:
        def hoisted(ref: Value) -> Value:
            return self.state(ref.name, ref.shape, ref.dtype, ref.space)

        barrier = None
        for op in self.kernel.body.walk():
            if isinstance(op, BarrierSemaphoreOp):
                self.mapping[op.result] = barrier = barrier or hoisted(op.result)
            elif isinstance(op, AllocOp) and self._must_outlive_its_scope(op.result):
                self.mapping[op.result] = hoisted(op.result)

    def _must_outlive_its_scope(self, ref: Value) -> bool:
        return ref in self.reached or (ref.space == "semaphore" and not self._for_native)

    def rewrite_op(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        if isinstance(op, AllocOp | BarrierSemaphoreOp) and op.result in self.mapping:
            return self.lookup(op.results)
        if is_deferred(op, "sync"):
            op = op.with_values(operands, op.results)
            if isinstance(op, SyncOp) and op.device is not None and self._is_alone:
                self.require_device(op.device, 1)
            return getattr(self, op.name)(op) or ()
        results = self.copy(op, operands)
        if isinstance(op, ScopeOp):
            for ref in self.lookup([x.result for x in op.body.ops if isinstance(x, AllocOp)]):
                if ref.space == "semaphore":
                    self._require_zero(ref, "its scope")
        return results

    def after_step(self) -> None:
        scratch = (*self.kernel.with_role("scratch"), *self.added)
        owned = [buffer.ref for buffer in scratch if buffer.ref.space == "semaphore"]
        if self.options.checked and owned:
            with self.when(self.is_last_step()):
                for ref in owned:
                    self._require_zero(ref, "the kernel")

    def _require_zero(self, ref: Value, scope: str) -> None:
        if not self.options.checked or not ref.size:
            return
        counts = self.load(Access.whole(ref))
        wrong = self.apply(lax.ne, counts, 0)

        def error(place: str, count: Any, *position: Any) -> MinipallasError:
            name = ref.name + "".join(f"[{int(index)}]" for index in position)
            return SemaphoreError(semaphore=name, problem=f"is {count} when {scope} ends, {place}")

        self.report(
            wrong,
            error,
            lambda: [
                self.apply(first_where, wrong, counts),
                *self.first_position(wrong, Index.whole(ref.shape)),
            ],
        )

    def require_device(self, device: Value, devices: int) -> None:
        def no_such_device(place: str, device: Any) -> MinipallasError:
            detail = f"it has {devices} devices, {place}"
            return OutOfBoundsError(access=f"device {device}", ref="the mesh", detail=detail)

        is_outside = self.apply(lax.ge, self.convert(device, np.uint32), devices)
        self.report(is_outside, no_such_device, lambda: [device])

    # Semaphores

    def count(self, sem: Value) -> Value:
        if self._for_native:
            return self.add("semaphore_read", [sem], [SCALAR])[0]
        return self.convert(self.load(all_of(sem)), INT32)

    def increase(self, sem: Value, amount: Value) -> None:
        if self._for_native:
            self.add(
                "semaphore_signal", [sem, amount], (), {"has_device": False, "has_core": False}
            )
        else:
            total = self.apply(lax.add, self.count(sem), amount)
            self.store(all_of(sem), self.convert(total, sem.dtype))

    def position(self, sem: Value) -> Value:
        """The position of one semaphore in its array."""
        access = all_of(sem)
        points = [dim.index for dim in access.index.dims if isinstance(dim, Point)]
        return self.linear(points, access.ref.shape)

    def require_count(self, sem: Value, amount: Value) -> None:
        """Reports a count below `amount`, since nothing else is running that could raise it."""
        count, error = self.count(sem), never_ends(sem.root)
        is_low = self.apply(lax.lt, count, amount)
        if self.options.checked or self.options.stuck_waits == "callback":
            self.report(is_low, error, lambda: [self.position(sem), count, amount])
        elif self.options.stuck_waits == "handler":
            with self.when(is_low):
                words = self.constant(1, INT32), self.position(sem), count, amount
                self.add(
                    "host", [*words, *self.grid_point()], (), {"fn": Fault(error, self.location)}
                )

    def semaphore_signal(self, op: SemaphoreSignalOp) -> None:
        self.increase(op.semaphore, op.amount)

    def semaphore_wait(self, op: SemaphoreWaitOp) -> None:
        self.require_count(op.semaphore, op.amount)
        if op.decrements:
            self._consume(op.semaphore, op.amount)

    def semaphore_read(self, op: SemaphoreReadOp) -> list[Value]:
        return [self.count(op.semaphore)]

    def _consume(self, sem: Value, amount: Value) -> None:
        self.increase(sem, self.apply(lax.neg, amount))
        if self.options.check_copies:
            self.add("copy_waited", [sem, self.position(sem), amount], ())

    # DMA

    def dma_start(self, op: DmaStartOp) -> None:
        shape, sem = copy_shape(op.source, op.destination), op.source_semaphore or op.semaphore
        sent = signal_of(self, op.source, sem)
        self.mark_in_flight(op.source, shape, sem, sent, writes=False)
        if op.source_semaphore is not None:
            self.increase(sem, sent)
        self.transfer(op, shape, signal_of(self, op.source, op.semaphore))

    def transfer(self, op: DmaStartOp, shape: tuple[int, ...], signal: Value) -> None:
        """Moves the data of a copy of `shape`, and adds `signal` to its semaphore."""
        pieces = Pieces.ROWS if self._for_native else Pieces.WHOLE
        lower_copy(self, op.source, op.destination, op.adds, pieces, lambda view: DMA_NOTES)
        self.mark_in_flight(op.destination, shape, op.semaphore, signal, writes=True)
        self.increase(op.semaphore, signal)

    def dma_wait(self, op: DmaWaitOp) -> None:
        size = bytes_in(self, op.awaited)
        if self._for_native:
            self.add("semaphore_wait", [op.semaphore, size], (), {"decrement": True})
        else:
            self.require_count(op.semaphore, size)
            self._consume(op.semaphore, size)

    def mark_in_flight(
        self, view: Value, shape: tuple[int, ...], sem: Value, size: Value, writes: bool
    ) -> None:
        """Tells the race checks that a copy has one of its ends in use."""
        if self.options.check_copies:
            operands, params = copy_end(self, view, shape).pack()
            operands = [sem, self.position(sem), self.count(sem), size, *operands]
            self.add("copy_started", operands, (), params | {"writes": writes})


def never_ends(root: Value) -> Callable[..., MinipallasError]:
    """Makes the error of a wait for one of the semaphores in `root`, from the fault's details."""
    return functools.partial(_never_ends, root.name, root.shape)


def _never_ends(
    name: str, shape: tuple[int, ...], place: str, position: Any, count: Any, amount: Any
) -> MinipallasError:
    if not 0 <= position < (size := math.prod(shape)):
        problem = f"has {size} semaphores, and this wait is for one outside them, {place}"
        return SemaphoreError(semaphore=name, problem=problem)
    name += "".join(f"[{i}]" for i in np.unravel_index(int(position), shape))
    problem = (
        f"has {count} of the {amount} that this wait needs, and the wait can never end, {place}"
    )
    return SemaphoreError(semaphore=name, problem=problem)
