"""Ops that compute nothing: promises to the compiler, prints and checks."""

from __future__ import annotations

import string
from typing import Any

import numpy as np

from ...lowering.expansions.dots import accumulator_dtype
from ...lowering.guards import only_if
from ...lowering.importer import ir_op
from ...lowering.ir import GeneratorOp, Op, names_with
from ...lowering.table import TABLE, defer
from .. import builder as b
from .. import dialect as tt
from ..bindings import ir
from ..builder import Value
from ..module import Context
from .registry import TARGET, any_dtype_emitter, expansion

_ATTRIBUTES = {"multiple_of": "tt.divisibility", "max_contiguous": "tt.contiguity"}


@any_dtype_emitter(*_ATTRIBUTES)
def _promise(context: Context, op: Op, x: Value) -> Value:
    """Triton reads a promise from the op that made the value.

    It is dropped where that op is outside the current block, since it may not hold out there.
    """
    values, rank = op.params["values"], max(op.result.ndim, 1)
    owner = x.owner
    is_local = (
        not isinstance(owner, ir.Block) and owner.operation.block == ir.InsertionPoint.current.block
    )
    if is_local and len(owner.results) == 1 and len(values) in (1, rank) and min(values) > 0:
        # Triton's analysis knows only powers of two.
        powers = np.broadcast_to([min(value & -value, 2**30) for value in values], rank)
        owner.attributes[_ATTRIBUTES[op.name]] = ir.DenseElementsAttr.get(powers.astype(np.int32))
    return x


def _printable(op: Op, target: Any) -> str | None:
    return only_if(all(target.matrix.supports("debug_print", x.dtype) for x in op.operands))


@any_dtype_emitter("debug_print", guard=_printable)
def _print(context: Context, op: Op, *operands: Value) -> None:
    """Triton prints a prefix and then values, so each placeholder starts a print of its own."""
    values = [
        (b.fill_padding(value, source.shape, range(source.ndim), 0), b.is_signed(source.dtype))
        for value, source in zip(operands, op.operands)
    ]
    text = ""
    for literal, field, _, _ in string.Formatter().parse(op.params["fmt"]):
        text += literal
        if field is not None:
            _print_values(text, values[:1])
            text, values = "", values[1:]
    if text or values:
        _print_values(text, values)


def _print_values(text: str, values: list[tuple[Value, bool]]) -> None:
    """The compiler makes the prefix a part of printf's format, where a % has a meaning."""
    prefix = f" {text.strip()} ".replace("%", "%%")
    tt.print_(prefix, [x for x, _ in values], [is_signed for _, is_signed in values])


@expansion("debug_print")
def _print_widened(*values: Any, fmt: str) -> list[Any]:
    wide = [x if x.dtype.itemsize >= 4 else x.astype(accumulator_dtype(x.dtype)) for x in values]
    return ir_op("debug_print", wide, fmt=fmt)


@any_dtype_emitter("debug_check")
def _check(context: Context, op: Op, condition: Value) -> None:
    if op.params["enabled"]:
        tt.assert_(condition, op.params["message"])


@expansion("delay", "trace_value")
def _only_for_a_tpu_profile(*operands: Any) -> list[Any]:
    return []


TABLE.add(*(defer(op, "generator", TARGET) for op in names_with(GeneratorOp)))
