"""The memory of an eager step, in NumPy, and the part of it that a view selects."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax import lax

from ...core import compat
from ...core.errors import OutOfScopeError
from ...core.language.refs import PadTransform, array_position
from ...lowering.undefined import filler

# What a window has in place of a position, for an element that is not in its memory.
PADDING, OUTSIDE = -1, -2


class Memory:
    """The elements of one ref, in a row. A PRNG key is one element, of several words.

    Attributes:
        is_written: for each element, whether this step has written it.
    """

    def __init__(self, name: str, shape: tuple[int, ...], contents: np.ndarray) -> None:
        self.name, self.shape = name, shape
        self.data = np.array(contents).reshape(math.prod(shape), *contents.shape[len(shape) :])
        self.is_written = np.zeros(len(self.data), bool)

    @functools.cached_property
    def whole(self) -> Window:
        return Window(self, np.arange(len(self.data)).reshape(self.shape))

    def take(self, positions: np.ndarray) -> np.ndarray:
        return self.data[positions]

    def before_write(self) -> None:
        """Called before each write, and before the read of the values that it replaces."""

    def put(self, positions: np.ndarray, values: np.ndarray) -> None:
        self.before_write()
        self.data[positions], self.is_written[positions] = values, True


class _Repacked(Memory):
    """The contents of a window as another dtype. A write goes back to that window."""

    def __init__(self, parent: Window, dtype: np.dtype) -> None:
        contents = _repack(parent.read(), dtype)
        super().__init__(parent.memory.name, contents.shape, contents)
        self._parent = parent

    def put(self, positions: np.ndarray, values: np.ndarray) -> None:
        super().put(positions, values)
        self._parent.write(_repack(self.data.reshape(self.shape), self._parent.dtype))


def _repack(array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Neighbouring rows make up a row of wider elements, the first in its low bits."""
    old, new = compat.itemsize_bits(array.dtype), compat.itemsize_bits(dtype)
    if old == new:
        return array.view(dtype)
    *outer, rows, columns = array.shape
    if old < new:
        array = array.reshape(*outer, rows * old // new, new // old, columns).swapaxes(-1, -2)
    repacked = np.asarray(lax.bitcast_convert_type(array, dtype))
    if old > new:
        repacked = repacked.swapaxes(-1, -2)
    return repacked.reshape(*outer, rows * old // new, columns)


@dataclasses.dataclass(frozen=True)
class Window:
    """A view of a memory. `positions` has its shape, and says where each element is."""

    memory: Memory
    positions: np.ndarray

    @property
    def dtype(self) -> np.dtype:
        return self.memory.data.dtype

    def read(self) -> np.ndarray:
        data, is_there = self.memory.data, self.positions >= 0
        values = np.full((*self.positions.shape, *data.shape[1:]), filler(data.dtype))
        values[is_there] = self.memory.take(self.positions[is_there])
        return values

    def write(self, values: np.ndarray) -> None:
        is_there = self.positions >= 0
        shape = *self.positions.shape, *self.memory.data.shape[1:]
        self.memory.put(self.positions[is_there], np.broadcast_to(values, shape)[is_there])

    def update(self, combine: Callable[..., Any], *operands: np.ndarray) -> np.ndarray:
        """Stores `combine(old, *operands)` and returns the old values.

        An element that the window names twice is updated twice, in order.
        """
        self.memory.before_write()
        pending, olds = self.positions.ravel().copy(), self.read().ravel()
        flat = [np.broadcast_to(x, self.positions.shape).ravel() for x in operands]
        while (lanes := np.flatnonzero(pending >= 0)).size:
            lanes = lanes[np.unique(pending[lanes], return_index=True)[1]]
            part = Window(self.memory, pending[lanes])
            olds[lanes] = part.read()
            part.write(np.asarray(combine(olds[lanes], *(x[lanes] for x in flat))))
            pending[lanes] = PADDING
        return olds.reshape(self.positions.shape)

    def masked(self, mask: Any) -> Window:
        if mask is None:
            return self
        return Window(self.memory, np.where(np.asarray(mask), self.positions, PADDING))

    def through(self, transforms: Sequence[Any]) -> Window:
        return functools.reduce(Window._transformed, transforms, self)

    def _transformed(self, transform: Any) -> Window:
        positions = self.positions
        if isinstance(transform, compat.BitcastTransform):
            return _Repacked(self, np.dtype(transform.dtype)).whole
        if isinstance(transform, compat.NDIndexer):
            positions = _indexed(positions, transform.indices)
        elif isinstance(transform, compat.ReshapeTransform):
            positions = positions.reshape(transform.shape)
        elif isinstance(transform, compat.TransposeTransform):
            positions = positions.transpose(transform.permutation)
        elif isinstance(transform, PadTransform):
            extra = [(0, new - old) for new, old in zip(transform.shape, positions.shape)]
            positions = np.pad(positions, extra, constant_values=PADDING)
        else:
            raise OutOfScopeError(feature=f"the ref transform {type(transform).__name__}")
        return Window(self.memory, positions)


def _indexed(positions: np.ndarray, terms: Sequence[Any]) -> np.ndarray:
    """NumPy's indexing, but what is out of bounds becomes `OUTSIDE`."""
    is_slice = [isinstance(term, compat.Slice) for term in terms]
    picks = [_picked(term, size) for term, size in zip(terms, positions.shape)]
    shape = np.broadcast_shapes(*(x.shape for x, sliced in zip(picks, is_slice) if not sliced))
    at, rank = array_position(is_slice), sum(is_slice) + len(shape)
    axes = iter(axis for axis in range(rank) if not at <= axis < at + len(shape))
    spread, is_inside = [], np.True_
    for pick, sliced, size in zip(picks, is_slice, positions.shape):
        last = next(axes) if sliced else at + len(shape) - 1
        pick = pick.reshape(pick.shape + (1,) * (rank - 1 - last))
        spread.append(pick.clip(0, max(size - 1, 0)))
        is_inside = is_inside & (pick >= 0) & (pick < size)
    return np.where(is_inside, positions[tuple(spread)] if positions.size else OUTSIDE, OUTSIDE)


def _picked(term: Any, size: int) -> np.ndarray:
    """The positions that one term of an index selects. Negative ones count from the end."""
    if not isinstance(term, compat.Slice):
        picks = np.asarray(term, np.int64)
        return np.where(picks < 0, picks + size, picks)
    picks = int(term.start) + term.stride * np.arange(max(int(term.size), 0))
    return picks + size if picks.size and -size <= picks[0] and picks[-1] < 0 else picks
