"""Finds the axes of the grid along which a semaphore may carry a count from step to step.

A semaphore starts at zero. If the signals and the waits of some steps add up to nothing, it is zero
again after them, and the steps that follow cannot tell whether they ran.

That is proved in two ways. A signal and a wait cancel if they have the same amount, position,
conditions and loops, whatever data decides those. The rest must follow from grid indices and loop
counters, and is added up.

The signals and waits of a DMA count only once a pass has spelt them out.
"""

from __future__ import annotations

import collections
import dataclasses
import math
from collections.abc import Hashable, Iterator, Sequence

import numpy as np

from ..ir import (
    CondOp,
    ForOp,
    Kernel,
    RefIndexOp,
    Region,
    SemaphoreSignalOp,
    SemaphoreWaitOp,
    Value,
    WhileOp,
)
from ..ir.indexing import Range
from .footprints import Counter, Loop, Place
from .forms import Forms
from .linear import Atom, Axis, Linear, evaluate
from .replay import MOST_TOUCHES, is_known, known_counters


@dataclasses.dataclass(frozen=True)
class _Change:
    """An op that adds `amount`, which is negative for a wait, to one semaphore of an array.

    Attributes:
        views: the kinds of the indices that lead from the array to the semaphore.
        position: the numbers in those indices. With `views`, they decide which semaphore it is.
    """

    amount: Linear
    views: Hashable
    position: tuple[Linear, ...]
    place: Place

    @property
    def forms(self) -> list[Linear]:
        """All that decides what it adds, where, and how often."""
        counters = (loop.counter for loop in self.place.loops if loop.counter)
        limits = [limit for counter in counters for limit in (counter.lower, counter.upper)]
        return [self.amount, *self.position, *(form for form, _ in self.place.conditions), *limits]


def carrying_axes(kernel: Kernel, forms: Forms) -> dict[Value, range]:
    """For each array of semaphores that outlives a step, the last axes, along which it may carry.

    At each point of the axes before those, all its semaphores start at zero.
    """
    changes: dict[Value, list[_Change | None]] = collections.defaultdict(list)
    for root, change in _changes(kernel.body, forms, Place()):
        changes[root].append(change)
    scratch, found = {buffer.ref for buffer in kernel.with_role("scratch")}, {}
    for root, own in changes.items():
        if root.producer is None:
            known = [change for change in own if change is not None]
            is_followed = root in scratch and len(known) == len(own)
            first = _first_carrying_axis(_uncancelled(known), kernel.sizes) if is_followed else 0
            found[root] = range(first, len(kernel.grid))
    return found


def _changes(region: Region, forms: Forms, place: Place) -> Iterator[tuple[Value, _Change | None]]:
    """Each change with its array of semaphores. None stands for one that cannot be followed."""
    for op in region.ops:
        if isinstance(op, SemaphoreSignalOp) or (isinstance(op, SemaphoreWaitOp) and op.decrements):
            yield op.semaphore.root, _change(op, forms, place)
        for number, inner in enumerate(op.regions):
            conditions, loops = place.conditions, place.loops
            if isinstance(op, CondOp):
                conditions += ((forms.of(op.index), number),)
            elif isinstance(op, ForOp):
                loops += (Loop(op, 0, Counter(*map(forms.of, (op.counter, op.lower, op.upper)))),)
            elif isinstance(op, WhileOp):
                # Its condition runs once more than its body, so each is a loop of its own.
                loops += (Loop(op, number),)
            yield from _changes(inner, forms, Place(conditions, loops))


def _change(op: SemaphoreSignalOp | SemaphoreWaitOp, forms: Forms, place: Place) -> _Change | None:
    views, position = [], []
    for view in op.semaphore.views:
        if not isinstance(view, RefIndexOp) or view.access.index.has_arrays:
            return None
        for dim in view.access.index.dims:
            views.append(isinstance(dim, Range))
            position += [dim.start, dim.size, dim.stride] if isinstance(dim, Range) else [dim.start]
    if op.is_remote:
        return None
    amount = forms.of(op.amount) * (1 if isinstance(op, SemaphoreSignalOp) else -1)
    return _Change(amount, tuple(views), tuple(map(forms.of, position)), place)


# Changes that cancel


def _uncancelled(changes: Sequence[_Change]) -> list[_Change]:
    """`changes`, less each group that runs alike and whose amounts add up to nothing."""
    groups: dict[Hashable, list[_Change]] = collections.defaultdict(list)
    totals: dict[Hashable, Linear] = collections.defaultdict(Linear)
    for change in changes:
        key, amount = _occasions(change)
        groups[key].append(change)
        totals[key] += amount
    return [x for key, group in groups.items() if totals[key] != Linear(0) for x in group]


