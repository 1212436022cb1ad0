"""Turns DMA and semaphores into loads and stores. A copy happens as soon as it starts."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from jax import lax

from ...core.errors import MinipallasError, SemaphoreError
from ...lowering.ir import (
    AllocOp,
    DmaStartOp,
    DmaWaitOp,
    Op,
    ScopeOp,
    SemaphoreReadOp,
    SemaphoreSignalOp,
    SemaphoreWaitOp,
    Value,
)
from ...lowering.ir.indexing import Index, Point
from ...lowering.ir.ops.memory import all_of
from ...lowering.passes.copies import bytes_in, copy_end, copy_shape, lower_copy, signal_of
from ...lowering.table import is_deferred
from ..instrument import INT32, first_where, whole
from .arrivals import Hoisting

# The notes of an access that is one end of a copy. Checked mode's messages use them.
DMA_NOTES = {"what": "a DMA"}


class SyncLowering(Hoisting):
    """Every semaphore becomes a scratch buffer of the whole call."""

    def hoists(self, ref: Value) -> bool:
        return ref.space == "semaphore" or super().hoists(ref)

    def rewrite_op(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        if self.is_hoisted(op):
            return self.lookup(op.results)
        if is_deferred(op, "sync"):
            return getattr(self, op.name)(op.with_values(operands, op.results)) or ()
        results = self.copy(op, operands)
        if isinstance(op, ScopeOp):
            for ref in self.lookup([x.result for x in op.regions[0].ops if isinstance(x, AllocOp)]):
                if ref.space == "semaphore":
                    self._require_zero(ref, "its scope")
        return results

    def after_step(self) -> None:
        scratch = (*self.kernel.with_role("scratch"), *self.added)
        owned = [buffer.ref for buffer in scratch if buffer.ref.space == "semaphore"]
        if self.options.checked and owned:
            with self.when(self.is_step(last=True)):
                for ref in owned:
                    self._require_zero(ref, "the kernel")

    def _require_zero(self, ref: Value, scope: str) -> None:
        if not self.options.checked or not ref.size:
            return
        counts = self.load(whole(ref))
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

    # Semaphores

    def count(self, sem: Value) -> Value:
        return self.convert(self.load(all_of(sem)), INT32)

    def increase(self, sem: Value, amount: Value) -> None:
        total = self.apply(lax.add, self.count(sem), amount)
        self.store(all_of(sem), self.convert(total, sem.dtype))

    def position(self, sem: Value) -> Value:
        """That of one semaphore in its array."""
        access = all_of(sem)
        points = [dim.index for dim in access.index.dims if isinstance(dim, Point)]
        return self.linear(points, access.ref.shape)

    def wait_for(self, sem: Value, amount: Value) -> None:
        """Nothing else is running, so the count must be there already."""
        count = self.count(sem)
        self.report(
            self.apply(lax.lt, count, amount),
            lambda *details: never_ends(sem.root, *details),
            lambda: [self.position(sem), count, amount],
        )

    def semaphore_signal(self, op: SemaphoreSignalOp) -> None:
        self.increase(op.semaphore, op.amount)

    def semaphore_wait(self, op: SemaphoreWaitOp) -> None:
        self.wait_for(op.semaphore, op.amount)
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
        self.started(op.source, shape, sem, sent, writes=False)
        if op.source_semaphore is not None:
            self.increase(sem, sent)
        self.transfer(op, shape, signal_of(self, op.source, op.semaphore))

    def transfer(self, op: DmaStartOp, shape: tuple[int, ...], signal: Value) -> None:
        """Moves the data of a copy of `shape`, and adds `signal` to its semaphore."""
        lower_copy(self, op.source, op.destination, op.adds, notes=lambda view: DMA_NOTES)
        self.started(op.destination, shape, op.semaphore, signal, writes=True)
        self.increase(op.semaphore, signal)

    def dma_wait(self, op: DmaWaitOp) -> None:
        size = bytes_in(self, op.awaited)
        self.wait_for(op.semaphore, size)
        self._consume(op.semaphore, size)

    def started(
        self, view: Value, shape: tuple[int, ...], sem: Value, size: Value, writes: bool
    ) -> None:
        """Tells the race checks that a copy has one of its ends in use."""
        if self.options.check_copies:
            operands, params = copy_end(self, view, shape).pack()
            operands = [sem, self.position(sem), self.count(sem), size, *operands]
            self.add("copy_started", operands, (), params | {"writes": writes})


def never_ends(root: Value, place: str, position: Any, count: Any, amount: Any) -> MinipallasError:
    if not 0 <= position < root.size:
        problem = f"has {root.size} semaphores, and this wait is for one outside them, {place}"
        return SemaphoreError(semaphore=root.name, problem=problem)
    name = root.name + "".join(f"[{i}]" for i in np.unravel_index(int(position), root.shape))
    problem = (
        f"has {count} of the {amount} that this wait needs, and the wait can never end, {place}"
    )
    return SemaphoreError(semaphore=name, problem=problem)
