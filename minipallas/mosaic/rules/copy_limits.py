"""Refuses the DMAs that libtpu certainly would. It has further rules of its own."""

from __future__ import annotations

from typing import Any

from ...core import errors
from ...lowering.analysis.integers import known_multiple
from ...lowering.guards import only_if
from ...lowering.ir import DmaStartOp, RefIndexOp, Value
from ...lowering.ir.indexing import Access
from ...lowering.table import TABLE, reject
from ..capabilities import bits
from ..chips import LANES
from ..hardware import Tpu
from ..language.pipeline.tiles import dma_tile
from .addressing import as_range
from .registry import BACKEND

_AROUND = "Copy an aligned slice around it to VMEM, and slice the loaded value."


def _cuts_a_word_or_a_row(access: Access, target: Tpu) -> tuple[str, str] | None:
    """The problem and the remedy, if a static slice starts or ends where no DMA can."""
    dtype = access.ref.dtype
    packing = 32 // bits(dtype)
    rules = [
        # From v6 on, some copies may start and end within a row of a tile.
        ("last", LANES, True) if target.info.generation < 6 else ("last", packing, False),
        ("second-to-last", packing, True),
    ]
    axes = zip(map(as_range, access.index.dims[::-1]), access.ref.shape[::-1], rules)
    for dim, extent, (name, multiple, ends_aligned) in axes:
        start, size = dim.start, dim.size
        if not (isinstance(start, int) and isinstance(size, int)):
            continue
        if start % multiple or (ends_aligned and size % multiple and start + size != extent):
            problem = (
                f"it takes {start}:{start + size} of the {name} dimension, and a DMA of "
                f"{dtype} moves that dimension in multiples of {multiple}"
            )
            return problem, _AROUND
    return None


def _cuts_a_tile(access: Access) -> tuple[str, str] | None:
    """The problem and the remedy, if a slice's rows may start or end inside a tile.

    Only in an array that is one tile wide does each row follow the one before it in memory.
    """
    ref = access.ref
    views = [view for view in ref.views if not isinstance(view, RefIndexOp)]
    array = views[0].result if views else ref.root
    if ref.ndim < 2 or array.shape[-1] is None or array.shape[-1] <= LANES:
        return None
    rows, extent = as_range(access.index.dims[-2]), ref.shape[-2]
    tile = dma_tile(array.shape, array.dtype)[-2]
    start, size = rows.start, rows.size
    is_static = isinstance(start, int) and isinstance(size, int)
    if isinstance(size, int) and size <= 1:
        return None
    is_last = is_static and start + size == extent
    if _is_multiple(start, tile) and (is_last or _is_multiple(size, tile)):
        return None
    rule = f"a DMA moves the rows of an array wider than {LANES} in multiples of {tile}"
    if is_static:
        return (
            f"it takes {start}:{start + size} of the second-to-last dimension, and {rule}",
            _AROUND,
        )
    problem = f"the start or the number of its rows may not be a multiple of {tile}, and {rule}"
    return problem, f"If they are multiples, say so with pl.multiple_of. Otherwise: {_AROUND}"


def _is_multiple(number: Any, factor: int) -> bool:
    return (number if isinstance(number, int) else known_multiple(number)) % factor == 0


def _slices(end: Value) -> list[Access]:
    """The slices that make one end of a DMA, the last first, as far back as any other view."""
    found = []
    for view in end.views:
        if not isinstance(view, RefIndexOp):
            break
        found.append(view.access)
    return found


def _misaligned_copy(op: DmaStartOp, target: Tpu) -> errors.MinipallasError | None:
    ends = op.source, op.destination
    if any(end.space == "smem" for end in ends):
        return None
    for end in ends:
        slices = _slices(end)
        faults = [_cuts_a_word_or_a_row(access, target) for access in slices[:1]]
        if end.ndim > 1 and end.shape[-2] != 1:
            faults += map(_cuts_a_tile, slices)
        for problem, remedy in filter(None, faults):
            operand = f"the copy of a slice of {end.root.name}"
            return errors.TilingError(
                target=target.label, operand=operand, problem=problem, remedy=remedy
            )
    return None


def _unreachable_host(op: DmaStartOp, target: Tpu) -> errors.MinipallasError | None:
    """The host's runtime makes a copy to or from its memory, and reaches only HBM."""
    for end, other, way in (
        (op.source, op.destination, "from"),
        (op.destination, op.source, "to"),
    ):
        if not target.is_on_the_host(end):
            continue
        indices = (view.access.index.dims for view in end.views if isinstance(view, RefIndexOp))
        is_computed = any(not isinstance(as_range(d).start, int) for dims in indices for d in dims)
        if other.space in ("default", "vmem", "smem"):
            near = "SMEM" if other.space == "smem" else "VMEM"
            access = f"copy {'to' if way == 'from' else 'from'} {near} straight {way}"
            remedy = "Copy by way of a buffer in HBM, such as another output in pl.ANY."
        elif is_computed and target.info.generation <= 4:
            access = f"copy {way} a computed position in"
            remedy = "Branch on the position, and copy a static slice in each branch."
        else:
            continue
        return errors.MemorySpaceError(
            target=target.label,
            access=access,
            ref=end.root.name,
            memory_space="host memory",
            remedy=remedy,
        )
    return None


def _refusing(error: Any) -> Any:
    return reject(
        "dma_start",
        target=BACKEND,
        guard=lambda op, target: only_if(error(op, target)),
        error=error,
    )


TABLE.add(_refusing(_unreachable_host), _refusing(_misaligned_copy))
