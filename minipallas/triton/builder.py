"""Small builders of Triton IR, and the padded representation that they keep.

Triton's tensors have power-of-two sizes. A value of any other shape lives in the next larger
tensor, and its extra lanes hold garbage. Elementwise ops ignore that. An emitter whose op lets
lanes meet (a reduction, a dot, a reshape, an access to memory) masks them with `real_lanes`.
Shapes passed to these builders are logical unless a name says otherwise. `shape_of` is padded.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.interpreters import mlir

from ..core.dtypes import is_float
from ..core.language.helpers import next_power_of_2
from . import dialect as tt
from .bindings import arith, ir
from .capabilities import OPAQUE_FLOATS
from .dialect import Value, element_of, shape_of

Shape = Sequence[int]

BOOL, INT8 = np.dtype(np.bool_), np.dtype(np.int8)
INT32, INT64 = np.dtype(np.int32), np.dtype(np.int64)


def padded(shape: Shape) -> tuple[int, ...]:
    return tuple(map(next_power_of_2, shape))


def is_signed(dtype: Any) -> bool:
    return dtype.kind == "i" or dtype == jnp.int4


def element_type(dtype: np.dtype) -> Any:
    """Integers are signless. A 4-bit one fills a byte, extended by its sign or by zeros."""
    if dtype == BOOL or (is_float(dtype) and dtype not in OPAQUE_FLOATS):
        return mlir.dtype_to_ir_type(dtype)
    return ir.IntegerType.get_signless(8 * dtype.itemsize)


def shaped(element: ir.Type, shape: Shape) -> ir.Type:
    return tt.tensor_or_scalar(element, padded(shape))


def value_type(dtype: Any, shape: Shape) -> ir.Type:
    return shaped(element_type(dtype), shape)


def with_dtype(value: Value, dtype: Any) -> ir.Type:
    """The type that has `value`'s shape and another dtype."""
    return value_type(dtype, shape_of(value))


def _constant(number: Any, element: ir.Type, shape: Shape) -> Value:
    attribute: Any
    if isinstance(element, ir.IntegerType):
        half = 2 ** (element.width - 1)
        attribute = ir.IntegerAttr.get(element, (int(number) + half) % (2 * half) - half)
    else:
        attribute = ir.FloatAttr.get(element, float(number))
    type_ = shaped(element, shape)
    if shape:
        attribute = ir.DenseElementsAttr.get_splat(type_, attribute)
    return arith.ConstantOp(type_, attribute).result


def constant(number: Any, dtype: Any, shape: Shape = ()) -> Value:
    if dtype in OPAQUE_FLOATS:
        number = np.array(number, dtype).view(np.int8)
    return _constant(number, element_type(dtype), shape)


def full_like(value: Value, number: Any) -> Value:
    return _constant(number, element_of(value), shape_of(value))


def broadcast(value: Value, shape: Shape, dimensions: Iterable[int] | None = None) -> Value:
    """Broadcasts to `shape`. `dimensions` says where the value's axes go; by default, last."""
    source, target = shape_of(value), padded(shape)
    if source == target:
        return value
    if not source:
        return tt.splat(value, target)
    kept = set(range(len(target) - len(source), len(target)) if dimensions is None else dimensions)
    for axis in range(len(target)):
        if axis not in kept:
            value = tt.expand_dims(value, axis)
    return value if shape_of(value) == target else tt.broadcast(value, target)


def reshape(value: Value, padded_shape: Shape) -> Value:
    """Reshapes the tensor as it is, padding and all."""
    source = shape_of(value)
    if source == tuple(padded_shape):
        return value
    if not source:
        return broadcast(value, padded_shape)
    if not padded_shape:
        return tt.unsplat(value)
    return tt.reshape(value, padded_shape)


def transpose(value: Value, order: Iterable[int]) -> Value:
    order = tuple(order)
    return value if order == tuple(sorted(order)) else tt.trans(value, order)


