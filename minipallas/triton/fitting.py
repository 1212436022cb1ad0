"""Chooses how a kernel is tiled: not at all if it fits, or else with the largest tiles that do."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterator

from ..core.errors import MemoryLimitError
from ..lowering.ir import DotOp, Kernel
from ..lowering.passes.tiling.budget import Budget, padded_size
from ..lowering.passes.tiling.carries import store_large_carries
from ..lowering.passes.tiling.fills import merge_fills
from ..lowering.passes.tiling.loops import tile_large_values
from ..lowering.passes.tiling.programs import split_into_programs
from ..lowering.stages import Attempt, Pass
from . import capabilities, tuning
from .compilers import SHARED_MEMORY
from .hardware import Gpu
from .language.params import CompilerParams
from .registers import held_bytes
from .rules.registry import padded_bytes
from .shared_memory import SharedMemory

# For each warp, the elements of the largest value, and those of the tile of a dot that has its loop
# to itself. At 2,048, one float32 value takes a quarter of each thread's registers.
_SIZES = ((2048, 2048), (1024, 2048), (1024, 1024), (512, 512), (256, 256), (128, 128))
# What dots give may take this much of a warp's 32 KiB. Addresses and temporaries need the rest.
_HELD_BYTES_PER_WARP = 14 << 10
_LEAST_SIZE = 16  # A tensor core's tile.


def stages(budget: Budget) -> list[Pass]:
    passes = {
        "split": split_into_programs,
        "carries": store_large_carries,
        "tile": tile_large_values,
    }
    cuts = (Pass(name, functools.partial(fn, budget=budget)) for name, fn in passes.items())
    return [Pass("fills", merge_fills), *cuts]


def best_attempt(kernel: Kernel, gpu: Gpu, lower: Callable[[Budget | None], Attempt]) -> Attempt:
    """`lower` runs the target's stages, with a budget for tiling or with none."""
    plain = functools.cache(lambda: _with_shared_memory_checked(lower(None), gpu))
    if not _overflows(kernel, gpu) and not _lacks_memory(plain()):
        return plain()
    attempts = []
    for budget in _budgets(kernel, gpu):
        attempts.append(attempt := _with_shared_memory_checked(lower(budget), gpu))
        if _overflows(attempt.stages.get("tile", kernel), gpu) and not _lacks_memory(plain()):
            return plain()  # Some op cannot be cut, so loops around it would gain little.
        if not _lacks_memory(attempt) and (attempt.problems or _has_registers(attempt.kernel, gpu)):
            return attempt
    # If none fits, the error of the first names what tiling cannot cure.
    return next((x for x in (*attempts, plain()) if not _lacks_memory(x)), attempts[0])


def _lacks_memory(attempt: Attempt) -> bool:
    return any(isinstance(problem, MemoryLimitError) for problem in attempt.problems)


def _overflows(kernel: Kernel, gpu: Gpu) -> bool:
    """Whether the kernel may compile, but only with some large values going through slow memory.

    Whoever passes a GPU's compiler parameters is taken to have chosen what the registers hold.
    """
    ops = list(kernel.body.walk())
    dots = (op for op in ops if isinstance(op, DotOp))
    if any(sum(map(padded_bytes, op.operands)) > gpu.shared_memory for op in dots):
        return True
    sizes = (padded_size(x.shape) for op in ops for x in op.results if not x.is_ref)
    is_tuned = isinstance(kernel.compiler_params, CompilerParams)
    return not is_tuned and max(sizes, default=0) > capabilities.REGISTERS


def _budgets(kernel: Kernel, gpu: Gpu) -> Iterator[Budget]:
    warps = min(tuning.given(kernel).num_warps or tuning.TILED_WARPS, tuning.TILED_WARPS)
    for value, product in _SIZES:
        yield Budget(
            elements=value * warps,
            product_elements=product * warps,
            side=max(product // 8, 2 * _LEAST_SIZE),
            slab_bytes=min(24 * product, gpu.shared_memory // 4),
            least=_LEAST_SIZE,
            programs=capabilities.ENOUGH_PROGRAMS,
        )


def _has_registers(kernel: Kernel, gpu: Gpu) -> bool:
    warps = min(tuning.num_warps(kernel, gpu), tuning.TILED_WARPS)
    return held_bytes(kernel) <= warps * _HELD_BYTES_PER_WARP


def _with_shared_memory_checked(attempt: Attempt, gpu: Gpu) -> Attempt:
    if attempt.problems:
        return attempt
    kernel = attempt.kernel
    needed = SharedMemory(kernel, gpu).needed(stages=1)
    if needed <= tuning.room(kernel, gpu):
        return attempt
    problem = MemoryLimitError(
        target=gpu.label,
        limit=f"{tuning.room(kernel, gpu)} bytes",
        memory=SHARED_MEMORY,
        needed=f"{needed} bytes",
        detail="an estimate of what the operands of its dots take",
        remedy="Use smaller blocks.",
        location=kernel.location,
    )
    return dataclasses.replace(attempt, problems=[problem])
