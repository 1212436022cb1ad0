"""IEEE arithmetic that NumPy lacks: fused products, and rounding in every direction.

A result that is bound for a narrower type is kept in float64 and rounded "to odd": if inexact, its
last bit is set. A second rounding then gives what a single one would.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from fractions import Fraction

import jax.numpy as jnp
import numpy as np

from .types import F64, Type

TO_INTEGER: dict[str, Callable[..., np.ndarray]] = {
    "rn": np.rint,
    "rz": np.trunc,
    "rm": np.floor,
    "rp": np.ceil,
    "rna": lambda x: np.trunc(x + np.copysign(0.5, x)),
}
_TF32_DIGITS = 11


def rounded(x: np.ndarray, type_: Type, mode: str) -> np.ndarray:
    """A float64 array as `type_`."""
    if type_ is F64 or (mode == "rn" and type_.name == "f32"):
        return x.astype(type_.dtype)
    info = jnp.finfo(type_.dtype)
    digits = _TF32_DIGITS if type_.name == "tf32" else info.nmant + 1
    unit = np.ldexp(1.0, np.maximum(np.frexp(x)[1], info.minexp + 1) - digits)
    result = TO_INTEGER[mode](x / unit) * unit
    # Rounding towards zero never overflows.
    low = -float(info.max) if mode in ("rz", "rp") else -np.inf
    high = float(info.max) if mode in ("rz", "rm") else np.inf
    return np.where(np.isfinite(x), np.clip(result, low, high), x).astype(type_.dtype)


def _exact_sum(a: np.ndarray, b: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The nearest float64, and what it lacks."""
    total = a + b
    part = total - a
    return total, (a - (total - part)) + (b - part)


def odd_sum(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    total, error = _exact_sum(a, b)
    must_move = (np.abs(error) > 0) & ((total.view(np.uint64) & 1) == 0)
    if not must_move.any():
        return total
    return np.where(must_move, np.nextafter(total, np.copysign(np.inf, error)), total)


def _exact_product(a: np.ndarray, b: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    def halves(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        scaled = x * (2.0**27 + 1)
        high = scaled - (scaled - x)
        return high, x - high

    (a1, a0), (b1, b0), product = halves(a), halves(b), a * b
    return product, (((a1 * b1 - product) + a1 * b0) + a0 * b1) + a0 * b0


def fused(a: np.ndarray, b: np.ndarray, c: np.ndarray, type_: Type, mode: str) -> np.ndarray:
    """`a * b + c`, rounded once."""
    a, b, c = (x.astype(np.float64) for x in (a, b, c))
    if mode == "rm":  # So that a sum of 0 is negative.
        return -fused(-a, b, -c, type_, "rp")
    if type_ is not F64:
        return rounded(odd_sum(a * b, c), type_, mode)
    high, low = _exact_product(a, b)
    total, error = _exact_sum(high, c)
    result = total + odd_sum(low, error)
    is_plain = (a == 0) | (b == 0) | ~np.isfinite(a) | ~np.isfinite(b)
    result = np.where(is_plain, high + c, np.where(np.isfinite(c), result, c))
    # The parts above are exact only far from overflow and underflow.
    is_safe = np.isfinite(result) & (np.abs(high) > 2.0**-900) & (mode == "rn")
    for lane in np.flatnonzero(~(is_safe | is_plain) & np.isfinite(c)):
        exact = Fraction(a[lane]) * Fraction(b[lane]) + Fraction(c[lane])
        result[lane] = float64_of(exact, mode)
    return result


def float64_of(exact: Fraction | int, mode: str) -> float:
    try:
        nearest = float(exact)
    except OverflowError:
        nearest = math.inf if exact > 0 else -math.inf
    if mode == "rn" or nearest == exact:
        return nearest
    goes_up = mode == "rp" or (mode == "rz" and exact < 0)
    if (nearest > exact) == goes_up:
        return nearest
    return math.nextafter(nearest, math.inf if goes_up else -math.inf)


def flushed(x: np.ndarray) -> np.ndarray:
    """`x`, with zeros in place of subnormal numbers."""
    return np.where(np.abs(x) < jnp.finfo(x.dtype).tiny, x * x.dtype.type(0), x)


def canonical(x: np.ndarray) -> np.ndarray:
    """`x`, with each NaN as the one that a GPU's narrower arithmetic makes, which has no sign."""
    is_nan = x != x
    if x.dtype == np.float64 or not is_nan.any():
        return x
    raw = x.view(f"u{x.itemsize}")
    return np.where(is_nan, raw.dtype.type(np.iinfo(raw.dtype).max >> 1), raw).view(x.dtype)
