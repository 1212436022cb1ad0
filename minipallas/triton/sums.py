"""The stages that spread the sums of a backward kernel over a GPU."""

from __future__ import annotations

import functools

from ..lowering.analysis.dependence import Dependences
from ..lowering.ir import Kernel
from ..lowering.passes.axis_splitting import split_axes
from ..lowering.passes.sums import owners, parts, updates
from ..lowering.stages import Pass

# The figures are an H100's.
MACHINE = parts.Machine(132, access_time=4, part_time=0.3, setup_time=2e6, most_share=4)


def stages(multiprocessors: int, any_order: bool) -> list[Pass]:
    """Unless `any_order` is allowed, they leave no atomic sum of floats."""
    machine = MACHINE._replace(programs=multiprocessors)
    passes = {
        "updates": updates.in_any_order if any_order else owners.with_updates_in_order,
        "owners": owners.with_owners_of_blocks,
        "parts": parts.cut_into_parts,
    }
    return [
        Pass("axes", _split_axes, parts.is_derived),
        *(
            Pass(n, functools.partial(x, machine=machine), parts.is_derived)
            for n, x in passes.items()
        ),
    ]


def _split_axes(kernel: Kernel) -> Kernel:
    return split_axes(kernel, lambda each: parts.count_programs(Dependences(each)))
