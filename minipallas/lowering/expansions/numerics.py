"""Building blocks for expansions: access to a float's bits, and fitted polynomials."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ...core.dtypes import is_float
from ..guards import Guard, when
from ..table import TABLE, expansion, widen

Array: TypeAlias = jax.Array
_F = TypeVar("_F", bound=Callable[..., Any])


def bit_width(dtype: Any) -> int:
    return jnp.finfo(dtype).bits if is_float(dtype) else jnp.iinfo(dtype).bits


def signed_dtype(dtype: Any) -> np.dtype:
    """The signed integer type of the same width."""
    return np.dtype(getattr(jnp, f"int{bit_width(dtype)}"))


def unsigned_dtype(dtype: Any) -> np.dtype:
    return np.dtype(getattr(jnp, f"uint{bit_width(dtype)}"))


def as_signed(x: Array) -> Array:
    """The bits of `x`, as a signed integer."""
    return lax.bitcast_convert_type(x, signed_dtype(x.dtype))


def like(x: Array, value: Any) -> Array:
    """A constant with the shape and dtype of `x`. Integers wrap around."""
    if jnp.issubdtype(x.dtype, jnp.integer):
        value = np.array(value % 2**64, np.uint64).astype(x.dtype)
    return lax.full(x.shape, np.asarray(value, x.dtype), x.dtype)


def choose(condition: Array, if_true: Any, if_false: Any) -> Array:
    """`lax.select`, where either branch may be a Python number."""
    if not isinstance(if_true, jax.Array):
        if_true = like(if_false, if_true)
    if not isinstance(if_false, jax.Array):
        if_false = like(if_true, if_false)
    return lax.select(condition, if_true, if_false)


def shift_right(x: Array, amount: int) -> Array:
    """Shifts zeros in, also for a signed dtype."""
    return lax.shift_right_logical(x, like(x, amount))


def has_sign_bit(x: Array) -> Array:
    return as_signed(x) < 0


def negate_where(condition: Array, x: Array) -> Array:
    return lax.select(condition, -x, x)


def odd_function(magnitude: Array, x: Array) -> Array:
    """f(x) from f(|x|), for a function that keeps the sign of its argument, and of zero."""
    return lax.select(x == 0, x, negate_where(x < 0, magnitude))


def horner(x: Array, coefficients: Sequence[Any]) -> Array:
    """A polynomial, given its coefficients from the lowest power up."""
    total = coefficients[-1]
    for coefficient in reversed(coefficients[:-1]):
        total = total * x + coefficient
    return total


@functools.cache
def _fit(function: Callable[[float], float], low: float, high: float, degree: int) -> list[float]:
    """In exact arithmetic: in float64, the fit's own rounding would cost a hundred ULPs."""
    middle, half = (low + high) / 2, (high - low) / 2
    places = middle + half * np.polynomial.chebyshev.chebpts1(degree + 1)
    nodes = [(Fraction(x) - Fraction(middle)) / Fraction(half) for x in places.tolist()]
    slopes = [Fraction(function(x)) for x in places.tolist()]
    for order in range(1, degree + 1):  # Newton's divided differences.
        for n in range(degree, order - 1, -1):
            slopes[n] = (slopes[n] - slopes[n - 1]) / (nodes[n] - nodes[n - order])
    powers: list[Any] = []
    for node, slope in zip(nodes[::-1], slopes[::-1]):
        powers = [a - node * b for a, b in zip([slope, *powers], [*powers, 0])]
    return [float(x) for x in powers]


def approximate(
    function: Callable[[float], float],
    x: Array,
    interval: tuple[float, float],
    degrees: tuple[int, int],
) -> Array:
    """The polynomial that interpolates a smooth Python `function` on `interval`.

    `degrees` are those that reach the precision of float32 and of float64.
    """
    low, high = interval
    coefficients = _fit(function, low, high, degrees[x.dtype == np.float64])
    return horner((x - (low + high) / 2) * (2 / (high - low)), coefficients)


def narrow_types_widen(*ops: str) -> None:
    """Adds the rule that computes these ops in 32 bits where a target lacks a narrower dtype."""
    TABLE.add(*map(widen, ops))


def float_function(op: str, guard: Guard | None = None) -> Callable[[_F], _F]:
    """Registers an expansion written for float32 and float64. Narrower floats are widened to it."""
    narrow_types_widen(op)
    return expansion(op, dtypes="float32 float64", guard=guard)


is_of_integers = when(lambda op: jnp.issubdtype(op.dtype, jnp.integer))
