"""Convolutions, as a sum over the window of shifted matrix products."""

from __future__ import annotations

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from ..ir import Op
from ..table import expansion
from .dots import accumulator_dtype
from .numerics import Array

_MOST_PRODUCTS = 1024


def _is_small(op: Op, target: Any) -> str | None:
    rhs, (_, inputs, *window) = op.rhs, op.params["dimension_numbers"].rhs_spec
    groups = op.params["batch_group_count"]
    if rhs.shape[inputs] > 1:
        groups *= op.params["feature_group_count"]
    count = groups * math.prod(rhs.shape[axis] for axis in window)
    if count > _MOST_PRODUCTS:
        return f"its window and groups need {count} products, and the limit is {_MOST_PRODUCTS}"
    return None


@expansion("conv_general_dilated", guard=_is_small)
def convolution_by_shifting(
    lhs: Array,
    rhs: Array,
    *,
    window_strides: Any,
    padding: Any,
    lhs_dilation: Any,
    rhs_dilation: Any,
    dimension_numbers: Any,
    feature_group_count: int,
    batch_group_count: int,
    precision: Any,
    preferred_element_type: Any,
) -> Array:
    (batch, feature, *space), (outputs, inputs, *window), result_axes = dimension_numbers
    dtype = preferred_element_type or lhs.dtype
    accumulator = accumulator_dtype(lhs.dtype, dtype)
    lhs = lax.transpose(lhs, (batch, *space, feature))
    rhs = lax.transpose(rhs, (*window, inputs, outputs))
    margins = [(low, high, step - 1) for (low, high), step in zip(padding, lhs_dilation)]
    lhs = lax.pad(lhs, np.zeros((), lhs.dtype), [(0, 0, 0), *margins, (0, 0, 0)])
    lengths = [
        max((size - (taps - 1) * gap - 1) // stride + 1, 0)
        for size, taps, gap, stride in zip(lhs.shape[1:], rhs.shape, rhs_dilation, window_strides)
    ]

    def product(x: Array, weights: Array) -> Array:
        """Of [..., features] and [features of a group, outputs]."""
        if len(weights) == 1:
            x = jnp.repeat(x, weights.shape[1] // x.shape[-1], -1) if x.shape[-1] > 1 else x
            return x.astype(accumulator) * weights[0].astype(accumulator)
        rows = x.reshape(-1, x.shape[-1])
        groups = zip(_parts(rows, feature_group_count, 1), _parts(weights, feature_group_count, 1))
        sums = [
            lax.dot(a, b, precision=precision, preferred_element_type=accumulator)
            for a, b in groups
        ]
        return jnp.concatenate(sums, 1).reshape(*x.shape[:-1], -1)

    total = jnp.zeros((len(lhs) // batch_group_count, *lengths, rhs.shape[-1]), accumulator)
    for number, tap in enumerate(np.ndindex(rhs.shape[:-2]) if total.size and rhs.size else ()):
        shifted = lhs
        for axis, (at, gap, stride) in enumerate(zip(tap, rhs_dilation, window_strides)):
            end = at * gap + (lengths[axis] - 1) * stride + 1
            shifted = lax.slice_in_dim(shifted, at * gap, end, stride, axis + 1)
        pairs = _parts(shifted, batch_group_count, 0), _parts(rhs[tap], batch_group_count, 1)
        term = jnp.concatenate(list(map(product, *pairs)), -1)
        total = total + term if number else term
    own_axes = (result_axes[0], *result_axes[2:], result_axes[1])
    return lax.transpose(total.astype(dtype), np.argsort(own_axes).tolist())


def _parts(x: Array, count: int, axis: int) -> list[Array]:
    return jnp.split(x, count, axis) if count > 1 else [x]
