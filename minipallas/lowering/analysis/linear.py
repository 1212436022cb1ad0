"""Integers as exact sums of atoms. No wrap-around is hidden in them: it shows as a remainder."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from ..ir import Bounds, Value
from .arithmetic import IntType, compute
from .intervals import scaled


class Atom:
    """An integer that is no sum of others.

    Attributes:
        args: what it is computed from.
        depth: how deeply such atoms nest in it.
        per_element: whether it differs between the elements of an array.
    """

    bounds: Bounds
    args: tuple[Linear, ...] = ()
    depth = 0
    per_element = False


@dataclasses.dataclass(frozen=True)
class Axis(Atom):
    """The index along an axis of the grid."""

    number: int
    bounds: Bounds = dataclasses.field(default=(0, 2**31 - 2), compare=False)


@dataclasses.dataclass(frozen=True)
class Lane(Atom):
    """An element's position along an axis of its array."""

    number: int
    bounds: Bounds
    per_element = True


class Opaque(Atom):
    """A value that is not looked into, such as data or a loop's counter."""

    def __init__(self, value: Value, bounds: Bounds) -> None:
        self.value, self.bounds, self.per_element = value, bounds, bool(value.ndim)


class Derived(Atom):
    """A function of other forms."""

    def __init__(self, args: tuple[Linear, ...], bounds: Bounds) -> None:
        atoms = [atom for arg in args for atom in arg.terms]
        self.args, self.bounds = args, bounds
        self.depth = 1 + max((atom.depth for atom in atoms), default=0)
        self.per_element = any(atom.per_element for atom in atoms)


class Computed(Derived):
    """`arithmetic.compute(name, args, type)`. A comparison is "lt" or "eq", and with 0."""

    def __init__(self, name: str, args: tuple[Linear, ...], type_: IntType, bounds: Bounds) -> None:
        super().__init__(args, bounds)
        self.name, self.type = name, type_


class Digit(Derived):
    """The quotient or the remainder of a `Division`."""

    def __init__(self, division: Division, bounds: Bounds) -> None:
        super().__init__((division.dividend,), bounds)
        self.division = division

    @property
    def is_quotient(self) -> bool:
        return self is self.division.quotient


class Division:
    """`dividend == divisor * quotient + remainder`, with a remainder from 0 to `divisor - 1`."""

    def __init__(self, dividend: Linear, divisor: int) -> None:
        self.dividend, self.divisor = dividend, divisor
        low, high = dividend.bounds
        self.quotient = Digit(self, (low // divisor, high // divisor))
        self.remainder = Digit(self, (0, divisor - 1))

    @property
    def identity(self) -> Linear:
        """A form that is always 0."""
        return self.dividend - Linear(0, {self.quotient: self.divisor, self.remainder: 1})


@dataclasses.dataclass(frozen=True)
class Linear:
    """`constant` plus a multiple of each atom. Equal forms have equal values."""

    constant: int = 0
    terms: Mapping[Atom, int] = dataclasses.field(default_factory=dict)

    @classmethod
    def of(cls, atom: Atom) -> Linear:
        low, high = atom.bounds
        return cls(low) if low == high else cls(0, {atom: 1})

    def __hash__(self) -> int:
        return self._hash if self.terms else self.constant

    @functools.cached_property
    def _hash(self) -> int:
        return hash((self.constant, frozenset(self.terms.items())))

    def __add__(self, other: Linear | int) -> Linear:
        if isinstance(other, int):
            return Linear(self.constant + other, self.terms) if other else self
        if not self.terms or not other.terms:
            return Linear(self.constant + other.constant, self.terms or other.terms)
        terms = dict(self.terms)
        for atom, factor in other.terms.items():
            terms[atom] = terms.get(atom, 0) + factor
        return Linear(self.constant + other.constant, {a: c for a, c in terms.items() if c})

    def __mul__(self, factor: int) -> Linear:
        if factor == 1:
            return self
        terms = {atom: c * factor for atom, c in self.terms.items() if factor}
        return Linear(self.constant * factor, terms)

    def __neg__(self) -> Linear:
        return self * -1

    def __sub__(self, other: Linear | int) -> Linear:
        return self + -other

    @property
    def atom(self) -> Atom | None:
        """The atom that it is, if it is nothing more."""
        is_single = not self.constant and list(self.terms.values()) == [1]
        return next(iter(self.terms)) if is_single else None

    def without(self, *atoms: Atom) -> Linear:
        return Linear(self.constant, {a: c for a, c in self.terms.items() if a not in atoms})

    @functools.cached_property
    def bounds(self) -> Bounds:
        low = high = self.constant
        for atom, factor in self.terms.items():
            least, greatest = scaled(atom.bounds, factor)
            low, high = low + least, high + greatest
        return low, high

    @property
    def per_element(self) -> bool:
        return any(atom.per_element for atom in self.terms)

    def atoms(self) -> Iterator[Atom]:
        """The atoms of the sum at any depth, each once."""
        pending, seen = list(self.terms), set(self.terms)
        while pending:
            yield (atom := pending.pop())
            inner = dict.fromkeys(x for arg in atom.args for x in arg.terms if x not in seen)
            seen.update(inner)
            pending += inner

    def leaves(self) -> list[Atom]:
        """The atoms that all the others are computed from."""
        return [atom for atom in self.atoms() if not atom.args]


def evaluate(form: Linear, values: dict[Atom, Any]) -> Any:
    """`form`, given an int or an array for each of its leaves. Other atoms join `values`."""
    reach = abs(form.constant) + sum(
        abs(factor) * max(map(abs, atom.bounds)) for atom, factor in form.terms.items()
    )
    total: Any = form.constant
    for atom, factor in form.terms.items():
        if atom not in values:
            values[atom] = _evaluate_atom(atom, values)
        total = total + _exact(values[atom], reach >= 2**62) * factor
    return total


def _exact(x: Any, unbounded: bool) -> Any:
    """An array as one of Python ints if it must be `unbounded`, and otherwise of int64s."""
    return x.astype(object if unbounded else np.int64) if isinstance(x, np.ndarray) else x


def _evaluate_atom(atom: Atom, values: dict[Atom, Any]) -> Any:
    args = [evaluate(arg, values) for arg in atom.args]
    if isinstance(atom, Digit):
        divisor = atom.division.divisor
        dividend = _exact(args[0], True) if divisor >= 2**62 else args[0]
        return dividend // divisor if atom.is_quotient else dividend % divisor
    assert isinstance(atom, Computed)
    if atom.type.bits > 32:
        args = [_exact(arg, True) for arg in args]
    return compute(atom.name, args, atom.type)
