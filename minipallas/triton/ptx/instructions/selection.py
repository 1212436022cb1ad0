"""Moves, comparisons and choices between registers."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from .. import rounding
from ..block import Block
from ..decoding import SPACES, WINDOWS, Instruction, Reader, Step, decodes
from ..memory import WINDOW_BITS
from ..types import PRED, U64, Type

Test = Callable[[np.ndarray, np.ndarray], np.ndarray]
_ORDERED: dict[str, Test] = {
    **dict.fromkeys(("lt", "lo"), np.less),
    **dict.fromkeys(("le", "ls"), np.less_equal),
    **dict.fromkeys(("gt", "hi"), np.greater),
    **dict.fromkeys(("ge", "hs"), np.greater_equal),
    "eq": np.equal,
    "ne": lambda a, b: (a < b) | (a > b),
    "num": lambda a, b: (a == a) & (b == b),
}
# Each is true of a NaN, and is the opposite of an ordered test.
_UNORDERED = {
    "equ": "ne",
    "neu": "eq",
    "ltu": "ge",
    "leu": "gt",
    "gtu": "le",
    "geu": "lt",
    "nan": "num",
}
_COMBINE = {"and": np.logical_and, "or": np.logical_or, "xor": np.logical_xor}


@decodes("mov")
def _move(op: Instruction) -> Step:
    type_ = op.take_type()
    return op.computing(lambda x: x, type_, type_)


@decodes("cvta")
def _convert_address(op: Instruction) -> Step:
    combine = np.subtract if op.take("to") else np.add
    start = np.uint64(WINDOWS.get(op.need(*SPACES), 0) << WINDOW_BITS)
    op.need("u64")
    return op.computing(lambda address: combine(address, start), U64, U64)


@decodes("selp")
def _select(op: Instruction) -> Step:
    type_ = op.take_type()

    def select(a: np.ndarray, b: np.ndarray, first: np.ndarray) -> np.ndarray:
        return np.where(first, a, b)

    return op.computing(select, type_, type_, type_, PRED)


def _comparison(op: Instruction, type_: Type) -> Reader:
    name, flushes = op.need(*_ORDERED, *_UNORDERED), op.take("ftz")
    test, is_opposite = _ORDERED[_UNORDERED.get(name, name)], name in _UNORDERED
    left, right = (op.source(operand, type_) for operand in op.operands[1:3])

    def compare(block: Block) -> np.ndarray:
        a, b = left(block), right(block)
        if flushes:
            a, b = rounding.flushed(a), rounding.flushed(b)
        return ~test(a, b) if is_opposite else test(a, b)

    return compare


def _combination(op: Instruction) -> Callable[[Block, np.ndarray], np.ndarray]:
    if (name := op.take(*_COMBINE)) is None:
        return lambda block, result: result
    other = op.source(op.operands[3], PRED)
    return lambda block, result: _COMBINE[name](result, other(block))


@decodes("setp")
def _set_predicate(op: Instruction) -> Step:
    """A second result is the opposite of the first; or for a packed type, the upper half's."""
    type_ = op.take_type()
    compare, combine = _comparison(op, type_), _combination(op)
    writers = [op.destination(operand, PRED) for operand in op.operands[0].split("|")]

    def step(block: Block) -> None:
        result = compare(block)
        both = (result, ~result) if type_.count == 1 else (result[::2], result[1::2])
        values = [combine(block, x) for x in both[: len(writers)]]
        for write, value in zip(writers, values):
            write(block, value)

    return step


@decodes("set")
def _set(op: Instruction) -> Step:
    """True is 1.0 as a float, and every bit set as an integer."""
    result, type_ = op.take_type(), op.take_type()
    compare, combine = _comparison(op, type_), _combination(op)
    write = op.destination(op.operands[0], result)
    dtype = result.dtype if result.is_float else np.dtype(f"i{result.bits // 8 // type_.count}")

    def step(block: Block) -> None:
        value = combine(block, compare(block)).astype(dtype)
        write(block, value if result.is_float else -value)

    return step
