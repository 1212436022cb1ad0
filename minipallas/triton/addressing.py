"""From refs and indices to pointers and masks."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..core.language.helpers import strides_from_shape
from ..core.language.specs import BlockDim, Blocked, Element, Squeezed
from ..lowering.analysis.integers import bounds_of
from ..lowering.ir.indexing import Gather, Index, Point
from . import builder as b
from . import dialect as tt
from .bindings import arith

# The least and the greatest, which may be infinite.
Bounds = tuple[float, float]


@dataclasses.dataclass(frozen=True)
class Position:
    """For each element of an access, the integer `constant + scalar + tensor`.

    The parts stay apart, and `tensor` keeps size 1 along the axes on which it does not vary, so
    that little arithmetic is done at the access's full shape.
    """

    constant: int = 0
    scalar: b.Value | None = None
    tensor: b.Value | None = None
    bounds: Bounds = (0, 0)

    @classmethod
    def of(cls, value: b.Value | int, bounds: Bounds = (-math.inf, math.inf)) -> Position:
        if isinstance(value, int):
            return cls(value, bounds=(value, value))
        return cls(0, None, value, bounds) if b.shape_of(value) else cls(0, value, None, bounds)

    def __add__(self, other: Position) -> Position:
        return Position(
            self.constant + other.constant,
            b.broadcasting(arith.addi, self.scalar, other.scalar),
            b.broadcasting(arith.addi, self.tensor, other.tensor),
            (self.bounds[0] + other.bounds[0], self.bounds[1] + other.bounds[1]),
        )

    def __mul__(self, factor: int) -> Position:
        """`factor` is not negative."""
        if factor in (0, 1):
            return self if factor else Position()
        scalar, tensor = (
            None if part is None else arith.muli(part, b.full_like(part, factor))
            for part in (self.scalar, self.tensor)
        )
        low, high = self.bounds
        return Position(self.constant * factor, scalar, tensor, (low * factor, high * factor))

    def uniform(self, dtype: np.dtype) -> b.Value | None:
        """The part that all elements share, or None if it is zero."""
        constant = b.constant(self.constant, dtype) if self.constant else None
        return b.broadcasting(arith.addi, self.scalar, constant)

    def total(self, dtype: np.dtype) -> b.Value:
        total = b.broadcasting(arith.addi, self.uniform(dtype), self.tensor)
        return b.constant(0, dtype) if total is None else total

    def inside(self, size: int, dtype: np.dtype) -> b.Value | None:
        """The mask of positions from 0 to `size - 1`, or None if that is all of them."""
        if self.bounds[0] >= 0 and self.bounds[1] < size:
            return None
        return b.compare("ult", self.total(dtype), size)


def linear(positions: Sequence[Position], shape: Sequence[int]) -> Position:
    terms = (position * stride for position, stride in zip(positions, strides_from_shape(shape)))
    return sum(terms, Position())


@dataclasses.dataclass(frozen=True)
class Located:
    """The offsets of an access in its array, and masks (None if needless) that keep it there."""

    offset: Position
    masks: tuple[b.Value | None, ...] = ()


@dataclasses.dataclass(frozen=True)
class Ref:
    """A ref while its kernel is emitted.

    Attributes:
        index_dtype: int64 only where the array is too large for int32 offsets.
        locate: takes a position for each of the ref's dimensions.
        packed: whether two 4-bit elements share each byte.
        as_bytes: for a packed ref whose rows start on bytes, the ref of those bytes.
        pieces: if each element is made of several narrower ones, a ref for each, the lowest first.
    """

    pointer: b.Value
    index_dtype: np.dtype
    locate: Callable[[Sequence[Position]], Located]
    packed: bool = False
    as_bytes: Ref | None = None
    pieces: tuple[Ref, ...] = ()

    def view(self, locate: Callable[[Sequence[Position]], Located]) -> Ref:
        return dataclasses.replace(self, locate=locate, as_bytes=None)

    def position(self, field: Any, source: Any) -> Position:
        """A field of an index, given as it was emitted and as it is in the IR."""
        return position_of(field, source, self.index_dtype)

    def positions(self, index: Index, source: Index) -> list[Position]:
        """Where each element of an access is in each of the ref's dimensions."""
        rank, found = len(index.shape), []
        for number, (dim, known) in enumerate(zip(index.dims, source.dims)):
            assert type(dim) is type(known)
            if isinstance(dim, Point):
                found.append(self.position(dim.index, known.index))  # type: ignore[union-attr]
            elif isinstance(dim, Gather):
                indices = b.along(dim.indices, rank, index.array_position)
                found.append(self.position(indices, known.indices))  # type: ignore[union-attr]
            else:
                start = self.position(dim.start, known.start)  # type: ignore[union-attr]
                steps = b.resize_integer(b.arange(dim.size), self.index_dtype, signed=True)
                steps = b.along(steps, rank, index.result_axis(number))
                found.append(start + Position.of(steps, (0, dim.size - 1)) * dim.stride)
        return found

    def pointers(self, offset: Position, shape: Sequence[int]) -> b.Value:
        pointer = self.pointer
        if (uniform := offset.uniform(self.index_dtype)) is not None:
            pointer = tt.addptr(pointer, uniform)
        pointer = b.broadcast(pointer, shape)
        if offset.tensor is None:
            return pointer
        return tt.addptr(pointer, b.broadcast(offset.tensor, shape))


