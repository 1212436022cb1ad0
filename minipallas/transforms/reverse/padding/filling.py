"""Gives a value to what a kernel may load and never use: padding, and what is past a mask or ref.

A backward pass computes with those too, and must not choose a branch or an index by something
undefined. So they become zeros, and each access gets conditions for the elements that exist.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

from jax import lax

from ....core.language.specs import Element
from ....lowering.analysis.accesses import axes_that_may_leave, view_may_leave
from ....lowering.analysis.footprints import Footprints, block_start
from ....lowering.ir import AccessOp, ArrayType, Buffer, Kernel, LoadOp, Op, Value
from ....lowering.ir.indexing import Access, Point
from ....lowering.passes.views import inside_views, positions_in_ref, positions_in_root
from ....lowering.rewriter import Rewriter
from ...export import BY_DMA
from ..custom import RuleKeeper
from ..refusals import refusal
from .gates import lenient_gate

# The elements to add before and after an array, in each dimension.
Padding = tuple[tuple[int, int], ...]
# For the ref of each array that has been padded, its padding.
Extents = dict[Value, Padding]


class Filled(NamedTuple):
    """A kernel that loads nothing undefined from its operands.

    Attributes:
        exists: for each access that needs them, bools whose conjunction says which of its
            elements lie in its ref and in its array. The kernel itself may not use them.
        as_written: each access that has a mask of the user's, before it was filled.
    """

    kernel: Kernel
    exists: dict[Op, list[Value]]
    as_written: dict[Op, Access]


def pad_arrays(kernel: Kernel) -> tuple[Kernel, Extents]:
    """Makes each array large enough for all its blocks. The caller has to pad it with zeros."""
    footprints = Footprints(kernel)
    extents = {each.ref: x for each in kernel.buffers if (x := _padding(footprints, each))}
    buffers = (_padded(x, extents[x.ref]) if x.ref in extents else x for x in kernel.buffers)
    return kernel.replace(buffers=tuple(buffers)), extents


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


def fill(kernel: Kernel, extents: Extents) -> Filled:
    return _Filler(kernel, extents).filled()


class _Filler(Rewriter, RuleKeeper):
    def __init__(self, kernel: Kernel, extents: Extents) -> None:
        super().__init__(kernel)
        self._extents = extents
        self._buffers = {buffer.ref: buffer for buffer in kernel.buffers}
        self._exists: dict[Op, list[Value]] = {}
        self._as_written: dict[Op, Access] = {}

    def filled(self) -> Filled:
        with self.region() as body:
            for buffer in (x for x in self.kernel.buffers if x.ref in self._extents):
                self.rewrite_ops(buffer.index_map.ops)
            self.rewrite_ops(self.kernel.body.ops)
        return Filled(self.kernel.replace(body=body), self._exists, self._as_written)

    def rewrite_op(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        if op.name == "undefined":
            zeros, nowhere = (self.full(op.result.shape, 0, x) for x in (op.result.dtype, bool))
            return self.call(lenient_gate, zeros, nowhere, is_source=True)
        if not isinstance(op, AccessOp):
            return self.copy(op, operands)
        given = access = Access.unpack(operands, op.params)
        exists, root = [], access.ref.root
        if root in self._extents:
            exists = inside_its_array(self, access, self._buffers[root], self._extents[root])
        if BY_DMA not in op.params and isinstance(op, LoadOp):  # A DMA never leaves its ref.
            access, inside = self._kept_inside(access, op.access)
            exists += inside
        elif op.writes and op.is_masked:
            places = positions_in_ref(self, access)
            for axis in axes_that_may_leave(op.access):
                exists += _between(self, places[axis], 0, op.ref.shape[axis])
        if isinstance(op, LoadOp) and access.mask is not None and access.other is None:
            access = access.replace(other=self.full(op.result.shape, 0, op.result.dtype))
        operands, params = access.pack()
        results = self.copy(op, operands, params={**op.params, **params})
        if exists:
            self._exists[self.ops[-1]] = exists
        if given.mask is not None:
            self._as_written[self.ops[-1]] = given
        return results

    def _kept_inside(self, access: Access, original: Access) -> tuple[Access, list[Value]]:
        """Moves a point that is outside its ref to the edge, and masks any other such element.

        Also gives the conditions under which an element was inside.
        """
        axes = axes_that_may_leave(original)
        places = positions_in_ref(self, access) if axes else []
        dims, at_points, masks = list(access.index.dims), [], []
        for axis in axes:
            dim, size = dims[axis], access.ref.shape[axis]
            if isinstance(dim, Point) and isinstance(dim.index, Value):
                dims[axis] = Point(self.apply(lax.clamp, 0, dim.index, size - 1))
                at_points += _between(self, places[axis], 0, size)
            else:
                masks += _between(self, places[axis], 0, size)
        access = access.replace(index=dataclasses.replace(access.index, dims=tuple(dims)))
        if view_may_leave(original) and (behind := inside_views(self, access)) is not None:
            masks.append(behind)
        if masks:
            both = functools.partial(self.apply, lax.bitwise_and)
            access = access.replace(
                mask=functools.reduce(both, filter(None, [access.mask, *masks]))
            )
        return access, at_points + masks


def inside_its_array(
    builder: Rewriter, access: Access, buffer: Buffer, padding: Padding
) -> list[Value]:
    """Bools that all hold for the elements that are not padding.

    The builder has copied the buffer's index map.
    """
    found, indices = [], builder.lookup(buffer.index_map.results)
    for dim, place in zip(buffer.visible_dims, positions_in_root(builder, access) or ()):
        (low, high), size = padding[dim], buffer.array.shape[dim]
        if low or high:
            start = builder.convert(indices[dim], place.dtype)
            place = builder.apply(_in_array, start, place, dim=buffer.block[dim])
            found += _between(builder, place, low, size - high)
    return found


def _between(builder: Rewriter, place: Value, low: int, high: int) -> list[Value]:
    tests = builder.apply(lax.ge, place, low), builder.apply(lax.lt, place, high)
    return [test for test in tests if not test.constant]


def _in_array(index: Any, place: Any, *, dim: Any) -> Any:
    return block_start(dim, index) + place
