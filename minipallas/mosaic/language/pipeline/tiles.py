"""The TPU addresses its memory in whole tiles."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ....core.helpers import next_power_of_2
from ...capabilities import bits
from ...chips import LANES, SUBLANES


def dma_tile(shape: Sequence[Any], dtype: Any) -> tuple[int, ...]:
    """For each axis of an array in HBM, the multiple in which a DMA can always take it."""
    packing = 32 // min(bits(dtype), 32)
    if len(shape) < 2:
        return (LANES * packing,) * len(shape)
    rows = min(shape[-2], SUBLANES)
    return (*[1] * (len(shape) - 2), max(next_power_of_2(rows), packing), LANES)
