"""Arithmetic, logic, comparisons and selection, on scalars and vectors alike."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from ...core.dtypes import is_float
from ...lowering.analysis.integers import bounds_of
from ...lowering.expansions.numerics import Array, choose, like
from ...lowering.guards import when
from ...lowering.importer import ir_op
from ...lowering.ir import ArrayType, Op, SelectOp, Trait
from ...lowering.table import TABLE, expand
from ..bindings import arith, ir, math, tpu
from ..capabilities import COMPARISONS, INTEGERS_32, SHIFTS, bits, by_shape
from ..emitter import Emitter, is_extension
from .registers import is_packed_mask, is_replicated
from .registry import BACKEND, emits, expands

_FLOAT, _SIGNED, _UNSIGNED = range(3)  # Booleans count as unsigned.
# The MLIR op for each of those kinds of dtype.
_BY_KIND: dict[str, tuple[Any, Any, Any]] = {
    "add": (arith.addf, arith.addi, arith.addi),
    "sub": (arith.subf, arith.subi, arith.subi),
    "mul": (arith.mulf, arith.muli, arith.muli),
    "div": (arith.divf, arith.divsi, arith.divui),
    "rem": (arith.remf, arith.remsi, arith.remui),
    "max": (arith.maximumf, arith.maxsi, arith.maxui),
    "min": (arith.minimumf, arith.minsi, arith.minui),
    "abs": (math.absf, math.absi, lambda x: x),
}
_FOR_ANY_KIND: dict[str, Any] = {
    "neg": arith.negf,
    "and": arith.andi,
    "or": arith.ori,
    "xor": arith.xori,
    "shift_left": arith.shli,
    "shift_right_logical": arith.shrui,
    "shift_right_arithmetic": arith.shrsi,
    "clz": math.ctlz,
    "population_count": math.ctpop,
    "pow": math.powf,
    **{
        name: getattr(math, name)
        for name in "exp exp2 log log1p sqrt rsqrt tanh sin cos tan atan2 erf floor ceil".split()
    },
}


def _kind(dtype: Any) -> int:
    if is_float(dtype):
        return _FLOAT
    return _SIGNED if jnp.issubdtype(dtype, jnp.signedinteger) else _UNSIGNED


def _define(names: Sequence[str], meaning: Any, is_needed: Callable[[Op], bool]) -> None:
    """Gives integer ops JAX's meaning, where their operands may be ones that MLIR leaves open."""
    for name in names:
        function = functools.partial(meaning, name)
        TABLE.add(expand(name, function, BACKEND, INTEGERS_32, guard=when(is_needed)))


def _may_overshift(op: Op) -> bool:
    low, high = bounds_of(op.rhs)
    return low < 0 or high >= 32


def _shift_in_range(name: str, x: Array, amount: Array) -> Array:
    """Shifts as JAX does: by the width or more, every bit goes. MLIR leaves that undefined."""
    inside = (amount & like(amount, -32)) == 0  # One test for 0 <= amount < 32.
    if name == "shift_right_arithmetic":
        return lax.shift_right_arithmetic(x, choose(inside, amount & 31, 31))
    return choose(inside, getattr(lax, name)(x, amount & 31), 0)


_define(SHIFTS, _shift_in_range, _may_overshift)


def _may_be_undefined(op: Op) -> bool:
    low, high = bounds_of(op.rhs)
    overflows = low <= -1 <= high and bounds_of(op.lhs)[0] == np.iinfo(np.int32).min
    return (overflows or low <= 0 <= high) and "defined" not in op.params


def _divide_as_jax_does(name: str, x: Array, y: Array) -> Array:
    """MLIR leaves x / 0, and the least integer over -1, undefined. JAX gives -1, and wraps."""
    is_zero = y == 0
    negates = y == -1 if x.dtype == np.int32 else None
    divisor = choose(is_zero if negates is None else is_zero | negates, 1, y)
    [result] = ir_op(name, [x, divisor], [ArrayType(x.shape, x.dtype)], defined=True)
    if name == "rem":
        return choose(is_zero, x, result)
    return choose(is_zero, -1, result if negates is None else choose(negates, -x, result))


_define(("div", "rem"), _divide_as_jax_does, _may_be_undefined)


