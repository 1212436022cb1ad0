"""Arithmetic on 64-bit integers that are held as two uint32 arrays, with XLA's meaning."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from ....core.dtypes import is_float
from ....lowering.expansions.integers import multiply_high
from ....lowering.expansions.numerics import Array, as_signed, choose, like

WORD = np.dtype(np.uint32)


@dataclasses.dataclass(frozen=True)
class Wide:
    """An int64 array if `signed`, and otherwise a uint64 one."""

    low: Array
    high: Array
    signed: bool

    def of(self, low: Array, high: Array) -> Wide:
        return Wide(low, high, self.signed)

    def map(self, function: Callable[..., Array], *others: Wide) -> Wide:
        """Applies a function that treats all bits alike to each word."""
        return self.of(
            function(self.low, *(other.low for other in others)),
            function(self.high, *(other.high for other in others)),
        )

    def constant(self, value: int) -> Wide:
        return self.of(like(self.low, value), like(self.low, value >> 32))

    @property
    def unsigned(self) -> Wide:
        return Wide(self.low, self.high, False)

    @property
    def ordered_high(self) -> Array:
        """The high word, in the dtype in which it compares."""
        return as_signed(self.high) if self.signed else self.high

    @property
    def is_negative(self) -> Array:
        return self.ordered_high < 0


def select(condition: Array, if_true: Wide, if_false: Wide) -> Wide:
    return if_true.map(lambda x, y: lax.select(condition, x, y), if_false)


def add(x: Wide, y: Wide) -> Wide:
    low = x.low + y.low
    return x.of(low, x.high + y.high + (low < x.low).astype(WORD))


def subtract(x: Wide, y: Wide) -> Wide:
    return x.of(x.low - y.low, x.high - y.high - (x.low < y.low).astype(WORD))


def negate(x: Wide) -> Wide:
    return subtract(x.constant(0), x)


def _negate_where(condition: Array, x: Wide) -> Wide:
    return select(condition, negate(x), x)


def absolute(x: Wide) -> Wide:
    return _negate_where(x.is_negative, x) if x.signed else x


def multiply(x: Wide, y: Wide) -> Wide:
    return x.of(x.low * y.low, multiply_high(x.low, y.low) + x.low * y.high + x.high * y.low)


def equal(x: Wide, y: Wide) -> Array:
    return (x.low == y.low) & (x.high == y.high)


def less(x: Wide, y: Wide) -> Array:
    return (x.ordered_high < y.ordered_high) | ((x.high == y.high) & (x.low < y.low))


def _distance(amount: Wide) -> tuple[Array, Array, Array]:
    """A shift's bits within a word, whether it crosses a word, and whether it passes both."""
    return amount.low & 31, (amount.low & 32) != 0, (amount.high | (amount.low >> 6)) != 0


def shift_left(x: Wide, amount: Wide) -> Wide:
    bits, crosses, clears = _distance(amount)
    low = x.low << bits
    high = (x.high << bits) | ((x.low >> 1) >> (bits ^ 31))
    return select(clears, x.constant(0), x.of(choose(crosses, 0, low), choose(crosses, low, high)))


def shift_right_logical(x: Wide, amount: Wide) -> Wide:
    bits, crosses, clears = _distance(amount)
    high = x.high >> bits
    low = (x.low >> bits) | ((x.high << 1) << (bits ^ 31))
    return select(clears, x.constant(0), x.of(choose(crosses, high, low), choose(crosses, 0, high)))


def shift_right_arithmetic(x: Wide, amount: Wide) -> Wide:
    """Inverting a negative number before and after turns the zeros shifted in into ones."""
    sign = (as_signed(x.high) >> 31).astype(WORD)
    return shift_right_logical(x.map(lambda word: word ^ sign), amount).map(lambda w: w ^ sign)


def _long_division(x: Wide, y: Wide) -> tuple[Wide, Wide]:
    """Unsigned. The dividend's bits leave at the top as the quotient's enter at the bottom."""

    def step(_: Array, words: tuple[Array, ...]) -> tuple[Array, ...]:
        entering = [like(x.low, 0), *(word >> 31 for word in words)]
        low, high, *rest_words = ((word << 1) | bit for word, bit in zip(words, entering))
        rest = x.of(*rest_words)
        fits = (entering[-1] != 0) | ~less(rest, y)
        rest = select(fits, subtract(rest, y), rest)
        return low | fits.astype(WORD), high, rest.low, rest.high

    zero = like(x.low, 0)
    words = lax.fori_loop(np.int32(0), np.int32(64), step, (x.low, x.high, zero, zero))
    return x.of(*words[:2]), x.of(*words[2:])


