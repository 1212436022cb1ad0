"""The two compilers of Triton IR, and the choice between them."""

from __future__ import annotations

import jax

from ...core import settings
from ..hardware import Gpu
from .interface import SHARED_MEMORY, Compiled, Compiler, Request
from .package import TritonPackage
from .xla import XlaCall

__all__ = [
    "COMPILERS",
    "ENVIRONMENT_VARIABLE",
    "SHARED_MEMORY",
    "Compiled",
    "Compiler",
    "Request",
    "compiler_for",
]

ENVIRONMENT_VARIABLE = "MINIPALLAS_GPU_COMPILER"
COMPILERS: dict[str, Compiler] = {"triton": TritonPackage(), "xla": XlaCall()}
# This release drops upstream's Triton backend, which is what XLA's call was kept working for.
_FIRST_JAX_WITHOUT_TRITON = (0, 12, 2)


def compiler_for(gpu: Gpu) -> Compiler:
    """The compiler that the target or the environment names, or else this JAX's default."""
    name = gpu.compiler or settings.choice_in_environment(ENVIRONMENT_VARIABLE, tuple(COMPILERS))
    if name is None:
        is_old_jax = jax.__version_info__ < _FIRST_JAX_WITHOUT_TRITON
        name = "xla" if is_old_jax and COMPILERS["xla"].serves(gpu) else "triton"
    return COMPILERS[name]
