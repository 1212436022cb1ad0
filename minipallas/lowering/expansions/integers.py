"""Integer and bit ops, from addition, multiplication, shifts and bitwise logic."""

from __future__ import annotations

import jax.numpy as jnp
from jax import lax

from ..guards import when
from ..ir import Trait, names_with
from ..table import expansion
from .numerics import (
    Array,
    bit_width,
    choose,
    is_of_integers,
    like,
    narrow_types_widen,
    shift_right,
)

narrow_types_widen(*names_with(Trait.BITWISE, Trait.SHIFT, Trait.UNSIGNED))


@expansion("neg", guard=is_of_integers)
def negate(x: Array) -> Array:
    return like(x, 0) - x


@expansion("abs", guard=is_of_integers)
def absolute(x: Array) -> Array:
    return choose(x < 0, -x, x)


@expansion("not", guard=is_of_integers)
def invert(x: Array) -> Array:
    return x ^ like(x, -1)


@expansion("population_count")
def population_count(x: Array) -> Array:
    """Sums neighbouring fields of 1, 2, 4... bits in place."""
    width = bit_width(x.dtype)
    for field in (2**exponent for exponent in range(width.bit_length() - 1)):
        mask = like(x, (2**width - 1) // (2**field + 1))
        x = (x & mask) + (shift_right(x, field) & mask)
    return x


@expansion("clz")
def count_leading_zeros(x: Array) -> Array:
    for exponent in range(bit_width(x.dtype).bit_length() - 1):
        x = x | shift_right(x, 2**exponent)  # Sets every bit below the highest one.
    return lax.population_count(~x)


@expansion("mulhi", guard=when(lambda op: op.result.dtype.itemsize < 4))
def multiply_high_in_32_bits(x: Array, y: Array) -> Array:
    wide = jnp.int32 if jnp.issubdtype(x.dtype, jnp.signedinteger) else jnp.uint32
    return (x.astype(wide) * y.astype(wide) >> bit_width(x.dtype)).astype(x.dtype)


@expansion("mulhi")
def multiply_high(x: Array, y: Array) -> Array:
    """The upper half of the double-width product, by long multiplication of half words."""
    half = bit_width(x.dtype) // 2
    low_half = like(x, 2**half - 1)
    x_low, x_high, y_low, y_high = (
        x & low_half,
        shift_right(x, half),
        y & low_half,
        shift_right(y, half),
    )
    first = x_high * y_low + shift_right(x_low * y_low, half)
    second = x_low * y_high + (first & low_half)
    high = x_high * y_high + shift_right(first, half) + shift_right(second, half)
    if jnp.issubdtype(x.dtype, jnp.signedinteger):
        return high - choose(x < 0, y, 0) - choose(y < 0, x, 0)
    return high


_THREEFRY_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_THREEFRY_PARITY = 0x1BD11BDA


@expansion("threefry2x32")
def threefry2x32(key0: Array, key1: Array, x0: Array, x1: Array) -> list[Array]:
    """The 20-round Threefry hash of Salmon et al., behind JAX's default random numbers."""
    key0, key1, x0, x1 = jnp.broadcast_arrays(key0, key1, x0, x1)
    keys = (key0, key1, key0 ^ key1 ^ _THREEFRY_PARITY)
    x0, x1 = x0 + key0, x1 + key1
    for injection in range(1, 6):
        for rotation in _THREEFRY_ROTATIONS[(injection - 1) % 2]:
            x0 = x0 + x1
            x1 = (x1 << rotation | x1 >> 32 - rotation) ^ x0
        x0, x1 = x0 + keys[injection % 3], x1 + keys[(injection + 1) % 3] + injection
    return [x0, x1]
