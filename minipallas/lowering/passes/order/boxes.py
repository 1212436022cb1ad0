"""Computes, in the kernel, which part of an array a block or an access covers."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeGuard

import jax.numpy as jnp
import numpy as np
from jax import lax

from ...importer import Importer
from ...ir import RefIndexOp, Value, ViewOp
from ...ir.indexing import Index, Point, Range

# Stands for the size of a dimension that is computed in the kernel.
UNBOUNDED = 2**30


class Side(NamedTuple):
    """The positions that a box covers in one dimension. Both fields are int32 scalars."""

    start: Value
    size: Value


Box = Sequence[Side]


def side(builder: Importer, start: Value | int, size: Value | int) -> Side:
    def as_int32(x: Value | int) -> Value:
        return builder.constant(x, np.int32) if isinstance(x, int) else builder.convert(x, np.int32)

    return Side(as_int32(start), as_int32(size))


def flat(box: Box) -> list[Value]:
    return [value for each in box for value in each]


def whole_box(builder: Importer, ref: Value) -> Box:
    return [side(builder, 0, UNBOUNDED if size is None else size) for size in ref.shape]


def selected_box(builder: Importer, ref: Value, index: Index) -> Box:
    """A box of `ref` around what `index` selects. Strides and arrays of indices widen it."""
    box = list(whole_box(builder, ref))
    for axis, dim in enumerate(index.dims):
        if isinstance(dim, Point):
            box[axis] = side(builder, dim.start, 1)
        elif isinstance(dim, Range):
            box[axis] = side(builder, dim.start, dim.size if dim.stride == 1 else dim.extent)
    return box


def in_root(builder: Importer, view: Value, box: Box) -> Box:
    """A box of `view` as a box of its root, which holds at least the same elements."""
    for op in view.views:
        if not _is_a_slice(op):
            box = whole_box(builder, op.parent)
            continue
        own = iter(box)
        box = [
            within(builder, dim.start, next(own))
            if isinstance(dim, Range)
            else side(builder, dim.start, 1)
            for dim in op.access.index.dims
        ]
    return box


def in_view(builder: Importer, view: Value, box: Box) -> Box:
    """The inverse of `in_root`. The result may overhang the view, and is empty if it misses it."""
    for op in reversed(view.views):
        if not _is_a_slice(op):
            box = whole_box(builder, op.result)
            continue
        kept, points = [], []
        for dim, own in zip(op.access.index.dims, box):
            start = builder.apply(lax.sub, own.start, side(builder, dim.start, 1).start)
            if isinstance(dim, Range):
                kept.append(Side(start, own.size))
            else:
                points.append(Side(start, own.size))
        box = [Side(x.start, builder.apply(_if_all_hold_0, x.size, *flat(points))) for x in kept]
    return box


def within(builder: Importer, offset: Value | int, inner: Side) -> Side:
    start = builder.apply(lax.add, side(builder, offset, 1).start, inner.start)
    return Side(start, inner.size)


def overlap(first: Sequence[Any], second: Sequence[Any]) -> Any:
    """In traced code: whether two boxes share an element. Each is given as `flat` gives it."""
    sides = zip(first[::2], first[1::2], second[::2], second[1::2])
    shared = (jnp.maximum(a, b) < jnp.minimum(a + m, b + n) for a, m, b, n in sides)
    return functools.reduce(jnp.logical_and, shared, jnp.bool_(True))


def _is_a_slice(op: ViewOp) -> TypeGuard[RefIndexOp]:
    return isinstance(op, RefIndexOp) and all(
        isinstance(dim, Point) or (isinstance(dim, Range) and dim.stride == 1)
        for dim in op.static_index.dims
    )


def _if_all_hold_0(size: Any, *box: Any) -> Any:
    return jnp.where(overlap(box, [0, 1] * (len(box) // 2)), size, 0)
