"""Which part of an array a `BlockSpec` selects at a point of a pipeline's grid."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp

from ....core import compat
from ....core.calls.blocks import arity_mismatch, is_index
from ....core.errors import BlockSpecError
from ....core.language.hints import multiple_of
from ....core.language.refs import Indices
from ....core.language.specs import (
    BlockDim,
    Blocked,
    BlockSpec,
    BoundedSlice,
    Indirect,
    Squeezed,
    block_dim,
)
from ....core.location import definition
from ....lowering.analysis.integers import known_multiple
from ....lowering.expansions.movement import value_primitive
from ....lowering.expansions.numerics import Array
from ....lowering.guards import only_if
from ....lowering.ir import Op
from ....lowering.table import expansion
from ...bit_arithmetic import remainder, round_down
from .tiles import dma_tile, ends_in_padding, moves_single_rows
from .walk import Point, as_int32


def _fault(spec: BlockSpec, problem: str, remedy: str) -> BlockSpecError:
    return BlockSpecError(
        operand="an operand of emit_pipeline",
        problem=problem,
        remedy=remedy,
        location=spec.index_map and definition(spec.index_map),
    )


def block_dims(spec: BlockSpec) -> list[BlockDim]:
    if spec.block_shape is None:
        raise _fault(spec, "has no block_shape", "Give one, or pass the whole array's type.")
    dims = list(map(block_dim, spec.block_shape))
    if any(getattr(dim, "padding", (0, 0)) != (0, 0) for dim in dims):
        raise _fault(spec, "has a padded pl.Element", "Pad the array, or use pallas_call's grid.")
    if any(not dim.block_size for dim in dims):
        raise _fault(spec, "has a block size of 0", "Make every block size at least 1.")
    if any(isinstance(x, Indirect) for x in [x for x in dims if not isinstance(x, Squeezed)][1:]):
        raise _fault(spec, "has a pl.Indirect after another size", "Gather along the first one.")
    return dims


def window_shape(spec: BlockSpec) -> tuple[int, ...]:
    """The shape of the ref that the body sees."""
    return tuple(dim.block_size for dim in block_dims(spec) if not isinstance(dim, Squeezed))


def is_whole(spec: BlockSpec, shape: Sequence[Any]) -> bool:
    """Whether the only block of an array of `shape` is the array."""
    if spec.block_shape is None:
        return True
    pairs = _with_extents(spec, shape)
    return all(isinstance(dim, Blocked) and size == dim.block_size for dim, size in pairs)


def overhangs(spec: BlockSpec, shape: Sequence[Any]) -> bool:
    """Whether the last block along some axis is cut short."""
    return not is_whole(spec, shape) and any(
        isinstance(dim, Blocked) and size % dim.block_size
        for dim, size in _with_extents(spec, shape)
    )


def _with_extents(spec: BlockSpec, shape: Sequence[Any]) -> list[tuple[BlockDim, Any]]:
    dims = block_dims(spec)
    if len(dims) != len(shape):
        problem = f"has a block shape of rank {len(dims)}, but the ref's shape is {tuple(shape)}"
        raise _fault(spec, problem, "Give a size for every dimension of the ref.")
    return list(zip(dims, shape))


def block_index(spec: BlockSpec, point: Point) -> list[Any]:
    """The index map's result: an integer for each dimension.

    That of a BoundedSlice is a `pl.ds`, and that of an Indirect a vector or an `Indices`.
    """
    if spec.index_map is None and not is_indirect(spec):
        dims = block_dims(spec)
        return [compat.Slice(0, d.block_size) if isinstance(d, BoundedSlice) else 0 for d in dims]
    if spec.index_map is None or arity_mismatch(spec.index_map, len(point)):
        problem = f"has an index_map that cannot take {len(point)} arguments"
        raise _fault(spec, problem, "It gets an index for each axis of the pipeline's grid.")
    result = spec.index_map(*point)
    indices = list(result) if isinstance(result, tuple | list) else [result]
    # A subclass of BufferedRef that makes its own copies may have any number of indices.
    kinds = itertools.chain(spec.block_shape or (), itertools.repeat(None))
    return [
        _positions(spec, index, dim) if isinstance(dim, Indirect) else _normalised(spec, index)
        for index, dim in zip(indices, kinds)
    ]


def is_indirect(spec: BlockSpec) -> bool:
    return any(isinstance(dim, Indirect) for dim in spec.block_shape or ())


def _positions(spec: BlockSpec, index: Any, dim: Indirect) -> Any:
    vector = index.values if isinstance(index, Indices) else index
    if getattr(vector, "shape", ()) != (dim.block_size,):
        problem = f"has an index_map that returns {index!r} for {dim}"
        raise _fault(spec, problem, f"Return a vector of {dim.block_size} integers, or its ref.")
    return index


def _normalised(spec: BlockSpec, index: Any) -> Any:
    if isinstance(index, compat.Slice):
        return compat.Slice(_normalised(spec, index.start), _normalised(spec, index.size))
    if not is_index(index):
        problem = f"has an index_map that returns {index!r}"
        raise _fault(spec, problem, "Return integer scalars; divide with //.")
    return as_int32(index)


def _spans(spec: BlockSpec, indices: Sequence[Any]) -> list[tuple[Any, Any]]:
    """The start and the size of a block in each dimension, whatever the array's end."""
    dims, spans = block_dims(spec), []
    if len(indices) != len(dims):
        problem = f"has an index_map that returns {len(indices)} indices for rank {len(dims)}"
        raise _fault(spec, problem, "Return one index for each dimension of the ref.")
    for dim, index in zip(dims, indices):
        if isinstance(dim, BoundedSlice) != isinstance(index, compat.Slice):
            problem = f"has an index_map that returns {index!r} for {dim}"
            raise _fault(spec, problem, "Return a pl.ds for each BoundedSlice, and for no other.")
        if isinstance(dim, BoundedSlice):
            spans.append((index.start, index.size))
        else:
            start = index * dim.block_size if isinstance(dim, Blocked) else index
            spans.append((start, dim.block_size))
    return spans


