"""Ops that compute each position alone: arithmetic, functions of floats and changes of type."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from ..definition import Cost, Dimensions, Fold
from ..definition import Trait as T
from ..nodes import Op, Type, Value, operand_at, operands_from
from .registry import OPAQUE, aligned, all_but, by_size, define, if_same_type, never, unrelated
from .requirements import (
    BOOL,
    is_integer,
    require,
    require_arrays,
    require_result,
    require_same,
)


class SelectOp(Op):
    """Each element comes from the one of `cases` that `which`, a bool or an integer, numbers."""

    __slots__ = ()
    which, cases = operand_at(0), operands_from(1)

    @property
    def dtype(self) -> np.dtype:
        return self.result.dtype


class ConvertOp(Op):
    """Converts its `operand` to the dtype of its result."""

    __slots__ = ()


class BitcastOp(Op):
    """Reads the bits of its `operand` as another dtype. A last axis makes up for another width."""

    __slots__ = ()


# Type rules


def _check_shapes(op: Op) -> None:
    require_arrays(op)
    require(op.results, "it has no result")
    for value in (*op.operands, *op.results):
        require_same("a shape", value.shape, op.result.shape)
    require(op.params.get("out_dtype") is None, "it also converts")


def _check_one_dtype(op: Op, result: np.dtype | None = None) -> None:
    _check_shapes(op)
    for value in op.data:
        require_same("an operand's dtype", value.dtype, op.operand.dtype)
    require_same("its dtype", op.result.dtype, op.operand.dtype if result is None else result)


_check_test = functools.partial(_check_one_dtype, result=BOOL)


def _check_select(op: SelectOp) -> None:
    _check_one_dtype(op)
    is_flag = op.which.dtype == BOOL
    require(len(op.cases) <= 2 if is_flag else is_integer(op.which), "it has a bad index")


def _gives_dtype(parameter: str) -> Callable[[Op], None]:
    def check(op: Op) -> None:
        _check_shapes(op)
        require_result(op, op.operand.shape, op.params[parameter])

    return check


def _check_bitcast(op: Op) -> None:
    x, result = op.operand, op.result
    require_same("its dtype", result.dtype, op.params["new_dtype"])
    require(x.shape[: result.ndim] == result.shape[: x.ndim], "it changes a leading axis")


def _check_packed_bitcast(op: Op) -> None:
    require_arrays(op)
    require_same("its dtype", op.result.dtype, op.params["ty"])
    require_same("its rank", op.result.ndim, op.operand.ndim)


def _check_polynomial(op: Op) -> None:
    require_arrays(op)
    require_result(op, np.broadcast_shapes(*(x.shape for x in op.operands)))


# Costs


def _flops(each: int) -> Callable[[Op], Cost]:
    """`each` for every element. The arithmetic of scalar indices is left out."""

    def cost(op: Op) -> Cost:
        is_index = op.result.dtype.kind in "biu" and not op.result.ndim
        return Cost(op.result.size, 0 if is_index else each * op.result.size)

    return cost


def _transcendental(op: Op) -> Cost:
    return Cost(op.result.size, transcendentals=op.result.size)


def _integer_power_cost(op: Op) -> Cost:
    """This is upstream's count, which is one more than the least."""
    power = op.params["y"]
    squarings = abs(power).bit_length() - 1
    return _flops(0 if power in (0, 1) else squarings + power.bit_count() + (power < 0))(op)


def _polynomial_cost(op: Op) -> Cost:
    return _flops(2 * max(len(op.operands) - 2, 0))(op)


# Folds


def _neutral(number: int, commutes: bool) -> Fold:
    """The fold of an integer op that `number` on its right leaves unchanged."""

    def fold(operands: Sequence[Value], result: Type, params: Mapping[str, Any]) -> Value | None:
        if not jnp.issubdtype(result.dtype, jnp.integer):
            return None
        orders = (operands, operands[::-1]) if commutes else (operands,)
        return next(
            (x for x, other in orders if other.constant == number and x.type == result), None
        )

    return fold


def _fold_select(operands: Sequence[Value], *_: Any) -> Value | None:
    which, *cases = operands
    if (number := which.constant) is None:
        return None
    return cases[min(max(int(number), 0), len(cases) - 1)]


def _elementwise(names: str, operands: str, *traits: T, **rest: Any) -> None:
    usual = {"check": _check_one_dtype, "dimensions": aligned, "cost": by_size, "fold": never}
    define(names, operands, T.ELEMENTWISE, *traits, **usual | rest)


# Arithmetic

_arithmetic = functools.partial(_elementwise, cost=_flops(1))
_division = functools.partial(_arithmetic, notes="defined", instructions=6)
_shift = functools.partial(_elementwise, instructions=2)

