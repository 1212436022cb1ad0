"""Which axes of an op's operands become which of its results', for these very shapes.

An op's definition promises only what holds for any slice. Here the shapes stay as they are, so more
axes can be followed.
"""

from __future__ import annotations

import math

from ....lowering.ir import AccessOp, ForeignOp, GatherOp, Op, ReshapeOp, SliceOp, Value, WindowOp
from ....lowering.ir.indexing import Range
from ..custom import LENIENT_GATE, is_custom
from .conditions import Axes

# How many of its first operand's last axes each of these mixes. The others lead in all its arrays.
_ON_MATRICES = "cholesky eig eigh geqp3 geqrf hessenberg householder_product lu qr schur svd"
_OWN_AXES = dict.fromkeys([*_ON_MATRICES.split(), "triangular_solve", "tridiagonal"], 2)
_OWN_AXES["lu_pivots_to_permutation"] = 1


def followed_axes(op: Op) -> list[Axes]:
    """For each operand, the axes along which position `i` decides only position `i` of a result."""
    if isinstance(op, ReshapeOp):
        places = {key: axis for axis, key in enumerate(_strides_and_sizes(op.result))}
        return [[places.get(key) for key in _strides_and_sizes(op.operand)]]
    if isinstance(op, SliceOp | WindowOp):
        window = op.window_shape if isinstance(op, WindowOp) else op.result.shape
        whole = [a if n == op.operand.shape[a] else None for a, n in enumerate(window)]
        return [whole[: operand.ndim] for operand in op.operands]
    if isinstance(op, GatherOp):
        return _of_gather(op)
    if is_custom(op, LENIENT_GATE):
        return [range(op.result.ndim)] * len(op.operands)
    if (batch := _batch_rank(op)) is not None:
        return [[a if a < batch else None for a in range(x.ndim)] for x in op.operands]
    return list(op.dimensions.follows)


def inverse(places: Axes, rank: int) -> Axes:
    """The inverse of `places`: for each axis of a result of this rank, that of the operand."""
    found = {place: axis for axis, place in enumerate(places)}
    return [found.get(axis) for axis in range(rank)]


def _strides_and_sizes(value: Value) -> list[tuple[int, int] | object]:
    """An axis of size 1 gets a key that equals no other."""
    sizes = enumerate(value.shape)
    return [(math.prod(value.shape[a + 1 :]), n) if n > 1 else object() for a, n in sizes]


def _of_gather(op: GatherOp) -> list[Axes]:
    numbers, sizes = op.params["dimension_numbers"], op.params["slice_sizes"]
    batch = [axis for axis in range(op.result.ndim) if axis not in numbers.offset_dims]
    dropped = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
    sliced = [axis for axis in range(op.operand.ndim) if axis not in dropped]
    places = {x: y for x, y in zip(sliced, numbers.offset_dims) if sizes[x] == op.operand.shape[x]}
    for own, of_indices in zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims):
        places[own] = batch[of_indices]
    return [[places.get(axis) for axis in range(op.operand.ndim)], [*batch, None]]


def _batch_rank(op: Op) -> int | None:
    if not isinstance(op, ForeignOp) or not op.operands:
        return None
    if "fft_lengths" in op.params:
        return op.operand.ndim - len(op.params["fft_lengths"])
    return op.operand.ndim - _OWN_AXES[op.name] if op.name in _OWN_AXES else None


def whole_axes(op: AccessOp) -> Axes:
    """For each dimension of the memory that an access takes whole, the axis that this gives."""
    root, index = op.ref.root, op.static_index
    if op.ref is not root:
        return [None] * root.ndim
    dims = enumerate(zip(index.dims, root.shape))
    return [index.result_axis(n) if dim == Range(0, size) else None for n, (dim, size) in dims]
