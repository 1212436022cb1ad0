"""The TPU addresses its memory in whole tiles."""

from __future__ import annotations

import enum
from collections.abc import Sequence
from typing import Any

from ....core.language.helpers import next_power_of_2
from ....core.language.refs import View
from ...capabilities import bits
from ...chips import LANES, SUBLANES
from ..sparse_core.meshes import traced_core


class Tiling(enum.Enum):
    """Whether a pipeline on a SparseCore takes its arrays to be in a TensorCore's tiles."""

    COMPACT = "compact"
    SPARSE_CORE = "sparse_core"


def dma_tile(shape: Sequence[Any], dtype: Any) -> tuple[int, ...]:
    """For each axis of an array in HBM, the multiple in which a DMA can always take it."""
    if traced_core.value is not None:  # This code will run on the CPU, which has no tiles.
        return (1,) * len(shape)
    packing = 32 // min(bits(dtype), 32)
    if len(shape) < 2:
        return (LANES * packing,) * len(shape)
    rows = min(shape[-2], SUBLANES)
    return (*[1] * (len(shape) - 2), max(next_power_of_2(rows), packing), LANES)


def moves_single_rows(array: Any) -> bool:
    """Whether a DMA can take any run of rows: of words, in an array one register wide."""
    if not isinstance(array, View):
        return False
    both = (array, array.ref)
    return all(len(x.shape) > 1 and bits(x.dtype) == 32 and x.shape[-1] <= LANES for x in both)


def ends_in_padding(array: Any, axis: int) -> bool:
    """Whether only the padding of a tile follows the end of an axis, which counts from the last."""
    if not isinstance(array, View):
        return True
    whole, tile = array.ref.shape, dma_tile(array.shape, array.dtype)[axis]
    return array.shape[axis] % tile == 0 or array.shape[axis] == whole[axis:][0]
