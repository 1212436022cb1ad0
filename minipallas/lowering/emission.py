"""Calls the native rule of an op. What a user's rule returns is checked before it goes on."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from ..core.errors import MinipallasError, RuleResultError
from ..core.location import is_user_file
from .failures import blame, failure_summary
from .ir import ArrayType, Op, Value
from .table import Native


def emit_op(
    context: Any, op: Op, operands: Sequence[Any], target: str, type_of: Callable[[Value], Any]
) -> Sequence[Any]:
    """The results of `op`. `type_of` gives the type that each must have in the target's IR."""
    rule = op.rule
    assert rule is not None and isinstance(rule.action, Native)
    if rule.location is None or not is_user_file(rule.location.file):
        try:
            return _as_sequence(rule.action.emit(context, op, *operands), op)
        except Exception as failure:
            blame(failure, op.describe(), op.location)
            raise

    def fault(problem: str) -> MinipallasError:
        return RuleResultError(
            rule=str(rule),
            op=op.describe(),
            target=target,
            problem=problem,
            remedy="A native rule takes (context, op, *operands) and returns the op's results.",
            location=op.location,
        )

    try:
        results = _as_sequence(rule.action.emit(context, op, *operands), op)
        makers: list[Any] = [getattr(result, "owner", None) for result in results]
        for maker in makers:
            if hasattr(maker, "verify"):
                maker.verify()
    except MinipallasError:
        raise
    except Exception as failure:
        raise fault(failure_summary(failure)) from failure
    got = ", ".join(str(_type(result)) for result in results)
    wanted = ", ".join(str(type_of(result)) for result in op.results)
    if got != wanted:
        raise fault(f"returned {got or 'nothing'} instead of {wanted}")
    return results


def _as_sequence(results: Any, op: Op) -> Sequence[Any]:
    if not op.results or results is None:
        return ()
    results = getattr(results, "results", results)  # An MLIR op stands for its results.
    several = isinstance(results, list | tuple) or type(results).__name__ == "OpResultList"
    return list(results) if several else [results]


def _type(result: Any) -> Any:
    if hasattr(result, "dtype"):
        return ArrayType(result.shape, result.dtype)
    return getattr(result, "type", type(result).__name__)
