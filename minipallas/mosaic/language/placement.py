"""Asking XLA to put an operand of a TPU kernel in a particular memory."""

from __future__ import annotations

from typing import Any

import jax
from jaxlib.mlir.dialects import stablehlo

from ...core import compat
from ...core.errors import ArgumentError
from ...core.hints import hint_primitive
from ...core.memory import space_name
from ..bindings import ir

_ATTRIBUTE = "minipallas.memory_space"

_constraint_p = hint_primitive("memory_space_constraint")


def _mark(ctx: Any, x: ir.Value, values: str) -> list[ir.Value]:
    """Emits an op that does nothing, for the kernel's lowering to find behind its operand."""
    marker = stablehlo.ReshapeOp(x.type, x)
    marker.attributes[_ATTRIBUTE] = ir.StringAttr.get(values)
    return [marker.result]


compat.register_lowering(_constraint_p, _mark, platform="tpu")


def with_memory_space_constraint(x: jax.Array, memory_space: Any) -> jax.Array:
    """Returns `x`. A TPU kernel that takes the result directly gets it in `memory_space`."""
    space = space_name(memory_space)
    if space not in ("any", "hbm", "vmem", "smem", "host"):
        raise ArgumentError(
            function="with_memory_space_constraint",
            argument="memory_space",
            problem=f"must be pl.ANY, pl.HOST, pltpu.HBM, VMEM or SMEM, not {memory_space}",
        )
    return x if space == "any" else _constraint_p.bind(x, values=space)


def requested_space(operand: ir.Value) -> str | None:
    """The space that `with_memory_space_constraint` asked for, if it made this value."""
    attributes = getattr(operand.owner, "attributes", ())
    return ir.StringAttr(attributes[_ATTRIBUTE]).value if _ATTRIBUTE in attributes else None  # type: ignore[call-overload]
