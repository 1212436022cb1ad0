"""Gives the last stage in fewer bits the totals that it rounds as soon as it has loaded them.

Their cotangents then have those few bits too. That loses nothing, as they had only been widened.
"""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Sequence

import numpy as np

from ....core.dtypes import has_tangent
from ....lowering.ir import ArrayType, Buffer, ConvertOp, Kernel, LoadOp, LoopOp, Op, RefType, Value
from ....lowering.rewriter import Rewriter


def with_rounded_totals(stage: Kernel, totals: Sequence[Value]) -> Kernel:
    ops = list(stage.body.walk())
    users: dict[Value, list[Op]] = collections.defaultdict(list)
    for op in ops:
        for value in (*op.operands, *(x for region in op.regions for x in region.results)):
            users[value].append(op)
    dtypes = {}
    if any(isinstance(op, LoopOp) for op in ops):  # A cotangent could then be a sum.
        return stage
    for ref in filter(has_tangent, totals):
        load = users[ref][0] if len(users[ref]) == 1 else None
        if not isinstance(load, LoadOp) or load.is_masked or len(users[load.result]) != 1:
            continue
        (user,) = users[load.result]
        if isinstance(user, ConvertOp) and has_tangent(user.result) and ref.dtype == np.float32:
            dtypes[ref] = min(ref.dtype, user.result.dtype, key=lambda dtype: dtype.itemsize)
    return _Rounder(stage, dtypes).run() if dtypes else stage


class _Rounder(Rewriter):
    def __init__(self, kernel: Kernel, dtypes: dict[Value, np.dtype]) -> None:
        super().__init__(kernel)
        self._dtypes = dtypes

    def rewrite_buffer(self, buffer: Buffer) -> Buffer:
        if (dtype := self._dtypes.get(old := buffer.ref)) is None:
            return buffer
        ref = self.mapping[old] = Value(RefType(old.shape, dtype, old.space), name=old.name)
        return dataclasses.replace(buffer, ref=ref, array=ArrayType(buffer.array.shape, dtype))

    def rewrite_op(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        if not isinstance(op, LoadOp) or op.ref not in self._dtypes:
            return self.copy(op, operands)
        type_ = ArrayType(op.result.shape, self._dtypes[op.ref])
        return [self.convert(self.copy(op, operands, results=(Value(type_),))[0], op.result.dtype)]
