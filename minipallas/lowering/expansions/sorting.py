"""Sorting networks and top-k, which branch on no value."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from ...core.dtypes import is_float
from ..importer import ir_op
from ..ir import ArrayType
from ..table import expansion
from .elementary import total_order_key
from .movement import between, extend, positions, resized, rotate, take_along
from .numerics import Array
from .reductions import greatest, least

# Beyond this many, sorting the whole axis takes fewer ops than picking the best one at a time.
_MOST_PICKED = 32


def _integer_key(x: Array) -> Array:
    """Integers of at least 32 bits, in the total order of `x`."""
    if x.dtype.itemsize < 4:
        x = x.astype(np.float32 if is_float(x.dtype) else np.int32)
    return total_order_key(x)


def _sort_key(x: Array) -> Array:
    """JAX sorts the two zeros as equal, and every NaN last."""
    key = _integer_key(x)
    if not is_float(x.dtype):
        return key
    return jnp.where(x != x, greatest(key.dtype), jnp.where(key == -1, 0, key))


def precedes(left: Sequence[Array], right: Sequence[Array]) -> Array:
    result = left[-1] < right[-1]
    for x, y in zip(left[-2::-1], right[-2::-1]):
        result = (x < y) | ((x == y) & result)
    return result


def _bitonic_sort(keys: Sequence[Array], axis: int) -> list[Array]:
    """Sorts lexicographically. Equal tuples are indistinguishable, so their order is moot."""
    size = keys[0].shape[axis]
    padded = 1 << (size - 1).bit_length()
    keys = [extend(key, padded, axis, greatest(key.dtype)) for key in keys]
    keys = ir_op("sort_keys", keys, [ArrayType(key.shape, key.dtype) for key in keys], axis=axis)
    return [between(key, 0, size, axis) for key in keys]


@expansion("sort_keys")
def bitonic_network(*keys: Array, axis: int) -> Sequence[Array]:
    """Sorts along an axis whose length is a power of two."""
    padded = keys[0].shape[axis]
    index = positions(keys[0].shape, axis)
    bits = [index & 1 << level != 0 for level in range(padded.bit_length())]
    for stage in range(1, padded.bit_length()):
        for level in reversed(range(stage)):
            distance, is_upper = 1 << level, bits[level]
            partners = [
                lax.select(is_upper, rotate(x, distance, axis), rotate(x, padded - distance, axis))
                for x in keys
            ]
            # Runs alternate in direction; in an ascending one the lower place keeps the lesser.
            swaps = precedes(partners, keys) ^ is_upper ^ bits[stage]
            keys = tuple(lax.select(swaps, partner, x) for partner, x in zip(partners, keys))
    return keys


def _stable_order(keys: Sequence[Array], axis: int) -> Array:
    return _bitonic_sort([*keys, positions(keys[0].shape, axis)], axis)[-1]


@expansion("sort")
def sort(*operands: Array, dimension: int, num_keys: int, **_: Any) -> list[Array]:
    """Always stable."""
    keys = [_sort_key(x) for x in operands[:num_keys]]
    if num_keys == len(operands) and not any(is_float(x.dtype) for x in operands):
        return [key.astype(x.dtype) for key, x in zip(_bitonic_sort(keys, dimension), operands)]
    order = _stable_order(keys, dimension)
    return [take_along(x, order, dimension) for x in operands]


def _indices_of_greatest(key: Array, k: int, axis: int) -> Array:
    """Of equal keys, the one with the lower index comes first."""
    if k > _MOST_PICKED:
        return between(_stable_order([~key], axis), 0, k, axis)
    size = np.int32(key.shape[axis])
    remaining = positions(key.shape, axis)  # An index that has been picked becomes `size`.
    ranks = positions(resized(key.shape, axis, k), axis)
    picked = jnp.zeros(ranks.shape, np.int32)
    for rank in range(k):
        is_best = key == key.max(axis, keepdims=True)
        best = jnp.where(is_best, remaining, size).min(axis, keepdims=True)
        picked = jnp.where(ranks == rank, best, picked)
        key = jnp.where(remaining == best, least(key.dtype), key)
        remaining = jnp.where(remaining == best, size, remaining)
    return picked


@expansion("top_k")
def top_k(x: Array, *, k: int, axis: int = -1, **_: Any) -> list[Array]:
    indices = _indices_of_greatest(_integer_key(x), k, axis % x.ndim)
    return [take_along(x, indices, axis % x.ndim), indices]


@expansion("approx_top_k")
def exact_top_k(
    x: Array, *, k: int, reduction_dimension: int, is_max_k: bool, **_: Any
) -> list[Array]:
    """`approx_max_k` and `approx_min_k`, with a recall of 1."""
    key, axis = _integer_key(x), reduction_dimension % x.ndim
    indices = _indices_of_greatest(key if is_max_k else ~key, k, axis)
    return [take_along(x, indices, axis), indices]
