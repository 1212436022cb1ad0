"""Views of memory. Every access goes through one, which keeps it inside its memory."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from ...lowering.analysis.linear import Digit, Lane, Linear
from .assembly import Reg
from .positions import Position, Positions, every_position, in_units, lane_axis, rejoined, replaced

_SHORTEST_STREAM = 512  # In bytes.


@dataclasses.dataclass(frozen=True, eq=False)
class Memory:
    """An operand, a result, or the part `span` of a thread's workspace.

    If it `is_packed`, each byte holds two 4-bit elements, and offsets into it count those.
    If it `is_streamed`, long runs are written past the cache, as `large_outputs.py` explains.
    """

    base: Reg
    span: range | None = None
    is_ref: bool = True
    is_packed: bool = False
    is_streamed: bool = False


class Limit(NamedTuple):
    """An element exists only where `0 <= form < size`."""

    form: Linear
    size: int


@dataclasses.dataclass(frozen=True)
class Window:
    """A view of `memory`, whose elements exist where all its `limits` hold.

    The forms of the offsets and limits are written in `every_position(shape)`.

    Attributes:
        offsets: in bytes from the memory's base. An element that packs several of the memory's
            has one for each, the least significant first.
    """

    memory: Memory
    shape: tuple[int, ...]
    dtype: np.dtype
    offsets: tuple[Linear, ...]
    limits: tuple[Limit, ...] = ()

    @classmethod
    def whole(cls, memory: Memory, shape: Sequence[int], dtype: np.dtype) -> Window:
        offset = Linear(0)
        for form, size in zip(every_position(shape), shape):
            offset = offset * size + form
        limits = () if math.prod(shape) else (Limit(Linear(0), 0),)
        return cls(memory, tuple(shape), dtype, (offset * dtype.itemsize,), limits)

    @functools.cached_property
    def strides(self) -> tuple[int, ...] | None:
        """The stride of each axis in bytes, or None if one varies. An axis of size 1 has 0."""
        return factors(self.offsets[0], len(self.shape)) if len(self.offsets) == 1 else None

    @property
    def is_plain(self) -> bool:
        """Whether the window is read with no mask and no division."""
        return self.strides is not None and not self.limits

    @property
    def is_dense(self) -> bool:
        """Whether the elements lie end to end, in row-major order."""
        return self.strides == Window.whole(self.memory, self.shape, self.dtype).strides

    @property
    def is_streamed(self) -> bool:
        """Whether to write past the cache. That is slow unless nearly all lines are filled."""
        axis, strides = lane_axis(self.shape), self.strides
        if not self.memory.is_streamed or axis is None or strides is None:
            return False
        run = math.prod(self.shape) if self.is_dense else self.shape[axis]
        return strides[axis] == self.dtype.itemsize and run * strides[axis] >= _SHORTEST_STREAM

    @property
    def is_outside(self) -> bool:
        """Whether no element of the window exists."""
        return any(form.bounds[1] < 0 or form.bounds[0] >= size for form, size in self.limits)

    @property
    def is_whole(self) -> bool:
        return self == Window.whole(self.memory, self.shape, self.dtype)

    def view(self, positions: Positions, shape: Sequence[int], source: Position) -> Window:
        """The window of `shape` whose elements are those at `source`, where they exist."""
        own = zip(every_position(self.shape), source, strict=True)
        leaves = {form.atom: new for form, new in own if form.atom}

        def moved(form: Linear) -> Linear:
            return rejoined(positions.substituted(form, leaves))

        limits = [Limit(moved(form), size) for form, size in self.limits]
        limits += map(Limit, source, self.shape)
        offsets = tuple(map(moved, self.offsets))
        return Window(self.memory, tuple(shape), self.dtype, offsets, _unproved(limits))

    def part(self, positions: Positions, starts: Sequence[Linear], shape: Sequence[int]) -> Window:
        source = tuple(start + form for start, form in zip(starts, every_position(shape)))
        return self.view(positions, shape, source)

    def reshaped(self, positions: Positions, shape: Sequence[int]) -> Window:
        source = positions.reshaped(every_position(shape), shape, self.shape)
        return self.view(positions, shape, source)

    def repacked(self, positions: Positions, shape: Sequence[int], dtype: np.dtype) -> Window:
        """The window in `dtype`, as on a TPU: narrow elements of adjacent rows share a word."""
        if dtype.itemsize == self.dtype.itemsize:
            return dataclasses.replace(self, dtype=dtype)
        position, row = every_position(shape), len(shape) - 2
        if dtype.itemsize < self.dtype.itemsize:
            word, piece = positions.divided(position[row], self.dtype.itemsize // dtype.itemsize)
            words = self.view(positions, shape, replaced(position, row, word))
            offset = rejoined(words.offsets[0] + piece * dtype.itemsize)
            return dataclasses.replace(words, dtype=dtype, offsets=(offset,))
        count = dtype.itemsize // self.dtype.itemsize
        sources = (replaced(position, row, position[row] * count + n) for n in range(count))
        pieces = [self.view(positions, shape, source) for source in sources]
        limits = _unproved(limit for piece in pieces for limit in piece.limits)
        return Window(self.memory, tuple(shape), dtype, tuple(x.offsets[0] for x in pieces), limits)


def factors(form: Linear, rank: int) -> tuple[int, ...] | None:
    """What `form` grows by along each axis of its window, unless that varies."""
    if any(isinstance(atom, Digit) and atom.per_element for atom in form.terms):
        return None
    own = {atom.number: factor for atom, factor in form.terms.items() if isinstance(atom, Lane)}
    return tuple(own.get(axis, 0) for axis in range(rank))


def at_first(form: Linear) -> Linear:
    """A form that has `factors`, at the first element of its window."""
    return form.without(*(atom for atom in form.terms if isinstance(atom, Lane)))


def edge(windows: Iterable[Window]) -> int | None:
    """The least position along the lanes where a row of `windows` is known to leave memory."""
    ends = (
        size - form.constant
        for window in windows
        for form, size in window.limits
        if (axis := lane_axis(window.shape)) is not None
        and form.terms == every_position(window.shape)[axis].terms
    )
    return min(ends, default=None)


def _unproved(limits: Iterable[Limit]) -> tuple[Limit, ...]:
    doubtful = (x for x in limits if x.form.bounds[0] < 0 or x.form.bounds[1] >= x.size)
    return tuple(dict.fromkeys(map(_by_blocks, doubtful)))


def _by_blocks(limit: Limit) -> Limit:
    """The same limit in whole blocks, if each block lies wholly inside it or wholly outside."""
    for unit in sorted(set(limit.form.terms.values()), reverse=True):
        if unit > 1 and not limit.size % unit and (parts := in_units(limit.form, unit)):
            return Limit(parts[0], limit.size // unit)
    return limit
