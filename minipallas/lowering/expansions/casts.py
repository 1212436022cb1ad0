"""Conversions between dtypes, with JAX's rounding, saturation and treatment of NaN."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from ...core.dtypes import is_float
from ..guards import when
from ..ir import Op
from ..table import expansion
from .numerics import (
    Array,
    as_signed,
    bit_width,
    choose,
    like,
    shift_right,
    signed_dtype,
    unsigned_dtype,
)

CONVERT = "convert_element_type"

_MANTISSA, _BIAS = 23, 127  # Of float32.
_INFINITY_BITS, _NAN_BITS = 0x7F800000, 0x7FC00000


@expansion(CONVERT, guard=when(lambda op: op.result.dtype == bool))
def to_bool(x: Array) -> Array:
    return x != like(x, 0)


@expansion(CONVERT, dtypes="bool")
def from_bool(x: Array, *, new_dtype: Any) -> Array:
    return lax.select(x, jnp.ones(x.shape, new_dtype), jnp.zeros(x.shape, new_dtype))


def _has_a_narrow_float_but_no_float32(op: Op) -> bool:
    dtypes = op.operand.dtype, op.result.dtype
    return np.float32 not in dtypes and any(is_float(x) and x.itemsize < 4 for x in dtypes)


@expansion(CONVERT, guard=when(_has_a_narrow_float_but_no_float32))
def through_float32(x: Array, *, new_dtype: Any) -> Array:
    if x.dtype == np.float64 and is_float(new_dtype):
        return _round_to_odd(x).astype(new_dtype)
    return x.astype(np.float32).astype(new_dtype)


def _round_to_odd(x: Array) -> Array:
    """Narrows float64 to float32 in the one way that a second rounding cannot spoil."""
    nearest = x.astype(np.float32)
    size, nearest_size = lax.abs(x), lax.abs(nearest.astype(np.float64))
    bits = as_signed(nearest)
    bits = choose(nearest_size > size, (bits - 1) | 1, choose(nearest_size < size, bits | 1, bits))
    return lax.bitcast_convert_type(bits, np.float32)


# Narrow floats in software, for targets that can only move their bits


@dataclasses.dataclass(frozen=True)
class _Format:
    """The encoding of a float of at most 16 bits. Codes leave out the sign bit."""

    mantissa: int
    bias: int
    sign_bit: int
    greatest: int  # The code of the greatest finite number.
    infinity: int  # What an overflow becomes, which is NaN in a format with no infinity.
    nan: int  # What a NaN becomes, which is a zero in a format that has none.
    has_nan: bool

    @property
    def nan_replaces_negative_zero(self) -> bool:
        return self.has_nan and self.nan == self.sign_bit


@functools.cache
def _format(dtype: np.dtype) -> _Format:
    info = jnp.finfo(dtype)

    def code(value: float) -> int:
        return int(np.array(value, np.float32).astype(dtype).view(f"u{dtype.itemsize}"))

    codes = code(float(info.max)), code(np.inf), code(np.nan)
    has_nan = bool(np.isnan(np.float32(np.nan).astype(dtype)))
    return _Format(info.nmant, 1 - info.minexp, 1 << info.bits - 1, *codes, has_nan)


def decode_float(codes: Array, dtype: Any) -> Array:
    """The float32 values of the `dtype` numbers whose bits are the low bits of int32 `codes`."""
    form = _format(np.dtype(dtype))
    size = codes & form.sign_bit - 1
    normal = (size << _MANTISSA - form.mantissa) + ((_BIAS - form.bias) << _MANTISSA)
    subnormal = size.astype(np.float32) * 2.0 ** (1 - form.bias - form.mantissa)
    bits = choose(size < 2**form.mantissa, as_signed(subnormal), normal)
    negative = codes & form.sign_bit != 0
    if form.nan_replaces_negative_zero:
        bits = choose(negative & (size == 0), _NAN_BITS, bits)
    else:
        bits = choose(size > form.greatest, _NAN_BITS, bits)
    if form.greatest < form.infinity < form.nan:
        bits = choose(size == form.infinity, _INFINITY_BITS, bits)
    return lax.bitcast_convert_type(choose(negative, bits | -(2**31), bits), np.float32)


def encode_float(x: Array, dtype: Any) -> Array:
    """The bits, as int32, of the `dtype` numbers nearest to float32 `x`."""
    form = _format(np.dtype(dtype))
    bits = as_signed(x)
    size = bits & 2**31 - 1
    dropped = _MANTISSA - form.mantissa
    half_or_less = (shift_right(size, dropped) & 1) + (2 ** (dropped - 1) - 1)
    normal = shift_right(size - ((_BIAS - form.bias) << _MANTISSA) + half_or_less, dropped)
    # Added to this, a subnormal number is rounded by the hardware and lands in the low bits.
    anchor = np.float32(2.0 ** (1 - form.bias + dropped))
    subnormal = as_signed(lax.abs(x) + anchor) - int(anchor.view(np.int32))
    codes = choose(size < (_BIAS - form.bias + 1) << _MANTISSA, subnormal, normal)
    codes = choose(codes > form.greatest, form.infinity, codes)
    codes = choose(size > _INFINITY_BITS, form.nan, codes)
    negative = (bits < 0) & (codes != 0) if form.nan_replaces_negative_zero else bits < 0
    codes = choose(negative, codes | form.sign_bit, codes)
    return codes if form.has_nan else choose(size > _INFINITY_BITS, form.nan, codes)


def decode_in_software(x: Array) -> Array:
    return decode_float(as_signed(x).astype(np.int32), x.dtype)


def encode_in_software(x: Array, *, new_dtype: Any) -> Array:
    codes = encode_float(x, new_dtype).astype(signed_dtype(new_dtype))
    return lax.bitcast_convert_type(codes, new_dtype)


def decode_exponent(x: Array) -> Array:
    """A float8_e8m0fnu is a float32's exponent field, but with no zero or infinity."""
    code = as_signed(x).astype(np.int32) & 0xFF
    word = choose(code == 0, 1 << 22, choose(code == 0xFF, 0x7FC00000, code << 23))
    return lax.bitcast_convert_type(word, np.float32)


