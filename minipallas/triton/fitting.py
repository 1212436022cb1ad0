"""Chooses how a kernel is tiled: not at all if it fits, or else with the largest tiles that do."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterator

from ..core.errors import MemoryLimitError
from ..lowering.ir import DotOp, Kernel
from ..lowering.passes.tiling.budget import Budget
from ..lowering.passes.tiling.carries import store_large_carries
from ..lowering.passes.tiling.loops import tile_large_values
from ..lowering.passes.tiling.programs import split_into_programs
from ..lowering.stages import Attempt, Pass
from . import capabilities, tuning
from .compilers import SHARED_MEMORY
from .hardware import Gpu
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
    return [Pass(name, functools.partial(fn, budget=budget)) for name, fn in passes.items()]


def best_attempt(kernel: Kernel, gpu: Gpu, lower: Callable[[Budget | None], Attempt]) -> Attempt:
    """`lower` runs the target's stages, with a budget for tiling or with none."""
    failed: list[Attempt] = []
    fitting: list[Attempt] = []
    dots = (op for op in kernel.body.walk() if isinstance(op, DotOp))
    # Untiled, such a dot would copy its operands to scratch, and read them back in slabs.
    is_slow = any(sum(map(padded_bytes, op.operands)) > gpu.shared_memory for op in dots)
    tiled = list(_budgets(kernel, gpu))
    for budget in [*tiled, None] if is_slow else [None, *tiled]:
        if budget is None and fitting:
            break
        attempt = _with_shared_memory_checked(lower(budget), gpu)
        if any(isinstance(problem, MemoryLimitError) for problem in attempt.problems):
            failed.append(attempt)
        elif budget is None or attempt.problems or _has_registers(attempt.kernel, gpu):
            return attempt
        else:
            fitting.append(attempt)
    # The first tiled attempt names what tiling cannot cure.
    return fitting[0] if fitting else failed[0 if is_slow else 1]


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
