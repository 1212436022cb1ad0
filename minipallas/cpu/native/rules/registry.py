"""How the native rules enter the table."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar

from ....lowering.ir import Op
from ....lowering.table import TABLE, emitter, native, own_row
from ..arrays import Array, mapped
from ..assembly import Reg
from ..emitter import Emitter

BACKEND = "native"
_F = TypeVar("_F", bound=Callable[..., Reg])

emits = functools.partial(emitter, target=BACKEND, cell=None)


def per_element(*ops: str, cost: int | None = None, **options: Any) -> Callable[[_F], _F]:
    """Adds `function(code, op, *registers)` as the rule of elementwise ops, subject to the matrix.

    `cost` is about how many instructions it takes. By default the op's definition says.
    """

    def register(function: _F) -> _F:
        @functools.wraps(function)
        def emit(context: Emitter, op: Op, *operands: Array) -> Array:
            element = functools.partial(function, context.code, op)
            instructions = op.definition.instructions if cost is None else cost
            return mapped(element, op.result.dtype, operands, instructions)

        TABLE.add(*(native(op, emit, BACKEND, **{"cell": own_row, **options}) for op in ops))
        return function

    return register
