"""Folds a grid of any rank into a GPU's three axes."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping

from ..lowering.ir import Kernel
from . import builder as b
from . import dialect as tt
from .bindings import arith

MOST_ON_X = 2**31 - 1
MOST_ON_Y_AND_Z = 2**16 - 1
# XLA needs a launch's size ahead of time. This many programs, enough to fill a large GPU, share
# out the points of axes whose size is known only when the call runs.
_PROGRAMS_FOR_DYNAMIC_AXES = 1024
WORKER = -1  # The axis that numbers those programs.


@dataclasses.dataclass(frozen=True)
class LaunchGrid:
    """For each of x, y and z, the grid axes folded into it and their sizes, the fastest first."""

    folded: tuple[dict[int, int], ...]

    @classmethod
    def of(cls, kernel: Kernel) -> LaunchGrid:
        """The kernel's ordered axes are no part of it."""
        grid = {n: axis for n, axis in enumerate(kernel.grid) if n not in kernel.ordered_axes}
        # Neighbours on x run together and share the cache, so the axes of vmap come last.
        order = [number for number, axis in grid.items() if not axis.batched]
        order += reversed([number for number, axis in grid.items() if axis.batched])
        axes = [(number, size) for number in order if (size := grid[number].size) not in (None, 1)]
        if any(axis.size is None for axis in grid.values()):
            static = max(math.prod(size for _, size in axes), 1)
            axes.insert(0, (WORKER, -(-_PROGRAMS_FOR_DYNAMIC_AXES // static)))
        alone = [axis for axis in axes[1:] if axis[1] <= MOST_ON_Y_AND_Z][-2:]
        rest = dict(axis for axis in axes if axis not in alone)
        return cls((rest, dict(alone[:1]), dict(alone[1:])))

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(math.prod(sizes.values()) for sizes in self.folded)

    @property
    def workers(self) -> int:
        return self.folded[0][WORKER]

    def program_ids(self) -> dict[int, b.Value]:
        """Emits this program's index along every folded axis."""
        ids: dict[int, b.Value] = {}
        for dimension, sizes in enumerate(self.folded):
            if sizes:
                constants = {axis: b.constant(size, b.INT32) for axis, size in sizes.items()}
                ids |= unravel(tt.get_program_id(dimension), constants)
        return ids

    def program_number(self) -> b.Value:
        """Emits an int32 that no other program of the launch has."""
        number = tt.get_program_id(2)
        for dimension in (1, 0):
            scaled = arith.muli(number, b.constant(self.shape[dimension], b.INT32))
            number = arith.addi(scaled, tt.get_program_id(dimension))
        return number


def unravel(number: b.Value, sizes: Mapping[int, b.Value]) -> dict[int, b.Value]:
    """The digits of `number` by axis, the fastest first."""
    *inner, outermost = sizes
    digits = {}
    for axis in inner:
        digits[axis], number = arith.remui(number, sizes[axis]), arith.divui(number, sizes[axis])
    return {**digits, outermost: number}
