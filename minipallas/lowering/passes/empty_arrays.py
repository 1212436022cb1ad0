"""Cuts arrays of no elements off from memory, control flow and results, as no chip has them."""

from __future__ import annotations

from collections.abc import Sequence

from ..ir import AccessOp, ChoiceOp, Kernel, LoopOp, Op, Region, Value
from ..rewriter import Rewriter, drop_dead_code

_IDENTITIES = {"reduce_prod": 1, "reduce_and": -1, "reduce_or": 0, "reduce_xor": 0}


def _is_empty(value: Value) -> bool:
    return 0 in value.shape and not value.is_ref


def has_empty_arrays(kernel: Kernel) -> bool:
    values = (x for op in kernel.body.walk() for x in op.results)
    return any(0 in x.ref.shape for x in kernel.with_role("scratch")) or any(map(_is_empty, values))


def drop_empty_arrays(kernel: Kernel) -> Kernel:
    kernel = drop_dead_code(_Dropper(kernel).run())
    used = {operand for op in kernel.body.walk() for operand in op.operands}
    buffers = (x for x in kernel.buffers if x.role != "scratch" or x.ref.size or x.ref in used)
    return kernel.replace(buffers=tuple(buffers))


class _Dropper(Rewriter):
    def rewrite_op(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        if isinstance(op, AccessOp) and 0 in op.access.index.shape:
            return list(map(self._nothing, op.results))
        if isinstance(op, LoopOp | ChoiceOp):
            return self._control_flow(op, operands)
        if op.name in _IDENTITIES and _is_empty(operands[0]):
            return [self.full(op.result.shape, _IDENTITIES[op.name], op.result.dtype)]
        if op.name == "dynamic_update_slice" and _is_empty(operands[1]):
            return operands[:1]
        return self.copy(op, operands)

    def _nothing(self, value: Value) -> Value:
        return self.full(value.shape, 0, value.dtype)

    def _control_flow(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        regions = tuple(map(self._without_empty_values, op.regions))
        slim = op.with_values((), tuple(x for x in op.results if not _is_empty(x)))
        kept = iter(self.copy(slim, [x for x in operands if not _is_empty(x)], regions=regions))
        return [self._nothing(x) if _is_empty(x) else next(kept) for x in op.results]

    def _without_empty_values(self, old: Region) -> Region:
        args = {arg: self.like(arg) for arg in old.args if not _is_empty(arg)}
        with self.region(list(args.values())) as new:
            self.mapping |= {arg: args.get(arg) or self._nothing(arg) for arg in old.args}
            self.rewrite_ops(old.ops)
            new.results = tuple(self.lookup([x for x in old.results if not _is_empty(x)]))
        return new
