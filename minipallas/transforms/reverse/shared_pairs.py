"""Has a backward kernel copy the blocks of an array that it changes through two moving windows.

That is the cotangent of an aliased pair whose blocks a table chooses, as when pages are copied
within a pool. A chip that moves blocks would keep two copies of a page. So the array stays in HBM,
and each access is a DMA.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from jax import lax

from ...core.language.specs import Element, Squeezed
from ...lowering.analysis.footprints import Footprints
from ...lowering.importer.kernel import whole_buffer
from ...lowering.ir import AccessOp, Buffer, Kernel, LoadOp, Op, RefType, Value
from ...lowering.ir.indexing import Access, Dim, Index, Point, Range
from ...lowering.rewriter import Rewriter, drop_dead_code
from ..export import BY_DMA


def with_copied_blocks(kernel: Kernel) -> Kernel:
    if not kernel.aliases:
        return kernel
    footprints = Footprints(kernel)
    pairs = [pair for pair in kernel.aliases if _needs_copies(footprints, *pair)]
    if not pairs:
        return kernel
    return drop_dead_code(_Copying(kernel, [x for pair in pairs for x in pair]).run())


def _needs_copies(footprints: Footprints, source: Buffer, output: Buffer) -> bool:
    pair = source, output
    windows = [footprints.whole_block(x.ref).block for x in pair]
    if windows[0] == windows[1] or not any(use.writes for use in footprints.through(source.ref)):
        return False
    follows_a_table = any(isinstance(op, LoadOp) for x in pair for op in x.index_map.walk())
    return follows_a_table and all(_can_be_copied(footprints.kernel, x) for x in pair)


def _can_be_copied(kernel: Kernel, buffer: Buffer) -> bool:
    """Whether no block has padding, and every access is to a whole block."""
    dims = zip(buffer.block, buffer.array.shape)
    if not buffer.is_windowed or any(isinstance(x, Element) or n % x.block_size for x, n in dims):
        return False
    uses = (op for op in kernel.body.walk() if buffer.ref in op.operands)
    return all(isinstance(x, AccessOp) and x.access.index.is_whole(buffer.ref.shape) for x in uses)


class _Copying(Rewriter):
    def __init__(self, kernel: Kernel, buffers: Sequence[Buffer]) -> None:
        super().__init__(kernel)
        self._old = {x.ref: x for x in buffers}
        self._new = {x.ref: _in_hbm(x) for x in buffers}

    def rewrite_buffer(self, buffer: Buffer) -> Buffer:
        return self._new.get(buffer.ref) or buffer

    def rewrite_op(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        if not isinstance(op, AccessOp) or op.ref not in self._old:
            return self.copy(op, operands)
        buffer, dims = self._old[op.ref], list[Dim]()
        self.rewrite_ops(buffer.index_map.ops)
        self.location = op.location
        for dim, index in zip(buffer.block, self.lookup(buffer.index_map.results)):
            start = self.apply(lax.mul, index, dim.block_size)
            first = start if start.constant is None else int(start.constant)
            dims.append(Point(first) if isinstance(dim, Squeezed) else Range(first, dim.block_size))
        access = Access.unpack(operands, op.params)
        operands, params = access.replace(
            ref=self._new[op.ref].ref, index=Index(tuple(dims))
        ).pack()
        return self.copy(op, operands, params=params | {BY_DMA: True})


def _in_hbm(buffer: Buffer) -> Buffer:
    type_ = RefType(buffer.array.shape, buffer.array.dtype, "any")
    whole = whole_buffer(buffer.role, type_, buffer.ref.name, buffer.origin)
    return dataclasses.replace(buffer, ref=whole.ref, block=whole.block, index_map=whole.index_map)
