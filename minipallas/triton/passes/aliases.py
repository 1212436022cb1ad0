"""Makes a step read an aliased input as it was, although its output is the same memory."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax import lax

from ...lowering.analysis.footprints import Footprints
from ...lowering.importer.memory import read_whole
from ...lowering.ir import Buffer, Kernel, LoadOp, Op, Value
from ...lowering.ir.indexing import Access, Index, Range
from ...lowering.passes.snapshots import snapshot, stale_inputs
from ...lowering.rewriter import Rewriter
from .over_reads import may_leave_its_ref

_MOST_BYTES_IN_REGISTERS = 1 << 14


def separate_stale_inputs(kernel: Kernel, over_reads: bool) -> Kernel:
    """A small block is read at once. Another is copied: step by step, or with its whole array.

    Args:
        over_reads: whether a load may go past its ref. A slice of a value would be moved back.
    """
    stale = stale_inputs(Footprints(kernel))
    if small := [x for x in stale if _fits_in_registers(kernel, x.ref, over_reads)]:
        kernel = _EarlyReader(kernel).reading(small)
        stale = [source for source in stale if source not in small]
    if stale and kernel.ordered_axes:
        return snapshot(kernel, stale)
    # No step sees what another wrote, so each block is as it was when the call began.
    for source in stale:
        copy = dataclasses.replace(
            source, role="input", ref=Value(source.ref.type, name=source.ref.name)
        )
        kernel = _redirected(kernel.with_copy_of(source, copy), source, copy)
    return kernel


def _redirected(kernel: Kernel, source: Buffer, copy: Buffer) -> Kernel:
    rewriter = Rewriter(kernel)
    rewriter.mapping[source.ref] = copy.ref
    return kernel.replace(body=rewriter.rewrite_region(kernel.body))


def _fits_in_registers(kernel: Kernel, ref: Value, over_reads: bool) -> bool:
    """Whether a ref is small, and each use is a load that a slice of its value can stand for."""
    uses = (op for op in kernel.body.walk() if ref in op.operands)
    return ref.size * ref.dtype.itemsize <= _MOST_BYTES_IN_REGISTERS and all(
        isinstance(op, LoadOp)
        and not (op.is_masked or op.static_index.has_arrays)
        and not (over_reads and may_leave_its_ref(op))
        for op in uses
    )


class _EarlyReader(Rewriter):
    def reading(self, inputs: Sequence[Buffer]) -> Kernel:
        self._contents: dict[Value, Value] = {}
        with self.region() as body:
            for buffer in inputs:
                self.location = buffer.location
                self._contents[buffer.ref] = read_whole(self, buffer.ref)
            self.rewrite_ops(self.kernel.body.ops)
        return self.kernel.replace(body=body)

    def rewrite_op(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        access = Access.unpack(operands, op.params) if isinstance(op, LoadOp) else None
        if access is None or access.ref not in self._contents:
            return self.copy(op, operands)
        index, starts = access.index.flatten()
        starts = [self.convert(start, np.int32) for start in starts]
        return [self.apply(functools.partial(_part, index), self._contents[access.ref], *starts)]


def _part(index: Index, whole: Any, *starts: Any) -> Any:
    for axis, dim in enumerate(index.fill(iter(starts)).dims):
        start = dim.start
        if not isinstance(start, int):
            whole = lax.dynamic_slice_in_dim(
                whole, start, dim.extent, axis, allow_negative_indices=False
            )
            start = 0
        stride = dim.stride if isinstance(dim, Range) else 1
        whole = lax.slice_in_dim(whole, start, start + dim.extent, stride, axis)
    return whole.reshape(index.shape)
