"""Proves that all which a read touches has certainly been written, and how recently.

A *run* is the steps that differ only along some of the last axes of the grid. Those steps follow
one another. With no such axes, a run is one step.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

from .assumptions import Assumptions, Condition
from .footprints import Footprint, Footprints, Loop, Span
from .linear import Linear

# Limits on the search. Past them, nothing is proved.
_MOST_PIECES, _MOST_CASES, _MOST_NESTED_CASES = 512, 8, 4


class _Side(NamedTuple):
    first: Linear
    last: Linear
    stride: int = 1


_Box = tuple[_Side, ...]


@dataclasses.dataclass(frozen=True)
class _Write:
    """A box of a ref that is certainly written where `conditions` hold."""

    box: _Box
    conditions: tuple[Condition, ...]


def is_written_first(footprints: Footprints, read: Footprint, axes: Sequence[int] = ()) -> bool:
    """Whether `read` sees only what was written earlier in its own run along `axes`."""
    at_start = [(Linear.of(footprints.forms.axis(axis)), 0) for axis in axes]
    writes = [x for x in footprints.through(read.ref) if x.writes]
    earlier = [x for x in writes if x.position < read.position]
    proof = _Proof(footprints, read, earlier, read.place.loops)
    if not proof.covers(_box(read.local), [*read.place.conditions, *at_start]):
        return False
    return not axes or _is_written_at(footprints, read, axes, at_start)


def is_filled(footprints: Footprints, block: Footprint, axes: Sequence[int]) -> bool:
    """Whether the first or the last step of each run along `axes` writes all of `block`."""
    atoms = [footprints.forms.axis(axis) for axis in axes]
    ends = [[(Linear.of(atom), atom.bounds[end]) for atom in atoms] for end in (0, 1)]
    is_static = all(footprints.kernel.grid[axis].size is not None for axis in axes)
    return any(_is_written_at(footprints, block, axes, end) for end in ends[: 1 + is_static])


def _is_written_at(
    footprints: Footprints, read: Footprint, axes: Sequence[int], step: list[Condition]
) -> bool:
    """Whether one step of a run writes all that `read` touches in any of its steps."""

    def is_steady(form: Linear) -> bool:
        causes = footprints.variation.of_form(form)
        return not form.per_element and all(isinstance(x, int) and x not in axes for x in causes)

    box = tuple(
        side if is_steady(side.first) else _hull(side, read.assumptions or Assumptions())
        for side in _box(read.local)
    )
    conditions = [(form, value) for form, value in read.place.conditions if is_steady(form)]
    writes = [x for x in footprints.through(read.ref) if x.writes]
    return _Proof(footprints, read, writes, ()).covers(box, conditions + step)


def _box(spans: Sequence[Span]) -> _Box:
    return tuple(_Side(x.start, x.start + (x.extent - 1), x.stride) for x in spans)


def _hull(side: _Side, known: Assumptions) -> _Side:
    return _Side(Linear(known.bounds(side.first)[0]), Linear(known.bounds(side.last)[1]))


class _Proof:
    """Holds boxes of `read`'s ref against `writes`. Both are in the same round of `loops`."""

    def __init__(
        self,
        footprints: Footprints,
        read: Footprint,
        writes: Sequence[Footprint],
        loops: Sequence[Loop],
    ) -> None:
        self._footprints, self._loops = footprints, loops
        self._sizes = [span.count for span in read.block]
        self._writes = [write for write in map(self._certain, writes) if write is not None]

    def covers(self, box: _Box, conditions: Sequence[Condition]) -> bool:
        return self._in_every_case(box, Assumptions().given(conditions), _MOST_NESTED_CASES)

    def _certain(self, write: Footprint) -> _Write | None:
        conditions = write.place.conditions
        forms = [*(span.start for span in write.local), *(form for form, _ in conditions)]
        if not write.exact or any(form.per_element for form in forms):
            return None
        box: _Box | None = _box(write.local)
        for loop in reversed(write.place.loops):
            if box is not None and loop not in self._loops:
                is_regular = not any(self._changes(form, loop) for form, _ in conditions)
                box = self._swept(box, loop) if is_regular else None
        return None if box is None else _Write(box, conditions)

    def _changes(self, form: Linear, loop: Loop) -> bool:
        return loop.op in self._footprints.variation.of_form(form)

    def _swept(self, box: _Box, loop: Loop) -> _Box | None:
        """All that the rounds of a loop write, if each round's box adjoins the one before."""
        if loop.counter is None or loop.lower is None or loop.upper is None:
            return None
        moving = [i for i, side in enumerate(box) if any(self._changes(x, loop) for x in side[:2])]  # type: ignore[arg-type]
        if not moving:
            return box
        (first, last, stride), counter = box[moving[0]], loop.counter
        step = first.terms.get(next(iter(counter.terms), None), 0)  # type: ignore[arg-type]
        first, last = first - counter * step, last - counter * step
        if (
            len(moving) > 1
            or stride != 1
            or self._changes(first, loop)
            or self._changes(last, loop)
        ):
            return None
        if (last - first).bounds[0] + 1 < abs(step):
            return None
        low, high = (loop.lower, loop.upper - 1)[:: 1 if step > 0 else -1]
        return (
            *box[: moving[0]],
            _Side(first + low * step, last + high * step),
            *box[moving[0] + 1 :],
        )

    def _in_every_case(self, box: _Box, known: Assumptions | None, depth: int) -> bool:
        if known is None:
            return True
        made = [x.box for x in self._writes if all(map(known.imply, x.conditions))]
        if self._is_within(box, made, known):
            return True
        if self._is_within(tuple(_hull(side, known) for side in box), made, known):
            return True
        for write in self._writes if depth else ():
            ranges = [(form, value, *known.bounds(form)) for form, value in write.conditions]
            if all(low <= value <= high for _, value, low, high in ranges):
                for form, _, low, high in ranges:
                    if 0 < high - low < _MOST_CASES:
                        cases = (known.given([(form, n)]) for n in range(low, high + 1))
                        return all(self._in_every_case(box, case, depth - 1) for case in cases)
        return False

    def _is_within(self, box: _Box, boxes: list[_Box], known: Assumptions) -> bool:
        """Takes boxes away from `box`, each from the first corner of what is left."""
        pieces = [box]
        for _ in range(_MOST_PIECES):
            if not pieces:
                return True
            piece, best = pieces.pop(), None
            for other in reversed(boxes):
                rest = self._without(piece, other, known)
                if rest is not None and (best is None or len(rest) < len(best)):
                    best = rest
                    if not best:
                        break
            if best is None:
                return False
            pieces += best
        return False

    def _without(self, box: _Box, other: _Box, known: Assumptions) -> list[_Box] | None:
        """Boxes that hold the rest of `box`, if `other` holds its first corner."""
        rest, sides = [], list(box)
        for position, (own, its, size) in enumerate(zip(box, other, self._sizes)):
            gap = own.first - its.first
            if its.stride > 1:
                steps = [gap.constant, *gap.terms.values(), own.stride * (own.first != own.last)]
                if any(step % its.stride for step in steps):
                    return None
            # Nothing outside the ref is touched.
            if not (self._is_natural(gap, known) or self._is_natural(its.first * -1, known)):
                return None
            if any(self._is_natural(its.last - end, known) for end in (own.last, Linear(size - 1))):
                continue
            if its.stride > 1 or not self._is_natural(its.last - own.first, known):
                return None
            rest.append((*sides[:position], _Side(its.last + 1, own.last), *sides[position + 1 :]))
            sides[position] = _Side(own.first, its.last, own.stride)
        return rest

    def _is_natural(self, form: Linear, known: Assumptions) -> bool:
        """Whether `form` is never negative. A counter is at worst one of its loop's limits."""
        for loop in reversed(self._loops):
            if known.bounds(form)[0] >= 0:
                return True
            if loop.counter and loop.lower and loop.upper:
                for atom in loop.counter.terms:
                    factor = form.terms.get(atom, 0)
                    worst = loop.lower if factor > 0 else loop.upper - 1
                    form = form.without(atom) + worst * factor
        return known.bounds(form)[0] >= 0
