"""Says how values depend on running maxima and sums, in exact arithmetic.

A value is *free* if it does not depend on them. Otherwise it must be a free value plus multiples of
maxima, as `s - m` is, or a sum of products, as `l * exp(m - n) + exp(s - n).sum()` is.
"""

from __future__ import annotations

import enum
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ....core.dtypes import has_tangent
from ....lowering.ir import (
    BroadcastOp,
    ConvertOp,
    DotOp,
    Op,
    ReshapeOp,
    SelectOp,
    SliceOp,
    TileOp,
    TransposeOp,
    Value,
)
from ..padding.axes import followed_axes

_MOST_TERMS = 16
# Constants such as log(2) have been rounded, so exponents that are this close cancel.
_TOLERANCE = 1e-6
_LOG_OF_BASE = {"exp": 1.0, "exp2": math.log(2), "log": 1.0, "log2": math.log(2)}
# For comparisons with 0 of what is never negative: whether each is true at 0.
_TESTS_FOR_ZERO = {"eq": True, "le": True, "ne": False, "gt": False}


class NotRescaled(Exception):
    """The kernel is not proved to be of the kind that is looked for."""


class Symbol(NamedTuple):
    """What a scratch ref holds at one moment. For a maximum `m`, it stands for `exp(m)`.

    Attributes:
        axes: for each dimension of the ref that is longer than 1, the axis along which it lies.
    """

    ref: Value
    version: object
    axes: tuple[int, ...]


# A product of symbols, as the exponent of each.
Powers = Mapping[Symbol, float]


class Factor(enum.IntEnum):
    """What is known of the free factor of a term."""

    ANY = 0
    POSITIVE = 1
    ONE = 2


class Term(NamedTuple):
    powers: Powers
    factor: Factor


class Sum(NamedTuple):
    terms: tuple[Term, ...]


class Logarithm(NamedTuple):
    """The logarithm of a product, plus a free value unless it `is_bare`."""

    powers: Powers
    is_bare: bool


class ZeroTest(NamedTuple):
    """A bool that is `when_zero` just where the sum in `ref` is 0."""

    ref: Value
    when_zero: bool


Scale = Sum | Logarithm | ZeroTest


def long_axes(value: Value) -> tuple[int, ...]:
    return tuple(axis for axis, size in enumerate(value.shape) if size != 1)


def product(a: Powers, b: Powers, exponent: float = 1) -> dict[Symbol, float]:
    """`a * b ** exponent`."""
    pairs = {x: (a.get(x, 0.0), -exponent * b.get(x, 0.0)) for x in {**a, **b}}
    return {x: p - q for x, (p, q) in pairs.items() if not math.isclose(p, q, rel_tol=_TOLERANCE)}


def require(condition: object) -> None:
    if not condition:
        raise NotRescaled


