"""Finds a grid that misses a part of an array, as `size // block` does where that is inexact."""

from __future__ import annotations

import math

from ...core.calls.launch import Launch
from ...lowering.analysis.footprints import block_spans
from ...lowering.analysis.forms import Forms
from ...lowering.cost import as_written
from ...lowering.ir import Kernel


def shortfall(launch: Launch) -> str | None:
    """How a grid is proved to miss part of an array. To skip a whole block counts as meant."""
    if any(axis.size == 0 for axis in launch.grid):
        return f"the grid of {launch.name} has no steps"
    kernel = as_written(launch)
    forms = Forms(kernel)
    for buffer in kernel.with_role("input", "output"):
        for axis, (span, size) in enumerate(zip(block_spans(forms, buffer), buffer.array.shape)):
            missed = size - span.start.bounds[1] - span.count
            if 0 < missed < span.count:
                return f"its blocks miss the last {missed} of {buffer.ref.name} along axis {axis}"
    return None


def unwritten_part(kernel: Kernel) -> str | None:
    """Says which part of a result is proved to lie outside the blocks of all steps, if one is."""
    forms = Forms(kernel)
    for buffer in kernel.outputs:
        shape = buffer.array.shape
        if buffer.alias is not None or buffer.discarded or buffer.symbolic_shape or 0 in shape:
            continue
        for axis, (span, size) in enumerate(zip(block_spans(forms, buffer), shape)):
            first, last = span.bounds
            if first > 0 or last < size - 1:
                part = f"first {first}" if first > 0 else f"last {size - 1 - last}"
                return f"no step writes the {part} of {buffer.label} along axis {axis}"
        steps = math.prod(math.inf if size is None else size for size in kernel.sizes)
        if (most := steps * math.prod(buffer.block_shape)) < math.prod(shape):
            share = f"{most} of the {math.prod(shape)} elements"
            return f"the steps write at most {share} of {buffer.label}"
    return None
