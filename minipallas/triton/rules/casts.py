"""Conversions and bitcasts."""

from __future__ import annotations

import math
from typing import Any

import jax.numpy as jnp
import numpy as np

from ...core import compat
from ...core.dtypes import is_float
from ...lowering.expansions import casts
from ...lowering.expansions.casts import CONVERT
from ...lowering.guards import only_if
from ...lowering.ir import Op
from .. import builder as b
from .. import dialect as tt
from ..bindings import arith
from ..bindings import math as math_dialect
from ..builder import Value
from ..capabilities import (
    EXPONENT_ONLY,
    FLOAT4,
    FLOAT8,
    FOUR_BITS,
    NIBBLES,
    OPAQUE_FLOAT8,
    cast_row,
)
from ..module import Context
from .arithmetic import compare
from .registry import any_dtype_emitter, emitter, expansion


def _cell(op: Op) -> tuple[str, Any]:
    return cast_row(op.operand.dtype), op.result.dtype


@emitter(CONVERT, cell=_cell)
def _convert(context: Context, op: Op, x: Value) -> Value:
    source, target = op.operand.dtype, op.result.dtype
    if is_float(source):
        return (_float_to_float if is_float(target) else _float_to_integer)(x, source, target)
    if is_float(target):
        return (arith.sitofp if b.is_signed(source) else arith.uitofp)(b.with_dtype(x, target), x)
    resized = b.resize_integer(x, target, b.is_signed(source))
    return b.low_nibble(resized, target) if target in NIBBLES else resized


def _float_to_float(x: Value, source: np.dtype, target: np.dtype) -> Value:
    type_ = b.with_dtype(x, target)
    if source in FLOAT8:
        return tt.extend_float8(type_, x)
    if target in FLOAT8:
        return _to_float8(x, source, target)
    return (arith.extf if target.itemsize > source.itemsize else arith.truncf)(type_, x)


def _to_float8(x: Value, source: np.dtype, target: np.dtype) -> Value:
    """The instruction saturates, but in JAX an overflow gives infinity, or NaN if there is none."""
    rounded = tt.round_to_float8(b.with_dtype(x, target), x)
    info = jnp.finfo(target)
    halfway = float(info.max) + float(info.eps) * 2.0 ** (info.maxexp - 2)
    halfway_fits = np.isfinite(np.float32(halfway).astype(target))
    overflows = compare(
        "gt" if halfway_fits else "ge", source, math_dialect.absf(x), b.full_like(x, halfway)
    )
    # In both formats, the code after that of the greatest number is the one wanted.
    codes = b.bitcast(rounded, b.INT8)
    return b.bitcast(arith.addi(codes, b.resize_integer(overflows, b.INT8, signed=False)), target)


def _float_to_integer(x: Value, source: np.dtype, target: np.dtype) -> Value:
    """JAX saturates and takes NaN to 0, where LLVM's conversion is undefined."""
    least, greatest = int(jnp.iinfo(target).min), int(jnp.iinfo(target).max)
    convert = arith.fptosi if least else arith.fptoui
    result = convert(b.with_dtype(x, target), arith.maxnumf(x, b.full_like(x, least)))
    too_large = compare("ge", source, x, b.full_like(x, math.ldexp(1, greatest.bit_length())))
    result = arith.select(too_large, b.full_like(result, greatest), result)
    if not least:
        return result
    return arith.select(compare("ne", source, x, x), b.full_like(result, 0), result)


def _converts(sources: Any, targets: Any) -> Any:
    def guard(op: Op, target: object) -> str | None:
        return only_if(op.operand.dtype in sources and op.result.dtype in targets)

    return guard


_FLOAT32, _BYTES = [np.dtype(np.float32)], FLOAT8 | OPAQUE_FLOAT8 | FLOAT4
expansion(CONVERT, guard=_converts(_BYTES, _FLOAT32))(casts.decode_in_software)
expansion(CONVERT, guard=_converts(_FLOAT32, _BYTES))(casts.encode_in_software)
expansion(CONVERT, guard=_converts(EXPONENT_ONLY, _FLOAT32))(casts.decode_exponent)
expansion(CONVERT, guard=_converts(_FLOAT32, EXPONENT_ONLY))(casts.encode_exponent)


def _same_width(op: Op, target: object) -> str | None:
    return only_if(compat.itemsize_bits(op.operand.dtype) == compat.itemsize_bits(op.result.dtype))


@any_dtype_emitter("bitcast_convert_type", guard=_same_width)
def _bitcast(context: Context, op: Op, x: Value) -> Value:
    dtype = op.result.dtype
    return b.low_nibble(x, dtype) if dtype in FOUR_BITS else b.bitcast(x, dtype)
