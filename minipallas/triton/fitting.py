"""Chooses how a kernel is tiled: not at all if it fits, or else with the largest tiles that do."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator

from ..core.errors import MemoryLimitError
from ..lowering.analysis.counts import Counts
from ..lowering.analysis.traffic import bytes_accessed, count_programs
from ..lowering.ir import DotOp, ForOp, Kernel
from ..lowering.passes.sums.parts import is_derived
from ..lowering.passes.tiling.budget import Budget, halved, padded_size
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
_MULTIPROCESSORS = 132  # An H100's.
# A kernel that would need more loops than this is not tiled, as it would take minutes to compile.
MOST_LOOPS = 160
_NO_LIMIT = 1 << 31
_LEAST_SIZE = 16  # A tensor core's tile.


def stages(budget: Budget, parts: Pass) -> list[Pass]:
    """`parts` may add to the programs that there are once the step has been split."""
    passes = {
        "split": split_into_programs,
        "carries": store_large_carries,
        "tile": tile_large_values,
    }
    split, *cuts = (Pass(name, functools.partial(fn, budget=budget)) for name, fn in passes.items())
    return [Pass("fills", merge_fills), split, parts, *cuts]


def best_attempt(kernel: Kernel, gpu: Gpu, lower: Callable[[Budget | None], Attempt]) -> Attempt:
    """`lower` runs the target's stages, with a budget for tiling or with none."""
    checked = functools.cache(lambda budget: _with_shared_memory_checked(lower(budget), gpu))
    if not _overflows(kernel, gpu) and not _lacks_memory(checked(None)):
        return checked(None)
    attempts, fitting, traffic = [], list[Attempt](), functools.cache(_traffic)
    for budget in _budgets(kernel, gpu):
        attempts.append(attempt := checked(budget))
        if _loops(attempt.kernel) - _loops(kernel) > MOST_LOOPS and not fitting:
            return checked(None)
        if _overflows(attempt.stages.get("tile", kernel), gpu) and not _lacks_memory(checked(None)):
            return checked(None)  # Some op cannot be cut, so loops around it would gain little.
        if attempt.problems and not _lacks_memory(attempt) and not fitting:
            return attempt
        choices = [attempt]
        if attempt.kernel.grid != kernel.grid:
            choices += map(checked, _with_fewer_programs(budget, kernel))
        choices = [choice for choice in choices if not choice.problems]
        fitting += (choice for choice in choices if _has_registers(choice.kernel, gpu))
        # Smaller tiles move more, so they can only win where a better choice lacks registers.
        is_only_choice = fitting == [attempt] == choices
        if is_only_choice or (fitting and min(fitting + choices, key=traffic) in fitting):
            break
    if fitting:
        return fitting[0] if len(fitting) == 1 else min(fitting, key=traffic)
    # If none fits, the error of the first names what tiling cannot cure.
    return next((x for x in (*attempts, checked(None)) if not _lacks_memory(x)), attempts[0])


def _with_fewer_programs(budget: Budget, kernel: Kernel) -> Iterator[Budget]:
    """Those may have less to read again. A backward kernel can also fill the chip with parts."""
    yield dataclasses.replace(budget, program_side=_NO_LIMIT)
    for side in (budget.program_side, _NO_LIMIT) if is_derived(kernel) else ():
        yield dataclasses.replace(budget, program_side=side, programs=1)


def _traffic(attempt: Attempt) -> float:
    """The bytes that the busiest multiprocessor moves."""
    kernel, counts = attempt.kernel, Counts(attempt.kernel)
    programs = max(count_programs(kernel, counts), 1)
    return bytes_accessed(kernel, counts) / programs * -(-programs // _MULTIPROCESSORS)


def _loops(kernel: Kernel) -> int:
    return sum(isinstance(op, ForOp) for op in kernel.body.walk())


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
    has_dots = any(isinstance(op, DotOp) for op in kernel.body.walk())
    for value, product in _SIZES:
        budget = Budget(
            elements=value * warps,
            product_elements=product * warps,
            side=max(product // 8, 2 * _LEAST_SIZE),
            slab_bytes=min(24 * product, gpu.shared_memory // 4),
            least=_LEAST_SIZE,
            program_side=halved(math.isqrt(value * warps) + 1),
            programs=capabilities.ENOUGH_PROGRAMS,
        )
        # Only the tensor cores ask for tiles that are nearly square.
        free = dataclasses.replace(budget, side=_NO_LIMIT, program_side=1)
        yield budget if has_dots else free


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
