"""XLA's general gather and scatter.

Both first bring the operand to the form [batch axes, whole axes, one flat indexed axis], where
they are a `take_along`, or a comparison and a reduction, on the last axis.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from ..guards import PASSED_OVER
from ..ir import Op
from ..table import TABLE, expand, expansion
from ..target import Target
from .movement import clip_index, positions, take_along
from .numerics import Array
from .reductions import greatest, least

_DROPS = lax.GatherScatterMode.FILL_OR_DROP


@dataclasses.dataclass(frozen=True)
class _Plan:
    """How the windows (a gather's result, a scatter's updates) lie in the operand.

    Attributes:
        operand_order, window_order: transpositions that put the batch axes, then the whole axes,
            first in both.
        shared: how many of those leading axes there are.
        index: for each element of the transposed windows, its place on the flat indexed axis.
        in_bounds: for the same elements, whether their window needed no clamping.
    """

    operand_order: list[int]
    window_order: list[int]
    shared: int
    index: Array
    in_bounds: Array

    def flatten(self, x: Array) -> Array:
        return x.reshape(*x.shape[: self.shared], math.prod(x.shape[self.shared :]))


def _plan(
    shape: Sequence[int], indices: Array, numbers: Sequence[Any], sizes: Sequence[int]
) -> _Plan:
    """`numbers` are gather or scatter dimension numbers, whose fields come in the same order."""
    offset_axes, collapsed, index_map, batch, index_batch = numbers
    kept = [axis for axis in range(len(shape)) if axis not in (*collapsed, *batch)]
    window_axis = dict(zip(kept, offset_axes))
    rank = len(offset_axes) + indices.ndim - 1
    lookup_axes = [axis for axis in range(rank) if axis not in offset_axes]
    whole = [axis for axis in kept if sizes[axis] == shape[axis]]
    indexed = [axis for axis in range(len(shape)) if axis not in (*batch, *whole)]

    leading = [*(lookup_axes[axis] for axis in index_batch), *(window_axis[axis] for axis in whole)]
    order = [*leading, *(axis for axis in range(rank) if axis not in leading)]
    extents = dict(zip(lookup_axes, indices.shape)) | {window_axis[a]: sizes[a] for a in kept}
    window_shape = tuple(extents[axis] for axis in order)

    def spread(per_lookup: Array) -> Array:
        targets = [order.index(axis) for axis in lookup_axes]
        ordered = per_lookup.transpose(np.argsort(targets).tolist())
        return lax.broadcast_in_dim(ordered, window_shape, sorted(targets))

    strides = {a: math.prod(shape[b] for b in indexed if b > a) for a in indexed}
    base, fits = jnp.zeros(indices.shape[:-1], np.int32), jnp.ones(indices.shape[:-1], bool)
    for position, axis in enumerate(index_map):
        start = lax.index_in_dim(indices, position, indices.ndim - 1, keepdims=False)
        clipped = clip_index(start, shape[axis] - sizes[axis])
        fits &= clipped.astype(start.dtype) == start
        base += clipped * strides.get(axis, 0)
    index = spread(base)
    for axis in indexed:
        if sizes[axis] > 1:
            index += positions(window_shape, order.index(window_axis[axis])) * strides[axis]
    in_bounds = spread(fits.astype(np.int32)) != 0
    return _Plan([*batch, *whole, *indexed], order, len(leading), index, in_bounds)


def _has_a_mode_of_xla(op: Op, target: Target) -> str | None:
    is_one_hot = op.params["mode"] == lax.GatherScatterMode.ONE_HOT
    return 'only jnp.take_along_axis has the mode "one_hot"' if is_one_hot else None


@expansion("gather", guard=_has_a_mode_of_xla)
def gather(
    x: Array,
    indices: Array,
    *,
    dimension_numbers: Any,
    slice_sizes: Sequence[int],
    mode: Any,
    fill_value: Any,
    **_: Any,
) -> Array:
    plan = _plan(x.shape, indices, dimension_numbers, slice_sizes)
    source = plan.flatten(x.transpose(plan.operand_order))
    taken = take_along(source, plan.flatten(plan.index), plan.shared).reshape(plan.index.shape)
    if mode == _DROPS:
        taken = lax.select(plan.in_bounds, taken, jnp.full(taken.shape, fill_value, x.dtype))
    return taken.transpose(np.argsort(plan.window_order).tolist())


# Each takes the flat operand, the flat updates, and the mask [..., update, element] of the hits.
_Merge = Callable[[Array, Array, Array], Array]


def _overwrite(x: Array, updates: Array, hits: Array) -> Array:
    """Of several updates to one element, the last wins."""
    axis = x.ndim - 1
    last = jnp.where(hits, positions(hits.shape, axis), np.int32(-1)).max(axis)
    return lax.select(last >= 0, take_along(updates, jnp.maximum(last, 0), axis), x)


@dataclasses.dataclass(frozen=True)
class _Accumulation:
    """A scatter that combines. `reduce` merges the updates to one element beforehand."""

    combine: Callable[[Array, Array], Array]
    reduce: Callable[..., Array]
    identity: Callable[[Any], Any]

    def __call__(self, x: Array, updates: Array, hits: Array) -> Array:
        terms = jnp.where(hits, updates[..., None], np.asarray(self.identity(x.dtype), x.dtype))
        total = self.reduce(terms, axis=x.ndim - 1).astype(x.dtype)
        return lax.select(hits.any(x.ndim - 1), self.combine(x, total), x)


def _sum(terms: Array, axis: int) -> Array:
    return terms.any(axis) if terms.dtype == bool else lax.reduce_sum(terms, (axis,))


def _product(terms: Array, axis: int) -> Array:
    return terms.all(axis) if terms.dtype == bool else lax.reduce_prod(terms, (axis,))


def _window_sizes(x: Array, updates: Array, numbers: Any) -> list[int]:
    """The shape of the part of `x` that one index of a scatter updates."""
    offset_axes, inserted, _map, batch, _batch = numbers
    extents = iter(updates.shape[axis] for axis in offset_axes)
    return [1 if axis in (*inserted, *batch) else next(extents) for axis in range(x.ndim)]


def _update_one_window(
    combine: Any, x: Array, indices: Array, updates: Array, *, dimension_numbers: Any, mode: Any
) -> Array:
    """A scatter with one index, as `x.at[:8, 2].set(...)` makes, needs no comparison of indices."""
    sizes = _window_sizes(x, updates, dimension_numbers)
    starts: list[Any] = [np.int32(0)] * x.ndim
    fits: Any = True
    for position, axis in enumerate(dimension_numbers.scatter_dims_to_operand_dims):
        start = lax.index_in_dim(indices.reshape(-1), position, keepdims=False)
        starts[axis] = clip_index(start, x.shape[axis] - sizes[axis])
        fits &= starts[axis].astype(start.dtype) == start
    window = updates.reshape(sizes)
    if combine is not None:
        window = combine(lax.dynamic_slice(x, starts, sizes), window)
    updated = lax.dynamic_update_slice(x, window, starts)
    return updated if mode == lax.GatherScatterMode.CLIP else jnp.where(fits, updated, x)


def _scatter(
    merge: _Merge,
    x: Array,
    indices: Array,
    updates: Array,
    *,
    dimension_numbers: Any,
    mode: Any,
    **_: Any,
) -> Array:
    sizes = _window_sizes(x, updates, dimension_numbers)
    plan = _plan(x.shape, indices, dimension_numbers, sizes)
    index = plan.index
    if mode != lax.GatherScatterMode.CLIP:
        index = jnp.where(plan.in_bounds, index, np.int32(-1))
    ordered = x.transpose(plan.operand_order)
    flat, index = plan.flatten(ordered), plan.flatten(index)
    hits = index[..., None] == positions((*index.shape, flat.shape[-1]), index.ndim)
    merged = merge(flat, plan.flatten(updates.transpose(plan.window_order)), hits)
    return merged.reshape(ordered.shape).transpose(np.argsort(plan.operand_order).tolist())


def _applies_no_function(op: Op, target: Target) -> str | None:
    is_plain = op.name != "scatter" or op.params.get("update_jaxpr") is None
    return None if is_plain else "it applies a function"


def _has_one_index(op: Op, target: Target) -> str | None:
    _, indices, updates = op.operands
    is_batched = op.params["dimension_numbers"].operand_batching_dims
    is_single = math.prod(indices.shape[:-1]) == 1 and updates.size and not is_batched
    return _applies_no_function(op, target) if is_single else PASSED_OVER


_MERGES: dict[str, _Merge] = {
    "scatter": _overwrite,
    "scatter-add": _Accumulation(jnp.add, _sum, lambda _: 0),
    "scatter-sub": _Accumulation(jnp.subtract, _sum, lambda _: 0),
    "scatter-mul": _Accumulation(jnp.multiply, _product, lambda _: 1),
    "scatter-min": _Accumulation(jnp.minimum, jnp.min, greatest),
    "scatter-max": _Accumulation(jnp.maximum, jnp.max, least),
}
for _op, _merge in _MERGES.items():
    _in_one_window = functools.partial(_update_one_window, getattr(_merge, "combine", None))
    TABLE.add(
        expand(_op, _in_one_window, guard=_has_one_index),
        expand(_op, functools.partial(_scatter, _merge), guard=_applies_no_function),
    )
