"""Evaluates index maps ahead of time, with NumPy, over many grid points at once."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ..core.errors import HazardError, MinipallasError, OutOfBoundsError
from ..core.specs import BlockDim, Element, RevisitMode
from .ir import Buffer, Kernel, Op, Region, Value
from .ranges import bounds_of

# More grid points than this are sampled.
MOST_POINTS = 1 << 20


def _divide(a: Any, b: Any) -> Any:
    safe = np.where(b == 0, 1, b)
    return np.where(b == 0, -1, (a - np.fmod(a, safe)) // safe)


_SCALAR_OPS: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "neg": np.negative,
    "abs": np.abs,
    "sign": np.sign,
    "div": _divide,
    "rem": lambda a, b: np.where(b == 0, a, np.fmod(a, np.where(b == 0, 1, b))),
    "max": np.maximum,
    "min": np.minimum,
    "clamp": lambda low, x, high: np.minimum(np.maximum(x, low), high),
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
    "shift_left": np.left_shift,
    "shift_right_arithmetic": np.right_shift,
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "select_n": lambda which, *cases: np.choose(np.asarray(which, int), cases, mode="clip"),
    "convert_element_type": lambda x: x,
    "multiple_of": lambda x: x,
}


def evaluate(
    region: Region, point: Sequence[Any], known: Mapping[Value, Any] | None = None
) -> dict[Value, Any]:
    """The integer scalars of `region` that follow from `point`, one array or None per grid axis."""
    values = dict(known or {})
    for op in region.ops:
        if op.name == "cond" and op.operands[0] in values:
            values.update(_branch_results(op, point, values))
        elif (result := _evaluate_op(op, point, values)) is not None:
            values[op.result] = np.asarray(result).astype(op.result.dtype)
    return values


def _evaluate_op(op: Op, point: Sequence[Any], values: Mapping[Value, Any]) -> Any:
    if len(op.results) != 1 or op.result.shape or op.result.dtype.kind not in "biu":
        return None
    if op.name == "constant":
        return op.params["value"]
    if op.name == "program_id":
        return point[op.params["axis"]]
    if op.name not in _SCALAR_OPS or not all(operand in values for operand in op.operands):
        return None
    with np.errstate(all="ignore"):
        return _SCALAR_OPS[op.name](*(values[operand] for operand in op.operands))


def _branch_results(op: Op, point: Sequence[Any], values: dict[Value, Any]) -> dict[Value, Any]:
    branches = [(region, evaluate(region, point, values)) for region in op.regions]
    results = {}
    for position, result in enumerate(op.results):
        cases = [found.get(region.results[position]) for region, found in branches]
        if all(case is not None for case in cases):
            results[result] = _SCALAR_OPS["select_n"](values[op.operands[0]], *cases)
    return results


def axes_used(region: Region) -> set[int]:
    return {op.params["axis"] for op in region.walk() if op.name == "program_id"}


def grid_points(sizes: Sequence[int | None], axes: set[int]) -> tuple[list[Any], bool]:
    """An open mesh of indices along `axes` (None if dynamic), and whether it is complete."""
    static = [axis for axis in axes if sizes[axis] is not None]
    complete = math.prod(sizes[axis] or 0 for axis in static) <= MOST_POINTS
    most = MOST_POINTS if complete else max(int(MOST_POINTS ** (1 / len(static))), 2)
    point: list[Any] = [None] * len(sizes)
    for axis in static:
        size = sizes[axis] or 0
        indices = np.linspace(0, size - 1, min(size, most)).round().astype(np.int32)
        point[axis] = indices.reshape([-1 if a == axis else 1 for a in range(len(sizes))])
    return point, complete


def block_indices(kernel: Kernel, buffer: Buffer) -> tuple[list[Any], list[Any], bool]:
    """(block indices, grid points, whether those are all). Arrays broadcast along the grid's axes.

    A block index is None where it depends on data or on a dynamic axis.
    """
    point, complete = grid_points([axis.size for axis in kernel.grid], axes_used(buffer.index_map))
    values = evaluate(buffer.index_map, point)
    return [values.get(index) for index in buffer.index_map.results], point, complete


def block_start(dim: BlockDim, index: Any) -> Any:
    """The position in the array of a block's first element. Padding comes before position 0."""
    return index - dim.padding[0] if isinstance(dim, Element) else index * dim.block_size


