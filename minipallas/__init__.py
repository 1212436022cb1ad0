"""JAX Pallas kernels that compute the right value or get a direct error.

Use `import minipallas as pl`, `from minipallas import tpu as pltpu` and
`from minipallas import triton as plt` in place of the `jax.experimental.pallas` imports.
"""

import importlib as _importlib
from typing import TYPE_CHECKING as _TYPE_CHECKING
from typing import Any as _Any

from .core.errors import importing_from_jax as _importing_from_jax

# These connect the call to JAX, and so use all that minipallas needs of it when it is imported.
with _importing_from_jax():
    from .core import copies as _copies

    _copies.restore_an_earlier_import()
    from . import _platforms, lowering  # noqa: F401
    from .core.calls import batching as _batching  # noqa: F401
    from .transforms.debugging import checkify as _checkify  # noqa: F401
    from .transforms.debugging import nans as _nans  # noqa: F401
    from .transforms.forward import tangents as _autodiff  # noqa: F401

from .core.calls import meshes as _meshes
from .core.calls.call import pallas_call
from .core.calls.launch import call_p as _call_p
from .core.calls.meshes import kernel, lower_as_mlir
from .core.compat import Slice, broadcast_to, dslice, run_state
from .core.compat import debug_checks as enable_debug_checks
from .core.compat import dslice as ds
from .core.compat import poison_buffers as enable_poison_buffers
from .core.errors import (
    ArgumentError,
    BlockSpecError,
    CompilerError,
    FailedCheckError,
    HazardError,
    IndexingError,
    InternalError,
    JaxVersionError,
    KernelSignatureError,
    MemoryLimitError,
    MemorySpaceError,
    MinipallasError,
    NestingError,
    NonFiniteError,
    OutOfBoundsError,
    OutOfScopeError,
    PaddingReadError,
    RaceError,
    RuleCycleError,
    RuleDepthError,
    RuleResultError,
    SemaphoreError,
    SimulatorGapError,
    TilingError,
    ToolError,
    TransformationError,
    UndefinedBehaviorError,
    UninitializedReadError,
    UnsupportedDtypeError,
    UnsupportedKernelError,
    UnsupportedOpError,
)
from .core.language import access as _access
from .core.language import deprecation as _deprecation
from .core.language import helpers as _helpers
from .core.language import memory as _memory
from .core.language.control import loop, run_scoped, when, with_scoped
from .core.language.grid import num_programs, program_id
from .core.language.helpers import (
    align_to,
    cdiv,
    empty,
    empty_like,
    empty_ref_like,
    next_power_of_2,
    strides_from_shape,
)
from .core.language.hints import debug_check, debug_print, delay, multiple_of
from .core.language.memory import MemoryRef, MemorySpace, RefUnion, semaphore
from .core.language.refs import pad_ref
from .core.language.selection import select_ref
from .core.language.specs import (
    BlockDim,
    Blocked,
    BlockSpec,
    BoundedSlice,
    Buffered,
    CompilerParams,
    CostEstimate,
    Element,
    GridSpec,
    Indirect,
    RevisitMode,
    Squeezed,
    no_block_spec,
    squeezed,
)
from .core.language.sync import DeviceIdType, semaphore_read, semaphore_signal, semaphore_wait
from .core.settings import Eager, force_interpret
from .cpu.options import force_cpu_path
from .lowering.cost import estimate_cost
from .tools.check.targets import get_target
from .tools.check.verdicts import check
from .tools.install import install, uninstall
from .tools.install import kept_submodule as _kept_submodule
from .tools.running.disguise import as_chip
from .transforms.backward_options import with_backward

if _TYPE_CHECKING:
    from .core.language.memory import HOST
    from .tools.picture.draw import draw
    from .tools.tuning.autotune import autotune
    from .tools.tuning.profile import profile

__version__ = "0.2.0"

