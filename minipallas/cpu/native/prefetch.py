"""Fetches the next step's blocks into the cache while this step computes.

A kernel loads, computes and stores in turn, so the memory would otherwise idle while it computes.
A prefetch cannot fault or change a value, and so a guess at the next block is good enough.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

from ...lowering.analysis.linear import Linear
from .access import Accessor
from .arrays import Array, Point
from .assembly import Reg
from .windows import Window, at_first

# A loop over an array of this cost leaves the memory idle.
COSTLY = 12
_LINE = 64
_MOST_BYTES = 256 << 10


class Upcoming(NamedTuple):
    """Bytes that the next step will probably touch."""

    start: Reg
    size: int
    is_written: bool


def following(accessor: Accessor, block: Window, is_written: bool) -> Upcoming | None:
    """What lies just after `block`, if that is one stretch of memory and fits the cache."""
    size = math.prod(block.shape) * block.dtype.itemsize
    if (
        block.strides != Window.whole(block.memory, block.shape, block.dtype).strides
        or size > _MOST_BYTES
    ):
        return None
    return Upcoming(
        accessor.pointer(block.memory.base, at_first(block.offsets[0]) + size), size, is_written
    )


def fetching(accessor: Accessor, array: Array, upcoming: Sequence[Upcoming]) -> Array:
    """`array`, whose loop also goes through the `upcoming` bytes at its own pace."""

    def recipe(point: Point) -> Reg:
        done = Linear(0)
        for form, size in zip(point.position, array.shape):
            done = done * size + form.without(point.lanes)
        for start, size, is_written in upcoming:
            pace = round(size / array.size)
            for line in range(0, pace * point.lanes.width if pace <= 8 else 0, _LINE):
                address = accessor.pointer(start, done * pace + line)
                accessor.code.line(
                    f"call void @llvm.prefetch({address}, i32 {int(is_written)}, i32 2, i32 1)"
                )
        return array.at(point)

    return dataclasses.replace(array, recipe=recipe)
