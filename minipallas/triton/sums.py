"""The stages that spread the sums of a backward kernel over a GPU."""

from __future__ import annotations

import functools
from collections.abc import Callable

from ..lowering.analysis.dependence import Dependences
from ..lowering.ir import Kernel
from ..lowering.passes.axis_splitting import split_axes
from ..lowering.passes.sums import owners, parts, scatters, updates
from ..lowering.stages import Pass

# The figures are an H100's.
MACHINE = parts.Machine(132, access_time=4, part_time=0.3, setup_time=2e6, most_share=8)


def first_stages(multiprocessors: int, any_order: bool | None) -> list[Pass]:
    """If `any_order` is false, they leave no atomic sum of floats. With None, a user's stay."""
    in_order = updates.in_any_order if any_order else scatters.with_updates_in_order
    return [
        Pass("axes", _split_axes, parts.is_derived),
        *([] if any_order is None else [_stage("updates", in_order, multiprocessors)]),
        _stage("owners", owners.with_owners_of_blocks, multiprocessors),
    ]


def last_stage(multiprocessors: int) -> Pass:
    """Parts cost memory, so they come after any other way to get more programs."""
    return _stage("parts", parts.cut_into_parts, multiprocessors)


def _stage(name: str, rewrite: Callable[..., Kernel], multiprocessors: int) -> Pass:
    machine = MACHINE._replace(programs=multiprocessors)
    return Pass(name, functools.partial(rewrite, machine=machine), parts.is_derived)


def _split_axes(kernel: Kernel) -> Kernel:
    return split_axes(kernel, lambda each: parts.count_programs(Dependences(each)))
