"""Matrix products: the forms and dtypes that the matrix unit has, and the way to them."""

from __future__ import annotations

import functools
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from ...core.dtypes import is_float
from ...lowering.expansions import dots
from ...lowering.expansions.movement import between
from ...lowering.expansions.numerics import Array
from ...lowering.guards import only_if, when
from ...lowering.ir import DotOp, is_64_bit
from ...lowering.table import TABLE, expand
from ..bindings import ir, new_context, tpu
from ..capabilities import BFLOAT16, bits
from ..emitter import Emitter
from .registry import BACKEND, emits

_DOT = "dot_general"
# This many products of bytes add up to less than 2**24, so float32 sums them exactly.
_EXACT_TERMS = 256


def _names_an_algorithm(op: DotOp) -> bool:
    return isinstance(op.precision, lax.DotAlgorithm | lax.DotAlgorithmPreset)


def _wants_full_precision(op: DotOp) -> bool:
    """Whether float32 operands may not be rounded to bfloat16 on their way in."""
    asked = any(each != lax.Precision.DEFAULT for each in op.precision or ())
    return asked and any(x.dtype == np.float32 for x in op.operands)


@functools.cache
def _has_three_passes() -> bool:
    """The Mosaic of JAX 0.10 lacks them."""
    try:
        ir.Attribute.parse("#tpu.contract_precision<bf16x3>", new_context())
    except ir.MLIRError:
        return False
    return True


def _precision(op: DotOp) -> ir.Attribute | None:
    if not _wants_full_precision(op):
        return None
    is_high = lax.Precision.HIGHEST not in op.precision and _has_three_passes()
    return ir.Attribute.parse(f"#tpu.contract_precision<{'bf16x3' if is_high else 'fp32'}>")


def _is_matmul(op: DotOp) -> bool:
    """Whether a dot contracts one axis between two matrices, or two stacks of them."""
    batch = {(2, 2): (), (3, 3): (0,)}.get((op.lhs.ndim, op.rhs.ndim))
    return len(op.contracting.lhs) == 1 and op.batch == (batch, batch)


def _needs_no_matrix_unit(op: DotOp) -> bool:
    """libtpu mishandles a narrow product with one column, and the rest have nothing to reuse."""
    lhs, rhs = op.operands
    _, m, k, n = op.sizes
    is_narrow = np.float32 != lhs.dtype or np.float32 != rhs.dtype
    is_wide = any(is_64_bit(x.dtype) for x in (lhs, rhs, op.result))
    return is_wide or k <= 1 or (n == 1 and (is_narrow or m == 1))


def _cell(op: DotOp) -> tuple[str, Any]:
    lhs, rhs = (x.dtype for x in op.operands)
    return _DOT if lhs == rhs else f"{_DOT} ({lhs} by)", rhs


def _is_ready(op: DotOp) -> bool:
    lhs, rhs = (x.dtype for x in op.operands)
    accumulates = op.result.dtype == (np.float32 if is_float(lhs) else np.int32)
    return accumulates and (lhs == rhs or not _wants_full_precision(op))


TABLE.add(
    expand(_DOT, dots.by_algorithm, BACKEND, guard=when(_names_an_algorithm)),
    expand(_DOT, dots.by_multiplying, BACKEND, guard=when(_needs_no_matrix_unit)),
    expand(_DOT, dots.as_matmul, BACKEND, guard=when(lambda op: not _is_matmul(op))),
)


