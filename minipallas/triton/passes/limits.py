"""What no rule can get round: the host's memory, and the sizes of grids and tensors."""

from __future__ import annotations

import math
from collections.abc import Iterator

from ...core import errors
from ...core.errors import MinipallasError
from ...lowering.ir import Kernel
from ...lowering.legaliser import describe_in_context
from .. import capabilities
from ..builder import padded
from ..compilers import ENVIRONMENT_VARIABLE, compiler_for
from ..grid import MOST_ON_X, LaunchGrid
from ..hardware import Gpu
from .ordering import order_axes
from .scratch import hoist_allocations

SCRATCH_MEMORY = "scratch memory"
_MOST_SCRATCH_BYTES = 1 << 32
# Scratch is modest up to this many bytes, or this many times those of the call's arrays.
_MODEST_BYTES, _MODEST_SHARE = 1 << 26, 8


def check_call(kernel: Kernel, target: Gpu) -> Iterator[MinipallasError]:
    def unsupported(reason: str, remedy: str) -> MinipallasError:
        return errors.UnsupportedKernelError(
            target=target.label,
            kernel=kernel.name,
            reason=reason,
            remedy=remedy,
            location=kernel.location,
        )

    if not target.is_rocm and target.capability < capabilities.OLDEST:
        yield unsupported("Triton needs compute capability 7.5", "Use a T4 or a later GPU.")
    elif not (compiler := compiler_for(target)).serves(target):
        remedy = f"Unset {ENVIRONMENT_VARIABLE}, and install the extra triton."
        yield unsupported(f"{compiler.label} compiles no Triton for this GPU", remedy)
    if (programs := LaunchGrid.of(kernel).shape[0]) > MOST_ON_X:
        reason = (
            f"its grid folds into {programs} programs on one axis, and the limit is {MOST_ON_X}"
        )
        yield unsupported(reason, "Use larger blocks, or loop inside the kernel.")
    for buffer in kernel.buffers:
        if buffer.ref.space == "host":
            yield errors.MemorySpaceError(
                target=target.label,
                access="reach",
                ref=buffer.label,
                memory_space="the host's memory",
                remedy="Leave memory_space out, so that the array is on the device.",
                location=buffer.location,
            )


def check_sizes(kernel: Kernel, target: Gpu) -> Iterator[MinipallasError]:
    """Reports the first tensor that is too large, as the later ones usually follow from it."""
    values = ((op, x) for op in kernel.walk() for x in op.results if not x.is_ref)
    for op, value in values:
        if (size := math.prod(padded(value.shape))) > capabilities.MOST_ELEMENTS:
            rounded = "" if size == value.size else ", with each size rounded up to a power of 2"
            yield errors.MemoryLimitError(
                target=target.label,
                limit=f"{capabilities.MOST_ELEMENTS} elements",
                memory="room in one tensor",
                needed=size,
                detail=f"{value.type} from {describe_in_context(op)}{rounded}",
                remedy="Split the work into smaller blocks with a grid, or with a loop over pl.ds.",
                location=op.location,
            )
            break
    programs, each = _scratch_of(kernel)
    if programs * each > _MOST_SCRATCH_BYTES:
        yield errors.MemoryLimitError(
            target=target.label,
            limit=f"{_MOST_SCRATCH_BYTES >> 30} GiB",
            memory=SCRATCH_MEMORY,
            needed=f"{programs * each / 2**30:.1f} GiB",
            detail=f"{each} bytes for each of {programs} programs",
            remedy="Keep intermediate results in values instead of refs.",
            location=kernel.location,
        )


def programs_with_room(kernel: Kernel, target: Gpu) -> int:
    """A kernel's number of programs, or 0 if it is past a limit or their scratch is large."""
    kernel = hoist_allocations(order_axes(kernel))
    programs, each = _scratch_of(kernel)
    is_modest = programs * each <= max(_MODEST_BYTES, _MODEST_SHARE * kernel.total_bytes)
    return programs if is_modest and not any(check_sizes(kernel, target)) else 0


def _scratch_of(kernel: Kernel) -> tuple[int, int]:
    """The number of programs, and the bytes that each has."""
    each = sum(x.ref.size * x.ref.dtype.itemsize for x in kernel.with_role("scratch"))
    return math.prod(LaunchGrid.of(kernel).shape), each
