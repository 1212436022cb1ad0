"""Logic, shifts, and fields of bits."""

from __future__ import annotations

import numpy as np

from ..decoding import Instruction, Step, decodes
from ..types import U32

_LOGIC: dict[str, np.ufunc] = {
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
}


@decodes(*_LOGIC)
def _logic(op: Instruction) -> Step:
    type_, function = op.take_type(), _LOGIC[op.opcode]
    return op.computing(function, type_, *[type_] * function.nin)


@decodes("lop3.b32")
def _truth_table(op: Instruction) -> Step:
    table = op.number(op.operands[4])

    def look_up(a: np.ndarray, b: np.ndarray, c: np.ndarray, _: np.ndarray) -> np.ndarray:
        result = np.zeros_like(a)
        for row in (row for row in range(8) if (table >> row) & 1):
            result |= (a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c)
        return result

    return op.computing(look_up, *[U32] * 5)


@decodes("shl", "shr")
def _shift(op: Instruction) -> Step:
    """Decodes a shift. As in NumPy, one by the width leaves only the sign."""
    type_ = op.take_type()
    shift = np.left_shift if op.opcode == "shl" else np.right_shift
    return op.computing(
        lambda x, n: shift(x, np.minimum(n, type_.bits).astype(x.dtype)), type_, type_, U32
    )


def _joined(low: np.ndarray, high: np.ndarray) -> np.ndarray:
    return (high.astype(np.uint64) << 32) | low


def _amount(n: np.ndarray, mode: str) -> np.ndarray:
    return n & 31 if mode == "wrap" else np.minimum(n, 32)


@decodes("shf")
def _funnel_shift(op: Instruction) -> Step:
    direction, mode, _ = op.need("l", "r"), op.need("clamp", "wrap"), op.need("b32")

    def shift(low: np.ndarray, high: np.ndarray, n: np.ndarray) -> np.ndarray:
        both, n = _joined(low, high), _amount(n, mode)
        return (both >> (n if direction == "r" else 32 - n)).astype(np.uint32)

    return op.computing(shift, *[U32] * 4)


def _ones(count: np.ndarray) -> np.ndarray:
    return (np.uint64(1) << count.astype(np.uint64)) - np.uint64(1)


@decodes("bfe")
def _extract_field(op: Instruction) -> Step:
    type_ = op.take_type()

    def extract(x: np.ndarray, start: np.ndarray, length: np.ndarray) -> np.ndarray:
        start = np.minimum(start & 255, type_.bits).astype(x.dtype)
        spare = (type_.bits - np.minimum(length & 255, type_.bits)).astype(x.dtype)
        return ((x >> start) << spare) >> spare

    return op.computing(extract, type_, type_, U32, U32)


@decodes("bfi")
def _insert_field(op: Instruction) -> Step:
    type_ = op.take_type()

    def insert(field: np.ndarray, x: np.ndarray, at: np.ndarray, length: np.ndarray) -> np.ndarray:
        at = (at & 255).astype(x.dtype)
        mask = _ones(length & 255).astype(x.dtype) << at
        return (x & ~mask) | ((field << at) & mask)

    return op.computing(insert, type_, type_, type_, U32, U32)


@decodes("szext")
def _extend(op: Instruction) -> Step:
    mode, type_ = op.need("clamp", "wrap"), op.take_type()

    def extend(x: np.ndarray, n: np.ndarray) -> np.ndarray:
        spare = (32 - _amount(n, mode)).astype(x.dtype)
        return (x << spare) >> spare

    return op.computing(extend, type_, type_, U32)


@decodes("bmsk")
def _mask(op: Instruction) -> Step:
    mode, _ = op.need("clamp", "wrap"), op.need("b32")
    return op.computing(
        lambda at, n: (_ones(_amount(n, mode)) << _amount(at, mode)).astype(np.uint32), *[U32] * 3
    )


def _bit_length(x: np.ndarray) -> np.ndarray:
    for step in (1, 2, 4, 8, 16, 32):
        x = x | (x >> step)
    return np.bitwise_count(x).astype(np.uint32)


@decodes("popc", "clz")
def _count(op: Instruction) -> Step:
    type_ = op.take_type()
    if op.opcode == "popc":
        return op.computing(lambda x: np.bitwise_count(x).astype(np.uint32), U32, type_)
    return op.computing(lambda x: type_.bits - _bit_length(x), U32, type_)


@decodes("bfind")
def _find_top_bit(op: Instruction) -> Step:
    as_shift, type_ = op.take("shiftamt"), op.take_type()

    def find(x: np.ndarray) -> np.ndarray:
        length = _bit_length(np.where(x < 0, ~x, x).view(type_.raw))
        return np.where((length > 0) & bool(as_shift), type_.bits - length, length - 1)

    return op.computing(find, U32, type_)


@decodes("brev")
def _reverse(op: Instruction) -> Step:
    def reverse(x: np.ndarray) -> np.ndarray:
        flipped = np.packbits(np.unpackbits(x.view(np.uint8)), bitorder="little")
        return flipped.view(x.dtype).byteswap()

    type_ = op.take_type()
    return op.computing(reverse, type_, type_)


@decodes("prmt.b32")
def _permute_bytes(op: Instruction) -> Step:
    """Each nibble of the selector names a byte; with its top bit, only that byte's sign."""
    nibbles = np.arange(0, 16, 4, dtype=np.uint32)

    def permute(low: np.ndarray, high: np.ndarray, selector: np.ndarray) -> np.ndarray:
        choice = selector[:, None] >> nibbles
        chosen = (_joined(low, high)[:, None] >> (8 * (choice & 7))).astype(np.int8)
        return np.where(choice & 8, chosen >> 7, chosen).view(np.uint32).ravel()

    return op.computing(permute, *[U32] * 4)
