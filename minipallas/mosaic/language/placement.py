"""Asking XLA to put an operand of a TPU kernel in a particular memory."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp

from ...core import compat
from ...core.errors import ArgumentError
from ...core.language.hints import hint_primitive
from ...core.language.memory import space_name
from ...core.language.placement import ask_for_space

_constraint_p = hint_primitive("memory_space_constraint")


def with_memory_space_constraint(x: jax.Array, memory_space: Any) -> jax.Array:
    """Returns `x`. A TPU kernel that takes the result directly gets it in `memory_space`."""
    space = space_name(memory_space)
    if space not in ("any", "hbm", "vmem", "smem", "host"):
        raise ArgumentError(
            function="with_memory_space_constraint",
            argument="memory_space",
            problem=f"must be pl.ANY, pl.HOST, pltpu.HBM, VMEM or SMEM, not {memory_space}",
        )
    if space == "any":
        return x
    placed = _constraint_p.bind(x, values=space)
    if not isinstance(placed, compat.Tracer):
        placed = jnp.array(placed, copy=True)
    ask_for_space(placed, space)
    return placed
