"""Keeps the two cores of a v4 or a v5p from sharing what each has its own copy of.

libtpu gives each core half of the first parallel axis whose size is even, or else half of the
points of all the parallel axes. Each core has its own VMEM, and writes whole blocks back from it.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator, Sequence

from ...core.errors import HazardError, MinipallasError
from ...lowering.analysis.footprints import Footprints
from ...lowering.analysis.index_maps import resting_axes
from ...lowering.analysis.overlap import step_distances
from ...lowering.analysis.replay import replay
from ...lowering.analysis.variation import may_change_along
from ...lowering.ir import Buffer, Kernel, SyncOp
from ..call_params import dimension_semantics, params_of
from ..chips import TpuInfo
from ..hardware import Tpu
from .aliases import is_restored, needs_no_old_contents


def runs_on_two_cores(kernel: Kernel, info: TpuInfo) -> bool:
    return info.is_megacore and bool(divided_axes(kernel))


def divided_axes(kernel: Kernel) -> list[int]:
    """The grid axes along which the cores' steps may differ."""
    axes = [axis for axis in kernel.parallel_axes if kernel.sizes[axis] != 1]
    sizes = [kernel.sizes[axis] for axis in axes]
    even = [axis for axis, size in zip(axes, sizes) if size and size % 2 == 0]
    return axes if None in sizes else even[:1] or axes


def _moved_outputs(footprints: Footprints) -> list[Buffer]:
    written, outputs = footprints.written, footprints.kernel.outputs
    return [x for x in outputs if x.is_windowed and footprints.memory[x.ref] in written]


def _is_shared(footprints: Footprints, output: Buffer, axis: int, group: int = 1) -> bool:
    """Whether steps in different groups along `axis` are found to have an element in common."""
    if not may_change_along(footprints.variation.of([output.ref]), axis):
        return True
    block = footprints.whole_block(output.ref)
    distances = step_distances(footprints, block, block)
    if distances is None or distances[axis] == (0, 0):
        return False
    played = replay([block], footprints.kernel.sizes)
    return bool(played.changes(played.index(axis) // group, played.placed).any())


def _needs_one_core(footprints: Footprints, output: Buffer, axis: int) -> bool:
    """A block that is restored has no guard in `order.py`, so here a doubt about it is enough."""
    along, block = footprints.kernel.grid[axis], footprints.whole_block(output.ref)
    if is_restored(footprints, output) and not (along.batched or along.independent):
        distances = step_distances(footprints, block, block)
        return distances is not None and distances[axis] != (0, 0)
    return _is_shared(footprints, output, axis)


def shared_block_hazards(kernel: Kernel, target: Tpu) -> Iterator[MinipallasError]:
    """Refuses each output of which two cores would hold a block that neither writes whole."""
    footprints, axis = Footprints(kernel), divided_axes(kernel)[0]
    size, own = kernel.sizes[axis], axis - sum(each.batched for each in kernel.grid)
    half = -(-size // 2) if size and not cores_cooperate(kernel) else 1
    for output in _moved_outputs(footprints):
        later = [each for each in resting_axes(footprints, output) if each > axis]
        if not _is_shared(footprints, output, axis, half):
            continue
        if needs_no_old_contents(footprints, output, later):
            continue
        remedy = f'Make axis {own} "arbitrary", or give each of its indices a block of its own.'
        if kernel.grid[axis].name is not None and output.is_whole:
            remedy = "Leave the output in HBM, and let each core copy its own part there."
        yield HazardError(
            target=target.label,
            operand=f"the output {output.label}",
            reason=f"two cores share out the parallel axis {own}, and each would write back all "
            "of a block of which it has computed only a part",
            remedy=remedy,
            location=output.location,
        )


def cores_cooperate(kernel: Kernel) -> bool:
    """Whether a core may wait for another, so that they must all run."""
    return any(isinstance(op, SyncOp) and op.core is not None for op in kernel.body.walk())


def separate_cores(kernel: Kernel, info: TpuInfo) -> Kernel:
    """Runs in order each axis that still shares a block, and leaves no array in one core's VMEM."""
    if not cores_cooperate(kernel):
        footprints = Footprints(kernel)
        outputs = _moved_outputs(footprints)
        shares = functools.partial(_needs_one_core, footprints)
        while axes := [a for a in divided_axes(kernel) if any(shares(x, a) for x in outputs)]:
            kernel = in_order(kernel, axes)
    if not runs_on_two_cores(kernel, info):
        return kernel
    buffers = (
        dataclasses.replace(x, result_space="hbm") if x.result_space == "vmem" else x
        for x in kernel.buffers
    )
    return kernel.replace(buffers=tuple(buffers))


def on_one_core(kernel: Kernel) -> Kernel:
    """Runs every axis in order but those of `vmap`, whose members share no memory."""
    axes = [axis for axis in kernel.parallel_axes if not kernel.grid[axis].batched]
    if not axes:
        return kernel
    grid = (dataclasses.replace(x, independent=x.independent and x.batched) for x in kernel.grid)
    return in_order(kernel, axes).replace(grid=tuple(grid))


def without_batches(kernel: Kernel) -> Kernel:
    """Makes the axes of `vmap` like any other that is declared parallel."""
    params = params_of(kernel).replace(dimension_semantics=dimension_semantics(kernel))
    grid = tuple(dataclasses.replace(axis, batched=False) for axis in kernel.grid)
    return kernel.replace(grid=grid, compiler_params=params)


def in_order(kernel: Kernel, axes: Sequence[int]) -> Kernel:
    """Declares `axes` arbitrary. The axes of `vmap` share no block, so none is among them."""
    kinds = enumerate(dimension_semantics(kernel))
    own = ["arbitrary" if a in axes else kind for a, kind in kinds if not kernel.grid[a].batched]
    return kernel.replace(compiler_params=params_of(kernel).replace(dimension_semantics=own))
