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

from ...core.specs import Element
from ...lowering.analysis.footprints import Footprints
from ...lowering.analysis.integers import stays_inside
from ...lowering.importer.indexers import positions
from ...lowering.ir import AccessOp, ArrayType, Buffer, Kernel, LoadOp, Op, RefPadOp, Value
from ...lowering.ir.indexing import Access, Index, Point
from ...lowering.rewriter import Rewriter
from ..export import BY_DMA
from .custom import is_custom
from .flow import FINDS_BLANKS, Flow
from .refusals import refusal

# The elements to add before and after an array, in each dimension.
Padding = tuple[tuple[int, int], ...]


class Filled(NamedTuple):
    """`kernel` takes and gives arrays that are padded so, by the position of their buffers."""

    kernel: Kernel
    paddings: dict[int, Padding]


def fill_blanks(kernel: Kernel) -> Filled:
    footprints = Footprints(kernel)
    paddings = {n: x for n, each in enumerate(kernel.buffers) if (x := _padding(footprints, each))}
    ops = list(kernel.body.walk())
    sources = [footprints.memory[kernel.buffers[position].ref] for position in paddings]
    sources += (op.result for op in ops if isinstance(op, LoadOp) and _has_blanks(op))
    # In a backward kernel, the padding has become a part of the arrays.
    if any(is_custom(op, "drop_blanks") for op in ops):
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


def _strays(load: AccessOp) -> list[int]:
    """The dimensions in which it may leave its ref. A DMA never may."""
    access = load.access
    dims = enumerate(zip(access.index.dims, access.ref.shape))
    return [] if BY_DMA in load.params else [n for n, each in dims if not stays_inside(*each)]


def _has_blanks(load: AccessOp) -> bool:
    is_padded = any(isinstance(view, RefPadOp) for view in load.operands[0].views)
    return is_padded or bool(_strays(load)) or load.params["masked"] > load.params["has_other"]


class _Filler(Rewriter):
    def __init__(self, kernel: Kernel, reached: set[Value]) -> None:
        super().__init__(kernel)
        self._reached = reached

    def rewrite_buffer(self, buffer: Buffer) -> Buffer:
        return buffer

    def rewrite_op(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        if not isinstance(op, LoadOp) or op.result not in self._reached:
            return self.copy(op, operands)
        access = self._inside(Access.unpack(operands, op.params), _strays(op))
        if access.mask is not None and access.other is None:
            access = access.replace(other=self.full(op.result.shape, 0, op.result.dtype))
        operands, params = access.pack()
        return self.copy(op, operands, params={**op.params, **params, FINDS_BLANKS: True})

    def _inside(self, access: Access, strays: Sequence[int]) -> Access:
        """A point that is outside moves to the edge, and anything else is masked."""
        dims, masked = list(access.index.dims), []
        for axis in strays:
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
