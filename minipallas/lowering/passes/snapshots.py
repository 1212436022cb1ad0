"""Keeps an aliased input's contents for a step, where the input and its output share memory."""

from __future__ import annotations

from collections.abc import Sequence

from ..analysis.footprints import Footprints
from ..analysis.overlap import MOST_PAIRS, may_come_after
from ..importer.memory import read_whole, write_whole
from ..ir import Buffer, Kernel
from ..rewriter import Rewriter


def stale_inputs(footprints: Footprints) -> list[Buffer]:
    """The aliased inputs of which a step may read an element after it has written the output's."""

    def is_stale(source: Buffer, output: Buffer) -> bool:
        reads = footprints.through(source.ref)
        if not source.is_windowed or any(use.writes for use in reads):
            return False
        writes = [use for use in footprints.through(output.ref) if use.writes]
        if len(reads) * len(writes) > MOST_PAIRS:
            return True
        return any(may_come_after(footprints, write, read) for write in writes for read in reads)

    return [source for source, output in footprints.kernel.aliases if is_stale(source, output)]


def snapshot(kernel: Kernel, inputs: Sequence[Buffer]) -> Kernel:
    """Makes each step start by copying the blocks of `inputs`, and then read the copies."""
    rewriter = Rewriter(kernel)
    with rewriter.region() as body:
        for buffer in inputs:
            rewriter.location = buffer.location
            (copy,) = rewriter.add("alloc", (), [buffer.ref.type])
            copy.name = buffer.ref.name
            write_whole(rewriter, copy, read_whole(rewriter, buffer.ref))
            rewriter.mapping[buffer.ref] = copy
        rewriter.rewrite_ops(kernel.body.ops)
    return kernel.replace(body=body)


def snapshot_stale_inputs(kernel: Kernel) -> Kernel:
    stale = stale_inputs(Footprints(kernel)) if kernel.aliases else ()
    return snapshot(kernel, stale) if stale else kernel
