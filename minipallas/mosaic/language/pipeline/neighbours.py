"""Keeps a store that a TPU rounds up to whole tiles from changing what follows its block."""

from __future__ import annotations

from typing import Any

import numpy as np
from jax import lax

from ....core import compat
from ....core.access import store
from ....core.control import run_scoped, when
from ....core.hints import multiple_of
from ....core.memory import TpuMemorySpace
from ....core.refs import View, as_view
from ....core.sync import sync_copy
from .windows import Tail


def take_in(array: View, index: tuple[Any, ...], buffer: View, tail: Tail) -> None:
    """Fills the rest of the last tile in `buffer` with what `array[index]` has there now."""
    moved = [part for part in index if isinstance(part, compat.Slice)]
    axis = sum(isinstance(part, compat.Slice) for part in index[: tail.axis])

    def replaced(parts: Any, position: int, part: Any) -> tuple[Any, ...]:
        return (*parts[:position], part, *parts[position:][1:])

    def merge(strip: Any) -> None:
        offset = multiple_of(np.int32(0) + moved[axis].size - tail.tile, tail.tile)
        last, filled = compat.Slice(offset, tail.tile), [compat.Slice(0, x.size) for x in moved]
        part = as_view(strip).at[replaced(filled, axis, slice(None))]
        in_array = compat.Slice(moved[axis].start + offset, tail.tile)
        sync_copy(array.at[replaced(index, tail.axis, in_array)], part)
        own = buffer[replaced([slice(None)] * len(moved), axis, last)]
        store(strip, ..., own, mask=lax.broadcasted_iota(np.int32, own.shape, axis) < tail.own)
        sync_copy(part, buffer.at[replaced(filled, axis, last)])

    shape = replaced(buffer.shape, axis, tail.tile)
    when(tail.spills)(lambda: run_scoped(merge, TpuMemorySpace.VMEM(shape, buffer.dtype)))
