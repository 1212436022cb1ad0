"""Ops that move elements: slices, padding, flips and rotations.

They all come down to one op, `take_along`, which in turn needs only a comparison and a reduction.
A target that has a gather, a slice or a concatenation lowers that natively instead.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ...core import compat
from ...core.dtypes import is_float
from ..table import expansion
from .numerics import Array, as_signed


def value_primitive(name: str, meaning: Callable[..., Array]) -> Any:
    """A primitive that stays whole in a kernel, and is the JAX function `meaning` elsewhere."""

    @functools.lru_cache(maxsize=1024)
    def abstract_eval(*avals: Any, **params: Any) -> Any:
        result = jax.eval_shape(functools.partial(meaning, **params), *avals)
        return compat.ShapedArray(result.shape, result.dtype)

    def batch(axis_data: Any, args: Any, dims: Any, **params: Any) -> tuple[Array, int]:
        function = functools.partial(meaning, **params)
        return jax.vmap(function, tuple(dims), axis_size=axis_data.size)(*args), 0

    primitive = compat.own_primitive(name)
    primitive.def_abstract_eval(abstract_eval)
    primitive.def_impl(meaning)
    compat.batching_rules[primitive] = batch
    compat.register_lowering(primitive, compat.lower_fun(meaning, multiple_results=False))
    return primitive


take_along_p = value_primitive("take_along", functools.partial(jnp.take_along_axis, mode="clip"))


def take_along(x: Array, indices: Array, axis: int) -> Array:
    """`jnp.take_along_axis` for int32 indices that are in range and have x's other dimensions."""
    return take_along_p.bind(x, indices, axis=axis)


def rotate(x: Array, shift: int, axis: int) -> Array:
    """`jnp.roll` for a shift from 0 to the length of the axis less one."""
    cut = x.shape[axis] - shift
    if shift == 0:
        return x
    return lax.concatenate([between(x, cut, None, axis), between(x, 0, cut, axis)], axis)


def resized(shape: Sequence[int], axis: int, size: int) -> tuple[int, ...]:
    return (*shape[:axis], size, *shape[axis + 1 :])


def positions(shape: Sequence[int], axis: int) -> Array:
    return lax.broadcasted_iota(np.int32, tuple(shape), axis)


def between(x: Array, start: int, stop: int | None, axis: int) -> Array:
    """`x[start:stop]` along an axis."""
    if start == 0 and stop in (None, x.shape[axis]):
        return x
    return lax.slice_in_dim(x, start, stop, axis=axis)


def extend(x: Array, size: int, axis: int, fill: Any = 0) -> Array:
    """Appends `fill` along an axis until it has `size` elements."""
    if size == x.shape[axis]:
        return x
    filler = jnp.full(resized(x.shape, axis, size - x.shape[axis]), fill, x.dtype)
    return lax.concatenate([x, filler], axis)


def clip_index(index: Array, greatest: int) -> Array:
    """An index of any integer dtype, as an int32 from 0 to `greatest`."""
    if index.dtype.itemsize < 4:
        index = index.astype(np.int32)
    bounds = np.array([0, greatest], index.dtype)
    return lax.min(lax.max(index, bounds[0]), bounds[1]).astype(np.int32)


@expansion("take_along")
def take_along_by_comparison(x: Array, indices: Array, *, axis: int) -> Array:
    """Sums the one element that matches. Floats go as their bits, so NaN and -0.0 survive."""
    if is_float(x.dtype):
        return lax.bitcast_convert_type(take_along(as_signed(x), indices, axis), x.dtype)
    if x.dtype.itemsize < 4:
        return take_along(x.astype(np.int32), indices, axis).astype(x.dtype)
    shape = (*indices.shape[: axis + 1], *x.shape[axis:])
    matches = positions(shape, axis + 1) == jnp.expand_dims(indices, axis + 1)
    candidates = jnp.broadcast_to(jnp.expand_dims(x, axis), shape)
    return lax.reduce_sum(lax.select(matches, candidates, jnp.zeros(shape, x.dtype)), (axis + 1,))


def take_every(x: Array, start: Any, count: int, step: int, axis: int) -> Array:
    """`count` elements along an axis, `step` apart, from a start that may be traced."""
    if count == x.shape[axis] and (step == 1 or count == 1):
        return x
    return take_along(x, positions(resized(x.shape, axis, count), axis) * step + start, axis)


