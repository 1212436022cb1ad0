"""Which axes of the grid the threads share, and which outputs need no filling first."""

from __future__ import annotations

import dataclasses
import math
import weakref
from collections.abc import Sequence

from ...core.language.grid import GridAxis
from ...lowering.analysis.coverage import is_filled
from ...lowering.analysis.dependence import Dependences, Verdict
from ...lowering.analysis.footprints import Footprints, Span
from ...lowering.analysis.linear import Axis
from ...lowering.ir import Buffer, HostOp, Kernel, Trait
from ...lowering.passes.sums import parts
from ..schedules import dependence_text, schedule_text

# Sums are cut alike whatever the number of cores, so that their bits do not depend on it.
CORES = parts.Machine(8, access_time=0.25, part_time=1, setup_time=1e5, most_share=0.5)


@dataclasses.dataclass(frozen=True)
class Schedule:
    """A program is one point of the `shared` axes, and goes through the other axes in order.

    Attributes:
        reasons: why each of the others stays in order.
        covered: the positions of the outputs of which every element is certainly written.
    """

    shared: tuple[int, ...]
    reasons: dict[int, str]
    covered: frozenset[int]
    grid: tuple[GridAxis, ...]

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
    return parts.cut_into_parts(kernel, CORES) if parts.is_derived(kernel) else kernel


def _plan(kernel: Kernel) -> Schedule:
    dependences, for_all = Dependences(kernel), _reason_for_order(kernel)
    axes = [axis for axis, size in enumerate(kernel.sizes) if size != 1]
    found = {axis: for_all or _dependence(dependences, axis) for axis in axes}
    covered = (n for n, x in enumerate(kernel.outputs) if _is_covered(dependences.footprints, x))
    return Schedule(
        tuple(axis for axis in axes if not found[axis]),
        {axis: reason for axis, reason in found.items() if reason},
        frozenset(covered),
        kernel.grid,
    )


def _reason_for_order(kernel: Kernel) -> str:
    """Why every axis must be sequential, or "". Native code's updates are not atomic."""
    for op in kernel.body.walk():
        if op.has(Trait.UPDATE):
            return "it uses atomics"
        semaphores = (x.root for x in op.operands if x.space == "semaphore")
        # The semaphore of a message is no operand of the call of the host that sends it.
        if isinstance(op, HostOp) or any(root.producer is None for root in semaphores):
            return "its semaphores outlive a step"
    return ""


def _dependence(dependences: Dependences, axis: int) -> str:
    for memory in dependences.memories:
        if dependences.through(memory, axis).verdict is not Verdict.INDEPENDENT:
            return dependence_text(memory.name, dependences.is_scratch(memory))
    return ""


def _is_covered(footprints: Footprints, output: Buffer) -> bool:
    sizes, shape = footprints.kernel.sizes, output.array.shape
    if None in sizes:
        return False
    for write in footprints.first_writes(output.ref):
        is_inside = all(
            0 <= low <= high < block.count
            for (low, high), block in zip(write.local_bounds, write.block)
        )
        is_certain = not write.place.conditions and not write.place.loops
        if is_certain and is_inside and _tiling_axes(write.spans, shape) is not None:
            return True
    block = footprints.whole_block(output.ref)
    axes = _tiling_axes(block.block, shape)
    others = [axis for axis in range(len(sizes)) if axes is not None and axis not in axes]
    return axes is not None and is_filled(footprints, block, others)


def _tiling_axes(spans: Sequence[Span], shape: Sequence[int]) -> set[int] | None:
    """The axes of the grid that move `spans`, if together they leave out nothing of `shape`."""
    used: set[int] = set()
    for span, size in zip(spans, shape):
        reach = span.count  # All positions are covered from the span's least start to this far.
        for atom, factor in sorted(span.start.terms.items(), key=lambda term: abs(term[1])):
            if not isinstance(atom, Axis) or atom.number in used or abs(factor) > reach:
                return None
            used.add(atom.number)
            reach += abs(factor) * atom.bounds[1]
        first = span.start.bounds[0]
        if (span.stride != 1 and span.count > 1) or first > 0 or first + reach < size:
            return None
    return used
