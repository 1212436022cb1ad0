"""Arithmetic, comparisons and selections, with JAX's results where LLVM leaves them undefined."""

from __future__ import annotations

import numpy as np

from ...core.dtypes import is_float
from ...lowering.analysis.integers import bounds_of
from ...lowering.guards import only_if
from ...lowering.ir import Op, SelectOp, Trait, names_with
from .. import builder as b
from ..bindings import arith, math
from ..builder import Value
from ..capabilities import INTEGERS
from ..module import Context
from .registry import any_dtype_emitter, emitter

_SIGNED, _UNSIGNED, _FLOAT = range(3)
# The name in `arith` for each of those kinds of dtype.
BINARY = {
    "add": ("addi", "addi", "addf"),
    "sub": ("subi", "subi", "subf"),
    "mul": ("muli", "muli", "mulf"),
    "div": ("divsi", "divui", "divf"),
    "rem": ("remsi", "remui", "remf"),
    "max": ("maxsi", "maxui", "maximumf"),
    "min": ("minsi", "minui", "minimumf"),
    "and": ("andi", "andi"),
    "or": ("ori", "ori"),
    "xor": ("xori", "xori"),
}
PREDICATES = {
    "eq": ("eq", "eq", "OEQ"),
    "ne": ("ne", "ne", "UNE"),
    **{name: (f"s{name}", f"u{name}", f"O{name.upper()}") for name in ("lt", "le", "gt", "ge")},
}


def _kind(dtype: np.dtype) -> int:
    if is_float(dtype):
        return _FLOAT
    return _SIGNED if b.is_signed(dtype) else _UNSIGNED


def binary(name: str, dtype: np.dtype, x: Value, y: Value) -> Value:
    return getattr(arith, BINARY[name][_kind(dtype)])(x, y)


def compare(name: str, dtype: np.dtype, x: Value, y: Value) -> Value:
    predicate = PREDICATES[name][_kind(dtype)]
    if is_float(dtype):
        return arith.cmpf(arith.CmpFPredicate[predicate], x, y)
    return b.compare(predicate, x, y)


@emitter("add", "sub", "mul", "max", "min", "and", "or", "xor")
@emitter("div", dtypes="float32 float64")
def _binary(context: Context, op: Op, x: Value, y: Value) -> Value:
    return binary(op.name, op.result.dtype, x, y)


@emitter(*PREDICATES)
def _compare(context: Context, op: Op, x: Value, y: Value) -> Value:
    return compare(op.name, op.operand.dtype, x, y)


@emitter("div", "rem", dtypes=INTEGERS)
def _divide_integers(context: Context, op: Op, x: Value, y: Value) -> Value:
    """Divides as JAX does: x / 0 is -1, x % 0 is x, and the least integer over -1 wraps."""
    dividend, divisor = op.operands
    dtype = op.result.dtype
    low, high = bounds_of(divisor)
    has_garbage = divisor.constant is None and b.padded(divisor.shape) != divisor.shape
    if (low > 0 or high < -1) and not has_garbage:
        return binary(op.name, dtype, x, y)
    unsafe = by_zero = b.compare("eq", y, 0)
    least = int(np.iinfo(dtype).min)
    if b.is_signed(dtype) and (bounds_of(dividend)[0] <= least or has_garbage):
        overflows = arith.andi(b.compare("eq", x, least), b.compare("eq", y, -1))
        unsafe = arith.ori(by_zero, overflows)
    result = binary(op.name, dtype, x, arith.select(unsafe, b.full_like(y, 1), y))
    return arith.select(by_zero, b.full_like(x, -1) if op.name == "div" else x, result)


@emitter(*names_with(Trait.SHIFT))
def _shift(context: Context, op: Op, x: Value, amount: Value) -> Value:
    """Shifts as JAX does: by the width or more, or by a negative amount, every bit goes."""
    width = 8 * op.result.dtype.itemsize
    low, high = bounds_of(op.rhs)
    in_range = low >= 0 and high < width
    if op.name == "shift_right_arithmetic":
        return arith.shrsi(
            x, amount if in_range else arith.minui(amount, b.full_like(x, width - 1))
        )
    shifted = (arith.shli if op.name == "shift_left" else arith.shrui)(x, amount)
    if in_range:
        return shifted
    return arith.select(b.compare("ult", amount, width), shifted, b.full_like(x, 0))


@emitter("neg")
def _negate(context: Context, op: Op, x: Value) -> Value:
    if not is_float(op.dtype):
        return arith.subi(b.full_like(x, 0), x)
    # XLA compiles `negf` as 0 - x, which loses the sign of zero, and triton 3.7 not at all.
    # LLVM makes a negation of this change of the sign bit.
    integer = np.dtype(f"int{8 * op.result.dtype.itemsize}")
    bits = b.bitcast(x, integer)
    return b.bitcast(arith.xori(bits, b.full_like(bits, np.iinfo(integer).min)), op.result.dtype)


@emitter("abs")
def _absolute(context: Context, op: Op, x: Value) -> Value:
    return math.absf(x) if is_float(op.dtype) else math.absi(x)


@emitter("not")
def _invert(context: Context, op: Op, x: Value) -> Value:
    return arith.xori(x, b.full_like(x, -1))


@emitter("fma")
def _fused_multiply_add(context: Context, op: Op, *operands: Value) -> Value:
    return math.fma(*(b.broadcast(operand, op.result.shape) for operand in operands))


def _has_two_cases(op: SelectOp, target: object) -> str | None:
    return only_if(len(op.cases) == 2 and op.which.dtype == np.bool_)


@any_dtype_emitter("select_n", guard=_has_two_cases)
def _select(context: Context, op: Op, which: Value, if_false: Value, if_true: Value) -> Value:
    return arith.select(which, if_true, if_false)
