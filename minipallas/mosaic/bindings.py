"""jaxlib's MLIR bindings for the dialects that a Mosaic module uses."""

from __future__ import annotations

from typing import Any

from jax.interpreters import mlir

from ..core.errors import importing_from_jax

with importing_from_jax():
    from jax.experimental.mosaic import dialects
    from jaxlib.mlir import ir
    from jaxlib.mlir.dialects import arith, cf, func, math, memref, scf, vector
    from jaxlib.mlir.passmanager import PassManager

    tpu: Any = dialects.tpu

__all__ = [
    "PassManager",
    "arith",
    "cf",
    "func",
    "ir",
    "math",
    "memref",
    "new_context",
    "scf",
    "tpu",
    "vector",
]


def new_context() -> ir.Context:
    context = mlir.make_ir_context()
    tpu.register_dialect(context)
    context.load_all_available_dialects()
    # A serialised module renames its ops into a dialect that nothing registers.
    context.allow_unregistered_dialects = True
    return context
