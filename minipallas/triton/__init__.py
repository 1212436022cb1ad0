"""The Triton target's part of the language, usually imported as `plt`."""

from typing import Any as _Any

from ..core.language.access import (
    atomic_add,
    atomic_and,
    atomic_cas,
    atomic_max,
    atomic_min,
    atomic_or,
    atomic_xchg,
    atomic_xor,
)
from ..core.language.deprecation import module_getattr as _module_getattr
from ..core.language.helpers import dot
from .language.gpus import (
    GpuInfo,
    GpuVersion,
    get_gpu_info,
    get_gpu_info_from_version,
    is_gpu_device,
)
from .language.params import CompilerParams
from .language.primitives import (
    approx_tanh,
    debug_barrier,
    elementwise_inline_asm,
    load,
    max_contiguous,
    store,
)

__all__ = [
    "CUSTOM_CALL_TARGET_NAME",
    "CompilerParams",
    "GpuInfo",
    "GpuVersion",
    "approx_tanh",
    "atomic_add",
    "atomic_and",
    "atomic_cas",
    "atomic_max",
    "atomic_min",
    "atomic_or",
    "atomic_xchg",
    "atomic_xor",
    "debug_barrier",
    "dot",
    "elementwise_inline_asm",
    "get_gpu_info",
    "get_gpu_info_from_version",
    "is_gpu_device",
    "load",
    "max_contiguous",
    "store",
]

_removed = _module_getattr("plt", {"TritonCompilerParams": ("plt.CompilerParams", CompilerParams)})

CUSTOM_CALL_TARGET_NAME: str  # It depends on the compiler, so it is found when it is asked for.


def __getattr__(name: str) -> _Any:
    if name != "CUSTOM_CALL_TARGET_NAME":
        return _removed(name)
    from .compilers import compiler_for
    from .target import current_target

    return compiler_for(current_target()).call_target


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
