"""Finds room for a kernel's buffers, or refuses them, which libtpu may take minutes to do."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

from ...core import errors
from ...core.errors import size_text
from ...core.language.helpers import align_to
from ...lowering.ir import AllocOp, Kernel, Region, Value
from ..call_params import buffer_count, params_of
from ..capabilities import bits
from ..chips import LANES, MIB, TpuInfo
from ..hardware import Tpu
from ..language.pipeline.tiles import dma_tile

_VMEM, _SMEM = ("default", "vmem"), ("smem",)
_LISTED = 4
# The bytes of SMEM that the runtime keeps for itself.
_RESERVED_SMEM = 136

# What takes room: its name, its bytes, and how many copies of it there are.
_Use = tuple[str, int, int]


def needed_text(needed: int, limit: int) -> str:
    """A size that exceeds `limit`, in words that differ from the limit's own."""
    text = size_text(needed)
    return "a little more" if text == size_text(limit) else text


def _least_bytes(shape: Sequence[int], dtype: Any, spaces: Sequence[str]) -> int:
    """The room that a buffer takes. In VMEM, a matrix is padded to whole tiles."""
    if spaces == _VMEM and len(shape) > 1:
        # A matrix that is one register wide may have tiles of a single row.
        rows = dma_tile(shape, dtype)[-2] if shape[-1] > LANES else 1
        shape = (*shape[:-2], align_to(shape[-2], rows), align_to(shape[-1], LANES))
    return math.prod(shape) * bits(dtype) // 8


def _total(uses: Sequence[_Use]) -> int:
    return sum(size * copies for _, size, copies in uses)


def _scoped(region: Region, spaces: Sequence[str]) -> list[_Use]:
    """The allocations that are live together at the worst point of a region."""
    own = [op.result for op in region.ops if isinstance(op, AllocOp) and op.result.space in spaces]
    inner = [_scoped(each, spaces) for op in region.ops for each in op.regions]
    worst: list[_Use] = max(inner, key=_total, default=[])
    return [(ref.name, _least_bytes(ref.shape, ref.dtype, spaces), 1) for ref in own] + worst


def _uses(kernel: Kernel, spaces: Sequence[str]) -> list[_Use]:
    used: set[Value] = {x.root for op in kernel.walk() for x in op.operands if x.is_ref}
    uses = _scoped(kernel.body, spaces)
    for buffer in kernel.buffers:
        if buffer.ref.space in spaces and (buffer.role != "scratch" or buffer.ref in used):
            moves = any(axis.size != 1 for axis in kernel.grid) and buffer_count(buffer) == 2
            size = _least_bytes(buffer.block_shape, buffer.ref.dtype, spaces)
            uses.append((buffer.ref.name, size, 2 if moves else 1))
    return uses


def _placed(kernel: Kernel) -> list[_Use]:
    """The whole arrays that were asked to be in VMEM."""
    arrays = {
        kernel.buffers[x.alias] if x.alias is not None else x
        for x in kernel.buffers
        if x.result_space == "vmem"
    }
    ordered = (x for x in kernel.buffers if x in arrays)
    return [(x.ref.name, _least_bytes(x.array.shape, x.array.dtype, _VMEM), 1) for x in ordered]


def vmem_use(kernel: Kernel, info: TpuInfo) -> tuple[int, int]:
    """The bytes of a kernel's blocks and scratch, and the most that it may have."""
    asked, capacity = params_of(kernel).vmem_limit_bytes, info.vmem_capacity_bytes
    return _total(_uses(kernel, _VMEM)), min(asked or capacity, capacity)


def _allowance(info: TpuInfo) -> int:
    return (16 if info.generation < 6 else 32) * MIB


def outgrows_allowance(kernel: Kernel, info: TpuInfo) -> bool:
    """Whether the buffers fill the VMEM that XLA gives a kernel which asks for none."""
    is_open = params_of(kernel).vmem_limit_bytes is None
    has_more = info.vmem_capacity_bytes > _allowance(info)
    return is_open and has_more and _total(_uses(kernel, _VMEM)) >= _allowance(info)


def ask_for_all_vmem(kernel: Kernel, info: TpuInfo) -> Kernel:
    """Raises the limit to all of VMEM. Less might be short of spills, or of the user's flags."""
    placed = _placed(kernel)
    # XLA keeps those arrays outside the limit, and may pad them.
    limit = max(info.vmem_capacity_bytes - _total(placed) - len(placed) * MIB, _allowance(info))
    return kernel.replace(compiler_params=params_of(kernel).replace(vmem_limit_bytes=limit))


def capacity_problems(kernel: Kernel, target: Tpu) -> Iterator[errors.MinipallasError]:
    vmem, asked = target.info.vmem_capacity_bytes, params_of(kernel).vmem_limit_bytes
    shrink = "Use smaller blocks or less scratch; pl.Buffered(1) halves the room for a block."
    smem, blocks = target.info.smem_capacity_bytes - _RESERVED_SMEM, _uses(kernel, _VMEM)
    kept = f"The runtime keeps {_RESERVED_SMEM} bytes of SMEM."
    limits: list[tuple[list[_Use], str, int, str]] = [
        (_uses(kernel, _SMEM), "SMEM", smem, f"Put the larger arrays in VMEM. {kept}"),
        (_placed(kernel), "VMEM", vmem - 1, "Do not ask for these whole arrays to be in VMEM."),
    ]
    if asked is not None and asked < vmem:
        limits.append(
            (blocks, "VMEM under vmem_limit_bytes", asked, f"Raise vmem_limit_bytes. Or: {shrink}")
        )
    else:
        limits.append((blocks, "VMEM", vmem, shrink))
    for found, memory, limit, remedy in limits:
        uses = sorted(found, key=lambda use: -_total([use]))
        if (total := _total(uses)) > limit:
            listed = [
                f"{name}: {'2 buffers of ' if copies == 2 else ''}{size_text(size)}"
                for name, size, copies in uses[:_LISTED]
            ]
            yield errors.MemoryLimitError(
                target=target.label,
                limit=f"{limit:,} bytes" if memory == "SMEM" else size_text(limit),
                memory=memory,
                needed=f"{total:,}" if memory == "SMEM" else needed_text(total, limit),
                detail="; ".join([*listed, "..."] if len(uses) > _LISTED else listed),
                remedy=remedy,
                location=kernel.location,
            )
