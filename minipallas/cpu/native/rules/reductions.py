"""Reductions and scans, in the loop that computes their operand."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence

import numpy as np

from ....lowering.analysis.linear import Linear
from ....lowering.expansions.numerics import signed_dtype
from ....lowering.expansions.reductions import greatest, least, multiply_in_runs
from ....lowering.ir import ReductionOp, ScanOp
from ....lowering.table import TABLE, expand, own_row, widen
from ..arrays import Array, Point, mapped
from ..assembly import Code, Reg
from ..capabilities import FLOAT8, FLOATS
from ..elements import literal, register_kind
from ..emitter import Emitter
from ..positions import Lanes, lane_axis, powers_of_two_below, replaced
from ..windows import Window
from .arithmetic import combine
from .registry import BACKEND, emits

_REDUCTIONS = {f"reduce_{x}": x for x in ("max", "min", "and", "or", "xor")}
_REDUCTIONS |= {"reduce_sum": "add", "reduce_prod": "mul"}
_SCANS = {"cumsum": "add", "cumprod": "mul", "cummax": "max", "cummin": "min"}
# The processor waits for each step, unless several run side by side. A longer recipe runs alone.
_CHEAP, _CHAINS = 64, 4
_LONGEST_SUM = 256

Combine = Callable[[Reg, Reg], Reg]


def _combiner(code: Code, name: str, dtype: np.dtype) -> tuple[Combine, Reg]:
    """The function that combines two registers as `name` says, and its identity."""
    if name in ("max", "min"):
        identity = least(dtype) if name == "max" else greatest(dtype)
    else:
        identity = np.array({"mul": 1, "and": -1}.get(name, 0)).astype(dtype)
    return functools.partial(combine, code, name, dtype), literal(identity, dtype)


def _only(shape: Sequence[int], axes: Sequence[int]) -> list[int]:
    return [size if axis in axes else 1 for axis, size in enumerate(shape)]


@emits(*_REDUCTIONS, cell=own_row)
def reduce(context: Emitter, op: ReductionOp, x: Array) -> Array:
    name, axes = _REDUCTIONS[op.name], op.axes
    if name == "add" and _is_long(context, x, axes):
        return _in_float64(context, x, lambda wide: _reduced(context, name, wide, axes))
    if name not in ("max", "min") or x.dtype not in FLOATS or not x.size:
        return _reduced(context, name, x, axes)
    ranks = _Ranks(context.code, x.dtype, name)
    extreme = _reduced(context, name, mapped(ranks.of, signed_dtype(x.dtype), [x], 0), axes)
    return context.store(mapped(ranks.value_at, x.dtype, [extreme]))


def _is_long(context: Emitter, x: Array, axes: Sequence[int]) -> bool:
    """Whether one lane would add so many float32s in a row that their rounding shows."""
    lanes = context.positions.width_for(x.shape, _CHAINS) if lane_axis(x.shape) in axes else 1
    return x.dtype == np.float32 and math.prod(_only(x.shape, axes)) > _LONGEST_SUM * lanes


def _in_float64(context: Emitter, x: Array, total: Callable[[Array], Array]) -> Array:
    cast = context.code.cast
    wide = mapped(lambda each: cast("fpext", each, "double"), np.dtype(np.float64), [x], 1)
    return mapped(lambda each: cast("fptrunc", each, "float"), x.dtype, [total(wide)], 1)


@dataclasses.dataclass(frozen=True)
class _Ranks:
    """Numbers floats in their order, as integers, whose "max" or "min" is one quick instruction.

    Flipping a negative float's other bits gives an order with the NaNs at both ends. Moving that
    by the number of NaNs of one sign wraps those around, to the end that `name` looks for.
    """

    code: Code
    dtype: np.dtype
    name: str

    @property
    def _shift(self) -> int:
        return (2 ** np.finfo(self.dtype).nmant - 1) * (-1 if self.name == "max" else 1)

    def _flipped(self, bits: Reg) -> Reg:
        code, top = self.code, 8 * self.dtype.itemsize - 1
        return code.binary(
            "xor", bits, code.binary("and", code.binary("ashr", bits, top), 2**top - 1)
        )

    def of(self, x: Reg) -> Reg:
        bits = self.code.cast("bitcast", x, f"i{8 * self.dtype.itemsize}")
        return self.code.binary("add", self._flipped(bits), self._shift)

    def value_at(self, rank: Reg) -> Reg:
        bits = self._flipped(self.code.binary("sub", rank, self._shift))
        return self.code.cast("bitcast", bits, register_kind(self.dtype))


def _reduced(context: Emitter, name: str, x: Array, axes: Sequence[int]) -> Array:
    code, positions = context.code, context.positions
    (step, identity), x = _combiner(code, name, x.dtype), context.prefetching(x)
    kept = [axis for axis in range(len(x.shape)) if axis not in axes]
    result = context.temporary([x.shape[axis] for axis in kept], x.dtype)
    outer, inner = _only(x.shape, kept), _only(x.shape, axes)
    width = positions.width_for(x.shape, _CHAINS if x.cost <= _CHEAP else 1)
    with code.nest():
        total = code.variable(identity.kind, width)
        if lane_axis(x.shape) in axes:
            for first in positions.points(outer):
                total.set(identity)
                for rest, lanes in positions.vectors(inner, width, x.edge()):
                    value = x.at(Point(tuple(map(Linear.__add__, first, rest)), lanes))
                    value = code.select(lanes.in_use, value, identity) if lanes.in_use else value
                    total.set(step(total.get(), value))
                place = tuple(first[axis] for axis in kept)
                context.accessor.write(result, place, Lanes(), across(code, step, total.get()))
        else:
            for first, lanes in positions.vectors(outer, width):
                total.set(identity)
                for rest in positions.points(inner):
                    value = x.at(Point(tuple(map(Linear.__add__, first, rest)), lanes))
                    total.set(step(total.get(), value))
                place = tuple(first[axis] for axis in kept)
                context.accessor.write(result, place, lanes, total.get())
    return context.load(result)


def across(code: Code, step: Combine, x: Reg) -> Reg:
    """Combines the lanes of a vector, half with half."""
    while x.width > 1:
        half = x.width // 2
        x = step(code.shuffle(x, x, range(half)), code.shuffle(x, x, range(half, x.width)))
    return x


@emits(*_SCANS, cell=own_row)
def scan(context: Emitter, op: ScanOp, x: Array) -> Array:
    if op.name == "cumsum" and _is_long(context, x, [op.axis]):
        return _in_float64(context, x, functools.partial(scan, context, op))
    result = context.temporary(x.shape, x.dtype)
    along = _scan_along_lanes if op.axis == lane_axis(x.shape) else _scan_across_lanes
    with context.code.nest():
        along(context, op, x, result)
    return context.load(result)


def _scan_across_lanes(context: Emitter, op: ScanOp, x: Array, result: Window) -> None:
    positions, axis, size = context.positions, op.axis, x.shape[op.axis]
    step, identity = _combiner(context.code, _SCANS[op.name], x.dtype)
    width = positions.width_for(x.shape, _CHAINS if x.cost <= _CHEAP else 1)
    total = context.code.variable(identity.kind, width)
    for first, lanes in positions.vectors((*x.shape[:axis], 1, *x.shape[axis + 1 :]), width):
        total.set(identity)
        for number in positions.steps(size):
            place = replaced(first, axis, -number + (size - 1) if op.reverse else number)
            total.set(value := step(total.get(), x.at(Point(place, lanes))))
            context.accessor.write(result, place, lanes, value)


def _scan_along_lanes(context: Emitter, op: ScanOp, x: Array, result: Window) -> None:
    """Scans each vector in its register, by doubling, and then joins it to those before it."""
    code, positions, axis, size = context.code, context.positions, op.axis, x.shape[op.axis]
    step, identity = _combiner(code, _SCANS[op.name], x.dtype)
    width = positions.width_for(x.shape)
    total, identities = code.variable(identity.kind), code.splat(identity, width)
    for first in positions.points((*x.shape[:axis], 1, *x.shape[axis + 1 :])):
        total.set(identity)
        for done, count in positions.tiles(size, width):
            lanes = Lanes(width, count)
            start = -done + (size - count) if op.reverse else done
            place = replaced(first, axis, start + Linear.of(lanes))
            value = code.splat(x.at(Point(place, lanes)), width)
            for distance in powers_of_two_below(count):
                sources = [lane + (distance if op.reverse else -distance) for lane in range(width)]
                earlier = code.shuffle(
                    value, identities, [n if 0 <= n < count else width for n in sources]
                )
                value = step(earlier, value)
            value = step(total.get(), value)
            context.accessor.write(result, place, lanes, value)
            total.set(code.shuffle(value, value, [0 if op.reverse else count - 1]))


TABLE.add(expand("reduce_prod", multiply_in_runs, BACKEND, FLOAT8))
TABLE.add(*(widen(op, BACKEND) for op in (*_REDUCTIONS, *_SCANS)))
