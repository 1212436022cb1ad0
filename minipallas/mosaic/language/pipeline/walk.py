"""The order in which one core visits the points of a pipeline's grid."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ....core import compat
from ....core.errors import ArgumentError
from ....core.language.grid import inner_grid

# An int32 for each axis. Each is a Python int where it is known while tracing.
Point = tuple[Any, ...]


def as_int32(number: Any) -> Any:
    """A Python int if `number` is known while tracing, and otherwise an int32."""
    return number.astype(np.int32) if isinstance(number, compat.Tracer) else operator.index(number)


def is_known(number: Any, value: int) -> bool:
    """Whether `number` is known, while tracing, to be `value`."""
    return isinstance(number, int) and number == value


def any_of(*conditions: Any) -> Any:
    """A disjunction that stays a Python bool if it can, so that `when` needs no branch."""
    if any(condition is True for condition in conditions):
        return True
    traced = [condition for condition in conditions if condition is not False]
    return functools.reduce(operator.or_, traced) if traced else False


def differ(first: Sequence[Any], second: Sequence[Any]) -> Any:
    """Whether two lists of integers differ anywhere."""
    return any_of(*(a is not b and a != b for a, b in zip(first, second, strict=True)))


def grid_sizes(grid: Any) -> Point:
    def size_of(axis: int, size: Any) -> Any:
        is_number = isinstance(size, int | np.integer | np.ndarray | jax.Array)
        if not is_number or np.ndim(size) or not jnp.issubdtype(jnp.result_type(size), jnp.integer):
            problem = f"must be an integer, not {size!r}"
        elif isinstance(size, int) and size <= 0:
            problem = f"is {size}, but a static size must be strictly positive"
        else:
            return as_int32(size)
        raise ArgumentError(function="emit_pipeline", argument=f"grid[{axis}]", problem=problem)

    sizes = grid if isinstance(grid, Sequence) else [grid]
    return tuple(size_of(axis, size) for axis, size in enumerate(sizes))


@dataclasses.dataclass(frozen=True)
class Walk:
    """A box of the grid, in row-major order.

    Attributes:
        rebinds_program_ids: whether `program_id` and `num_programs` speak of this box.
        is_idle: whether another core walks it instead.
        shared_axis, whole_sizes: if other cores walk the rest of a grid, the axis that was cut and
            the sizes of that grid.
        length: the number of steps.
    """

    first: Point
    sizes: Point
    rebinds_program_ids: bool
    is_idle: Any = False
    shared_axis: int | None = None
    whole_sizes: Point = ()
    length: Any = dataclasses.field(init=False)

    def __post_init__(self) -> None:
        clipped = (size if isinstance(size, int) else jnp.maximum(size, 0) for size in self.sizes)
        object.__setattr__(self, "length", _choose(self.is_idle, 0, math.prod(clipped)))

    def after(self, point: Point, number: Any) -> Point:
        """What follows `point`, the point of step `number`. The last point follows itself.

        So a pipeline may look past the end of its grid, and sees no further block to fetch there.
        """
        carry = number + 1 < self.length
        moving = [axis for axis, size in enumerate(self.sizes) if not is_known(size, 1)]
        following = list(point)
        for axis in reversed(moving):
            index = point[axis] + (
                int(carry) if isinstance(carry, bool) else carry.astype(np.int32)
            )
            if axis != moving[0]:
                carry = index == self.first[axis] + self.sizes[axis]
                index = _choose(carry, self.first[axis], index)
            following[axis] = index
        return tuple(following)

    def carried(self, point: Point) -> list[Any]:
        """`point` as a loop carries it, without the axes along which it cannot move."""
        pairs = zip(point, self.sizes)
        return [None if is_known(size, 1) else jnp.int32(i) for i, size in pairs]

    def resumed(self, carried: Sequence[Any]) -> Point:
        """The inverse of `carried`."""
        return tuple(first if i is None else i for i, first in zip(carried, self.first))

    @contextlib.contextmanager
    def at(self, point: Point) -> Iterator[Point]:
        """The scope for the user's code about `point`. It yields the point as int32s."""
        indices = tuple(map(jnp.int32, point))
        rebinds = self.rebinds_program_ids
        with inner_grid(indices, self.sizes) if rebinds else contextlib.nullcontext():
            yield indices

    def share(self, core: Any, cores: int, parallel_axes: Sequence[int]) -> Walk:
        """The part of a whole grid that one of several cores walks.

        One parallel axis is cut as evenly as it can be. With none, core 0 does all the work.
        """
        if not parallel_axes:
            return dataclasses.replace(self, is_idle=core != 0)
        axis = max(parallel_axes, key=lambda axis: _evenness(self.sizes[axis], cores))
        size, extra = divmod(self.sizes[axis], cores)
        start = core * size
        if not is_known(extra, 0):
            start, size = start + jnp.minimum(core, extra), size + (core < extra).astype(np.int32)
        return dataclasses.replace(
            self,
            first=_replaced(self.first, axis, start),
            sizes=_replaced(self.sizes, axis, size),
            shared_axis=axis,
            whole_sizes=self.sizes,
        )


def _evenness(size: Any, cores: int) -> float:
    """An axis that the cores divide is best, and then the longest that is known."""
    if not isinstance(size, int):
        return 1.5
    return size if size % cores else math.inf


def _choose(condition: Any, yes: Any, no: Any) -> Any:
    if isinstance(condition, bool):
        return yes if condition else no
    return lax.select(condition, jnp.int32(yes), jnp.int32(no))


def _replaced(point: Point, axis: int, index: Any) -> Point:
    return (*point[:axis], index, *point[axis + 1 :])
