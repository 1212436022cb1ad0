"""Shadows: for each element of a value, a number that tells where it came from, or else 0.

This file says how they spread through ops and control flow.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from ...core.language.specs import Element
from ...lowering.analysis.footprints import block_start
from ...lowering.analysis.integers import bounds_of
from ...lowering.importer import Importer
from ...lowering.importer.indexers import positions
from ...lowering.ir import (
    ArrayType,
    Buffer,
    DotOp,
    ForOp,
    Kernel,
    Op,
    ReductionOp,
    Region,
    ScanOp,
    SelectOp,
    Trait,
    Value,
    WhileOp,
)
from ...lowering.ir.indexing import Index
from ...lowering.ir.ops.dot import DotAxes
from ..instrument import INT64, Instrumenter
from ..options import Options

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


def if_any(*shadows: Any, shape: tuple[int, ...]) -> Any:
    return jnp.broadcast_to(_greatest(*(jnp.max(x, initial=0) for x in shadows)), shape)


def propagate(
    builder: Importer,
    op: Op,
    operands: Sequence[Value],
    shadow_of: Callable[[Value], Value],
    otherwise: Callable[..., Any] = _if_wholly_undefined,
) -> Sequence[Value]:
    """The shadows of the results of `op`. `otherwise` is for an op whose elements mix freely."""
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
    return [builder.apply(otherwise, *shadows, shape=x.shape) for x in op.results]


def element_numbers(index: Index, shape: tuple[int, ...]) -> Any:
    """The row-major position, in a ref of `shape`, of each element that `index` selects."""
    element = jnp.zeros(index.shape, np.int64)
    for position, size in zip(positions(index), shape):
        element = element * size + jnp.clip(position, 0, size - 1)
    return element


def may_overhang(buffer: Buffer) -> bool:
    for dim, index, size in zip(buffer.block, buffer.index_map.results, buffer.array.shape):
        low, high = (block_start(dim, end) for end in bounds_of(index))
        tiles_evenly = not isinstance(dim, Element) and size % max(dim.block_size, 1) == 0
        if not tiles_evenly and (low < 0 or high + dim.block_size > size):
            return True
    return False


class Shadowing(Instrumenter):
    """A pass that keeps a shadow beside values, also through loops and branches."""

    def __init__(self, kernel: Kernel, options: Options) -> None:
        super().__init__(kernel, options)
        self.shadows: dict[Value, Value] = {}  # By new value. One that is absent is all zeros.

    def shadow(self, value: Value) -> Value:
        return self.shadows.get(value) or self.full(value.shape, 0, INT64)

    def sees_decision(self, condition: Value) -> None:
        """Called for each value that chooses a branch or ends a loop."""

    def control_flow(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        for operand in op.definition.selectors(operands):
            self.sees_decision(operand)
        shadows = [self.shadow(operand) for operand in self.lookup(op.data)]
        regions = [self._region(op, region) for region in op.regions]
        types = [result.type for result in op.results]
        types += [ArrayType(result.shape, INT64) for result in op.results]
        results = self.add(op.name, [*operands, *shadows], types, op.params, regions=regions)
        self.shadows.update(zip(results, results[len(op.results) :]))
        return results[: len(op.results)]

    def _region(self, op: Op, old: Region) -> Region:
        is_test = isinstance(op, WhileOp) and old is op.condition
        args = [Value(arg.type, facts=arg.facts) for arg in old.args]
        carried = args[1:] if isinstance(op, ForOp) else args
        shadows = [Value(ArrayType(arg.shape, INT64)) for arg in carried]
        self.mapping.update(zip(old.args, args))
        self.shadows.update(zip(carried, shadows))
        with self.region([*args, *shadows]) as new:
            self.rewrite_ops(old.ops)
            results = self.lookup(old.results)
            if is_test:
                self.sees_decision(results[0])
            new.results = (*results, *(() if is_test else map(self.shadow, results)))
        return new
