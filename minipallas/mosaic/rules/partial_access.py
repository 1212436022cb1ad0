"""Loads and stores that the hardware lacks, from ones that it has.

The usual way is to access a larger, aligned box, and to do the rest to the value in registers.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from ...core import errors
from ...core.language.helpers import align_to
from ...lowering.expansions.movement import between, extend, resized, within
from ...lowering.expansions.numerics import Array
from ...lowering.guards import only_if, when
from ...lowering.importer import access_op
from ...lowering.importer.indexers import positions
from ...lowering.ir import AccessOp
from ...lowering.ir.indexing import Access, Dim, Gather, Index, Point, Range
from ...lowering.table import TABLE, expand, reject
from ..bit_arithmetic import round_down
from ..capabilities import bits
from ..chips import LANES, SUBLANES
from .addressing import as_range, awkward_axes
from .movement import rotate_padded
from .registry import BACKEND, expands

# Each element of an array in SMEM takes an instruction of its own, and a select.
MOST_SCALARS = 256


def _load(ref: Any, dims: Sequence[Dim], mask: Any = None) -> Array:
    return access_op("load", Access(ref, Index(tuple(dims)), mask=mask))


def _store(ref: Any, dims: Sequence[Dim], value: Array, mask: Any = None) -> None:
    access_op("store", Access(ref, Index(tuple(dims)), (value,), mask))


def _has(condition: Any) -> Any:
    return when(lambda op: condition(op.access))


@expands("store", guard=_has(lambda access: 0 in access.index.shape))
def store_nothing(*operands: Any) -> None:
    """The index selects no elements."""


@expands("load", guard=_has(lambda access: access.other is not None))
def load_then_select(*operands: Any, **params: Any) -> Array:
    access = Access.unpack(operands, params)
    return lax.select(access.mask, access_op("load", access.replace(other=None)), access.other)


# SMEM


def _is_small_smem_array(access: Access) -> bool:
    shape = access.index.shape
    return access.ref.space == "smem" and bool(shape) and 0 < math.prod(shape) <= MOST_SCALARS


def _element(access: Access, at: tuple[int, ...]) -> Access:
    """The access to one element of an array access."""
    index, dims = access.index, []
    for position, dim in enumerate(index.dims):
        if isinstance(dim, Range):
            dim = Point(dim.start + at[index.result_axis(position)] * dim.stride)
        elif isinstance(dim, Gather):
            dim = Point(dim.indices[at[index.array_position :][: len(index.array_shape)]])
        dims.append(dim)
    mask = None if access.mask is None else access.mask[at]
    return Access(access.ref, Index(tuple(dims)), tuple(x[at] for x in access.values), mask)


@expands("load", guard=_has(_is_small_smem_array))
def load_scalar_by_scalar(*operands: Any, **params: Any) -> Array:
    access = Access.unpack(operands, params)
    shape = access.index.shape
    numbers = sum(
        lax.broadcasted_iota(np.int32, shape, axis) * math.prod(shape[axis + 1 :])
        for axis in range(len(shape))
    )
    result = jnp.zeros(shape, access.ref.dtype)
    for number, at in enumerate(np.ndindex(shape)):
        result = jnp.where(numbers == number, access_op("load", _element(access, at)), result)
    return result


@expands("store", guard=_has(_is_small_smem_array))
def store_scalar_by_scalar(*operands: Any, **params: Any) -> None:
    access = Access.unpack(operands, params)
    for at in np.ndindex(access.index.shape):
        access_op("store", _element(access, at))


def _is_masked_scalar(access: Access) -> bool:
    return access.mask is not None and not access.index.shape


def _harmless(access: Access) -> list[Dim]:
    """The index of a masked scalar where the mask is true, and otherwise the first element's."""
    return [
        Point(jnp.where(access.mask, as_range(d).start, np.int32(0))) for d in access.index.dims
    ]


@expands("load", guard=_has(_is_masked_scalar))
def load_this_or_first(*operands: Any, **params: Any) -> Array:
    access = Access.unpack(operands, params)
    return _load(access.ref, _harmless(access))


