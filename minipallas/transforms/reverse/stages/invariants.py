"""Moves to the first step of a run what every step computes alike, and gives to a dot.

A kernel such as `norm(x) @ w` then has a stage for the norm. So its backward pass sums the dot's
cotangent over the run, and goes back through the norm only once.
"""

from __future__ import annotations

from collections.abc import Sequence

from ....core.dtypes import has_tangent
from ....lowering.analysis.variation import Variation
from ....lowering.importer.kernel import whole_buffer
from ....lowering.importer.memory import read_whole, write_whole
from ....lowering.ir import DotOp, Kernel, Op, ReductionOp, RefType, Value
from ....lowering.rewriter import Rewriter, drop_dead_code
from ..custom import needs_whole_cotangent
from .runs import Run


def with_invariants_in_scratch(kernel: Kernel) -> Kernel:
    operands = (x for op in kernel.body.walk() if isinstance(op, DotOp) for x in op.operands)
    outermost = set(kernel.body.ops)
    values = [x for x in dict.fromkeys(operands) if x.producer in outermost and _is_costly(x)]
    if not values:
        return kernel
    variation, runs = Variation(kernel), {}
    for value in values:
        causes = variation.of([value])
        axes = [cause for cause in causes if isinstance(cause, int)]
        start = max(max(axes, default=-1) + 1, sum(axis.batched for axis in kernel.grid))
        run = Run.along(kernel, range(start, len(kernel.grid)))
        if len(axes) == len(causes) and run is not None and run.last:
            runs[value] = run
    return drop_dead_code(_Hoister(kernel, runs).hoisted()) if runs else kernel


def _sources(value: Value) -> set[Op]:
    """The ops from which a value is computed."""
    found, pending = set[Op](), [value]
    while pending:
        if (op := pending.pop().producer) is not None and op not in found:
            found.add(op)
            pending += op.operands
    return found


def _is_costly(value: Value) -> bool:
    ops = _sources(value)
    must_stay = any(op.regions or op.effectful or needs_whole_cotangent(op) for op in ops)
    is_plain = has_tangent(value) and not must_stay
    return is_plain and any(isinstance(op, DotOp | ReductionOp) for op in ops)


class _Hoister(Rewriter):
    def __init__(self, kernel: Kernel, runs: dict[Value, Run]) -> None:
        super().__init__(kernel)
        self._runs = runs
        self._scratch = {
            value: whole_buffer("scratch", RefType(value.shape, value.dtype), "operand", "scratch")
            for value in runs
        }

    def hoisted(self) -> Kernel:
        body = self.rewrite_region(self.kernel.body)
        return self.kernel.replace(
            buffers=(*self.kernel.buffers, *self._scratch.values()), body=body
        )

    def rewrite_op(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        results = self.copy(op, operands)
        return [
            self._kept(old) if old in self._runs else new for old, new in zip(op.results, results)
        ]

    def _kept(self, value: Value) -> Value:
        ref, run, sources = self._scratch[value].ref, self._runs[value], _sources(value)
        copier = Rewriter(self.kernel)
        with copier.region() as otherwise, copier.region() as at_first:
            copier.rewrite_ops([op for op in self.kernel.body.ops if op in sources])
            write_whole(copier, ref, copier.mapping[value])
        self.add("cond", [run.test_for(self, run.first)], (), regions=[otherwise, at_first])
        return read_whole(self, ref)