def divide(x: Wide, y: Wide) -> Wide:
    quotient = _long_division(absolute(x).unsigned, absolute(y).unsigned)[0]
    if x.signed:
        flips = (x.is_negative ^ y.is_negative) & ~equal(y, y.constant(0))
        quotient = _negate_where(flips, quotient)
    return x.of(quotient.low, quotient.high)


def remainder(x: Wide, y: Wide) -> Wide:
    rest = _long_division(absolute(x).unsigned, absolute(y).unsigned)[1]
    return _negate_where(x.is_negative, x.of(rest.low, rest.high)) if x.signed else rest


def population_count(x: Wide) -> Wide:
    return x.of(lax.population_count(x.low) + lax.population_count(x.high), like(x.low, 0))


def leading_zeros(x: Wide) -> Wide:
    return x.of(choose(x.high == 0, lax.clz(x.low) + 32, lax.clz(x.high)), like(x.low, 0))


def from_narrow(x: Array, signed: bool) -> Wide:
    """Converts any dtype of at most 32 bits."""
    if is_float(x.dtype):
        return _from_float(x.astype(np.float32), signed)
    if jnp.issubdtype(x.dtype, jnp.signedinteger):
        return Wide(x.astype(WORD), (x.astype(np.int32) >> 31).astype(WORD), signed)
    return Wide(x.astype(WORD), jnp.zeros(x.shape, WORD), signed)


def _from_float(x: Array, signed: bool) -> Wide:
    """Truncates and saturates. Every step is exact, as scaling by 2**32 keeps the digits."""
    size = lax.abs(x) if signed else lax.max(x, np.float32(0))
    high = lax.floor(size * 2.0**-32)
    result = Wide((size - high * 2.0**32).astype(WORD), high.astype(WORD), signed)
    end = 2**63 if signed else 2**64
    if signed:
        result = select(x <= -float(end), result.constant(-end), _negate_where(x < 0, result))
    result = select(x >= float(end), result.constant(end - 1), result)
    return select(x != x, result.constant(0), result)


def to_narrow(x: Wide, dtype: np.dtype) -> Array:
    if dtype == np.bool_:
        return (x.low | x.high) != 0
    return _to_float(x).astype(dtype) if is_float(dtype) else x.low.astype(dtype)


def _to_float(x: Wide) -> Array:
    """Rounds once: the leading 32 bits are converted, with the last standing for all the rest."""
    size = absolute(x).unsigned
    zeros = lax.min(lax.clz(size.high), like(x.low, 32))
    leading = shift_left(size, size.of(zeros, like(x.low, 0)))
    scale = lax.bitcast_convert_type((127 + 32 - zeros) << 23, np.float32)
    magnitude = (leading.high | (leading.low != 0).astype(WORD)).astype(np.float32) * scale
    return choose(x.is_negative, -magnitude, magnitude) if x.signed else magnitude


def reduce_sum(x: Wide, *, axes: Sequence[int], **_: Any) -> Wide:
    """The low words are summed in pieces so narrow that no piece's sum overflows."""
    width = 32 - math.prod(x.low.shape[axis] for axis in axes).bit_length()
    high = lax.reduce_sum(x.high, tuple(axes))
    total = x.of(like(high, 0), high)
    for start in range(0, 32, width):
        piece = lax.reduce_sum((x.low >> start) & (2**width - 1), tuple(axes))
        total = add(total, x.of(piece << start, (piece >> 1) >> (31 - start)))
    return total


def reduce_max(x: Wide, *, axes: Sequence[int], **_: Any) -> Wide:
    high = x.ordered_high.max(axes, keepdims=True)
    low = choose(x.ordered_high == high, x.low, 0).max(axes)
    return x.of(low, lax.squeeze(high, axes).astype(WORD))


def reduce_min(x: Wide, *, axes: Sequence[int], **_: Any) -> Wide:
    return reduce_max(x.map(lax.bitwise_not), axes=axes).map(lax.bitwise_not)
