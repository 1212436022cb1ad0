"""Sums and extrema. The other reductions, scans and sorts are shared expansions of these."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from ...core.dtypes import is_float
from ...lowering.expansions.numerics import Array
from ...lowering.expansions.reductions import FLOAT8_NAMES, greatest, least, multiply_in_runs
from ...lowering.guards import when
from ...lowering.ir import Op
from ...lowering.table import TABLE, expand
from ..bindings import ir, vector
from ..capabilities import WORDS
from ..emitter import Emitter
from .registry import BACKEND, emits

# For each op: the JAX function, its identity, and MLIR's names for it on floats and integers.
_REDUCTIONS: dict[str, tuple[Any, Any, str, str]] = {
    "reduce_sum": (lax.reduce_sum, lambda dtype: 0, "ADD", "ADD"),
    "reduce_max": (lax.reduce_max, least, "MAXIMUMF", "MAXSI"),
    "reduce_min": (lax.reduce_min, greatest, "MINIMUMF", "MINSI"),
}


@emits(*_REDUCTIONS, guard=when(lambda op: op.result.ndim))
def reduce(context: Emitter, op: Op, x: ir.Value) -> ir.Value:
    _, identity, on_floats, on_integers = _REDUCTIONS[op.name]
    dtype = op.result.dtype
    kind = vector.CombiningKind[on_floats if is_float(dtype) else on_integers]
    shape, axes = op.result.shape, sorted(map(int, op.params["axes"]))
    result = vector.multi_reduction(kind, x, context.constant(identity(dtype), dtype, shape), axes)
    rank = op.operand.ndim
    if context.info.generation < 5 and rank - 1 in axes and rank - 2 not in axes:
        # The result lies along sublanes, and libtpu cannot tell this chip to move it to lanes.
        return context.reshape(context.reshape(result, (*shape, 1)), shape)
    return result


def _identity_alone(identity: Any, x: Array, *, axes: Sequence[int]) -> Array:
    shape = [size for axis, size in enumerate(x.shape) if axis not in axes]
    return jnp.full(shape, identity(x.dtype), x.dtype)


def _reduce_into_a_vector(function: Any, x: Array) -> Array:
    return function(x[None], tuple(range(1, x.ndim + 1))).reshape(())


def _reduce_as_signed(function: Any, x: Array, *, axes: Sequence[int]) -> Array:
    """Flipping the top bit maps the unsigned order onto the signed one."""
    top = np.uint32(2**31)
    return function((x ^ top).astype(np.int32), axes).astype(np.uint32) ^ top


for _op, (_function, _identity, *_) in _REDUCTIONS.items():
    _empty = when(lambda op: not op.operand.size)
    _total = when(lambda op: not op.result.ndim)
    TABLE.add(
        expand(_op, functools.partial(_identity_alone, _identity), BACKEND, guard=_empty),
        expand(
            _op, functools.partial(_reduce_into_a_vector, _function), BACKEND, WORDS, guard=_total
        ),
    )
    if _op != "reduce_sum":
        TABLE.add(expand(_op, functools.partial(_reduce_as_signed, _function), BACKEND, "uint32"))

TABLE.add(expand("reduce_prod", multiply_in_runs, BACKEND, FLOAT8_NAMES))
