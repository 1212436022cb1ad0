"""A kernel's position in its grid."""

from __future__ import annotations

import contextlib
import dataclasses
import operator
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NoReturn

import jax
import numpy as np

from .. import compat
from ..errors import ArgumentError
from .effects import kernel_primitive, outside_kernel


@dataclasses.dataclass(frozen=True)
class GridAxis:
    """One axis of a grid.

    Attributes:
        size: None if it is an operand of the call.
        batched: whether `vmap` added it. Such axes come first, and the kernel's code does not
            count them.
        independent: in a grid that a transformation made, whether that has proved the axis's
            steps independent. It stands in place of any declaration.
    """

    size: int | None
    name: Hashable | None = None
    batched: bool = False
    independent: bool | None = None


# In jit's cache key, because a jitted helper may have `num_programs` built into its trace.
_grid_sizes = jax.make_user_context(None)


@dataclasses.dataclass(frozen=True)
class _DynamicSize:
    """What JAX is told for the size of a dynamic axis. It needs an int, so any use is an error."""

    name: Hashable
    position: int

    def _refuse(self, *_: Any) -> NoReturn:
        raise ArgumentError(
            function="axis_size",
            argument=f"the grid axis {self.name!r}",
            problem="has a dynamic size, which lax.axis_size and lax.psum cannot give",
            remedy=f"Use pl.num_programs({self.position}).",
        )

    __index__ = __int__ = __bool__ = __mul__ = __rmul__ = _refuse


def named_axes(grid: tuple[GridAxis, ...]) -> list[tuple[Hashable, Any]]:
    """The names and sizes for JAX's environment of axes."""
    return [
        (axis.name, _DynamicSize(axis.name, position) if axis.size is None else axis.size)
        for position, axis in enumerate(axis for axis in grid if not axis.batched)
        if axis.name is not None
    ]


@contextlib.contextmanager
def tracing_grid(grid: tuple[GridAxis, ...]) -> Iterator[None]:
    """The scope in which a kernel or an index map is traced."""
    sizes = tuple(axis.size for axis in grid if not axis.batched)
    with _grid_sizes(sizes), compat.extend_axis_env(named_axes(grid)):
        yield


def is_in_a_kernel() -> bool:
    """Whether a kernel or an index map is being traced."""
    return _grid_sizes.value is not None


def is_axis_name(name: Hashable) -> bool:
    """Whether the grid, or anything around the kernel, has an axis called `name`."""
    try:
        jax.lax.axis_size(name)
    except NameError:
        return False
    return True


_enter_grid, _leave_grid = kernel_primitive("enter_grid"), kernel_primitive("leave_grid")


@contextlib.contextmanager
def inner_grid(indices: Sequence[Any], sizes: Sequence[Any]) -> Iterator[None]:
    """A scope in which `program_id` and `num_programs` give these, in place of the call's."""
    _enter_grid([*indices, *(jax.numpy.int32(size) for size in sizes)])
    with _grid_sizes(tuple(size if isinstance(size, int) else None for size in sizes)):
        yield
    _leave_grid([])


def _axis_primitive(name: str) -> Any:
    primitive = compat.own_primitive(name)
    primitive.def_abstract_eval(lambda axis: compat.ShapedArray((), np.int32))
    return primitive


_program_id_p = _axis_primitive("program_id")
_num_programs_p = _axis_primitive("num_programs")


def _checked_axis(function: str, axis: int) -> int:
    sizes = _grid_sizes.value
    if sizes is None:
        outside_kernel(function)()
    if not -len(sizes) <= operator.index(axis) < len(sizes):
        raise ArgumentError(
            function=function,
            argument="axis",
            problem=f"is {axis}, but the grid has {len(sizes)} axes",
            remedy="Give pallas_call a grid with that axis.",
        )
    return operator.index(axis) % len(sizes)


def program_id(axis: int) -> Any:
    """This program's index along `axis` of the grid, as an int32."""
    return _program_id_p.bind(axis=_checked_axis("program_id", axis))


def num_programs(axis: int) -> Any:
    """The size of `axis` of the grid: an int, or an int32 if the bound is dynamic."""
    axis = _checked_axis("num_programs", axis)
    size = _grid_sizes.value[axis]
    return _num_programs_p.bind(axis=axis) if size is None else size
