"""DMAs and semaphores."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ...core import errors
from ...core.language.memory import dma_semaphore
from ...lowering.ir import DmaStartOp, DmaWaitOp, Op, RefIndexOp, RefType, SyncOp, Value
from ...lowering.table import TABLE, only_if, reject
from ..bindings import ir, tpu
from ..capabilities import bits
from ..chips import LANES
from ..emitter import Emitter, Ref
from .addressing import as_range
from .memory import whole_memref
from .registry import BACKEND, emits, when


def _memrefs(context: Emitter, op: Op, operands: Sequence[Any]) -> list[ir.Value]:
    pairs = zip(operands, op.operands)
    return [whole_memref(context, ref, like) for ref, like in pairs if like.is_ref]


def _destination(op: SyncOp, operands: Sequence[Any]) -> dict[str, ir.Value]:
    """The device and the core that an op addresses, among its emitted operands."""
    named = zip(op.named_operands, operands)
    return {f"{name}_id": value for name, value in named if name in ("device", "core")}


def _misaligned_slice(view: Value, target: Any) -> str | None:
    """What is certainly wrong with one end of a DMA. libtpu has further rules of its own."""
    if not isinstance(view.producer, RefIndexOp):
        return None
    access, width = view.producer.access, bits(view.dtype)
    rules = [
        # From v6 on, some copies may start and end within a row of a tile.
        ("last", LANES, True) if target.info.generation < 6 else ("last", 32 // width, False),
        ("second-to-last", 32 // width, True),
    ]
    axes = zip(map(as_range, access.index.dims[::-1]), access.ref.shape[::-1], rules)
    for dim, extent, (name, multiple, ends_aligned) in axes:
        start, size = dim.start, dim.size
        if not (isinstance(start, int) and isinstance(size, int)):
            continue
        if start % multiple or (ends_aligned and size % multiple and start + size != extent):
            return (
                f"it takes {start}:{start + size} of the {name} dimension, and a DMA of "
                f"{view.dtype} moves that dimension in multiples of {multiple}"
            )
    return None


def _misaligned_copy(op: DmaStartOp, target: Any) -> errors.MinipallasError | None:
    ends = op.source, op.destination
    if any(view.space == "smem" for view in ends):
        return None
    for view in ends:
        if problem := _misaligned_slice(view, target):
            return errors.TilingError(
                target=target.label,
                operand=f"the copy of a slice of {view.root.name}",
                problem=problem,
                remedy="Copy an aligned slice around it to VMEM, and slice the loaded value.",
            )
    return None


TABLE.add(
    reject(
        "dma_start",
        target=BACKEND,
        guard=lambda op, target: only_if(_misaligned_copy(op, target)),
        error=_misaligned_copy,  # type: ignore[arg-type]
    )
)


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
