"""Cuts an array into the tiles of a layout, and puts them together again. Both are reshapes."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .schedule import Cut, Layout
from .storage import Storage
from .windows import read_window, write_window


@dataclasses.dataclass(frozen=True, eq=False)
class Tiling:
    """In a split array, the dimensions of a layout's cuts come just before the one they cut."""

    layout: Layout
    grid: Sequence[Any]
    filler: Any

    @property
    def storage(self) -> Storage:
        return self.layout.storage

    @functools.cached_property
    def _axes(self) -> list[int | None]:
        """The grid axis that each dimension of the split array runs along, if any."""
        return [
            axis
            for dimension in range(len(self.layout.shape))
            for axis in (*(cut.axis for cut in self._cuts(dimension)), None)
        ]

    @property
    def tile_shape(self) -> list[Any]:
        """The layout's shape, but with as many whole blocks as a symbolic size needs."""
        blocks = zip(*(buffer.block_shape for buffer in self.storage.buffers))
        return [
            _whole_blocks(length, sizes) if jax.export.is_symbolic_dim(length) else own
            for own, length, sizes in zip(self.layout.shape, self._array_shape, blocks)
        ]

    @property
    def _array_shape(self) -> tuple[Any, ...]:
        return self.storage.buffers[0].true_shape

    @property
    def split_shape(self) -> tuple[int, ...]:
        tile = iter(self.layout.shape)
        return tuple(next(tile) if axis is None else self.grid[axis] for axis in self._axes)

    def _cuts(self, dimension: int) -> list[Cut]:
        return [cut for cut in self.layout.cuts if cut.dimension == dimension]

    def _steps(self) -> list[tuple[int, int, int | None, int]]:
        """(dimension of the partly split array, start, count of tiles or None, size), in order."""
        steps: list[tuple[int, int, int | None, int]] = []
        added = 0
        for dimension, size in enumerate(self.tile_shape):
            for cut in self._cuts(dimension):
                steps.append((dimension + added, cut.start, self.grid[cut.axis], cut.size))
                added += 1
            if not self._cuts(dimension):
                steps.append(
                    (dimension + added, self.layout.origin[dimension].constant, None, size)
                )
        return steps

    def _window(self, array: Any, axis: int, start: int, size: int, filler: Any) -> Any:
        margins = [(0, 0, 0)] * array.ndim
        margins[axis] = (-start, start + size - array.shape[axis], 0)
        if margins[axis] == (0, 0, 0):
            return array
        if (
            isinstance(size, int)
            and isinstance(array.shape[axis], int)
            and not -size < start < array.shape[axis]
        ):
            return jnp.full((*array.shape[:axis], size, *array.shape[axis + 1 :]), filler)
        return lax.pad(array, filler, margins)

    def split(self, array: Any) -> Any:
        for axis, start, count, size in self._steps():
            array = self._window(array, axis, start, (count or 1) * size, self.filler)
            if count is not None:
                array = array.reshape(*array.shape[:axis], count, size, *array.shape[axis + 1 :])
        return array

    def _unsplit(self, array: Any, filler: Any) -> Any:
        steps = self._steps()
        lengths, shape = [], list(self._array_shape)
        for axis, _, count, size in steps:
            lengths.append(shape[axis])
            shape[axis : axis + 1] = [size] if count is None else [count, size]
        for (axis, start, count, size), length in zip(steps[::-1], lengths[::-1]):
            if count is not None:
                array = array.reshape(*array.shape[:axis], count * size, *array.shape[axis + 2 :])
            array = self._window(array, axis, -start, length, filler)
        return array

    def join(self, tiles: Any, initial: Any) -> Any:
        """The whole array. What no tile covers comes from `initial`, or else is the filler."""
        joined = self._unsplit(tiles, self.filler)
        if initial is None or self._covers_everything():
            return joined
        return lax.select(self._unsplit(jnp.full(tiles.shape, True), np.False_), joined, initial)

    def _covers_everything(self) -> bool:
        lengths = list(self.storage.shape)
        for cut in self.layout.cuts:
            if cut.start > 0 or cut.start + cut.size * self.grid[cut.axis] < lengths[cut.dimension]:
                return False
            lengths[cut.dimension] = cut.size
        return True

    def dim_of(self, axis: int, removed: Sequence[int]) -> int | None:
        """The dimension along `axis`, once those along the `removed` axes are gone."""
        axes = [own for own in self._axes if own not in removed]
        return axes.index(axis) if axis in axes else None

    def chunk(self, tiles: Any, windows: Mapping[int, tuple[Any, int]]) -> Any:
        """The tiles in a (start, size) window of each grid axis."""
        parts = [(0, n) if a is None else windows[a] for a, n in zip(self._axes, tiles.shape)]
        return read_window(tiles, [start for start, _ in parts], [size for _, size in parts])

    def with_chunk(self, tiles: Any, chunk: Any, starts: Mapping[int, Any]) -> Any:
        return write_window(tiles, chunk, [0 if a is None else starts[a] for a in self._axes])


def _whole_blocks(length: Any, block_sizes: Sequence[int]) -> Any:
    block = math.lcm(*block_sizes)
    return jax.core.max_dim((length + block - 1) // block, 1) * block
