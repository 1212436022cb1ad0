"""A GPU runs the steps of a grid together. Those that depend on each other are kept in order.

An accumulator across steps is refused, since a loop in the kernel does the same far faster.
"""

from __future__ import annotations

from collections.abc import Iterator

from ...core.errors import HazardError, MinipallasError
from ...lowering.analysis.dependence import Dependences, Verdict, takes_locks
from ...lowering.analysis.footprints import Footprint
from ...lowering.ir import Kernel, Trait, Value
from ...lowering.passes.axis_splitting import axis_labels
from ..hardware import Gpu

_REMEDY = (
    "Loop over that axis inside the kernel with lax.fori_loop, and carry the accumulator as a "
    "value; or add to a zeroed, aliased output with plt.atomic_add."
)


def has_several_steps(kernel: Kernel) -> bool:
    return any(size != 1 for size in kernel.sizes) and 0 not in kernel.sizes


def _doubts(dependences: Dependences) -> Iterator[tuple[Value, int, Verdict]]:
    """Each memory through which the steps along an axis must be kept in order."""
    kernel = dependences.kernel
    # Only a GPU has atomics, so a kernel that uses one was written to run in parallel.
    has_atomics = any(op.has(Trait.ATOMIC) for op in kernel.body.walk())
    declared = range(len(kernel.grid)) if has_atomics else kernel.parallel_axes
    has_locks = takes_locks(kernel)
    for memory in dependences.memories:
        is_scratch = dependences.is_scratch(memory)
        if has_locks and not is_scratch:
            continue
        for axis, along in enumerate(kernel.grid):
            if along.batched and is_scratch:  # To each member of a batch, scratch starts undefined.
                continue
            verdict = dependences.through(memory, axis).verdict
            # No declaration can make up for scratch, which programs do not share.
            is_trusted = verdict is Verdict.UNKNOWN and axis in declared and not is_scratch
            if verdict is not Verdict.INDEPENDENT and not is_trusted:
                yield memory, axis, verdict


def accumulators(kernel: Kernel, target: Gpu) -> Iterator[MinipallasError]:
    dependences, refused = Dependences(kernel), set[Value]()
    for memory, axis, verdict in _doubts(dependences):
        for write in dependences.footprints.of(memory) if verdict is Verdict.CARRIED else ():
            if memory not in refused and (reason := _why_refused(dependences, write, axis)):
                refused.add(memory)
                yield HazardError(
                    target=target.label,
                    operand=dependences.footprints.buffers[write.ref].label,
                    reason=reason,
                    remedy=_REMEDY,
                    location=write.op.location if write.op else None,
                )


def _why_refused(dependences: Dependences, write: Footprint, axis: int) -> str | None:
    if not write.writes or (write.commutes and not dependences.is_scratch(write.memory)):
        return None
    causes = dependences.value_causes(write)
    accumulates = write.commutes or write.memory in causes
    if dependences.is_scratch(write.memory):
        reason = (
            "it is read where this program may not have written it, and the steps of the grid run "
            "in parallel here, so scratch carries no accumulator between them"
        )
        return reason if accumulates else None
    variation = dependences.footprints.variation
    stays = not any(axis in variation.of_form(span.start) for span in write.spans)
    if not (accumulates or (stays and axis in causes)) or not dependences.repeats(write, axis):
        return None
    grid = dependences.kernel.grid
    name = "an axis of vmap" if grid[axis].batched else f"grid axis {axis_labels(grid)[axis]}"
    action = "accumulate in" if accumulates else "write different values to"
    return f"the steps along {name} {action} one block, and run in parallel here"


def order_axes(kernel: Kernel) -> Kernel:
    dependences, reasons = Dependences(kernel), dict[int, str]()
    for memory, axis, verdict in _doubts(dependences):
        name = next(x.ref.name for x in dependences.footprints.of(memory) if x.writes)
        verb = "depend" if verdict is Verdict.CARRIED else "may depend"
        reasons.setdefault(axis, f"its steps {verb} on each other through {name}")
    return kernel.replace(ordered_axes=dict(sorted(reasons.items()))) if reasons else kernel
