"""Refuses a kernel that changes a prefetched table too late for an index map that reads it.

libtpu decides whether a step's block differs from the one before ahead of the two steps that
precede it, however many buffers there are. It reads the table again for the block's address: an
input's up to a step early, and an output's once its step is over.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from ...core.errors import HazardError, MinipallasError
from ...lowering.analysis.footprints import Footprints
from ...lowering.analysis.overlap import may_follow, step_distances
from ...lowering.ir import Bounds, Kernel
from ..hardware import Tpu

_STEPS_AHEAD = 2
# Stands for the size of a dynamic axis.
_LONGEST_AXIS = 2**31


def changes_a_table(kernel: Kernel) -> bool:
    changed = kernel.body.refs_written() | {source.ref for source, _ in kernel.aliases}
    return any(table.ref in changed for table in kernel.with_role("prefetch"))


def table_hazards(kernel: Kernel, target: Tpu) -> Iterator[MinipallasError]:
    footprints = Footprints(kernel)
    aliased = {source.ref for source, _ in kernel.aliases}
    for table in kernel.with_role("prefetch"):
        uses = footprints.of(table.ref)
        writes = [use for use in uses if use.writes]
        for buffer in kernel.with_role("input", "output"):
            ops = set(buffer.index_map.walk())
            nearest = 1 if buffer.role == "input" else 0
            for write, read in ((w, r) for r in uses if r.op in ops for w in writes):
                if table.ref in aliased:  # The writes go to the output's copy of the table.
                    is_missed = may_follow(footprints, write, read)
                else:
                    distances = step_distances(footprints, write, read)
                    is_missed = distances is not None and _is_near(kernel, distances, nearest)
                if is_missed:
                    assert write.op is not None
                    yield HazardError(
                        target=target.label,
                        operand=f"the {buffer.role} {buffer.label}",
                        reason=f"its index_map reads an entry of {table.ref.name} that the kernel "
                        "may change after the chip has chosen the block",
                        remedy=f"Give {buffer.ref.name} memory_space=pl.ANY, and move its blocks "
                        "with pltpu.sync_copy; or compute the table before the call.",
                        location=write.op.location,
                    )
                    break


def _is_near(kernel: Kernel, distances: Sequence[Bounds], nearest: int) -> bool:
    """Whether `distances` along the axes may come to between `nearest` and two steps."""
    first = last = 0
    for size, (low, high) in zip(kernel.sizes, distances):
        lengths = (1, _LONGEST_AXIS) if size is None else (size,)
        first = min(first * length for length in lengths) + low
        last = max(last * length for length in lengths) + high
    return first <= _STEPS_AHEAD and last >= nearest
