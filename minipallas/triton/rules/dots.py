"""Dots. Each rule settles one thing: the algorithm, the axes, the dtypes, the sizes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ...core import compat
from ...core.dtypes import is_float
from ...core.language.helpers import next_power_of_2
from ...lowering.expansions import dots
from ...lowering.expansions.dots import Preset, accumulator_dtype, matmul_dimensions
from ...lowering.expansions.movement import extend
from ...lowering.guards import only_if
from ...lowering.ir import DotOp
from .. import builder as b
from .. import dialect as tt
from ..bindings import ir
from ..builder import Value
from ..capabilities import MOST_ELEMENTS
from ..compilers import compiler_for
from ..hardware import Gpu
from ..module import Context
from .registry import emitter, expansion, padded_bytes, reject_beyond_the_registers

DOT = "dot_general"
# A dot with fewer products than one tile of a tensor core is not worth padding to a tile.
_TILE = 16
_MOST_UNROLLED, _MOST_UNROLLED_FLOATS = 1 << 16, 1 << 19


def _names_an_algorithm(op: DotOp, target: Any) -> str | None:
    precision = op.precision
    is_native = precision == Preset.TF32_TF32_F32_X3 and not target.is_rocm
    return only_if(isinstance(precision, Preset | lax.DotAlgorithm) and not is_native)


def _is_small_or_a_vector(op: DotOp, target: Any) -> str | None:
    lhs, rhs = (math.prod(b.padded(operand.shape)) for operand in op.operands)
    _, m, k, n = op.sizes
    products = max(lhs * next_power_of_2(n), rhs * next_power_of_2(m))
    is_small = m * k * n < _TILE**3 and min(m, k, n) < _TILE
    return only_if((is_small or min(m, k, n) == 1) and products <= MOST_ELEMENTS)


def _is_not_a_matmul(op: DotOp, target: Any) -> str | None:
    lhs, rhs = op.operands
    dimensions = op.contracting, op.batch
    is_matmul = lhs.ndim == rhs.ndim in (2, 3) and dimensions == matmul_dimensions(lhs.ndim)
    return only_if(not is_matmul)


def _lacks_dtypes(op: DotOp, target: Any) -> str | None:
    lhs, rhs = (operand.dtype for operand in op.operands)
    native = lhs == rhs and target.matrix.supports(DOT, lhs)
    return only_if(not native or op.result.dtype != accumulator_dtype(lhs))


expansion(DOT, guard=_names_an_algorithm)(dots.by_algorithm)
expansion(DOT, guard=_is_small_or_a_vector)(dots.by_multiplying)
reject_beyond_the_registers(DOT, remedy="Compute the product in tiles, one for each program.")
expansion(DOT, guard=_is_not_a_matmul)(dots.as_matmul)


def _lacks_its_integers(op: DotOp, target: Any) -> str | None:
    dtype = op.result.dtype
    is_alike = dtype in (b.INT32, b.INT64) and all(x.dtype == dtype for x in op.operands)
    return only_if(is_alike and not target.matrix.supports(DOT, dtype))


@expansion(DOT, guard=_lacks_its_integers)
def _as_outer_products(lhs: Any, rhs: Any) -> Any:
    return _slab_by_slab(lhs, rhs, None, 1)


def _must_widen(op: DotOp, target: Any) -> str | None:
    return only_if(not target.has_tensor_cores and _lacks_dtypes(op, target) is None)


@expansion(DOT, guard=_must_widen)
def _in_the_accumulators_dtype(lhs: Any, rhs: Any, **params: Any) -> Any:
    """Widens a dot's operands: without tensor cores, only 32 and 64 bits are multiplied."""
    result = params["preferred_element_type"] or lhs.dtype
    return dots.in_dtype(accumulator_dtype(lhs.dtype, rhs.dtype, result), lhs, rhs, **params)


@expansion(DOT, guard=_lacks_dtypes)
def _in_a_common_dtype(lhs: Any, rhs: Any, **params: Any) -> Any:
    """The narrowest native dtype that holds both operands exactly."""
    result = params["preferred_element_type"] or lhs.dtype
    accumulator = accumulator_dtype(lhs.dtype, rhs.dtype, result)
    candidates = {"float32": (jnp.bfloat16, np.float16), "int32": (np.int8,)}.get(
        accumulator.name, ()
    )
    exact = (dtype for dtype in candidates if _holds(dtype, lhs.dtype) and _holds(dtype, rhs.dtype))
    if not (is_float(lhs.dtype) and is_float(rhs.dtype)):
        params["precision"] = lax.Precision.HIGHEST
    return dots.in_dtype(next(exact, accumulator), lhs, rhs, **params)


def _holds(wide: Any, dtype: np.dtype) -> bool:
    if dtype == wide:
        return True
    if wide == np.int8:
        return dtype.itemsize == 1 and dtype != np.uint8
    return dtype.itemsize == 1


