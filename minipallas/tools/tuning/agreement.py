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
_SAMPLE, _WIDEST_RANGE = 1 << 20, 1e6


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


def is_telling(results: Results) -> bool:
    """Whether candidates might differ here: no array is just NaNs, and some number is not 0."""
    arrays = [_plain(x) for x in results.values() if x.size]
    has_numbers = any(bool((jnp.isfinite(x) & (x != 0)).any()) for x in arrays)
    return has_numbers and not any(bool(jnp.isnan(x).all()) for x in arrays)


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
    a, b = (x.astype(np.float32) if x.dtype.itemsize < 4 else x for x in (a, b))
    return bool(jnp.allclose(a, b, rtol=tolerance, atol=tolerance * _scale(a), equal_nan=True))


def _scale(array: Any) -> float:
    """The largest magnitude in a sample, but for masks such as -1e30, which dwarf the rest."""
    sizes = np.abs(np.asarray(array.ravel()[:: array.size // _SAMPLE | 1]))
    sizes = sizes[np.isfinite(sizes) & (sizes > 0)]
    return float(sizes[sizes / _WIDEST_RANGE <= np.quantile(sizes, 0.1)].max()) if len(sizes) else 0
