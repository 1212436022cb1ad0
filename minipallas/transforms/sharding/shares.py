"""One device's share of a call, given the axes of the grid that the devices share."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping

import numpy as np

from ...core import compat
from ...core.calls.launch import Captured, Launch, Operand, ShardDim
from ...core.language.specs import Blocked
from .specs import Names, Sizes, Spec, devices
from .tilings import Dimension, tilings_of

# For each shared axis of the grid, the axes of the mesh over which its steps are spread.
Spread = Mapping[int, Names]


class Shares:
    """Each device takes an equal run of the steps along each axis of `spread`.

    Attributes:
        specs: how each input and output is sharded when the kernel runs.
    """

    def __init__(self, launch: Launch, spread: Spread, sizes: Sizes):
        self.launch, self.spread, self.sizes = launch, spread, sizes
        self._tilings, self._operands = tilings_of(launch), (*launch.inputs, *launch.outputs)
        self._followed = {x: self._follow(x) for x in self._tilings.tiled}
        self.specs: list[Spec] = [
            tuple(
                sum(self._followed.get((position, dim), {}).values(), ())
                for dim in range(launch.array_aval(operand).ndim)
            )
            for position, operand in enumerate(self._operands)
        ]

    def count(self, axis: int) -> int:
        """How many devices share an axis."""
        return devices(self.spread.get(axis, ()), self.sizes)

    def _follow(self, dimension: Dimension) -> dict[int, Names]:
        """The major mesh axes of each grid axis that tiles it, as far as they divide its pieces.

        A shard is contiguous, so a later axis counts only if each device has one piece so far.
        """
        followed = {}
        for axis, pieces in self._tilings.tiled[dimension]:
            names = self.spread.get(axis, ())
            while pieces % devices(names, self.sizes):
                names = names[:-1]
            if names:
                followed[axis] = names
            if devices(names, self.sizes) < pieces:
                break
        return followed

    def _is_divided(self, dimension: Dimension, axis: int) -> bool:
        return self._followed.get(dimension, {}).get(axis) == self.spread[axis]

    def divided(self, axis: int) -> frozenset[Dimension]:
        """The dimensions of which each of the devices along `axis` has a shard of its own."""
        return frozenset(x for x in self._followed if self._is_divided(x, axis))

    def _numbered(self) -> list[int]:
        """The shared axes of which a device must know where its own steps start."""
        return [
            axis
            for axis in self.spread
            if not self.launch.grid[axis].batched
            and (
                axis in self._tilings.counted
                or not self._tilings.followers[axis] <= self.divided(axis)
            )
        ]

    def local_launch(self) -> Launch:
        """What each device runs."""
        launch, grid = self.launch, list(self.launch.grid)
        for axis in self.spread:
            grid[axis] = dataclasses.replace(grid[axis], size=self._steps(axis) // self.count(axis))
        operands = [self._local_operand(position) for position in range(len(self._operands))]
        cost = launch.cost_estimate
        local = dataclasses.replace(
            launch,
            grid=tuple(grid),
            inputs=tuple(operands[: len(launch.inputs)]),
            outputs=tuple(operands[len(launch.inputs) :]),
            cost_estimate=cost and cost.shared(math.prod(map(self.count, self.spread))),
        )
        return _with_origins(local, {axis: self._steps(axis) for axis in self._numbered()})

    def _steps(self, axis: int) -> int:
        return self.launch.grid[axis].size or 0

    def _local_operand(self, position: int) -> Operand:
        operand = self._operands[position]
        shape, shard_dims = list(operand.aval.shape), []
        own = [dim for dim, axis in enumerate(operand.batch_axes) if axis is None]
        for number, dim in enumerate(own):
            if followed := self._followed.get((position, dim)):
                shape[number] //= devices(self.specs[position][dim], self.sizes)
                steps = ((x, self._steps(x) // devices(n, self.sizes)) for x, n in followed.items())
                shard_dims.append(ShardDim(number, tuple(steps)))
        aval = compat.ShapedArray(tuple(shape), operand.aval.dtype)
        return dataclasses.replace(operand, aval=aval, shard_dims=tuple(shard_dims), sharding=None)


def _with_origins(launch: Launch, sizes: Mapping[int, int]) -> Launch:
    """Adds a last prefetched operand, which says which share of these axes the device has."""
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
