"""The grid, loops, branches and scopes."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ...lowering.guards import when
from ...lowering.ir import ForOp, Op, Region, ScopeOp, Value, WhileOp
from ..bindings import arith, ir, scf, tpu
from ..capabilities import bits
from ..emitter import Emitter, word_of
from .registry import emits


@emits("program_id", cell=None)
def program_id(context: Emitter, op: Op) -> ir.Value:
    return context.program_ids[op.params["axis"]]


@emits("num_programs", cell=None)
def num_programs(context: Emitter, op: Op) -> ir.Value:
    size = context.kernel.grid[op.params["axis"]].size
    return tpu.iteration_bound(op.params["axis"]) if size is None else context.constant(size)


@emits("device_id", cell=None)
def device_id(context: Emitter, op: Op) -> ir.Value:
    return tpu.device_id()


# Masks cannot cross the edge of a region, and neither can narrow values without rows to pack.


def _is_widened(value: Value) -> bool:
    if value.dtype == np.bool_:
        return value.ndim > 0
    return value.ndim < 2 and bits(value.dtype) < 32


def _crossing_shape(value: Value) -> tuple[int, ...]:
    """A value's shape between regions. libtpu aborts on widened vectors there, but for rows."""
    return (1, *value.shape) if value.ndim == 1 and _is_widened(value) else value.shape


def _to_cross(
    context: Emitter, values: Sequence[ir.Value], like: Sequence[Value]
) -> list[ir.Value]:
    def convert(x: ir.Value, value: Value) -> ir.Value:
        x = context.widen(x, value.shape, value.dtype)
        return context.reshape(x, _crossing_shape(value)) if value.ndim else x

    return [convert(x, v) if _is_widened(v) else x for x, v in zip(values, like, strict=True)]


def _crossed(context: Emitter, values: Sequence[ir.Value], like: Sequence[Value]) -> list[ir.Value]:
    """The inverse of `_to_cross`."""

    def convert(x: ir.Value, value: Value) -> ir.Value:
        x = context.reshape(x, value.shape) if value.ndim else x
        return context.narrow(x, value.shape, value.dtype)

    return [convert(x, v) if _is_widened(v) else x for x, v in zip(values, like, strict=True)]


def _types(context: Emitter, values: Sequence[Value]) -> list[ir.Type]:
    return [
        context.type(_crossing_shape(v), word_of(v.dtype) if _is_widened(v) else v.dtype)
        for v in values
    ]


def _body(context: Emitter, region: Region, arguments: Sequence[ir.Value] = ()) -> list[ir.Value]:
    results = context.region(region, _crossed(context, arguments, region.args))
    return _to_cross(context, results, region.results)


@emits("for", cell=None, dtypes="int32")
def for_loop(
    context: Emitter, op: ForOp, lower: ir.Value, upper: ir.Value, *carry: ir.Value
) -> list[ir.Value]:
    loop = scf.ForOp(lower, upper, context.constant(1), _to_cross(context, carry, op.results))
    with ir.InsertionPoint(loop.body):
        scf.yield_(_body(context, op.body, list(loop.body.arguments)))
    return _crossed(context, list(loop.results), op.results)


@emits("while", cell=None)
def while_loop(context: Emitter, op: WhileOp, *carry: ir.Value) -> list[ir.Value]:
    types = _types(context, op.results)
    loop = scf.WhileOp(types, _to_cross(context, carry, op.results))
    before, after = loop.before.blocks.append(*types), loop.after.blocks.append(*types)
    with ir.InsertionPoint(before):
        [continues] = _body(context, op.condition, list(before.arguments))
        scf.condition(continues, list(before.arguments))
    with ir.InsertionPoint(after):
        scf.yield_(_body(context, op.body, list(after.arguments)))
    return _crossed(context, list(loop.results), op.results)


_RETURNS_VALUES = when(lambda op: not any(x.is_ref for x in op.results), "it returns a ref")


@emits("cond", cell=None, guard=_RETURNS_VALUES)
def branch(context: Emitter, op: Op, index: ir.Value) -> list[ir.Value]:
    """libtpu has no switch, so several branches become a balanced tree of ifs."""

    def among(first: int, end: int) -> list[ir.Value]:
        if end - first == 1:
            return _body(context, op.regions[first])
        middle, is_later = (first + end) // 2, index
        if op.dtype != np.bool_:
            is_later = arith.cmpi(arith.CmpIPredicate.sge, index, context.constant(middle))
        fork = scf.IfOp(is_later, _types(context, op.results), has_else=True)
        for block, span in ((fork.then_block, (middle, end)), (fork.else_block, (first, middle))):
            with ir.InsertionPoint(block):
                scf.yield_(among(*span))
        return list(fork.results)

    return _crossed(context, among(0, len(op.regions)), op.results)


@emits("scope", cell=None, guard=_RETURNS_VALUES)
def scope(context: Emitter, op: ScopeOp) -> list[ir.Value]:
    region = tpu.RegionOp(_types(context, op.results))
    with ir.InsertionPoint(region.body):
        tpu.yield_(_body(context, op.body))
    return _crossed(context, list(region.results), op.results)
