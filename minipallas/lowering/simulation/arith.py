"""The `arith` dialect.

Elementwise handlers never look at an op's shape, so the scalar body of a reduction can run on
whole arrays at once.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from .bits import bit_width, reinterpret, rounded, signed, unsigned, widened, wrap
from .interpreter import Frame, Handler, HandlerTable, Program, Step
from .parsing import Op, from_number
from .values import Poison, Tensor, merge_poison, poison_where

HANDLERS = HandlerTable()

Function = Callable[..., Any]


def elementwise(function: Function, read: Function, write: Function) -> Handler:
    """A handler that computes `write(function(read(operand), ...), result dtype)`."""

    def handler(op: Op, program: Program) -> Step:
        dtype = op.type.dtype

        def step(frame: Frame, *operands: Tensor) -> Tensor:
            data = write(function(*[read(operand.data) for operand in operands]), dtype)
            return Tensor(data, merge_poison(*[operand.poison for operand in operands]))

        return step

    return handler


def unchanged(data: np.ndarray, *_: Any) -> np.ndarray:
    return data


@HANDLERS.handles("arith.constant")
def _constant(op: Op, program: Program) -> Step:
    value = op.attributes["value"]
    constant = Tensor(value if isinstance(value, np.ndarray) else from_number(value, op.type.dtype))
    return lambda frame: constant


@HANDLERS.handles("arith.select")
def _select(op: Op, program: Program) -> Step:
    def step(frame: Frame, condition: Tensor, if_true: Any, if_false: Any) -> Any:
        if isinstance(if_true, Tensor):
            return Tensor.select(condition, if_true, if_false)
        return if_true if program.integer(condition, op, "an address") else if_false

    return step


# Integers

_INTEGER_OPS: list[tuple[str, Function, Function]] = [
    ("addi", np.add, signed),
    ("subi", np.subtract, signed),
    ("muli", np.multiply, signed),
    ("xori", np.bitwise_xor, signed),
    ("maxsi", np.maximum, signed),
    ("minsi", np.minimum, signed),
    ("maxui", np.maximum, unsigned),
    ("minui", np.minimum, unsigned),
    ("extsi", unchanged, signed),
    ("extui", unchanged, unsigned),
    ("trunci", unchanged, unsigned),
    ("index_cast", unchanged, signed),
    ("index_castui", unchanged, unsigned),
]
for _name, _function, _read in _INTEGER_OPS:
    HANDLERS[f"arith.{_name}"] = elementwise(_function, _read, wrap)


@HANDLERS.handles("arith.andi", "arith.ori")
def _absorbing(op: Op, program: Program) -> Step:
    """Masks are built with these, so a defined operand that fixes the result hides poison."""
    function, decisive = (np.bitwise_and, 0) if op.name == "arith.andi" else (np.bitwise_or, -1)
    dtype = op.type.dtype

    def step(frame: Frame, x: Tensor, y: Tensor) -> Tensor:
        data = wrap(function(signed(x.data), signed(y.data)), dtype)
        poison = merge_poison(x.poison, y.poison)
        if poison is None:
            return Tensor(data)
        for operand in (x, y):
            poison = np.where((operand.codes == 0) & (signed(operand.data) == decisive), 0, poison)
        return Tensor(data, poison if poison.any() else None)

    return step


def _truncating_divide(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    return (x - np.fmod(x, y)) // y


def _ceiling_divide(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    return x // y + (x % y != 0).astype(x.dtype)


_DIVISIONS: dict[str, tuple[Function, Function]] = {
    "arith.divsi": (_truncating_divide, signed),
    "arith.divui": (np.floor_divide, unsigned),
    "arith.remsi": (np.fmod, signed),
    "arith.remui": (np.remainder, unsigned),
    "arith.floordivsi": (np.floor_divide, signed),
    "arith.ceildivsi": (_ceiling_divide, signed),
    "arith.ceildivui": (_ceiling_divide, unsigned),
}


@HANDLERS.handles(*_DIVISIONS)
def _divide(op: Op, program: Program) -> Step:
    function, read = _DIVISIONS[op.name]
    dtype = op.type.dtype
    least = -(2 ** (bit_width(dtype) - 1))

    def step(frame: Frame, x: Tensor, y: Tensor) -> Tensor:
        dividend, divisor = read(x.data), read(y.data)
        undefined = divisor == 0
        if read is signed:
            undefined = undefined | ((dividend == least) & (divisor == -1))
        data = wrap(function(dividend, np.where(undefined, 1, divisor)), dtype)
        fresh = poison_where(undefined, Poison.DIVISION, op)
        return Tensor(data, merge_poison(x.poison, y.poison, fresh))

    return step


_SHIFTS: dict[str, tuple[Function, Function]] = {
    "arith.shli": (np.left_shift, unsigned),
    "arith.shrui": (np.right_shift, unsigned),
    "arith.shrsi": (np.right_shift, signed),
}


@HANDLERS.handles(*_SHIFTS)
def _shift(op: Op, program: Program) -> Step:
    function, read = _SHIFTS[op.name]
    dtype = op.type.dtype

    def step(frame: Frame, x: Tensor, amount: Tensor) -> Tensor:
        data = wrap(function(read(x.data), read(amount.data)), dtype)
        fresh = poison_where(unsigned(amount.data) >= bit_width(dtype), Poison.SHIFT, op)
        return Tensor(data, merge_poison(x.poison, amount.poison, fresh))

    return step


@HANDLERS.handles("arith.mului_extended", "arith.mulsi_extended")
def _multiply_extended(op: Op, program: Program) -> Step:
    read = unsigned if "mului" in op.name else signed
    dtype = op.type.dtype
    width = bit_width(dtype)
    exact = object if width == 64 else np.uint64 if read is unsigned else np.int64

    def step(frame: Frame, x: Tensor, y: Tensor) -> list[Tensor]:
        product = np.asarray(read(x.data).astype(exact) * read(y.data).astype(exact), exact)
        halves = (
            np.array(half & (2**width - 1), np.uint64) for half in (product, product >> width)
        )
        return [Tensor(wrap(half, dtype), merge_poison(x.poison, y.poison)) for half in halves]

    return step


# Floats


def maximum(x: np.ndarray, y: np.ndarray, numpy_maximum: Function = np.maximum) -> np.ndarray:
    """IEEE 754's maximum, in which +0 is greater than -0. NumPy may return either zero."""
    return np.where((x == 0) & (y == 0), x + y, numpy_maximum(x, y))


