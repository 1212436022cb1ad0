"""On a TPU a load may go past the end of its ref, and kernels for one do. A GPU would fault."""

from __future__ import annotations

from collections.abc import Sequence

from ...lowering.analysis.accesses import axes_that_may_leave
from ...lowering.ir import Kernel, LoadOp, Op, Value
from ...lowering.rewriter import Rewriter


def mask_over_reads(kernel: Kernel) -> Kernel:
    return _Masker(kernel).run() if any(map(may_leave_its_ref, kernel.walk())) else kernel


def may_leave_its_ref(op: Op) -> bool:
    return isinstance(op, LoadOp) and bool(axes_that_may_leave(op.access))


class _Masker(Rewriter):
    def rewrite_op(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        if may_leave_its_ref(op):
            # A padded view masks what lies outside its parent, even if it has no padding.
            ref, *rest = operands
            [padded] = self.add("ref_pad", [ref], [ref.type])
            return self.copy(op, [padded, *rest])
        return self.copy(op, operands)
