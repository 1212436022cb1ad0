"""Views of refs. Each is a way from its own positions to those of its parent."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ...core import compat
from ...core.language.helpers import strides_from_shape
from ...lowering.expansions.numerics import signed_dtype
from ...lowering.guards import only_if
from ...lowering.ir import AccessOp, Op, RefBitcastOp, RefBlockOp, ViewOp
from ...lowering.ir import Value as IrValue
from ...lowering.ir.indexing import Access, Point
from .. import builder as b
from ..addressing import Located, Position, Ref, linear, pointer_as, window
from ..bindings import arith
from ..builder import Value
from ..module import Context
from .registry import any_dtype_emitter


def _view_emitter(name: str, **options: Any) -> Callable[[Callable[..., Ref]], Any]:
    """Registers a view that, of a ref in pieces, is the same view of each piece."""

    def register(emit: Callable[..., Ref]) -> Any:
        @functools.wraps(emit)
        def emit_each(context: Context, op: Op, ref: Ref, *rest: Any) -> Ref:
            if not ref.pieces:
                return emit(context, op, ref, *rest)
            pieces = tuple(emit(context, op, piece, *rest) for piece in ref.pieces)
            return dataclasses.replace(ref, pieces=pieces)

        return any_dtype_emitter(name, **options)(emit_each)

    return register


def _has_no_arrays(op: AccessOp, target: Any) -> str | None:
    reason = "a view made with an array of indices cannot be reshaped, transposed or bitcast"
    return only_if(not op.static_index.has_arrays, reason)


@_view_emitter("ref_index", guard=_has_no_arrays)
def _index_view(context: Context, op: AccessOp, *operands: Any) -> Ref:
    access = Access.unpack(operands, op.params)
    ref, dims = access.ref, access.index.dims
    sources: Sequence[Any] = op.access.index.dims

    def locate(positions: Sequence[Position]) -> Located:
        inner = iter(positions)
        return ref.locate(
            [
                ref.position(dim.index, source.index)
                if isinstance(dim, Point)
                else ref.position(dim.start, source.start) + next(inner) * source.stride  # type: ignore[union-attr]
                for dim, source in zip(dims, sources)
            ]
        )

    return ref.view(locate)


@_view_emitter("ref_block")
def _block_view(context: Context, op: RefBlockOp, array: Ref, *indices: Value) -> Ref:
    positions = list(map(array.position, indices, op.indices))
    shape, block = op.parent.shape, op.block
    return window(array.pointer, shape, array.packed, block, positions, array.index_dtype)


@_view_emitter("ref_transpose")
def _transposed_view(context: Context, op: Op, ref: Ref) -> Ref:
    inverse = np.argsort(op.params["permutation"])
    return ref.view(lambda positions: ref.locate([positions[axis] for axis in inverse]))


@_view_emitter("ref_reshape")
def _reshaped_view(context: Context, op: ViewOp, ref: Ref) -> Ref:
    shape = op.parent.shape

    def locate(positions: Sequence[Position]) -> Located:
        flat = linear(positions, op.result.shape).total(ref.index_dtype)
        digits = [
            arith.remui(arith.divui(flat, b.full_like(flat, stride)), b.full_like(flat, size))
            for size, stride in zip(shape, strides_from_shape(shape))
        ]
        return ref.locate([Position.of(x, (0, size - 1)) for x, size in zip(digits, shape)])

    return ref.view(locate)


@_view_emitter("ref_pad")
def _padded_view(context: Context, op: ViewOp, ref: Ref) -> Ref:
    def locate(positions: Sequence[Position]) -> Located:
        located = ref.locate(positions)
        masks = (x.inside(size, ref.index_dtype) for x, size in zip(positions, op.parent.shape))
        return Located(located.offset, (*located.masks, *masks))

    return ref.view(locate)


# A change of width is as on a TPU, where the narrow elements of adjacent rows share a word.


def is_in_pieces(ref: IrValue) -> bool:
    """Whether a view's elements are wider than those of a ref behind it."""
    casts = (view for view in ref.views if isinstance(view, RefBitcastOp))
    return any(view.result.dtype.itemsize > view.parent.dtype.itemsize for view in casts)


def _can_be_addressed(op: ViewOp, target: Any) -> str | None:
    old, new = (compat.itemsize_bits(value.dtype) for value in (*op.operands, op.result))
    if min(old, new) < 8:
        return "a view cannot change to or from a dtype of under 8 bits; bitcast the loaded value"
    reason = "a view that was made wider cannot be made narrower again; bitcast the first ref"
    return only_if(new >= old or not is_in_pieces(op.parent), reason)


@any_dtype_emitter("ref_bitcast", guard=_can_be_addressed)
def _bitcast_view(context: Context, op: ViewOp, ref: Ref) -> Ref:
    old, new = op.parent.dtype, op.result.dtype
    if new.itemsize > old.itemsize:
        count = new.itemsize // old.itemsize
        words = ref.pieces or [_pointing_to(ref, signed_dtype(old))]
        pieces = (_every_nth_row(word, first, count) for first in range(count) for word in words)
        return dataclasses.replace(ref, pieces=tuple(pieces))
    if new.itemsize < old.itemsize:
        ref = _split_rows(ref, old.itemsize // new.itemsize)
    return ref if ref.pieces else _pointing_to(ref, new)


def _pointing_to(ref: Ref, dtype: np.dtype) -> Ref:
    return dataclasses.replace(ref, pointer=pointer_as(ref.pointer, dtype))


def _every_nth_row(ref: Ref, first: int, count: int) -> Ref:
    def locate(positions: Sequence[Position]) -> Located:
        *outer, row, column = positions
        return ref.locate([*outer, row * count + Position.of(first), column])

    return ref.view(locate)


def _split_rows(ref: Ref, count: int) -> Ref:
    """A view whose offsets count the `count` parts of each of the elements of `ref`."""

    def locate(positions: Sequence[Position]) -> Located:
        *outer, row, column = positions
        total = row.total(ref.index_dtype)
        word = arith.shrsi(total, b.full_like(total, count.bit_length() - 1))
        part = arith.andi(total, b.full_like(total, count - 1))
        located = ref.locate([*outer, Position.of(word), column])
        return Located(located.offset * count + Position.of(part, (0, count - 1)), located.masks)

    return ref.view(locate)
