"""Shares out a sum whose places the data chooses, by giving each element one program as its owner.

Every program goes through all the steps, and skips what is for another's elements. So each element
gets its terms in the order of the grid, and no two programs touch one. That needs a target whose
accesses go to the arrays themselves, since a block that was moved would be written back by all.
"""

from __future__ import annotations

import numpy as np
from jax import lax

from ....core.language.grid import GridAxis
from ....core.language.specs import Element
from ...analysis.dependence import Dependences, Verdict
from ...analysis.index_maps import last_block_index
from ...analysis.replay import is_known
from ...ir import (
    Buffer,
    Kernel,
    Region,
    Value,
)
from ...rewriter import Rewriter
from .parts import Machine, count_programs, shared_outputs


def with_owners_of_blocks(kernel: Kernel, machine: Machine) -> Kernel:
    """For a kernel that runs in order only because a table chooses the blocks of one output."""
    dependences = Dependences(kernel)
    footprints, axes = dependences.footprints, range(len(kernel.grid))
    ordered = [x for x in axes if dependences.along(x).verdict is not Verdict.INDEPENDENT]
    shared, *others = [shared_outputs(dependences, axis) for axis in ordered] or [None]
    if not shared or len(shared) > 1 or any(each != shared for each in others):
        return kernel
    # A block that rests along the innermost loop may be kept in registers, and written back.
    moves = all(ordered[-1] in footprints.variation.of([x.ref]) for x in kernel.outputs)
    if not moves or has_windows(output := shared[0]):
        return kernel
    indices = enumerate(output.index_map.results)
    chosen = [dim for dim, index in indices if not is_known(footprints.forms.of(index), ())]
    blocks = {x: last_block_index(output.block[x], output.array.shape[x]) + 1 for x in chosen}
    dim = max(blocks, key=blocks.__getitem__, default=None)
    if (
        dim is None
        or (count := min(blocks[dim], machine.programs // count_programs(dependences))) < 2
    ):
        return kernel
    owners = Owners(kernel, count)
    with owners.region() as body:
        owners.rewrite_ops(output.index_map.ops)
        (index,) = owners.lookup([output.index_map.results[dim]])
        owners.if_own(index, owners.rewrite_region(kernel.body))
    return kernel.replace(grid=owners.grid, body=body)


def has_windows(buffer: Buffer) -> bool:
    return any(isinstance(dim, Element) for dim in buffer.block)


class Owners(Rewriter):
    """With several owners, the grid gets a last axis for them."""

    def __init__(self, kernel: Kernel, count: int) -> None:
        super().__init__(kernel)
        self._count = count
        if count > 1:
            self.grid = (*kernel.grid, GridAxis(count, independent=True))

    def if_own(self, position: Value, region: Region) -> None:
        if self._count == 1:
            self.ops += region.ops
            return
        position = self.apply(lax.max, self.convert(position, np.int32), 0)
        owner = self.grid_query("program_id", len(self.kernel.grid))
        is_own = self.apply(lax.eq, self.apply(lax.rem, position, self._count), owner)
        self.add("cond", [is_own], (), regions=[Region((), [], ()), region])
