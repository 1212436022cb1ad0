"""Refs. A view is a window, and a load is a recipe that reads through one."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ....lowering.analysis.accesses import may_repeat
from ....lowering.analysis.linear import Linear
from ....lowering.guards import when
from ....lowering.ir import (
    AccessOp,
    AtomicCasOp,
    IndexedOp,
    Op,
    RefBitcastOp,
    RefIndexOp,
    RefTransposeOp,
    ViewOp,
)
from ....lowering.ir.indexing import Access, Gather, Range
from ....lowering.target import Target
from ..arrays import Array, Point, chosen, derived, filled
from ..assembly import Code, Reg
from ..capabilities import FLOATS, INTEGERS, NIBBLES
from ..elements import literal
from ..emitter import Emitter
from ..positions import Position, every_position, lane_axis
from ..windows import Window
from .arithmetic import combine
from .registry import emits


class _Selection:
    """What an op selects of its ref."""

    def __init__(self, context: Emitter, op: IndexedOp, ref: Window, writes: bool = False) -> None:
        self._context, self._ref, self.index = context, ref, op.access.index
        self._starts: dict[int, Linear] = {}
        self.arrays: dict[int, Array] = {}
        for axis, (dim, size) in enumerate(zip(self.index.dims, ref.shape)):
            if isinstance(dim, Gather):
                array = context.array(dim.indices)
                self.arrays[axis] = context.apart_from(ref.memory, array) if writes else array
            elif isinstance(dim.start, int):
                self._starts[axis] = Linear(dim.start)
            else:
                useful = -dim.extent, size
                self._starts[axis] = context.index(dim.start, context.array(dim.start), useful)

    def in_ref(self, point: Point) -> Position:
        """The position in the ref of the element at `point`."""
        index, found = self.index, []
        own = point.moved(point.position[index.array_position :][: len(index.array_shape)])
        for axis, dim in enumerate(index.dims):
            if isinstance(dim, Gather):
                useful = -1, self._ref.shape[axis]
                found.append(self._context.index(dim.indices, self.arrays[axis], useful, own))
            elif isinstance(dim, Range):
                step = point.position[index.result_axis(axis)] * dim.stride
                found.append(self._starts[axis] + step)
            else:
                found.append(self._starts[axis])
        return tuple(found)

    def window(self, shape: Sequence[int]) -> Window:
        """The selected part of the ref. The index must have no arrays."""
        source = self.in_ref(Point(every_position(shape)))
        return self._ref.view(self._context.positions, shape, source)


@emits("alloc")
def allocate(context: Emitter, op: Op) -> Window:
    ref = op.result
    window = context.temporary(ref.shape, ref.dtype, is_ref=True)
    if ref.space == "semaphore":
        context.clear(window)
    return window


# Views


def _is_plain_view(op: ViewOp, target: Target) -> str | None:
    ref = op.parent
    if None in ref.shape:
        return "it views a slice of computed size"
    if isinstance(op, RefIndexOp) and op.access.index.has_arrays:
        return "it views a ref through an index array"
    if isinstance(op, RefBitcastOp):
        is_wider = any(x.result.dtype.itemsize > x.parent.dtype.itemsize for x in ref.views)
        if is_wider or not NIBBLES.isdisjoint((ref.dtype, op.result.dtype)):
            return "it repacks 4-bit elements, or words that are packed already"
    return None


@emits("ref_index", guard=_is_plain_view)
def index_view(context: Emitter, op: RefIndexOp, ref: Window, *_: Array) -> Window:
    """Only a copy uses a view of a computed size, and its lowering goes straight to the parent."""
    return _Selection(context, op, ref).window(op.result.shape)


@emits("ref_reshape", guard=_is_plain_view)
def reshape_view(context: Emitter, op: Op, ref: Window) -> Window:
    return ref.reshaped(context.positions, op.result.shape)


@emits("ref_bitcast", guard=_is_plain_view)
def bitcast_view(context: Emitter, op: Op, ref: Window) -> Window:
    return ref.repacked(context.positions, op.result.shape, op.result.dtype)


@emits("ref_pad", guard=_is_plain_view)
def padded_view(context: Emitter, op: Op, ref: Window) -> Window:
    return ref.view(context.positions, op.result.shape, every_position(op.result.shape))


@emits("ref_transpose", guard=_is_plain_view)
def transposed_view(context: Emitter, op: RefTransposeOp, ref: Window) -> Window:
    source = dict(zip(op.permutation, every_position(op.result.shape)))
    return ref.view(context.positions, op.result.shape, tuple(x for _, x in sorted(source.items())))


# Accesses

_is_static = when(lambda op: None not in op.ref.shape)


@emits("load", guard=_is_static)
def load(context: Emitter, op: AccessOp, *operands: Any) -> Array:
    access, shape = Access.unpack(operands, op.params), op.result.shape
    selection = _Selection(context, op, access.ref)
    if selection.arrays:

        def recipe(point: Point) -> Reg:
            return context.accessor.read(access.ref, selection.in_ref(point), point.lanes)

        sources = [context.load(access.ref), *selection.arrays.values()]
        value = derived(shape, op.result.dtype, recipe, sources, cost=2)
    else:
        value = context.load(selection.window(shape))
    if access.other is None:
        return value
    return chosen(context.code, access.mask, value, access.other)


@emits("store", guard=_is_static)
def store(context: Emitter, op: AccessOp, *operands: Any) -> None:
    access = Access.unpack(operands, op.params)
    selection, positions = _Selection(context, op, access.ref, writes=True), context.positions
    shape = selection.index.shape
    if not selection.arrays:
        return context.assign(selection.window(shape), access.values[0], access.mask)
    value, mask = (
        x and context.apart_from(access.ref.memory, x) for x in (*access.values, access.mask)
    )
    with context.code.nest():
        for position, lanes in positions.vectors(shape, positions.width_for(shape)):
            point = Point(position, lanes)
            place = selection.in_ref(point)
            context.accessor.write(
                access.ref, place, lanes, value.at(point), mask.at(point) if mask else None
            )


def _can_update(op: AccessOp, target: Target) -> str | None:
    is_exchange = isinstance(op, AtomicCasOp) or op.params.get("kind") == "xchg"
    if is_exchange or op.ref.dtype in INTEGERS | FLOATS:
        return _is_static(op, target)
    return f"it cannot update {op.ref.dtype} in place"


@emits("addupdate", "atomic", "atomic_cas", guard=_can_update)
def update(context: Emitter, op: AccessOp, *operands: Any) -> Array | None:
    """Updates memory that the schedule gives to one thread at a time, so nothing need be atomic."""
    access = Access.unpack(operands, op.params)
    accessor, positions = context.accessor, context.positions
    selection, ref = _Selection(context, op, access.ref, writes=True), access.ref
    shape = selection.index.shape
    *values, mask = (x and context.apart_from(ref.memory, x) for x in (*access.values, access.mask))
    is_read = op.results and context.usage.is_used(op.result)
    olds = context.temporary(shape, ref.dtype) if is_read else None
    first = selection.index.array_position
    has_gathered_lanes = lane_axis(shape) in range(first, first + len(selection.index.array_shape))
    # The elements go one by one if two lanes of a vector may be the same element.
    one_by_one = has_gathered_lanes and may_repeat(context.forms, op.access)
    width = 1 if one_by_one else positions.width_for(shape)
    with context.code.nest():
        for position, lanes in positions.vectors(shape, width):
            point = Point(position, lanes)
            place = selection.in_ref(point)
            old = accessor.read(ref, place, lanes)
            new = _updated(context.code, op, old, *(x.at(point) for x in values))
            accessor.write(ref, place, lanes, new, mask.at(point) if mask else None)
            if olds:
                accessor.write(olds, position, lanes, old)
    if not op.results:
        return None
    return context.load(olds) if olds else filled(shape, ref.dtype, literal(0, ref.dtype))


def _updated(code: Code, op: AccessOp, old: Reg, *values: Reg) -> Reg:
    dtype = op.ref.dtype
    if isinstance(op, AtomicCasOp):
        kind = "i1" if dtype == np.bool_ else f"i{8 * dtype.itemsize}"
        is_expected = code.binary(
            "icmp eq", *(code.cast("bitcast", x, kind) for x in (old, values[0]))
        )
        return code.select(is_expected, values[1], old)
    name = op.params.get("kind", "add")
    return values[0] if name == "xchg" else combine(code, name, dtype, old, values[0])
