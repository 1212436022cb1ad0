"""Refuses kernels whose blocks a TPU would move in a way that changes the result.

`aliases.py` says how blocks move, and mends what can be mended. Where the data or a dynamic size
decides, nothing is refused here, and `order.py` makes the chip check.
"""

from __future__ import annotations

from collections.abc import Iterator

from ...core.errors import HazardError, MinipallasError
from ...core.language.specs import Element
from ...lowering.analysis.coverage import reads_only_what_it_wrote
from ...lowering.analysis.footprints import Footprint, Footprints
from ...lowering.analysis.index_maps import has_overlapping_blocks, resting_axes
from ...lowering.analysis.overlap import may_come_after
from ...lowering.analysis.replay import replay
from ...lowering.ir import Buffer, Kernel
from ...lowering.passes.block_checks import is_read_in, revisit_hazard, with_long_axes
from ..hardware import Tpu
from .aliases import may_read_what_was_written, needs_no_old_contents, share_a_window


def hazards(kernel: Kernel, target: Tpu) -> Iterator[MinipallasError]:
    footprints = Footprints(kernel)
    for buffer in moved_blocks(footprints):
        find = _output_hazard if buffer.role == "output" else _input_hazard
        if (problem := find(footprints, buffer, target)) is not None:
            yield problem
    for source, output in kernel.aliases:
        is_moved = source.is_windowed or output.is_windowed
        if is_moved and not share_a_window(footprints, source, output):
            yield from _alias_hazards(footprints, source, output, target)


def moved_blocks(footprints: Footprints) -> list[Buffer]:
    """The written buffers whose blocks move. An aliased pair is represented by its output."""
    kernel, written = footprints.kernel, footprints.written
    sources = [source for source, _ in kernel.aliases]
    return [
        buffer
        for buffer in kernel.with_role("input", "output")
        if buffer.is_windowed and not buffer.is_whole
        if footprints.memory[buffer.ref] in written and buffer not in sources
    ]


def output_needs_its_writes(footprints: Footprints, output: Buffer) -> bool:
    """Whether a visit may go wrong if its buffer lacks what earlier visits wrote there."""
    sources = [source for source, other in footprints.kernel.aliases if other is output]
    shared = [source for source in sources if share_a_window(footprints, source, output)]
    sees_earlier = any(
        may_read_what_was_written(footprints, source, output)
        or any(use.writes for use in footprints.through(source.ref))
        for source in shared
    )
    return sees_earlier or not needs_no_old_contents(footprints, output)


def input_needs_its_writes(footprints: Footprints, source: Buffer) -> bool:
    """Whether a visit may read what an earlier visit wrote to an input."""
    if reads_only_what_it_wrote(footprints, source.ref, resting_axes(footprints, source)):
        return False
    return may_read_what_was_written(footprints, source, source)


def reads_later(footprints: Footprints, source: Buffer, output: Buffer) -> bool | None:
    """Whether `source` reads what an earlier step wrote to `output`. None if that is unknown."""
    if not may_read_what_was_written(footprints, source, output):
        return False
    is_static = not footprints.kernel.num_dynamic_bounds
    footprints = with_long_axes(footprints, source, output)
    writes = [use for use in footprints.through(output.ref) if use.writes]
    played = replay([*writes, *footprints.through(source.ref)], footprints.kernel.sizes)
    is_write = played.where("writes") & played.placed
    # The first write of a cell has none before it.
    first = played.previous(is_write & (played.previous(is_write) < 0))
    is_read = played.where("reads") & (played.source >= len(writes)) & played.placed
    if (is_read & (first >= 0) & (played.step[first] < played.step)).any():
        return True
    return False if is_static and played.complete and played.placed.all() else None


def _output_hazard(footprints: Footprints, output: Buffer, target: Tpu) -> MinipallasError | None:
    if problem := revisit_hazard(footprints, output, target.label):
        return problem
    if is_read_in(output) or not _has_overlap(footprints, output):
        return None
    return _overlap(output, target) if output_needs_its_writes(footprints, output) else None


def _input_hazard(footprints: Footprints, source: Buffer, target: Tpu) -> MinipallasError | None:
    if not input_needs_its_writes(footprints, source):
        return None
    if _has_overlap(footprints, source):
        return _overlap(source, target)
    return revisit_hazard(footprints, source, target.label)


def _has_overlap(footprints: Footprints, buffer: Buffer) -> bool:
    has_windows = any(isinstance(dim, Element) for dim in buffer.block)
    return has_windows and has_overlapping_blocks(with_long_axes(footprints, buffer), buffer)


def _overlap(buffer: Buffer, target: Tpu) -> MinipallasError:
    return HazardError(
        target=target.label,
        operand=f"the {buffer.role} {buffer.label}",
        reason="its blocks overlap, and a block does not hold what was written to the one before",
        remedy="Use blocks that do not overlap, and carry what they share in scratch.",
        location=buffer.location,
    )


def _alias_hazards(
    footprints: Footprints, source: Buffer, output: Buffer, target: Tpu
) -> Iterator[MinipallasError]:
    """Refuses an aliased pair that no copy can keep equal, as the refs are different parts."""
    uses = footprints.through(source.ref)
    writes = [use for use in footprints.through(output.ref) if use.writes]
    if any(use.writes for use in uses):
        reason = f"the kernel writes {source.ref.name}, whose block is not the output's"
    elif reads_later(footprints, source, output):
        reason = f"{source.ref.name} reads what an earlier step wrote, which may not have arrived"
    elif not source.is_windowed and _is_read_in_the_step(footprints, writes, uses):
        reason = f"{source.ref.name} reads what this step wrote, which has not been written back"
    else:
        return
    yield HazardError(
        target=target.label,
        operand=f"the output {output.label}",
        reason=reason,
        remedy=f"Give {source.ref.name} and {output.ref.name} the same BlockSpec; or give both "
        "memory_space=pl.ANY, and copy with pltpu.sync_copy; or drop the alias.",
        location=output.location,
    )


def _is_read_in_the_step(
    footprints: Footprints, writes: list[Footprint], reads: list[Footprint]
) -> bool:
    return any(may_come_after(footprints, write, read) for write in writes for read in reads)
