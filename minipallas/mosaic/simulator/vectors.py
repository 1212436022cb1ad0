"""Ops that move the elements of vectors without computing."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from ...lowering import simulation as sim
from .buffers import Packed, join, regroup_rows, split

HANDLERS = sim.HandlerTable()


def _moving(move: Callable[[np.ndarray], np.ndarray]) -> sim.Step:
    return lambda frame, value: value.rearrange(move)


@HANDLERS.handles("vector.broadcast")
def _broadcast(op: sim.Op, program: sim.Program) -> sim.Step:
    return _moving(lambda array: np.broadcast_to(array, op.type.shape))


@HANDLERS.handles("vector.shape_cast", "tpu.reshape")
def _reshape(op: sim.Op, program: sim.Program) -> sim.Step:
    return _moving(lambda array: array.reshape(op.type.shape))


@HANDLERS.handles("tpu.transpose", "vector.transpose")
def _transpose(op: sim.Op, program: sim.Program) -> sim.Step:
    return _moving(lambda array: array.transpose(op.attributes["permutation"]))


@HANDLERS.handles("vector.extract")
def _extract(op: sim.Op, program: sim.Program) -> sim.Step:
    if len(op.operands) > 1:
        raise program.gap(op, "at a dynamic position")
    return _moving(lambda array: array[op.attributes["static_position"]])


@HANDLERS.handles("vector.extract_strided_slice")
def _slice(op: sim.Op, program: sim.Program) -> sim.Step:
    box = zip(*(op.attributes[name] for name in ("offsets", "sizes", "strides")), strict=True)
    index = tuple(slice(start, start + size * step, step) for start, size, step in box)
    return _moving(lambda array: array[index])


@HANDLERS.handles("tpu.concatenate")
def _concatenate(op: sim.Op, program: sim.Program) -> sim.Step:
    axis = op.attributes["dimension"]
    return lambda frame, *parts: sim.Tensor.combine(lambda xs: np.concatenate(xs, axis), parts)


@HANDLERS.handles("tpu.repeat")
def _repeat(op: sim.Op, program: sim.Program) -> sim.Step:
    times, axis = op.attributes["times"], op.attributes["dimension"]
    return _moving(lambda array: np.concatenate([array] * times, axis))


def _positions(shape: tuple[int, ...], axis: int) -> np.ndarray:
    return np.broadcast_to(np.indices(shape, sparse=True)[axis], shape)


@HANDLERS.handles("tpu.iota")
def _iota(op: sim.Op, program: sim.Program) -> sim.Step:
    shape, count = op.type.shape, np.zeros(op.type.shape, np.int64)
    for axis in op.attributes["dimensions"]:
        count = count * shape[axis] + _positions(shape, axis)
    value = sim.Tensor(sim.wrap(count, op.type.dtype))
    return lambda frame: value


@HANDLERS.handles("tpu.dynamic_rotate")
def _rotate(op: sim.Op, program: sim.Program) -> sim.Step:
    shape, axis = op.type.shape, op.attributes["dimension"]
    sources = _positions(shape, axis)
    if "stride_dimension" in op.attributes:
        rows = _positions(shape, op.attributes["stride_dimension"])
        sources = sources - op.attributes["stride"] * rows

    def step(frame: sim.Frame, value: sim.Tensor, amount: sim.Tensor) -> sim.Tensor:
        shift = program.integer(amount, op, "a rotation")
        if shift < 0:
            raise program.undefined(op, f"a vector is rotated by {shift}, which is negative")
        index = (sources - shift) % shape[axis]
        return value.rearrange(lambda array: np.take_along_axis(array, index, axis))

    return step


@HANDLERS.handles("tpu.dynamic_gather")
def _gather(op: sim.Op, program: sim.Program) -> sim.Step:
    if len(op.attributes["dimensions"]) != 1:
        raise program.gap(op, "along several dimensions")
    [axis] = op.attributes["dimensions"]
    size = op.operand_types[0].shape[axis]

    def step(frame: sim.Frame, source: sim.Tensor, indices: sim.Tensor) -> sim.Tensor:
        outside = (indices.data < 0) | (indices.data >= size)
        index = np.where(outside, 0, indices.data)
        taken = source.rearrange(lambda array: np.take_along_axis(array, index, axis))
        fresh = sim.poison_where(outside, sim.Poison.OUT_OF_RANGE, op)
        return sim.Tensor(taken.data, sim.merge_poison(indices.poison, fresh, taken.poison))

    return step


@HANDLERS.handles("tpu.bitcast")
def _bitcast(op: sim.Op, program: sim.Program) -> sim.Step:
    dtype = op.type.dtype
    unit = min(sim.bit_width(dtype), sim.bit_width(op.operand_types[0].dtype))
    count = sim.bit_width(dtype) // unit

    def step(frame: sim.Frame, value: sim.Tensor) -> sim.Tensor:
        words = join(split(value, unit).rearrange(lambda array: regroup_rows(array, count)), dtype)
        return Packed(words, value) if count > 1 else words

    return step
