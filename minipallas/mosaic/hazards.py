"""Kernels that are right on a sequential grid over plain arrays, and silently wrong on a chip.

On a TPU an output block starts undefined, is never read in, and is written back whenever its
index changes.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from ..core import errors
from ..core.specs import RevisitMode
from ..lowering.index_maps import block_indices
from ..lowering.indexing import all_written
from ..lowering.ir import Buffer, Kernel
from .layouts import UNWINDOWED_SPACES

if TYPE_CHECKING:
    from .target import MosaicTarget


def hazards(kernel: Kernel, target: MosaicTarget) -> Iterator[errors.MinipallasError]:
    written = all_written(kernel.body)
    for output in kernel.outputs:
        if output.ref.space in UNWINDOWED_SPACES:
            continue
        if output.ref in written:
            fault = _revisit(kernel, output)
        else:
            fault = None if output.alias is None else _never_written(kernel, output)
        if fault:
            yield errors.HazardError(
                target=target.label,
                operand=f"the output {output.label}",
                reason=fault[0],
                remedy=fault[1],
                location=output.location,
            )


def _never_written(kernel: Kernel, output: Buffer) -> tuple[str, str]:
    assert output.alias is not None
    source = kernel.operands[output.alias].ref.name
    return (
        f"it is aliased to {source} and never written, and the chip writes an output's block back "
        "without having read it in",
        f"Copy it with {output.ref.name}[...] = {source}[...], or give both memory_space=pl.ANY.",
    )


def _revisit(kernel: Kernel, output: Buffer) -> tuple[str, str] | None:
    if output.pipeline_mode and output.pipeline_mode.revisit is RevisitMode.ANY:
        return None
    block = _revisited_block(kernel, output)
    if block is None:
        return None
    return (
        f"the grid leaves its block {block} and returns to it later, but a block that has been "
        "written back is never read in again",
        "Reorder the grid so that the axes which its index_map ignores come last.",
    )


def _revisited_block(kernel: Kernel, output: Buffer) -> tuple[int, ...] | None:
    """A block that certainly comes back, if one does. A dynamic axis is taken to have one step."""
    indices, point, _ = block_indices(kernel, output)
    if (
        any(index is None for index in indices)
        or not kernel.grid
        or 0 in [a.size for a in kernel.grid]
    ):
        return None
    # Two steps of an axis that the map ignores show all that more steps would.
    shape = [
        min(axis.size or 1, 2) if along is None else along.size
        for axis, along in zip(kernel.grid, point)
    ]
    steps = np.stack([np.broadcast_to(index, shape).ravel() for index in indices or [0]], axis=1)
    moves = np.concatenate([[True], (steps[1:] != steps[:-1]).any(axis=1)])
    blocks, visits = np.unique(steps[moves], axis=0, return_counts=True)
    return tuple(map(int, blocks[visits.argmax()])) if visits.max() > 1 else None