@expands("store", guard=_has(_is_masked_scalar))
def store_this_or_old(*operands: Any, **params: Any) -> None:
    access = Access.unpack(operands, params)
    dims = _harmless(access)
    _store(access.ref, dims, lax.select(access.mask, access.values[0], _load(access.ref, dims)))


def _too_many_scalars(op: AccessOp, target: Any) -> errors.MinipallasError:
    access = op.access
    return errors.MemorySpaceError(
        target=target.label,
        access=f"{op.name} an array of shape {access.index.shape} in",
        ref=access.ref.root.name,
        memory_space="SMEM",
        remedy=f"SMEM holds scalars: take at most {MOST_SCALARS} at once, or use VMEM.",
    )


_IN_SMEM = _has(lambda access: access.ref.space == "smem")
TABLE.add(
    *(
        reject(op, target=BACKEND, guard=_IN_SMEM, error=_too_many_scalars)
        for op in ("load", "store")
    )
)


# Index arrays


def _around_arrays(access: Access) -> tuple[list[Dim], tuple[Array, ...]]:
    """A box that is whole along the axes that arrays index, and the elements' positions in it."""
    box: list[Dim] = []
    inner: list[Dim] = []
    for dim, size in zip(access.index.dims, access.ref.shape):
        is_direct = not isinstance(dim, Gather) and access.mask is None
        box.append(dim if is_direct else Range(0, size))
        if not is_direct or isinstance(dim, Range):
            inner.append(Range(0, as_range(dim).size) if is_direct else dim)
    index = dataclasses.replace(access.index, dims=tuple(inner))
    return box, tuple(positions(index))


def _picks_whole_slices(access: Access) -> bool:
    """Whether NumPy's indexing of the value gives the same layout, with far less to compare."""
    kinds = [type(dim) for dim in access.index.dims]
    return access.mask is None and Point not in kinds


def _in_value(access: Access) -> tuple[list[Dim], tuple[Any, ...]]:
    box, elementwise = _around_arrays(access)
    if not _picks_whole_slices(access):
        return box, elementwise
    return box, tuple(
        d.indices if isinstance(d, Gather) else slice(None) for d in access.index.dims
    )


@expands("load", guard=_has(lambda access: access.index.has_arrays))
def load_then_gather(*operands: Any, **params: Any) -> Array:
    access = Access.unpack(operands, params)
    box, index = _in_value(access)
    return _load(access.ref, box).at[index].get(mode="clip", wrap_negative_indices=False)


def _scatter_into_box(method: str, spares: bool, *operands: Any, **params: Any) -> None:
    """Scatters into a loaded box. With `spares`, the rest of the box is not written back."""
    access = Access.unpack(operands, params)
    box, index = _in_value(access)
    if access.mask is not None:
        index = (jnp.where(access.mask, index[0], np.int32(-1)), *index[1:])
    old = _load(access.ref, box)
    options: dict[str, Any] = {"mode": "drop", "wrap_negative_indices": False}
    mask = jnp.zeros(old.shape, np.int32).at[index].set(1, **options) != 0 if spares else None
    _store(access.ref, box, getattr(old.at[index], method)(access.values[0], **options), mask)


def _is_scatter(spares: bool, op: AccessOp, target: Any) -> str | None:
    access = op.access
    return only_if(access.index.has_arrays and spares == target.may_be_filling(access.ref))


TABLE.add(
    *(
        expand(
            op,
            functools.partial(_scatter_into_box, method, spares),
            BACKEND,
            guard=functools.partial(_is_scatter, spares),
        )
        for op, method in (("store", "set"), ("addupdate", "add"))
        for spares in (False, True)
    )
)


# Boxes


def _has_points(access: Access) -> bool:
    return any(isinstance(dim, Point) for dim in access.index.dims)


@expands("load", "store", guard=_has(_has_points))
def points_as_ranges(*operands: Any, **params: Any) -> Array | None:
    access = Access.unpack(operands, params)
    dims = [as_range(dim) for dim in access.index.dims]
    shape = [dim.size for dim in dims]
    mask = None if access.mask is None else access.mask.reshape(shape)
    if not access.values:
        return _load(access.ref, dims, mask).reshape(access.index.shape)
    _store(access.ref, dims, access.values[0].reshape(shape), mask)
    return None


