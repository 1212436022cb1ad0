"""Bounds on forms where some conditions are known to hold."""

from __future__ import annotations

from collections.abc import Iterable

from ..ir import Bounds
from . import intervals
from .arithmetic import BOOL
from .linear import Atom, Computed, Digit, Linear

# A form, and the value that it has.
Condition = tuple[Linear, int]


class Assumptions:
    """Narrower bounds for some atoms. An instance does not change.

    Attributes:
        sums: bounds on sums of several atoms, where those of the atoms alone say less.
    """

    def __init__(self, known: dict[Atom, Bounds] | None = None) -> None:
        self.sums: dict[Linear, Bounds] = {}
        self._known = known or {}
        self._found: dict[Atom, Bounds] = {}

    def given(self, conditions: Iterable[Condition]) -> Assumptions | None:
        """The assumptions with `conditions` added, or None if they are proved contradictory."""
        narrowed = Assumptions(dict(self._known))
        narrowed.sums = dict(self.sums)
        holds = all(narrowed._narrow(form, (value, value)) for form, value in conditions)
        return narrowed if holds else None

    def imply(self, condition: Condition) -> bool:
        form, value = condition
        return self.bounds(form) == (value, value)

    def bounds(self, form: Linear) -> Bounds:
        if not self._known:
            return form.bounds
        low = high = form.constant
        for atom, factor in form.terms.items():
            ends = intervals.scaled(self.of(atom), factor)
            low, high = low + ends[0], high + ends[1]
        return low, high

    def of(self, atom: Atom) -> Bounds:
        if atom not in self._found:
            own = self._known.get(atom, atom.bounds)
            both = intervals.intersection(own, self._from_args(atom))
            # If that is empty the assumptions never hold, and any answer is true.
            self._found[atom] = both if both[0] <= both[1] else own
        return self._found[atom]

    def _from_args(self, atom: Atom) -> Bounds:
        if isinstance(atom, Computed):
            return intervals.transfer(atom.name, list(map(self.bounds, atom.args)), atom.type)
        if isinstance(atom, Digit):
            divisor = atom.division.divisor
            (first, low), (last, high) = (divmod(x, divisor) for x in self.bounds(atom.args[0]))
            if atom.is_quotient:
                return first, last
            if first == last:
                return low, high
        return atom.bounds

    def _narrow(self, form: Linear, wanted: Bounds) -> bool:
        """Notes that `form` is within `wanted`, and returns whether it can be."""
        low, high = intervals.intersection(self.bounds(form), wanted)
        if low > high:
            return False
        for atom, factor in form.terms.items():
            rest, before = self.bounds(form.without(atom)), self.of(atom)
            allowed = intervals.unscaled((low - rest[1], high - rest[0]), factor)
            after = intervals.intersection(before, allowed)
            if after[0] > after[1]:
                return False
            if after != before:
                self._known[atom] = after
                self._found = {x: b for x, b in self._found.items() if x.depth <= atom.depth}
                self._found[atom] = after
                if not all(self._narrow(*each) for each in self._consequences(atom, after)):
                    return False
        if len(form.terms) > 1 and self.bounds(form) != (low, high):
            key, ends = form - form.constant, (low - form.constant, high - form.constant)
            self.sums[key] = ends = intervals.intersection(self.sums.get(key, ends), ends)
            return ends[0] <= ends[1]
        return True

    def _consequences(self, atom: Atom, bounds: Bounds) -> list[tuple[Linear, Bounds]]:
        """What the bounds of `atom` say about its arguments."""
        if isinstance(atom, Digit) and atom.is_quotient:
            low, high = intervals.scaled(bounds, atom.division.divisor)
            return [(atom.args[0], (low, high + atom.division.divisor - 1))]
        if not isinstance(atom, Computed):
            return []
        x = atom.args[0]
        low, high = self.bounds(x)
        if atom.name == "sign":
            least, greatest = bounds
            return [(x, (low if least < 0 else least, high if greatest > 0 else greatest))]
        if atom.type != BOOL:
            return []
        is_true = bool(bounds[0])
        if atom.name == "lt":
            return [(x, (low, -1) if is_true else (0, high))]
        if atom.name == "eq":
            return [(x, (0, 0) if is_true else (low or 1, high or -1))]
        if atom.name == ("and" if is_true else "or"):
            return [(arg, bounds) for arg in atom.args]
        return []
