"""Shorthands for adding Mosaic rules to the table."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ...lowering.ir import Op
from ...lowering.table import emitter, expansion

BACKEND = "mosaic"


def has_empty_array(op: Op) -> bool:
    return any(0 in value.shape and not value.is_ref for value in (*op.operands, *op.results))


def emits(*ops: str, guard: Callable[..., str | None] | None = None, **options: Any) -> Any:
    """`table.emitter` for this backend. MLIR has no vectors without elements."""

    def admits(op: Op, target: Any) -> str | None:
        if has_empty_array(op):
            return "an array has no elements"
        return guard(op, target) if guard else None

    return emitter(*ops, target=BACKEND, guard=admits, **options)


def expands(*ops: str, **options: Any) -> Any:
    """`table.expansion` for this backend alone."""
    return expansion(*ops, target=BACKEND, **options)
