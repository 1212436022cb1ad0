"""Dots and convolutions."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from ..definition import Cost, Dimensions, Trait
from ..nodes import Op, parameter
from .reductions import ANY_ORDER
from .registry import by_size, define, never, unrelated
from .requirements import require, require_arrays, require_result, require_same, without


class AxisPair(NamedTuple):
    """Some axes of each operand of a dot."""

    lhs: tuple[int, ...]
    rhs: tuple[int, ...]


class DotAxes(NamedTuple):
    """The part that each axis plays in a dot. The result has the batch axes, then the free ones."""

    contracting: AxisPair
    batch: AxisPair
    free: AxisPair

    @classmethod
    def of(cls, dimension_numbers: Any, lhs_rank: int, rhs_rank: int) -> DotAxes:
        contracting, batch = (AxisPair(*map(tuple, pair)) for pair in dimension_numbers)
        free = (
            tuple(axis for axis in range(rank) if axis not in (*summed, *shared))
            for rank, summed, shared in zip((lhs_rank, rhs_rank), contracting, batch)
        )
        return cls(contracting, batch, AxisPair(*free))

    def sizes(self, lhs: Sequence[int], rhs: Sequence[int]) -> DotSizes:
        """The sizes of a dot whose operands have these shapes."""
        groups = self.batch.lhs, self.free.lhs, self.contracting.lhs
        batch, rows, depth = (math.prod(lhs[axis] for axis in axes) for axes in groups)
        return DotSizes(batch, rows, depth, math.prod(rhs[axis] for axis in self.free.rhs))


class DotSizes(NamedTuple):
    """Any dot is `batch` products of a `rows` by `depth` matrix and a `depth` by `columns` one."""

    batch: int
    rows: int
    depth: int
    columns: int


class DotOp(Op):
    """The product of `lhs` and `rhs`."""

    __slots__ = ()
    precision: Any = parameter("precision")

    @property
    def axes(self) -> DotAxes:
        return DotAxes.of(self.params["dimension_numbers"], self.lhs.ndim, self.rhs.ndim)

    @property
    def contracting(self) -> AxisPair:
        return self.axes.contracting

    @property
    def batch(self) -> AxisPair:
        return self.axes.batch

    @property
    def sizes(self) -> DotSizes:
        return self.axes.sizes(self.lhs.shape, self.rhs.shape)


class ConvolutionOp(Op):
    """The convolution of `lhs` with the filters `rhs`."""

    __slots__ = ()


def _check_dot(op: DotOp) -> None:
    require_arrays(op)
    lhs, rhs, contracting, batch = op.lhs.shape, op.rhs.shape, op.contracting, op.batch
    free = without(lhs, contracting.lhs + batch.lhs) + without(rhs, contracting.rhs + batch.rhs)
    paired = [lhs[axis] for axis in batch.lhs + contracting.lhs]
    require_same("its paired axes", [rhs[axis] for axis in batch.rhs + contracting.rhs], paired)
    preferred = op.params["preferred_element_type"]
    dtype = op.result.dtype if preferred is None else preferred
    require_result(op, paired[: len(batch.lhs)] + free, dtype)


def _dot_dimensions(op: DotOp) -> Dimensions:
    axes, follows = op.axes, []
    first_free = len(axes.batch.lhs)
    for operand, batch, free in zip(op.operands, axes.batch, axes.free):
        places = {axis: n for n, axis in enumerate(batch)}
        places |= {axis: n for n, axis in enumerate(free, first_free)}
        follows.append(tuple(map(places.get, range(operand.ndim))))
        first_free += len(free)
    return Dimensions(tuple(follows))


def _dot_cost(op: DotOp) -> Cost:
    flops = 2 * math.prod(op.sizes)
    return by_size(op)._replace(flops=flops, matrix_flops=flops)


def _check_convolution(op: Op) -> None:
    require_arrays(op)
    require(op.lhs.ndim == op.rhs.ndim == op.result.ndim, "its arrays are of different ranks")


def _convolution_cost(op: Op) -> Cost:
    features = op.rhs.shape[op.params["dimension_numbers"].rhs_spec[0]]
    return by_size(op)._replace(flops=2 * op.result.size * op.rhs.size // max(features, 1))


define(
    "dot_general",
    "lhs rhs",
    Trait.FORMAT_BOUND,
    op_class=DotOp,
    params="dimension_numbers precision preferred_element_type",
    fixed=ANY_ORDER,
    check=_check_dot,
    dimensions=_dot_dimensions,
    cost=_dot_cost,
    fold=never,
)
define(
    "conv_general_dilated",
    "lhs rhs",
    Trait.FORMAT_BOUND,
    op_class=ConvolutionOp,
    params="window_strides padding lhs_dilation rhs_dilation dimension_numbers "
    "feature_group_count batch_group_count precision preferred_element_type",
    check=_check_convolution,
    dimensions=unrelated,
    cost=_convolution_cost,
    fold=never,
)
