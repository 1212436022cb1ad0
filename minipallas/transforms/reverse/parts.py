"""Cuts a long sum of small cotangents into a few parts, which programs can make together.

The axis becomes two, and each input that stays along it gets a copy for each part. The kernel then
reads the same values as before, so the sum of the copies' cotangents is the input's.
"""

from __future__ import annotations

import dataclasses
import math
from typing import NamedTuple

from ...core.language.specs import squeezed
from ...lowering.importer import Importer
from ...lowering.ir import ArrayType, Buffer, Kernel, Region
from ...lowering.passes.axis_splitting import divide_axis
from .order import outer_axes, summed_axes
from .step import Step

# Enough programs for a large GPU, and the fewest steps that are worth a part.
_PROGRAMS, _FEWEST_STEPS = 128, 8
# The parts take at most this share of the bytes of the call's arrays.
_MOST_SHARE = 1 / 8


class Parts(NamedTuple):
    """`kernel` takes `copies` of the operands at `positions`, along a new first dimension."""

    kernel: Kernel
    copies: int
    positions: list[int]


def in_parts(step: Step) -> Parts | None:
    kernel = step.kernel
    sums = {
        x.gradient: summed_axes(step, x) for x in step.slots if x.reads and x.gradient is not None
    }
    outer = outer_axes(step)
    summed = [axis for axis in outer if any(axis in axes for axes in sums.values())]
    if not summed or None in kernel.sizes or kernel.extras:
        return None
    axis, sizes = summed[0], [size or 0 for size in kernel.sizes]
    positions = [position for position, axes in sums.items() if axis in axes]
    inputs = [kernel.operands[position] for position in positions]
    if not all(x.role == "input" and x.is_windowed for x in inputs):
        return None
    size = sum(math.prod(x.array.shape) * max(x.array.dtype.itemsize, 4) for x in inputs)
    most = min(
        _PROGRAMS // math.prod(sizes[x] for x in outer if x not in summed),
        sizes[axis] // _FEWEST_STEPS,
        int(_MOST_SHARE * kernel.total_bytes) // max(size, 1),
    )
    count = next((n for n in range(most, 1, -1) if sizes[axis] % n == 0), None)
    if count is None:
        return None
    divided = divide_axis(kernel, axis, [sizes[axis], sizes[axis] // count, 1])
    buffers = (
        _with_copies(divided, buffer, axis) if position in positions else buffer
        for position, buffer in enumerate(divided.buffers)
    )
    return Parts(divided.replace(buffers=tuple(buffers)), count, positions)


def _with_copies(kernel: Kernel, buffer: Buffer, axis: int) -> Buffer:
    builder, index_map = Importer(kernel.grid), buffer.index_map
    part = builder.grid_query("program_id", axis)
    return dataclasses.replace(
        buffer,
        array=ArrayType((kernel.sizes[axis] or 0, *buffer.array.shape), buffer.array.dtype),
        block=(squeezed, *buffer.block),
        index_map=Region((), [*builder.ops, *index_map.ops], (part, *index_map.results)),
        batch_dims=(0, *(dim + 1 for dim in buffer.batch_dims)),
    )
