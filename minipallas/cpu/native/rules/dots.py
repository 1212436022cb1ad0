"""Matrix products. This file brings the operands into shape, for the loops of two others."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from ....lowering.expansions import dots
from ....lowering.guards import only_if, when
from ....lowering.ir import DotOp
from ....lowering.table import TABLE, expand, reject
from ..arrays import Array, mapped, moved, transposed
from ..assembly import Code, Reg, type_text
from ..capabilities import FLOATS
from ..emitter import Emitter
from ..machines import Machine
from ..positions import replaced
from .few_rows import MOST_ROWS, FewRows
from .movement import reshaped
from .registry import BACKEND, emits
from .tiles import TiledProduct

_INT16, _INT32, _FLOAT32 = map(np.dtype, ("int16", "int32", "float32"))


def _multiplies_pairs(op: DotOp, machine: Machine) -> bool:
    """Whether the machine can add two products of such operands to each lane at once."""
    lhs, rhs = (x.dtype for x in op.operands)
    if lhs != rhs or op.sizes.depth % 2:
        return False
    if lhs == jnp.bfloat16:
        has_it = machine.vectors == "AVX-512" and "avx512bf16" in machine.extensions
        return has_it and _accumulator(op) == _FLOAT32
    is_short = lhs in (np.int8, np.uint8, np.int16)
    return is_short and _accumulator(op) == _INT32 and machine.vectors != "NEON"


def _accumulator(op: DotOp) -> np.dtype:
    return dots.accumulator_dtype(*(x.dtype for x in (*op.operands, op.result)))


def _is_ready(op: DotOp, target: Any) -> str | None:
    is_plain = all(x.dtype == op.result.dtype for x in op.operands)
    is_ready = is_plain or _multiplies_pairs(op, target.machine)
    return only_if(is_ready and op.result.dtype == _accumulator(op))


def _has_an_algorithm(op: DotOp) -> bool:
    return isinstance(op.precision, lax.DotAlgorithm | lax.DotAlgorithmPreset)


def _is_thin(op: DotOp) -> bool:
    """Whether a dot is empty, or has one column and so nothing to fill the lanes with."""
    return op.sizes.columns == 1 or not all(op.sizes)


TABLE.add(
    reject("dot_general", "it names an algorithm", target=BACKEND, guard=when(_has_an_algorithm)),
    expand("dot_general", dots.by_multiplying, BACKEND, guard=when(_is_thin)),
)


@emits("dot_general", guard=_is_ready)
def dot(context: Emitter, op: DotOp, lhs: Array, rhs: Array) -> Array:
    (summed, batch, free), (count, m, k, n) = op.axes, op.sizes
    lhs = _as_matrices(context, lhs, [*batch.lhs, *free.lhs, *summed.lhs], (count, m, k))
    rhs = _as_matrices(context, rhs, [*batch.rhs, *summed.rhs, *free.rhs], (count, k, n))
    multiply_add = functools.partial(_multiply_add, context.code, lhs.dtype)
    if lhs.dtype != op.result.dtype:
        lhs, rhs = _in_pairs(context, lhs, 2), _in_pairs(context, rhs, 1)
    if lhs.window is None or not lhs.window.is_plain:
        lhs = context.store(lhs)
    result = context.temporary((count, m, n), op.result.dtype)
    has_few_rows = m <= MOST_ROWS and lhs.dtype == op.lhs.dtype
    (FewRows if has_few_rows else TiledProduct)(context, lhs, rhs, result, multiply_add).emit()
    return reshaped(context, context.load(result), op.result.shape)


def _as_matrices(context: Emitter, x: Array, order: Sequence[int], shape: Sequence[int]) -> Array:
    return reshaped(context, transposed(context.accessor, x, order), shape)


def _in_pairs(context: Emitter, x: Array, axis: int) -> Array:
    """`x` as int32s that each hold two neighbours along `axis`, of 16 bits each."""
    code, shape = context.code, (*x.shape[:axis], x.shape[axis] // 2, *x.shape[axis + 1 :])
    if x.dtype.itemsize == 1:
        widen = functools.partial(code.resize, kind="i16", signed=x.dtype == np.int8)
        x = dataclasses.replace(mapped(widen, _INT16, [x]), fast_axis=x.fast_axis)
    lies_along = x.fast_axis == axis or (x.fast_axis is None and axis == 2)
    strides = x.window.strides if x.window and x.window.is_plain else None
    if lies_along and not (strides and strides[axis] == 2):
        order = [0, 1, 2] if axis == 2 else [0, 2, 1]  # Either order is its own inverse.
        x = context.store(transposed(context.accessor, x, order))
        x = transposed(context.accessor, x, order)

    def half(number: int) -> Array:
        return moved(
            context.accessor, x, shape, lambda at: replaced(at, axis, at[axis] * 2 + number)
        )

    if lies_along and (evens := half(0).window):
        return context.load(dataclasses.replace(evens, dtype=_INT32))

    def join(low: Reg, high: Reg) -> Reg:
        low, high = (code.cast("zext", each, "i32") for each in (low, high))
        return code.binary("or", low, code.binary("shl", high, 16))

    return dataclasses.replace(mapped(join, _INT32, [half(0), half(1)]), fast_axis=x.fast_axis)


def _multiply_add(code: Code, dtype: np.dtype, x: Reg, y: Reg, total: Reg) -> Reg:
    """`total + x * y`. `dtype` is that of the operands, before any were paired."""
    if dtype in FLOATS:
        return code.intrinsic("fma", x, y, total)
    if dtype.itemsize >= 4:
        return code.binary("add", total, code.binary("mul", x, y))
    kind, width = "bfloat" if dtype == jnp.bfloat16 else "i16", total.width
    x, y = (code.cast("bitcast", code.splat(each, width), kind, 2 * width) for each in (x, y))
    if kind == "bfloat":
        text = f"call {total.type} @llvm.x86.avx512bf16.dpbf16ps.512({total}, {x}, {y})"
        return code.pure(text, "float", width, total, x, y)
    name = "avx512.pmaddw.d.512" if width == 16 else "avx2.pmadd.wd"
    sums = code.pure(
        f"call {type_text('i32', width)} @llvm.x86.{name}({x}, {y})", "i32", width, x, y
    )
    return code.binary("add", total, sums)


def keep_operands(lhs: Any, rhs: Any, **params: Any) -> Any:
    return dots.in_dtype(lhs.dtype, lhs, rhs, **params)


def widen_operands(lhs: Any, rhs: Any, **params: Any) -> Any:
    result = dots.result_type(
        lhs, rhs, params["dimension_numbers"], params["preferred_element_type"]
    )
    return dots.in_dtype(
        dots.accumulator_dtype(lhs.dtype, rhs.dtype, result.dtype), lhs, rhs, **params
    )


def _only_the_result_is_narrow(op: DotOp, target: Any) -> str | None:
    is_narrow = op.result.dtype != _accumulator(op)
    return only_if(is_narrow and _multiplies_pairs(op, target.machine))


TABLE.add(
    expand("dot_general", keep_operands, BACKEND, guard=_only_the_result_is_narrow),
    expand("dot_general", widen_operands, BACKEND),
)
