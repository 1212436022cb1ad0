"""The TPU's part of the language, usually imported as `pltpu`."""

from __future__ import annotations

from typing import Any

from .core.errors import MinipallasError as LoweringException
from .core.language import access, deprecation, memory, sync
from .core.language.deprecation import Unimplemented
from .core.language.memory import SemaphoreType, dma_semaphore
from .core.language.memory import TpuMemorySpace as MemorySpace
from .core.language.random import prng_random_bits, prng_seed
from .core.language.specs import PrefetchScalarGridSpec
from .core.language.sync import (
    async_copy,
    async_remote_copy,
    get_barrier_semaphore,
    make_async_copy,
    make_async_remote_copy,
    sync_copy,
)
from .core.settings import InterpretParams
from .mosaic.chips import (
    ChipVersion,
    TpuInfo,
    get_tpu_info,
    get_tpu_info_for_chip,
    is_tpu_device,
)
from .mosaic.language import cores, primitives
from .mosaic.language import derivatives as _derivatives  # noqa: F401
from .mosaic.language.cores import CoreType, TensorCoreMesh, core_barrier, run_on_first_core
from .mosaic.language.einshape import einshape
from .mosaic.language.interpreting import (
    force_tpu_interpret_mode,
    reset_tpu_interpret_mode_state,
    set_tpu_interpret_mode,
)
from .mosaic.language.params import CompilerParams, GridDimensionSemantics, SideEffectType
from .mosaic.language.pipeline import (
    BufferedRef,
    BufferType,
    PipelineStep,
    Tiling,
    emit_pipeline,
    emit_pipeline_with_allocations,
)
from .mosaic.language.placement import with_memory_space_constraint
from .mosaic.language.primitives import (
    annotate,
    bitcast,
    pack_elementwise,
    reciprocal,
    roll,
    stochastic_round,
    touch,
    trace_value,
    unpack_elementwise,
)
from .mosaic.language.random import (
    sample_block,
    stateful_bernoulli,
    stateful_bits,
    stateful_normal,
    stateful_uniform,
    to_pallas_key,
)

__all__ = [
    "ARBITRARY",
    "CMEM",
    "CORE_PARALLEL",
    "HBM",
    "PARALLEL",
    "SEMAPHORE",
    "SMEM",
    "SUBCORE_PARALLEL",
    "VMEM",
    "VMEM_SHARED",
    "BufferType",
    "BufferedRef",
    "ChipVersion",
    "CompilerParams",
    "CoreType",
    "GridDimensionSemantics",
    "InterpretParams",
    "LoweringException",
    "MemorySpace",
    "PipelineStep",
    "PrefetchScalarGridSpec",
    "SemaphoreType",
    "SideEffectType",
    "TensorCoreMesh",
    "Tiling",
    "TpuInfo",
    "annotate",
    "async_copy",
    "async_remote_copy",
    "bitcast",
    "core_barrier",
    "dma_semaphore",
    "einshape",
    "emit_pipeline",
    "emit_pipeline_with_allocations",
    "force_tpu_interpret_mode",
    "get_barrier_semaphore",
    "get_tpu_info",
    "get_tpu_info_for_chip",
    "is_tpu_device",
    "load",
    "make_async_copy",
    "make_async_remote_copy",
    "pack_elementwise",
    "prng_random_bits",
    "prng_seed",
    "reciprocal",
    "reset_tpu_interpret_mode_state",
    "roll",
    "run_on_first_core",
    "sample_block",
    "set_tpu_interpret_mode",
    "stateful_bernoulli",
    "stateful_bits",
    "stateful_normal",
    "stateful_uniform",
    "stochastic_round",
    "store",
    "sync_copy",
    "to_pallas_key",
    "touch",
    "trace_value",
    "unpack_elementwise",
    "with_memory_space_constraint",
]

