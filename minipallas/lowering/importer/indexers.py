"""Turns the indexers and other transforms of a ref into one normalised index where it can."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from ...core import compat
from ...core.errors import IndexingError, OutOfBoundsError, OutOfScopeError
from ...core.language.refs import PadTransform, array_position
from ..analysis.integers import bounds_of, stays_inside
from ..ir import ConstantOp, RefIndexOp, RefType, Value
from ..ir.indexing import Access, Dim, Gather, Index, Point, Range
from .walker import Importer

Field = int | Value


@dataclasses.dataclass(frozen=True)
class Written:
    """An index that the user wrote as a Python int, and that must therefore be in bounds."""

    number: int


def resolve(
    importer: Importer, ref: Value, transforms: Sequence[Any], masked: bool = False
) -> Access:
    """The ref and index that `transforms` select. Static indices must fit unless `masked`."""
    if isinstance(ref.producer, RefIndexOp):
        access = ref.producer.access
    else:
        access = Access(ref, Index.whole(ref.shape))
    for transform in transforms:
        if isinstance(transform, compat.NDIndexer):
            inner = _Normaliser(importer, access, masked).index(transform)
            if importer.keeps_views and not masked and _may_leave_the_view(access, inner):
                access = Access(_as_own_ref(importer, access), inner)
            else:
                access = Access(access.ref, compose(importer, access.index, inner))
        else:
            view = _reinterpret(importer, as_ref(importer, access), transform)
            access = Access(view, Index.whole(view.shape))
    return access


def _as_own_ref(importer: Importer, access: Access) -> Value:
    """`as_ref`, behind a reshape that changes nothing, so that no index is merged with its own."""
    ref = as_ref(importer, access)
    return ref if ref is access.ref else importer.add("ref_reshape", [ref], [ref.type])[0]


def _may_leave_the_view(view: Access, index: Index) -> bool:
    """Whether `index` may select what is outside a slice of a ref."""
    outer, shape = view.index, view.index.shape
    if outer.has_arrays or outer.repeats or index.repeats or None in (*shape, *index.shape):
        return False
    return not all(map(stays_inside, index.dims, shape))


def select(importer: Importer, ref: Value, index: Index) -> Access:
    """The access to `ref[index]`, for an index that is normalised already."""
    outer = resolve(importer, ref, ())
    return Access(outer.ref, compose(importer, outer.index, index))


def as_ref(importer: Importer, access: Access) -> Value:
    """The selected part of a ref, as a ref."""
    if access.index.is_whole(access.ref.shape):
        return access.ref
    if access.index.repeats:
        raise IndexingError(
            ref=access.ref.root.name,
            problem="a view with a stride of 0 can only be loaded or stored",
            remedy="Take one position, and broadcast the loaded value.",
            location=importer.location,
        )
    operands, params = access.pack()
    view = RefType(access.index.shape, access.ref.dtype, access.ref.space)
    return importer.add("ref_index", operands, [view], params)[0]


def _reinterpret(importer: Importer, ref: Value, transform: Any) -> Value:
    names = {
        compat.ReshapeTransform: "ref_reshape",
        compat.BitcastTransform: "ref_bitcast",
        compat.TransposeTransform: "ref_transpose",
        PadTransform: "ref_pad",
    }
    if type(transform) not in names:
        feature = f"the ref transform {type(transform).__name__}"
        raise OutOfScopeError(feature=feature, location=importer.location)
    transform = _with_words_of_keys(transform, ref)
    result = transform.transform_type(compat.ShapedArray(ref.shape, ref.dtype))
    view = RefType(tuple(map(int, result.shape)), np.dtype(result.dtype), ref.space)
    params = {"permutation": transform.permutation} if hasattr(transform, "permutation") else {}
    if view == ref.type and not params:
        return ref
    return importer.add(names[type(transform)], [ref], [view], params)[0]


def _with_words_of_keys(transform: Any, ref: Value) -> Any:
    """A ref of PRNG keys has one more dimension here, which a reshape or a transpose keeps last."""
    if isinstance(transform, compat.ReshapeTransform) and math.prod(transform.shape) != ref.size:
        return dataclasses.replace(transform, shape=(*transform.shape, ref.shape[-1]))
    if isinstance(transform, compat.TransposeTransform) and len(transform.permutation) < ref.ndim:
        return dataclasses.replace(transform, permutation=(*transform.permutation, ref.ndim - 1))
    return transform


def _wrap_negative(index: Any, size: Any) -> Any:
    return lax.select(index < 0, index + size, index)


@dataclasses.dataclass(frozen=True)
class _Normaliser:
    """Normalises one indexer of the view `access`."""

    importer: Importer
    access: Access
    masked: bool

    def index(self, indexer: Any) -> Index:
        shape = self.access.index.shape
        dims = [self._dim(term, axis, shape[axis]) for axis, term in enumerate(indexer.indices)]
        dims += [Range(0, size) for size in shape[len(dims) :]]  # The words of PRNG keys.
        if not indexer.int_indexer_shape:
            return Index(tuple(dims))
        position = array_position([isinstance(dim, Range) for dim in dims])
        return Index(tuple(dims), tuple(indexer.int_indexer_shape), position)

    def _dim(self, term: Any, axis: int, size: int | None) -> Dim:
        if isinstance(term, compat.Slice):
            return self._range(term, axis, size)
        term = self._deferred(term)
        if isinstance(term, Written | int):
            number = term.number if isinstance(term, Written) else term
            self._require(size is None or -size <= number < size, f"index {number}", axis, size)
            return Point(number + size if size and -size <= number < 0 else number)
        source = term.producer
        if size is not None and term.ndim and isinstance(source, ConstantOp):
            for end in bounds_of(term):
                self._require(-size <= end < size, f"index {end}", axis, size)
        value = self._integer(term)
        if size is not None and bounds_of(value)[0] < 0:
            value = self.importer.apply(_wrap_negative, value, size)
        return Gather(value) if value.ndim else Point(_static_if_inside(value, 1, size))

    def _range(self, term: Any, axis: int, size: int | None) -> Range:
        start, length = (x.number if isinstance(x, Written) else x for x in (term.start, term.size))
        if isinstance(length, Value):
            length = self._integer(length)
        extent = (length - 1) * term.stride + 1 if isinstance(length, int) else 1
        if isinstance(length, Value) and isinstance(start, int) and start == size:
            start = self.importer.constant(start, np.int32)  # It is in bounds if it proves empty.
        if isinstance(start := self._deferred(start), Value):
            return Range(_static_if_inside(self._integer(start), extent, size), length, term.stride)
        if size is not None and extent > 0:
            count = term.size if isinstance(length, int) else "a computed size"
            what = f"the slice of {count} from {start}"
            if -size <= start <= -extent:
                start += size
            self._require(start >= 0 and start + extent <= size, what, axis, size)
        return Range(start, length, term.stride)

    def _deferred(self, term: Any) -> Any:
        """A written index as if it were computed, if bounds are left to run time."""
        number = term.number if isinstance(term, Written) else term
        if self.importer.defers_bounds and isinstance(number, int) and number >= 0:
            return self.importer.constant(number, np.int32)
        return term

    def _integer(self, value: Value) -> Value:
        huge = any(size is not None and size >= 2**31 for size in self.access.ref.shape)
        return self.importer.convert(value, np.int64 if huge else np.int32)

    def _require(self, inside: bool, what: str, axis: int, size: int | None) -> None:
        if not inside and not self.masked:
            raise OutOfBoundsError(
                access=what,
                ref=self.access.ref.root.name or "a scratch ref",
                detail=f"axis {axis} has size {size}",
                remedy="Refs are indexed within their block. To read past the end, use a mask.",
                location=self.importer.location,
            )


def _static_if_inside(value: Value, extent: int, size: int | None) -> Field:
    """A computed index that is out of bounds stays dynamic: its branch may never be taken."""
    number = value.constant
    inside = number is not None and size is not None and 0 <= number <= size - extent
    return int(number) if inside else value


def _offset(importer: Importer, outer: Range, position: Field) -> Field:
    """`outer.start + position * outer.stride`."""
    scaled = position
    if isinstance(position, int):
        scaled = position * outer.stride
    elif outer.stride != 1:
        scaled = importer.apply(lax.mul, position, outer.stride)
    if isinstance(outer.start, int) and isinstance(scaled, int):
        return outer.start + scaled
    if 0 in (outer.start, scaled):
        return outer.start or scaled
    return importer.apply(lax.add, outer.start, scaled)


def compose(importer: Importer, outer: Index, inner: Index) -> Index:
    """The one index that selects `ref[outer][inner]`."""
    if inner.is_whole(outer.shape):
        return outer
    if outer.has_arrays:
        return _compose_with_arrays(importer, outer, inner)
    remaining = iter(inner.dims)
    dims: list[Dim] = []
    for dim in outer.dims:
        if not isinstance(dim, Range):
            dims.append(dim)
        elif isinstance(picked := next(remaining), Range):
            start = _offset(importer, dim, picked.start)
            dims.append(Range(start, picked.size, dim.stride * picked.stride))
        elif isinstance(picked, Point):
            dims.append(Point(_offset(importer, dim, picked.index)))
        else:
            dims.append(Gather(_offset(importer, dim, picked.indices)))
    return Index(tuple(dims), inner.array_shape, inner.array_position)


def positions(index: Index) -> list[Any]:
    """For each dimension, the position that each element of the result has in it (JAX arrays)."""
    shape, found = index.shape, []
    for position, dim in enumerate(index.dims):
        if isinstance(dim, Range):
            steps = lax.broadcasted_iota(np.int32, shape, index.result_axis(position))
            found.append(dim.start + steps * dim.stride)
        elif isinstance(dim, Point):
            start = np.int32(dim.index) if isinstance(dim.index, int) else dim.index
            found.append(jnp.broadcast_to(start, shape))
        else:
            axes = range(index.array_position, index.array_position + len(index.array_shape))
            found.append(lax.broadcast_in_dim(dim.indices, shape, axes))
    return found


def _positions(*operands: Any, index: Index) -> list[Any]:
    return positions(index.fill(iter(operands)))


def as_arrays(importer: Importer, index: Index) -> Index:
    """An index of the same elements as `index`, with an array for every dimension."""
    static, operands = index.flatten()
    arrays = importer.call(_positions, *operands, index=static)
    return Index(tuple(map(Gather if index.shape else Point, arrays)), index.shape)


def _composed_positions(*operands: Any, outer: Index, inner: Index) -> list[Any]:
    remaining = iter(operands)
    first, second = outer.fill(remaining), inner.fill(remaining)
    picked = tuple(positions(second))
    return [array[picked] for array in positions(first)]


def _compose_with_arrays(importer: Importer, outer: Index, inner: Index) -> Index:
    (outer, first), (inner, second) = outer.flatten(), inner.flatten()
    arrays = importer.call(_composed_positions, *first, *second, outer=outer, inner=inner)
    return Index(tuple(map(Gather if inner.shape else Point, arrays)), inner.shape)
