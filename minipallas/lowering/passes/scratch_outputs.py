"""Gives real scratch to a kernel that uses an output as scratch, as splash attention does.

All programs write such an output, so they have to run in order. Each can have scratch of its own.

A *stay* is the steps for which the block does not move. The pass acts only where every read is
proved to see writes of its own stay, every element to be written in each stay, and nothing else to
reach the array. Then scratch gives each read the same value, and ends a stay as the block would.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence

import numpy as np
from jax import lax

from ..analysis.coverage import is_filled, is_written_first
from ..analysis.footprints import Footprints, without_repeats
from ..analysis.index_maps import resting_axes
from ..importer.kernel import whole_buffer
from ..importer.memory import read_whole, write_whole
from ..ir import AccessOp, Buffer, Kernel, Trait
from ..rewriter import Rewriter

_MOST_ELEMENTS = 1 << 18  # A block is copied as one value.


def give_scratch_to_outputs(kernel: Kernel, programs: Callable[[Kernel], float]) -> Kernel:
    """`programs` counts those that can run together. Unless that grows, the kernel is kept."""
    read = kernel.body.refs_read()
    outputs = [x for x in kernel.outputs if x.ref in read and x.alias is None and x.is_windowed]
    if not outputs or 0 in kernel.sizes or kernel.communicates:
        return kernel
    footprints = Footprints(kernel)
    stays = {x: resting_axes(footprints, x) for x in outputs if 0 < x.ref.size <= _MOST_ELEMENTS}
    stays = {x: axes for x, axes in stays.items() if _is_started_afresh(footprints, x, axes)}
    if not stays:
        return kernel
    changed = _with_scratch(kernel, stays)
    return changed if programs(changed) > programs(kernel) else kernel


def _is_started_afresh(footprints: Footprints, output: Buffer, stay: Sequence[int]) -> bool:
    """Whether each index of the first axis of `stay` fills the block, and reads only its own."""
    uses, sizes = footprints.through(output.ref), footprints.kernel.sizes
    is_plain = all(isinstance(x.op, AccessOp) and not x.op.has(Trait.ATOMIC) for x in uses)
    if not stay or not is_plain or any(sizes[axis] is None for axis in stay):
        return False
    reads = without_repeats([use for use in uses if use.reads])
    within_a_program = stay[1:]
    return is_filled(footprints, footprints.whole_block(output.ref), within_a_program) and all(
        is_written_first(footprints, read, within_a_program) for read in reads
    )


def _with_scratch(kernel: Kernel, stays: dict[Buffer, list[int]]) -> Kernel:
    rewriter = Rewriter(kernel)
    scratch = {x: whole_buffer("scratch", x.ref.type, x.ref.name, x.origin) for x in stays}
    rewriter.mapping |= {output.ref: own.ref for output, own in scratch.items()}
    with rewriter.region() as body:
        rewriter.rewrite_ops(kernel.body.ops)
        for output, stay in stays.items():
            rewriter.location = output.location
            with contextlib.ExitStack() as branches:
                for axis in reversed(stay):
                    branches.enter_context(_at_last_step(rewriter, axis))
                write_whole(rewriter, output.ref, read_whole(rewriter, scratch[output].ref))
    return kernel.replace(buffers=(*kernel.buffers, *scratch.values()), body=body)


@contextlib.contextmanager
def _at_last_step(rewriter: Rewriter, axis: int) -> Iterator[None]:
    size = rewriter.kernel.sizes[axis]
    assert size is not None
    last = rewriter.constant(size - 1, np.int32)
    is_last = rewriter.apply(lax.eq, rewriter.grid_query("program_id", axis), last)
    with rewriter.region() as otherwise:
        pass
    with rewriter.region() as then:
        yield
    rewriter.add("cond", [is_last], (), regions=[otherwise, then])
