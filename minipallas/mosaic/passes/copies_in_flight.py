"""Finds the buffers that a DMA may be filling while the kernel stores to them.

Many stores are built as a load, a change and a store of a larger box. In these buffers that would
undo the DMA, so `rules/sparing_stores.py` writes only the words that change.
"""

from __future__ import annotations

from collections.abc import Sequence

from ...lowering.ir import AccessOp, DmaStartOp, DmaWaitOp, Kernel, Op, RefIndexOp, Value
from ...lowering.ir.indexing import Range
from ..hardware import BufferKey, buffer_key


def copies_in_flight(kernel: Kernel) -> dict[BufferKey, bool]:
    """The buffers in flight, each with whether a DMA fills only part of its last two axes."""
    found: dict[BufferKey, bool] = {}
    for region in (kernel.body, *(inner for op in kernel.body.walk() for inner in op.regions)):
        for position, op in enumerate(region.ops):
            if isinstance(op, DmaStartOp) and not _ends_first(op, region.ops, position):
                key = buffer_key(op.destination)
                found[key] = found.get(key, False) or not _is_whole_matrices(op.destination)
    for source, output in kernel.aliases:  # `aliases.py` may use the one ref for the other.
        if (key := buffer_key(source.ref)) in found:
            found[buffer_key(output.ref)] = found[key] or found.get(buffer_key(output.ref), False)
    return found


def _ends_first(start: DmaStartOp, ops: Sequence[Op], position: int) -> bool:
    """Whether a local copy is waited for before the next store to its buffer."""
    target, semaphore = start.destination, start.semaphore
    if start.is_remote:
        return False
    for op in map(ops.__getitem__, range(position + 1, len(ops))):
        if isinstance(op, DmaWaitOp) and op.destination is target and op.semaphore is semaphore:
            return True
        inside = (op, *(each for region in op.regions for each in region.walk()))
        stored = (view for each in inside if isinstance(each, AccessOp) for view in each.writes)
        if any(view.root is target.root for view in stored):
            return False
    return False


def _is_whole_matrices(view: Value) -> bool:
    for op in view.views:
        if not isinstance(op, RefIndexOp):
            return False
        access = op.access
        if list(access.index.dims[-2:]) != [Range(0, size) for size in access.ref.shape[-2:]]:
            return False
    return True