@emits(_DOT, cell=_cell, guard=when(_is_ready))
def matmul(context: Emitter, op: DotOp, lhs: ir.Value, rhs: ir.Value) -> ir.Value:
    contracted, batch = ([list(axes) for axes in pair] for pair in (op.contracting, op.batch))
    free = [
        [axis for axis in range(op.result.ndim) if axis not in contracted[side] + batch[side]]
        for side in (0, 1)
    ]
    # Each axis of the result is given as the operand that it comes from, and its axis there.
    order = [
        n for side, axes in ((0, batch[0] + free[0]), (1, free[1])) for a in axes for n in (side, a)
    ]
    numbers = ", ".join(str([*map(int, axes)]) for axes in (*contracted, *free, order, *batch))
    fuse = getattr(context.kernel.compiler_params, "fuse_transposed_lhs_in_matmul", False)
    return tpu.matmul(
        context.type_of(op.result),
        lhs,
        rhs,
        context.constant(0, op.result.dtype, op.result.shape),
        transpose_lhs_hint=fuse and contracted[0] == [op.result.ndim - 2],
        dimension_numbers=ir.Attribute.parse(f"#tpu.dot_dimension_numbers<{numbers}>"),
        precision=_precision(op),
    )


def _is_integer_product(op: DotOp) -> bool:
    return not any(is_float(x.dtype) for x in (*op.operands, op.result))


def _has_native_operands(op: DotOp, target: Any) -> str | None:
    lhs, rhs = (x.dtype for x in op.operands)
    same_kind = is_float(lhs) == is_float(op.result.dtype)
    return only_if(lhs == rhs and same_kind and target.matrix.supports(_DOT, lhs))


def _accumulate_in_32_bits(lhs: Array, rhs: Array, **params: Any) -> Array:
    return dots.in_dtype(lhs.dtype, lhs, rhs, **params)


def _bytes(x: Array) -> list[Array]:
    """Digits in base 256, the lowest first, each exact in bfloat16. Only the last has a sign."""
    count = 1 if x.dtype == np.bool_ else max(bits(x.dtype) // 8, 1)
    x = x.astype(np.int32)
    digits = [(x >> (8 * i)) & 0xFF for i in range(count - 1)] + [x >> (8 * (count - 1))]
    return [digit.astype(np.float32).astype(jnp.bfloat16) for digit in digits]


def _multiply_bytes(
    lhs: Array, rhs: Array, *, dimension_numbers: Any, preferred_element_type: Any
) -> Array:
    """Long multiplication on the floating-point matrix unit, exact modulo 2**32."""
    ([lhs_axis], [rhs_axis]), _ = dimension_numbers
    size, terms = lhs.shape[lhs_axis], []
    for start in range(0, size, _EXACT_TERMS):
        stop = min(start + _EXACT_TERMS, size)
        columns = _bytes(between(rhs, start, stop, rhs_axis))
        for i, left in enumerate(_bytes(between(lhs, start, stop, lhs_axis))):
            for j, right in enumerate(columns[: 4 - i]):
                product = lax.dot_general(left, right, dimension_numbers, None, np.float32)
                terms.append(product.astype(np.int32) << (8 * (i + j)))
    result = dots.result_type(lhs, rhs, dimension_numbers, preferred_element_type)
    return functools.reduce(lax.add, terms).astype(result.dtype)


def _fits_bfloat16(op: DotOp) -> bool:
    return all(
        x.dtype in BFLOAT16 or x.dtype == np.bool_ or bits(x.dtype) <= 8 for x in op.operands
    )


def _in_float32(lhs: Array, rhs: Array, **params: Any) -> Array:
    """Operands that were narrower than float32 have digits that the user expects to count."""
    if np.float32 not in (lhs.dtype, rhs.dtype):
        params["precision"] = lax.Precision.HIGHEST
    return dots.in_dtype(np.float32, lhs, rhs, **params)


TABLE.add(
    expand(_DOT, _accumulate_in_32_bits, BACKEND, guard=_has_native_operands),
    expand(_DOT, _multiply_bytes, BACKEND, guard=when(_is_integer_product)),
    expand(
        _DOT, functools.partial(dots.in_dtype, jnp.bfloat16), BACKEND, guard=when(_fits_bfloat16)
    ),
    expand(_DOT, _in_float32, BACKEND),
)
