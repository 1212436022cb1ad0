"""The parts of jaxlib's MLIR that Triton IR is made with. Triton's own ops are in `dialect.py`."""

from __future__ import annotations

from jax.interpreters import mlir
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, math, scf

__all__ = ["arith", "ir", "math", "new_context", "scf"]


def new_context() -> ir.Context:
    """A context in which Triton IR can be built and parsed, though MLIR knows none of its ops."""
    context = mlir.make_ir_context()
    context.allow_unregistered_dialects = True
    return context
