"""Error and gamma functions, for float32 and float64.

Their polynomials are fitted to Python's own functions on first use, so there are no tables of
coefficients to get wrong.
"""

from __future__ import annotations

import math
import statistics

import jax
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


# The gamma functions use Stirling's series where it converges, and reflect below a half.

_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6)  # B2, B4, ...


def _stirling_plan(x: Array) -> tuple[int, tuple[float, ...]]:
    """How many steps to take up, and the Bernoulli numbers that are then enough."""
    return (10, _BERNOULLI) if x.dtype == np.float64 else (4, _BERNOULLI[:3])


def _lgamma_near_2(t: float) -> float:
    """lgamma(2 + t) / t, by its series, whose terms have the zeta function less 1."""

    def zeta_less_1(k: int) -> float:
        tail = 200 ** (1 - k) / (k - 1) + 200**-k / 2 + k * 200 ** (-k - 1) / 12
        tail -= k * (k + 1) * (k + 2) * 200 ** (-k - 3) / 720
        return math.fsum([tail, *(n**-k for n in range(2, 200))])

    terms = ((-1) ** k * zeta_less_1(k) / k * t ** (k - 1) for k in range(2, 32))
    return math.fsum([1, -np.euler_gamma, *terms])


@float_function("lgamma")
def lgamma(x: Array) -> Array:
    """A small argument steps to within a half of 2, so that the zeros at 1 and 2 stay exact."""
    steps, bernoulli = _stirling_plan(x)
    reflected = x < 0.5
    z = choose(reflected, 1 - x, x)
    whole = lax.floor(z + 0.5)
    t = z - whole
    factors = (choose(whole > n, t + n, 1) for n in range(2, steps + 2))
    logarithm = lax.log(choose(whole == 1, z, math.prod(factors, start=like(x, 1))))
    near_2 = t * approximate(_lgamma_near_2, t, (-0.5, 0.5), (8, 18))
    small = choose(whole == 1, near_2 - logarithm, near_2 + logarithm)
    terms = [number / (2 * k * (2 * k - 1)) for k, number in enumerate(bernoulli, 1)]
    series = horner(1 / (z * z), terms) / z
    large = (z - 0.5) * (lax.log(z) - 1) + (math.log(2 * math.pi) - 1) / 2 + series
    value = choose(whole <= steps + 2, small, large)
    mirrored = math.log(math.pi) - lax.log(lax.abs(sinpi(x))) - value
    return choose(jnp.isinf(x), math.inf, choose(reflected, mirrored, value))


# The positive zero of digamma, and what float64 leaves over of it.
_ROOT, _ROOT_REST = 1.4616321449683622, 9.549995429965697e-17


def _digamma_over_distance(z: float) -> float:
    """digamma(z) / (z - root), which is the sum of 1 / ((n + z) (n + root)) over all n."""
    a, b = z + 1000, _ROOT + 1000
    tail = math.log1p((z - _ROOT) / b) / (z - _ROOT) + (0.5 + (1 / a + 1 / b) / 12) / (a * b)
    return math.fsum([tail, *(1 / ((n + z) * (n + _ROOT)) for n in range(1000))])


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
    root = float(np.array(_ROOT, x.dtype))
    distance = z - root - (_ROOT - root + _ROOT_REST)
    near_root = distance * approximate(_digamma_over_distance, z, (1, 2), (10, 21))
    value = choose(lax.abs(z - 1.5) < 0.5, near_root, value)
    sine = sinpi(x)
    mirrored = choose(sine == 0, math.nan, value - math.pi * cospi(x) / sine)
    with jax.ensure_compile_time_eval():
        has_pole = not np.isnan(lax.digamma(np.float32(0)))  # Only in newer versions of JAX.
    value = choose(reflected, mirrored, value)
    return choose(x == 0, -1 / x, value) if has_pole else value
