"""DMAs and semaphores."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ...core.language.memory import dma_semaphore
from ...lowering.guards import when
from ...lowering.ir import DmaStartOp, DmaWaitOp, Op, RefType, SyncOp
from ..bindings import ir, tpu
from ..emitter import Emitter, Ref
from .memory import whole_memref
from .registry import emits


def _memrefs(context: Emitter, op: Op, operands: Sequence[Any]) -> list[ir.Value]:
    pairs = zip(operands, op.operands)
    return [whole_memref(context, ref, like) for ref, like in pairs if like.is_ref]


def _destination(op: SyncOp, operands: Sequence[Any]) -> dict[str, ir.Value]:
    """The device and the core that an op addresses, among its emitted operands."""
    named = zip(op.named_operands, operands)
    return {f"{name}_id": value for name, value in named if name in ("device", "core")}


def _why_not_started(op: DmaStartOp, target: Any) -> str | None:
    if target.info.generation < 6 and any(sem.dtype != dma_semaphore for sem in op.semaphores):
        return "before TPU v6, a copy can signal only a DMA semaphore"
    if op.adds:
        return "a TensorCore's DMA cannot add"
    if op.source_semaphore is not None and not op.is_remote:
        return "a copy within one core signals only one semaphore, so it takes no src_sem"
    return None


@emits("dma_start", cell=None, guard=_why_not_started)
def start_dma(context: Emitter, op: DmaStartOp, *operands: Any) -> None:
    source, target, received, *sent = _memrefs(context, op, operands)
    tpu.enqueue_dma(
        source,
        target,
        target_semaphore=received,
        source_semaphore=sent[0] if sent else None,
        priority=op.priority,
        **_destination(op, operands),
    )


@emits("dma_wait", cell=None)
def wait_for_dma(context: Emitter, op: DmaWaitOp, *operands: Any) -> None:
    source, target, semaphore = _memrefs(context, op, operands)
    if not op.awaits_source:
        tpu.wait_dma2(semaphore, source, target, **_destination(op, operands))
    else:
        # A wait counts the bytes of its last ref. Mosaic writes the sender's with zeros for ids.
        zero = context.constant(0)
        tpu.wait_dma2(semaphore, target, source, device_id=zero, core_id=zero)


@emits("semaphore_signal", cell=None)
def signal(
    context: Emitter, op: SyncOp, semaphore: Ref, amount: ir.Value, *place: ir.Value
) -> None:
    tpu.sem_signal(semaphore.memref, amount, **_destination(op, [semaphore, amount, *place]))


@emits(
    "semaphore_wait",
    cell=None,
    guard=when(lambda op: op.decrements, "a wait always decrements the semaphore"),
)
def wait(context: Emitter, op: Op, semaphore: Ref, amount: ir.Value) -> None:
    tpu.sem_wait(semaphore.memref, amount)


@emits("semaphore_read", cell=None)
def read(context: Emitter, op: Op, semaphore: Ref) -> ir.Value:
    return tpu.sem_read(semaphore.memref)


@emits("get_barrier_semaphore", cell=None)
def barrier(context: Emitter, op: Op) -> Ref:
    assert isinstance(op.result.type, RefType)
    return Ref(tpu.sem_barrier(context.memref_type(op.result.type, ())))
