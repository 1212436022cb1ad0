"""Whether a float may be NaN, as far as the ops that made it tell."""

from __future__ import annotations

import math

import jax.numpy as jnp

from ...core.dtypes import is_float
from ..ir import ConvertOp, DotOp, GatherOp, IotaOp, Op, SelectOp, Trait, Value

_DEEPEST = 12
# Covers the roundings of one op, even in a type with one bit of mantissa.
_SLACK = 2.0


def may_be_nan(value: Value) -> bool:
    """False only if no element of `value` is NaN, whatever the kernel's operands hold."""
    return math.isnan(_Magnitudes().of(value, _DEEPEST))


class _Magnitudes:
    """Bounds the magnitudes of floats. The bound of one that may be NaN is NaN."""

    def __init__(self) -> None:
        self._known: dict[Value, float] = {}

    def of(self, value: Value, depth: int) -> float:
        if not is_float(value.dtype):
            return math.nan if value.dtype.kind == "c" else 2.0 ** (8 * value.dtype.itemsize)
        if value.constant is not None:
            return abs(float(value.constant))
        if value.producer is None or depth == 0:
            return math.nan
        if value not in self._known:
            self._known[value] = _in_dtype(self._of_result(value.producer, depth - 1), value)
        return self._known[value]

    def _of_result(self, op: Op, depth: int) -> float:
        def bounds(values: tuple[Value, ...]) -> list[float]:
            return [self.of(value, depth) for value in values]

        if isinstance(op, IotaOp):
            return _SLACK * op.result.size
        if isinstance(op, SelectOp) and _drops_nan(op):
            return _greatest([self.of(op.cases[0], depth), math.inf])
        if op.has(Trait.MOVES) and not isinstance(op, GatherOp):
            return _greatest(bounds(op.data))
        if op.name in ("neg", "abs", "max", "min", "clamp"):
            return _greatest(bounds(op.operands))
        if isinstance(op, ConvertOp) or op.name in ("floor", "ceil", "round"):
            return _SLACK * (self.of(op.operand, depth) + 1)
        if op.name in ("add", "sub"):
            x, y = bounds(op.operands)
            return math.nan if x == y == math.inf else _SLACK * (x + y)
        if op.name == "mul" or (isinstance(op, DotOp) and _keeps_range(op)):
            # An infinity times zero is NaN, and so is a sum of products that overflow both ways.
            terms = op.operands[0].size if isinstance(op, DotOp) else 1
            bound = _SLACK * terms * math.prod(bounds(op.operands))
            return bound if bound < float(jnp.finfo(op.result.dtype).max) else math.nan
        return math.nan


def _drops_nan(op: SelectOp) -> bool:
    """Whether `op` takes its second case only where that passed a comparison, as NaN never does."""
    test = op.which.producer
    if test is None or test.name not in ("eq", "lt", "le", "gt", "ge"):
        return False
    return len(op.cases) == 2 and op.cases[1] in test.operands


def _keeps_range(op: DotOp) -> bool:
    """An algorithm may round a product's operands to a type in which they overflow."""
    precision = op.params["precision"]
    return precision is None or isinstance(precision, tuple)


def _greatest(bounds: list[float]) -> float:
    return math.nan if any(map(math.isnan, bounds)) else max(bounds)


def _in_dtype(bound: float, value: Value) -> float:
    """A number that overflows becomes an infinity. The types of 8 bits or fewer may give NaN."""
    if value.dtype.itemsize == 1:
        return math.nan
    return math.inf if bound > float(jnp.finfo(value.dtype).max) else bound