def _has_one_dtype(op: Op) -> bool:
    return all(operand.dtype == op.result.dtype for operand in op.operands)


@emits(*_BY_KIND, *_FOR_ANY_KIND, cell=by_shape, guard=when(_has_one_dtype))
def elementwise(context: Emitter, op: Op, *operands: ir.Value) -> ir.Value:
    build = _FOR_ANY_KIND.get(op.name) or _BY_KIND[op.name][_kind(op.dtype)]
    return build(*operands)


@emits("not", cell=by_shape)
def invert(context: Emitter, op: Op, x: ir.Value) -> ir.Value:
    ones = ~np.zeros((), op.result.dtype)
    return arith.xori(x, context.constant(ones, op.result.dtype, op.result.shape))


@emits("round", cell=by_shape)
def round_(context: Emitter, op: Op, x: ir.Value) -> ir.Value:
    to_even = op.params["rounding_method"] == lax.RoundingMethod.TO_NEAREST_EVEN
    return math.roundeven(x) if to_even else math.round(x)


@emits("reciprocal", cell=by_shape)
def reciprocal(context: Emitter, op: Op, x: ir.Value) -> ir.Value:
    return tpu.reciprocal(x, approx=op.params["approx"], full_range=op.params["full_range"])


@expands("ne", dtypes="float32 bfloat16")
def not_equal(x: Array, y: Array) -> Array:
    """Versions of libtpu disagree on which predicate is true for NaN."""
    return ~(x == y)


@expands("ne", dtypes="bool")
def masks_differ(x: Array, y: Array) -> Array:
    return x ^ y


@expands("eq", dtypes="bool")
def masks_agree(x: Array, y: Array) -> Array:
    return ~(x ^ y)


@emits(*COMPARISONS, cell=by_shape)
def compare(context: Emitter, op: Op, x: ir.Value, y: ir.Value) -> ir.Value:
    kind = _kind(op.dtype)
    if kind == _FLOAT:
        return arith.cmpf(arith.CmpFPredicate[f"O{op.name.upper()}"], x, y)
    is_equality = op.has(Trait.COMMUTATIVE)
    if is_equality and op.result.ndim and all(map(is_extension, (x, y))):
        x = context.opaque(x)  # Or MLIR would compare the narrow values.
    prefix = "" if is_equality else "s" if kind == _SIGNED else "u"
    return arith.cmpi(arith.CmpIPredicate[prefix + op.name], x, y)


def _is_two_way(op: SelectOp) -> bool:
    return len(op.cases) == 2 and op.which.dtype == np.bool_


def _can_select(op: SelectOp) -> bool:
    is_packed = bits(op.result.dtype) < 32
    return _is_two_way(op) and not (is_packed and all(map(is_replicated, op.cases)))


@emits("select_n", cell=by_shape, guard=when(_can_select))
def select(context: Emitter, op: Op, which: ir.Value, no: ir.Value, yes: ir.Value) -> ir.Value:
    """Older libtpus would squeeze a packed mask into the layout of replicated cases."""
    mask, *cases = op.operands
    if is_packed_mask(mask) and all(map(is_replicated, cases)):
        words = context.opaque(context.widen(which, mask.shape, mask.dtype))
        which = context.narrow(words, mask.shape, mask.dtype)
    return arith.select(which, yes, no)


@expands("select_n", dtypes="bool", guard=when(_is_two_way))
def select_masks(which: Array, no: Array, yes: Array) -> Array:
    return (which & yes) | (~which & no)


@expands("pow", dtypes="float32", guard=when(lambda op: _has_one_dtype(op) and not op.result.ndim))
def power_in_a_vector(x: Array, y: Array) -> Array:
    return lax.pow(x.reshape(1, 1), y.reshape(1, 1)).reshape(())


def _through_signed(function: Callable[[Array, Array], Array], x: Array, y: Array) -> Array:
    """Flipping the top bit maps the unsigned order onto the signed one."""
    flipped = ((value ^ np.uint32(2**31)).astype(np.int32) for value in (x, y))
    return function(*flipped).astype(np.uint32) ^ np.uint32(2**31)


TABLE.add(
    expand("max", functools.partial(_through_signed, lax.max), BACKEND, "uint32"),
    expand("min", functools.partial(_through_signed, lax.min), BACKEND, "uint32"),
)
