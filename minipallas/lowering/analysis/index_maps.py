"""Where a buffer's block is at each step."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from ...core.language.specs import BlockDim, Element
from ..ir import Buffer, ProgramIdOp, Region
from .footprints import Footprints
from .forms import Forms
from .linear import Atom, Axis, evaluate
from .overlap import step_distances
from .replay import MOST_TOUCHES, is_known, replay


def axes_used(region: Region) -> set[int]:
    return {op.axis for op in region.walk() if isinstance(op, ProgramIdOp)}


def last_block_index(dim: BlockDim, size: int) -> int:
    """The greatest index at which a block still touches its array, or the array's padding."""
    if isinstance(dim, Element):
        return size + sum(dim.padding) - 1
    return (size - 1) // dim.block_size


class Sample(NamedTuple):
    """Some steps, in order: all that matter to an index map, or else an even spread of them.

    Attributes:
        points: the index along each axis.
        indices: each block index; None where it depends on data or on a dynamic axis.
    """

    points: list[np.ndarray]
    indices: list[np.ndarray | None]


def sample(forms: Forms, sizes: list[int | None], buffer: Buffer) -> Sample:
    results = [forms.of(index) for index in buffer.index_map.results]
    used = {x.number for form in results for x in form.leaves() if isinstance(x, Axis)}
    # Two steps of an axis that the map ignores show all that more would.
    counts = [(size or 1) if axis in used else min(size or 1, 2) for axis, size in enumerate(sizes)]
    while math.prod(counts) > MOST_TOUCHES:
        longest = max(range(len(counts)), key=lambda axis: (counts[axis], axis not in used))
        counts[longest] = (counts[longest] + 1) // 2
    numbers, points = np.arange(math.prod(counts)), list[np.ndarray]()
    for size, count in zip(sizes[::-1], counts[::-1]):
        numbers, digit = np.divmod(numbers, count)
        points.insert(0, digit * ((size or 1) - 1) // max(count - 1, 1))
    values: dict[Atom, Any] = {Axis(axis): point for axis, point in enumerate(points)}
    dynamic = {Axis(axis) for axis, size in enumerate(sizes) if size is None}
    return Sample(
        points,
        [
            np.broadcast_to(evaluate(form, values), numbers.shape).astype(np.int64)
            if is_known(form, ()) and dynamic.isdisjoint(form.leaves())
            else None
            for form in results
        ],
    )


def revisited_block(footprints: Footprints, buffer: Buffer) -> tuple[int | None, ...] | None:
    """A block that the grid certainly leaves and comes back to, if one is found.

    It does so whatever the data. An index that depends on the data is given as None.
    """
    sizes = footprints.kernel.sizes
    if 0 in sizes or not buffer.block or has_a_block_for_each_run(footprints, buffer):
        return None
    points, indices = sample(footprints.forms, sizes, buffer)
    known = [index for index in indices if index is not None]
    unknown = [value for value, index in zip(buffer.index_map.results, indices) if index is None]
    causes = footprints.variation.of(unknown)
    axes = [cause for cause in causes if isinstance(cause, int)]
    block = footprints.whole_block(buffer.ref)
    distances = step_distances(footprints, block, block) or ()
    # Two steps that differ in any of these have different blocks.
    differences = known + [points[axis] for axis, x in enumerate(distances) if x == (0, 0)]
    if len(axes) < len(causes) or not differences:
        return None
    visits = np.cumsum(np.diff(differences, prepend=0).any(axis=0))
    # Two steps that agree in all of these have the same block.
    identities = np.stack(known + [points[axis] for axis in axes] or differences, axis=1)
    _, first, which = np.unique(identities, axis=0, return_index=True, return_inverse=True)
    returns = visits != visits[first][which.ravel()]
    if not returns.any():
        return None
    return tuple(None if index is None else int(index[returns.argmax()]) for index in indices)


def visits_each_block_once(footprints: Footprints, buffer: Buffer) -> bool:
    """Whether it is proved that no element is in a block again once the grid has left it."""
    if has_a_block_for_each_run(footprints, buffer):
        return True
    block = footprints.whole_block(buffer.ref)
    played = replay([block], footprints.kernel.sizes)
    if not (played.complete and played.placed.all()):
        return False
    values: dict[Atom, Any] = {Axis(a): along for a, along in enumerate(played.points.T)}
    steps = len(played.points)
    starts = [np.broadcast_to(evaluate(span.start, values), steps) for span in block.block]
    visits = np.cumsum(np.diff(starts, prepend=0).any(axis=0))
    return not played.changes(visits[played.step], played.placed).any()


def has_overlapping_blocks(footprints: Footprints, buffer: Buffer) -> bool:
    """Whether two different blocks are found that share an element."""
    has_windows = any(isinstance(dim, Element) for dim in buffer.block)
    if not has_windows or has_a_block_for_each_run(footprints, buffer):
        return False
    block = footprints.whole_block(buffer.ref)
    played = replay([block], footprints.kernel.sizes)
    if not played.placed.any():
        return False
    values: dict[Atom, Any] = {Axis(a): played.index(a) for a in range(played.points.shape[1])}
    starts = (np.broadcast_to(evaluate(x.start, values), played.cell.shape) for x in block.block)
    return any(played.changes(start, played.placed).any() for start in starts)


def resting_axes(footprints: Footprints, buffer: Buffer) -> list[int]:
    """The last axes of the grid, as far as the block stays where it is along them."""
    causes = footprints.variation.of([buffer.ref])
    moving = [cause for cause in causes if isinstance(cause, int)]
    if len(moving) < len(causes):  # It follows a table that the kernel changes.
        return []
    sizes = footprints.kernel.sizes
    return [axis for axis in range(max(moving, default=-1) + 1, len(sizes)) if sizes[axis] != 1]


def has_a_block_for_each_run(footprints: Footprints, buffer: Buffer) -> bool:
    """Whether steps are proved to share no element unless they differ only in `resting_axes`."""
    block, resting = footprints.whole_block(buffer.ref), resting_axes(footprints, buffer)
    distances = step_distances(footprints, block, block) or ()
    return all(x == (0, 0) or axis in resting for axis, x in enumerate(distances))
