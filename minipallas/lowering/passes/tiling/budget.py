"""How large a tile may be."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence

from ....core.language.helpers import next_power_of_2
from ...ir import DotOp


def padded_size(shape: Sequence[int]) -> int:
    """The number of elements once each size is rounded up to a power of two."""
    return math.prod(map(next_power_of_2, shape))


def halved(size: int) -> int:
    """The largest power of two that is less than `size`."""
    return next_power_of_2(size) // 2


def depths_of(dot: DotOp) -> list[int]:
    """The sizes of its summed axes."""
    return [dot.lhs.shape[axis] for axis in dot.contracting.lhs]


def halve_one(tile: list[int], axes: Sequence[int]) -> None:
    """Shortens one of `axes`: the first that stacks matrices, or else the last of the longest."""
    stacked = [axis for axis in axes if axis < len(tile) - 2]
    axis = stacked[0] if stacked else max(axes[::-1], key=lambda axis: halved(tile[axis]))
    tile[axis] = halved(tile[axis])


@dataclasses.dataclass(frozen=True)
class Budget:
    """What a target asks of the tiling.

    Attributes:
        elements: the most that one value may have, with its padding.
        product_elements: the most in the tile of a dot that shares its loop with no other.
        side: the longest axis that a matrix may have.
        slab_bytes: the most that the operands of a dot may take for one part of its summed axis.
        least: no matrix is cut to fewer rows or columns than this, except for what is left over.
        program_side: a large value's axis is split among programs until it is no longer than this.
        programs: how many keep the chip busy.
    """

    elements: int
    product_elements: int
    side: int
    slab_bytes: int
    least: int
    program_side: int
    programs: int

    def is_large(self, shape: Sequence[int]) -> bool:
        if 0 in shape:
            return False
        is_matrix = sum(size > 1 for size in shape) > 1
        return padded_size(shape) > self.elements or (is_matrix and max(shape) > self.side)

    def for_loop(self, dots: int) -> Budget:
        """The budget of a loop with so many dots. One with none gains nothing from large tiles."""
        share = 1 if dots == 1 else 2 if dots <= 3 else 4
        return dataclasses.replace(self, elements=max(self.product_elements // share, 1))

    def tile_of(self, shape: Sequence[int]) -> list[int]:
        """The tile of an array that is only copied."""
        tile = list(shape)
        while self.for_loop(0).is_large(tile):
            halve_one(tile, [axis for axis, size in enumerate(tile) if size > 1])
        return tile

    def slab(self, dot: DotOp, tile: Sequence[int]) -> list[int]:
        """How much of each summed axis is multiplied at a time, for a `tile` of the result."""
        depths = depths_of(dot)
        others = [
            padded_size([tile[axis] for axis in follows if axis is not None])
            for follows in dot.dimensions.follows
        ]
        each = sum(others) * max(x.dtype.itemsize for x in dot.operands)
        is_vector = min(others) == 1  # Then the products are formed as one array.
        most = self.product_elements // max(others)
        most = most if is_vector else min(most, self.side)
        if padded_size(depths) <= min(most, 2 * self.slab_bytes // each):
            return depths
        most = min(most if is_vector else self.side // 4, most, self.slab_bytes // each)
        while padded_size(depths) > max(most, self.least):
            axis = next(axis for axis, depth in enumerate(depths) if depth > 1)
            depths[axis] = halved(depths[axis])
        return depths