def arange(size: int) -> Value:
    return tt.make_range(next_power_of_2(size))


def iota(shape: Shape, axis: int) -> Value:
    return broadcast(arange(shape[axis]), shape, [axis])


def compare(predicate: str, x: Value, y: Value | int) -> Value:
    """Compares integers; `predicate` is MLIR's name, such as "slt"."""
    other = full_like(x, y) if isinstance(y, int) else y
    return arith.cmpi(arith.CmpIPredicate[predicate], x, other)


def resize_integer(value: Value, dtype: Any, signed: bool) -> Value:
    type_ = with_dtype(value, dtype)
    before, after = element_of(value).width, element_type(dtype).width
    if before == after:
        return value
    if after < before:
        return arith.trunci(type_, value)
    return arith.extsi(type_, value) if signed else arith.extui(type_, value)


def low_nibble(value: Value, dtype: np.dtype) -> Value:
    """The low four bits of bytes, as values of a 4-bit `dtype`."""
    if not is_signed(dtype):
        return arith.andi(value, full_like(value, 15))
    four = full_like(value, 4)
    return arith.shrsi(arith.shli(value, four), four)


def bitcast(value: Value, dtype: np.dtype) -> Value:
    type_ = with_dtype(value, dtype)
    return value if type_ == value.type else tt.bitcast(type_, value)


def broadcasting(build: Callable[[Value, Value], Value], x: Value | None, y: Value | None) -> Value:
    """Combines scalars, or tensors of one rank, in the least shape that holds both.

    None stands for the identity of `build`.
    """
    if x is None or y is None:
        return y if x is None else x
    shape = jnp.broadcast_shapes(shape_of(x), shape_of(y))
    return build(broadcast(x, shape), broadcast(y, shape))


def along(value: Value, rank: int, first_axis: int) -> Value:
    """Gives a tensor `rank` axes, with its own from `first_axis` on and size 1 in the others."""
    own = shape_of(value)
    shape = (*[1] * first_axis, *own, *[1] * (rank - first_axis - len(own)))
    return broadcast(value, shape, range(first_axis, first_axis + len(own)))


def all_of(masks: Iterable[Value | None], shape: Shape) -> Value | None:
    """The conjunction of masks that broadcast to `shape`, where None stands for all true."""
    mask = functools.reduce(functools.partial(broadcasting, arith.andi), masks, None)
    return None if mask is None else broadcast(mask, shape)


def real_lanes(shape: Shape, axes: Iterable[int]) -> Value | None:
    """The mask of lanes that are not padding along `axes`, or None if none is."""
    masks = (
        along(compare("slt", arange(shape[axis]), shape[axis]), len(shape), axis)
        for axis in axes
        if shape[axis] != next_power_of_2(shape[axis])
    )
    return all_of(masks, shape)


def fill_padding(value: Value, shape: Shape, axes: Iterable[int], filler: Any) -> Value:
    """Replaces the garbage along `axes` by a number."""
    mask = real_lanes(shape, axes)
    return value if mask is None else arith.select(mask, value, full_like(value, filler))


Combine = Callable[[Sequence[Value], Sequence[Value]], Sequence[Value]]


def reduce(values: Sequence[Value], axis: int, combine: Combine) -> list[Value]:
    return _with_combiner(tt.reduce(values, axis), values, combine)


def scan(values: Sequence[Value], axis: int, reverse: bool, combine: Combine) -> list[Value]:
    return _with_combiner(tt.scan(values, axis, reverse), values, combine)


def _with_combiner(op: Any, values: Sequence[Value], combine: Combine) -> list[Value]:
    types = [element_of(value) for value in values]
    block = op.regions[0].blocks.append(*types, *types)
    arguments = list(block.arguments)
    with ir.InsertionPoint(block):
        tt.end_combiner(op, combine(arguments[: len(values)], arguments[len(values) :]))
    return list(op.results)