CMEM = MemorySpace.CMEM
HBM = MemorySpace.HBM
SEMAPHORE = MemorySpace.SEMAPHORE
SMEM = MemorySpace.SMEM
VMEM = MemorySpace.VMEM
VMEM_SHARED = MemorySpace.VMEM_SHARED

ARBITRARY = GridDimensionSemantics.ARBITRARY
CORE_PARALLEL = GridDimensionSemantics.CORE_PARALLEL
PARALLEL = GridDimensionSemantics.PARALLEL
SUBCORE_PARALLEL = GridDimensionSemantics.SUBCORE_PARALLEL


def load(ref: Any, *, mask: Any = None) -> Any:
    """Reads a ref or a view where `mask` is true. The other elements are undefined.

    Args:
        ref: a ref, or `ref.at[index]`.
        mask: booleans that broadcast to its shape.
    """
    return access.load(ref, mask=mask)


def store(ref: Any, val: Any, *, mask: Any = None) -> None:
    """Writes `val` to a ref or a view where `mask` is true."""
    access.store(ref, None, val, mask=mask)


_USE_A_DOT = "Use jnp.dot or lax.dot_general, and let the compiler drive the matrix units."
_USE_SHIFTS = "Pack and unpack the fields with shifts and masks."
ACC = Unimplemented("pltpu.ACC", _USE_A_DOT)
conv = Unimplemented("pltpu.conv", _USE_A_DOT)
matmul_acc_lhs = Unimplemented("pltpu.matmul_acc_lhs", _USE_A_DOT)
matmul_lhs_fifo = Unimplemented("pltpu.matmul_lhs_fifo", _USE_A_DOT)
matmul_pop = Unimplemented("pltpu.matmul_pop", _USE_A_DOT)
matmul_pop_fifo = Unimplemented("pltpu.matmul_pop_fifo", _USE_A_DOT)
matmul_push_rhs = Unimplemented("pltpu.matmul_push_rhs", _USE_A_DOT)
join_bits = Unimplemented("pltpu.join_bits", _USE_SHIFTS)
pack_fp6 = Unimplemented("pltpu.pack_fp6", _USE_SHIFTS)
split_bits = Unimplemented("pltpu.split_bits", _USE_SHIFTS)
unpack_fp6 = Unimplemented("pltpu.unpack_fp6", _USE_SHIFTS)
core = Unimplemented("pltpu.core", "Take the names from pltpu itself.")
emit_pipeline_with_async_prefetch = Unimplemented(
    "pltpu.emit_pipeline_with_async_prefetch", "Use pltpu.emit_pipeline."
)
has_memory_space = Unimplemented("pltpu.has_memory_space", "Name the space in the BlockSpec.")
request_p_state = Unimplemented("pltpu.request_p_state")

_removed = deprecation.module_getattr(
    "pltpu",
    {
        "ANY": ("pl.ANY", memory.MemorySpace.ANY),
        "HOST": ("pl.HOST", memory.HOST),
        "BufferedRefBase": ("pltpu.BufferedRef", BufferedRef),
        "DeviceIdType": ("pl.DeviceIdType", sync.DeviceIdType),
        "TPUCompilerParams": ("pltpu.CompilerParams", CompilerParams),
        "TPUMemorySpace": ("pltpu.MemorySpace", MemorySpace),
        "create_tensorcore_mesh": ("pltpu.TensorCoreMesh", cores.create_tensorcore_mesh),
        "repeat": ("jnp.tile", primitives.repeat),
        "semaphore": ("pl.semaphore", memory.semaphore),
        "semaphore_read": ("pl.semaphore_read", sync.semaphore_read),
        "semaphore_signal": ("pl.semaphore_signal", sync.semaphore_signal),
        "semaphore_wait": ("pl.semaphore_wait", sync.semaphore_wait),
    },
)


def __getattr__(name: str) -> Any:
    value = _removed(name)
    return memory.callable_host() if value is memory.HOST else value
