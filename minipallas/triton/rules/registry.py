"""The table's decorators, bound to this target."""

from __future__ import annotations

import functools
import math
from typing import Any

from ...lowering import table
from ...lowering.ir import Value
from ..builder import padded

TARGET = "triton"

emitter = functools.partial(table.emitter, target=TARGET)
# For ops that do not look at their elements, and so work in every dtype that the target holds.
any_dtype_emitter = functools.partial(table.emitter, target=TARGET, cell=None)
expansion = functools.partial(table.expansion, target=TARGET)


def widen(*ops: str, **options: Any) -> None:
    table.TABLE.add(*(table.widen(op, TARGET, **options) for op in ops))


def reject(*ops: str, reason: str = "", remedy: str = "", **options: Any) -> None:
    table.TABLE.add(*(table.reject(op, reason, remedy, TARGET, **options) for op in ops))


def only_if(condition: Any, reason: str = "") -> str | None:
    """A guard's answer. With no reason, the rule is passed over in silence."""
    return None if condition else reason


def padded_bytes(value: Value) -> int:
    return math.prod(padded(value.shape)) * value.dtype.itemsize
