"""Values and memory whose elements may each be poison.

Poison marks an element that the chip leaves undefined. It flows through arithmetic, is dropped by
a select that does not choose it, and is an error only where it would decide something. It is an
int32 code per element, 0 for none, which packs the reason and the op that caused it, so that the
error can name the line where the poison began.
"""

from __future__ import annotations

import enum
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .bits import placeholder
from .parsing import Op

_REASON_BITS = 4


class Poison(enum.IntEnum):
    """Why an element is undefined."""

    UNWRITTEN = 1
    PADDING = 2
    MASKED_OFF = 3
    DIVISION = 4
    SHIFT = 5
    CONVERSION = 6
    OUT_OF_RANGE = 7
    RACE = 8
    IN_FLIGHT = 9
    OVER_READ = 10

    def code(self, op: Op | None = None) -> np.int32:
        """The code for poison that `op` causes. Without an op, the load that reads it is named."""
        return np.int32((0 if op is None else op.number) << _REASON_BITS | self)

    @classmethod
    def decode(cls, code: int) -> tuple[Poison, int]:
        """The reason and the `Op.number` in a code; the number is 0 if it names no op."""
        return cls(code & (2**_REASON_BITS - 1)), code >> _REASON_BITS


class Tensor:
    """A scalar (0-d) or a shaped value. Neither array is ever written to, so both may be views."""

    __slots__ = ("data", "poison")

    def __init__(self, data: Any, poison: np.ndarray | None = None):
        self.data: np.ndarray = np.asarray(data)
        if poison is not None and poison.shape != self.data.shape:
            poison = np.broadcast_to(poison, self.data.shape)
        self.poison = poison

    def __repr__(self) -> str:
        return f"Tensor({self.data!r}, poison={self.poison!r})"

    @property
    def codes(self) -> np.ndarray:
        """The poison as an array, also when there is none."""
        if self.poison is None:
            return np.broadcast_to(np.int32(0), self.data.shape)
        return self.poison

    def rearrange(self, move: Callable[[np.ndarray], np.ndarray]) -> Tensor:
        """Applies a function that only moves elements: a reshape, transpose, slice or gather."""
        poison = None if self.poison is None else np.asarray(move(self.poison))
        return Tensor(move(self.data), poison)

    @staticmethod
    def combine(move: Callable[[list[np.ndarray]], np.ndarray], parts: Sequence[Tensor]) -> Tensor:
        """`rearrange` for a function of several arrays, such as a concatenation."""
        data = move([part.data for part in parts])
        if all(part.poison is None for part in parts):
            return Tensor(data)
        return Tensor(data, _unless_clean(move([part.codes for part in parts])))

    @staticmethod
    def select(condition: Tensor, if_true: Tensor, if_false: Tensor) -> Tensor:
        chosen = Tensor.combine(lambda pair: np.where(condition.data, *pair), (if_true, if_false))
        return Tensor(chosen.data, merge_poison(chosen.poison, condition.poison))


def _unless_clean(codes: np.ndarray) -> np.ndarray | None:
    return np.asarray(codes) if codes.any() else None


def merge_poison(*poisons: np.ndarray | None) -> np.ndarray | None:
    """The poison of an elementwise result. The earlier argument's cause wins."""
    merged = None
    for poison in poisons:
        if poison is not None:
            merged = poison if merged is None else np.where(merged != 0, merged, poison)
    return merged


def poison_where(condition: np.ndarray, reason: Poison, op: Op) -> np.ndarray | None:
    return np.where(condition, reason.code(op), np.int32(0)) if condition.any() else None


class Memory:
    """A mutable array that remembers which of its elements are poison."""

    def __init__(self, data: np.ndarray, poison: np.ndarray | None = None):
        self.data = data
        self.poison = np.zeros(data.shape, np.int32) if poison is None else poison

    @classmethod
    def fresh(cls, shape: Sequence[int], dtype: np.dtype) -> Memory:
        data = np.full(shape, placeholder(dtype), dtype)
        return cls(data, np.full(shape, Poison.UNWRITTEN.code()))

    def read(self, index: Any, op: Op) -> Tensor:
        """A copy of `self[index]`. `op` is blamed for elements that were never written."""
        data, poison = np.array(self.data[index]), self.poison[index]
        if not poison.any():
            return Tensor(data)
        nameless = (poison != 0) & (poison >> _REASON_BITS == 0)
        return Tensor(data, np.where(nameless, poison | op.number << _REASON_BITS, poison))

    def write(self, index: Any, value: Tensor) -> None:
        self.data[index] = value.data
        self.poison[index] = 0 if value.poison is None else value.poison

    def computed_poison(self) -> np.ndarray | None:
        """The poison that ops stored here, as opposed to elements that were left alone."""
        return _unless_clean(np.where(self.poison >> _REASON_BITS != 0, self.poison, 0))
