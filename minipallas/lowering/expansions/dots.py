"""General dots, from plain matrix products or from a multiplication and a sum."""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from ...core.dtypes import is_float
from ..ir.ops.dot import DotAxes
from .numerics import Array, choose

Preset = lax.DotAlgorithmPreset

# How many products of bfloat16 pieces each preset adds.
_PASSES = {Preset.BF16_BF16_F32_X3: 3, Preset.BF16_BF16_F32_X6: 6, Preset.BF16_BF16_F32_X9: 9}


def matmul_dimensions(rank: int) -> Any:
    """The dimension numbers of `[..., M, K] @ [..., K, N]`."""
    batch = tuple(range(rank - 2))
    return ((rank - 1,), (rank - 2,)), (batch, batch)


def result_type(lhs: Array, rhs: Array, dimension_numbers: Any, preferred: Any) -> Any:
    return lax.dot_general_p.abstract_eval(
        lhs.aval,  # type: ignore[attr-defined]
        rhs.aval,  # type: ignore[attr-defined]
        dimension_numbers=dimension_numbers,
        precision=None,
        preferred_element_type=preferred,
        out_sharding=None,
    )[0]


def accumulator_dtype(*dtypes: Any) -> np.dtype:
    """The type, of at least 32 bits, in which a dot with these operands and result is summed."""
    floats = [np.dtype(dtype) for dtype in dtypes if is_float(dtype)]
    wide = any(np.dtype(dtype).itemsize == 8 for dtype in floats or dtypes)
    return np.dtype(f"{'float' if floats else 'int'}{64 if wide else 32}")


def as_matmul(
    lhs: Array, rhs: Array, *, dimension_numbers: Any, precision: Any, preferred_element_type: Any
) -> Array:
    """Merges the axes of any dot into at most one batch axis, M, K and N."""
    summed, batch, free = axes = DotAxes.of(dimension_numbers, lhs.ndim, rhs.ndim)
    result = result_type(lhs, rhs, dimension_numbers, preferred_element_type)
    count, m, k, n = axes.sizes(lhs.shape, rhs.shape)
    stack = (count,) if count > 1 else ()
    lhs = lax.transpose(lhs, (*batch.lhs, *free.lhs, *summed.lhs))
    rhs = lax.transpose(rhs, (*batch.rhs, *summed.rhs, *free.rhs))
    lhs, rhs = lhs.reshape(*stack, m, k), rhs.reshape(*stack, k, n)
    product = lax.dot_general(lhs, rhs, matmul_dimensions(lhs.ndim), precision, result.dtype)
    return product.reshape(result.shape)


def by_multiplying(
    lhs: Array, rhs: Array, *, dimension_numbers: Any, preferred_element_type: Any
) -> Array:
    """Forms every product and sums them: right for vectors, and for matrices that are small."""
    axes = DotAxes.of(dimension_numbers, lhs.ndim, rhs.ndim)
    (contracted, rhs_contracted), (batch, rhs_batch), (free, rhs_free) = axes
    result = result_type(lhs, rhs, dimension_numbers, preferred_element_type)
    accumulator = accumulator_dtype(lhs.dtype, rhs.dtype, result.dtype)
    # The products have the axes (batch, lhs's own, contracted, rhs's own).
    lhs = lax.transpose(lhs.astype(accumulator), (*batch, *free, *contracted))
    rhs = lax.transpose(rhs.astype(accumulator), (*rhs_batch, *rhs_contracted, *rhs_free))
    own, summed = len(batch), len(batch) + len(free)
    products = lax.expand_dims(lhs, range(lhs.ndim, lhs.ndim + len(rhs_free))) * lax.expand_dims(
        rhs, range(own, summed)
    )
    return lax.reduce_sum(products, tuple(range(summed, lhs.ndim))).astype(result.dtype)


def in_dtype(dtype: Any, lhs: Array, rhs: Array, **params: Any) -> Array:
    """Converts both operands to `dtype`, accumulates in 32 bits or more, and converts back."""
    dimensions = params["dimension_numbers"]
    result = result_type(lhs, rhs, dimensions, params["preferred_element_type"])
    accumulator = accumulator_dtype(dtype, result.dtype)
    lhs, rhs = lhs.astype(dtype), rhs.astype(dtype)
    return lax.dot_general(lhs, rhs, dimensions, params["precision"], accumulator).astype(
        result.dtype
    )


def by_algorithm(
    lhs: Array, rhs: Array, *, dimension_numbers: Any, precision: Any, preferred_element_type: Any
) -> Array:
    """Spells a `DotAlgorithmPreset` or a `DotAlgorithm` out as conversions and plain dots."""
    result = result_type(lhs, rhs, dimension_numbers, preferred_element_type)

    def dot(a: Array, b: Array, precision: Any = None) -> Array:
        return lax.dot_general(a, b, dimension_numbers, precision, accumulator_dtype(a.dtype))

    if precision == Preset.DEFAULT:
        return lax.dot_general(lhs, rhs, dimension_numbers, None, result.dtype)
    if isinstance(precision, Preset):
        passes = _PASSES.get(precision, 1)
        [lhs_dtype, *_], [rhs_dtype, *_] = (  # type: ignore[assignment]
            precision.supported_lhs_types or [lhs.dtype],
            precision.supported_rhs_types or [rhs.dtype],
        )
    else:
        passes = precision.num_primitive_operations
        lhs_dtype, rhs_dtype = precision.lhs_precision_type, precision.rhs_precision_type
    if passes > 1:
        return _in_bfloat16_pieces(lhs, rhs, passes, dot).astype(result.dtype)
    exact = lhs_dtype == np.float32 and precision != Preset.TF32_TF32_F32
    product = dot(lhs.astype(lhs_dtype), rhs.astype(rhs_dtype), "highest" if exact else None)
    return product.astype(precision.accumulation_type or product.dtype).astype(result.dtype)


def _pieces(x: Array) -> list[Array]:
    """Three bfloat16 arrays, the largest first, whose sum is float32 `x`."""
    pieces, rest = [], x.astype(np.float32)
    for _ in range(3):
        pieces.append(rest.astype(jnp.bfloat16))
        rest = rest - pieces[-1].astype(np.float32)
    return pieces


def _in_bfloat16_pieces(lhs: Array, rhs: Array, passes: int, dot: Any) -> Array:
    a, b = _pieces(lhs), _pieces(rhs)
    _, *corrections = sorted(np.ndindex(3, 3), key=sum)[:passes]
    smallest, *others = (dot(a[i], b[j]) for i, j in reversed(corrections))
    correction = sum(others, smallest)
    # An infinite operand leaves NaN in its lesser pieces; the leading product has the answer.
    return dot(a[0], b[0]) + choose(correction != correction, 0, correction)
