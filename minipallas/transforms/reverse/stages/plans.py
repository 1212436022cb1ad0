"""Decides through which kernels the backward pass of a call goes."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import NamedTuple

from ....core.calls.launch import Launch
from ....core.dtypes import has_tangent
from ....lowering.analysis.dependence import Dependences
from ....lowering.ir import Buffer, Kernel, LoadOp
from ....lowering.passes.repeated_lanes import drop_repeated_lanes
from ....lowering.passes.sums.updates import with_updates
from ....lowering.rewriter import drop_dead_code
from ..preparation import Prepared, normalise, prepare
from .epilogues import with_epilogue_on_values, with_state_in_scratch
from .invariants import with_invariants_in_scratch
from .loop_axes import with_loop_as_axis
from .rescaling import without_running_maxima
from .rounding import with_rounded_totals
from .runs import Run
from .splitting import split, stage_for


class Total(NamedTuple):
    """The scratch of the forward call that has this `number`, and the array of its totals."""

    number: int
    stacked: Buffer


@dataclasses.dataclass(frozen=True)
class Plan:
    """Arrays are numbered: the call's operands, the outputs of `finals`, and those of the stages.

    Attributes:
        prepared: the whole kernel, of which the `stages` are parts.
        finals: computes the final maxima and sums that a rescaled kernel takes.
        totals: by their numbers, the arrays that the forward call could keep.
    """

    prepared: Prepared
    stages: list[Kernel]
    finals: Kernel | None = None
    totals: Mapping[int, Total] = dataclasses.field(default_factory=dict)

    @property
    def makers(self) -> list[Kernel]:
        """The kernels that make arrays for later ones, in order."""
        return list(filter(None, [self.finals, *self.stages[:-1]]))

    @property
    def repeats(self) -> dict[int, int]:
        """For each total of a stage that is also among the `finals`, its number there."""
        if self.finals is None:
            return {}
        finals = {x.ref: n for n, x in zip(made_by(self.finals), self.finals.outputs)}
        made = (pair for stage in self.stages[:-1] for pair in zip(made_by(stage), stage.outputs))
        return {number: finals[x.ref] for number, x in made if x.ref in finals}


def made_by(stage: Kernel) -> range:
    """The numbers of a stage's outputs."""
    return range(len(stage.operands), len(stage.operands) + len(stage.outputs))


def read_by(stage: Kernel) -> list[int]:
    """The numbers of the arrays that a stage needs."""
    read = stage.body.refs_read()
    return [n for n, x in enumerate(stage.operands) if x.ref in read or x.role == "prefetch"]


def plan_for(launch: Launch, rescales: bool) -> Plan:
    """With `rescales`, the backward pass may take running maxima for constants."""
    kernel = normalise(launch)
    if (plan := _in_stages(kernel, rescales)) is not None:
        # If some scratch has been dropped, the rest does not have the numbers of the launch's.
        has_all = len(kernel.with_role("scratch")) == len(launch.scratch_names)
        return plan if has_all else dataclasses.replace(plan, totals={})
    prepared = prepare(kernel)
    return Plan(prepared, [prepared.kernel])


def _in_stages(kernel: Kernel, rescales: bool) -> Plan | None:
    own_scratch = kernel.with_role("scratch")
    kernel = with_invariants_in_scratch(with_loop_as_axis(kernel))
    loaded = {op.ref.root for op in kernel.body.walk() if isinstance(op, LoadOp)}
    if all(x.ref not in loaded for x in kernel.with_role("output", "scratch")):
        return None
    kernel = drop_dead_code(drop_repeated_lanes(kernel))
    numbers = {x.ref: n for n, x in enumerate(kernel.with_role("scratch")[: len(own_scratch)])}
    kernel, changed = with_epilogue_on_values(with_state_in_scratch(with_updates(kernel)))
    dependences, finals = Dependences(kernel), None
    if not any(Run.of(dependences, x.ref) for x in kernel.with_role("scratch")):
        return None
    if rescales and (rescaled := without_running_maxima(kernel)) is not None:
        others = [x for x in kernel.with_role("scratch") if x.ref not in rescaled.refs]
        finals = stage_for(dependences.footprints, rescaled.refs, rescaled.run, others)
        if finals is None:
            return None
        kernel, finals = rescaled.kernel, finals.replace(name=f"{kernel.name}_sums")
    prepared = prepare(kernel)
    if (stages := split(Dependences(prepared.kernel))) is None:
        return None
    *earlier, last = stages
    # What an earlier stage reads too has a cotangent of more bits.
    shared = {stage.operands[n].ref for stage in earlier for n in read_by(stage)}
    sums = (stage for stage in earlier if stage.sizes == kernel.sizes)
    own = [x.ref for stage in sums for x in stage.outputs if x.ref not in shared]
    plan = Plan(prepared, [*earlier, with_rounded_totals(last, own)], finals)
    unchanged = numbers.keys() - changed
    totals = {
        position: Total(numbers[x.ref], x)
        for stage in plan.makers
        for position, x in zip(made_by(stage), stage.outputs)
        if x.ref in unchanged and position not in plan.repeats
        if _is_worth_keeping(kernel, stage, x)
    }
    return dataclasses.replace(plan, totals=totals)


def _is_worth_keeping(kernel: Kernel, stage: Kernel, stacked: Buffer) -> bool:
    """What one step of each run makes is cheap to make again."""
    is_plain = has_tangent(stacked.ref) and stacked.ref.space in ("default", "vmem")
    is_small = stage.replace(buffers=(stacked,)).total_bytes <= kernel.total_bytes
    return is_plain and is_small and stage.sizes == kernel.sizes
