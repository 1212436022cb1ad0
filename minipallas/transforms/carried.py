"""Along which axes of the grid a memory carries something from step to step."""

from __future__ import annotations

from ..lowering.analysis.dependence import Dependences, Verdict
from ..lowering.ir import Value


def carried_axes(dependences: Dependences, memory: Value) -> set[int]:
    """The axes along which steps may depend on each other through `memory`. No batch axis is."""
    if memory not in dependences.memories:
        return set()
    return {
        number
        for number, axis in enumerate(dependences.kernel.grid)
        if not axis.batched
        and dependences.through(memory, number).verdict is not Verdict.INDEPENDENT
    }
