"""Finds a grid that misses the end of an array, as `size // block` does where that is inexact."""

from __future__ import annotations

from ...core.calls.launch import Launch
from ...lowering.analysis.footprints import block_spans
from ...lowering.analysis.forms import Forms
from ...lowering.cost import as_written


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