_arithmetic("add", "x y", T.MODULAR, T.COMMUTATIVE, fold=_neutral(0, True))
_arithmetic("sub", "x y", T.MODULAR, fold=_neutral(0, False))
_arithmetic(
    "mul", "x y", T.MODULAR, T.COMMUTATIVE, fold=_neutral(1, True), fixed={"out_dtype": None}
)
_division("div", "x y", T.EXACT, fold=_neutral(1, False))
_division("rem", "x y", T.EXACT, T.JUMPS)
_arithmetic("and or xor", "x y", T.MODULAR, T.COMMUTATIVE, T.BITWISE)
_arithmetic("not", "x", T.MODULAR, T.BITWISE)
_arithmetic("neg square", "x", T.MODULAR)
_arithmetic("max min", "x y", T.EXACT, T.COMMUTATIVE)
_arithmetic("mulhi", "x y", T.FORMAT_BOUND)
_elementwise("integer_pow", "x", T.MODULAR, params="y", cost=_integer_power_cost)
_elementwise("abs", "x", T.EXACT, check=_check_shapes)
_elementwise("sign", "x", T.EXACT, T.JUMPS)
_elementwise("clamp", "low x high", T.EXACT, cost=_flops(2))
_elementwise("eq ne", "x y", T.EXACT, T.COMPARISON, T.COMMUTATIVE, check=_check_test)
_elementwise("lt le gt ge", "x y", T.EXACT, T.COMPARISON, check=_check_test)
_elementwise("eq_to lt_to le_to", "x y", check=_check_test)
_shift("shift_left shift_right_arithmetic", "x amount", T.SHIFT)
_shift("shift_right_logical", "x amount", T.SHIFT, T.UNSIGNED)
_elementwise("population_count clz", "x", T.UNSIGNED, T.COUNTS_BITS)
_elementwise("nextafter", "x y", T.FORMAT_BOUND)
_elementwise(
    "select_n",
    "which *cases",
    T.MOVES,
    op_class=SelectOp,
    data=slice(1, None),
    check=_check_select,
    fold=_fold_select,
)
# It has 20 rounds of an addition, a rotation and an exclusive or.
_elementwise("threefry2x32", "key0 key1 x0 x1", cost=_flops(60))

# Functions of floats

_function = functools.partial(_elementwise, cost=_transcendental, instructions=24)
_ANY_ACCURACY = {"accuracy": None}

_function("sqrt rsqrt", "x", fixed=_ANY_ACCURACY, instructions=8)
_function("exp exp2 tanh", "x", fixed=_ANY_ACCURACY, instructions=16)
_function("expm1 log log2 log1p logistic cbrt erfc", "x", fixed=_ANY_ACCURACY)
_function("sin cos tan", "x", fixed=_ANY_ACCURACY, instructions=30)
_function(
    """exp2m1 log2p1 sinh cosh asin acos atan asinh acosh atanh sinpi cospi tanpi asinpi acospi
    atanpi erf erf_inv lgamma digamma approx_tanh bessel_i0e bessel_i1e""",
    "x",
)
_function("atan2 atan2pi igamma igammac igamma_grad_a zeta polygamma", "x y")
_function("pow", "x y", check=_check_shapes)
_function("regularized_incomplete_beta", "a b x")
_arithmetic("floor ceil", "x", T.JUMPS)
_arithmetic("round", "x", T.JUMPS, params="rounding_method")
_arithmetic("reciprocal", "x", notes="approx full_range")
_elementwise("one_minus_square", "x", cost=_flops(2))
_elementwise("fma fmuladd", "a b c", cost=_flops(2))
_elementwise("is_finite", "x", check=_check_test)
_elementwise("real imag", "x", check=_check_shapes)
_elementwise("complex", "x y", check=_check_shapes)
define(
    "polynomial",
    "x *coefficients",
    notes="unroll",
    check=_check_polynomial,
    dimensions=unrelated,
    cost=_polynomial_cost,
    fold=never,
)

# Changes of type


def _leading_axes(op: Op) -> Dimensions:
    shared = min(op.operand.ndim, op.result.ndim)
    return Dimensions(((*range(shared), *[None] * (op.operand.ndim - shared)),))


_retyping = functools.partial(define, dimensions=aligned, cost=by_size, fold=never)

_elementwise(
    "convert_element_type",
    "x",
    T.FORMAT_BOUND,
    op_class=ConvertOp,
    params="new_dtype",
    notes="weak_type",
    check=_gives_dtype("new_dtype"),
    fold=if_same_type,
)
_elementwise("reduce_precision", "x", T.FORMAT_BOUND, params="exponent_bits mantissa_bits")
_retyping(
    "bitcast_convert_type",
    "x",
    T.FORMAT_BOUND,
    T.JUMPS,
    op_class=BitcastOp,
    params="new_dtype",
    check=_check_bitcast,
    dimensions=_leading_axes,
    fold=if_same_type,
)
_retyping(
    "packed_bitcast",
    "x",
    T.FORMAT_BOUND,
    T.JUMPS,
    params="ty dim",
    check=_check_packed_bitcast,
    dimensions=lambda op: all_but(op, [op.params["dim"] % op.result.ndim]),
)
_retyping("pack_elementwise", "*parts", T.FORMAT_BOUND, params="packed_dtype", check=_check_shapes)
_retyping(
    "unpack_elementwise",
    "x",
    T.FORMAT_BOUND,
    params="index packed_dtype unpacked_dtype",
    check=_gives_dtype("unpacked_dtype"),
)
_retyping(
    "stochastic_round",
    "x bits",
    T.FORMAT_BOUND,
    params="target_dtype",
    check=_gives_dtype("target_dtype"),
)
define(
    "elementwise_inline_asm",
    "*args",
    params="asm constraints pack results",
    check=require_arrays,
    **OPAQUE,
)
