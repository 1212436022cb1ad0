"""Triton's ops on whole tensors: changes of shape, gathers, dots, reductions and scans."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from ...lowering import simulation as sim
from ...lowering.simulation import Frame, Op, Poison, Program, Step, Tensor, bits

HANDLERS = sim.HandlerTable()


def _moving(move: Callable[[np.ndarray], np.ndarray]) -> Step:
    return lambda frame, x: x.rearrange(move)


@HANDLERS.handles("arith.constant")
def _constant(op: Op, program: Program) -> Step:
    """A constant. If marked, it stands for scratch in registers that nothing has written."""
    step = sim.STANDARD_HANDLERS[op.name](op, program)
    if "minipallas.undefined" not in op.attributes:
        return step
    return lambda frame: Tensor(step(frame).data, np.asarray(Poison.UNWRITTEN.code(op)))


@HANDLERS.handles("tt.make_range")
def _range(op: Op, program: Program) -> Step:
    values = Tensor(np.arange(op.attributes["start"], op.attributes["end"], dtype=np.int32))
    return lambda frame: values


@HANDLERS.handles("tt.splat", "tt.broadcast")
def _broadcast(op: Op, program: Program) -> Step:
    shape = op.type.shape
    return _moving(lambda x: np.full(shape, x))


@HANDLERS.handles("tt.reshape", "tt.expand_dims", "tt.unsplat")
def _reshape(op: Op, program: Program) -> Step:
    if op.attributes.get("allow_reorder"):
        raise program.gap(op, "with allow_reorder")
    shape = op.type.shape
    return _moving(lambda x: x.reshape(shape))


@HANDLERS.handles("tt.trans")
def _transpose(op: Op, program: Program) -> Step:
    return _moving(lambda x: x.transpose(op.attributes["order"]))


@HANDLERS.handles("tt.join")
def _join(op: Op, program: Program) -> Step:
    return lambda frame, *pair: Tensor.combine(lambda arrays: np.stack(arrays, axis=-1), pair)


@HANDLERS.handles("tt.split")
def _split(op: Op, program: Program) -> Step:
    return lambda frame, x: [_index(x, (..., 0)), _index(x, (..., 1))]


def _index(value: Tensor, index: object) -> Tensor:
    return value.rearrange(lambda x: x[index])  # type: ignore[call-overload]


@HANDLERS.handles("tt.gather")
def _gather(op: Op, program: Program) -> Step:
    axis = op.attributes["axis"]

    def step(frame: Frame, source: Tensor, indices: Tensor) -> Tensor:
        outside = sim.unsigned(indices.data) >= source.data.shape[axis]
        inside = np.where(outside, 0, indices.data)
        taken = source.rearrange(lambda x: np.take_along_axis(x, inside, axis))
        fresh = sim.poison_where(outside, Poison.OUT_OF_RANGE, op)
        return Tensor(taken.data, sim.merge_poison(indices.poison, fresh, taken.poison))

    return step


@HANDLERS.handles("tt.dot")
def _dot(op: Op, program: Program) -> Step:
    """Products and sums are in the accumulator's precision or better; TF32 is not modelled."""
    dtype = op.type.dtype

    def step(frame: Frame, a: Tensor, b: Tensor, c: Tensor) -> Tensor:
        if bits.is_float(dtype):
            product = sim.widened(a.data) @ sim.widened(b.data)
            data = bits.rounded(product + sim.widened(c.data), dtype)
        else:
            data = sim.wrap(a.data.astype(np.int64) @ b.data.astype(np.int64) + c.data, dtype)
        rows = None if a.poison is None else a.poison.max(axis=-1, keepdims=True)
        columns = None if b.poison is None else b.poison.max(axis=-2, keepdims=True)
        return Tensor(data, sim.merge_poison(rows, columns, c.poison))

    return step


def _combiner(op: Op, program: Program) -> Callable[..., list[Tensor]]:
    """The scalar region of a reduction or scan, applied to whole arrays."""
    body = program.body(op.regions[0])

    def combine(frame: Frame, left: Sequence[Tensor], right: Sequence[Tensor]) -> list[Tensor]:
        shape = left[0].data.shape
        results = body(frame, [*left, *right])
        return [result.rearrange(lambda x: np.broadcast_to(x, shape)) for result in results]

    return combine


def _rows(values: Sequence[Tensor], rows: slice) -> list[Tensor]:
    return [_index(value, rows) for value in values]


@HANDLERS.handles("tt.reduce")
def _reduce(op: Op, program: Program) -> Step:
    """Pairs distant elements, as a GPU does, so a region that relies on their order fails."""
    combine, axis = _combiner(op, program), op.attributes["axis"]

    def step(frame: Frame, *operands: Tensor) -> list[Tensor]:
        values = [operand.rearrange(lambda x: np.moveaxis(x, axis, 0)) for operand in operands]
        while half := len(values[0].data) // 2:
            values = combine(frame, _rows(values, slice(half)), _rows(values, slice(half, None)))
        return [_index(value, 0) for value in values]

    return step


@HANDLERS.handles("tt.scan")
def _scan(op: Op, program: Program) -> Step:
    combine, axis = _combiner(op, program), op.attributes["axis"]
    order = slice(None, None, -1 if op.attributes["reverse"] else 1)

    def step(frame: Frame, *operands: Tensor) -> list[Tensor]:
        values = [x.rearrange(lambda x: np.moveaxis(x, axis, 0)[order]) for x in operands]
        for exponent in range(len(values[0].data).bit_length() - 1):
            reach = 2**exponent
            heads = _rows(values, slice(reach))
            tails = combine(frame, _rows(values, slice(-reach)), _rows(values, slice(reach, None)))
            values = [Tensor.combine(np.concatenate, x) for x in zip(heads, tails, strict=True)]
        return [value.rearrange(lambda x: np.moveaxis(x[order], 0, axis)) for value in values]

    return step
