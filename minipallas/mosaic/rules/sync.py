"""DMAs and semaphores."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ...lowering.ir import Op, RefType
from ..bindings import ir, tpu
from ..emitter import Emitter, Ref
from .memory import whole_memref
from .registry import emits, when


def _memrefs(context: Emitter, op: Op, operands: Sequence[Any]) -> list[ir.Value]:
    pairs = zip(operands, op.operands)
    return [whole_memref(context, ref, like) for ref, like in pairs if like.is_ref]


def _destination(op: Op, operands: Sequence[Any]) -> dict[str, ir.Value]:
    """The device and the core that an op addresses, which are its last operands."""
    names = [f"{name}_id" for name in ("device", "core") if op.params[f"has_{name}"]]
    return dict(zip(names, operands[len(operands) - len(names) :]))


def _is_remote(op: Op) -> bool:
    return op.params["has_device"] or op.params["has_core"]


def _why_not_started(op: Op, target: Any) -> str | None:
    if op.params["add"]:
        return "a TensorCore's DMA cannot add"
    if op.params["has_src_sem"] and not _is_remote(op):
        return "a copy within one core signals only one semaphore, so it takes no src_sem"
    return None


@emits("dma_start", cell=None, guard=_why_not_started)
def start_dma(context: Emitter, op: Op, *operands: Any) -> None:
    source, target, received, *sent = _memrefs(context, op, operands)
    tpu.enqueue_dma(
        source,
        target,
        target_semaphore=received,
        source_semaphore=sent[0] if sent else None,
        priority=op.params["priority"],
        **_destination(op, operands),
    )


@emits("dma_wait", cell=None)
def wait_for_dma(context: Emitter, op: Op, *operands: Any) -> None:
    source, target, semaphore = _memrefs(context, op, operands)
    if op.params["side"] == "destination":
        tpu.wait_dma2(semaphore, source, target, **_destination(op, operands))
    else:
        # A wait counts the bytes of its last ref. Mosaic writes the sender's with zeros for ids.
        zero = context.constant(0)
        tpu.wait_dma2(semaphore, target, source, device_id=zero, core_id=zero)


@emits("semaphore_signal", cell=None)
def signal(context: Emitter, op: Op, semaphore: Ref, amount: ir.Value, *place: ir.Value) -> None:
    tpu.sem_signal(semaphore.memref, amount, **_destination(op, place))


@emits(
    "semaphore_wait",
    cell=None,
    guard=when(lambda op: op.params["decrement"], "a wait always decrements the semaphore"),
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