@dataclasses.dataclass(frozen=True)
class _Round(Atom):
    """Stands for the counter of any loop that has `depth_of_loop` others around it."""

    depth_of_loop: int


def _occasions(change: _Change) -> tuple[Hashable, Linear]:
    """A key that changes share if they run equally often on each semaphore, and the amount.

    Two loops with the same limits count as one, so that one may start copies and the other wait.
    """
    counters = [loop.counter for loop in change.place.loops]
    rounds = {x.value.atom: _Round(depth) for depth, x in enumerate(counters) if x}

    def renamed(form: Linear) -> Linear:
        return Linear(form.constant, {rounds.get(x, x): c for x, c in form.terms.items()})

    loops = tuple(
        (renamed(counter.lower), renamed(counter.upper)) if counter else loop
        for loop, counter in zip(change.place.loops, counters)
    )
    conditions = frozenset((renamed(form), value) for form, value in change.place.conditions)
    position = tuple(map(renamed, change.position))
    return (change.views, position, conditions, loops), renamed(change.amount)


# Changes that are added up


def _first_carrying_axis(changes: Sequence[_Change], sizes: Sequence[int | None]) -> int:
    """The last axis such that the changes along it and all later ones add up to nothing, or 0."""
    if not changes:
        return len(sizes)
    if not all(map(_can_be_played, changes)):
        return 0
    leaves = {leaf for change in changes for form in change.forms for leaf in form.leaves()}
    # An axis that no change looks at only multiplies each sum.
    used = {Axis(axis): size for axis, size in enumerate(sizes) if Axis(axis) in leaves}
    axes: dict[Atom, range] = {axis: range(size) for axis, size in used.items() if size}
    cases = sum(math.prod(map(len, (axes | _rounds(x)).values())) for x in changes)
    if len(axes) < len(used) or cases > MOST_TOUCHES:
        return 0
    by_views = collections.defaultdict(list)
    for change in changes:
        by_views[change.views].append(_play(change, axes))
    tables = [np.concatenate(rows) for rows in by_views.values()]
    firsts = [*(axis.number for axis in used), len(sizes)]
    for fixed in reversed(range(len(firsts))):
        if all(_adds_up_to_nothing(table, fixed, len(axes)) for table in tables):
            return firsts[fixed]
    return 0


def _can_be_played(change: _Change) -> bool:
    counters = known_counters(change.place.loops)
    has_limits = all(x.counter and is_known(x.counter.value, counters) for x in change.place.loops)
    is_small = all(max(map(abs, form.bounds)) <= 2**32 for form in change.forms)
    return has_limits and is_small and all(is_known(form, counters) for form in change.forms)


def _rounds(change: _Change) -> dict[Atom, range]:
    """The values that the counter of each loop around `change` may take."""
    counters = known_counters(change.place.loops)
    return {atom: range(atom.bounds[0], atom.bounds[1] + 1) for atom in counters}


def _play(change: _Change, axes: dict[Atom, range]) -> np.ndarray:
    """A row for each time that `change` runs: the indices along `axes`, position and amount."""
    ranges = axes | _rounds(change)
    count = math.prod(map(len, ranges.values()))
    grids = np.meshgrid(*map(np.array, ranges.values()), indexing="ij")
    values = {atom: grid.ravel() for atom, grid in zip(ranges, grids)}

    def column(form: Linear) -> np.ndarray:
        return np.broadcast_to(np.asarray(evaluate(form, values), np.int64), count)

    runs = np.ones(count, bool)
    for form, value in change.place.conditions:
        runs &= column(form) == value
    for counter in (loop.counter for loop in change.place.loops if loop.counter):
        number, lower, upper = map(column, counter)
        runs &= (lower <= number) & (number < upper)
    columns = [*(values[axis] for axis in axes), *map(column, (*change.position, change.amount))]
    return np.stack(columns, axis=1)[runs]


def _adds_up_to_nothing(table: np.ndarray, fixed: int, axes: int) -> bool:
    """Whether the amounts do so for each position, at each point of the first `fixed` of `axes`."""
    keys = np.concatenate([np.zeros_like(table[:, :1]), table[:, :fixed], table[:, axes:-1]], 1)
    order = np.lexsort(keys.T)
    ends_a_group = np.append((np.diff(keys[order], axis=0) != 0).any(axis=1), True)[: len(order)]
    return not np.cumsum(table[order, -1])[ends_a_group].any()
