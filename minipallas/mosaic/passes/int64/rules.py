"""The 64-bit ops that are done on pairs of words. The rest are first expanded into these."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

from jax import lax

from ....lowering.guards import PASSED_OVER, only_if, when
from ....lowering.ir import BitcastOp, Op, Trait, ViewOp, names_with
from ....lowering.matrix import CapabilityMatrix
from ....lowering.table import TABLE, defer, reject
from ...capabilities import INTEGERS_64
from . import words
from .words import Wide


@functools.cache
def widened_matrix(matrix: CapabilityMatrix) -> CapabilityMatrix:
    """`matrix`, for a kernel that may hold 64-bit integers until they are split."""
    return dataclasses.replace(matrix, dtypes=matrix.dtypes and matrix.dtypes | INTEGERS_64)


def _convert(x: Any, *, new_dtype: Any, **_: Any) -> Any:
    if new_dtype not in INTEGERS_64:
        return words.to_narrow(x, new_dtype)
    signed = new_dtype.kind == "i"
    return Wide(x.low, x.high, signed) if isinstance(x, Wide) else words.from_narrow(x, signed)


def _plain(function: Any) -> Callable[..., Any]:
    return lambda *operands, **_: function(*operands)


# Each is a JAX function of `Wide`s and narrower arrays.
ON_PAIRS: dict[str, Callable[..., Any]] = {
    "convert_element_type": _convert,
    "bitcast_convert_type": _convert,
    "reduce_sum": words.reduce_sum,
    "reduce_max": words.reduce_max,
    "reduce_min": words.reduce_min,
    **{
        name: _plain(function)
        for name, function in {
            "add": words.add,
            "sub": words.subtract,
            "mul": words.multiply,
            "div": words.divide,
            "rem": words.remainder,
            "neg": words.negate,
            "abs": words.absolute,
            "max": lambda x, y: words.select(words.less(x, y), y, x),
            "min": lambda x, y: words.select(words.less(x, y), x, y),
            "eq": words.equal,
            "ne": lambda x, y: lax.bitwise_not(words.equal(x, y)),
            "lt": words.less,
            "gt": lambda x, y: words.less(y, x),
            "le": lambda x, y: lax.bitwise_not(words.less(y, x)),
            "ge": lambda x, y: lax.bitwise_not(words.less(x, y)),
            "shift_left": words.shift_left,
            "shift_right_logical": words.shift_right_logical,
            "shift_right_arithmetic": words.shift_right_arithmetic,
            "population_count": words.population_count,
            "clz": words.leading_zeros,
        }.items()
    },
}
# These treat all bits alike, so the same op is done to each word.
WORD_BY_WORD = frozenset(
    {*names_with(Trait.BITWISE, Trait.MOVES, ViewOp), "load", "store", "alloc"}
    | {"dma_start", "dma_wait"}
) - {"gather", "ref_bitcast", "ref_transpose"}  # A fill is not split; the others are refused.
# The pass has a way of its own for each of these.
STRUCTURAL = frozenset({"constant", "for", "while", "cond", "scope", "debug_print"})


def has_wide_values(op: Op) -> bool:
    return any(value.dtype in INTEGERS_64 for value in (*op.operands, *op.results))


def _is_splittable(op: Op, target: Any) -> str | None:
    if not has_wide_values(op):
        return PASSED_OVER
    if isinstance(op, BitcastOp):
        return only_if({x.dtype for x in (*op.operands, op.result)} <= INTEGERS_64)
    if op.has(Trait.MOVES):
        selectors = op.definition.selectors(op.operands)
        return only_if(not any(x.dtype in INTEGERS_64 for x in selectors))
    return None


TABLE.add(
    *(
        defer(op, "int64", "mosaic", guard=_is_splittable)
        for op in (*ON_PAIRS, *WORD_BY_WORD, *STRUCTURAL)
    ),
    reject(
        "ref_bitcast",
        "an emulated 64-bit ref is two arrays of words",
        "Load the value and use lax.bitcast_convert_type.",
        "mosaic",
        guard=when(lambda op: has_wide_values(op)),
    ),
)
