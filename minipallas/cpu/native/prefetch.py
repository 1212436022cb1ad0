"""Fetches the next step's blocks into the cache while this step computes.

A kernel loads, computes and stores in turn, so the memory would otherwise idle while it computes.
A prefetch cannot fault or change a value, and so a guess at the next block is good enough. Its
address may lie outside every array: `Code.advance` promises LLVM nothing about that.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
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
            _prefetch(accessor, own, Linear(line))


def fetch_rows(
    accessor: Accessor, array: Array, position: Position, lanes: Lanes, cache: int = FIRST_CACHE
) -> None:
    """Prefetches what `array` reads for a vector, which may lie beyond its end."""
    for element in array.locate(tuple(form.without(lanes) for form in position)):
        offset = element.offsets[0]
        if not offset.per_element and not element.memory.span:
            _prefetch(accessor, Upcoming(element.memory.base, 0, False), offset, cache)


def _prefetch(
    accessor: Accessor, upcoming: Upcoming, offset: Linear, cache: int = SECOND_CACHE
) -> None:
    address, is_written = accessor.pointer(upcoming.start, offset), int(upcoming.is_written)
    # The last argument asks for data rather than code.
    accessor.code.line(f"call void @llvm.prefetch({address}, i32 {is_written}, i32 {cache}, i32 1)")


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
                _prefetch(accessor, each, done * pace + line)
        return array.at(point)

    return dataclasses.replace(array, recipe=recipe)
