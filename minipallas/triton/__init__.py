"""The Triton target's part of the language, usually imported as `plt`."""

from ..core.access import (
    atomic_add,
    atomic_and,
    atomic_cas,
    atomic_max,
    atomic_min,
    atomic_or,
    atomic_xchg,
    atomic_xor,
)
from ..core.deprecation import module_getattr as _module_getattr
from ..core.helpers import dot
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
from .payload import CUSTOM_CALL_TARGET_NAME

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

__getattr__ = _module_getattr(
    "plt", {"TritonCompilerParams": ("plt.CompilerParams", CompilerParams)}
)
