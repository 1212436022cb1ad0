"""Which loads and stores the TPU can make in one instruction per register."""

from __future__ import annotations

from typing import Any

import numpy as np

from ...lowering.analysis.accesses import axes_that_may_leave
from ...lowering.analysis.integers import known_multiple
from ...lowering.ir import Value
from ...lowering.ir.indexing import Access, Dim, Point, Range
from ..capabilities import bits
from ..chips import LANES, TpuInfo

VMEM_SPACES = ("default", "vmem")


def as_range(dim: Dim) -> Range:
    """A point is a range of one."""
    if isinstance(dim, Point):
        return Range(dim.index, 1)
    assert isinstance(dim, Range)
    return dim if dim.size != 1 else Range(dim.start, 1)


def tile_of(ref: Any, info: TpuInfo) -> tuple[int, ...]:
    """For each axis of a ref, what a traced start must be a multiple of."""
    rank = len(ref.shape)
    if rank == 1:
        return (LANES * 32 // bits(ref.dtype),)
    rows = info.get_sublane_tiling(np.int32 if ref.dtype == np.bool_ else ref.dtype)
    return (*[1] * rank, rows, LANES)[2:][:rank] if rank else ()


def _is_one_register_wide(ref: Value) -> bool:
    """Whether a ref's rows are consecutive in memory, so that any can start an access."""
    return (
        ref.ndim > 1 and bits(ref.dtype) == 32 and max(ref.shape[-1], ref.root.shape[-1]) <= LANES
    )


def awkward_axes(access: Access, info: TpuInfo) -> tuple[int, ...]:
    """The axes along which the chip cannot do a VMEM access's stride, start or overhang."""
    ref, dims = access.ref, [as_range(dim) for dim in access.index.dims]
    narrow = _is_one_register_wide(ref)
    strides = narrow and dims[-1].start == 0 and dims[-1].stride == 1 and access.mask is None
    # The elements that a mask turns off may lie outside the ref.
    leaving = [] if access.mask is None else axes_that_may_leave(access)
    found = []
    for axis, (dim, tile) in enumerate(zip(dims, tile_of(ref, info))):
        is_rows = axis == ref.ndim - 2
        # libtpu spreads one long row over the sublanes of a register, wherever that row lies.
        is_long_row = bits(ref.dtype) == 32 and dim.size == 1 and dims[-1].size > LANES
        anywhere = is_rows and (narrow or is_long_row)
        aligned = isinstance(dim.start, int) or anywhere or known_multiple(dim.start) % tile == 0
        if not aligned or axis in leaving or (dim.stride != 1 and not strides):
            found.append(axis)
    return tuple(found)
