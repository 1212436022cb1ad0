"""A call's compiler parameters and buffering, with their defaults filled in."""

from __future__ import annotations

from typing import Any

from ..lowering.ir import Buffer, Kernel
from .language.params import CompilerParams


def params_of(kernel: Kernel) -> CompilerParams:
    """A GPU's parameters tune a GPU and change no value, so here they are as none."""
    params = kernel.compiler_params
    return CompilerParams() if has_foreign_params(kernel) or params is None else params


def has_foreign_params(kernel: Kernel) -> bool:
    params = kernel.compiler_params
    return params is not None and params.backend != CompilerParams.backend


def dimension_semantics(kernel: Kernel) -> list[str]:
    """The kind of each axis of the grid. The axes that `vmap` added are parallel."""
    batched = sum(axis.batched for axis in kernel.grid)
    given: Any = params_of(kernel).dimension_semantics or [None] * (len(kernel.grid) - batched)
    return ["parallel"] * batched + [getattr(kind, "value", kind) or "arbitrary" for kind in given]


def buffer_count(buffer: Buffer) -> Any:
    """A block that never moves needs no second buffer."""
    if buffer.is_whole or buffer.role in ("prefetch", "scratch"):
        return 1
    return buffer.pipeline_mode.buffer_count if buffer.pipeline_mode else 2
