"""Which axes of the grid the threads share, and which outputs need no filling first."""

from __future__ import annotations

import dataclasses
import math
import weakref
from collections.abc import Sequence

from ...core.language.grid import GridAxis
from ...lowering.analysis.dependence import Dependences, Verdict
from ...lowering.analysis.footprints import Footprints
from ...lowering.analysis.semaphores import carrying_axes
from ...lowering.analysis.whole_outputs import is_covered
from ...lowering.ir import HostOp, Kernel, Value
from ...lowering.passes.sums import parts
from ..schedules import dependence_text, schedule_text
from ..work import work_of
from .totals import Total, as_total, least_work

# Waking a thread takes about as long as this much work.
_WORK_PER_THREAD = 1 << 19
# Sums are cut alike whatever the number of cores, so that their bits do not depend on it.
CORES = parts.Machine(8, access_time=0.25, part_time=1, setup_time=1e5, most_share=0.5)


@dataclasses.dataclass(frozen=True)
class Schedule:
    """A program is one point of the `shared` axes, and goes through the other axes in order.

    Attributes:
        reasons: why each of the others stays in order.
        covered: the positions of the outputs of which every element is certainly written.
        totals: the arrays of which each thread updates a copy of its own.
        threads: the most that the work is worth.
    """

    shared: tuple[int, ...]
    reasons: dict[int, str]
    covered: frozenset[int]
    grid: tuple[GridAxis, ...]
    totals: tuple[Total, ...]
    threads: int

    @property
    def programs(self) -> float:
        """The number of programs, which is infinite if a shared axis is dynamic."""
        return math.prod(self.grid[axis].size or math.inf for axis in self.shared)

    def __str__(self) -> str:
        return schedule_text(self.grid, "threads share", self.shared, self.reasons)


_plans: weakref.WeakKeyDictionary[Kernel, Schedule] = weakref.WeakKeyDictionary()


def plan(kernel: Kernel) -> Schedule:
    """The schedule of a kernel. No pass changes a kernel, so each is planned only once."""
    if kernel not in _plans:
        _plans[kernel] = _plan(kernel)
    return _plans[kernel]


def count_programs(kernel: Kernel) -> float:
    return plan(kernel).programs


def with_sums_in_parts(kernel: Kernel) -> Kernel:
    if not parts.is_derived(kernel) or (cut := parts.cut_into_parts(kernel, CORES)) is kernel:
        return kernel
    covered = {kernel.outputs[number].ref for number in plan(kernel).covered}
    buffers = (
        dataclasses.replace(x, is_covered=x.ref in covered and not x.parts) for x in cut.buffers
    )
    return cut.replace(buffers=tuple(buffers))


def _plan(kernel: Kernel) -> Schedule:
    dependences = Dependences(kernel, updates_commute=False)
    footprints, work = dependences.footprints, work_of(kernel).total
    axes = [axis for axis, size in enumerate(kernel.sizes) if size != 1]
    covered = [n for n, x in enumerate(kernel.outputs) if is_covered(footprints, x)]
    synchronised = _reasons_of_semaphores(footprints)

    def schedule(totals: Sequence[Total]) -> Schedule:
        copied = {total.buffer.ref for total in totals}
        memories = [memory for memory in dependences.memories if memory not in copied]
        found = {x: synchronised.get(x) or _dependence(dependences, memories, x) for x in axes}
        threads = work // max(_WORK_PER_THREAD, least_work(totals))
        return Schedule(
            tuple(axis for axis in axes if not found[axis]),
            {axis: reason for axis, reason in found.items() if reason},
            frozenset(covered),
            kernel.grid,
            tuple(totals),
            max(1, min(threads, 2**31)),
        )

    plain = schedule(())
    totals = [
        total
        for memory in dependences.memories
        if (total := as_total(footprints, memory))
        and any(_dependence(dependences, [memory], axis) for axis in plain.reasons)
    ]
    # The first of equals is taken, so copies are made only if they put more threads to work.
    choices = [plain, schedule(totals)] if totals else [plain]
    return max(choices, key=lambda x: min(x.programs, x.threads))


def _reasons_of_semaphores(footprints: Footprints) -> dict[int, str]:
    """The axes that semaphores keep in order, each with the reason."""
    kernel = footprints.kernel
    if kernel.communicates or any(isinstance(op, HostOp) for op in kernel.body.walk()):
        return dict.fromkeys(range(len(kernel.grid)), "it talks to other devices")
    return {
        axis: f"the semaphore {root.name} may carry a count between steps"
        for root, axes in carrying_axes(kernel, footprints.forms).items()
        for axis in axes
    }


def _dependence(dependences: Dependences, memories: Sequence[Value], axis: int) -> str:
    for memory in memories:
        if dependences.through(memory, axis).verdict is not Verdict.INDEPENDENT:
            return dependence_text(memory.name, dependences.is_scratch(memory))
    return ""
