"""A record, in SMEM, of the parts of an array that earlier steps have written.

The array is cut into cells, of which every block covers a whole number, and each cell has a bit.
An array with too many cells for that keeps only the smallest box around all that was written.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from ....core.language.helpers import cdiv, is_power_of_two
from ...analysis.integers import bounds_of, known_multiple
from ...importer import Importer
from ...ir import Value
from .boxes import Box, Side, flat, overlap

# Their bits take 128 KiB, an eighth of the SMEM of a recent TPU.
MOST_CELLS = 1 << 20
_WORD = 32


@dataclasses.dataclass(frozen=True)
class Cells:
    """How one dimension is cut: into cells of `size`, over `length` positions from `origin`."""

    origin: Value | int
    length: int
    size: int

    @classmethod
    def of_resting(cls, block: Side, size: int) -> Cells:
        """One cell, for a dimension in which the block stays while the record is kept."""
        return cls(block.start, size, size)

    @classmethod
    def of_elements(cls, index: Value, size: Value | int, length: int, low: int = 0) -> Cells:
        """For blocks that start at any `index`, which counts from `low` before the array."""
        multiple = size if isinstance(size, int) else size.constant or known_multiple(size)
        reach = bounds_of(index)[1] + max(bounds_of(size)[1], 1)
        return cls(-low, min(length + low, reach), math.gcd(known_multiple(index), int(multiple)))

    @classmethod
    def of_blocks(cls, index: Value, size: int, length: int) -> Cells:
        """For blocks that start at `index` times their size."""
        return cls(0, min(length, (bounds_of(index)[1] + 1) * size), size)

    @property
    def count(self) -> int:
        return max(cdiv(self.length, self.size), 1)


class Record:
    """`block` is a box of the window whose `cells` these are. Other boxes may cut across cells.

    Args:
        allocate: makes a vector of so many int32s in SMEM.
    """

    def __init__(
        self, cells: Sequence[Cells], block: Box, allocate: Callable[[int], Value]
    ) -> None:
        self._cells, self._block = cells, block
        self._count = math.prod(each.count for each in cells)
        self.is_exact = self._count <= MOST_CELLS
        self._words = allocate(cdiv(self._count, _WORD) if self.is_exact else 2 * len(cells))

    def clear(self, builder: Importer) -> None:
        if self.is_exact:
            builder.call(_clear_bits, self._words)
        else:
            builder.call(fill, self._words, value=0)

    def add(self, builder: Importer, box: Box) -> None:
        self._visit(builder, box, adds=True)

    def meets(self, builder: Importer, box: Box) -> Value:
        """Whether `box` has a cell that was added since the record was cleared."""
        return self._visit(builder, box, adds=False)

    def _visit(self, builder: Importer, box: Box, adds: bool) -> Value:
        if not self.is_exact:
            return builder.apply(_visit_hull, self._words, *flat(box), adds=adds)
        # The cells of the last dimension share words, so it should be one in which blocks are long.
        order = sorted(range(len(box)), key=lambda axis: not self._is_one_cell(axis))
        operands, dims = [], []
        for axis in order:
            cells, is_own = self._cells[axis], box is self._block
            if not (is_own and cells.count == 1):
                operands += [builder.apply(lax.sub, box[axis].start, cells.origin), box[axis].size]
                is_one = cells.count == 1 or (is_own and self._is_one_cell(axis))
                dims.append(_Dim(cells.length, cells.size, cells.count, is_one))
        return builder.apply(_visit_bits, self._words, *operands, dims=tuple(dims), adds=adds)

    def _is_one_cell(self, axis: int) -> bool:
        cells = self._cells[axis]
        return cells.count == 1 or self._block[axis].size.constant == cells.size


class RecentRecord:
    """Keeps one box for each of the latest `steps`, and forgets the earlier ones."""

    is_exact = True

    def __init__(self, steps: int, block: Box, allocate: Callable[[int], Value]) -> None:
        self._width = len(flat(block))
        self._boxes = allocate(steps * self._width)

    def clear(self, builder: Importer) -> None:
        builder.call(fill, self._boxes, value=0)

    def add(self, builder: Importer, box: Box) -> None:
        builder.call(_set_first_box, self._boxes, *flat(box))

    def meets(self, builder: Importer, box: Box) -> Value:
        return builder.apply(_meets_a_box, self._boxes, *flat(box))

    def begin_step(self, builder: Importer) -> None:
        builder.call(_shift_boxes, self._boxes, width=self._width)


def fill(ref: Any, *, value: int) -> None:
    """In traced code: sets every element of a short vector."""
    for number in range(ref.shape[0]):
        ref[number] = np.int32(value)


def _set_first_box(boxes: Any, *box: Any) -> None:
    for number, value in enumerate(box):
        boxes[number] = value


def _shift_boxes(boxes: Any, *, width: int) -> None:
    kept = [boxes[number] for number in range(boxes.shape[0] - width)]
    _set_first_box(boxes, *[np.int32(0)] * width, *kept)


def _meets_a_box(boxes: Any, *box: Any) -> Any:
    width, old = len(box), [boxes[number] for number in range(boxes.shape[0])]
    meetings = (overlap(old[row : row + width], box) for row in range(0, len(old), width))
    return functools.reduce(jnp.logical_or, meetings)


class _Dim(NamedTuple):
    """The static part of `Cells`, and whether a box is known to lie in one of them."""

    length: int
    size: int
    cells: int
    is_one_cell: bool

    def cell_of(self, position: Any) -> Any:
        if self.cells == 1:
            return np.int32(0)
        if is_power_of_two(self.size):
            return position >> (self.size.bit_length() - 1)
        return lax.div(position, np.int32(self.size))


def _clear_bits(words: Any) -> None:
    def clear(number: Any, _: None) -> None:
        words[number] = np.int32(0)

    lax.fori_loop(0, words.shape[0], clear, None)


def _visit_bits(words: Any, *box: Any, dims: tuple[_Dim, ...], adds: bool) -> Any:
    """Sets the bits of a box, or else says whether any is set. What overhangs has no bits."""
    lows = [jnp.maximum(start, 0) for start in box[::2]]
    highs = [jnp.minimum(a + n, dim.length) for a, n, dim in zip(box[::2], box[1::2], dims)]

    def in_word(number: Any, mask: Any) -> Any:
        if adds:
            words[number] |= mask
        return jnp.int32(0) if adds else words[number] & mask

    def in_run(first: Any, last: Any) -> Any:
        def step(number: Any, found: Any) -> Any:
            low = jnp.maximum(first - number * _WORD, 0)
            high = jnp.minimum(last - number * _WORD, _WORD - 1)
            return found | in_word(number, (-1 << low) & ~(-2 << high))

        return lax.fori_loop(first >> 5, (last >> 5) + 1, step, jnp.int32(0))

    def from_axis(axis: int, outer: Any) -> Any:
        if axis == len(dims):
            return in_word(outer >> 5, 1 << (outer & (_WORD - 1)))
        dim = dims[axis]
        first = outer * dim.cells + dim.cell_of(lows[axis])
        if dim.is_one_cell:
            return from_axis(axis + 1, first)
        last = outer * dim.cells + dim.cell_of(highs[axis] - 1)
        if axis == len(dims) - 1:
            return in_run(first, last)
        return lax.fori_loop(
            first, last + 1, lambda cell, found: found | from_axis(axis + 1, cell), jnp.int32(0)
        )

    has_cells = functools.reduce(jnp.logical_and, map(lax.lt, lows, highs), jnp.bool_(True))
    return lax.cond(has_cells, lambda: from_axis(0, jnp.int32(0)), lambda: jnp.int32(0)) != 0


def _visit_hull(hull: Any, *box: Any, adds: bool) -> Any:
    """`hull` holds a start and a size for each dimension. It is empty while the sizes are 0."""
    old = [hull[number] for number in range(len(box))]
    if not adds:
        return overlap(old, box)
    for axis in range(0, len(box), 2):
        (start, size), (new_start, new_size) = old[axis : axis + 2], box[axis : axis + 2]
        low = jnp.where(size > 0, jnp.minimum(start, new_start), new_start)
        high = jnp.maximum(jnp.where(size > 0, start + size, low), new_start + new_size)
        hull[axis], hull[axis + 1] = low, high - low
    return jnp.bool_(False)