@expansion("slice")
def slice_by_taking(
    x: Array, *, start_indices: Sequence[int], limit_indices: Sequence[int], strides: Any
) -> Array:
    for axis, bounds in enumerate(zip(start_indices, limit_indices, strides or [1] * x.ndim)):
        x = take_every(x, bounds[0], len(range(*bounds)), bounds[2], axis)
    return x


@expansion("rev")
def reverse(x: Array, *, dimensions: Sequence[int]) -> Array:
    for axis in dimensions:
        x = take_every(x, x.shape[axis] - 1, x.shape[axis], -1, axis)
    return x


def _place(x: Array, start: Any, size: int, axis: int) -> Array:
    """Moves `x` to `start` on an axis of `size` elements. Its ends fill the rest."""
    shape = resized(x.shape, axis, size)
    if x.shape[axis] == 1:
        return jnp.broadcast_to(x, shape)
    return take_along(x, clip_index(positions(shape, axis) - start, x.shape[axis] - 1), axis)


def within(shape: Sequence[int], axis: int, start: Any, size: int) -> Array:
    """The mask of `size` positions from `start` along an axis."""
    index = positions(shape, axis)
    return index == start if size == 1 else (index >= start) & (index < start + size)


@expansion("concatenate")
def concatenate_by_selecting(*parts: Array, dimension: int) -> Array:
    size = sum(part.shape[dimension] for part in parts)
    result, start = None, 0
    for part in parts:
        if part.shape[dimension]:
            placed = _place(part, start, size, dimension)
            is_later = positions(placed.shape, dimension) >= start
            result = placed if result is None else lax.select(is_later, placed, result)
            start += part.shape[dimension]
    return parts[0] if result is None else result


@expansion("pad")
def pad(x: Array, fill: Array, *, padding_config: Sequence[tuple[int, int, int]]) -> Array:
    for axis, (low, high, interior) in enumerate(padding_config):
        if interior and x.shape[axis] > 1:
            x = _interleave(x, fill, interior + 1, axis)
        before, after = (
            [lax.broadcast(fill, resized(x.shape, axis, size))] if size > 0 else []
            for size in (low, high)
        )
        parts = [*before, x, *after] if x.shape[axis] else [*before, *after]
        x = lax.concatenate(parts, axis) if parts else x
        x = between(x, max(-low, 0), x.shape[axis] + min(high, 0), axis)
    return x


def _interleave(x: Array, fill: Array, step: int, axis: int) -> Array:
    shape = resized(x.shape, axis, (x.shape[axis] - 1) * step + 1)
    sources = lax.div(positions(shape, axis), np.int32(step))
    is_source = sources * step == positions(shape, axis)
    return lax.select(is_source, take_along(x, sources, axis), lax.broadcast(fill, shape))


@expansion("dynamic_slice")
def dynamic_slice(x: Array, *starts: Array, slice_sizes: Sequence[int]) -> Array:
    for axis, (start, size) in enumerate(zip(starts, slice_sizes)):
        x = take_every(x, clip_index(start, x.shape[axis] - size), size, 1, axis)
    return x


@expansion("dynamic_update_slice")
def dynamic_update_slice(x: Array, update: Array, *starts: Array, place: Any = _place) -> Array:
    """`place` is how the update moves along one axis, for a target that has a cheaper way."""
    masks = []
    for axis, (size, extent) in enumerate(zip(update.shape, x.shape)):
        if size != extent:
            start = clip_index(starts[axis], extent - size)
            update = place(update, start, extent, axis)
            masks.append(within(x.shape, axis, start, size))
    return lax.select(functools.reduce(lax.bitwise_and, masks), update, x) if masks else update


@expansion("split")
def split(x: Array, *, sizes: Sequence[int], axis: int) -> list[Array]:
    cuts = itertools.pairwise(itertools.accumulate(map(int, sizes), initial=0))
    return [between(x, start, stop, axis) for start, stop in cuts]


@expansion("stack")
def stack(*parts: Array, axis: int) -> Array:
    return lax.concatenate([lax.expand_dims(part, [axis]) for part in parts], axis)


@expansion("unstack")
def unstack(x: Array, *, axis: int) -> list[Array]:
    return [lax.index_in_dim(x, i, axis, keepdims=False) for i in range(x.shape[axis])]


@expansion("tile")
def tile(x: Array, *, reps: Sequence[int]) -> Array:
    for axis, count in enumerate(reps):
        x = lax.concatenate([x] * count, axis) if count else between(x, 0, 0, axis)
    return x
