"""What the passes that fit a GPU's kernel to a TPU have in common."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection

from ...core.language.specs import Buffered, RevisitMode
from ...core.location import Location
from ...lowering.analysis.footprints import Footprints
from ...lowering.analysis.index_maps import visits_each_block_once
from ...lowering.ir import Buffer, Kernel, Value
from ...lowering.ir.kernel import Tiling
from ...lowering.passes.block_checks import is_read_in


def sharing_an_array(kernel: Kernel) -> list[tuple[Buffer, ...]]:
    """Each aliased pair, and each other input and output by itself."""
    paired = {buffer for pair in kernel.aliases for buffer in pair}
    alone = (x for x in kernel.with_role("input", "output") if x not in paired)
    return [*kernel.aliases, *((buffer,) for buffer in alone)]


def noted(kernel: Kernel, text: str, location: Location | None) -> Kernel:
    """Records, for `check` and `explain`, one thing that was done to fit the kernel to the chip."""
    return kernel.replace(tiling=(*kernel.tiling, Tiling(text, location)))


def read_in_again(kernel: Kernel, refs: Collection[Value]) -> Kernel:
    """Has the chip fetch a block of these outputs again, if the grid may come back to it."""
    footprints = Footprints(kernel)
    for output in (x for x in kernel.outputs if x.ref in refs and x.is_windowed):
        if not is_read_in(output) and not visits_each_block_once(footprints, output):
            new = dataclasses.replace(output, pipeline_mode=Buffered(1, revisit=RevisitMode.ANY))
            kernel = kernel.replace(
                buffers=tuple(new if x is output else x for x in kernel.buffers)
            )
            kernel = noted(kernel, f"{output.ref.name} is read in at each visit", output.location)
    return kernel


def without_gpu_params(kernel: Kernel) -> Kernel:
    """The grid then runs in order. A GPU's programs may each write a part of one output block."""
    return read_in_again(kernel.replace(compiler_params=None), [x.ref for x in kernel.outputs])
