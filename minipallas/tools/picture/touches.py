"""Plays a kernel's grid through, and lists the boxes of each array that each step touches."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ...lowering.analysis.counts import Counts, Points
from ...lowering.analysis.footprints import Footprint, Footprints, Span
from ...lowering.analysis.linear import Linear
from ...lowering.ir import Buffer, CondOp, ForOp, Kernel

MOST_STEPS = 1 << 16
# A loop with more iterations than this, in the whole call, may touch anything in its reach.
_MOST_ITERATIONS = 1 << 17


class Boxes(NamedTuple):
    """Row `i` says that step `steps[i]` has the elements from `starts[i]` up to `stops[i]`."""

    steps: np.ndarray
    starts: np.ndarray
    stops: np.ndarray

    @classmethod
    def joined(cls, parts: Sequence[Boxes], rank: int) -> Boxes:
        """The distinct boxes that are not empty, in the order of their steps."""
        rows = np.concatenate([np.zeros((0, 1 + 2 * rank), int), *map(np.column_stack, parts)])
        rows = np.unique(rows, axis=0)
        rows = rows[(rows[:, 1 : 1 + rank] < rows[:, 1 + rank :]).all(axis=1)]
        return cls(rows[:, 0], rows[:, 1 : 1 + rank], rows[:, 1 + rank :])


@dataclasses.dataclass(frozen=True)
class Touches:
    """
    Attributes:
        blocks: the block of each step, also where it is past the array's edge. None if the array
            has no blocks, or data that was not given places them.
        reads, writes: what each step may touch, inside the array.
        is_exact: whether the steps touch all of that.
    """

    buffer: Buffer
    blocks: Boxes | None
    reads: Boxes
    writes: Boxes
    is_exact: bool


class Player(Counts):
    """Where data decides, it takes every way that the kernel could go."""

    def __init__(self, kernel: Kernel, arrays: Mapping[int, np.ndarray]) -> None:
        self._unsure = set[object]()
        self._footprints = Footprints(kernel)
        super().__init__(kernel, arrays, self._footprints.forms)

    def _visit_branches(self, op: CondOp, points: Points) -> None:
        if self.value_at(self._forms.of(op.index), points) is not None:
            return super()._visit_branches(op, points)
        for branch in op.regions:
            self._unsure.update(branch.walk())
            self._visit(branch, points)

    def _iterations(self, loop: ForOp, points: Points) -> Points:
        lower, upper = (self.value_at(self._forms.of(x), points) for x in loop.deciders)
        if lower is None or upper is None or (upper - lower).clip(0).sum() > _MOST_ITERATIONS:
            self._unsure.update(loop.body.walk())
            return points
        return (
            super()._iterations(loop, points)
            if (upper > lower).any()
            else points.taken(upper > lower)
        )

    def touches(self, buffer: Buffer) -> Touches:
        whole = self._footprints.whole_block(buffer.ref)
        starts = [self.value_at(span.start, self.grid) for span in whole.block]
        blocks = None
        if buffer.is_windowed and all(start is not None for start in starts):
            first = np.array(starts, int).reshape(len(starts), self.steps).T
            blocks = Boxes(
                self._numbers(self.grid), first, first + np.array(buffer.block_shape, int)
            )
        reads, writes, is_exact = [], [], True
        for use in self._footprints.through(buffer.ref):
            if use.op in self.points:
                boxes, is_placed = self._boxes(use, self.points[use.op])
                reads += [boxes] * use.reads
                writes += [boxes] * use.writes
                is_exact &= is_placed and use.op not in self._unsure and _is_dense(use)
        rank = len(buffer.block)
        return Touches(
            buffer, blocks, Boxes.joined(reads, rank), Boxes.joined(writes, rank), is_exact
        )

    def _numbers(self, points: Points) -> np.ndarray:
        """The position in the grid's order of the step to which each point belongs."""
        numbers = np.zeros(len(points.weights), int)
        for axis, size in enumerate(self.sizes):
            numbers = numbers * size + points.indices[self._forms.axis(axis)]
        return numbers

    def _boxes(self, use: Footprint, points: Points) -> tuple[Boxes, bool]:
        """A box for each run of an access, and whether the place of every one is known."""
        steps, is_placed = self._numbers(points), True
        starts, stops = np.zeros((2, len(steps), len(use.shape)), int)
        for axis, (block, own, size) in enumerate(zip(use.block, use.local, use.shape)):
            (first, last), (low, high) = (
                self._ends(block.start, points),
                self._ends(own.start, points),
            )
            is_placed &= np.array_equal(first, last) and _is_contiguous(own, high - low)
            starts[:, axis] = np.clip(first + np.maximum(low, 0), 0, size)
            stops[:, axis] = np.clip(last + np.minimum(high + own.extent, block.count), 0, size)
        return Boxes(steps, starts, stops), is_placed

    def _ends(self, form: Linear, points: Points) -> tuple[np.ndarray, np.ndarray]:
        """The least and the greatest value of an index at each point, over lanes and data."""
        low = high = np.full(len(points.weights), form.constant)
        for atom, factor in form.terms.items():
            term = Linear.of(atom) * factor
            value = self.value_at(term, points)
            least, most = (value, value) if value is not None else _bounded(term)
            low, high = low + least, high + most
        return low, high


def _bounded(form: Linear) -> tuple[int, int]:
    return max(form.bounds[0], -(1 << 48)), min(form.bounds[1], 1 << 48)


def _is_contiguous(span: Span, spread: np.ndarray) -> bool:
    return span.stride == 1 and not spread.any()


def _is_dense(use: Footprint) -> bool:
    """Whether an access touches all of its box, at each of the runs that were played."""
    is_masked = use.op is not None and use.op.params.get("masked", False)
    return use.exact and not is_masked and all(loop.counter for loop in use.place.loops)
