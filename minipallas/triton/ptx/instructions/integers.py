"""Integer arithmetic. It wraps around."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from ..block import Block
from ..decoding import Instruction, Step, decodes
from ..types import S32, U32, Type

_SIMPLE: dict[str, np.ufunc] = {
    "neg": np.negative,
    "abs": np.abs,
    "min": np.minimum,
    "max": np.maximum,
}


@decodes(*_SIMPLE)
def _simple(op: Instruction) -> Step:
    type_, function = op.take_type(), _SIMPLE[op.opcode]
    if op.take("relu"):
        return op.computing(lambda a, b: np.maximum(function(a, b), 0), type_, type_, type_)
    return op.computing(function, type_, *[type_] * function.nin)


def _high_half(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    wide = object if a.itemsize == 8 else np.dtype(f"{a.dtype.kind}{2 * a.itemsize}")
    return ((a.astype(wide) * b.astype(wide)) >> (8 * a.itemsize)).astype(a.dtype)


def _product(op: Instruction, type_: Type) -> tuple[Callable[..., np.ndarray], Type]:
    part = op.need("lo", "hi", "wide")
    if part == "wide":
        wide = type_.widened
        return lambda a, b: np.multiply(a, b, dtype=wide.dtype), wide
    return np.multiply if part == "lo" else _high_half, type_


@decodes("mul")
def _multiply(op: Instruction) -> Step:
    type_ = op.take_type()
    multiply, result = _product(op, type_)
    return op.computing(multiply, result, type_, type_)


@decodes("add", "sub", "mad", "addc", "subc", "madc")
def _sum(op: Instruction) -> Step:
    """The forms that end in "c" take the carry, or the borrow, that an earlier `.cc` left."""
    type_ = result = op.take_type()
    takes_carry, gives_carry = op.opcode.endswith("c"), op.take("cc")
    combine = np.subtract if op.opcode.startswith("sub") else np.add
    first = op.source(op.operands[1], type_)
    if op.opcode.startswith("mad"):
        multiply, result = _product(op, type_)
        a, b = first, op.source(op.operands[2], type_)

        def first(block: Block) -> np.ndarray:
            return multiply(a(block), b(block))

    second, write = op.source(op.operands[-1], result), op.destination(op.operands[0], result)
    if not (takes_carry or gives_carry):
        return lambda block: write(block, combine(first(block), second(block)))

    def step(block: Block) -> None:
        x, y = (read(block).view(result.raw).astype(object) for read in (first, second))
        exact = combine(x, y + (block.carry.astype(object) if takes_carry else 0))
        if gives_carry:
            carry = (exact >> result.bits) != 0
            block.carry = carry if block.mask is None else np.where(block.mask, carry, block.carry)
        write(block, (exact % (1 << result.bits)).astype(result.raw))

    return step


@decodes("div", "rem")
def _divide(op: Instruction) -> Step:
    """The quotient is rounded towards zero. Dividing by zero does not trap, and gives any value."""
    type_ = op.take_type()

    def divide(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        remainder = np.fmod(a, b)
        result = remainder if op.opcode == "rem" else (a - remainder) // b
        return np.where(b == 0, type_.dtype.type(0x5A5A), result)

    return op.computing(divide, type_, type_, type_)


@decodes("sad")
def _sum_of_absolute_difference(op: Instruction) -> Step:
    type_ = op.take_type()
    return op.computing(lambda a, b, c: c + np.where(a < b, b - a, a - b), *[type_] * 4)


@decodes("dp4a", "dp2a")
def _packed_dot(op: Instruction) -> Step:
    left, right = op.take_type(), op.take_type()
    count = 4 if op.opcode == "dp4a" else 2
    start = 2 if count == 2 and op.need("lo", "hi") == "hi" else 0

    def dot(a: np.ndarray, b: np.ndarray, c: np.ndarray) -> np.ndarray:
        x = a.view(f"{left.dtype.kind}{4 // count}").reshape(-1, count)
        y = b.view(f"{right.dtype.kind}1").reshape(-1, 4)[:, start : start + count]
        return c + (x.astype(np.int32) * y).sum(1, dtype=np.int32)

    return op.computing(dot, S32, U32, U32, S32)
