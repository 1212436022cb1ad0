"""Turns the DMA and semaphores of one core into loads and stores.

A copy happens when it starts, so a wait has nothing left to do. A semaphore keeps its count only if
something can see it. What addresses another device or core stays, for the target to refuse.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax import lax

from ..importer.indexers import resolve
from ..importer.memory import write_whole
from ..ir import (
    AllocOp,
    BarrierSemaphoreOp,
    DmaStartOp,
    DmaWaitOp,
    Kernel,
    Op,
    SemaphoreReadOp,
    SemaphoreSignalOp,
    SemaphoreWaitOp,
    SyncOp,
    Value,
    ViewOp,
)
from ..rewriter import Rewriter
from .copies import Pieces, bytes_in, lower_copy, signal_of


def is_local(op: Op) -> bool:
    """Whether `op` is a copy, or a use of a semaphore, that concerns no other device or core."""
    return isinstance(op, SyncOp) and not op.is_remote and not isinstance(op, BarrierSemaphoreOp)


def has_semaphores(kernel: Kernel) -> bool:
    refs = [x.ref for x in kernel.buffers] + [x for op in kernel.body.walk() for x in op.results]
    return any(ref.space == "semaphore" for ref in refs)


def lower_local_dma(kernel: Kernel, takes: Callable[[Op], bool] = is_local) -> Kernel:
    """Replaces the ops for which `takes` is true. They must be local."""
    return _Copier(kernel, takes).run()


class _Copier(Rewriter):
    def __init__(self, kernel: Kernel, takes: Callable[[Op], bool]) -> None:
        super().__init__(kernel)
        self._takes = takes
        ops = (op for op in kernel.body.walk() if isinstance(op, SyncOp))
        readers = (op for op in ops if isinstance(op, SemaphoreReadOp) or not takes(op))
        self._counted = {sem.root for op in readers for sem in op.semaphores}
        self._counted |= {x.ref for x in kernel.outputs} | {x.ref for x, _ in kernel.aliases}

    def run(self) -> Kernel:
        kernel = self.kernel
        fresh = [x.ref for x in kernel.with_role("output", "scratch") if x.alias is None]
        with self.region() as body:
            self._zero_at_the_first_step([x for x in fresh if self._counts(x)])
            self.rewrite_ops(kernel.body.ops)
        used = {x.root for op in body.walk() if not isinstance(op, ViewOp) for x in op.operands}
        idle = [x for x in kernel.with_role("scratch") if x.ref not in used]
        return kernel.replace(body=body, buffers=tuple(x for x in kernel.buffers if x not in idle))

    def rewrite_op(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        if self._takes(op):
            return self._lower(op.with_values(operands, op.results))
        results = self.copy(op, operands)
        if isinstance(op, AllocOp) and self._counts(op.result):
            self._counted.add(results[0])
            self._zero(results[0])
        return results

    def _lower(self, op: Op) -> Sequence[Value]:
        if isinstance(op, SemaphoreReadOp):
            return [self.convert(self.load(resolve(self, op.semaphore, ())), np.int32)]
        if isinstance(op, DmaStartOp):
            lower_copy(self, op.source, op.destination, op.adds, Pieces.TILES)
            for sem in op.semaphores:
                self._change(sem, lax.add, signal_of(self, op.source, sem))
        elif isinstance(op, DmaWaitOp):
            self._change(op.semaphore, lax.sub, bytes_in(self, op.awaited))
        elif isinstance(op, SemaphoreSignalOp):
            self._change(op.semaphore, lax.add, op.amount)
        elif isinstance(op, SemaphoreWaitOp) and op.decrements:
            self._change(op.semaphore, lax.sub, op.amount)
        return ()

    def _counts(self, sem: Value) -> bool:
        return sem.space == "semaphore" and sem.root in self._counted

    def _zero(self, sems: Value) -> None:
        write_whole(self, sems, self.full(sems.shape, 0, sems.dtype))

    def _zero_at_the_first_step(self, refs: Sequence[Value]) -> None:
        if not refs:
            return
        own = (number for number, axis in enumerate(self.grid) if not axis.batched)
        firsts = [self.apply(lax.eq, self.grid_query("program_id", axis), 0) for axis in own]
        both = functools.partial(self.apply, lax.bitwise_and)
        is_first = functools.reduce(both, firsts, self.constant(True, np.bool_))
        with self.region() as later:
            pass
        with self.region() as first:
            for ref in refs:
                self._zero(ref)
        self.add("cond", [is_first], (), regions=[later, first])

    def _change(self, sem: Value, by: Any, amount: Value) -> None:
        if self._counts(sem):
            place = resolve(self, sem, ())
            self.store(place, self.apply(by, self.load(place), self.convert(amount, sem.dtype)))
