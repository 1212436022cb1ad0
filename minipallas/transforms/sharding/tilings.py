"""Finds which axes of the grid go through which dimensions of the arrays.

Let an axis have n steps, and let step i stay within piece i // r of a dimension that consists of
exactly n / r equal pieces. If d divides n / r, the k-th d-th of the steps then touches only the
k-th d-th of that dimension. A second axis may go through each piece in the same way, and so on.
"""

from __future__ import annotations

import dataclasses
import weakref
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from ...core import compat
from ...core.calls.launch import Launch
from ...core.errors import MinipallasError
from ...core.language.grid import named_axes
from ...core.language.specs import Element
from ...lowering.analysis.dependence import Dependences
from ...lowering.analysis.footprints import Footprints
from ...lowering.analysis.index_maps import axes_used
from ...lowering.analysis.linear import Axis, Linear, evaluate
from ...lowering.analysis.replay import MOST_TOUCHES, is_known
from ...lowering.analysis.variation import may_change_along
from ...lowering.failures import reporting_failures
from ...lowering.importer import import_kernel
from ...lowering.ir import Buffer
from ...lowering.passes.simplification import simplify
from ...lowering.rewriter import drop_dead_code


class Tiling(NamedTuple):
    """The grid's `axis` goes once through so many `pieces`, in order."""

    axis: int
    pieces: int


# An operand's position in `inputs + outputs`, and a dimension of its whole array.
Dimension = tuple[int, int]


@dataclasses.dataclass(frozen=True, eq=False)
class Tilings:
    """What is known of a launch before any sharding is.

    Attributes:
        dependences: those of its kernel. None if the kernel cannot be shared at all.
        tiled: the axes that tile each dimension, major first. An axis tiles at most one
            dimension of each operand.
        followers: for each axis, the dimensions whose block moves along it.
        counted: the axes whose index the kernel's body uses.
        uses_the_mesh: whether the kernel tells devices apart, so that their number must stay.
    """

    dependences: Dependences | None = None
    tiled: Mapping[Dimension, tuple[Tiling, ...]] = dataclasses.field(default_factory=dict)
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
                kernel = drop_dead_code(simplify(drop_dead_code(import_kernel(launch))))
                _found[launch] = _analyse(launch, Dependences(kernel))
        except MinipallasError:  # Lowering will report it, with its target.
            _found[launch] = Tilings()
    return _found[launch]


def _analyse(launch: Launch, dependences: Dependences) -> Tilings:
    kernel, footprints = dependences.kernel, dependences.footprints
    if kernel.uses_the_mesh:
        return Tilings(uses_the_mesh=True)
    tiled: dict[Dimension, tuple[Tiling, ...]] = {}
    followers: dict[int, set[Dimension]] = {axis: set() for axis in range(len(kernel.grid))}
    for position, operand in enumerate((*launch.inputs, *launch.outputs)):
        buffer, used = kernel.buffers[position], set[int]()
        for dim, batch_axis in enumerate(operand.batch_axes):
            for cause in footprints.variation.of([buffer.index_map.results[dim]]):
                if isinstance(cause, int):
                    followers[cause].add((position, dim))
            if batch_axis is not None:
                tiled[position, dim] = (Tiling(batch_axis, buffer.array.shape[dim]),)
                continue
            for tiling in _tilings(footprints, buffer, dim):
                if tiling.axis in used:
                    break
                used.add(tiling.axis)
                tiled[position, dim] = (*tiled.get((position, dim), ()), tiling)
    return Tilings(
        dependences,
        tiled,
        {axis: frozenset(dimensions) for axis, dimensions in followers.items()},
        frozenset(axes_used(kernel.body)),
    )


def _tilings(footprints: Footprints, buffer: Buffer, dim: int) -> Iterator[Tiling]:
    block, sizes = buffer.block[dim], footprints.kernel.sizes
    if isinstance(block, Element) or not buffer.is_windowed or not block.block_size:
        return
    count, overhang = divmod(buffer.array.shape[dim], block.block_size)
    if overhang or not count:
        return
    index = footprints.forms.of(buffer.index_map.results[dim])
    while (axis := _major_axis(footprints, index, count)) is not None:
        yield Tiling(axis.number, sizes[axis.number] or 0)
        index, count = index.without(axis), index.terms[axis]
    leaves = list(set(index.leaves()))
    if len(leaves) == 1 and isinstance(last := leaves[0], Axis) and is_known(index, ()):
        steps = sizes[last.number]
        if steps and steps % count == 0 and steps <= MOST_TOUCHES:
            every = np.arange(steps)
            if np.all(evaluate(index, {last: every}) == every // (steps // count)):
                yield Tiling(last.number, count)


def _major_axis(footprints: Footprints, index: Linear, count: int) -> Axis | None:
    """The axis whose index is the first digit of `index`, a number below `count`."""
    for axis, stride in index.terms.items():
        if isinstance(axis, Axis) and (footprints.kernel.sizes[axis.number] or 0) * stride == count:
            rest = index.without(axis)
            is_steady = not may_change_along(footprints.variation.of_form(rest), axis.number)
            if is_steady and rest.bounds[0] >= 0 and rest.bounds[1] < stride:
                return axis
    return None
