"""Whether the results of two candidates are the same, and whether that says anything."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ...core.dtypes import has_tangent, is_key

# The arrays that a function returns, and what it leaves in each ref.
Results = Mapping[Hashable, Any]
_SMALLEST_MASK, _GAP_BELOW_A_MASK = 1000, 30


def agree(these: Results, those: Results, is_rough: bool) -> bool:
    """Whether they differ by no more than another order of a sum explains.

    Args:
        is_rough: whether the arithmetic keeps fewer bits than float32, whatever the results' dtype.
    """
    return these.keys() == those.keys() and all(
        _are_close(x, those[k], is_rough) for k, x in these.items()
    )


def is_finite(results: Results) -> bool:
    return all(bool(jnp.isfinite(x).all()) for x in results.values() if has_tangent(x))


def has_numbers(results: Results) -> bool:
    """Whether candidates might differ here: some element is finite and not 0."""
    return any(bool((jnp.isfinite(x) & (x != 0)).any()) for x in map(_plain, results.values()))


def has_an_array_of_nans(results: Results) -> bool:
    return any(x.size and bool(jnp.isnan(x).all()) for x in results.values() if has_tangent(x))


def _plain(array: Any) -> Any:
    return jax.random.key_data(array) if is_key(array.dtype) else array


def _are_close(a: Any, b: Any, is_rough: bool) -> bool:
    if a.shape != b.shape or has_tangent(a) != has_tangent(b):
        return False
    if not has_tangent(a):
        return bool(jnp.all(_plain(a) == _plain(b)))
    epsilon = max(float(jnp.finfo(x.dtype).eps) for x in (a, b))
    is_rough |= min(a.dtype.itemsize, b.dtype.itemsize) < 4
    tolerance = max(2e-2 if is_rough else 1e-3, 2 * epsilon)
    a, b = (np.atleast_1d(x.astype(np.float32) if x.dtype.itemsize < 4 else x) for x in (a, b))
    return not a.size or np.allclose(b, a, tolerance, tolerance * _scale(a), equal_nan=True)


def _scale(array: np.ndarray) -> np.ndarray:
    """For each row, the size of the terms that were probably summed to make its elements.

    That is its largest element, or the array's mean if the whole row has cancelled. A mask such as
    -1e4 does not count: it is a large value that stands far above all others.
    """
    sizes = np.where(np.isfinite(array), np.abs(array), 0)
    while (largest := sizes.max()) >= _SMALLEST_MASK:
        rest = np.where(sizes > largest / 2, 0, sizes)
        if not 0 < rest.max() < largest / _GAP_BELOW_A_MASK:
            break
        sizes = rest
    return np.maximum(sizes.max(-1, keepdims=True), sizes.mean(dtype=np.float64))
