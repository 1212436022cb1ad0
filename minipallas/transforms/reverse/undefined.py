"""Gives a value to what a kernel may load and never use: padding, and what is past a mask or ref.

A backward pass computes with those too, and must not choose a branch or an index by something
undefined. So they become zeros, and the loads that may find them are marked for `guards.py`.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

from jax import lax

from ...core.language.specs import Element
from ...lowering.analysis.accesses import axes_that_may_leave, view_may_leave
from ...lowering.analysis.footprints import Footprints
from ...lowering.importer.indexers import positions
from ...lowering.ir import ArrayType, Buffer, Kernel, LoadOp, Op, RefPadOp, Value
from ...lowering.ir.indexing import Access, Index, Point
from ...lowering.passes.views import inside_views
from ...lowering.rewriter import Rewriter
from ..export import BY_DMA
from .custom import is_custom
from .flow import FINDS_UNDEFINED, Flow
from .refusals import refusal

# The elements to add before and after an array, in each dimension.
Padding = tuple[tuple[int, int], ...]


class Filled(NamedTuple):
    """`kernel` takes and gives arrays that are padded so, by the position of their buffers."""

    kernel: Kernel
    paddings: dict[int, Padding]


def fill_undefined(kernel: Kernel) -> Filled:
    footprints = Footprints(kernel)
    paddings = {n: x for n, each in enumerate(kernel.buffers) if (x := _padding(footprints, each))}
    ops = list(kernel.body.walk())
    sources = [footprints.memory[kernel.buffers[position].ref] for position in paddings]
    sources += (op.result for op in ops if isinstance(op, LoadOp) and _may_be_undefined(op))
    # In a backward kernel, the padding has become a part of the arrays.
    if any(is_custom(op, "drop_undefined") for op in ops):
        sources += (op.result for op in ops if isinstance(op, LoadOp))
    filled = _Filler(kernel, Flow(footprints).reached_from(sources)).run()
    buffers = (
        _padded(x, paddings[n]) if n in paddings else x for n, x in enumerate(filled.buffers)
    )
    return Filled(filled.replace(buffers=tuple(buffers)), paddings)


def _padding(footprints: Footprints, buffer: Buffer) -> Padding:
    """Enough for every block of its array. It is empty if none overhangs."""
    memory = footprints.memory[buffer.ref]
    sharing = [x for x in footprints.kernel.buffers if footprints.memory[x.ref] is memory]
    dimensions = list(zip(*(_overhang(footprints, x) for x in sharing)))
    if any(len({low for low, _ in each}) > 1 for each in dimensions):
        reason = f"{buffer.label} is aliased to an array with other low padding"
        raise refusal(footprints.kernel.name, reason, buffer.location, "Pad both alike.")
    padding = tuple(map(max, dimensions))
    return padding if any(map(any, padding)) else ()


def _overhang(footprints: Footprints, buffer: Buffer) -> list[tuple[int, int]]:
    found = []
    spans = footprints.whole_block(buffer.ref).block
    for dim, span, size in zip(buffer.block, spans, buffer.array.shape):
        low, most = 0, -size % max(dim.block_size, 1)
        if isinstance(dim, Element):
            low, most = dim.padding[0], dim.padding[1] + dim.block_size - 1
        found.append((low, min(max(span.bounds[1] + 1 - size, 0), most)))
    return found


def _padded(buffer: Buffer, padding: Padding) -> Buffer:
    shape = tuple(low + size + high for size, (low, high) in zip(buffer.array.shape, padding))
    block = tuple(Element(x.block_size) if isinstance(x, Element) else x for x in buffer.block)
    return dataclasses.replace(buffer, array=ArrayType(shape, buffer.array.dtype), block=block)


def _may_leave(load: LoadOp) -> bool:
    """Whether it may reach past its ref, or past what lies behind a view. A DMA never may."""
    access = load.access
    return BY_DMA not in load.params and bool(axes_that_may_leave(access) or view_may_leave(access))


def _may_be_undefined(load: LoadOp) -> bool:
    is_padded = any(isinstance(view, RefPadOp) for view in load.ref.views)
    return is_padded or _may_leave(load) or load.leaves_masked_undefined


class _Filler(Rewriter):
    def __init__(self, kernel: Kernel, reached: set[Value]) -> None:
        super().__init__(kernel)
        self._reached = reached

    def rewrite_buffer(self, buffer: Buffer) -> Buffer:
        return buffer

    def rewrite_op(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        if not isinstance(op, LoadOp) or op.result not in self._reached:
            return self.copy(op, operands)
        access = Access.unpack(operands, op.params)
        if _may_leave(op):
            access = self._inside(access, axes_that_may_leave(op.access))
            if (exists := inside_views(self, access)) is not None:
                mask = self.apply(lax.bitwise_and, access.mask, exists) if access.mask else exists
                access = access.replace(mask=mask)
        if access.mask is not None and access.other is None:
            access = access.replace(other=self.full(op.result.shape, 0, op.result.dtype))
        operands, params = access.pack()
        return self.copy(op, operands, params={**op.params, **params, FINDS_UNDEFINED: True})

    def _inside(self, access: Access, axes: Sequence[int]) -> Access:
        """A point that is outside moves to the edge, and anything else is masked."""
        dims, masked = list(access.index.dims), []
        for axis in axes:
            dim, size = dims[axis], access.ref.shape[axis]
            if isinstance(dim, Point) and isinstance(dim.index, Value):
                dims[axis] = Point(self.apply(lax.clamp, 0, dim.index, size - 1))
            else:
                masked.append((axis, size))
        index, mask = dataclasses.replace(access.index, dims=tuple(dims)), access.mask
        if masked:
            static, fields = index.flatten()
            (inside,) = self.call(_is_inside, *fields, index=static, sizes=tuple(masked))
            mask = inside if mask is None else self.apply(lax.bitwise_and, mask, inside)
        return access.replace(index=index, mask=mask)


def _is_inside(*fields: Any, index: Index, sizes: tuple[tuple[int, int], ...]) -> Any:
    places = positions(index.fill(iter(fields)))
    tests = [(places[axis] >= 0) & (places[axis] < size) for axis, size in sizes]
    return functools.reduce(lax.bitwise_and, tests)
