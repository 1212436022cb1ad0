"""The one lowering of a DMA to accesses, for every target that has no DMA engine."""

from __future__ import annotations

import dataclasses
import enum
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from jax import lax

from ...core import compat
from ...core.language.helpers import next_power_of_2
from ...core.language.memory import dma_semaphore
from ..analysis.integers import bounds_of
from ..importer import Importer
from ..importer.indexers import select
from ..ir import Value
from ..ir.indexing import Access, Index, Range
from ..ir.ops.memory import all_of

_TILE_ELEMENTS = 1 << 15
# A row of a computed length is copied in masked runs of this many elements.
_RUN_ELEMENTS = 256
_Size = int | Value


class Pieces(enum.Enum):
    """How a copy is cut into the pieces that one load and one store move.

    Attributes:
        WHOLE: there is one piece, which is masked where a size is computed.
        TILES: each piece is small enough to be held in registers.
        ROWS: a loop goes along each axis of a computed size, and ends at that size.
    """

    WHOLE = enum.auto()
    TILES = enum.auto()
    ROWS = enum.auto()


def lower_copy(
    builder: Importer,
    source: Value,
    destination: Value,
    adds: bool,
    pieces: Pieces = Pieces.WHOLE,
    notes: Callable[[Value], Mapping[str, Any]] = lambda view: {},
) -> None:
    """Appends the accesses of a copy between two views. `notes` gives those of each end."""
    shape = copy_shape(source, destination)
    if not all(shape):
        return
    pairs = zip(_sizes(source), _sizes(destination))
    sizes = [a if a == b else _least(builder, a, b) for a, b in pairs]
    piece = _piece(pieces, shape, sizes)
    # A loop over single rows stops at the size itself, so its axis needs no mask.
    is_exact = [pieces is Pieces.ROWS and part == 1 < most for part, most in zip(piece, shape)]
    limits = [most if exact else size for exact, most, size in zip(is_exact, shape, sizes)]

    def move(starts: list[_Size]) -> None:
        """Copies all that follows `starts`, which are those of a piece along the first axes."""
        axis = len(starts)
        if axis == len(piece):
            index = Index(tuple(map(Range, starts, piece)))
            mask = _mask(builder, index, limits)
            read, written = (
                _part(builder, x, index).replace(mask=mask) for x in (source, destination)
            )
            data = builder.load(read, **notes(source))
            deliver(builder, written, data, adds, **notes(destination))
        elif piece[axis] == shape[axis]:
            move([*starts, 0])
        else:
            size = _least(builder, sizes[axis], shape[axis])
            last = builder.apply(lax.add, size, piece[axis] - 1)
            with builder.counting(builder.apply(lax.div, last, piece[axis])) as number:
                move([*starts, builder.apply(lax.mul, number, piece[axis])])

    move([])


def deliver(builder: Importer, access: Access, data: Value, adds: bool, **notes: Any) -> None:
    """Writes the data of a copy. If the copy adds, a repeated element gets every term."""
    operands, params = access.replace(values=(data,)).pack()
    builder.add("addupdate" if adds else "store", operands, (), params | notes)


def copy_shape(source: Value, destination: Value) -> tuple[int, ...]:
    """The most elements that a copy between two views can move along each axis."""
    return tuple(map(min, _largest_shape(source), _largest_shape(destination)))


def copy_end(builder: Importer, view: Value, shape: tuple[int, ...]) -> Access:
    """The access to one end of a copy of `shape`, masked where the view is really smaller."""
    index = Index.whole(shape)
    return _part(builder, view, index).replace(mask=_mask(builder, index, _sizes(view)))