class Scales:
    """The scales of a kernel's values. A value that has none is free.

    Attributes:
        origins: for each value that is just what a ref of sums holds, that ref.
        testable: those of them that may be compared with 0: a final sum, or one that has just
            gained a term. The final sum then gives the same answer.
        guarded: the refs whose sums are so compared. All their terms must be positive, so that
            such a sum is 0 only if it has none.
    """

    def __init__(self) -> None:
        self.found: dict[Value, Scale] = {}
        self.origins: dict[Value, Value] = {}
        self.testable: set[Value] = set()
        self.guarded: set[Value] = set()

    def follow(self, op: Op) -> None:
        """Finds the scale of what an op on values gives, or raises `NotRescaled`."""
        if not any(x in self.found for x in op.operands):
            return
        require(len(op.results) == 1)
        scale = self._scale(op)
        if isinstance(scale, Sum):
            require(len(scale.terms) <= _MOST_TERMS)
            if not any(term.powers for term in scale.terms):
                return
        if not isinstance(scale, Logarithm) or scale.powers:
            self.found[op.result] = scale

    def terms(self, value: Value) -> tuple[Term, ...]:
        if (scale := self.found.get(value)) is None:
            number = value.constant
            if number is not None and number == 0:
                return ()
            return (Term({}, Factor.ONE if number is not None and number == 1 else Factor.ANY),)
        if not isinstance(scale, Sum):
            raise NotRescaled
        return scale.terms

    def _scale(self, op: Op) -> Scale:
        if isinstance(op, BroadcastOp | ReshapeOp | SliceOp | TileOp | TransposeOp):
            if op.operand in self.origins:
                self.origins[op.result] = self.origins[op.operand]
            if op.operand in self.testable:
                self.testable.add(op.result)
            return _moved(self.found[op.operand], followed_axes(op)[0])
        if op.name in _TESTS_FOR_ZERO:
            require(op.lhs in self.testable and op.rhs.constant == 0)
            return ZeroTest(self.origins[op.lhs], _TESTS_FOR_ZERO[op.name])
        require(has_tangent(op.result) and op.result.dtype.kind != "c")
        if isinstance(op, SelectOp):
            return self._of_select(op)
        if any(isinstance(self.found.get(x), Logarithm) for x in op.operands):
            return self._of_logarithms(op)
        return self._of_sums(op)

    def _of_select(self, op: SelectOp) -> Scale:
        require(len(op.cases) == 2)
        if isinstance(test := self.found.get(op.which), ZeroTest):
            otherwise, at_zero = op.cases if test.when_zero else op.cases[::-1]
            require(at_zero.constant is not None and otherwise in self.found)
            self.guarded.add(test.ref)
            return self.found[otherwise]
        require(test is None and not all(map(self.terms, op.cases)))
        return self._with_any_factor([term for case in op.cases for term in self.terms(case)])

    def _of_logarithms(self, op: Op) -> Scale:
        scales = [self.found.get(x, Logarithm({}, is_bare=False)) for x in op.operands]
        first, *others = (scale for scale in scales if isinstance(scale, Logarithm))
        require(len(others) == len(scales) - 1)
        if op.name in ("add", "sub"):
            powers = product(first.powers, others[0].powers, 1 if op.name == "add" else -1)
            return Logarithm(powers, first.is_bare and others[0].is_bare)
        if op.name in ("exp", "exp2"):
            powers = product({}, first.powers, _LOG_OF_BASE[op.name])
            return Sum((Term(powers, Factor.ONE if first.is_bare else Factor.POSITIVE),))
        if isinstance(op, ConvertOp):  # To round a maximum would change its exponential too much.
            require(not first.is_bare or op.result.dtype.itemsize > op.operand.dtype.itemsize)
            return first
        require(op.name in ("mul", "div"))
        is_swapped = op.name == "mul" and op.lhs not in self.found
        scale, number = (others[0], op.lhs.constant) if is_swapped else (first, op.rhs.constant)
        require(number is not None and 0 < abs(float(number)) < math.inf)
        exponent = float(number) if op.name == "mul" else 1 / float(number)
        return scale._replace(powers=product({}, scale.powers, exponent))

    def _of_sums(self, op: Op) -> Scale:
        terms = self.terms(op.operand)
        if isinstance(op, ConvertOp):
            return Sum(terms)
        if op.name == "add":
            return Sum(terms + self.terms(op.rhs))
        if op.name == "sub":
            return Sum(terms + self._with_any_factor(self.terms(op.rhs)).terms)
        if op.name in ("mul", "div"):
            others, exponent = self.terms(op.rhs), 1 if op.name == "mul" else -1
            require(exponent == 1 or len(others) == 1)
            pairs = ((a, b) for a in terms for b in others)
            found = (Term(product(a[0], b[0], exponent), min(a[1], b[1])) for a, b in pairs)
            return Sum(tuple(found))
        if op.name == "reduce_sum":
            summed = Sum(tuple(Term(x.powers, min(x.factor, Factor.POSITIVE)) for x in terms))
            return _moved(summed, followed_axes(op)[0])
        if isinstance(op, DotOp):
            require(op.lhs not in self.found or op.rhs not in self.found)
            side = int(op.rhs in self.found)
            scaled = self._with_any_factor(self.terms(op.rhs) if side else terms)
            return _moved(scaled, followed_axes(op)[side])
        require(len(terms) == 1 and op.name in ("reciprocal", "log", "log2"))
        if op.name == "reciprocal":
            return Sum((Term(product({}, terms[0].powers, -1), terms[0].factor),))
        return Logarithm(product({}, terms[0].powers, 1 / _LOG_OF_BASE[op.name]), is_bare=False)

    def _with_any_factor(self, terms: Sequence[Term]) -> Sum:
        return Sum(tuple(Term(term.powers, Factor.ANY) for term in terms))


def _moved(scale: Scale, places: Sequence[int | None]) -> Scale:
    """The scale of an op's result, given where the axes of its operand go. None may be mixed."""

    def moved(powers: Powers) -> Powers:
        found = {}
        for symbol, exponent in powers.items():
            axes = tuple(x for axis in symbol.axes if (x := places[axis]) is not None)
            require(len(axes) == len(symbol.axes))
            found[symbol._replace(axes=axes)] = exponent
        return found

    if isinstance(scale, Sum):
        return Sum(tuple(Term(moved(term.powers), term.factor) for term in scale.terms))
    return scale._replace(powers=moved(scale.powers)) if isinstance(scale, Logarithm) else scale