def encode_exponent(x: Array, *, new_dtype: Any) -> Array:
    """Rounds to the nearest power of two. What is not positive becomes NaN."""
    word = as_signed(x)
    code = choose(word <= (1 << 22), 0, jnp.minimum((word + (1 << 22)) >> 23, 0xFF))
    code = choose((word > 0) & (word < 0x7F800000), code, 0xFF)
    return lax.bitcast_convert_type(code.astype(np.int8), new_dtype)


# Unsigned 32-bit integers, for targets whose conversions are all signed


def uint32_to_float32(x: Array) -> Array:
    """Both halves convert exactly, so the sum rounds once."""
    bits = as_signed(x)
    return shift_right(bits, 16).astype(np.float32) * 65536 + (bits & 0xFFFF).astype(np.float32)


def float32_to_uint32(x: Array) -> Array:
    positive = choose(x > 0, x, 0)
    is_upper = positive >= 2.0**31
    bits = choose(is_upper, positive - 2.0**31, positive).astype(np.int32)
    return lax.bitcast_convert_type(choose(is_upper, bits | -(2**31), bits), np.uint32)


def float_to_narrow_integer(x: Array, *, new_dtype: Any) -> Array:
    info = jnp.iinfo(new_dtype)
    return jnp.clip(x.astype(np.int32), int(info.min), int(info.max)).astype(new_dtype)


@expansion("bitcast_convert_type", guard=when(lambda op: op.operand.ndim != op.result.ndim))
def bitcast_to_another_width(x: Array, *, new_dtype: Any) -> Array:
    """A last axis holds the pieces of the wider type, the least significant first."""
    width, new_width = bit_width(x.dtype), bit_width(new_dtype)
    bits = lax.bitcast_convert_type(x, unsigned_dtype(x.dtype))
    wide = unsigned_dtype(new_dtype if new_width > width else x.dtype)
    if new_width > width:
        pieces = [bits[..., i].astype(wide) << i * width for i in range(new_width // width)]
        bits = functools.reduce(lax.bitwise_or, pieces)
    else:
        shape = (*x.shape, width // new_width)
        shifts = lax.broadcasted_iota(wide, shape, x.ndim) * new_width
        bits = (bits[..., None] >> shifts).astype(unsigned_dtype(new_dtype))
    return lax.bitcast_convert_type(bits, new_dtype)
