"""What the TPU's pipeline demands of a call's grid, blocks and parameters."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterator
from typing import Any

from ...core import errors
from ...core.errors import MinipallasError
from ...core.language.helpers import align_to, is_power_of_two
from ...core.language.memory import UNWINDOWED_SPACES
from ...core.language.specs import BoundedSlice, Element, RevisitMode
from ...lowering.analysis.integers import known_multiple
from ...lowering.ir import BarrierSemaphoreOp, Buffer, Kernel, SyncOp
from ..call_params import dimension_semantics, params_of
from ..capabilities import bits
from ..chips import LANES, SUBLANES, TpuInfo
from ..hardware import Tpu
from ..layouts import Layout, low_padding

_OPERAND_SPACES = ("default", "vmem", "smem", *UNWINDOWED_SPACES)
_SCRATCH_SPACES = ("default", "vmem", "smem", "semaphore")


def call_problems(kernel: Kernel, target: Tpu) -> Iterator[MinipallasError]:
    def problem(reason: str, remedy: str, buffer: Buffer | None = None) -> MinipallasError:
        return errors.UnsupportedKernelError(
            target=target.label,
            kernel=kernel.name,
            reason=f"{buffer.label} {reason}" if buffer else reason,
            remedy=remedy,
            location=(buffer and buffer.location) or kernel.location,
        )

    for reason, remedy in _parameter_faults(kernel):
        yield problem(reason, remedy)
    if fault := _core_fault(kernel, target):
        yield problem(*fault)
    for buffer in kernel.buffers:
        if fault := _buffer_fault(kernel, buffer):
            yield problem(*fault, buffer)
        elif error := _tiling_error(Layout.of(buffer, target.info), target):
            yield error


def _parameter_faults(kernel: Kernel) -> Iterator[tuple[str, str]]:
    params, kinds = params_of(kernel), dimension_semantics(kernel)
    own = sum(not axis.batched for axis in kernel.grid)
    if params.dimension_semantics is not None and len(params.dimension_semantics) != own:
        count = len(params.dimension_semantics)
        yield f"its grid has {own} axes, but dimension_semantics has {count}", "Give one for each."
    if "subcore_parallel" in kinds or params.use_tc_tiling_on_sc is not None or params.opt_level:
        yield "its compiler_params are for a SparseCore", "Leave those parameters out."
    if params.serialization_format != 1:
        yield "libtpu reads only serialization_format 1", "Leave that parameter out."
    has_barrier = any(isinstance(op, BarrierSemaphoreOp) for op in kernel.body.walk())
    if has_barrier and params.collective_id is None:
        remedy = "Pass pltpu.CompilerParams(collective_id=...), the same on every device."
        yield "it uses the barrier semaphore without a collective_id", remedy
    allows_id = has_barrier or params.allow_collective_id_without_custom_barrier
    if params.collective_id is not None and not allows_id:
        remedy = "Drop collective_id, or set allow_collective_id_without_custom_barrier."
        yield "it has a collective_id but never uses the barrier semaphore", remedy


def _core_fault(kernel: Kernel, target: Tpu) -> tuple[str, str] | None:
    """The cores of a mesh that signal each other must all run at once, or they would hang."""
    own = [axis for axis in kernel.grid if not axis.batched]
    cores = (own[0].size or 1) if own and own[0].name is not None else 1
    if cores == 1 or not any(
        isinstance(op, SyncOp) and op.core is not None for op in kernel.body.walk()
    ):
        return None
    if len(own) < len(kernel.grid):
        return "its cores signal each other, which vmap would mix up", "Use lax.map."
    if cores > target.info.num_cores:
        reason = f"its {cores} cores signal each other, and a device has {target.info.num_cores}"
        return reason, "Leave num_cores out of the TensorCoreMesh."
    return None


def _buffer_fault(kernel: Kernel, buffer: Buffer) -> tuple[str, str] | None:
    space, mode = buffer.ref.space, buffer.pipeline_mode
    if buffer.role == "scratch" and space not in _SCRATCH_SPACES:
        return f"is scratch in {space.upper()}", "Use pltpu.VMEM, or make it an output in pl.ANY."
    if space not in _OPERAND_SPACES:
        return f"is in {space.upper()}, which a TensorCore cannot use", "Use VMEM, SMEM or pl.ANY."
    if 0 in buffer.array.shape or 0 in buffer.block_shape:
        return "has no elements", "Leave it out of the call."
    if any(isinstance(dim, BoundedSlice) for dim in buffer.block):
        return "has a BoundedSlice, which only emit_pipeline takes", "Use pl.Element."
    if space in UNWINDOWED_SPACES and not buffer.is_whole:
        remedy = "Drop block_shape and index_map, and slice the ref with .at[...] for each DMA."
        return f"is in {space.upper()}, where a block must be the whole array", remedy
    if not kernel.grid and not buffer.is_whole:
        return "has a block that is not the whole array, but there is no grid", "Pass grid=(1,)."
    if buffer.alias is not None and low_padding(buffer) != low_padding(
        kernel.operands[buffer.alias]
    ):
        return "is aliased to an input with other low padding", "Give both the same padding."
    if mode and (mode.buffer_count not in (1, 2) or mode.use_lookahead):
        reason = "asks for more than two buffers, or for lookahead, which only emit_pipeline has"
        return reason, "Use pl.Buffered(1) or pl.Buffered(2)."
    if mode and mode.revisit is RevisitMode.ANY and mode.buffer_count != 1:
        return "may be revisited, so it cannot be double-buffered", "Use pl.Buffered(1, ...)."
    return None


def _nearest(size: int, multiple: int, whole: int, may_shrink: bool = True) -> int:
    """The legal size that is closest to `size`, and of two the larger."""
    below, above = size // multiple * multiple, align_to(size, multiple)
    near = (below, above) if may_shrink else (above,)
    legal = [whole, *(each for each in near if 0 < each < whole)]
    return min(legal, key=lambda each: (abs(each - size), -each))


def _legal_sizes(layout: Layout) -> tuple[list[int], str]:
    """The nearest block shape that fits the tiles, and the rule."""
    # The buffer's own shape has no symbolic size.
    padded = map(operator.add, low_padding(layout.buffer), layout.buffer.array.shape)
    sizes, array = layout.block_shape, layout.arrange(list(padded), 1)
    # A window's offsets stay as they are, so a smaller one would lose its halo.
    may_shrink = [x is None or not isinstance(layout.buffer.block[x], Element) for x in layout.axes]
    if len(sizes) > 1:
        for axis, multiple in ((-2, SUBLANES), (-1, LANES)):
            if sizes[axis] != array[axis] and sizes[axis] % multiple:
                sizes[axis] = _nearest(sizes[axis], multiple, array[axis], may_shrink[axis])
        return sizes, (
            f"the last two dimensions of a block must be divisible by {SUBLANES} and {LANES}, "
            "or equal to the array's"
        )
    [size], least, chunk = sizes, LANES * 32 // bits(layout.array.dtype), SUBLANES * LANES
    if size != array[0] and size % chunk and not (size >= least and is_power_of_two(size)):
        power = max(least, 2 ** (round if may_shrink[0] else math.ceil)(math.log2(size)))
        sizes = [
            min(power, array[0])
            if power < chunk
            else _nearest(size, chunk, array[0], may_shrink[0])
        ]
    return sizes, (
        f"a block of one dimension must be the whole array, a multiple of {chunk}, or a power of 2 "
        f"of at least {least}"
    )


def unfit_dims(buffer: Buffer, info: TpuInfo) -> list[int]:
    """The dimensions of an array in which its block does not suit the tiles."""
    layout = Layout.of(buffer, info)
    if buffer.is_whole or not buffer.is_windowed or not layout.axes or 0 in buffer.block_shape:
        return []
    sizes = zip(layout.axes, layout.block_shape, _legal_sizes(layout)[0])
    found = {dim for dim, size, legal in sizes if dim is not None and size != legal}
    return sorted(found.union(_misaligned_offsets(layout)))


def has_unfit_blocks(kernel: Kernel, info: TpuInfo) -> bool:
    return bool(kernel.grid) and any(unfit_dims(buffer, info) for buffer in kernel.buffers)


def _tiling_error(layout: Layout, target: Tpu) -> MinipallasError | None:
    buffer = layout.buffer
    if buffer.is_whole or not layout.axes:
        return None
    sizes, rule = _legal_sizes(layout)

    def own(entries: Any) -> tuple[int, ...]:
        kept = (None, *buffer.batch_dims)
        return tuple(entry for entry, axis in zip(entries, layout.axes) if axis not in kept)

    if sizes != layout.block_shape:
        problem = f"its block is {own(layout.block_shape)} of {own(layout.array.shape)}, but {rule}"
        remedy = f"The nearest legal block shape is {own(sizes)}."
    elif _misaligned_offsets(layout):
        problem = (
            "its pl.Element offsets in the last two dimensions are not known to be multiples of "
            f"{SUBLANES} and {LANES}"
        )
        remedy = "Align the offsets and padding, and say so with pl.multiple_of if they are data."
    else:
        return None
    return errors.TilingError(
        target=target.label,
        operand=buffer.label,
        problem=problem,
        remedy=remedy,
        location=buffer.location,
    )


def _misaligned_offsets(layout: Layout) -> list[int]:
    buffer, tiled = layout.buffer, zip(layout.axes[::-1], (LANES, SUBLANES))
    windows = ((x, n) for x, n in tiled if x is not None and isinstance(buffer.block[x], Element))
    return [dim for dim, tile in windows if known_multiple(buffer.index_map.results[dim]) % tile]