def position_of(emitted: Any, source: Any, dtype: np.dtype) -> Position:
    if isinstance(source, int):
        return Position.of(source)
    if source.constant is not None:
        return Position.of(int(source.constant))
    return Position.of(b.resize_integer(emitted, dtype, signed=True), bounds_of(source))


@dataclasses.dataclass(frozen=True)
class Extent:
    """How a block lies along one dimension of its array."""

    size: int
    start: Position
    squeezed: bool = False
    may_overhang: bool = False


def block_ref(pointer: b.Value, extents: Sequence[Extent], index_dtype: np.dtype) -> Ref:
    def locate(positions: Sequence[Position]) -> Located:
        inner = iter(positions)
        places = [x.start if x.squeezed else x.start + next(inner) for x in extents]
        masks = (
            place.inside(extent.size, index_dtype)
            for place, extent in zip(places, extents)
            if extent.may_overhang
        )
        return Located(linear(places, [extent.size for extent in extents]), tuple(masks))

    return Ref(pointer, index_dtype, locate)


def window(
    pointer: b.Value,
    shape: Sequence[int],
    packed: bool,
    block: Sequence[BlockDim],
    indices: Sequence[Position],
    index_dtype: np.dtype,
) -> Ref:
    """The block of an array that an index map chooses."""
    extents = list(map(_extent, block, shape, indices))
    ref = block_ref(pointer, extents, index_dtype)
    if not packed:
        return ref
    as_bytes, last = None, block[-1] if block else None
    if isinstance(last, Blocked) and last.block_size % 2 == shape[-1] % 2 == 0:
        halved = _extent(Blocked(last.block_size // 2), shape[-1] // 2, indices[-1])
        as_bytes = block_ref(pointer, [*extents[:-1], halved], index_dtype)
    return dataclasses.replace(ref, packed=True, as_bytes=as_bytes)


def _extent(dim: Any, size: int, index: Position) -> Extent:
    if isinstance(dim, Element):
        return Extent(size, index + Position.of(-dim.padding[0]), may_overhang=True)
    may_overhang = size < dim.block_size or size % max(dim.block_size, 1) != 0
    return Extent(size, index * dim.block_size, isinstance(dim, Squeezed), may_overhang)


def pointer_type(dtype: np.dtype) -> Any:
    """A pointer to global memory, where a bool takes a byte."""
    return tt.pointer_to(b.element_type(b.INT8 if dtype == b.BOOL else dtype))


def pointer_as(pointer: b.Value, dtype: np.dtype) -> b.Value:
    type_ = b.shaped(pointer_type(dtype), b.shape_of(pointer))
    return pointer if type_ == pointer.type else tt.bitcast(type_, pointer)