def _cover(access: Access, axis: int) -> tuple[Range, Any]:
    """An aligned range that holds all of an axis's part of the ref, and where that starts in it."""
    dim, size, rank = as_range(access.index.dims[axis]), access.ref.shape[axis], access.ref.ndim
    if isinstance(dim.start, int):
        first = min(max(dim.start, 0), size - 1)
        return Range(first, max(min(dim.start + dim.extent, size) - first, 1)), dim.start - first
    # The coarsest tile of any chip, so that an expansion need not know which this is.
    packing = 32 // bits(access.ref.dtype)
    tile = (
        LANES * packing
        if rank == 1
        else {rank - 1: LANES, rank - 2: SUBLANES * packing}.get(axis, 1)
    )
    span = align_to(dim.extent + tile - 1, tile)
    if span >= size or size % tile:
        return Range(0, size), dim.start
    first = lax.clamp(np.int32(0), round_down(dim.start, tile), np.int32(size - span))
    return Range(first, span), dim.start - first


def _shifted(x: Array, distance: Any, size: int, axis: int) -> Array:
    """Moves elements by `distance` along an axis, which then has `size`. Gaps hold anything."""
    if not isinstance(distance, int):
        return rotate_padded(x, distance, size, axis)
    distance = min(max(distance, 1 - x.shape[axis]), size - 1)
    if distance > 0:
        x = lax.concatenate([jnp.zeros(resized(x.shape, axis, distance), x.dtype), x], axis)
    x = between(x, max(-distance, 0), min(x.shape[axis], max(-distance, 0) + size), axis)
    return extend(x, size, axis)


def _spaced(x: Array, stride: int, axis: int) -> Array:
    gaps = [(0, 0, stride - 1 if each == axis else 0) for each in range(x.ndim)]
    return x if stride == 1 else lax.pad(x, np.zeros((), x.dtype), gaps)


def _access_covering_box(axis: int, *operands: Any, **params: Any) -> Array | None:
    """Accesses an aligned box around the elements along `axis`, which counts from the last."""
    access = Access.unpack(operands, params)
    axis += access.ref.ndim
    dims = list(access.index.dims)
    dim, (cover, offset) = as_range(dims[axis]), _cover(access, axis)
    dims[axis] = cover
    if not access.values:
        box = resized(access.index.shape, axis, cover.size)
        # The mask only tells the other axes that they may leave the ref too.
        loaded = _load(access.ref, dims, None if access.mask is None else jnp.ones(box, bool))
        return lax.slice_in_dim(
            _shifted(loaded, -offset, dim.extent, axis), 0, None, dim.stride, axis
        )
    value = _shifted(_spaced(access.values[0], dim.stride, axis), offset, cover.size, axis)
    mask = within(value.shape, axis, offset, dim.extent)
    if access.mask is not None or dim.stride > 1:
        chosen = jnp.ones(access.index.shape, bool) if access.mask is None else access.mask
        chosen = _spaced(chosen.astype(np.int32), dim.stride, axis)
        mask &= _shifted(chosen, offset, cover.size, axis) != 0
    _store(access.ref, dims, value, mask)
    return None


def _is_awkward(axis: int, op: AccessOp, target: Any) -> str | None:
    access = op.access
    return only_if(access.ref.ndim + axis in awkward_axes(access, target.info))


MOST_DIMENSIONS = 8
TABLE.add(
    *(
        expand(
            op,
            functools.partial(_access_covering_box, axis),
            BACKEND,
            guard=functools.partial(_is_awkward, axis),
        )
        for op in ("load", "store")
        for axis in range(-MOST_DIMENSIONS, 0)
    )
)


@expands("load", guard=_has(lambda access: access.mask is not None))
def load_without_mask(*operands: Any, **params: Any) -> Array:
    access = Access.unpack(operands, params)
    return _load(access.ref, access.index.dims)


@expands("store", guard=_has(lambda access: access.mask is not None))
def load_select_store(*operands: Any, **params: Any) -> None:
    """Stores under a mask by selecting, since a mask cannot pick among packed elements."""
    access = Access.unpack(operands, params)
    old = _load(access.ref, access.index.dims)
    _store(access.ref, access.index.dims, lax.select(access.mask, access.values[0], old))
