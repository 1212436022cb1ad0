"""Error and gamma functions, for float32 and float64.

Their polynomials are fitted to Python's own functions on first use, so there are no tables of
coefficients to get wrong.
"""

from __future__ import annotations

import math
import statistics

import jax.numpy as jnp
import numpy as np
from jax import lax

from .numerics import Array, approximate, choose, float_function, horner, like
from .transcendental import cospi, sinpi


def _erf_over_root(square: float) -> float:
    return math.erf(math.sqrt(square)) / math.sqrt(square)


def _erfc_envelope(t: float) -> float:
    """erfc(x) exp(x * x) / t, for t = 2 / (2 + x), which varies slowly over all positive x."""
    x = 2 / t - 2
    if x < 2:
        return math.erfc(x) * math.exp(x * x) / t
    fraction = x  # Laplace's continued fraction, which cannot underflow.
    for term in range(200, 0, -1):
        fraction = x + term / 2 / fraction
    return 1 / (fraction * math.sqrt(math.pi) * t)


def _erfc_of_positive(x: Array, gaussian: Array) -> Array:
    t = 2 / (x + 2)
    return gaussian * t * approximate(_erfc_envelope, t, (0, 1), (11, 26))


@float_function("erf")
def erf(x: Array) -> Array:
    size = lax.abs(x)
    near_zero = x * approximate(_erf_over_root, x * x, (0, 1), (6, 12))
    tail = 1 - _erfc_of_positive(size, lax.exp(-(x * x)))
    return choose(size < 1, near_zero, choose(x < 0, -tail, tail))


@float_function("erfc")
def erfc(x: Array) -> Array:
    size = lax.min(lax.abs(x), like(x, 30))
    # The square of the coarse part is exact, so exp does not magnify a rounding error.
    coarse = lax.floor(size * 16) * (1 / 16)
    gaussian = lax.exp(-(coarse * coarse)) * lax.exp((coarse - size) * (coarse + size))
    tail = _erfc_of_positive(size, gaussian)
    return choose(x < 0, 2 - tail, tail)


def _erf_inv_over_x(w: float) -> float:
    """erf_inv(x) / x, for w = -log(1 - x * x)."""
    x = math.sqrt(-math.expm1(-w))
    y = -statistics.NormalDist().inv_cdf(math.exp(-w) / (1 + x) / 2) / math.sqrt(2)
    if x < 0.5:  # 1 - x has lost the low bits of a small x; a Newton step restores them.
        y -= (math.erf(y) - x) * math.exp(y * y) * math.sqrt(math.pi) / 2
    return y / x


def _erf_inv_tail(root: float) -> float:
    return _erf_inv_over_x(root * root)


@float_function("erf_inv")
def erf_inv(x: Array) -> Array:
    w = -lax.log((1 - x) * (1 + x))
    root = lax.sqrt(w)
    ratio = approximate(_erf_inv_tail, root, (2.2, 4.1), (10, 24))
    if x.dtype == np.float64:
        ratio = choose(root < 4.1, ratio, approximate(_erf_inv_tail, root, (4.1, 6.1), (0, 16)))
    ratio = choose(w < 5, approximate(_erf_inv_over_x, w, (0, 5), (9, 22)), ratio)
    return x * choose(lax.abs(x) == 1, math.inf, ratio)


# The gamma functions step up to where Stirling's series converges, and reflect below a half.

_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6)  # B2, B4, ...


def _stirling_plan(x: Array) -> tuple[int, tuple[float, ...]]:
    """How many steps to take up, and the Bernoulli numbers that are then enough."""
    return (10, _BERNOULLI) if x.dtype == np.float64 else (4, _BERNOULLI[:3])


@float_function("lgamma")
def lgamma(x: Array) -> Array:
    steps, bernoulli = _stirling_plan(x)
    reflected = x < 0.5
    z = choose(reflected, 1 - x, x)
    small = z < steps
    product = choose(small, math.prod((z + step for step in range(1, steps)), start=z), 1)
    shifted = choose(small, z + steps, z)
    terms = [number / (2 * k * (2 * k - 1)) for k, number in enumerate(bernoulli, 1)]
    series = horner(1 / (shifted * shifted), terms) / shifted
    value = (shifted - 0.5) * (lax.log(shifted) - 1) + (math.log(2 * math.pi) - 1) / 2 + series
    value = choose((z == 1) | (z == 2), 0, value - lax.log(product))
    mirrored = math.log(math.pi) - lax.log(lax.abs(sinpi(x))) - value
    return choose(jnp.isinf(x), math.inf, choose(reflected, mirrored, value))


@float_function("digamma")
def digamma(x: Array) -> Array:
    steps, bernoulli = _stirling_plan(x)
    reflected = x < 0.5
    z = choose(reflected, 1 - x, x)
    shifted = z + steps
    inverse_square = 1 / (shifted * shifted)
    terms = [number / (2 * k) for k, number in enumerate(bernoulli, 1)]
    value = lax.log(shifted) - 0.5 / shifted - horner(inverse_square, terms) * inverse_square
    for step in range(steps):
        value = value - 1 / (z + step)
    sine = sinpi(x)
    mirrored = choose(sine == 0, math.nan, value - math.pi * cospi(x) / sine)
    return choose(reflected, mirrored, value)
