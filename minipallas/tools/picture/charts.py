"""Cuts an array into cells at the edges of all that is touched, and says what happens to each."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence

import numpy as np

from ..text import plural, tool_error
from .touches import Boxes, Touches

_MOST_CELLS = 1 << 22


@dataclasses.dataclass(frozen=True)
class Cell:
    """The steps that read and write one part of an array, and how often its block is fetched."""

    reads: list[int]
    writes: list[int]
    visits: int


class Chart:
    """One array of a call.

    Attributes:
        cuts: for each dimension, the edges of the cells. They include those of any overhang.
        visits: for each cell, how many runs of consecutive steps have it in their block.
        is_written: for each cell, whether any step may write it.
    """

    def __init__(self, touches: Touches, is_aliased: bool) -> None:
        self.touches, self.buffer, self._is_aliased = touches, touches.buffer, is_aliased
        self.shape = self.buffer.array.shape
        lists = [x for x in (touches.blocks, touches.reads, touches.writes) if x is not None]
        self.cuts = [
            np.unique(np.concatenate([[0, size], *(x[:, axis] for b in lists for x in b[1:])]))
            for axis, size in enumerate(self.shape)
        ]
        counts = [len(cuts) - 1 for cuts in self.cuts]
        if math.prod(counts) > _MOST_CELLS:
            problem = f"is touched in more than {_MOST_CELLS:,} different parts"
            raise tool_error(self.buffer.label, problem, "Draw the call for smaller arrays.")
        self.visits = self._count(_first_of_each_run(touches.blocks), counts)
        self.is_written = self._count(touches.writes, counts) > 0

    def _count(self, boxes: Boxes | None, counts: Sequence[int]) -> np.ndarray:
        """How many boxes hold each cell. Signs at their corners add up to that."""
        total = np.zeros([count + 1 for count in counts], int)
        if boxes is None or not counts:
            return np.full(counts, 0 if boxes is None else len(boxes.steps))
        ends = [
            [np.searchsorted(cuts, x[:, axis]) for x in boxes[1:]]
            for axis, cuts in enumerate(self.cuts)
        ]
        # A dimension of one cell needs only the near corner.
        for corner in itertools.product(*(range(min(count, 2)) for count in counts)):
            np.add.at(total, tuple(x[side] for x, side in zip(ends, corner)), (-1) ** sum(corner))
        for axis in range(len(counts)):
            total = total.cumsum(axis)
        return total[tuple(map(slice, counts))]

    @functools.cached_property
    def sizes(self) -> np.ndarray:
        """How many elements of the array are in each cell."""
        lengths = [np.diff(cuts.clip(0, size)) for cuts, size in zip(self.cuts, self.shape)]
        return np.asarray(functools.reduce(np.multiply.outer, lengths, np.array(1)))

    @property
    def must_be_written(self) -> bool:
        return self.buffer.role == "output" and not self._is_aliased

    @property
    def unwritten(self) -> int:
        """The number of elements that no step can write."""
        return int(self.sizes[~self.is_written].sum())

    @property
    def overhang(self) -> tuple[int, ...]:
        """For each dimension, how far blocks reach past the array, at both ends together."""
        return tuple(int(cuts[-1] - cuts[0]) - size for cuts, size in zip(self.cuts, self.shape))

    @property
    def most_visits(self) -> int:
        return int(self.visits[self.sizes > 0].max(initial=0))

    def cell(self, index: Sequence[int]) -> Cell:
        corner = np.array([cuts[i] for cuts, i in zip(self.cuts, index)], int)

        def steps(boxes: Boxes) -> list[int]:
            holds = ((boxes.starts <= corner) & (corner < boxes.stops)).all(axis=1)
            return np.unique(boxes.steps[holds]).tolist()

        return Cell(
            steps(self.touches.reads), steps(self.touches.writes), int(self.visits[tuple(index)])
        )

    def notes(self) -> list[str]:
        """What is worth knowing about the array, in sentences."""
        notes, total = [], math.prod(self.shape)
        if self.buffer.role == "output" and self.unwritten:
            outcome = "are never written" if self.must_be_written else "keep the input's values"
            notes.append(f"{self.unwritten:,} of {total:,} elements {outcome}.")
        notes += [
            f"Blocks overhang dimension {axis} by {plural(extra, 'element')}."
            for axis, extra in enumerate(self.overhang)
            if extra
        ]
        if self.most_visits > 1 and self.buffer.role == "output":
            notes.append(
                f"The grid leaves a block and comes back: up to {self.most_visits} visits."
            )
        elif self.most_visits > 1:
            notes.append(f"An element is fetched up to {self.most_visits} times.")
        if not self.touches.is_exact:
            notes.append(
                "Shown is all that may be touched, whatever data, masks and strides leave out."
            )
        return notes


def _first_of_each_run(blocks: Boxes | None) -> Boxes | None:
    """A block that stays for the next step is not moved again."""
    if blocks is None or not len(blocks.steps):
        return blocks
    moves = np.concatenate([[True], np.diff(blocks.starts, axis=0).any(axis=1)])
    return Boxes(*(x[moves] for x in blocks))
