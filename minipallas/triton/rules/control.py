"""Loops, branches, and a program's place in the grid."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ...lowering.ir import ForOp, Op, ScopeOp, WhileOp
from .. import builder as b
from ..bindings import ir, scf
from ..builder import Value
from ..module import Context
from ..visibility import has_barrier, keep_in_order
from .registry import any_dtype_emitter


def _result_types(op: Op) -> list[Any]:
    return [b.value_type(result.dtype, result.shape) for result in op.results]


@any_dtype_emitter("program_id")
def _program_id(context: Context, op: Op) -> Value:
    return context.program_ids[op.params["axis"]]


@any_dtype_emitter("num_programs")
def _num_programs(context: Context, op: Op) -> Value:
    return context.dynamic_sizes[op.params["axis"]]


@any_dtype_emitter("device_id")
def _device_id(context: Context, op: Op) -> Value:
    return context.device_id


@any_dtype_emitter("for")
def _for(context: Context, op: ForOp, lower: Value, upper: Value, *carry: Value) -> list[Value]:
    loop = scf.ForOp(lower, upper, b.full_like(lower, 1), carry)
    if has_barrier(op.body):
        keep_in_order(loop)
    with ir.InsertionPoint(loop.body):
        scf.yield_(context.emit_region(op.body, list(loop.body.arguments)))
    return list(loop.results)


@any_dtype_emitter("while")
def _while(context: Context, op: WhileOp, *carry: Value) -> list[Value]:
    types = _result_types(op)
    loop = scf.WhileOp(types, carry)
    before, after = loop.before.blocks.append(*types), loop.after.blocks.append(*types)
    with ir.InsertionPoint(before):
        [proceed] = context.emit_region(op.condition, list(before.arguments))
        scf.condition(proceed, list(before.arguments))
    with ir.InsertionPoint(after):
        scf.yield_(context.emit_region(op.body, list(after.arguments)))
    return list(loop.results)


@any_dtype_emitter("cond")
def _cond(context: Context, op: Op, index: Value) -> list[Value]:
    """Triton has no switch, so several branches become a binary search."""

    def choose(numbers: Sequence[int]) -> list[Value]:
        if len(numbers) == 1:
            return context.emit_region(op.regions[numbers[0]])
        half = len(numbers) // 2
        is_later = index if op.dtype == b.BOOL else b.compare("sge", index, numbers[half])
        branch = scf.IfOp(is_later, _result_types(op), has_else=True)
        for block, part in (
            (branch.then_block, numbers[half:]),
            (branch.else_block, numbers[:half]),
        ):
            with ir.InsertionPoint(block):
                scf.yield_(choose(part))
        return list(branch.results)

    return choose(range(len(op.regions)))


@any_dtype_emitter("scope")
def _scope(context: Context, op: ScopeOp) -> list[Value]:
    return context.emit_region(op.body)
