"""The table's decorators, bound to this target."""

from __future__ import annotations

import functools
import math
from typing import Any

from ...core.errors import MemoryLimitError, MinipallasError
from ...lowering import table
from ...lowering.guards import only_if
from ...lowering.ir import DotOp, Op, Value
from ...lowering.legaliser import describe_in_context
from ..builder import padded
from ..capabilities import REGISTERS

TARGET = "triton"

emitter = functools.partial(table.emitter, target=TARGET)
# For ops that do not look at their elements, and so work in every dtype that the target holds.
any_dtype_emitter = functools.partial(table.emitter, target=TARGET, cell=None)
expansion = functools.partial(table.expansion, target=TARGET)


def widen(*ops: str, **options: Any) -> None:
    table.TABLE.add(*(table.widen(op, TARGET, **options) for op in ops))


def reject(*ops: str, reason: str = "", remedy: str = "", **options: Any) -> None:
    table.TABLE.add(*(table.reject(op, reason, remedy, TARGET, **options) for op in ops))


def reject_beyond_the_registers(*ops: str, remedy: str) -> None:
    """Rejects ops that would take the compiler minutes if their values had to be spilled."""

    def largest(op: Op) -> Value:
        values = op.results if isinstance(op, DotOp) else (*op.operands, *op.results)
        return max(values, key=lambda value: math.prod(padded(value.shape)))

    def guard(op: Op, target: Any) -> str | None:
        return only_if(math.prod(padded(largest(op).shape)) > REGISTERS)

    def error(op: Op, target: Any) -> MinipallasError:
        return MemoryLimitError(
            target=target.label,
            limit=f"{REGISTERS} elements",
            memory="room in its registers",
            needed=math.prod(padded(largest(op).shape)),
            detail=f"{largest(op).type} in {describe_in_context(op)}, padded to powers of 2",
            remedy=remedy,
        )

    reject(*ops, guard=guard, error=error)


def padded_bytes(value: Value) -> int:
    return math.prod(padded(value.shape)) * value.dtype.itemsize
