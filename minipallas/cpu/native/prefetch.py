"""Fetches the next step's blocks, or a block's next rows, into the cache ahead of their use.

A kernel loads, computes and stores in turn, so the memory would otherwise idle while it computes.
A prefetch cannot fault or change a value, and so a guess at the next block is good enough. Its
address may lie outside every array: `Code.advance` promises LLVM nothing about that.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ...lowering.analysis.linear import Linear
from .access import Accessor
from .arrays import Array, Point
from .assembly import Reg, integer
from .positions import Lanes, Position
from .windows import Window, at_first

# A loop over an array of this cost leaves the memory idle.
COSTLY = 12
# The rest are in bytes. A larger block than `_MOST_BYTES` would push this step's out of the cache.
LINE = 64
_MOST_BYTES = 256 << 10
# These bound the prefetches that are unrolled: in a row, and for each element of a loop.
_MOST_AT_ONCE = 2 << 10
_MOST_PER_ELEMENT = 8
# The processor guesses well within a longer row, and a shorter one is over too soon to gain.
_SHORT_ROW = range(256, 2049)
_ROWS_AHEAD = 2
# The cache to fetch into, as LLVM's "locality", which is higher the nearer that is to the core.
FIRST_CACHE, SECOND_CACHE = 3, 2


class Upcoming(NamedTuple):
    """Bytes that the next step will probably touch."""

    start: Reg
    size: int
    is_written: bool


def _own_bytes(accessor: Accessor, block: Window, is_written: bool) -> Upcoming | None:
    """A block's own bytes, if they lie end to end and fit the cache."""
    size = math.prod(block.shape) * block.dtype.itemsize
    if not block.is_dense or size > _MOST_BYTES:
        return None
    return Upcoming(
        accessor.pointer(block.memory.base, at_first(block.offsets[0])), size, is_written
    )


def following(accessor: Accessor, block: Window, is_written: bool) -> Upcoming | None:
    """The bytes just after `block`, as many as it has."""
    own = _own_bytes(accessor, block, is_written)
    return own and own._replace(start=accessor.code.advance(own.start, integer(own.size)))


def fetch_now(accessor: Accessor, block: Window) -> None:
    """Prefetches a small block at once, for a place that the processor cannot guess."""
    if (own := _own_bytes(accessor, block, False)) and own.size <= _MOST_AT_ONCE:
        for line in range(0, own.size, LINE):
            _prefetch(accessor, own.start, Linear(line))


def fetch_rows(
    accessor: Accessor, array: Array, position: Position, lanes: Lanes, cache: int = FIRST_CACHE
) -> None:
    """Prefetches what `array` reads for a vector, which may lie beyond its end."""
    for element in array.locate(tuple(form.without(lanes) for form in position)):
        offset = element.offsets[0]
        if not offset.per_element and not element.memory.span:
            _prefetch(accessor, element.memory.base, offset, cache=cache)


def in_short_rows(windows: Iterable[Window]) -> list[Window]:
    """The windows that take short rows with gaps between. Of one array's, only the furthest."""

    def is_short(window: Window) -> bool:
        if window.memory.span or window.memory.is_packed or len(window.shape) < 2:
            return False
        (rows, length), size = window.shape[-2:], window.dtype.itemsize
        *_, between, along = window.strides or (0, 0)
        is_apart = along == size and between >= 2 * length * size
        return is_apart and rows > _ROWS_AHEAD and length * size in _SHORT_ROW

    short = sorted(filter(is_short, windows), key=lambda x: x.offsets[0].constant)
    return list({window.memory: window for window in short}.values())


def fetch_later_row(accessor: Accessor, window: Window, position: Position, lanes: Lanes) -> None:
    """Prefetches what lies a few rows below a vector of a window that is `in_short_rows`."""
    assert window.strides is not None
    start = window.view(accessor.positions, (), tuple(x.without(lanes) for x in position))
    below = start.offsets[0] + _ROWS_AHEAD * window.strides[-2]
    for line in range(0, lanes.count * window.dtype.itemsize, LINE):
        _prefetch(accessor, window.memory.base, below + line)


def _prefetch(
    accessor: Accessor,
    base: Reg,
    offset: Linear,
    is_written: bool = False,
    cache: int = SECOND_CACHE,
) -> None:
    address, writes = accessor.pointer(base, offset), int(is_written)
    # The last argument asks for data rather than code.
    accessor.code.line(f"call void @llvm.prefetch({address}, i32 {writes}, i32 {cache}, i32 1)")


def fetching(accessor: Accessor, array: Array, upcoming: Sequence[Upcoming]) -> Array:
    """`array`, whose loop also goes through the `upcoming` bytes at its own pace.

    A block that is too large or too small for that is left out. `array` must not be empty.
    """
    paces = ((each, round(each.size / array.size)) for each in upcoming)
    paced = [(each, pace) for each, pace in paces if 0 < pace <= _MOST_PER_ELEMENT]

    def recipe(point: Point) -> Reg:
        done = Linear(0)  # How many elements come before this vector.
        for form, size in zip(point.position, array.shape):
            done = done * size + form.without(point.lanes)
        for each, pace in paced:
            for line in range(0, pace * point.lanes.width, LINE):
                _prefetch(accessor, each.start, done * pace + line, each.is_written)
        return array.at(point)

    return dataclasses.replace(array, recipe=recipe)
