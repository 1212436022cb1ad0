"""Proves that all which a read touches has certainly been written, and how recently.

A *run* is the steps that differ only along some of the last axes of the grid. Those steps follow
one another. With no such axes, a run is one step.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ..ir import Bounds, Value
from .assumptions import Assumptions, Condition
from .footprints import Footprint, Footprints, Loop, Span, without_repeats
from .linear import Atom, Linear

# Limits on the search. Past them, nothing is proved.
_MOST_PIECES, _MOST_CASES, _MOST_NESTED_CASES = 512, 8, 4


class _Side(NamedTuple):
    """Every `stride`th position from `first`, up to `last`."""

    first: Linear
    last: Linear
    stride: int = 1


_Box = tuple[_Side, ...]


@dataclasses.dataclass(frozen=True)
class _Write:
    """A box of a ref that is certainly written where `conditions` hold."""

    box: _Box
    conditions: tuple[Condition, ...]

    @property
    def forms(self) -> list[Linear]:
        ends = [end for side in self.box for end in (side.first, side.last)]
        return ends + [form for form, _ in self.conditions]


def is_written_first(footprints: Footprints, read: Footprint, axes: Sequence[int] = ()) -> bool:
    """Whether `read` sees only what was written earlier in its own run along `axes`."""
    at_start = [(Linear.of(footprints.forms.axis(axis)), 0) for axis in axes]
    earlier = [x for x in footprints.first_writes(read.ref) if x.position < read.position]
    proof = _Proof(footprints, read, earlier, read.place.loops)
    if not proof.covers(_box(read.local), [*read.place.conditions, *at_start]):
        return False
    return not axes or _is_written_at(footprints, read, axes, at_start)


def reads_only_what_it_wrote(footprints: Footprints, ref: Value, axes: Sequence[int]) -> bool:
    """Whether each read of `ref` sees only what its own step, or its run along `axes`, wrote."""
    reads = without_repeats([use for use in footprints.through(ref) if use.reads])
    return all(
        is_written_first(footprints, read) or is_written_first(footprints, read, axes)
        for read in reads
    )


def is_filled(footprints: Footprints, block: Footprint, axes: Sequence[int]) -> bool:
    """Whether the first or the last step of each run along `axes` writes all of `block`."""
    atoms = [footprints.forms.axis(axis) for axis in axes]
    ends = [[(Linear.of(atom), 0) for atom in atoms]]
    if atoms and all(footprints.kernel.grid[axis].size is not None for axis in axes):
        ends.append([(Linear.of(atom), atom.bounds[1]) for atom in atoms])
    return any(_is_written_at(footprints, block, axes, end) for end in ends)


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
    writes = footprints.first_writes(read.ref)
    return _Proof(footprints, read, writes, ()).covers(box, conditions + step)


def _box(spans: Sequence[Span]) -> _Box:
    return tuple(_Side(x.start, x.start + (x.extent - 1), x.stride) for x in spans)


def _hull(side: _Side, known: Assumptions) -> _Side:
    return _Side(Linear(known.bounds(side.first)[0]), Linear(known.bounds(side.last)[1]))


def _extents(box: _Box, known: Assumptions) -> list[Bounds]:
    return [(known.bounds(side.first)[0], known.bounds(side.last)[1]) for side in box]


def _may_overlap(a: Sequence[Bounds], b: Sequence[Bounds]) -> bool:
    return all(x[0] <= y[1] and y[0] <= x[1] for x, y in zip(a, b))


def _interleaved_parts(box: _Box, others: Sequence[_Box]) -> list[_Box] | None:
    """`box`, taken apart along one side into as many parts as the stride of one of `others`."""
    for other in others:
        for position, (own, its) in enumerate(zip(box, other)):
            if own.stride == 1 < its.stride <= _MOST_CASES:
                count = min(its.stride, (own.last - own.first).bounds[1] + 1)
                sides = (_Side(own.first + n, own.last, its.stride) for n in range(count))
                return [_with_side(box, position, side) for side in sides]
    return None


def _with_side(box: _Box, position: int, side: _Side) -> _Box:
    return (*box[:position], side, *box[position + 1 :])


class _Proof:
    """Holds boxes of `read`'s ref against `writes`. It is in one iteration of each of `loops`."""

    def __init__(
        self,
        footprints: Footprints,
        read: Footprint,
        writes: Sequence[Footprint],
        loops: Sequence[Loop],
    ) -> None:
        self._footprints, self._loops = footprints, loops
        self._sizes = [span.count for span in read.block]
        near = (x for x in writes if _may_overlap(x.local_bounds, read.local_bounds))
        self._writes = [certain for write in near for certain in self._certain(write)]

    def covers(self, box: _Box, conditions: Sequence[Condition]) -> bool:
        return self._in_every_case(box, Assumptions().given(conditions), _MOST_NESTED_CASES)

    # What a write has certainly written

    def _certain(self, write: Footprint) -> Iterator[_Write]:
        one_iteration = _Write(_box(write.local), write.place.conditions)
        if any(form.per_element for form in one_iteration.forms):
            return
        finished = [loop for loop in write.place.loops if loop not in self._loops]
        every_iteration: _Write | None = one_iteration
        for loop in reversed(finished):
            every_iteration = every_iteration and self._swept(every_iteration, loop)
        if every_iteration:
            yield every_iteration
        running = [loop for loop in self._loops if loop not in write.place.loops]
        if finished and (matching := self._in_matching_iteration(one_iteration, finished, running)):
            yield matching

    def _changes(self, forms: Sequence[Linear], loop: Loop) -> bool:
        return any(loop.op in self._footprints.variation.of_form(form) for form in forms)

    def _swept(self, write: _Write, loop: Loop) -> _Write | None:
        """All that the iterations of a loop write, if each one's box adjoins the one before."""
        if loop.counter is None or self._changes([form for form, _ in write.conditions], loop):
            return None
        moving = [i for i, x in enumerate(write.box) if self._changes([x.first, x.last], loop)]
        if not moving:
            return write
        (first, last, stride), (counter, lower, upper) = write.box[moving[0]], loop.counter
        if len(moving) > 1 or stride != 1 or counter.atom is None:
            return None
        step = first.terms.get(counter.atom, 0)
        first, last = first - counter * step, last - counter * step
        if self._changes([first, last], loop) or (last - first).bounds[0] + 1 < abs(step):
            return None
        low, high = (lower, upper - 1) if step > 0 else (upper - 1, lower)
        side = _Side(first + low * step, last + high * step)
        return _Write(_with_side(write.box, moving[0], side), write.conditions)

    def _in_matching_iteration(
        self, write: _Write, finished: Sequence[Loop], running: Sequence[Loop]
    ) -> _Write | None:
        """What it wrote when its counters were as the read's are, if their limits are the same."""
        counters: dict[Atom, Linear] = {}

        def renamed(form: Linear) -> Linear:
            return self._footprints.forms.substituted(form, counters)

        if len(finished) > len(running):
            return None
        for old, new in ((a.counter, b.counter) for a, b in zip(finished, running)):
            if not (old and new) or (renamed(old.lower), renamed(old.upper)) != new[1:]:
                return None
            counters |= dict.fromkeys(old.value.terms, new.value)
        box = tuple(_Side(renamed(x.first), renamed(x.last), x.stride) for x in write.box)
        matching = _Write(box, tuple((renamed(form), value) for form, value in write.conditions))
        return None if any(self._changes(matching.forms, x) for x in finished) else matching

    # Whether those boxes hold another

    def _in_every_case(self, box: _Box, known: Assumptions | None, depth: int) -> bool:
        """Splits on the conditions of the writes, up to `depth` times."""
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
        pieces, placed = [box], [(x, _extents(x, known)) for x in reversed(boxes)]
        for _ in range(_MOST_PIECES):
            if not pieces:
                return True
            piece = pieces.pop()
            corner = [known.bounds(side.first) for side in piece]
            near = [other for other, extents in placed if _may_overlap(extents, corner)]
            rests = [x for other in near if (x := self._without(piece, other, known)) is not None]
            rest = min(rests, key=len) if rests else _interleaved_parts(piece, near)
            if rest is None:
                return False
            pieces += rest
        return False

    def _without(self, box: _Box, other: _Box, known: Assumptions) -> list[_Box] | None:
        """Boxes that hold the rest of `box`, if `other` holds its first corner."""
        rest = []
        for position, (own, its, size) in enumerate(zip(box, other, self._sizes)):
            gap = own.first - its.first
            steps = [gap.constant, *gap.terms.values(), 0 if own.first == own.last else own.stride]
            if any(step % its.stride for step in steps):
                return None
            # Nothing outside the ref is touched, so a box that reaches an edge has no limit there.
            if not (self._is_natural(gap, known) or self._is_natural(-its.first, known)):
                return None
            reach = its.last + (its.stride - 1)
            if any(self._is_natural(reach - end, known) for end in (own.last, size - 1)):
                continue
            if its.stride > 1 or not self._is_natural(its.last - own.first, known):
                return None
            rest.append(_with_side(box, position, _Side(its.last + 1, own.last)))
            box = _with_side(box, position, _Side(own.first, its.last, own.stride))
        return rest

    def _is_natural(self, form: Linear, known: Assumptions) -> bool:
        """Whether `form` is never negative. A counter is at worst one of its loop's limits."""
        for counter in (loop.counter for loop in reversed(self._loops)):
            if known.bounds(form)[0] >= 0:
                return True
            if counter and (atom := counter.value.atom):
                factor = form.terms.get(atom, 0)
                worst = counter.lower if factor > 0 else counter.upper - 1
                form = form.without(atom) + worst * factor
        return known.bounds(form)[0] >= 0
