"""Finds the grid axes along which devices can share a call, and what each does to the arrays.

Let an axis of n steps be independent, and let step i use block i // r of a dimension that holds
exactly n / r blocks. If d divides n / r, the k-th d-th of the steps then touches only the k-th d-th
of that dimension. So device k can run those steps on that shard, with all of any other input.
"""

from __future__ import annotations

import dataclasses
import weakref
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from ..core import compat
from ..core.calls.launch import Launch
from ..core.errors import MinipallasError
from ..core.language.grid import named_axes
from ..core.language.specs import Element
from ..lowering.analysis.dependence import Dependences, Verdict
from ..lowering.analysis.index_maps import axes_used
from ..lowering.analysis.linear import Axis, Linear, evaluate
from ..lowering.analysis.replay import MOST_TOUCHES, is_known
from ..lowering.failures import reporting_failures
from ..lowering.importer import import_kernel
from ..lowering.ir import Buffer, Kernel
from ..lowering.passes.narrowing import narrow
from ..lowering.passes.simplification import simplify
from ..lowering.rewriter import drop_dead_code


class Tiling(NamedTuple):
    """The grid's `axis` goes once through the `blocks` of a dimension, in order."""

    axis: int
    blocks: int


# An operand's position in `inputs + outputs`, and a dimension of its whole array.
Dimension = tuple[int, int]


@dataclasses.dataclass(frozen=True)
class Tilings:
    """What is known of a launch before any sharding is.

    Attributes:
        tiled: an axis tiles at most one dimension of each operand.
        obstacles: why devices cannot share an axis, for those that they cannot.
        followers: for each axis, the dimensions whose block moves along it.
        counted: the axes whose index the kernel's body uses.
        uses_the_mesh: whether the kernel tells devices apart, so that their number must stay.
    """

    tiled: Mapping[Dimension, Tiling] = dataclasses.field(default_factory=dict)
    obstacles: Mapping[int, str] = dataclasses.field(default_factory=dict)
    followers: Mapping[int, frozenset[Dimension]] = dataclasses.field(default_factory=dict)
    counted: frozenset[int] = frozenset()
    uses_the_mesh: bool = False


_found: weakref.WeakKeyDictionary[Launch, Tilings] = weakref.WeakKeyDictionary()


def tilings_of(launch: Launch) -> Tilings:
    if launch not in _found:
        try:
            with (
                reporting_failures(launch, "several devices"),
                compat.lowering_scope(False, named_axes(launch.grid)),
            ):
                kernel = narrow(drop_dead_code(import_kernel(launch)), floats=False)
                _found[launch] = _analyse(launch, drop_dead_code(simplify(kernel)))
        except MinipallasError:  # Lowering will report it, with its target.
            _found[launch] = Tilings()
    return _found[launch]


def _analyse(launch: Launch, kernel: Kernel) -> Tilings:
    if kernel.uses_the_mesh:
        return Tilings(uses_the_mesh=True)
    dependences = Dependences(kernel)
    tiled: dict[Dimension, Tiling] = {}
    followers: dict[int, set[Dimension]] = {axis: set() for axis in range(len(kernel.grid))}
    for position, operand in enumerate((*launch.inputs, *launch.outputs)):
        buffer = kernel.buffers[position]
        for dim, index in enumerate(buffer.index_map.results):
            for cause in dependences.footprints.variation.of([index]):
                if isinstance(cause, int):
                    followers[cause].add((position, dim))
        own = {}
        for dim, axis in enumerate(operand.batch_axes):
            form = dependences.footprints.forms.of(buffer.index_map.results[dim])
            if axis is not None:
                own[axis] = dim, buffer.array.shape[dim]
            elif (tiling := _tiling(kernel, buffer, dim, form)) is not None:
                own.setdefault(tiling.axis, (dim, tiling.blocks))
        tiled |= {(position, dim): Tiling(axis, count) for axis, (dim, count) in own.items()}
    axes = {tiling.axis for tiling in tiled.values()}
    obstacles = {axis: _obstacle(launch, dependences, tiled, axis) for axis in axes}
    return Tilings(
        tiled,
        {axis: obstacle for axis, obstacle in obstacles.items() if obstacle},
        {axis: frozenset(dimensions) for axis, dimensions in followers.items()},
        frozenset(axes_used(kernel.body)),
    )


def _tiling(kernel: Kernel, buffer: Buffer, dim: int, index: Linear) -> Tiling | None:
    block, leaves = buffer.block[dim], list(set(index.leaves()))
    if len(leaves) != 1 or not isinstance(leaves[0], Axis) or not is_known(index, ()):
        return None
    if isinstance(block, Element) or not buffer.is_windowed or not block.block_size:
        return None
    axis = leaves[0].number
    steps, (count, rest) = kernel.sizes[axis], divmod(buffer.array.shape[dim], block.block_size)
    if not steps or not count or rest or steps % count:
        return None
    if index == Linear.of(leaves[0]):
        return Tiling(axis, count) if steps == count else None
    if steps > MOST_TOUCHES:
        return None
    every = np.arange(steps)
    is_in_order = np.all(evaluate(index, {leaves[0]: every}) == every // (steps // count))
    return Tiling(axis, count) if is_in_order else None


def _obstacle(
    launch: Launch, dependences: Dependences, tiled: Mapping[Dimension, Tiling], axis: int
) -> str | None:
    if launch.grid[axis].batched:
        return None
    own = {position: (dim, x) for (position, dim), x in tiled.items() if x.axis == axis}
    first_output = len(launch.inputs)
    for position, output in enumerate(launch.outputs, first_output):
        if position not in own:
            return f"it does not tile {output.label}"
    for source, result in launch.aliases:
        if own.get(source) != own[first_output + result]:
            return f"it tiles {launch.inputs[source].label} and its alias differently"
    verdict = dependences.along(axis).verdict
    if verdict is Verdict.CARRIED:
        return "its steps depend on each other"
    if verdict is Verdict.UNKNOWN and axis not in dependences.kernel.parallel_axes:
        return "its steps may depend on each other, and it is not declared parallel"
    return None
