"""Lets a block overhang its array as it did, so that the array need not be copied to pad it.

The kernel is given zeros for the elements that do not exist, just as if the array were padded. It
also stores zeros there, so their cotangents, which are undefined, are dropped.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from ....core.language.specs import Element
from ....lowering.analysis.footprints import Footprints
from ....lowering.ir import AccessOp, ArrayType, Buffer, Kernel, LoadOp, Op, Value
from ....lowering.ir.indexing import Access
from ....lowering.rewriter import Rewriter
from .filling import Extents, inside_its_array
from .gates import strict_gate
from .masks import all_of, if_loaded


def with_overhangs(kernel: Kernel, extents: Extents) -> tuple[Kernel, Extents]:
    """Also gives the extents of the arrays that must still be padded."""
    footprints = Footprints(kernel)
    own = {x.ref: extents[x.ref] for x in kernel.buffers if _may_overhang(footprints, x, extents)}
    rest = {ref: padding for ref, padding in extents.items() if ref not in own}
    return _Masker(kernel, own).masked() if own else kernel, rest


def _may_overhang(footprints: Footprints, buffer: Buffer, extents: Extents) -> bool:
    """Whether the kernel only loads from a plain block, or only writes to it."""
    kernel = footprints.kernel
    if buffer.ref not in extents or not buffer.is_windowed or kernel.extras:
        return False
    is_aliased = any(buffer in pair for pair in kernel.aliases)
    if is_aliased or any(isinstance(dim, Element) for dim in buffer.block):
        return False
    ops = [use.op for use in footprints.through(buffer.ref)]
    is_direct = all(isinstance(op, AccessOp) and op.ref is buffer.ref for op in ops)
    return is_direct and all(op and bool(op.results) == (buffer.role == "input") for op in ops)


class _Masker(Rewriter):
    def __init__(self, kernel: Kernel, extents: Extents) -> None:
        super().__init__(kernel)
        self._extents = extents
        self._buffers = {x.ref: x for x in kernel.buffers if x.ref in extents}

    def masked(self) -> Kernel:
        with self.region() as body:
            for buffer in self._buffers.values():
                self.rewrite_ops(buffer.index_map.ops)
            self.rewrite_ops(self.kernel.body.ops)
        return self.kernel.replace(
            buffers=tuple(map(self._unpadded, self.kernel.buffers)), body=body
        )

    def _unpadded(self, buffer: Buffer) -> Buffer:
        if buffer.ref not in self._extents:
            return buffer
        sizes = zip(buffer.array.shape, self._extents[buffer.ref])
        shape = tuple(size - high for size, (_, high) in sizes)
        return dataclasses.replace(buffer, array=ArrayType(shape, buffer.array.dtype))

    def rewrite_op(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        if not isinstance(op, AccessOp) or op.ref not in self._extents:
            return self.copy(op, operands)
        access = Access.unpack(operands, op.params)
        tests = inside_its_array(self, access, self._buffers[op.ref], self._extents[op.ref])
        if (exists := all_of(self, tests)) is None:
            return self.copy(op, operands)
        if isinstance(op, LoadOp):
            (value,) = self.copy(op, operands)
            if access.mask is not None:
                exists = self.apply(if_loaded, exists, access.mask)
            return [self.apply(strict_gate, value, exists)]
        gated = self.apply(strict_gate, access.values[0], exists)
        return self.copy(op, access.replace(values=(gated,)).pack()[0])
