"""Proves that two footprints are apart, or else how far apart the steps are at which they meet.

They meet only where a linear equation holds in each dimension. Its unknowns are bounded, and most
are the difference between the values that an atom has at the two footprints.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

from ..ir import Bounds, Op
from . import intervals
from .assumptions import Assumptions
from .footprints import Footprint, Footprints, Span
from .linear import Atom, Derived, Digit, Linear
from .variation import Causes

# Callers compare no more pairs of accesses than this, and assume the worst beyond it.
MOST_PAIRS = 4096
_MOST_ITERATIONS = 8


def step_distances(footprints: Footprints, a: Footprint, b: Footprint) -> list[Bounds] | None:
    """For each axis, bounds on b's index less a's where both touch one element. None if never."""
    axes = [footprints.forms.axis(number) for number in range(len(footprints.kernel.grid))]

    def is_unchanged(causes: Causes) -> bool:
        return all(isinstance(x, int) and system.distance(axes[x]) == (0, 0) for x in causes)

    if _are_plainly_apart(a, b):
        return None
    system = _System(footprints, a, b, is_unchanged)
    return list(map(system.distance, axes)) if system.may_hold() else None


def may_follow(footprints: Footprints, a: Footprint, b: Footprint) -> bool:
    """Whether `b` may touch what `a` touched at an earlier step."""
    for low, high in step_distances(footprints, a, b) or ():
        if high > 0:
            return True
        if not low <= 0 <= high:
            break
    return False


def may_meet(footprints: Footprints, a: Footprint, b: Footprint, loop: Op | None = None) -> bool:
    """Whether both may touch one element in one step, and in the same iteration of every loop.

    With `loop`, `b` is in a later iteration of that one, and in any iteration of those inside it.
    """
    if _are_plainly_apart(a, b):
        return False
    moving: set[Op] = set()
    for each in (a, b):
        around = [x.op for x in each.place.loops]
        moving.update(around[around.index(loop) :] if loop else ())
    steady = [
        (form, value)
        for form, value in (*a.place.conditions, *b.place.conditions)
        if not form.per_element and moving.isdisjoint(footprints.variation.of_form(form))
    ]
    if Assumptions().given(steady) is None:
        return False
    system = _System(footprints, a, b, moving.isdisjoint)
    for counter in (x.counter for x in a.place.loops if x.op is loop and x.counter):
        if (atom := counter.value.atom) is None:
            return False
        system.learn(atom, (1, atom.bounds[1] - atom.bounds[0]))
    return system.may_hold()


def may_come_after(footprints: Footprints, a: Footprint, b: Footprint) -> bool:
    """Whether `b` may touch what `a` touched earlier in the same step."""
    if a.position < b.position and may_meet(footprints, a, b):
        return True
    shared = (x.op for x, y in zip(a.place.loops, b.place.loops) if x.op is y.op)
    return any(may_meet(footprints, a, b, loop) for loop in shared)


def _are_plainly_apart(a: Footprint, b: Footprint) -> bool:
    common = (intervals.intersection(x.bounds, y.bounds) for x, y in zip(a.spans, b.spans))
    return any(low > high for low, high in common) or not (a.assumptions and b.assumptions)


class _Term(NamedTuple):
    """`factor` times an unknown. That is the distance between two values of `atom`, if given."""

    factor: int
    bounds: Bounds
    atom: Atom | None = None


class _System:
    """`is_unchanged` says whether a value with the given causes is equal at the two footprints."""

    def __init__(
        self,
        footprints: Footprints,
        a: Footprint,
        b: Footprint,
        is_unchanged: Callable[[Causes], bool],
    ) -> None:
        self._footprints, self._is_unchanged = footprints, is_unchanged
        self._at = a.assumptions or Assumptions(), b.assumptions or Assumptions()
        self._distances: dict[Atom, Bounds] = {}
        pairs = dict.fromkeys([*zip(a.spans, b.spans), *zip(a.block, b.block)])
        atoms = dict.fromkeys(x for pair in pairs for span in pair for x in span.start.atoms())
        divisions = dict.fromkeys(atom.division for atom in atoms if isinstance(atom, Digit))
        # The two spans of each pair share a position.
        self._equations: list[tuple[Span, ...]] = [
            *pairs,
            *((Span(x.identity, 1),) * 2 for x in divisions),
        ]
        first, second = (assumptions.sums for assumptions in self._at)
        for total in filter(second.__contains__, first):
            self._name_sum(total, intervals.union(first[total], second[total]))

    def _name_sum(self, total: Linear, bounds: Bounds) -> None:
        """Makes one unknown of a sum that a mask keeps within `bounds`, such as a tile's column."""
        zero = Linear(0, {Derived((total,), bounds): 1}) - total
        atom, unit = next(iter(total.terms.items()))
        named = []
        for a, b in self._equations:
            times = a.start.terms.get(atom, 0) // unit
            starts = [span.start + zero * times for span in (a, b)]
            if times and all(total.terms.keys().isdisjoint(start.terms) for start in starts):
                named.append(tuple(Span(x, y.count, y.stride) for x, y in zip(starts, (a, b))))
        if named:
            self._equations += [*named, (Span(zero, 1), Span(zero, 1))]

    def distance(self, atom: Atom) -> Bounds:
        if atom not in self._distances:
            first, second = (assumptions.of(atom) for assumptions in self._at)
            self._distances[atom] = second[0] - first[1], second[1] - first[0]
        return self._distances[atom]

    def learn(self, atom: Atom, bounds: Bounds) -> None:
        self._distances[atom] = intervals.intersection(self.distance(atom), bounds)

    def may_hold(self) -> bool:
        for _ in range(_MOST_ITERATIONS):
            before = dict(self._distances)
            if not all(self._solve(*self._equation(*pair)) for pair in self._equations):
                return False
            if self._distances == before:
                break
        return all(low <= high for low, high in self._distances.values())

    def _equation(self, a: Span, b: Span) -> tuple[list[_Term], int]:
        """Terms and a constant whose sum is a position in `b` less one in `a`."""
        terms = [_Term(b.stride, (0, b.count - 1)), _Term(-a.stride, (0, a.count - 1))]
        for atom in {**a.start.terms, **b.start.terms}:
            first, second = a.start.terms.get(atom, 0), b.start.terms.get(atom, 0)
            is_shared = first and second and not atom.per_element
            if is_shared and self._is_unchanged(self._footprints.variation.of_atom(atom)):
                self.learn(atom, (0, 0))
            low, high = self.distance(atom)
            if first == second or (first and second and low == high):
                terms += [
                    _Term(second, (low, high), atom),
                    _Term(second - first, self._at[0].of(atom)),
                ]
            else:
                terms += [_Term(second, self._at[1].of(atom)), _Term(-first, self._at[0].of(atom))]
        constant = b.start.constant - a.start.constant
        constant += sum(x.factor * x.bounds[0] for x in terms if x.bounds[0] == x.bounds[1])
        unknown = [x for x in terms if x.factor and x.bounds[0] != x.bounds[1]]
        return sorted(unknown, key=lambda x: -abs(x.factor)), constant

    def _solve(self, terms: list[_Term], constant: int) -> bool:
        """Whether the sum can be 0. Learns what that would mean for the distances."""
        if any(low > high for _, (low, high), _ in terms):
            return False
        if not terms:
            return constant == 0
        # The larger terms add up to a multiple of `unit`. If only one multiple will do, the
        # equation falls into two, as a number falls into its digits.
        unit = 0
        for count, term in enumerate(terms, 1):
            unit = math.gcd(unit, term.factor)
            wanted = intervals.scaled(_sum(terms[count:], constant), -1)
            possible = intervals.intersection(_sum(terms[:count]), wanted)
            low, high = intervals.unscaled(possible, unit)
            if low > high:
                return False
            if low == high and count < len(terms):
                larger, smaller, total = terms[:count], terms[count:], low * unit
                return self._solve(larger, -total) and self._solve(smaller, constant + total)
        for position, term in enumerate(terms):
            if term.atom is not None:
                rest = _sum(terms[:position] + terms[position + 1 :], constant)
                self.learn(term.atom, intervals.unscaled(rest, -term.factor))
        return True


def _sum(terms: list[_Term], constant: int = 0) -> Bounds:
    ends = [intervals.scaled(term.bounds, term.factor) for term in terms]
    return constant + sum(low for low, _ in ends), constant + sum(high for _, high in ends)
