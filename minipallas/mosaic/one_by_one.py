"""Makes an access through arrays of indices into a loop, with one access for each index."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from ..lowering.ir.indexing import Access, Gather, Index, Point
from .capabilities import as_bits


def one_by_one(access: Access, make: Callable[[Access], Any], fetches: bool) -> Any:
    """Calls `make` for each position of the index arrays, in order, and puts the results together.

    Elements that have the same position there are all different, so each `make` repeats none.
    """
    index, shape = access.index, access.index.shape
    axes = range(index.array_position, index.array_position + len(index.array_shape))
    others = [axis for axis in range(len(shape)) if axis not in axes]

    def step(number: Any, results: Any) -> Any:
        is_own = _numbers(shape, axes) == number
        is_chosen = _numbers(index.array_shape, range(len(axes))) == number
        dims = [
            Point(_only(x.indices, is_chosen, range(len(axes)))) if isinstance(x, Gather) else x
            for x in index.dims
        ]
        values = tuple(_only(x, is_own, axes) for x in access.values)
        mask = None if access.mask is None else _only(access.mask, is_own, axes)
        result = make(Access(access.ref, Index(tuple(dims)), values, mask))
        if not fetches:
            return None
        return lax.select(is_own, lax.broadcast_in_dim(_as_words(result), shape, others), results)

    dtype, count = access.ref.dtype, np.int32(math.prod(index.array_shape))
    first = _as_words(jnp.zeros(shape, dtype)) if fetches else None
    words = lax.fori_loop(np.int32(0), count, step, first)
    if not fetches:
        return None
    results = _from_words(words, dtype)
    return results if access.other is None else lax.select(access.mask, results, access.other)


def _numbers(shape: tuple[int, ...], axes: range) -> Any:
    """Counts through the positions along `axes`, the last fastest."""
    numbers = jnp.zeros(shape, np.int32)
    for axis in axes:
        numbers = numbers * np.int32(shape[axis]) + lax.broadcasted_iota(np.int32, shape, axis)
    return numbers


def _only(array: Any, is_chosen: Any, axes: range) -> Any:
    """The one chosen slice along `axes`."""
    words = _as_words(array)
    chosen = lax.reduce_sum(lax.select(is_chosen, words, jnp.zeros_like(words)), axes)
    return _from_words(chosen, array.dtype)


def _as_words(array: Any) -> Any:
    """Integers of at least 32 bits. In those, sums and selects keep every bit of a float."""
    if jnp.issubdtype(array.dtype, jnp.floating):
        array = lax.bitcast_convert_type(array, as_bits(array.dtype))
    return array if array.dtype.itemsize >= 4 else array.astype(np.int32)


def _from_words(words: Any, dtype: np.dtype) -> Any:
    if not jnp.issubdtype(dtype, jnp.floating):
        return words.astype(dtype)
    return lax.bitcast_convert_type(words.astype(as_bits(dtype)), dtype)
