"""Arrays as recipes: nothing is computed until a loop asks for a vector. That fuses chains."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence

import numpy as np

from ...lowering.analysis.linear import Digit
from .access import Accessor
from .assembly import Code, Reg, truth
from .positions import Lanes, Position, every_position, lane_axis
from .windows import Memory, Window, edge

# A memory, and the window of which each element is read only for the array's element in its place.
Read = tuple[Memory, Window | None]
# Each division of a position multiplies the terms of the next, so it counts as this much depth.
_DIVISION_DEPTH = 20


@dataclasses.dataclass(frozen=True)
class Point:
    """Where a loop is. `known` holds what has been computed there, while no memory has changed."""

    position: Position
    lanes: Lanes = dataclasses.field(default_factory=Lanes)
    known: dict[tuple[Array, Position], Reg] = dataclasses.field(default_factory=dict)

    def moved(self, position: Sequence) -> Point:
        return Point(tuple(position), self.lanes, self.known)


@dataclasses.dataclass(frozen=True, eq=False)
class Array:
    """An array whose elements are computed where a loop asks for them.

    Attributes:
        recipe: emits its elements at a point. It gives a scalar if they are the same in all lanes.
        cost: about how many instructions that takes, other than plain loads.
        depth: how deeply recipes nest in it.
        window: where it lies, if it is nothing but a view of memory.
        fast_axis: the axis along which it is quick to read, if that is not the usual one.
        edges: the positions along the lanes at which a mask in it is known to change.
        locate: gives the addresses that it reads at a position. Only prefetches rest on them.
    """

    shape: tuple[int, ...]
    dtype: np.dtype
    recipe: Callable[[Point], Reg]
    reads: frozenset[Read] = frozenset()
    cost: int = 0
    depth: int = 0
    window: Window | None = None
    fast_axis: int | None = None
    edges: frozenset[int] = frozenset()
    locate: Callable[[Position], Sequence[Window]] = lambda position: ()

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @functools.cached_property
    def memories(self) -> frozenset[Memory]:
        return frozenset(memory for memory, _ in self.reads)

    @property
    def windows(self) -> list[Window]:
        """The windows that the array reads element by element."""
        return [window for _, window in self.reads if window]

    def edge(self, *others: Window) -> int | None:
        """Where loops over the lanes are best cut: at a mask, or at the end of some memory."""
        ends = {*self.edges, edge([*others, *self.windows])} - {None}
        return min(ends, default=None)  # type: ignore[type-var]

    def at(self, point: Point) -> Reg:
        key = self, point.position
        if key not in point.known:
            point.known[key] = self.recipe(point)
        return point.known[key]


def filled(shape: Sequence[int], dtype: np.dtype, scalar: Reg) -> Array:
    return Array(tuple(shape), dtype, lambda point: scalar)


def stored(accessor: Accessor, window: Window) -> Array:
    def recipe(point: Point) -> Reg:
        return accessor.read(window, point.position, point.lanes)

    axis, strides = lane_axis(window.shape), window.strides
    is_in_rows = strides is None or axis is None or strides[axis] in (0, window.dtype.itemsize)
    fast_axis = None
    if strides and not is_in_rows and window.dtype.itemsize in strides:
        fast_axis = strides.index(window.dtype.itemsize)
    cost = (0 if is_in_rows else 8) + len(window.limits) + len(window.offsets) - 1
    reads = frozenset([(window.memory, window)])
    array = Array(window.shape, window.dtype, recipe, reads, cost, 1, window, fast_axis)
    return dataclasses.replace(array, locate=lambda at: [window.view(accessor.positions, (), at)])


def mapped(
    function: Callable[..., Reg], dtype: np.dtype, operands: Sequence[Array], cost: int = 1
) -> Array:
    """`function` of the operands' elements at each position."""

    def recipe(point: Point) -> Reg:
        return function(*[operand.at(point) for operand in operands])

    return Array(
        operands[0].shape,
        dtype,
        recipe,
        frozenset().union(*(operand.reads for operand in operands)),
        cost + sum(operand.cost for operand in set(operands)),
        1 + max(operand.depth for operand in operands),
        edges=frozenset().union(*(operand.edges for operand in operands)),
        locate=max(operands, key=lambda operand: len(operand.reads)).locate,
    )


def chosen(code: Code, which: Array, if_true: Array, if_false: Array) -> Array:
    """A selection. Where `which` is known, only the array that it chooses is computed."""

    def recipe(point: Point) -> Reg:
        condition = which.at(point)
        if condition in (truth(True), truth(False)):
            return (if_true if condition == truth(True) else if_false).at(point)
        return code.select(condition, if_true.at(point), if_false.at(point))

    every_case = mapped(code.select, if_true.dtype, [which, if_true, if_false])
    return dataclasses.replace(every_case, recipe=recipe)


def derived(
    shape: Sequence[int],
    dtype: np.dtype,
    recipe: Callable[[Point], Reg],
    sources: Sequence[Array],
    cost: int = 0,
) -> Array:
    """An array whose recipe asks for its `sources` at positions of its own choice."""
    return Array(
        tuple(shape),
        dtype,
        recipe,
        frozenset((memory, None) for source in sources for memory in source.memories),
        cost + sum(source.cost for source in sources),
        1 + max(source.depth for source in sources),
    )


def moved(
    accessor: Accessor, x: Array, shape: Sequence[int], source: Callable[[Position], Sequence]
) -> Array:
    """The array of `shape` whose element at a position is that of `x` at `source(position)`."""
    position = every_position(shape)
    where = tuple(source(position))
    divides = any(isinstance(a, Digit) and a.per_element for form in where for a in form.terms)
    depth = x.depth + (_DIVISION_DEPTH if divides else 1)
    if x.window is not None:
        window = x.window.view(accessor.positions, shape, where)
        view = stored(accessor, window)
        return view if window.strides is not None else dataclasses.replace(view, depth=depth)
    result = derived(shape, x.dtype, lambda at: x.at(at.moved(source(at.position))), [x])
    own_axis, new_axis = lane_axis(x.shape), lane_axis(shape)
    keeps_lanes = None not in (own_axis, new_axis) and where[own_axis] == position[new_axis]  # type: ignore[index]
    result = dataclasses.replace(
        result,
        depth=depth,
        edges=x.edges if keeps_lanes else frozenset(),
        locate=lambda at: x.locate(tuple(source(at))),
    )
    fast = lane_axis(x.shape) if x.fast_axis is None else x.fast_axis
    atoms = () if fast is None or not x.reads else where[fast].terms
    own = [axis for axis, form in enumerate(position) if form.atom in atoms]
    axis = lane_axis(shape)
    is_repeated = axis is None or all(position[axis].atom not in form.terms for form in where)
    if len(own) == 1 and own[0] != axis and not is_repeated:
        return dataclasses.replace(result, fast_axis=own[0])
    return result


def transposed(accessor: Accessor, x: Array, permutation: Sequence[int]) -> Array:
    inverse = np.argsort(permutation).tolist()
    shape = [x.shape[axis] for axis in permutation]
    return moved(accessor, x, shape, lambda position: [position[axis] for axis in inverse])
