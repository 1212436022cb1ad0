"""Loads and stores through the reshaped views that libtpu cannot address.

Each goes to a temporary buffer of the view's shape, whose contents are reshaped as a value.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from jax import lax

from ...lowering.importer.indexers import resolve
from ...lowering.importer.memory import read_whole, write_whole
from ...lowering.ir import (
    AccessOp,
    Kernel,
    LoadOp,
    Op,
    RefIndexOp,
    RefReshapeOp,
    RefType,
    Value,
)
from ...lowering.ir.indexing import Access, Range
from ...lowering.rewriter import Rewriter
from ..chips import LANES
from ..hardware import buffer_key
from .copies_in_flight import copies_in_flight


def _is_contiguous(ref: Value) -> bool:
    """Whether no element of its parent lies between two of a view's."""
    if not isinstance(ref.producer, RefIndexOp):
        return True
    access = ref.producer.access
    sizes = [dim.size if isinstance(dim, Range) else 1 for dim in access.index.dims]
    first = next((axis for axis, size in enumerate(sizes) if size != 1), len(sizes))
    is_dense = all(getattr(dim, "stride", 1) == 1 for dim in access.index.dims)
    return is_dense and tuple(sizes[first + 1 :]) == access.ref.shape[first + 1 :]


def _source_of_awkward_view(op: Op) -> Value | None:
    """The ref behind the reshaped view that `op` accesses, if libtpu would refuse that view."""
    view = op.ref if isinstance(op, AccessOp) else None
    if view is None or not isinstance(view.producer, RefReshapeOp):
        return None
    source = view.producer.parent
    if view.space not in ("default", "vmem") or None in source.shape:
        return None
    if min(source.ndim, view.ndim) < 2 or not _is_contiguous(source):
        return source
    before, after = source.shape[-1], view.shape[-1]
    return source if before != after and (before % LANES or after % LANES) else None


def has_awkward_views(kernel: Kernel) -> bool:
    return any(map(_source_of_awkward_view, kernel.body.walk()))


def stage_awkward_views(kernel: Kernel) -> Kernel:
    return _Stager(kernel).run()


class _Stager(Rewriter):
    def __init__(self, kernel: Kernel) -> None:
        super().__init__(kernel)
        self._in_flight = copies_in_flight(kernel)

    def rewrite_op(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        source = _source_of_awkward_view(op)
        if source is None:
            return self.copy(op, operands)
        [source] = self.lookup([source])
        view, *rest = operands
        with self.region() as body:
            [staged] = self.add("alloc", (), [view.type])
            self._move(source, staged)
            body.results = self.copy(op, [staged, *rest])
            if not isinstance(op, LoadOp):
                is_filling = buffer_key(source) in self._in_flight
                self._move(staged, source, self._written(op, operands) if is_filling else None)
        return self.add("scope", (), [result.type for result in body.results], regions=[body])

    def _move(self, source: Value, target: Value, flags: Value | None = None) -> None:
        def reshaped(ref: Value) -> Value:
            return self.apply(lax.reshape, read_whole(self, ref), new_sizes=target.shape)

        mask = flags and self.apply(lax.ne, reshaped(flags), 0)
        self.store(resolve(self, target, ()).replace(mask=mask), reshaped(source))

    def _written(self, op: Op, operands: list[Value]) -> Value:
        """A buffer of the view's shape, which is 1 where `op` writes and 0 elsewhere."""
        access = Access.unpack(operands, op.params)
        [flags] = self.add("alloc", (), [RefType(access.ref.shape, np.dtype(np.int32), "vmem")])
        write_whole(self, flags, self.full(flags.shape, 0, np.int32))
        self.store(access.replace(ref=flags), self.constant(1, np.int32))
        return flags