def last_block_index(dim: BlockDim, size: int) -> int:
    """The greatest index at which a block still touches its array, or the array's padding."""
    if isinstance(dim, Element):
        return size + sum(dim.padding) - 1
    return (size - 1) // dim.block_size


def blocks_outside(kernel: Kernel, buffers: Sequence[Buffer]) -> Iterator[MinipallasError]:
    """An error for each operand of which some program's block lies wholly outside the array."""
    if any(axis.size == 0 for axis in kernel.grid):
        return
    for buffer in buffers:
        if 0 in buffer.array.shape:
            continue
        limits = list(map(last_block_index, buffer.block, buffer.array.shape))
        ranges = map(bounds_of, buffer.index_map.results)
        if all(low >= 0 and high <= limit for (low, high), limit in zip(ranges, limits)):
            continue
        indices, point, _ = block_indices(kernel, buffer)
        for dimension, (index, limit) in enumerate(zip(indices, limits)):
            if index is not None and ((index < 0) | (index > limit)).any():
                yield _outside(buffer, dimension, index, limit, point)
                break


def _outside(
    buffer: Buffer, dimension: int, index: Any, limit: int, point: list[Any]
) -> MinipallasError:
    index = np.asarray(index).reshape(np.shape(index) or [1] * len(point))
    where = tuple(np.argwhere((index < 0) | (index > limit))[0])
    at = tuple(0 if axis is None else int(axis.flat[i]) for axis, i in zip(point, where))
    size = buffer.block[dimension].block_size
    remedy = "Shrink the grid, or keep the index in range with jnp.minimum."
    if size > 1 and not isinstance(buffer.block[dimension], Element) and not (index % size).any():
        remedy = (
            f"An index_map returns block indices, not element offsets: drop the factor {size}, "
            f"or write the block size as pl.Element({size})."
        )
    return OutOfBoundsError(
        access=f"the index_map's block index {int(index[where])} at grid point {at}",
        ref=buffer.label,
        detail=f"dimension {dimension} has size {buffer.array.shape[dimension]}, "
        f"so with blocks of {size} the last index is {limit}",
        remedy=remedy,
        location=buffer.location,
    )


def revisit_hazard(kernel: Kernel, output: Buffer, target: str) -> MinipallasError | None:
    """On a TPU, an output block that the grid has left is gone when it comes back."""
    if output.pipeline_mode and output.pipeline_mode.revisit is RevisitMode.ANY:
        return None
    block = _revisited_block(kernel, output)
    if block is None:
        return None
    return HazardError(
        target=target,
        operand=f"the output {output.label}",
        reason=f"the grid leaves its block {block} and returns to it later, but a block that has "
        "been written back is never read in again",
        remedy="Reorder the grid so that the axes which its index_map ignores come last.",
        location=output.location,
    )


def _revisited_block(kernel: Kernel, output: Buffer) -> tuple[int, ...] | None:
    """A block that certainly comes back, if one does. A dynamic axis is taken to have one step."""
    indices, point, _ = block_indices(kernel, output)
    if (
        any(index is None for index in indices)
        or not kernel.grid
        or 0 in [a.size for a in kernel.grid]
    ):
        return None
    # Two steps of an axis that the map ignores show all that more steps would.
    shape = [
        min(axis.size or 1, 2) if along is None else along.size
        for axis, along in zip(kernel.grid, point)
    ]
    steps = np.stack([np.broadcast_to(index, shape).ravel() for index in indices or [0]], axis=1)
    moves = np.concatenate([[True], (steps[1:] != steps[:-1]).any(axis=1)])
    blocks, visits = np.unique(steps[moves], axis=0, return_counts=True)
    return tuple(map(int, blocks[visits.argmax()])) if visits.max() > 1 else None
