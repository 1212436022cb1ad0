"""What JAX's integer ops compute, exactly, on Python ints or on NumPy arrays of them."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from ..ir import Bounds


class IntType(NamedTuple):
    """A bool is an unsigned integer of one bit."""

    bits: int
    signed: bool

    @property
    def bounds(self) -> Bounds:
        least = -(1 << self.bits - 1) if self.signed else 0
        return least, least + (1 << self.bits) - 1

    def holds(self, bounds: Bounds) -> bool:
        least, greatest = self.bounds
        return least <= bounds[0] and bounds[1] <= greatest

    def unsigned(self, x: Any) -> Any:
        """The bits of `x`, read as an unsigned number."""
        return x & (1 << self.bits) - 1

    def wrap(self, x: Any) -> Any:
        least = self.bounds[0]
        return self.unsigned(x - least) + least


BOOL = IntType(1, False)


@functools.cache
def int_type(dtype: np.dtype) -> IntType | None:
    if dtype == np.bool_:
        return BOOL
    if not jnp.issubdtype(dtype, jnp.integer):
        return None
    return IntType(jnp.iinfo(dtype).bits, bool(jnp.issubdtype(dtype, jnp.signedinteger)))


def _where(condition: Any, yes: Any, no: Any) -> Any:
    if not isinstance(condition, np.ndarray):
        return yes if condition else no
    fits = all(np.asarray(x).dtype == np.int64 for x in (yes, no))
    return np.where(condition, *(np.asarray(x, np.int64 if fits else object) for x in (yes, no)))


def _minimum(a: Any, b: Any) -> Any:
    return _where(a < b, a, b)


def _maximum(a: Any, b: Any) -> Any:
    return _where(a < b, b, a)


def truncated(a: Any, b: Any) -> Any:
    """`a / b` rounded towards zero. As in XLA, it is -1 where `b` is 0."""
    size = abs(a) // abs(_where(b == 0, 1, b))
    return _where(b == 0, -1, _where((a < 0) != (b < 0), -size, size))


def _select(which: Any, *cases: Any) -> Any:
    result = cases[0]
    for number, case in enumerate(cases[1:], 1):
        result = _where(which >= number, case, result)
    return result


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in "add sub mul neg abs xor".split()},
    **{name: getattr(operator, name) for name in "eq ne lt le gt ge".split()},
    "and": operator.and_,
    "or": operator.or_,
    "not": operator.invert,
    "sign": lambda x: _maximum(_minimum(x, 1), -1),
    "div": truncated,
    "rem": lambda a, b: a - truncated(a, b) * b,
    "max": _maximum,
    "min": _minimum,
    "clamp": lambda low, x, high: _minimum(_maximum(x, low), high),
    "select_n": _select,
}
# These also take the type. The amount is at most its width.
_SHIFTS: dict[str, Callable[..., Any]] = {
    "shift_left": lambda type_, x, amount: x << amount,
    "shift_right_logical": lambda type_, x, amount: type_.unsigned(x) >> amount,
    "shift_right_arithmetic": lambda type_, x, amount: IntType(type_.bits, True).wrap(x) >> amount,
}
OPS = frozenset({*_FUNCTIONS, *_SHIFTS})


def compute(name: str, operands: Sequence[Any], result: IntType) -> Any:
    """Evaluates one of `OPS`. Arrays hold Python ints, or int64s if no type has over 32 bits."""
    if name in _SHIFTS:
        x, amount = operands
        exact = _SHIFTS[name](result, x, _minimum(result.unsigned(amount), result.bits))
    else:
        exact = _FUNCTIONS[name](*operands)
    if not isinstance(exact, np.ndarray):
        return result.wrap(int(exact))
    if result.bits > 32:
        return result.wrap(exact.astype(object))
    return result.wrap(exact).astype(np.int64)