def view_index(spec: BlockSpec, indices: Sequence[Any]) -> tuple[Any, ...]:
    """The index of a block that the body uses where it lies."""
    return tuple(
        start if isinstance(dim, Squeezed | Indirect) else compat.Slice(start, dim.block_size)
        for dim, (start, _) in zip(block_dims(spec), _spans(spec, indices))
    )


def copy_index(
    spec: BlockSpec, indices: Sequence[Any], array: Any, stores: bool
) -> tuple[Any, ...]:
    """The index of what a DMA moves: the block, as far as the array goes.

    A load is rounded up to whole tiles. So is a store, where a TPU can move no less.
    """
    index = []
    for axis, dim, start, size, tile in _axes(spec, indices, array):
        if isinstance(dim, Squeezed | Indirect):
            index.append(start)
            continue
        if not (isinstance(dim, Blocked) and array.shape[axis] % dim.block_size == 0):
            if dim.block_size % tile:
                problem = f"has {dim}, which may be cut short, in an array with tiles of {tile}"
                raise _fault(spec, problem, f"Make the block size a multiple of {tile}.")
            size = _copied_size_p.bind(
                jnp.int32(size),
                jnp.int32(array.shape[axis] - start),
                tile=1 if stores else tile,
                granule=_granule(dim, array, axis, tile),
            )
        index.append(compat.Slice(start, size))
    return tuple(index)


class Tail(NamedTuple):
    """A store's last tile along an axis. If it `spills`, only `own` elements are the block's."""

    axis: int
    tile: int
    own: Any
    spills: Any


def tails(spec: BlockSpec, indices: Sequence[Any], array: Any) -> Iterator[Tail]:
    """The tails with which a TPU's store may reach what follows the block in its array."""
    for axis, dim, start, size, tile in _axes(spec, indices, array):
        if isinstance(dim, Squeezed | Indirect) or _granule(dim, array, axis, tile) == 1:
            continue
        is_padded, room = ends_in_padding(array, axis), array.shape[axis] - start
        if is_padded and (not isinstance(dim, BoundedSlice) or _is_static_multiple(size, tile)):
            continue
        if isinstance(dim, Blocked) and array.shape[axis] % dim.block_size == 0:
            continue
        size = jnp.int32(size) if is_padded else _up_to(jnp.int32(size), jnp.int32(room))
        spills = _is_ragged_p.bind(size, granule=tile)
        yield Tail(
            axis, tile, remainder(size, tile), spills & (size < room) if is_padded else spills
        )


def _is_static_multiple(size: Any, tile: int) -> bool:
    return isinstance(size, int) and size % tile == 0


def _axes(
    spec: BlockSpec, indices: Sequence[Any], array: Any
) -> Iterator[tuple[int, BlockDim, Any, Any, int]]:
    """Each axis, counted from the last, with the block's kind, start and size, and the tile."""
    dims, tiles = _with_extents(spec, array.shape), dma_tile(array.shape, array.dtype)
    for axis, ((dim, _), span) in enumerate(zip(dims, _spans(spec, indices)), -len(dims)):
        yield axis, dim, *span, tiles[axis]


def _granule(dim: BlockDim, array: Any, axis: int, tile: int) -> int:
    """The multiple in which a TPU is to move an axis."""
    stays_in_its_tiles = isinstance(dim, Blocked) and ends_in_padding(array, axis)
    return 1 if axis == -2 and moves_single_rows(array) and not stays_in_its_tiles else tile


def _in_tiles(size: Array, tile: int) -> Array:
    return size if tile == 1 else round_down(size + (tile - 1), tile)


def _up_to(size: Array, room: Array) -> Array:
    """A block that starts past the end keeps its size, so that checks find it out of bounds."""
    return jnp.where(room > 0, jnp.minimum(size, room), size)


@expansion("copied_size")
def stop_at_the_end(size: Array, room: Array, *, tile: int, granule: int) -> Array:
    """How much a copy of `size` elements moves, with `room` left before the array's end."""
    return _up_to(_in_tiles(size, tile), room)


@expansion("copied_size", target="mosaic")
def finish_the_last_tile(size: Array, room: Array, *, tile: int, granule: int) -> Array:
    """A TPU moves only whole granules, and pads its arrays to make that possible."""
    if granule == 1:
        return stop_at_the_end(size, room, tile=tile, granule=granule)
    return multiple_of(_in_tiles(_up_to(size, room), granule), granule)


@expansion("is_ragged")
def never_ragged(size: Array, *, granule: int) -> Array:
    """Whether a store of `size` elements moves more than that."""
    return jnp.bool_(False)


def _may_be_ragged(op: Op, target: Any) -> str | None:
    return only_if(known_multiple(op.operand) % op.params["granule"] != 0)


@expansion("is_ragged", target="mosaic", guard=_may_be_ragged)
def ends_inside_a_tile(size: Array, *, granule: int) -> Array:
    return remainder(size, granule) != 0


_copied_size_p = value_primitive("copied_size", stop_at_the_end)
_is_ragged_p = value_primitive("is_ragged", never_ragged)