__all__ = [
    "ANY",
    "HOST",
    "ArgumentError",
    "BlockDim",
    "BlockSpec",
    "BlockSpecError",
    "Blocked",
    "BoundedSlice",
    "Buffered",
    "CompilerError",
    "CompilerParams",
    "CostEstimate",
    "DeviceIdType",
    "Eager",
    "Element",
    "FailedCheckError",
    "GridSpec",
    "HazardError",
    "IndexingError",
    "Indirect",
    "InternalError",
    "JaxVersionError",
    "KernelSignatureError",
    "MemoryLimitError",
    "MemoryRef",
    "MemorySpace",
    "MemorySpaceError",
    "MinipallasError",
    "NestingError",
    "NonFiniteError",
    "OutOfBoundsError",
    "OutOfScopeError",
    "PaddingReadError",
    "RaceError",
    "RefUnion",
    "RevisitMode",
    "RuleCycleError",
    "RuleDepthError",
    "RuleResultError",
    "SemaphoreError",
    "SimulatorGapError",
    "Slice",
    "Squeezed",
    "TilingError",
    "ToolError",
    "TransformationError",
    "UndefinedBehaviorError",
    "UninitializedReadError",
    "UnsupportedDtypeError",
    "UnsupportedKernelError",
    "UnsupportedOpError",
    "align_to",
    "as_chip",
    "autotune",
    "broadcast_to",
    "cdiv",
    "check",
    "debug_check",
    "debug_print",
    "delay",
    "draw",
    "ds",
    "dslice",
    "empty",
    "empty_like",
    "empty_ref_like",
    "enable_debug_checks",
    "enable_poison_buffers",
    "estimate_cost",
    "force_cpu_path",
    "force_interpret",
    "get_target",
    "install",
    "kernel",
    "loop",
    "lower_as_mlir",
    "lowering",
    "multiple_of",
    "next_power_of_2",
    "no_block_spec",
    "num_programs",
    "pad_ref",
    "pallas_call",
    "profile",
    "program_id",
    "run_scoped",
    "run_state",
    "select_ref",
    "semaphore",
    "semaphore_read",
    "semaphore_signal",
    "semaphore_wait",
    "squeezed",
    "strides_from_shape",
    "uninstall",
    "when",
    "with_backward",
    "with_scoped",
]

ANY = MemorySpace.ANY

get_global = _deprecation.Unimplemented(
    "pl.get_global outside a Mosaic GPU kernel", "Add the buffer to scratch_shapes."
)
pallas_call_p = _deprecation.Unimplemented("pl.pallas_call_p", "Call pl.pallas_call.")
pallas_export_experimental = _deprecation.Unimplemented(
    "blocks of symbolic size", "Give blocks a fixed size. Arrays and grids may be symbolic."
)

_ATOMICS = [f"atomic_{kind}" for kind in ("add", "and", "cas", "max", "min", "or", "xchg", "xor")]


def _lazy_function(module: str, name: str) -> _Any:
    """A function of `tpu` or `triton`, which is imported only when the function is called."""
    return lambda *args, **kwargs: getattr(__getattr__(module), name)(*args, **kwargs)


_removed = _deprecation.module_getattr(
    "pl",
    {
        **{name: (f"plt.{name}", getattr(_access, name)) for name in _ATOMICS},
        "max_contiguous": ("plt.max_contiguous", _lazy_function("triton", "max_contiguous")),
        "reciprocal": ("pltpu.reciprocal", _lazy_function("tpu", "reciprocal")),
        "core_map": ("pl.kernel", _meshes.core_map),
        "debug_checks_enabled": ("pl.enable_debug_checks.value", lambda: enable_debug_checks.value),
        "dot": ("jnp.dot or plt.dot", _helpers.legacy_dot),
        "load": ("ref[index], or plt.load(ref.at[index], mask=...)", _access.load),
        "store": ("ref[index] = value, or plt.store(ref.at[index], ...)", _access.store),
        "swap": ("ref.swap(value, index)", _access.swap),
    },
)


def __getattr__(name: str) -> _Any:
    if name in ("tpu", "tpu_sc", "triton"):
        return _importlib.import_module(f".{name}", __name__)
    if name == "HOST":
        return _memory.callable_host()
    if name in ("autotune", "profile"):  # They need every backend.
        return getattr(_importlib.import_module(f".tools.tuning.{name}", __name__), name)
    if name == "draw":
        return _importlib.import_module(".tools.picture.draw", __name__).draw
    return _kept_submodule(name) or _removed(name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__, "tpu", "tpu_sc", "triton"})


_copies.remember(_call_p)
