"""Floating-point arithmetic. What a GPU approximates is computed in float64 and rounded once."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from .. import rounding
from ..decoding import Instruction, Step, decodes_floats
from ..types import F64, PRED, TYPES, Type

MODES = ("rn", "rz", "rm", "rp")


def _arithmetic(
    op: Instruction, type_: Type, function: Callable[..., np.ndarray], narrow: Type | None = None
) -> Step:
    """The step for `function`, with the modifiers that any such instruction may have.

    In an instruction of mixed precision, every operand but the last has the type `narrow`.
    """
    flushes, saturates, rectifies = op.take("ftz"), op.take("sat"), op.take("relu")

    def compute(*operands: np.ndarray) -> np.ndarray:
        result = function(*(map(rounding.flushed, operands) if flushes else operands))
        if flushes:
            result = rounding.flushed(result)
        if saturates:
            result = saturated(result)
        if rectifies:
            result = np.where(result < 0, result.dtype.type(0), result)
        return rounding.canonical(result)

    return op.computing(compute, type_, *[narrow or type_] * (len(op.operands) - 2), type_)


def saturated(x: np.ndarray) -> np.ndarray:
    """Clamped to between 0 and 1. NaN becomes 0."""
    return np.where(x > 0, np.minimum(x, x.dtype.type(1)), x.dtype.type(0))


_NEAREST = {"add": np.add, "sub": np.subtract, "mul": np.multiply}


@decodes_floats(*_NEAREST, "fma", "mad")
def _exact(op: Instruction) -> Step:
    type_, mode = op.take_type(), op.take(*MODES) or "rn"
    narrow = TYPES.get(op.take("f16", "bf16") or "")
    if mode == "rn" and op.opcode in _NEAREST and narrow is None:
        return _arithmetic(op, type_, _NEAREST[op.opcode])

    def as_fma(a: np.ndarray, b: np.ndarray, c: np.ndarray | None = None) -> np.ndarray:
        if op.opcode == "mul":
            c = np.full(a.shape, 0.0 if mode == "rm" else -0.0)  # It changes no sum.
        elif c is None:
            b, c = np.ones(a.shape), b if op.opcode == "add" else -b
        return rounding.fused(a, b, c, type_, mode)

    return _arithmetic(op, type_, as_fma, narrow)


_IN_FLOAT64: dict[str, Callable[..., np.ndarray]] = {
    "div": np.divide,
    "rcp": np.reciprocal,
    "sqrt": np.sqrt,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "sin": np.sin,
    "cos": np.cos,
    "tanh": np.tanh,
    "ex2": np.exp2,
    "lg2": np.log2,
}


@decodes_floats(*_IN_FLOAT64)
def _function(op: Instruction) -> Step:
    """A quotient or root of narrower floats is never so near a boundary that float64 hides it."""
    type_, function = op.take_type(), _IN_FLOAT64[op.opcode]
    mode = op.take(*(MODES[:1] if type_ is F64 else MODES)) or "rn"
    op.take("approx", "full")

    def compute(*operands: np.ndarray) -> np.ndarray:
        return rounding.rounded(function(*(x.astype(np.float64) for x in operands)), type_, mode)

    return _arithmetic(op, type_, compute)


@decodes_floats("neg", "abs")
def _sign(op: Instruction) -> Step:
    type_, function = op.take_type(), np.negative if op.opcode == "neg" else np.abs
    if op.take("ftz"):
        return op.computing(lambda x: function(rounding.flushed(x)), type_, type_)
    return op.computing(function, type_, type_)


@decodes_floats("copysign")
def _copy_sign(op: Instruction) -> Step:
    return op.computing(lambda sign, x: np.copysign(x, sign), *[op.take_type()] * 3)


def extreme(name: str, a: np.ndarray, b: np.ndarray, keeps_nan: bool) -> np.ndarray:
    """The "min" or "max", where -0 is less than 0."""
    is_less = (a < b) | ((a == b) & np.signbit(a))
    result = np.where(is_less == (name == "min"), a, b)
    return np.where(a != a, a if keeps_nan else b, np.where(b != b, b if keeps_nan else a, result))


@decodes_floats("min", "max")
def _extreme(op: Instruction) -> Step:
    keeps_nan, takes_magnitudes = bool(op.take("NaN")), op.take("abs")

    def choose(*operands: np.ndarray) -> np.ndarray:
        result, *others = map(np.abs, operands) if takes_magnitudes else operands
        for other in others:
            result = extreme(op.opcode, result, other, keeps_nan)
        return result

    return _arithmetic(op, op.take_type(), choose)


_CLASSES: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "finite": np.isfinite,
    "infinite": np.isinf,
    "number": lambda x: x == x,
    "notanumber": np.isnan,
    "normal": lambda x: np.isfinite(x) & (rounding.flushed(x) == x),
    "subnormal": lambda x: np.isfinite(x) & (rounding.flushed(x) != x),
}


@decodes_floats("testp")
def _classify(op: Instruction) -> Step:
    return op.computing(_CLASSES[op.need(*_CLASSES)], PRED, op.take_type())
