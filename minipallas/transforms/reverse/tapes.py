"""Refs that keep a value from each iteration of some loops, until the backward pass needs it."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jax import lax

from ...lowering.analysis.forms import Forms
from ...lowering.importer import Importer
from ...lowering.ir import ArrayType, ForOp, Op, RefType, Value, WhileOp
from ...lowering.ir.indexing import Access, Index, Point

# The most that one tape holds for a step of the grid.
MOST_BYTES = 64 << 20


class Iteration(NamedTuple):
    """A loop's iteration, counted from 0, and the most that there are. None if that is unknown."""

    number: Value
    most: int | None


def most_iterations(forms: Forms, loop: ForOp) -> int | None:
    if isinstance(loop, WhileOp):
        return None
    lower, upper = map(forms.of, loop.deciders)
    return max((upper - lower).bounds[1], 1)


def size_in_bytes(values: Sequence[Value]) -> int:
    return sum(value.size * value.dtype.itemsize for value in values)


@dataclasses.dataclass(frozen=True, eq=False)
class Tape:
    """`ref` has a row for each iteration of `depth` loops.

    Attributes:
        source: the op that makes the value.
        fits: if not, it has just one row, and a kernel that needs it has to be refused.
    """

    ref: Value
    type: ArrayType
    depth: int
    source: Op
    fits: bool

    @classmethod
    def of(cls, value: Value, limits: Sequence[int | None], source: Op) -> Tape:
        """The layout suits a TPU: scalars are in SMEM, and no row is part of a tile."""
        rows = math.prod(limit or MOST_BYTES + 1 for limit in limits)
        fits = rows == 1 or rows * size_in_bytes([value]) <= MOST_BYTES
        row = (1, *value.shape) if value.ndim == 1 else value.shape
        dtype = np.dtype(np.int32) if value.dtype == np.bool_ else value.dtype
        type_ = RefType((rows if fits else 1, *row), dtype, "default" if value.ndim else "smem")
        ref = Value(type_, name=f"the tape of line {source.location and source.location.line}")
        return cls(ref, ArrayType(value.shape, value.dtype), len(limits), source, fits)

    def record(self, builder: Importer, iterations: Sequence[Iteration], value: Value) -> None:
        builder.store(self._row(builder, iterations), builder.convert(value, self.ref.dtype))

    def recall(self, builder: Importer, iterations: Sequence[Iteration]) -> Value:
        row = builder.load(self._row(builder, iterations))
        if row.shape != self.type.shape:
            row = builder.apply(lax.reshape, row, new_sizes=self.type.shape)
        return builder.convert(row, self.type.dtype)

    def _row(self, builder: Importer, iterations: Sequence[Iteration]) -> Access:
        """`iterations` ends with those of the tape's loops."""
        number = builder.constant(0, np.int32)
        for each in iterations[len(iterations) - self.depth :] if self.fits else ():
            number = builder.apply(
                lax.add, builder.apply(lax.mul, number, each.most or 1), each.number
            )
        row = Point(number if number.constant is None else int(number.constant))
        return Access(self.ref, Index((row, *Index.whole(self.ref.shape[1:]).dims)))
