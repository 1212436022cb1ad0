"""Arithmetic, with JAX's results where LLVM's instruction would trap or give an undefined value.

A product is never fused with a sum. An array may be computed in several loops, and must be rounded
alike in each, or `x * y - max(x * y)` would not be zero.
"""

from __future__ import annotations

import functools
import itertools

import numpy as np

from ....core.dtypes import is_float
from ....lowering.ir import Op, Trait, names_with
from ....lowering.table import own_row
from ..arrays import Array, mapped
from ..assembly import Code, Reg, integer
from ..elements import is_signed
from ..emitter import Emitter
from .registry import emits, per_element


def _sign(dtype: np.dtype) -> str:
    return "s" if is_signed(dtype) else "u"


def combine(code: Code, name: str, dtype: np.dtype, x: Reg, y: Reg) -> Reg:
    """Applies one of add, sub, mul, max, min, and, or and xor."""
    if name in ("max", "min"):
        return code.intrinsic(f"{name}imum" if is_float(dtype) else _sign(dtype) + name, x, y)
    return code.binary(f"f{name}" if is_float(dtype) else name, x, y)


@per_element("add", "sub", "mul", "max", "min", "and", "or", "xor")
def binary(code: Code, op: Op, x: Reg, y: Reg) -> Reg:
    return combine(code, op.name, op.result.dtype, x, y)


@per_element("div", "rem")
def divide(code: Code, op: Op, x: Reg, y: Reg) -> Reg:
    dtype = op.result.dtype
    if is_float(dtype):
        return code.binary(f"f{op.name}", x, y)
    if (divisor := op.rhs.constant) is not None and divisor > 0:
        return code.binary(_sign(dtype) + op.name, x, int(divisor))
    traps = by_zero = code.binary("icmp eq", y, 0)
    if is_signed(dtype):
        is_least = code.binary("icmp eq", x, int(np.iinfo(dtype).min))
        traps = code.binary(
            "or", traps, code.binary("and", is_least, code.binary("icmp eq", y, -1))
        )
    result = code.binary(_sign(dtype) + op.name, x, code.select(traps, integer(1, y.kind), y))
    return code.select(by_zero, integer(-1, x.kind) if op.name == "div" else x, result)


@per_element("neg")
def negate(code: Code, op: Op, x: Reg) -> Reg:
    if is_float(op.result.dtype):
        return code.pure(f"fneg {x}", x.kind, x.width, x)
    return code.binary("sub", integer(0, x.kind), x)


@per_element("abs")
def absolute(code: Code, op: Op, x: Reg) -> Reg:
    if is_float(op.result.dtype):
        return code.intrinsic("fabs", x)
    return code.intrinsic("abs", x, flag="i1 false") if is_signed(op.result.dtype) else x


@per_element("not")
def invert(code: Code, op: Op, x: Reg) -> Reg:
    return code.binary("xor", x, -1)


@per_element(*names_with(Trait.SHIFT))
def shift(code: Code, op: Op, x: Reg, amount: Reg) -> Reg:
    bits = 8 * op.result.dtype.itemsize
    if op.name == "shift_right_arithmetic":
        return code.binary("ashr", x, code.intrinsic("umin", amount, integer(bits - 1, x.kind)))
    shifted = code.binary("shl" if op.name == "shift_left" else "lshr", x, amount)
    return code.select(code.binary("icmp ult", amount, bits), shifted, integer(0, x.kind))


@per_element("population_count", "clz")
def count_bits(code: Code, op: Op, x: Reg) -> Reg:
    return (
        code.intrinsic("ctlz", x, flag="i1 false")
        if op.name == "clz"
        else code.intrinsic("ctpop", x)
    )


_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_KEY_PARITY = 0x1BD11BDA


@emits("threefry2x32", cell=own_row)
def threefry(context: Emitter, op: Op, *operands: Array) -> list[Array]:
    """Gives two words. A recipe computes both, and a loop that needs both shares the code."""
    code = context.code
    add = functools.partial(code.binary, "add")

    def word(number: int, key0: Reg, key1: Reg, x: Reg, y: Reg) -> Reg:
        keys = key0, key1, code.binary("xor", code.binary("xor", key0, key1), _KEY_PARITY)
        x, y = add(x, key0), add(y, key1)
        for group, rotations in zip(range(1, 6), itertools.cycle(_ROTATIONS)):
            for distance in rotations:
                x = add(x, y)
                y = code.binary("xor", x, code.intrinsic("fshl", y, y, integer(distance, "i32")))
            x, y = add(x, keys[group % 3]), add(add(y, keys[(group + 1) % 3]), group)
        return (x, y)[number]

    return [mapped(functools.partial(word, n), op.result.dtype, operands, 80) for n in range(2)]
