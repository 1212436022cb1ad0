"""Indices as linear functions of the grid position, which is what proves programs independent."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from jax import lax

from ..lowering.importer.values import grid_query
from ..lowering.ir import Bounds, Value
from ..lowering.ir.indexing import Dim, Gather, Point, Range
from ..lowering.ranges import bounds_of
from ..lowering.rewriter import Rewriter

# Longer chains of arithmetic are not followed.
_DEEPEST = 12


@dataclasses.dataclass(frozen=True)
class Axis:
    """The index along an axis of the grid."""

    number: int


@dataclasses.dataclass(frozen=True)
class Lane:
    """The position along an axis of an index array."""

    number: int


@dataclasses.dataclass(frozen=True)
class Affine:
    """`constant` plus a multiple of each atom: an `Axis`, a `Lane` or an unanalysed value."""

    constant: int = 0
    terms: Mapping[Any, int] = dataclasses.field(default_factory=dict)

    def __add__(self, other: Affine | int) -> Affine:
        other = Affine(other) if isinstance(other, int) else other
        atoms = {**self.terms, **other.terms}
        sums = {atom: self.terms.get(atom, 0) + other.terms.get(atom, 0) for atom in atoms}
        return Affine(self.constant + other.constant, {a: c for a, c in sums.items() if c})

    def __mul__(self, factor: int) -> Affine:
        terms = {atom: c * factor for atom, c in self.terms.items() if factor}
        return Affine(self.constant * factor, terms)

    def __sub__(self, other: Affine | int) -> Affine:
        return self + other * -1

    def without(self, atom: Any) -> Affine:
        return Affine(self.constant, {a: c for a, c in self.terms.items() if a != atom})

    def bounds(self, grid: Sequence[int | None]) -> Bounds:
        low = high = float(self.constant)
        for atom, factor in self.terms.items():
            if isinstance(atom, Axis):
                ends: Bounds = 0, (grid[atom.number] or np.inf) - 1
            else:
                ends = bounds_of(atom)
            low += min(end * factor for end in ends)
            high += max(end * factor for end in ends)
        return low, high

    def build(self, rewriter: Rewriter, dtype: Any) -> int | Value:
        """Appends the ops that compute this. Its values must already have been rewritten."""
        if not self.terms:
            return self.constant
        total = rewriter.constant(self.constant, dtype)
        for atom, factor in self.terms.items():
            if isinstance(atom, Axis):
                value = grid_query(rewriter, "program_id", atom.number)
            else:
                (value,) = rewriter.lookup([atom])
            term = rewriter.apply(lax.mul, rewriter.convert(value, dtype), factor)
            total = rewriter.apply(lax.add, total, term)
        return total


def affine(value: int | Value, depth: int = _DEEPEST) -> Affine:
    """The form of an integer scalar or array. An array that has none is its own atom."""
    if isinstance(value, int):
        return Affine(value)
    if value.constant is not None:
        return Affine(int(value.constant))
    found = _of_op(value, depth - 1) if depth and value.producer is not None else None
    return Affine(0, {value: 1}) if found is None else found


def _of_op(value: Value, depth: int) -> Affine | None:
    op = value.producer
    assert op is not None
    if op.name == "program_id":
        return Affine(0, {Axis(op.params["axis"]): 1})
    if op.name == "iota":
        return Affine(0, {Lane(op.params["dimension"]): 1})
    # Without bounds the arithmetic may have wrapped around, and is then not linear.
    if value.bounds is None or any(x.dtype.kind not in "iu" for x in op.operands):
        return None
    if op.name in ("convert_element_type", "multiple_of"):
        return affine(op.operands[0], depth)
    if op.name in ("add", "sub", "mul"):
        left, right = (affine(operand, depth) for operand in op.operands)
        if op.name != "mul":
            return left + right if op.name == "add" else left - right
        if left.terms and right.terms:
            return None
        return left * right.constant if left.terms else right * left.constant
    if op.name in ("broadcast_in_dim", "reshape"):
        return _with_moved_lanes(op, affine(op.operands[0], depth))
    return None


def _with_moved_lanes(op: Any, form: Affine) -> Affine | None:
    source, result = op.operands[0].shape, op.result.shape
    if any(isinstance(atom, Value) and atom.ndim for atom in form.terms):
        return None
    if op.name == "broadcast_in_dim":
        moves = dict(enumerate(op.params["broadcast_dimensions"]))
    else:
        before, after = ([i for i, n in enumerate(shape) if n > 1] for shape in (source, result))
        if [source[i] for i in before] != [result[i] for i in after] or op.params["dimensions"]:
            return None
        moves = dict(zip(before, after))
    terms = {
        Lane(moves[atom.number]) if isinstance(atom, Lane) else atom: factor
        for atom, factor in form.terms.items()
        if not isinstance(atom, Lane) or source[atom.number] > 1
    }
    return Affine(form.constant, terms)


def start_of(dim: Dim) -> Any:
    if isinstance(dim, Gather):
        return dim.indices
    return dim.index if isinstance(dim, Point) else dim.start


def extent_of(dim: Dim) -> int:
    """How far past its start a dimension of an index reaches. Its size must be static."""
    return max((dim.size - 1) * dim.stride + 1, 0) if isinstance(dim, Range) else 1


def stays_inside(dim: Dim, size: int) -> bool:
    """Whether bounds alone prove that this dimension of an IR index is within `size`."""
    if isinstance(dim, Range) and not isinstance(dim.size, int):
        return False
    start = start_of(dim)
    low, high = (start, start) if isinstance(start, int) else bounds_of(start)
    return low >= 0 and high + extent_of(dim) <= size
