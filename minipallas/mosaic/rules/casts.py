"""Constants, conversions, and the ops that reinterpret or pack bits."""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from ...core.dtypes import is_float
from ...lowering.expansions import casts
from ...lowering.expansions.numerics import Array, as_signed, choose
from ...lowering.ir import Op
from ...lowering.table import TABLE, expand, only_if, reject
from ..bindings import arith, ir, tpu
from ..capabilities import (
    BOOL,
    EXPONENT_ONLY,
    FLOAT4,
    FLOAT32,
    INTEGERS,
    INTEGERS_32,
    SOFTWARE_FLOATS,
    bits,
    by_shape,
    carrier,
)
from ..emitter import Emitter, is_extension
from .registry import BACKEND, emits, expands, when

_CONVERT = "convert_element_type"


@emits("constant", cell=None)
def constant(context: Emitter, op: Op) -> ir.Value:
    return context.constant(op.params["value"], op.result.dtype)


def _conversion_cell(op: Op) -> tuple[str, Any]:
    return f"{_CONVERT} (to {op.result.dtype})", op.dtype


def _scalars_go_through_words(op: Op) -> bool:
    """The scalar unit converts only to and from 32 bits, and not from 4-bit floats."""
    dtypes = (op.operand.dtype, op.result.dtype)
    if op.result.ndim:
        return True
    return max(map(bits, dtypes)) == 32 and not FLOAT4.intersection(dtypes)


@emits(_CONVERT, cell=_conversion_cell, guard=when(_scalars_go_through_words))
def convert(context: Emitter, op: Op, x: ir.Value) -> ir.Value:
    source, result, type_ = op.operand.dtype, op.result.dtype, context.type_of(op.result)
    if x.type == type_:
        return x
    if is_float(source) != is_float(result):
        return arith.fptosi(type_, x) if is_float(source) else arith.sitofp(type_, x)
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


def _decode_exponent(x: Array) -> Array:
    """A float8_e8m0fnu is a float32's exponent field, but with no zero or infinity."""
    code = as_signed(x).astype(np.int32) & 0xFF
    word = choose(code == 0, 1 << 22, choose(code == 0xFF, 0x7FC00000, code << 23))
    return lax.bitcast_convert_type(word, np.float32)


def _encode_exponent(x: Array, *, new_dtype: Any) -> Array:
    """Rounds to the nearest power of two. What is not positive becomes NaN."""
    word = as_signed(x)
    code = choose(word <= (1 << 22), 0, jnp.minimum((word + (1 << 22)) >> 23, 0xFF))
    code = choose((word > 0) & (word < 0x7F800000), code, 0xFF)
    return lax.bitcast_convert_type(code.astype(np.int8), new_dtype)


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
    _conversion(casts.decode_in_software, SOFTWARE_FLOATS, FLOAT32),
    _conversion(casts.encode_in_software, FLOAT32, SOFTWARE_FLOATS),
    _conversion(_decode_exponent, EXPONENT_ONLY, FLOAT32),
    _conversion(_encode_exponent, FLOAT32, EXPONENT_ONLY),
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
    dtypes = (op.operand.dtype, op.result.dtype)
    return _keeps_width(op) and not any(is_float(carrier(dtype)) for dtype in dtypes)


@emits("bitcast_convert_type", cell=None, guard=when(_keeps_mlir_type))
def relabel(context: Emitter, op: Op, x: ir.Value) -> ir.Value:
    return x


@emits("bitcast_convert_type", cell=by_shape, guard=when(_keeps_width))
def bitcast(context: Emitter, op: Op, x: ir.Value) -> ir.Value:
    return (tpu.bitcast if op.result.ndim else arith.bitcast)(context.type_of(op.result), x)


@expands("bitcast_convert_type", guard=when(lambda op: _keeps_width(op) and not op.result.ndim))
def bitcast_in_a_vector(x: Array, *, new_dtype: Any) -> Array:
    return lax.bitcast_convert_type(x.reshape(1, 1), new_dtype).reshape(())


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
    packed = context.type((), op.params["packed_dtype"])
    return tpu.pack_elementwise(context.type_of(op.result), sources, target_type=packed)


@emits(
    "unpack_elementwise",
    guard=when(lambda op: _packs_halves_or_bytes(op) and op.dtype != "float32"),
)
def unpack(context: Emitter, op: Op, x: ir.Value) -> ir.Value:
    packed, index = context.type((), op.params["packed_dtype"]), op.params["index"]
    return tpu.unpack_elementwise(context.type_of(op.result), x, source_type=packed, index=index)


@emits(
    "stochastic_round",
    cell=lambda op: (op.name, op.result.dtype),
    guard=when(lambda op: op.result.ndim),
)
def round_stochastically(context: Emitter, op: Op, x: ir.Value, noise: ir.Value) -> ir.Value:
    return tpu.stochastic_convert(context.type_of(op.result), x, noise)
