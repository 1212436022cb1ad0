"""Changes of dtype. Floats of 8 bits are converted in software."""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
import numpy as np

from ....lowering.expansions.casts import (
    CONVERT,
    decode_exponent,
    decode_in_software,
    encode_exponent,
    encode_in_software,
)
from ....lowering.guards import Guard, when
from ....lowering.ir import Op
from ....lowering.matrix import DTypes, dtype_set
from ....lowering.table import TABLE, expand
from ..assembly import Code, Reg, integer
from ..capabilities import BOOL, EXPONENT_ONLY, FLOAT8, FLOATS, HALVES, INTEGERS, NIBBLES
from ..elements import is_signed, normalised, number, register_kind
from .registry import BACKEND, per_element

_FLOAT32 = dtype_set("float32")
_WHOLE = INTEGERS | NIBBLES


def _between(sources: DTypes, results: DTypes) -> Guard:
    return when(lambda op: op.operand.dtype in sources and op.result.dtype in results)


def _conversion(sources: DTypes, results: DTypes, cost: int = 1) -> Any:
    return per_element(CONVERT, cost=cost, cell=None, guard=_between(sources, results))


@per_element(CONVERT, cost=0, cell=None, guard=when(lambda op: op.dtype == op.result.dtype))
def unchanged(code: Code, op: Op, x: Reg) -> Reg:
    return x


@_conversion(_WHOLE | BOOL, _WHOLE)
def integer_to_integer(code: Code, op: Op, x: Reg) -> Reg:
    dtype = op.result.dtype
    resized = code.resize(x, register_kind(dtype), is_signed(op.operand.dtype))
    return normalised(code, resized, dtype)


@_conversion(_WHOLE | BOOL, FLOATS)
def integer_to_float(code: Code, op: Op, x: Reg) -> Reg:
    opcode = "sitofp" if is_signed(op.operand.dtype) else "uitofp"
    return code.cast(opcode, x, register_kind(op.result.dtype))


@_conversion(FLOATS, _WHOLE, cost=5)
def float_to_integer(code: Code, op: Op, x: Reg) -> Reg:
    """Converts with saturation. NaN becomes 0."""
    dtype = op.result.dtype
    kind, least, most = register_kind(dtype), int(jnp.iinfo(dtype).min), int(jnp.iinfo(dtype).max)
    result = code.cast("fptosi" if is_signed(dtype) else "fptoui", x, kind)
    for test, bound, value in ("oge", most + 1, most), ("ole", least, least), ("uno", 0, 0):
        is_beyond = code.binary(f"fcmp {test}", x, number(float(bound), x))
        result = code.select(is_beyond, integer(value, kind), result)
    return result


@_conversion(FLOATS, FLOATS)
def float_to_float(code: Code, op: Op, x: Reg) -> Reg:
    opcode = "fpext" if x.kind == "float" else "fptrunc"
    return code.cast(opcode, x, register_kind(op.result.dtype))


@_conversion(HALVES, _FLOAT32)
def half_to_float32(code: Code, op: Op, x: Reg) -> Reg:
    if op.dtype == np.float16:
        return code.cast("fpext", code.cast("bitcast", x, "half"), "float")
    return code.cast("bitcast", code.binary("shl", code.cast("zext", x, "i32"), 16), "float")


@_conversion(_FLOAT32, HALVES, cost=4)
def float32_to_half(code: Code, op: Op, x: Reg) -> Reg:
    """Rounds to the nearest, and a tie to even."""
    if op.result.dtype == np.float16:
        return code.cast("bitcast", code.cast("fptrunc", x, "half"), "i16")
    bits = code.cast("bitcast", x, "i32")
    is_odd = code.binary("and", code.binary("lshr", bits, 16), 1)
    rounded = code.binary("add", code.binary("add", bits, 0x7FFF), is_odd)
    quiet_nan = code.binary("or", bits, 1 << 22)  # Its high half is still a NaN.
    bits = code.select(code.binary("fcmp uno", x, x), quiet_nan, rounded)
    return code.cast("trunc", code.binary("lshr", bits, 16), "i16")


TABLE.add(
    expand(CONVERT, decode_in_software, BACKEND, guard=_between(FLOAT8, _FLOAT32)),
    expand(CONVERT, encode_in_software, BACKEND, guard=_between(_FLOAT32, FLOAT8)),
    expand(CONVERT, decode_exponent, BACKEND, guard=_between(EXPONENT_ONLY, _FLOAT32)),
    expand(CONVERT, encode_exponent, BACKEND, guard=_between(_FLOAT32, EXPONENT_ONLY)),
)


@per_element(
    "bitcast_convert_type",
    cost=0,
    cell=None,
    guard=when(lambda op: op.operand.shape == op.result.shape),
)
def bitcast(code: Code, op: Op, x: Reg) -> Reg:
    dtype = op.result.dtype
    return normalised(code, code.cast("bitcast", x, register_kind(dtype)), dtype)
