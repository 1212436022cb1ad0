"""Elementwise ops that are exact: selections, signs, rounding and the neighbours of a float."""

from __future__ import annotations

import math

import jax.numpy as jnp
from jax import lax

from ...core.dtypes import is_float
from ..guards import when
from ..ir import Trait, names_with
from ..table import expansion
from .numerics import (
    Array,
    as_signed,
    bit_width,
    choose,
    float_function,
    horner,
    like,
    narrow_types_widen,
    odd_function,
    shift_right,
)

narrow_types_widen(
    *("add", "sub", "mul", "div", "rem", "neg", "abs", "max", "min"),
    *("floor", "integer_pow", "sign", "one_minus_square"),
    *names_with(Trait.COMPARISON),
)


@expansion("square")
def square(x: Array) -> Array:
    return x * x


@expansion("one_minus_square")
def one_minus_square(x: Array) -> Array:
    return (1 + x) * (1 - x)


@float_function("fmuladd")
def multiply_add(a: Array, b: Array, c: Array) -> Array:
    return a * b + c


def _halves(x: Array) -> tuple[Array, Array]:
    """Two floats that sum to `x`, each so short that their products are exact."""
    kept = like(as_signed(x), -(2 ** (jnp.finfo(x.dtype).nmant // 2 + 1)))
    high = lax.bitcast_convert_type(as_signed(x) & kept, x.dtype)
    return high, x - high


@float_function("fma")
def fused_multiply_add(a: Array, b: Array, c: Array) -> Array:
    """Adds back what rounding took from the product (Dekker) and from the sum (Knuth)."""
    (a_high, a_low), (b_high, b_low), product = _halves(a), _halves(b), a * b
    product_error = a_high * b_high - product + a_high * b_low + a_low * b_high + a_low * b_low
    total = product + c
    c_part = total - product
    error = (product - (total - c_part)) + (c - c_part) + product_error
    return choose(lax.is_finite(error) & (error != 0), total + error, total)


@expansion("polynomial")
def polynomial(x: Array, *coefficients: Array) -> Array:
    return jnp.broadcast_to(horner(x, coefficients), x.shape)


@expansion("integer_pow")
def integer_pow(x: Array, *, y: int) -> Array:
    """By repeated squaring."""
    if y <= 0:
        return like(x, 1) if y == 0 else lax.div(like(x, 1), integer_pow(x, y=-y))
    result = x
    for bit in bin(y).removeprefix("0b1"):
        result = result * result
        if bit == "1":
            result = result * x
    return result


@expansion("clamp")
def clamp(low: Array, x: Array, high: Array) -> Array:
    return lax.min(lax.max(x, low), high)


@expansion("select_n", guard=when(lambda op: len(op.cases) != 2 or op.which.dtype != bool))
def select_among_many(which: Array, *cases: Array) -> Array:
    """An index out of range takes the nearest case, as in XLA."""
    result = cases[0]
    for number, case in enumerate(cases[1:], 1):
        result = lax.select(which >= number, case, result)
    return result


@expansion("sign")
def sign(x: Array) -> Array:
    """Zeros and NaN are their own sign."""
    positive = choose(x > 0, 1, x)
    return positive if jnp.issubdtype(x.dtype, jnp.unsignedinteger) else choose(x < 0, -1, positive)


@float_function("is_finite")
def is_finite(x: Array) -> Array:
    return lax.abs(x) < math.inf


@float_function("ceil")
def ceil(x: Array) -> Array:
    return lax.floor(x * -1) * -1


@float_function("round")
def round_(x: Array, *, rounding_method: lax.RoundingMethod) -> Array:
    size = lax.abs(x)
    whole = lax.floor(size)
    rest = size - whole
    up = rest >= 0.5
    if rounding_method == lax.RoundingMethod.TO_NEAREST_EVEN:
        up = (rest > 0.5) | up & (lax.floor(whole * 0.5) * 2 != whole)
    magnitude = choose(up, whole + 1, whole)
    return choose(magnitude == 0, x * 0, odd_function(magnitude, x))


@expansion("nextafter")
def nextafter(x: Array, y: Array) -> Array:
    """Neighbouring floats of one sign have neighbouring bits."""
    bits, target = as_signed(x), as_signed(y)
    sign_bit = like(bits, 1 << bit_width(x.dtype) - 1)
    # Bits are compared, not floats, because a target may read subnormal numbers as zero.
    size, target_size = bits & ~sign_bit, target & ~sign_bit
    inward = ((bits ^ target) < 0) | (target_size < size)
    stepped = choose(size == 0, target & sign_bit | 1, choose(inward, bits - 1, bits + 1))
    arrived = (bits == target) | ((size | target_size) == 0)
    result = lax.bitcast_convert_type(choose(arrived, target, stepped), x.dtype)
    return choose((x != x) | (y != y), math.nan, result)


@expansion("reduce_precision")
def reduce_precision(x: Array, *, exponent_bits: int, mantissa_bits: int) -> Array:
    """Rounds to nearest even; what the narrower exponent cannot hold becomes infinity or zero."""
    info = jnp.finfo(x.dtype)
    if info.bits <= 8:
        # XLA works in float16, whose own exponent leaves subnormal numbers alone.
        exponent_bits = exponent_bits if exponent_bits < jnp.finfo(jnp.float16).nexp else 8
        wide = lax.reduce_precision(x.astype(jnp.float32), exponent_bits, mantissa_bits)
        return wide.astype(x.dtype)
    bits = as_signed(x)
    if (dropped := info.nmant - mantissa_bits) > 0:
        half_or_less = (shift_right(bits, dropped) & 1) + (2 ** (dropped - 1) - 1)
        bits = (bits + half_or_less) & like(bits, -(2**dropped))
    if exponent_bits < info.nexp:
        sign_bit = bits & like(bits, 1 << info.bits - 1)
        exponent = shift_right(bits ^ sign_bit, info.nmant) - (2 ** (info.nexp - 1) - 1)
        bias = 2 ** (exponent_bits - 1) - 1
        infinity = sign_bit | (2**info.nexp - 1) << info.nmant
        bits = choose(exponent > bias, infinity, choose(exponent <= -bias, sign_bit, bits))
    return choose(x != x, x, lax.bitcast_convert_type(bits, x.dtype))


def total_order_key(x: Array) -> Array:
    """Integers that sort as -NaN < -inf < -0 < +0 < inf < NaN. Other dtypes are their own key."""
    if not is_float(x.dtype):
        return x
    bits = as_signed(x)
    return choose(bits < 0, bits ^ int(jnp.iinfo(bits.dtype).max), bits)


@expansion("lt_to")
def less_in_total_order(x: Array, y: Array) -> Array:
    return total_order_key(x) < total_order_key(y)


@expansion("le_to")
def at_most_in_total_order(x: Array, y: Array) -> Array:
    return total_order_key(x) <= total_order_key(y)


@expansion("eq_to")
def equal_in_total_order(x: Array, y: Array) -> Array:
    return total_order_key(x) == total_order_key(y)
