"""Exponentials, logarithms and their relatives, from exp, log, sqrt, sin and cos.

Each keeps its relative precision near zero and does not overflow before its result does. They are
written for float32 and float64; narrower floats are widened first.
"""

from __future__ import annotations

import math

import jax.numpy as jnp
from jax import lax

from ...core.dtypes import is_float
from ..guards import when
from ..table import expansion
from .numerics import (
    Array,
    approximate,
    choose,
    float_function,
    has_sign_bit,
    like,
    narrow_types_widen,
    negate_where,
    odd_function,
)

_LN2 = math.log(2)
# Beyond this, 1 + x * x is x * x even in float64.
_HUGE = 2.0**28

narrow_types_widen("exp", "log", "sqrt", "sin", "cos")


@float_function("exp2")
def exp2(x: Array) -> Array:
    return lax.pow(like(x, 2), x)


@float_function("log2")
def log2(x: Array) -> Array:
    """Exact at powers of two, where callers round the result."""
    estimate = lax.log(x) * (1 / _LN2)
    whole = lax.floor(estimate + 0.5)
    return choose(lax.exp2(whole) == x, whole, estimate)


def _expm1_over_x(x: float) -> float:
    return math.expm1(x) / x if x else 1.0


@float_function("expm1")
def expm1(x: Array) -> Array:
    near_zero = x * approximate(_expm1_over_x, x, (-0.5, 0.5), (7, 13))
    return choose(lax.abs(x) < 0.5, near_zero, lax.exp(x) - 1)


@float_function("exp2m1")
def exp2m1(x: Array) -> Array:
    return choose(lax.abs(x) < 1, lax.expm1(x * _LN2), lax.exp2(x) - 1)


def _atanh_over_root(square: float) -> float:
    return math.atanh(math.sqrt(square)) / math.sqrt(square)


@float_function("log1p")
def log1p(x: Array) -> Array:
    ratio = x / (x + 2)  # log1p(x) = 2 atanh(ratio)
    series = approximate(_atanh_over_root, ratio * ratio, (0, 1 / 9), (5, 11))
    return choose(lax.abs(x) < 0.5, x * (2 / (x + 2) * series), lax.log(x + 1))


@float_function("log2p1")
def log2p1(x: Array) -> Array:
    return lax.log1p(x) * (1 / _LN2)


@expansion("logistic", guard=when(lambda op: op.result.dtype.itemsize == 1))
def logistic(x: Array) -> Array:
    """JAX rounds after each step, which in float8 decides the result, so that is not widened."""
    return 1 / (lax.exp(-x) + 1)


float_function("logistic")(logistic)  # Afterwards, so that its widening comes second.


@float_function("rsqrt")
def rsqrt(x: Array) -> Array:
    return 1 / lax.sqrt(x)


@float_function("cbrt")
def cbrt(x: Array) -> Array:
    size = lax.abs(x)
    root = lax.pow(size, like(x, 1 / 3))
    # A third is not exact in binary; one Newton step removes the error that this causes.
    refined = root + (size / (root * root) - root) * (1 / 3)
    return odd_function(choose(size < math.inf, refined, size), x)


@float_function("pow", when(lambda op: not is_float(op.rhs.dtype)))
def power_of_integer_exponent(x: Array, y: Array) -> Array:
    """A large exponent loses its parity as a float, so the sign is found separately."""
    magnitude = lax.pow(lax.abs(x), y.astype(x.dtype))
    return negate_where(has_sign_bit(x) & (y & 1 == 1), magnitude)


# Hyperbolic functions


def _half_exponential(size: Array) -> Array:
    root = lax.exp(size * 0.5)
    return root * 0.5 * root


@float_function("sinh")
def sinh(x: Array) -> Array:
    size = lax.abs(x)
    grown = lax.expm1(size)
    moderate = (grown + grown / (grown + 1)) * 0.5
    return odd_function(choose(size < 20, moderate, _half_exponential(size)), x)


@float_function("cosh")
def cosh(x: Array) -> Array:
    half = _half_exponential(lax.abs(x))
    return half + 0.25 / half


@float_function("tanh")
def tanh(x: Array) -> Array:
    shrunk = lax.expm1(lax.abs(x) * -2)
    return odd_function(-shrunk / (shrunk + 2), x)


@float_function("asinh")
def asinh(x: Array) -> Array:
    size = lax.abs(x)
    moderate = lax.log1p(size + size * size / (lax.sqrt(size * size + 1) + 1))
    return odd_function(choose(size < _HUGE, moderate, lax.log(size) + _LN2), x)


@float_function("acosh")
def acosh(x: Array) -> Array:
    excess = x - 1
    moderate = lax.log1p(excess + lax.sqrt(excess * (x + 1)))
    return choose(x < 1, math.nan, choose(x < _HUGE, moderate, lax.log(x) + _LN2))


@float_function("atanh")
def atanh(x: Array) -> Array:
    size = lax.abs(x)
    return odd_function(lax.log1p(2 * size / (1 - size)) * 0.5, x)


# Circular functions


@float_function("tan")
def tan(x: Array) -> Array:
    return lax.sin(x) / lax.cos(x)


def _atan_over_root(square: float) -> float:
    return math.atan(math.sqrt(square)) / math.sqrt(square)


@float_function("atan2")
def atan2(y: Array, x: Array) -> Array:
    rise, run = lax.abs(y), lax.abs(x)
    steep = rise > run
    slope = choose(steep, run, rise) / choose(steep, rise, run)
    # Two zeros or two infinities divide to NaN, but have an angle.
    slope = choose(rise == run, choose(run == 0, run, 1), slope)
    angle = slope * approximate(_atan_over_root, slope * slope, (0, 1), (9, 20))
    angle = choose(steep, math.pi / 2 - angle, angle)
    angle = choose(has_sign_bit(x), math.pi - angle, angle)
    return choose(has_sign_bit(y), angle * -1, angle)


@float_function("atan")
def atan(x: Array) -> Array:
    return lax.atan2(x, like(x, 1))


def _other_leg(x: Array) -> Array:
    return lax.sqrt((1 - x) * (1 + x))


@float_function("asin")
def asin(x: Array) -> Array:
    return lax.atan2(x, _other_leg(x))


@float_function("acos")
def acos(x: Array) -> Array:
    return lax.atan2(_other_leg(x), x)


# Circular functions of half turns


def _half_turns(x: Array) -> tuple[Array, Array]:
    """The exact distance from the nearest whole number, and whether that number is odd."""
    whole = jnp.round(x)
    return x - whole, lax.floor(whole * 0.5) * 2 != whole


@float_function("sinpi")
def sinpi(x: Array) -> Array:
    rest, odd = _half_turns(x)
    return choose(rest == 0, x * 0, negate_where(odd, lax.sin(rest * math.pi)))


@float_function("cospi")
def cospi(x: Array) -> Array:
    rest, odd = _half_turns(x)
    magnitude = lax.sin((0.5 - lax.abs(rest)) * math.pi)
    return negate_where(odd & (magnitude != 0), magnitude)


@float_function("tanpi")
def tanpi(x: Array) -> Array:
    return sinpi(x) / cospi(x)


@float_function("asinpi")
def asinpi(x: Array) -> Array:
    return lax.asin(x) / math.pi


@float_function("acospi")
def acospi(x: Array) -> Array:
    return lax.acos(x) / math.pi


@float_function("atanpi")
def atanpi(x: Array) -> Array:
    return lax.atan(x) / math.pi


@float_function("atan2pi")
def atan2pi(y: Array, x: Array) -> Array:
    return lax.atan2(y, x) / math.pi
