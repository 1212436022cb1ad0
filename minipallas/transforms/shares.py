"""Given how a call's operands are sharded, decides each device's share of the call."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from ..core import compat
from ..core.calls.launch import Captured, Gather, Launch, Operand, ShardDim
from ..core.language.specs import Blocked
from .tilings import Dimension, tilings_of

# For each dimension of an array, the axes of the mesh that it is sharded over, major first.
Names = tuple[Hashable, ...]
Spec = tuple[Names, ...]


def partition_spec(spec: Spec) -> jax.sharding.PartitionSpec:
    return jax.P(*(names or None for names in spec))


class Shares:
    """The choice for one call. Of the operands that a grid axis tiles, the most sharded decides.

    Args:
        given: how each input is sharded, and then how any of the outputs are wanted.
        sizes: those of the mesh's axes.

    Attributes:
        axes: the mesh axes over which each shared grid axis is spread.
        specs: how each input and output is sharded when the kernel runs.
    """

    def __init__(self, launch: Launch, given: Sequence[Spec], sizes: Mapping[Hashable, int]):
        self._launch, self._sizes, self._tilings = launch, sizes, tilings_of(launch)
        self._operands = (*launch.inputs, *launch.outputs)
        self.axes: dict[int, Names] = {}
        self._given = given
        self._asked = {
            (position, dim): names
            for position, spec in enumerate(given)
            for dim, names in enumerate(spec)
            if names and names != self._of_one_device(names)
        }
        first_output = len(launch.inputs)
        for dimension in sorted(
            self._asked, key=lambda x: (x[0] >= first_output, -len(self._asked[x]))
        ):
            if self._objection(dimension, names := self._asked[dimension]) is None:
                self.axes[self._tilings.tiled[dimension].axis] = names
        self.specs: list[Spec] = [
            tuple(self._names((position, dim)) for dim in range(launch.array_aval(operand).ndim))
            for position, operand in enumerate(self._operands)
        ]

    def _of_one_device(self, names: Names) -> Names:
        return tuple(name for name in names if self._sizes.get(name) == 1)

    def devices(self, names: Names) -> int:
        return math.prod(self._sizes[name] for name in names)

    def _names(self, dimension: Dimension) -> Names:
        """The major mesh axes of the grid axis that tiles it, as far as they divide its blocks."""
        axis, count = self._tilings.tiled.get(dimension, (-1, 1))
        names = self.axes.get(axis, ())
        while count % self.devices(names):
            names = names[:-1]
        return names

    def _objection(self, dimension: Dimension, names: Names) -> str | None:
        """Why the grid cannot be shared as a dimension that is sharded over `names` asks."""
        tiling = self._tilings.tiled.get(dimension)
        if self._tilings.uses_the_mesh:
            return "the kernel tells devices apart"
        if not all(name in self._sizes for name in names):
            return "that is not a whole axis of the call's mesh"
        if jax.export.is_symbolic_dim(self._size(dimension)):
            return "its size is symbolic"
        if tiling is None:
            return "no axis of the grid takes its blocks one by one, with none overhanging"
        axis = self._describe(tiling.axis)
        if obstacle := self._tilings.obstacles.get(tiling.axis):
            return f"{axis} cannot be shared: {obstacle}"
        for (position, dim), other in self._tilings.tiled.items():
            must_split = (position, dim) == dimension or position >= len(self._launch.inputs)
            if other.axis == tiling.axis and must_split and other.blocks % self.devices(names):
                blocks = f"the {other.blocks} blocks of {self._operands[position].label}"
                return f"{self.devices(names)} devices cannot share {blocks} along {axis}"
        for number, taken in self.axes.items():
            if taken != names if number == tiling.axis else not set(taken).isdisjoint(names):
                return f"another operand has spread {self._describe(number)} over {_text(taken)}"
        return None

    def _size(self, dimension: Dimension) -> Any:
        position, dim = dimension
        return self._launch.array_aval(self._operands[position]).shape[dim]

    def _describe(self, axis: int) -> str:
        own = axis - sum(each.batched for each in self._launch.grid)
        return f"axis {own} of the grid" if own >= 0 else "the axis of vmap"

    def gather(self) -> Gather | None:
        """The first input of which a device needs more than it holds."""
        for (position, dim), names in self._asked.items():
            if (
                position < len(self._launch.inputs)
                and self.specs[position][dim][: len(names)] != names
            ):
                label, why = self._operands[position].label, self._objection((position, dim), names)
                specs = ", ".join(
                    f"P({', '.join(map(_text, spec))})"
                    for spec in self._given[: len(self._launch.inputs)]
                )
                return Gather(
                    f"dimension {dim} of {label} is sharded over {_text(names)}, but {why}",
                    "Replicate that dimension first. Or give the call the shapes of one shard, and "
                    f"write jax.shard_map(call, mesh=mesh, in_specs=({specs},), out_specs=..., "
                    "check_vma=False), with lax.psum where shards add up.",
                )
        return None

    @property
    def numbered(self) -> list[int]:
        """The shared axes of which a device must know where its own steps start."""
        return [
            axis
            for axis in self.axes
            if not self._launch.grid[axis].batched
            and (
                axis in self._tilings.counted
                or not all(self._follows(x, axis) for x in self._tilings.followers[axis])
            )
        ]

    def _follows(self, dimension: Dimension, axis: int) -> bool:
        return self._names(dimension) == self.axes[axis]

    def local_launch(self) -> Launch:
        """What each device runs."""
        launch, grid = self._launch, list(self._launch.grid)
        for axis, names in self.axes.items():
            grid[axis] = dataclasses.replace(
                grid[axis], size=self._steps(axis) // self.devices(names)
            )
        operands = [self._local_operand(position) for position in range(len(self._operands))]
        cost, count = launch.cost_estimate, math.prod(map(self.devices, self.axes.values()))
        local = dataclasses.replace(
            launch,
            grid=tuple(grid),
            inputs=tuple(operands[: len(launch.inputs)]),
            outputs=tuple(operands[len(launch.inputs) :]),
            cost_estimate=cost and cost.shared(count),
            gather=self.gather(),
        )
        return _with_origins(local, {axis: self._steps(axis) for axis in self.numbered})

    def _steps(self, axis: int) -> int:
        return self._launch.grid[axis].size or 0

    def _local_operand(self, position: int) -> Operand:
        operand = self._operands[position]
        shape, shard_dims = list(operand.aval.shape), []
        own = [dim for dim, axis in enumerate(operand.batch_axes) if axis is None]
        for number, dim in enumerate(own):
            if names := self.specs[position][dim]:
                axis, count = self._tilings.tiled[position, dim]
                shape[number] //= self.devices(names)
                steps = self._steps(axis)
                shard_dims.append(
                    ShardDim(number, axis, steps // count, steps // self.devices(names))
                )
        aval = compat.ShapedArray(tuple(shape), operand.aval.dtype)
        return dataclasses.replace(operand, aval=aval, shard_dims=tuple(shard_dims))


def _with_origins(launch: Launch, sizes: Mapping[int, int]) -> Launch:
    """Adds a last prefetched operand, which says where the device starts along these axes."""
    if not sizes:
        return launch
    place = launch.num_prefetch

    def moved(position: int) -> int:
        return position + (position >= place)

    aval = compat.ShapedArray((len(sizes),), np.dtype(np.int32))
    origins = Operand("origins", "added to share the grid", aval, (Blocked(len(sizes)),), "smem")
    return dataclasses.replace(
        launch,
        constants=tuple(
            Captured(moved(x.position)) if isinstance(x, Captured) else x for x in launch.constants
        ),
        arguments=tuple(map(moved, launch.arguments)),
        inputs=(*launch.inputs[:place], origins, *launch.inputs[place:]),
        num_prefetch=place + 1,
        aliases=tuple((moved(source), result) for source, result in launch.aliases),
        origins=tuple(sizes.items()),
    )


def _text(names: Names) -> str:
    return repr(names[0] if len(names) == 1 else names or None)
