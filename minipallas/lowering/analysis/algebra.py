"""Integer ops on `Linear` forms. What is no sum becomes an atom, the same one each time."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

from . import intervals
from .arithmetic import BOOL, IntType, truncated
from .assumptions import Assumptions
from .linear import Atom, Computed, Digit, Division, Linear

_ZERO, _ONE = Linear(0), Linear(1)


class Algebra:
    """Forms can be compared only if the same instance made them."""

    def __init__(self) -> None:
        self._atoms: dict[Hashable, Any] = {}

    def apply(self, name: str, args: Sequence[Linear], type_: IntType) -> Linear:
        """Applies one of `arithmetic.OPS`, other than a comparison."""
        if name == "clamp":
            low, x, high = args
            return self.apply("min", [self.apply("max", [x, low], type_), high], type_)
        if (exact := self._exact(name, args, type_)) is not None:
            return self.wrapped(exact, type_)
        if (name, type_) == ("and", BOOL) and _exclude_each_other(args):
            return _ZERO
        is_symmetric = name in ("mul", "and", "or", "xor", "max", "min")
        if is_symmetric and (name, tuple(args[::-1]), type_) in self._atoms:
            args = args[::-1]
        return self._computed(name, tuple(args), type_)

    def compare(self, name: str, x: Linear, y: Linear) -> Linear:
        """1 where the comparison holds, and otherwise 0."""
        if name in ("eq", "ne"):
            holds = self._is_zero(x - y)
        else:
            holds = self._is_negative(x - y if name in ("lt", "ge") else y - x)
        return _ONE - holds if name in ("ne", "ge", "le") else holds

    def wrapped(self, form: Linear, type_: IntType) -> Linear:
        """What becomes of `form` when it is stored in `type_`."""
        if type_.holds(form.bounds):
            return form
        least = type_.bounds[0]
        return self.divided(form - least, 1 << type_.bits)[1] + least

    def substituted(self, form: Linear, leaves: Mapping[Atom, Linear]) -> Linear:
        """`form` with other forms in place of some of its leaves."""
        new = dict(leaves)

        def rebuilt(old: Linear) -> Linear:
            parts = ((new.get(x) or Linear.of(x)) * factor for x, factor in old.terms.items())
            return sum(parts, Linear(old.constant))

        is_flat = not any(atom.args for atom in form.terms)
        for atom in () if is_flat else sorted(form.atoms(), key=lambda atom: atom.depth):
            if all(new.keys().isdisjoint(arg.terms) for arg in atom.args):
                continue
            args = [rebuilt(arg) for arg in atom.args]
            if isinstance(atom, Digit):
                quotient, remainder = self.divided(args[0], atom.division.divisor)
                new[atom] = quotient if atom.is_quotient else remainder
            elif isinstance(atom, Computed) and atom.name in ("lt", "eq"):
                new[atom] = self.compare(atom.name, *args)
            elif isinstance(atom, Computed):
                new[atom] = self.apply(atom.name, args, atom.type)
        return rebuilt(form)

    # Sums

    def _exact(self, name: str, args: Sequence[Linear], type_: IntType) -> Linear | None:
        """The op's result before it wraps around, if that is a sum."""
        x = args[0]
        if name == "select_n":
            return self._selected(x, args[1:])
        if name == "neg":
            return -x
        if name == "not":
            return -x - 1
        if len(args) == 1:
            return x if name == "abs" and x.bounds[0] >= 0 else None
        y = args[1]
        if name in ("add", "sub"):
            return x + y if name == "add" else x - y
        if name in ("max", "min"):
            low, high = (x - y).bounds
            if low < 0 < high:
                return None
            return x if (low >= 0) == (name == "max") else y
        if name in ("mul", "and", "or", "xor") and not x.terms:
            x, y = y, x
        return None if y.terms else self._with_constant(name, x, y.constant, type_)

    def _selected(self, which: Linear, cases: Sequence[Linear]) -> Linear | None:
        if not which.terms:
            return cases[min(max(which.constant, 0), len(cases) - 1)]
        if len(set(cases)) == 1:
            return cases[0]
        # Python's `x % n` is a `rem`, plus `n` just where that is negative.
        rem = cases[0].atom
        if not isinstance(rem, Computed) or rem.name != "rem" or len(cases) != 2:
            return None
        x, n = rem.args
        if n.terms or n.constant <= 0 or cases[1] != self.wrapped(cases[0] + n, rem.type):
            return None
        for bounds, chosen in (((-n.constant, -1), 1), ((0, n.constant), 0)):
            if not Assumptions({rem: bounds}).imply((which, chosen)):
                return None
        return self.divided(x, n.constant)[1]

    def _with_constant(self, name: str, x: Linear, number: int, type_: IntType) -> Linear | None:
        if name == "mul":
            return x * number
        if name == "xor" and number == type_.wrap(-1):
            return -x - 1
        if name in ("or", "xor"):
            return None if number else x
        if name == "and":
            for mask in (number, type_.unsigned(~number)):
                if mask >= 0 and not mask & (mask + 1):  # It keeps, or clears, just the low bits.
                    low = self.divided(x, mask + 1)[1]
                    return low if mask == number else x - low
            return None
        if name in ("div", "rem"):
            if number <= 0 or x.bounds[0] < 0:  # Then it may not round down.
                return None
            quotient, remainder = self.divided(x, number)
            return quotient if name == "div" else remainder
        if not 0 <= number < type_.bits:
            return None
        if name == "shift_left":
            return x * (1 << number)
        reading = IntType(type_.bits, signed=name == "shift_right_arithmetic")
        return self.divided(self.wrapped(x, reading), 1 << number)[0]

    # Atoms

    def _is_negative(self, form: Linear) -> Linear:
        if (opposite := self._atoms.get(("lt", (-form - 1, _ZERO), BOOL))) is not None:
            return _ONE - Linear.of(opposite)
        return self._computed("lt", (form, _ZERO), BOOL)

    def _is_zero(self, form: Linear) -> Linear:
        low, high = form.bounds
        if low == 0 or high == 0:  # Then `i == 0`, `i > 0` and `i < 1` share their atom.
            return self._is_negative((form if low == 0 else -form) - 1)
        is_reversed = ("eq", (-form, _ZERO), BOOL) in self._atoms
        return self._computed("eq", (-form if is_reversed else form, _ZERO), BOOL)

    def _computed(self, name: str, args: tuple[Linear, ...], type_: IntType) -> Linear:
        def make() -> Computed:
            bounds = intervals.transfer(name, [arg.bounds for arg in args], type_)
            return Computed(name, args, type_, bounds)

        return Linear.of(self._intern((name, args, type_), make))

    def divided(self, form: Linear, divisor: int) -> tuple[Linear, Linear]:
        """`divmod(form, divisor)`, for a positive divisor."""
        if not form.terms:
            return Linear(form.constant // divisor), Linear(form.constant % divisor)
        parts = {atom: truncated(factor, divisor) for atom, factor in form.terms.items()}
        whole = Linear(0, {atom: factor for atom, factor in parts.items() if factor})
        whole += (form - whole * divisor).bounds[0] // divisor
        rest = form - whole * divisor
        if rest.bounds[1] < divisor:
            return whole, rest
        division = self._intern((rest, divisor), lambda: Division(rest, divisor))
        return whole + Linear.of(division.quotient), Linear.of(division.remainder)

    def _intern(self, key: Hashable, make: Callable[[], Any]) -> Any:
        if key not in self._atoms:
            self._atoms[key] = make()
        return self._atoms[key]


def _exclude_each_other(tests: Sequence[Linear]) -> bool:
    """As the two comparisons do in the sign fix of a `//` whose operands are not negative."""
    atoms = (atom for test in tests for atom in test.terms)
    if any(isinstance(atom, Computed) and atom.name in ("and", "or") for atom in atoms):
        return False  # A long chain of them would be followed again at each link.
    return Assumptions().given((test, 1) for test in tests) is None
