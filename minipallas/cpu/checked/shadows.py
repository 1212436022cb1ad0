"""How undefined elements spread through an op. Where that is unclear, they do not."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from ...lowering.importer import Importer
from ...lowering.ir import ArrayType, DotOp, Op, ReductionOp, ScanOp, SelectOp, Trait, Value
from ...lowering.ir.ops.dot import DotAxes
from ..instrument import INT64

# An operand with this value decides the result alone.
_ABSORBING = {"and": 0, "mul": 0, "or": -1}


def _greatest(*shadows: Any) -> Any:
    return functools.reduce(jnp.maximum, shadows)


def _selected(which: Any, which_shadow: Any, *shadows: Any) -> Any:
    return jnp.maximum(which_shadow, lax.select_n(which, *shadows))


def _absorbed(a: Any, b: Any, a_shadow: Any, b_shadow: Any, *, decisive: int) -> Any:
    value = np.array(decisive).astype(a.dtype)
    decided = ((a == value) & (a_shadow == 0)) | ((b == value) & (b_shadow == 0))
    return jnp.where(decided, 0, jnp.maximum(a_shadow, b_shadow))


def _reduced(shadow: Any, *, axes: tuple[int, ...]) -> Any:
    return jnp.max(shadow, axes, initial=0)


def _contracted(lhs: Any, rhs: Any, *, axes: DotAxes, shape: tuple[int, ...]) -> Any:
    """A product's element is undefined if any of its row or of its column is."""
    spread, first = [], len(axes.batch.lhs)  # The result's first axis that is this operand's own.
    for shadow, contracted, batch, own in zip((lhs, rhs), *axes):
        ordered = lax.transpose(shadow, [*batch, *own, *contracted])
        rows = _reduced(ordered, axes=tuple(range(len(batch) + len(own), shadow.ndim)))
        dims = [*range(len(batch)), *range(first, first + len(own))]
        spread.append(lax.broadcast_in_dim(rows, shape, dims))
        first += len(own)
    return jnp.maximum(*spread)


def _if_wholly_undefined(*shadows: Any, shape: tuple[int, ...]) -> Any:
    return jnp.broadcast_to(_greatest(*(jnp.min(x) for x in shadows if x.size)), shape)


def propagate(
    builder: Importer, op: Op, operands: Sequence[Value], shadow_of: Callable[[Value], Value]
) -> Sequence[Value]:
    """The shadows of the results of `op`."""
    shadows = [shadow_of(operand) for operand in operands]
    if isinstance(op, SelectOp):
        return builder.call(_selected, operands[0], *shadows)
    if op.has(Trait.MOVES):
        types = [ArrayType(result.shape, INT64) for result in op.results]
        params = {**op.params, "fill_value": 0} if "fill_value" in op.params else op.params
        moved = [*shadows[: len(op.data)], *operands[len(op.data) :]]
        return builder.add(op.name, moved, types, params, primitive=op.primitive)
    if op.name in _ABSORBING and not jnp.issubdtype(op.lhs.dtype, jnp.inexact):
        return builder.call(_absorbed, *operands, *shadows, decisive=_ABSORBING[op.name])
    if isinstance(op, DotOp):
        return builder.call(_contracted, *shadows, axes=op.axes, shape=op.result.shape)
    if isinstance(op, ReductionOp):
        return builder.call(_reduced, *shadows, axes=tuple(op.axes))
    if isinstance(op, ScanOp):
        return builder.call(lax.cummax, *shadows, axis=op.axis, reverse=op.reverse)
    if not op.has(Trait.REORDERS) and len({x.shape for x in (*operands, *op.results)}) == 1:
        return builder.call(_greatest, *shadows) * len(op.results)
    return [builder.apply(_if_wholly_undefined, *shadows, shape=x.shape) for x in op.results]
