"""Constants, conversions, and the ops that reinterpret or pack bits."""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from ...core.dtypes import is_float
from ...lowering.analysis.floats import may_be_nan
from ...lowering.expansions import casts
from ...lowering.expansions.numerics import Array, as_signed, choose
from ...lowering.guards import only_if, when
from ...lowering.ir import Op, Value
from ...lowering.table import TABLE, expand, reject
from ..bindings import arith, ir, tpu
from ..capabilities import (
    BFLOAT16,
    BOOL,
    EXPONENT_ONLY,
    FLOAT4,
    FLOAT8,
    FLOAT32,
    INTEGERS,
    INTEGERS_32,
    NARROW_FLOATS,
    SOFTWARE_FLOATS,
    bits,
    by_shape,
    carrier,
)
from ..emitter import Emitter, is_extension
from .registry import BACKEND, emits

_CONVERT = "convert_element_type"


@emits("constant", cell=None)
def constant(context: Emitter, op: Op) -> ir.Value:
    return context.constant(op.params["value"], op.result.dtype)


def _conversion_cell(op: Op) -> tuple[str, Any]:
    return f"{_CONVERT} (to {op.result.dtype})", op.dtype


def _scalars_go_through_words(op: Op) -> bool:
    """The scalar unit converts only to and from 32 bits, and holds narrow floats as integers."""
    dtypes = (op.operand.dtype, op.result.dtype)
    if op.result.ndim:
        return True
    return max(map(bits, dtypes)) == 32 and not NARROW_FLOATS.intersection(dtypes)


def _nan_as_zero(context: Emitter, x: ir.Value, like: Value) -> ir.Value:
    """JAX converts NaN to the integer 0, and the chip to the greatest one."""
    if not may_be_nan(like):
        return x
    is_number = arith.cmpf(arith.CmpFPredicate.OEQ, x, x)
    return arith.select(is_number, x, context.constant(0, like.dtype, like.shape))


@emits(_CONVERT, cell=_conversion_cell, guard=when(_scalars_go_through_words))
def convert(context: Emitter, op: Op, x: ir.Value) -> ir.Value:
    source, result, type_ = op.operand.dtype, op.result.dtype, context.type_of(op.result)
    if x.type == type_:
        return x
    if is_float(source) and not is_float(result):
        return arith.fptosi(type_, _nan_as_zero(context, x, op.operand))
    if is_float(result) and not is_float(source):
        return arith.sitofp(type_, x)
    if source != np.bool_ and bits(result) < bits(source):
        is_extreme = getattr(x.owner, "name", "").startswith(("arith.max", "arith.min"))
        is_mask = is_extension(x) and op.operand.producer.dtype == np.bool_  # type: ignore[union-attr]
        if op.result.ndim and (is_extreme or is_mask):
            x = context.opaque(x)  # Or MLIR would undo the widening.
        return arith.truncf(type_, x) if is_float(source) else arith.trunci(type_, x)
    is_signed = jnp.issubdtype(source, jnp.signedinteger)
    wide = (arith.extf if is_float(source) else arith.extsi if is_signed else arith.extui)(type_, x)
    # MLIR would move scalar arithmetic ahead of the extension, and there is none below 32 bits.
    is_narrow_scalar = not op.result.ndim and source != np.bool_
    return context.opaque(wide) if is_narrow_scalar else wide


def _through_int32(x: Array, *, new_dtype: Any) -> Array:
    return x.astype(np.int32).astype(new_dtype)


def _decode_bfloat16(x: Array) -> Array:
    return lax.bitcast_convert_type(as_signed(x).astype(np.int32) << 16, np.float32)


def _encode_bfloat16(x: Array) -> Array:
    """Keeps the high half of a float32, rounded to the nearest, with ties to even."""
    word = as_signed(x)
    code = choose(x == x, (word + ((word >> 16) & 1) + 0x7FFF) >> 16, 0x7FC0)
    return lax.bitcast_convert_type(code.astype(np.int16), jnp.bfloat16)


def _conversion(function: Any, sources: Any, results: Any) -> Any:
    guard = results and when(lambda op: op.result.dtype in results)
    return expand(_CONVERT, function, BACKEND, sources, guard=guard)


