"""Reductions and scans, from sums, extrema, slices and concatenations."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ...core import compat
from ...core.dtypes import is_float
from ..table import TABLE, expand, expansion
from .movement import between, positions
from .numerics import Array

_Combine = Callable[[Array, Array], Array]


def _extremes(dtype: Any) -> tuple[Any, Any]:
    if dtype == np.bool_:
        return False, True
    if jnp.issubdtype(dtype, jnp.integer):
        return int(jnp.iinfo(dtype).min), int(jnp.iinfo(dtype).max)
    has_infinity = np.isinf(np.array(np.inf, np.float32).astype(dtype))
    bound = np.inf if has_infinity else float(jnp.finfo(dtype).max)
    return -bound, bound


def least(dtype: Any) -> np.ndarray:
    """The identity of max."""
    return np.array(_extremes(dtype)[0], dtype)


def greatest(dtype: Any) -> np.ndarray:
    return np.array(_extremes(dtype)[1], dtype)


def identity(combiner: str, dtype: np.dtype) -> Any:
    """The number that the elementwise op `combiner` leaves any other unchanged with."""
    if combiner in ("max", "min"):
        return least(dtype) if combiner == "max" else greatest(dtype)
    return {"mul": 1, "and": -1}.get(combiner, 0)


@expansion("reduce_or", dtypes="bool")
def any_by_maximum(x: Array, *, axes: Sequence[int], **_: Any) -> Array:
    return lax.reduce_max(x.astype(np.float32), tuple(axes)) > 0


@expansion("reduce_and", dtypes="bool")
def all_by_minimum(x: Array, *, axes: Sequence[int], **_: Any) -> Array:
    return lax.reduce_min(x.astype(np.float32), tuple(axes)) > 0


@expansion("reduce_xor", dtypes="bool")
def parity_by_sum(x: Array, *, axes: Sequence[int], **_: Any) -> Array:
    return lax.reduce_sum(x.astype(np.int32), tuple(axes)) & 1 != 0


def fold_halves(combine: Callable[[Any, Any], Any], x: Any, *, axes: Sequence[int]) -> Any:
    """Reduces with any associative and commutative op, by halving each axis in turn.

    `x` may be a list of arrays of one shape, which `combine` then takes together.
    """

    def part(x: Any, start: int, stop: int, axis: int) -> Any:
        return jax.tree.map(lambda array: between(array, start, stop, axis), x)

    for axis in axes:
        odd_ones = []
        while (size := jax.tree.leaves(x)[0].shape[axis]) > 1:
            half = size // 2
            if size % 2:
                odd_ones.append(part(x, size - 1, size, axis))
            x = combine(part(x, 0, half, axis), part(x, half, 2 * half, axis))
        x = functools.reduce(combine, odd_ones, x)
    return jax.tree.map(lambda array: lax.squeeze(array, axes), x)


@expansion("reduce")
def reduce_by_halves(*operands: Array, jaxpr: Any, dimensions: Sequence[int]) -> list[Array]:
    """`lax.reduce`, whose operands are its arrays and then their initial values."""
    arrays, initial = list(operands[: len(operands) // 2]), operands[len(operands) // 2 :]

    def combine(left: list[Array], right: list[Array]) -> list[Array]:
        function = functools.partial(compat.eval_jaxpr, *compat.open_jaxpr(jaxpr))
        for _ in range(left[0].ndim):
            function = jax.vmap(function)  # type: ignore[assignment]
        return function(*left, *right)

    shape = [size for axis, size in enumerate(arrays[0].shape) if axis not in dimensions]
    start = [jnp.broadcast_to(value, shape) for value in initial]
    return (
        combine(start, fold_halves(combine, arrays, axes=dimensions)) if arrays[0].size else start
    )


_RUN = 32
FLOAT8_NAMES = " ".join(name for name in dir(jnp) if name.startswith("float8"))


def multiply_in_runs(x: Array, *, axes: Sequence[int]) -> Array:
    """In float8 each factor rounds the product so far that the order decides the result.

    This is the order of XLA: from left to right, in runs of 32.
    """
    for axis in sorted(axes, reverse=True):
        x = jnp.moveaxis(x, axis, 0)
        while x.shape[0] > _RUN:
            spare = -x.shape[0] % _RUN
            ends = [(spare // 2, spare - spare // 2, 0)] + [(0, 0, 0)] * (x.ndim - 1)
            runs = lax.pad(x, np.ones((), x.dtype), ends).reshape(-1, _RUN, *x.shape[1:])
            x = functools.reduce(lax.mul, jnp.unstack(runs, axis=1))
        x = functools.reduce(lax.mul, jnp.unstack(x))
    return x


def first_extreme(reduce: Any, x: Array, *, axes: Sequence[int], index_dtype: Any) -> Array:
    """NaN counts as the extreme, and the first of equals wins."""
    [axis] = axes
    if x.dtype == np.bool_:
        x = x.astype(np.int32)
    is_extreme = x == reduce(x, axis, keepdims=True)
    if is_float(x.dtype):
        is_extreme |= x != x
    candidates = jnp.where(is_extreme, positions(x.shape, axis), np.int32(x.shape[axis]))
    return candidates.min(axis).astype(index_dtype)


def scan_by_doubling(combine: _Combine, x: Array, *, axis: int, reverse: bool) -> Array:
    """An inclusive scan in log2(n) steps, each combining with the element 1, 2, 4... before."""
    size, distance = x.shape[axis], 1
    while distance < size:
        first = size - distance if reverse else 0
        done = between(x, first, first + distance, axis)
        joined = combine(between(x, 0, size - distance, axis), between(x, distance, size, axis))
        x = lax.concatenate([joined, done] if reverse else [done, joined], axis)
        distance *= 2
    return x


_BY_FAMILY: list[tuple[str, Callable[..., Any], Any]] = [
    ("reduce_prod", fold_halves, lax.mul),
    ("reduce_and", fold_halves, lax.bitwise_and),
    ("reduce_or", fold_halves, lax.bitwise_or),
    ("reduce_xor", fold_halves, lax.bitwise_xor),
    ("argmax", first_extreme, jnp.max),
    ("argmin", first_extreme, jnp.min),
    ("cumsum", scan_by_doubling, lax.add),
    ("cumprod", scan_by_doubling, lax.mul),
    ("cummax", scan_by_doubling, lax.max),
    ("cummin", scan_by_doubling, lax.min),
    ("cumlogsumexp", scan_by_doubling, jnp.logaddexp),
]
for _op, _family, _function in _BY_FAMILY:
    TABLE.add(expand(_op, functools.partial(_family, _function)))
