"""Removes blocks: each access goes straight to its tile of the array, at the block's offset."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from ...lowering.analysis.accesses import axes_that_may_leave
from ...lowering.analysis.footprints import block_spans
from ...lowering.analysis.forms import Forms
from ...lowering.analysis.linear import Linear
from ...lowering.importer.indexers import as_ref, positions
from ...lowering.importer.kernel import whole_buffer
from ...lowering.ir import (
    AccessOp,
    Buffer,
    Kernel,
    LoadOp,
    Op,
    RefIndexOp,
    RefType,
    Value,
    ViewOp,
)
from ...lowering.ir.indexing import (
    Access,
    Dim,
    Gather,
    Index,
    Point,
    Range,
)
from ...lowering.rewriter import Rewriter
from .schedule import Layout


def _within(*operands: Any, index: Index, limits: tuple[int | None, ...]) -> Any:
    """Which elements of `index` are inside the limits that are given."""
    index = index.fill(iter(operands))
    valid = jnp.full(index.shape, True)
    for position, limit in zip(positions(index), limits):
        if limit is not None:
            valid &= (position >= 0) & (position < limit)
    return valid


def inside_mask(rewriter: Rewriter, access: Access, shape: Sequence[int]) -> Value | None:
    """Which elements of `access` are inside `shape`, which is its ref's or a larger one.

    The result is None if all of them are proved to be inside the ref.
    """
    if not (axes := axes_that_may_leave(access)):
        return None
    limits = tuple(size if axis in axes else None for axis, size in enumerate(shape))
    static, operands = access.index.flatten()
    return rewriter.apply(_within, *operands, index=static, limits=limits)


class Unblocker(Rewriter):
    """Makes a kernel that has one whole buffer for each layout, in order."""

    def __init__(self, kernel: Kernel, layouts: Sequence[Layout], filler: Callable[..., Any]):
        super().__init__(kernel)
        self._filler, self._forms = filler, Forms(kernel, shallow=True)
        self._tiles: list[Buffer] = []
        self._places: dict[Value, tuple[Buffer, Layout, Value]] = {}
        for layout in layouts:
            buffers = layout.storage.buffers
            tile = RefType(tuple(layout.shape), buffers[0].ref.dtype, buffers[0].ref.space)
            self._tiles.append(whole_buffer(buffers[-1].role, tile, layout.storage.name, "tile"))
            self._places |= {b.ref: (b, layout, self._tiles[-1].ref) for b in buffers}

    def run(self) -> Kernel:
        with self.region() as body:
            for buffer in self.kernel.buffers:
                self.rewrite_ops(buffer.index_map.ops)
            self.rewrite_ops(self.kernel.body.ops)
        return self.kernel.replace(buffers=tuple(self._tiles), body=body)

    def rewrite_op(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        if isinstance(op, AccessOp) and op.ref in self._places:
            return self._rewrite_access(op, operands)
        if isinstance(op, RefIndexOp) and op.parent in self._places:
            return [as_ref(self, self._in_tile(op.access))]
        if isinstance(op, ViewOp) and op.parent in self._places:
            return self.copy(op, [as_ref(self, self._in_tile(Access.whole(op.parent)))])
        return self.copy(op, operands)

    def _rewrite_access(self, op: AccessOp, operands: list[Value]) -> Sequence[Value]:
        (buffer, layout, _), moved = self._places[op.ref], self._in_tile(op.access)
        access = Access.unpack(operands, op.params)
        # Where the tile is the block, the evaluator keeps accesses inside it.
        tile_is_block = buffer.is_whole and not layout.cuts
        valid = None if tile_is_block else inside_mask(self, access, buffer.ref.shape)
        access = access.replace(ref=moved.ref, index=moved.index)
        if valid is not None and isinstance(op, LoadOp):
            value = self._emit(op, access.replace(mask=None, other=None))[0]
            outside = self.full(value.shape, self._filler(access.ref), value.dtype)
            value = self.apply(lax.select, valid, value, outside)
            if access.other is not None:
                value = self.apply(lax.select, access.mask, value, access.other)
            return [value]
        if valid is not None:
            mask = valid if access.mask is None else self.apply(lax.bitwise_and, valid, access.mask)
            access = access.replace(mask=mask)
        return self._emit(op, access)

    def _emit(self, op: Op, access: Access) -> Sequence[Value]:
        operands, params = access.pack()
        return self.copy(op, operands, params={**op.params, **params})

    def _in_tile(self, access: Access) -> Access:
        """The ref and the index of an access of the old kernel, as those of its tile."""
        (buffer, layout, tile), index = self._places[access.ref], access.index
        own = dict(zip(buffer.visible_dims, index.dims))
        dims: list[Dim] = []
        for position, span in enumerate(block_spans(self._forms, buffer)):
            offset = span.start - layout.origin[position]
            dtype = np.int64 if layout.shape[position] >= 2**31 else np.int32
            dims.append(self._moved(own.get(position, Point(0)), offset, dtype))
        return Access(tile, dataclasses.replace(index, dims=tuple(dims)))

    def _moved(self, dim: Dim, offset: Linear, dtype: Any) -> Dim:
        if isinstance(dim, Gather):
            (indices,) = self.lookup([dim.indices])
            return Gather(self.apply(lax.add, indices, self.compute(offset, indices.dtype)))
        start = self.field(offset + self._forms.of(dim.start), dtype)
        return Range(start, dim.size, dim.stride) if isinstance(dim, Range) else Point(start)