def bytes_in(builder: Importer, view: Value) -> Value:
    """The size of a view in bytes, which is what a DMA semaphore counts."""
    bits = 8 if view.dtype == np.bool_ else compat.itemsize_bits(view.dtype)
    static = math.prod(size for size in view.shape if size is not None)
    total = builder.constant(-(-static * bits // 8) % 2**31, np.int32)
    for size in _sizes(view):
        if isinstance(size, Value):
            total = builder.apply(lax.mul, total, builder.convert(size, np.int32))
    return total


def signal_of(builder: Importer, source: Value, semaphore: Value) -> Value:
    """A copy adds its bytes to a DMA semaphore, and at most 1 to a regular one."""
    size = bytes_in(builder, source)
    return size if semaphore.dtype == dma_semaphore else builder.apply(lax.min, size, 1)


def _computed_sizes(view: Value) -> dict[int, tuple[Value, int]]:
    """For each axis of a view whose size is computed, that size and the most that it can be."""
    access, found = all_of(view), {}
    for position, (dim, room) in enumerate(zip(access.index.dims, access.ref.shape)):
        if isinstance(dim, Range) and isinstance(dim.size, Value):
            most = max(min(int(bounds_of(dim.size)[1]), room), 0)
            found[access.index.result_axis(position)] = dim.size, most
    return found


def _sizes(view: Value) -> list[_Size]:
    computed = _computed_sizes(view)
    return [computed[axis][0] if axis in computed else n for axis, n in enumerate(view.shape)]


def _largest_shape(view: Value) -> list[int]:
    computed = _computed_sizes(view)
    return [computed[axis][1] if axis in computed else n for axis, n in enumerate(view.shape)]


def _piece(pieces: Pieces, shape: Sequence[int], sizes: Sequence[_Size]) -> list[int]:
    """The shape of a piece. The first axes are cut, so that it is as contiguous as it can be."""
    piece, room = list(shape), _TILE_ELEMENTS
    for axis in reversed(range(len(shape))):
        if pieces is Pieces.TILES:
            piece[axis] = min(shape[axis], room)
            room //= next_power_of_2(piece[axis])
        elif pieces is Pieces.ROWS and isinstance(sizes[axis], Value):
            piece[axis] = 1 if math.prod(shape[axis + 1 :]) > 1 else min(shape[axis], _RUN_ELEMENTS)
    return piece


def _part(builder: Importer, view: Value, piece: Index) -> Access:
    """The access to one piece of a view."""
    access = all_of(view)
    index, dims = access.index, list(access.index.dims)
    array_shape = piece.shape[index.array_position :][: len(index.array_shape)]
    if not piece.is_whole(piece.shape) or array_shape != index.array_shape:
        return select(builder, view, piece)
    # A piece at the origin only shortens the view's slices, and keeps its index arrays.
    for position, dim in enumerate(dims):
        if isinstance(dim, Range):
            dims[position] = Range(dim.start, piece.shape[index.result_axis(position)], dim.stride)
    return Access(access.ref, dataclasses.replace(index, dims=tuple(dims)))


def _mask(builder: Importer, piece: Index, sizes: Sequence[_Size]) -> Value | None:
    """The elements of a piece that belong to the copy, or None if all certainly do."""
    mask = None
    for axis, (dim, size) in enumerate(zip(piece.dims, sizes)):
        if isinstance(size, Value) or (dim.extent and size % dim.extent):
            ends = _int32(builder, dim.start), _int32(builder, size)
            inside = builder.apply(_before, *ends, shape=piece.shape, axis=axis)
            mask = inside if mask is None else builder.apply(lax.bitwise_and, mask, inside)
    return mask


def _before(start: Any, size: Any, *, shape: tuple[int, ...], axis: int) -> Any:
    return lax.broadcasted_iota(size.dtype, shape, axis) < size - start


def _least(builder: Importer, *sizes: _Size) -> Value:
    return builder.apply(lax.min, *(_int32(builder, size) for size in sizes))


def _int32(builder: Importer, x: _Size) -> Value:
    return builder.convert(x, np.int32) if isinstance(x, Value) else builder.constant(x, np.int32)
