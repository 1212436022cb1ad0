"""Refuses index maps that leave their arrays, or come back to a block that is gone."""

from __future__ import annotations

import bisect
import dataclasses
from collections.abc import Iterator, Sequence

import numpy as np

from ...core.errors import HazardError, MinipallasError, OutOfBoundsError
from ...core.language.specs import Element, RevisitMode
from ..analysis.footprints import Footprints
from ..analysis.forms import Forms
from ..analysis.index_maps import (
    has_a_block_for_each_run,
    last_block_index,
    revisited_block,
    sample,
)
from ..analysis.integers import bounds_of
from ..ir import Buffer, Kernel

# How far along a dynamic axis a hazard is looked for. Past that, the chip checks for itself.
_LONG_AXIS = 4096


def blocks_outside(kernel: Kernel, buffers: Sequence[Buffer]) -> Iterator[MinipallasError]:
    """An error for each operand of which some program's block lies wholly outside the array."""
    if 0 in kernel.sizes:
        return
    for buffer in buffers:
        if 0 in buffer.array.shape:
            continue
        limits = list(map(last_block_index, buffer.block, buffer.array.shape))
        ranges = map(bounds_of, buffer.index_map.results)
        if all(low >= 0 and high <= limit for (low, high), limit in zip(ranges, limits)):
            continue
        points, indices = sample(Forms(kernel), kernel.sizes, buffer)
        for dimension, (index, limit) in enumerate(zip(indices, limits)):
            if index is not None and ((index < 0) | (index > limit)).any():
                yield _outside(buffer, dimension, index, limit, points)
                break


def _outside(
    buffer: Buffer, dimension: int, index: np.ndarray, limit: int, points: list[np.ndarray]
) -> MinipallasError:
    step = ((index < 0) | (index > limit)).argmax()
    at = tuple(int(along[step]) for along in points)
    size = buffer.block[dimension].block_size
    remedy = (
        "See that the index_map uses the right axis of the grid. If it does, shrink the grid, or "
        "keep the index in range with jnp.minimum."
    )
    if size > 1 and not isinstance(buffer.block[dimension], Element) and not (index % size).any():
        remedy = (
            f"An index_map returns block indices, not element offsets: drop the factor {size}, "
            f"or write the block size as pl.Element({size})."
        )
    return OutOfBoundsError(
        access=f"the index_map's block index {int(index[step])} at grid point {at}",
        ref=buffer.label,
        detail=f"dimension {dimension} has size {buffer.array.shape[dimension]}, "
        f"so with blocks of {size} the last index is {limit}",
        remedy=remedy,
        location=buffer.location,
    )


def is_read_in(output: Buffer) -> bool:
    """Whether a TPU fetches an output's block before it is used, as it does an input's."""
    return bool(output.pipeline_mode and output.pipeline_mode.revisit is RevisitMode.ANY)


def with_long_axes(footprints: Footprints, *buffers: Buffer) -> Footprints:
    """The kernel's footprints if its dynamic axes are as long as `buffers` have blocks for."""
    kernel = footprints.kernel
    if not kernel.num_dynamic_bounds or 0 in kernel.sizes:
        return footprints

    def with_length(length: int) -> Kernel:
        grid = (dataclasses.replace(axis, size=axis.size or length) for axis in kernel.grid)
        return kernel.replace(grid=tuple(grid))

    def is_too_long(length: int) -> bool:
        return any(blocks_outside(with_length(length), buffers))

    longest = bisect.bisect_left(range(1, _LONG_AXIS + 1), True, key=is_too_long)
    return Footprints(with_length(max(longest, 1)))


def revisit_hazard(footprints: Footprints, buffer: Buffer, target: str) -> MinipallasError | None:
    """On a TPU, what was written to a block that the grid has left is gone when it comes back."""
    if buffer.role == "output" and is_read_in(buffer):
        return None
    if has_a_block_for_each_run(footprints, buffer):
        return None
    block = revisited_block(with_long_axes(footprints, buffer), buffer)
    if block is None:
        return None
    fate = "a block that has been written back is never read in again"
    if buffer.role != "output":
        fate = "what the kernel wrote to an input's block is dropped when the block moves"
    shown = str(block).replace("None", "?")
    return HazardError(
        target=target,
        operand=f"the {buffer.role} {buffer.label}",
        reason=f"the grid leaves its block {shown} and returns to it later, but {fate}",
        remedy="Reorder the grid so that the axes which its index_map ignores come last.",
        location=buffer.location,
    )
