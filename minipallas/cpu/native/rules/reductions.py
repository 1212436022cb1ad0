"""Reductions and scans, in the loop that computes their operand."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import numpy as np

from ....lowering.analysis.linear import Linear
from ....lowering.expansions.reductions import greatest, least, multiply_in_runs
from ....lowering.ir import Op
from ....lowering.table import TABLE, expand, own_row, widen
from ..arrays import Array, Point
from ..assembly import Code, Reg
from ..capabilities import FLOAT8
from ..elements import literal
from ..emitter import Emitter
from ..positions import Lanes, lane_axis, replaced
from ..windows import Window
from .arithmetic import combine
from .registry import BACKEND, emits

_REDUCTIONS = {f"reduce_{x}": x for x in ("max", "min", "and", "or", "xor")}
_REDUCTIONS |= {"reduce_sum": "add", "reduce_prod": "mul"}
_SCANS = {"cumsum": "add", "cumprod": "mul", "cummax": "max", "cummin": "min"}
# A cheap operand leaves the processor waiting for the last step, unless several run side by side.
_CHEAP, _CHAINS = 8, 4

Combine = Callable[[Reg, Reg], Reg]


def _combiner(code: Code, name: str, dtype: np.dtype) -> tuple[Combine, Reg]:
    """With its identity."""
    if name in ("max", "min"):
        identity = least(dtype) if name == "max" else greatest(dtype)
    else:
        identity = np.array({"mul": 1, "and": -1}.get(name, 0)).astype(dtype)
    return functools.partial(combine, code, name, dtype), literal(identity, dtype)


def _only(shape: Sequence[int], axes: Sequence[int]) -> list[int]:
    return [size if axis in axes else 1 for axis, size in enumerate(shape)]


@emits(*_REDUCTIONS, cell=own_row)
def reduce(context: Emitter, op: Op, x: Array) -> Array:
    code, positions, axes = context.code, context.positions, op.params["axes"]
    step, identity = _combiner(code, _REDUCTIONS[op.name], x.dtype)
    kept = [axis for axis in range(len(x.shape)) if axis not in axes]
    result = context.temporary(op.result.shape, x.dtype)
    outer, inner = _only(x.shape, kept), _only(x.shape, axes)
    width = positions.width_for(x.shape, _CHAINS if x.cost <= _CHEAP else 1)
    with code.nest():
        total = code.variable(identity.kind, width)
        if lane_axis(x.shape) in axes:
            for first in positions.points(outer):
                total.set(identity)
                for rest, lanes in positions.vectors(inner, width):
                    value = x.at(Point(tuple(map(Linear.__add__, first, rest)), lanes))
                    value = code.select(lanes.in_use, value, identity) if lanes.in_use else value
                    total.set(step(total.get(), value))
                place = tuple(first[axis] for axis in kept)
                context.accessor.write(result, place, Lanes(), _across(code, step, total.get()))
        else:
            for first, lanes in positions.vectors(outer, width):
                total.set(identity)
                for rest in positions.points(inner):
                    value = x.at(Point(tuple(map(Linear.__add__, first, rest)), lanes))
                    total.set(step(total.get(), value))
                place = tuple(first[axis] for axis in kept)
                context.accessor.write(result, place, lanes, total.get())
    return context.load(result)


def _across(code: Code, step: Combine, x: Reg) -> Reg:
    """Combines the lanes of a vector, half with half."""
    while x.width > 1:
        half = x.width // 2
        x = step(code.shuffle(x, x, range(half)), code.shuffle(x, x, range(half, x.width)))
    return x


@emits(*_SCANS, cell=own_row)
def scan(context: Emitter, op: Op, x: Array) -> Array:
    result, axis = context.temporary(x.shape, x.dtype), op.params["axis"]
    step, identity = _combiner(context.code, _SCANS[op.name], x.dtype)
    along = _scan_along_lanes if axis == lane_axis(x.shape) else _scan_across_lanes
    with context.code.nest():
        along(context, x, result, axis, op.params["reverse"], step, identity)
    return context.load(result)


def _scan_across_lanes(
    context: Emitter, x: Array, result: Window, axis: int, back: bool, step: Combine, identity: Reg
) -> None:
    positions, size = context.positions, x.shape[axis]
    width = positions.width_for(x.shape, _CHAINS if x.cost <= _CHEAP else 1)
    total = context.code.variable(identity.kind, width)
    for first, lanes in positions.vectors((*x.shape[:axis], 1, *x.shape[axis + 1 :]), width):
        total.set(identity)
        for number in positions.steps(size):
            place = replaced(first, axis, -number + (size - 1) if back else number)
            total.set(value := step(total.get(), x.at(Point(place, lanes))))
            context.accessor.write(result, place, lanes, value)


def _scan_along_lanes(
    context: Emitter, x: Array, result: Window, axis: int, back: bool, step: Combine, identity: Reg
) -> None:
    """Each vector is scanned in its register, by doubling, and then joined to those before it."""
    code, positions, size = context.code, context.positions, x.shape[axis]
    width = positions.width_for(x.shape)
    total, blank = code.variable(identity.kind), code.splat(identity, width)
    for first in positions.points((*x.shape[:axis], 1, *x.shape[axis + 1 :])):
        total.set(identity)
        for done, count in positions.tiles(size, width):
            lanes = Lanes(width, count)
            start = -done + (size - count) if back else done
            place = replaced(first, axis, start + Linear.of(lanes))
            value = code.splat(x.at(Point(place, lanes)), width)
            for distance in (1 << n for n in range((count - 1).bit_length())):
                sources = [lane + (distance if back else -distance) for lane in range(width)]
                earlier = code.shuffle(
                    value, blank, [n if 0 <= n < count else width for n in sources]
                )
                value = step(earlier, value)
            value = step(total.get(), value)
            context.accessor.write(result, place, lanes, value)
            total.set(code.shuffle(value, value, [0 if back else count - 1]))


TABLE.add(expand("reduce_prod", multiply_in_runs, BACKEND, FLOAT8))
TABLE.add(*(widen(op, BACKEND) for op in (*_REDUCTIONS, *_SCANS)))
