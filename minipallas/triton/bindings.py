"""jaxlib's MLIR bindings. Triton's are imported on first use, as a jaxlib may come without them."""

from __future__ import annotations

import functools
import importlib
import sys
from typing import Any

from jax.interpreters import mlir
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, math, scf

from ..core import errors

__all__ = ["arith", "ir", "math", "new_context", "scf", "tt"]


@functools.cache
def _triton_dialect() -> Any:
    try:
        dialect = importlib.import_module("jaxlib.triton.dialect")
    except ImportError as error:
        raise errors.CompilerError(
            target="Triton",
            outcome="is not part of this jaxlib",
            remedy="Install a version of jax that minipallas supports, or pass interpret=True.",
        ) from error
    # MLIR looks for a module of this name whenever it wraps a pointer, and remembers only success.
    sys.modules.setdefault("jaxlib.mlir.dialects.tt", dialect)
    return dialect


class _LazyDialect:
    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # Tools that inspect modules must not trigger the import.
            raise AttributeError(name)
        return getattr(_triton_dialect(), name)


tt: Any = _LazyDialect()


def new_context() -> ir.Context:
    context = mlir.make_ir_context()
    tt.register_dialect(context)
    context.load_all_available_dialects()
    return context
