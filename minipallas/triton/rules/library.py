"""Calls into libdevice on CUDA and ocml on ROCm, and inline assembly."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from jax import lax

from ...lowering.guards import only_if
from ...lowering.ir import Op
from .. import builder as b
from .. import dialect as tt
from ..builder import Value
from ..capabilities import FOUR_BITS, FULL_FLOATS, LIBRARY_OPS
from ..module import Context
from .registry import any_dtype_emitter, emitter, widen

_PTX_TYPES = {"float32": ("f32", "f"), "float16": ("f16", "h"), "bfloat16": ("bf16", "h")}


def _all_floats(op: Op, target: object) -> str | None:
    return only_if(all(x.dtype == op.dtype for x in op.operands))


# LLVM's own remainder is `x - y * trunc(x / y)` on a GPU, which is wrong for large quotients.
@emitter(*LIBRARY_OPS, "rem", dtypes=FULL_FLOATS, guard=_all_floats)
def _library_function(context: Context, op: Op, *operands: Value) -> Value:
    name = "fmod" if op.name == "rem" else op.name
    if op.params.get("rounding_method") == lax.RoundingMethod.TO_NEAREST_EVEN:
        name = "rint"
    bits = 8 * op.result.dtype.itemsize
    if context.target.is_rocm:
        return tt.call_library(operands[0].type, f"__ocml_{name}_f{bits}", operands)
    return tt.call_library(operands[0].type, f"__nv_{name}{'f' if bits == 32 else ''}", operands)


@emitter("population_count", "clz")
def _count_bits(context: Context, op: Op, x: Value) -> Value:
    name = "clz" if op.name == "clz" else "popc"
    suffix = "ll" if op.result.dtype.itemsize == 8 else ""
    count = tt.call_library(b.with_dtype(x, b.INT32), f"__nv_{name}{suffix}", [x])
    return b.resize_integer(count, op.result.dtype, signed=False)


def _assembly(op: Op, operands: Sequence[Value], text: str, constraints: str, pack: int) -> Any:
    types = [b.value_type(result.dtype, result.shape) for result in op.results]
    return tt.inline_assembly(types, operands, text, constraints, pack)


@emitter("approx_tanh")
def _approximate_tanh(context: Context, op: Op, x: Value) -> Any:
    type_, register = _PTX_TYPES[op.result.dtype.name]
    return _assembly(op, [x], f"tanh.approx.{type_} $0, $1;", f"={register},{register}", 1)


widen("approx_tanh")


def _has_registers(op: Op, target: object) -> str | None:
    dtypes = {value.dtype for value in (*op.operands, *op.results)}
    return only_if(
        dtypes.isdisjoint({np.dtype(np.bool_), *FOUR_BITS}), "assembly takes no types under 8 bits"
    )


@any_dtype_emitter("elementwise_inline_asm", guard=_has_registers)
def _inline_assembly(context: Context, op: Op, *operands: Value) -> Any:
    return _assembly(op, operands, op.params["asm"], op.params["constraints"], op.params["pack"])