def _least_sizes(dtype: np.dtype) -> tuple[int, int]:
    """The least M or N, and the least K, of which the compiler builds tensor core tiles."""
    return (_TILE if dtype == np.float64 else 1), (2 * _TILE if dtype.itemsize == 1 else _TILE)


def _is_under_a_tile(op: DotOp, target: Any) -> str | None:
    _, m, k, n = b.padded(op.sizes)
    outer, inner = _least_sizes(op.lhs.dtype)
    return only_if(min(m, n) < outer or k < inner)


def _matmul(lhs: Any, rhs: Any, precision: Any) -> Any:
    dimensions = matmul_dimensions(lhs.ndim)
    return lax.dot_general(lhs, rhs, dimensions, precision, accumulator_dtype(lhs.dtype))


@expansion(DOT, guard=_is_under_a_tile)
def _padded_to_a_tile(lhs: Any, rhs: Any, *, precision: Any) -> Any:
    def at_least(x: Any, *sizes: int) -> Any:
        for axis, size in enumerate(sizes, x.ndim - 2):
            x = extend(x, max(size, x.shape[axis]), axis)
        return x

    outer, inner = _least_sizes(lhs.dtype)
    product = _matmul(at_least(lhs, outer, inner), at_least(rhs, inner, outer), precision)
    return product[..., : lhs.shape[-2], : rhs.shape[-1]]


def _is_too_large(op: DotOp, target: Any) -> str | None:
    """Operands pass through shared memory on their way to the tensor cores.

    Without those, each product is an instruction, and too many take minutes to compile.
    """
    sizes = b.padded(op.sizes)
    overfills = sum(map(padded_bytes, op.operands)) > target.shared_memory
    unrolls = op.dtype in (b.INT32, b.INT64) and math.prod(sizes) > _MOST_UNROLLED
    is_ported_in_full = target.ports and op.dtype == np.float32 and _is_highest(op)
    if is_ported_in_full or (is_float(op.dtype) and not target.has_tensor_cores):
        unrolls = math.prod(sizes) > _MOST_UNROLLED_FLOATS  # A TPU's least tile is more than that.
    return only_if((overfills or unrolls) and sizes[2] > _least_sizes(op.lhs.dtype)[1])


@expansion(DOT, guard=_is_too_large)
def _in_a_loop(lhs: Any, rhs: Any, *, precision: Any) -> Any:
    return _slab_by_slab(lhs, rhs, precision, _least_sizes(lhs.dtype)[1])


def _slab_by_slab(lhs: Any, rhs: Any, precision: Any, slab: int) -> Any:
    """Puts the operands in scratch memory, and multiplies a slab of the summed axis at a time."""
    steps = -(-lhs.shape[-1] // slab)
    left, right = (
        jax.new_ref(extend(x, steps * slab, axis))
        for x, axis in ((lhs, lhs.ndim - 1), (rhs, rhs.ndim - 2))
    )

    def add_slab(step: Any, total: Any) -> Any:
        part = compat.Slice(step * slab, slab)
        return total + _matmul(left[..., part], right[..., part, :], precision)

    zeros = jnp.zeros((*lhs.shape[:-1], rhs.shape[-1]), accumulator_dtype(lhs.dtype))
    return lax.fori_loop(np.int32(0), np.int32(steps), add_slab, zeros)


@emitter(DOT)
def _dot(context: Context, op: DotOp, x: Value, y: Value) -> Value:
    lhs, rhs = op.operands
    # Zero times garbage may be NaN, so both operands are cleared.
    x = b.fill_padding(x, lhs.shape, [lhs.ndim - 1], 0)
    y = b.fill_padding(y, rhs.shape, [rhs.ndim - 2], 0)
    precision, target = _input_precision(op, context.target), context.target
    if precision == tt.Precision.TF32 and not (
        target.is_rocm or compiler_for(target).rounds_to_tf32
    ):
        x, y = _rounded_to_tf32(x), _rounded_to_tf32(y)
    return tt.dot(x, y, b.constant(0, op.result.dtype, op.result.shape), precision)


def _rounded_to_tf32(x: Value) -> Value:
    """A tensor core drops the low bits, which would bias every product toward zero.

    The mark is for the simulator, which multiplies in float32 and so passes this step over.
    """
    [rounded] = tt.inline_assembly([x.type], [x], "cvt.rna.tf32.f32 $0, $1;", "=r,r")
    rounded.owner.attributes["minipallas.dot_operand"] = ir.UnitAttr.get()
    return rounded


def _input_precision(op: DotOp, target: Gpu) -> tt.Precision:
    """A dot's precision. As in all of JAX on a GPU, it is TF32 unless the highest is asked."""
    precision = op.precision
    if op.dtype != np.float32 or not target.has_tensor_cores:
        return tt.Precision.IEEE
    if precision == Preset.TF32_TF32_F32_X3:
        return tt.Precision.TF32X3
    return tt.Precision.IEEE if _is_highest(op) else tt.Precision.TF32


def _is_highest(op: DotOp) -> bool:
    precision = op.precision
    return isinstance(precision, Sequence) and lax.Precision.HIGHEST in precision
