"""The last resorts before the shared expansions: do nothing, or do a narrow op in 32 bits."""

from __future__ import annotations

from typing import Any

from ...lowering.guards import when
from ...lowering.ir import AccessOp, HintOp, Op, Trait, ViewOp, names_with
from ...lowering.table import ANY_OP, TABLE, native, widen
from .registry import BACKEND

# These expand into ops that may well be native in the narrow dtype.
_COMPOSITE = frozenset(
    """pad split stack unstack tile gather square integer_pow clamp sort top_k approx_top_k
    reduce_and reduce_or reduce_xor argmax argmin logistic""".split()
)
_NEVER_WIDENED = _COMPOSITE.union(names_with(Trait.FORMAT_BOUND, HintOp, AccessOp, ViewOp))


def _computes(op: Op) -> bool:
    return not (op.name in _NEVER_WIDENED or op.effectful or op.regions)


def _makes_only_empty_arrays(op: Op) -> bool:
    is_empty = all(0 in result.shape and not result.is_ref for result in op.results)
    return is_empty and not op.effectful


def omit_empty_arrays(context: Any, op: Op, *operands: Any) -> list[None]:
    """Emits nothing: no native rule takes an empty operand, so no op asks for these results."""
    return [None] * len(op.results)


TABLE.add(
    native(ANY_OP, omit_empty_arrays, BACKEND, guard=when(_makes_only_empty_arrays)),
    widen(ANY_OP, BACKEND, guard=when(_computes), name="widen_to_32_bits"),
)
