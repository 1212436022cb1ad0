"""Plays the first steps of a grid through, to see which of them touch the same elements.

Only indices and conditions are computed, for many steps at once, and never more than a fixed
number of them. The array is cut into *cells*, along every edge of what any access touches.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Container, Sequence
from typing import Any

import numpy as np

from .footprints import Counter, Footprint, Loop
from .linear import Atom, Axis, Lane, Linear, evaluate

MOST_TOUCHES = 1 << 18
_LONGEST_LOOP = 1 << 12
# Each atom takes an array. With more than this many, fewer steps are played.
_USUAL_ATOMS = 16
# The steps that a dynamic axis is taken to have.
_DYNAMIC_STEPS = 3


@dataclasses.dataclass(frozen=True)
class Replay:
    """One entry in each array for each time that a cell may be touched, by cell and then by time.

    Attributes:
        complete: whether the steps stand for the whole grid.
        points: the grid point of each step, along the second axis.
        source: the position of the footprint.
        placed: whether its position was computed. If not, it is somewhere in these cells.
        certain: whether it is placed, and certainly happens.
    """

    footprints: Sequence[Footprint]
    complete: bool
    points: np.ndarray
    cell: np.ndarray
    step: np.ndarray
    source: np.ndarray
    placed: np.ndarray
    certain: np.ndarray

    def where(self, attribute: str) -> np.ndarray:
        """A boolean attribute of the footprints, for each touch."""
        return np.array([getattr(x, attribute) for x in self.footprints], bool)[self.source]

    def index(self, axis: int) -> np.ndarray:
        return self.points[self.step, axis]

    def previous(self, among: np.ndarray) -> np.ndarray:
        """For each touch, the last earlier one of its cell that is `among` these; or else -1."""
        latest = np.maximum.accumulate(np.where(among, np.arange(among.size), -1))
        before = np.concatenate([[-1], latest])[:-1]
        return np.where(self.cell[before] == self.cell, before, -1)

    def in_cells_with(self, among: np.ndarray) -> np.ndarray:
        """For each touch, whether its cell has one that is `among` these."""
        return np.isin(self.cell, self.cell[among])

    def changes(self, labels: np.ndarray, among: np.ndarray) -> np.ndarray:
        """Which touches `among` these have another label than the one before them in their cell."""
        before = self.previous(among)
        return among & (before >= 0) & (labels[before] != labels)


def known_counters(loops: Sequence[Loop]) -> dict[Atom, Counter]:
    """The counters of these nested loops that a replay can follow."""
    known: dict[Atom, Counter] = {}
    for counter in (loop.counter for loop in loops if loop.counter):
        low, high = counter.value.bounds
        has_limits = is_known(counter.lower, known) and is_known(counter.upper, known)
        if has_limits and high - low < _LONGEST_LOOP:
            known |= dict.fromkeys(counter.value.terms, counter)
    return known


def is_known(form: Linear, counters: Container[Atom]) -> bool:
    """Whether `form` follows from grid indices, lanes and `counters` alone."""
    return all(isinstance(leaf, Axis | Lane) or leaf in counters for leaf in form.leaves())


def replay(footprints: Sequence[Footprint], sizes: Sequence[range | int | None]) -> Replay:
    """`sizes` are the grid's, or for some axes the indices to go through."""
    axes = [range(size) if isinstance(size, int) else size for size in sizes]
    used = _leaves(footprints)
    matters = [Axis(number) in used for number in range(len(axes))]
    complete = not any(axis is None and own for axis, own in zip(axes, matters))
    # Two steps of an axis that no footprint looks at show all that more would.
    ranges = [
        (range(_DYNAMIC_STEPS) if axis is None else axis)[: None if own else 2]
        for axis, own in zip(axes, matters)
    ]
    players = [_Player(footprint, used) for footprint in footprints]
    steps = math.prod(map(len, ranges))
    count = min(steps, MOST_TOUCHES // max(sum(player.cost for player in players), 1))
    while count and players:
        points = _first_points(ranges, count)
        if (touches := _touches(players, points)) is not None:
            return Replay(footprints, complete and count == steps, points, *touches)
        count //= 4
    nothing, never = np.zeros(0, np.int64), np.zeros(0, bool)
    points = np.zeros((0, len(axes)), np.int64)
    is_empty = not (steps and players)
    return Replay(footprints, is_empty, points, nothing, nothing, nothing, never, never)


def _leaves(footprints: Sequence[Footprint]) -> set[Atom]:
    """All that the footprints' positions and conditions are computed from."""
    forms = [span.start for x in footprints for span in (*x.block, *x.local)]
    forms += [form for x in footprints for form, _ in x.place.conditions]
    loops = dict.fromkeys(loop for x in footprints for loop in x.place.loops)
    used = {leaf for form in forms for leaf in form.leaves()}
    for counter in (loop.counter for loop in sorted(loops, key=lambda loop: -loop.position)):
        if counter and not used.isdisjoint(counter.value.terms):
            used.update(counter.lower.leaves(), counter.upper.leaves())
    return used


def _first_points(ranges: Sequence[range], count: int) -> np.ndarray:
    points, number = np.zeros((count, len(ranges)), np.int64), np.arange(count)
    for axis, indices in reversed(list(enumerate(ranges))):
        number, digit = np.divmod(number, len(indices))
        points[:, axis] = indices.start + digit
    return points


class _Player:
    """Computes the boxes of one footprint, for each step, round of a loop, lane and stride."""

    def __init__(self, footprint: Footprint, used: set[Atom]) -> None:
        self.footprint = footprint
        counters = known_counters(footprint.place.loops)
        self._counters = {atom: each for atom, each in counters.items() if atom in used}
        conditions = footprint.place.conditions
        self._conditions = [x for x in conditions if is_known(x[0], self._counters)]
        starts = [span.start for span in (*footprint.block, *footprint.local)]
        self.placed = all(is_known(start, self._counters) for start in starts)
        counts = all(loop.counter is not None for loop in footprint.place.loops)
        decided = len(self._conditions) == len(conditions)
        self.certain = self.placed and footprint.exact and counts and decided
        forms = [x for x in starts if is_known(x, self._counters)]
        forms += [form for form, _ in self._conditions]
        atoms = dict.fromkeys(atom for form in forms for atom in form.atoms())
        varied = [*self._counters, *(atom for atom in atoms if isinstance(atom, Lane))]
        self._ranges: dict[Any, range] = {x: range(x.bounds[0], x.bounds[1] + 1) for x in varied}
        # A strided span is a box for each of its positions. Its key is its dimension.
        self._ranges |= {i: range(x.count) for i, x in enumerate(footprint.local) if x.stride > 1}
        self.cost = math.prod(map(len, self._ranges.values())) * (1 + len(atoms) // _USUAL_ATOMS)

    def play(self, points: np.ndarray) -> tuple[list[np.ndarray], np.ndarray, np.ndarray]:
        """The time of each box, as digits that start with its step; and its two corners."""
        footprint, shape = self.footprint, (len(points), *map(len, self._ranges.values()))
        step, *rest = np.indices(shape).reshape(len(shape), -1)
        values = {key: x + each.start for (key, each), x in zip(self._ranges.items(), rest)}
        values |= {Axis(axis): points[step, axis] for axis in range(points.shape[1])}
        runs = np.ones(step.shape, bool)
        for form, value in self._conditions:
            runs &= np.asarray(evaluate(form, values) == value, bool)
        time: list[Any] = [step]
        for loop in footprint.place.loops:
            counter, number = loop.counter, 0
            if counter and counter.value.atom in self._counters:
                number, lower, upper = (evaluate(form, values) for form in counter)
                runs &= np.asarray((lower <= number) & (number < upper), bool)
            time += [loop.position, number]
        low, high = np.zeros((2, len(footprint.shape), step.size), np.int64)
        for dimension in range(len(footprint.shape)):
            low[dimension], high[dimension] = self._edges(dimension, values)
        runs &= (low < high).all(axis=0)
        digits = [np.broadcast_to(x, runs.shape)[runs] for x in (*time, footprint.position)]
        return digits, low[:, runs], high[:, runs]

    def _edges(self, dimension: int, values: dict[Any, Any]) -> tuple[Any, Any]:
        """From where and up to where each box lies in the array, along one dimension."""
        block, own = self.footprint.block[dimension], self.footprint.local[dimension]
        size = self.footprint.shape[dimension]
        limit = size + block.count + own.extent

        def ends(form: Linear) -> list[Any]:
            """The least and the greatest that `form` may be, cut down to fit in an int64."""
            found = [evaluate(form, values)] * 2 if is_known(form, self._counters) else form.bounds
            return [
                np.clip(x, -limit, limit) if np.ndim(x) else min(max(x, -limit), limit)
                for x in found
            ]

        first, last = ends(own.start)
        offset = values.get(dimension, 0) * own.stride
        low = np.clip(first + offset, 0, block.count)
        high = np.clip(last + offset + (1 if own.stride > 1 else own.count), 0, block.count)
        first, last = ends(block.start)
        return np.clip(first + low, 0, size), np.clip(np.where(low < high, last + high, 0), 0, size)


def _touches(players: Sequence[_Player], points: np.ndarray) -> list[np.ndarray] | None:
    """The last five fields of a `Replay`. None if there are too many."""
    times, lows, highs = zip(*(player.play(points) for player in players))
    source = np.repeat(np.arange(len(players)), [time[0].size for time in times])
    digits = [
        np.concatenate([time[i] if i < len(time) else time[0] * 0 for time in times])
        for i in range(max(map(len, times)))
    ]
    order = np.lexsort(digits[::-1])
    box, cell = order, np.zeros(order.size, np.int64)
    for low, high in zip(np.concatenate(lows, axis=1), np.concatenate(highs, axis=1)):
        edges = np.unique([low, high])
        first = np.searchsorted(edges, low)[box]
        counts = np.searchsorted(edges, high)[box] - first
        if counts.sum() > MOST_TOUCHES:
            return None
        along = np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts - first, counts)
        cell = np.unique(np.repeat(cell, counts) * edges.size + along, return_inverse=True)[1]
        box = np.repeat(box, counts)
    by_cell = np.argsort(cell, kind="stable")
    source, step = source[box[by_cell]], digits[0][box[by_cell]]
    placed, certain = np.array([(x.placed, x.certain) for x in players], bool)[source].T
    return [cell[by_cell], step, source, placed, certain]
