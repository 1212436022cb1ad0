"""Keeps a store that a TPU rounds up to whole tiles from changing what follows its block."""

from __future__ import annotations

from typing import Any

import jax
import numpy as np
from jax import lax

from ....core import compat
from ....core.language.access import store
from ....core.language.control import run_scoped, when
from ....core.language.hints import multiple_of
from ....core.language.memory import TpuMemorySpace
from ....core.language.refs import View
from ....core.language.sync import sync_copy
from .windows import Tail


def take_in(array: View, index: tuple[Any, ...], buffer: View, tail: Tail) -> None:
    """Fills the rest of the last tile in `buffer` with what `array[index]` has there now."""
    moved = [part for part in index if isinstance(part, compat.Slice)]
    axis = sum(isinstance(part, compat.Slice) for part in index[: tail.axis])

    def replaced(parts: Any, position: int, part: Any) -> tuple[Any, ...]:
        return (*parts[:position], part, *parts[position:][1:])

    def merge(strip: Any, *staging: Any) -> None:
        offset = multiple_of(np.int32(0) + moved[axis].size - tail.tile, tail.tile)
        last, filled = compat.Slice(offset, tail.tile), [compat.Slice(0, x.size) for x in moved]
        in_strip, in_buffer = (replaced(filled, axis, part) for part in (slice(None), last))
        in_array = replaced(index, tail.axis, compat.Slice(moved[axis].start + offset, tail.tile))
        sync_copy(array.at[in_array], strip.at[in_strip])
        if staging:
            sync_copy(buffer.at[in_buffer], staging[0].at[in_strip])
            own = staging[0][...]
        else:
            own = buffer[replaced([slice(None)] * len(moved), axis, last)]
        store(strip, ..., own, mask=lax.broadcasted_iota(np.int32, own.shape, axis) < tail.own)
        sync_copy(strip.at[in_strip], buffer.at[in_buffer])

    strips = [TpuMemorySpace.VMEM(replaced(buffer.shape, axis, tail.tile), buffer.dtype)]
    if jax.typeof(buffer.ref).memory_space is TpuMemorySpace.SMEM:  # No vector loads from there.
        strips *= 2
    when(tail.spills)(lambda: run_scoped(merge, *strips))
