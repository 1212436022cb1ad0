"""Makes one step, with a loop, of the consecutive steps that have all their blocks in common.

The same steps run in the same order on the same blocks, so only their fixed cost changes. A kernel
with an alias is left alone, since its input would not be brought up to date between them.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence

from jax import lax

from ...core.language.helpers import cdiv
from ...lowering.analysis.footprints import Footprints
from ...lowering.analysis.linear import Axis, Digit
from ...lowering.analysis.variation import may_change_along
from ...lowering.ir import Buffer, Kernel, Op, ProgramIdOp, Value
from ...lowering.passes.simplification import simplify
from ...lowering.rewriter import Rewriter
from .adaptations import noted
from .cores import cores_cooperate


def merge_steps(kernel: Kernel) -> Kernel:
    axis = max((number for number, size in enumerate(kernel.sizes) if size != 1), default=None)
    if axis is None or not kernel.sizes[axis] or kernel.aliases or cores_cooperate(kernel):
        return kernel
    if (count := _steps_on_the_same_blocks(Footprints(kernel), axis)) < 2:
        return kernel
    merged = simplify(_Merger(kernel, axis, count).run())
    return noted(merged, f"{count} steps are one", kernel.location)


def _steps_on_the_same_blocks(footprints: Footprints, axis: int) -> int:
    """A count such that the blocks depend on the axis only through `index // count`, or 0."""
    count, indices = 0, (x for b in footprints.kernel.buffers for x in b.index_map.results)
    for atom in (atom for index in indices for atom in footprints.forms.of(index).terms):
        if not may_change_along(footprints.variation.of_atom(atom), axis):
            continue
        if not (isinstance(atom, Digit) and atom.is_quotient):
            return 0
        if atom.division.dividend.atom != Axis(axis):
            return 0
        count = math.gcd(count, atom.division.divisor)
    return count


class _Merger(Rewriter):
    def __init__(self, kernel: Kernel, axis: int, count: int) -> None:
        self._axis, self._count, self._steps = axis, count, kernel.sizes[axis] or 0
        grid = list(kernel.grid)
        grid[axis] = dataclasses.replace(grid[axis], size=cdiv(self._steps, count))
        super().__init__(kernel.replace(grid=tuple(grid)))
        self._within: Value | int = 0

    def run(self) -> Kernel:
        buffers: tuple[Buffer, ...] = tuple(map(self.rewrite_buffer, self.kernel.buffers))
        with self.region() as body:
            left = self.apply(lax.sub, self._steps, self._first())
            with self.counting(self.apply(lax.min, left, self._count)) as self._within:
                self.rewrite_ops(self.kernel.body.ops)
        return self.kernel.replace(buffers=buffers, body=body)

    def _first(self) -> Value:
        return self.apply(lax.mul, self.grid_query("program_id", self._axis), self._count)

    def rewrite_op(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        if isinstance(op, ProgramIdOp) and op.axis == self._axis:
            return [self.apply(lax.add, self._first(), self._within)]
        return self.copy(op, operands)