def minimum(x: np.ndarray, y: np.ndarray, numpy_maximum: Function = np.maximum) -> np.ndarray:
    return -maximum(-x, -y, numpy_maximum)


_FLOAT_OPS: dict[str, Function] = {
    "addf": np.add,
    "subf": np.subtract,
    "mulf": np.multiply,
    "divf": np.divide,
    "remf": np.fmod,
    "negf": np.negative,
    "maximumf": maximum,
    "minimumf": minimum,
    "maxnumf": lambda x, y: maximum(x, y, np.fmax),
    "minnumf": lambda x, y: minimum(x, y, np.fmax),
    "extf": unchanged,
    "convertf": unchanged,
}
for _name, _function in _FLOAT_OPS.items():
    HANDLERS[f"arith.{_name}"] = elementwise(_function, widened, rounded)


@HANDLERS.handles("arith.truncf")
def _truncate_float(op: Op, program: Program) -> Step:
    if op.attributes.get("roundingmode", 0) != 0:
        raise program.gap(op, "with a rounding mode other than to nearest")
    return elementwise(unchanged, widened, rounded)(op, program)


# Comparisons, in the order of MLIR's predicate numbers

_ORDERINGS = (np.less, np.less_equal, np.greater, np.greater_equal)
_INTEGER_PREDICATES: list[tuple[Function, Function]] = [
    (np.equal, signed),
    (np.not_equal, signed),
    *((function, read) for read in (signed, unsigned) for function in _ORDERINGS),
]
_FLOAT_RELATIONS = (np.equal, np.greater, np.greater_equal, np.less, np.less_equal, np.not_equal)
_FALSE, _ORDERED, _UNORDERED, _TRUE = 0, 7, 14, 15


@HANDLERS.handles("arith.cmpi")
def _compare_integers(op: Op, program: Program) -> Step:
    function, read = _INTEGER_PREDICATES[op.attributes["predicate"]]
    return elementwise(function, read, unchanged)(op, program)


@HANDLERS.handles("arith.cmpf")
def _compare_floats(op: Op, program: Program) -> Step:
    predicate = op.attributes["predicate"]

    def compare(x: np.ndarray, y: np.ndarray) -> np.ndarray:
        if predicate in (_FALSE, _UNORDERED, _ORDERED, _TRUE):
            related: Any = np.bool_(predicate in (_ORDERED, _TRUE))
        else:
            related = _FLOAT_RELATIONS[predicate % _ORDERED - 1](x, y)
        return np.where(np.isnan(x) | np.isnan(y), predicate > _ORDERED, related)

    return elementwise(compare, widened, unchanged)(op, program)


# Conversions

HANDLERS["arith.bitcast"] = elementwise(unchanged, unchanged, reinterpret)


def _integer_to_float(data: np.ndarray, dtype: np.dtype) -> np.ndarray:
    # A 64-bit integer is not exact in float64, so it goes straight to a dtype that NumPy has.
    return data.astype(dtype) if dtype.itemsize >= 4 else rounded(data.astype(np.float64), dtype)


HANDLERS["arith.sitofp"] = elementwise(unchanged, signed, _integer_to_float)
HANDLERS["arith.uitofp"] = elementwise(unchanged, unsigned, _integer_to_float)


def saturate(data: np.ndarray, dtype: np.dtype, is_signed: bool) -> tuple[np.ndarray, np.ndarray]:
    """Floats as integers, toward zero and clamped (NaN gives 0); and where they did not fit."""
    width = bit_width(dtype)
    low, end = (-(2 ** (width - 1)), 2 ** (width - 1)) if is_signed else (0, 2**width)
    wide = np.int64 if is_signed else np.uint64
    whole = np.trunc(data.astype(np.float64))
    too_low, too_high = whole < float(low), whole >= float(end)
    misfit = too_low | too_high | np.isnan(whole)
    inside = np.where(misfit, 0, whole).astype(wide)
    clamped = np.where(too_low, wide(low), np.where(too_high, wide(end - 1), inside))
    return wrap(clamped, dtype), misfit


@HANDLERS.handles("arith.fptosi", "arith.fptoui")
def _float_to_integer(op: Op, program: Program) -> Step:
    def step(frame: Frame, x: Tensor) -> Tensor:
        data, misfit = saturate(x.data, op.type.dtype, op.name == "arith.fptosi")
        return Tensor(data, merge_poison(x.poison, poison_where(misfit, Poison.CONVERSION, op)))

    return step
