"""Ops that move elements. Most only change where a recipe is asked, and cost nothing."""

from __future__ import annotations

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import lax

from ....lowering.analysis.linear import Linear
from ....lowering.guards import when
from ....lowering.ir import (
    BroadcastOp,
    ConcatenateOp,
    ConstantOp,
    IotaOp,
    Op,
    SliceOp,
    TakeAlongOp,
    TransposeOp,
    Value,
    WindowOp,
)
from ....lowering.table import TABLE, expand
from ..arrays import Array, Point, derived, filled, moved, transposed
from ..assembly import Reg
from ..capabilities import INTEGERS
from ..elements import literal, register_kind
from ..emitter import Emitter
from ..positions import Position, every_position, lane_axis, replaced
from .registry import BACKEND, emits


@emits("constant")
def constant(context: Emitter, op: ConstantOp) -> Array:
    return filled((), op.result.dtype, literal(op.value, op.result.dtype))


@emits("iota", guard=when(lambda op: op.result.dtype in INTEGERS))
def iota(context: Emitter, op: IotaOp) -> Array:
    kind, axis = register_kind(op.result.dtype), op.axis

    def recipe(point: Point) -> Reg:
        return context.positions.compute(point.position[axis], kind)

    return Array(op.result.shape, op.result.dtype, recipe)


def count_in_int32(*, dtype: np.dtype, shape: Sequence[int], dimension: int) -> jnp.ndarray:
    return lax.broadcasted_iota(np.int32, shape, dimension).astype(dtype)


TABLE.add(expand("iota", count_in_int32, BACKEND))


@emits("broadcast_in_dim")
def broadcast(context: Emitter, op: BroadcastOp, x: Array) -> Array:
    def source(position: Position) -> list[Linear]:
        axes = zip(op.axes, x.shape)
        return [Linear(0) if size == 1 else position[axis] for axis, size in axes]

    return moved(context.accessor, x, op.result.shape, source)


def reshaped(context: Emitter, x: Array, shape: Sequence[int]) -> Array:
    """An array whose rows would be cut up is first stored, where they lie end to end."""
    positions, shape = context.positions, tuple(shape)
    if shape == x.shape:
        return x
    if x.window is not None and (window := x.window.reshaped(positions, shape)).is_plain:
        return context.load(window)
    rows = [1 if (axis := lane_axis(each)) is None else each[axis] for each in (x.shape, shape)]
    if rows[0] != rows[1] and x.reads:
        x = context.store(x)
    return moved(context.accessor, x, shape, lambda at: positions.reshaped(at, shape, x.shape))


@emits("reshape")
def reshape(context: Emitter, op: Op, x: Array) -> Array:
    return reshaped(context, x, op.result.shape)


@emits("transpose")
def transpose(context: Emitter, op: TransposeOp, x: Array) -> Array:
    return transposed(context.accessor, x, op.permutation)


@emits("slice")
def slice_(context: Emitter, op: SliceOp, x: Array) -> Array:
    steps = list(zip(op.starts, op.strides))

    def source(position: Position) -> list[Linear]:
        return [form * int(stride) + int(start) for form, (start, stride) in zip(position, steps)]

    return moved(context.accessor, x, op.result.shape, source)


@emits("rev")
def reverse(context: Emitter, op: Op, x: Array) -> Array:
    def source(position: Position) -> list[Linear]:
        return [
            -form + (size - 1) if axis in op.params["dimensions"] else form
            for axis, (form, size) in enumerate(zip(position, x.shape))
        ]

    return moved(context.accessor, x, x.shape, source)


@emits("tile")
def tile(context: Emitter, op: Op, x: Array) -> Array:
    def source(position: Position) -> list[Linear]:
        return [context.positions.divided(at, max(n, 1))[1] for at, n in zip(position, x.shape)]

    return moved(context.accessor, x, op.result.shape, source)


def _starts(
    context: Emitter, values: Sequence[Value], arrays: Sequence[Array], room: Sequence[int]
) -> list[Linear]:
    return [context.index(value, x, (0, most)) for value, x, most in zip(values, arrays, room)]


@emits("dynamic_slice")
def dynamic_slice(context: Emitter, op: WindowOp, x: Array, *starts: Array) -> Array:
    room = [size - own for size, own in zip(x.shape, op.result.shape)]
    first = _starts(context, op.starts, starts, room)
    return moved(context.accessor, x, op.result.shape, lambda at: [*map(Linear.__add__, first, at)])


@emits("dynamic_update_slice")
def dynamic_update_slice(
    context: Emitter, op: WindowOp, x: Array, update: Array, *starts: Array
) -> Array:
    room = [size - own for size, own in zip(x.shape, update.shape)]
    first = _starts(context, op.starts, starts, room)
    result = x if context.may_overwrite(op.operand, op) else context.store(x)
    assert result.window is not None
    context.assign(result.window.part(context.positions, first, update.shape), update)
    return context.load(result.window)


@emits("concatenate")
def concatenate(context: Emitter, op: ConcatenateOp, *parts: Array) -> Array:
    window, axis = context.temporary(op.result.shape, op.result.dtype), op.axis
    starts: Position = (Linear(0),) * op.result.ndim
    for part in parts:
        context.assign(window.part(context.positions, starts, part.shape), part)
        starts = replaced(starts, axis, starts[axis] + part.shape[axis])
    return context.load(window)


@emits("pad")
def pad(context: Emitter, op: Op, x: Array, fill: Array) -> Array:
    """What a negative margin cuts off falls outside the window, and is not written."""
    result = context.store(filled(op.result.shape, x.dtype, context.scalar(fill)))
    assert result.window is not None
    margins = zip(every_position(x.shape), op.params["padding_config"])
    places = tuple(form * int(gap + 1) + int(low) for form, (low, _, gap) in margins)
    context.assign(result.window.view(context.positions, x.shape, places), x)
    return result


@emits("take_along")
def take_along(context: Emitter, op: TakeAlongOp, x: Array, indices: Array) -> Array:
    axis, x = op.axis, x if x.window else context.store(x)

    def recipe(point: Point) -> Reg:
        index = context.index(op.indices, indices, (0, x.shape[axis] - 1), point)
        return x.at(point.moved(replaced(point.position, axis, index)))

    return derived(op.result.shape, x.dtype, recipe, [x, indices], cost=8)
