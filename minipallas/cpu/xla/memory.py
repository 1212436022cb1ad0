"""Reads and writes of arrays through an `Index`. Nothing here costs more than what it selects.

Out of bounds, a read gives the filler and a write does nothing.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ...lowering.importer.indexers import positions
from ...lowering.ir.indexing import Gather, Index, Point, Range
from .windows import read_window, write_window

# A sparser slice is gathered, since its window would be mostly gaps.
_WIDEST_STRIDE = 8


@dataclasses.dataclass(frozen=True)
class Selection:
    """An index of JAX arrays. `inside` says in which dimensions it is proved to be in bounds."""

    index: Index
    inside: tuple[bool, ...]
    filler: Any

    @property
    def is_window(self) -> bool:
        ranges = [dim for dim in self.index.dims if isinstance(dim, Range) and dim.size > 1]
        return not self.index.has_arrays and all(dim.stride <= _WIDEST_STRIDE for dim in ranges)

    @property
    def ranges(self) -> list[Range]:
        return [Range(dim.index, 1) if isinstance(dim, Point) else dim for dim in self.index.dims]  # type: ignore[misc]


def read(array: Any, selection: Selection) -> Any:
    index = selection.index
    if not array.size or not math.prod(index.shape):
        return jnp.full(index.shape, selection.filler)
    if selection.is_window:
        return _read_ranges(array, selection).reshape(index.shape)
    if index.has_arrays and any(isinstance(dim, Range) for dim in index.dims):
        return _read_rows(array, selection)
    where, valid = _elements(array, selection)
    return jnp.where(valid, array.at[where].get(mode="clip"), selection.filler)


def write(array: Any, selection: Selection, value: Any, mask: Any = None) -> Any:
    if not array.size or not value.size:
        return array
    if selection.is_window:
        return _write_ranges(array, selection, value, mask)
    return scatter(array, selection, mask).set(value, mode="drop")


def scatter(array: Any, selection: Selection, mask: Any) -> Any:
    """`array.at[...]` for the selected elements. Use it with `mode="drop"`."""
    where, valid = _elements(array, selection)
    valid = valid if mask is None else valid & mask
    return array.at[(jnp.where(valid, where[0], array.shape[0]), *where[1:])]


def _elements(array: Any, selection: Selection) -> tuple[tuple[Any, ...], Any]:
    where = positions(selection.index)
    valid = jnp.full(selection.index.shape, True)
    for position, size, inside in zip(where, array.shape, selection.inside):
        if not inside:
            valid &= (position >= 0) & (position < size)
    return tuple(where), valid


def _read_rows(array: Any, selection: Selection) -> Any:
    """Gathers whole slices, which XLA copies far faster than single elements."""
    index = selection.index

    def row(*points: Any) -> Any:
        given = iter(points)
        dims = [Point(next(given)) if isinstance(dim, Gather) else dim for dim in index.dims]
        return read(array, dataclasses.replace(selection, index=Index(tuple(dims))))

    arrays = [dim.indices.ravel() for dim in index.dims if isinstance(dim, Gather)]
    return jax.vmap(row, out_axes=index.array_position)(*arrays).reshape(index.shape)


def _clamped(array: Any, selection: Selection) -> tuple[list[Any], list[int], list[Any]]:
    """The window of `array` nearest to the selection: starts, sizes, and how far it had to move."""
    starts, sizes, shifts = [], [], []
    for dim, length, inside in zip(selection.ranges, array.shape, selection.inside):
        size = min(dim.extent, length)
        start = dim.start if inside else _clip(dim.start, 0, length - size)
        starts.append(start)
        sizes.append(size)
        shifts.append(None if inside else dim.start - start)
    return starts, sizes, shifts


def _clip(value: Any, low: int, high: int) -> Any:
    return min(max(value, low), high) if isinstance(value, int) else jnp.clip(value, low, high)


def _shifted(window: Any, shifts: Sequence[Any], sizes: Sequence[int], filler: Any) -> Any:
    """`sizes` elements of `window` from `shifts` on, with the filler for those that it lacks."""
    for axis, (shift, size) in enumerate(zip(shifts, sizes)):
        if shift is None:
            continue
        if size == window.shape[axis] == 1:
            window = jnp.where(shift == 0, window, filler)
            continue
        margins = [(size, size, 0) if a == axis else (0, 0, 0) for a in range(window.ndim)]
        start = _clip(shift, -size, window.shape[axis]) + size
        window = read_window(
            lax.pad(window, filler, margins),
            [start if a == axis else 0 for a in range(window.ndim)],
            [size if a == axis else length for a, length in enumerate(window.shape)],
        )
    return window


def _read_ranges(array: Any, selection: Selection) -> Any:
    starts, sizes, shifts = _clamped(array, selection)
    ranges = selection.ranges
    window = read_window(array, starts, sizes)
    window = _shifted(window, shifts, [dim.extent for dim in ranges], selection.filler)
    return lax.slice(window, [0] * window.ndim, window.shape, [d.stride for d in ranges])


def _write_ranges(array: Any, selection: Selection, value: Any, mask: Any) -> Any:
    ranges = selection.ranges
    shape = [dim.size for dim in ranges]
    starts, sizes, shifts = _clamped(array, selection)
    gaps = [(0, 0, dim.stride - 1 if dim.size > 1 else 0) for dim in ranges]
    if mask is None and all(selection.inside) and not any(gap for _, _, gap in gaps):
        return write_window(array, value.reshape(shape), starts)

    def spread(part: Any) -> Any:
        zero = np.zeros((), part.dtype)
        back = [None if shift is None else -shift for shift in shifts]
        return _shifted(lax.pad(part.reshape(shape), zero, gaps), back, sizes, zero)

    mask = jnp.full(shape, True) if mask is None else mask
    merged = lax.select(spread(mask), spread(value), read_window(array, starts, sizes))
    return write_window(array, merged, starts)


def reinterpret(array: Any, dtype: np.dtype, shape: Sequence[int]) -> Any:
    """Reinterprets memory as a TPU does: narrow elements of adjacent rows share a word."""
    if array.shape == tuple(shape):
        return lax.bitcast_convert_type(array, dtype)
    # XLA merges two bitcasts that each change the width into one of the wrong shape.
    array = lax.optimization_barrier(array)
    if array.shape[-2] < shape[-2]:
        return jnp.moveaxis(lax.bitcast_convert_type(array, dtype), -1, -2).reshape(shape)
    grouped = array.reshape(*shape[:-1], -1, shape[-1])
    return lax.bitcast_convert_type(jnp.moveaxis(grouped, -2, -1), dtype)