_UINT32 = frozenset({np.dtype(np.uint32)})
_NARROW_INTEGERS = INTEGERS - INTEGERS_32
TABLE.add(
    _conversion(casts.to_bool, None, BOOL),
    _conversion(casts.from_bool, BOOL, FLOAT32),
    _conversion(_through_int32, BOOL, INTEGERS),
    _conversion(_through_int32, _NARROW_INTEGERS, FLOAT32 | _NARROW_INTEGERS),
    _conversion(casts.uint32_to_float32, _UINT32, FLOAT32),
    _conversion(casts.float32_to_uint32, FLOAT32, _UINT32),
    _conversion(casts.float_to_narrow_integer, FLOAT32, _NARROW_INTEGERS),
    # Of the types that Mosaic has, only scalars come this far.
    _conversion(_decode_bfloat16, BFLOAT16, FLOAT32),
    _conversion(_encode_bfloat16, FLOAT32, BFLOAT16),
    _conversion(casts.decode_in_software, SOFTWARE_FLOATS | FLOAT8, FLOAT32),
    _conversion(casts.encode_in_software, FLOAT32, SOFTWARE_FLOATS | FLOAT8),
    _conversion(casts.decode_exponent, EXPONENT_ONLY, FLOAT32),
    _conversion(casts.encode_exponent, FLOAT32, EXPONENT_ONLY),
    expand(
        _CONVERT,
        casts.through_float32,
        BACKEND,
        guard=when(lambda op: np.float32 not in (op.dtype, op.result.dtype)),
    ),
    reject(
        _CONVERT,
        "the scalar unit has no 4-bit floats",
        "Convert the whole array, and then take the element.",
        BACKEND,
        guard=when(lambda op: FLOAT4 & {op.dtype, op.result.dtype}),
    ),
)


def _keeps_width(op: Op) -> bool:
    return bits(op.operand.dtype) == bits(op.result.dtype)


def _keeps_mlir_type(op: Op) -> bool:
    values = (op.operand, op.result)
    is_narrow_scalar = not op.result.ndim and bits(op.dtype) < 32
    are_integers = is_narrow_scalar or not any(is_float(carrier(x.dtype)) for x in values)
    return _keeps_width(op) and are_integers


@emits("bitcast_convert_type", cell=by_shape, guard=when(_keeps_width))
@emits("bitcast_convert_type", cell=None, guard=when(_keeps_mlir_type), name="relabel")
def bitcast(context: Emitter, op: Op, x: ir.Value) -> ir.Value:
    return context.relabel(x, op.result.dtype)


def _packs_rows(op: Op, target: Any) -> str | None:
    native = target.matrix.supports("packed_bitcast", op.result.dtype)
    return only_if(native and op.params["dim"] == op.result.ndim - 2)


@emits("packed_bitcast", guard=_packs_rows)
def packed_bitcast(context: Emitter, op: Op, x: ir.Value) -> ir.Value:
    return tpu.bitcast(context.type_of(op.result), x)


def _packs_halves_or_bytes(op: Op) -> bool:
    return op.result.ndim > 0 and bits(op.params["packed_dtype"]) in (8, 16)


@emits("pack_elementwise", guard=when(_packs_halves_or_bytes))
def pack(context: Emitter, op: Op, *sources: ir.Value) -> ir.Value:
    packed = context.element(np.dtype(op.params["packed_dtype"]))
    return tpu.pack_elementwise(context.type_of(op.result), sources, target_type=packed)


@emits(
    "unpack_elementwise",
    guard=when(lambda op: _packs_halves_or_bytes(op) and op.dtype != "float32"),
)
def unpack(context: Emitter, op: Op, x: ir.Value) -> ir.Value:
    packed, index = context.element(np.dtype(op.params["packed_dtype"])), op.params["index"]
    return tpu.unpack_elementwise(context.type_of(op.result), x, source_type=packed, index=index)


@emits(
    "stochastic_round",
    cell=lambda op: (op.name, op.result.dtype),
    guard=when(lambda op: op.result.ndim),
)
def round_stochastically(context: Emitter, op: Op, x: ir.Value, noise: ir.Value) -> ir.Value:
    return tpu.stochastic_convert(context.type_of(op.result), x, noise)
