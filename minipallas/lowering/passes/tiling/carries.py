"""Keeps in memory the large values that loops carry and branches return, so that they can be cut.

Each gets a ref of its own. It is stored wherever the value was handed on, and loaded wherever it
was received. A region loads all its arguments before anything else, and stores its results last, so
each load sees what was handed on.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ...ir import ChoiceOp, Kernel, LoopOp, Op, RefType, Region, Value
from ...ir.indexing import Access
from ...rewriter import Rewriter
from .budget import Budget


def store_large_carries(kernel: Kernel, budget: Budget) -> Kernel:
    return _Storer(kernel, budget).run()


class _Storer(Rewriter):
    def __init__(self, kernel: Kernel, budget: Budget) -> None:
        super().__init__(kernel)
        self._budget = budget

    def rewrite_op(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        large = [n for n, x in enumerate(op.results) if self._budget.is_large(x.shape)]
        if not large or not isinstance(op, LoopOp | ChoiceOp):
            return self.copy(op, operands)
        refs = {n: new_scratch(self, op.results[n]) for n in large}
        if isinstance(op, LoopOp):
            first = len(operands) - len(op.carry)
            operands = [*operands[:first], *self._hand_on(operands[first:], refs)]
        regions = tuple(self._region(op, region, refs) for region in op.regions)
        small = tuple(self.like(x) for n, x in enumerate(op.results) if n not in refs)
        bare = op.with_values(operands, ())
        return self._receive(self.copy(bare, operands, regions=regions, results=small), refs)

    def _region(self, op: Op, region: Region, refs: dict[int, Value]) -> Region:
        carried = op.carry_in(region) if isinstance(op, LoopOp) else ()
        own = [self.like(x) for x in region.args if x not in carried]
        small = [self.like(x) for n, x in enumerate(carried) if n not in refs]
        with self.region([*own, *small]) as new:
            received = self._receive(small, refs) if carried else []
            self.mapping.update(zip(region.args, [*own, *received], strict=True))
            self.rewrite_ops(region.ops)
            results, self.location = self.lookup(region.results), op.location
            is_test = isinstance(op, LoopOp) and region is not op.body
            new.results = tuple(results if is_test else self._hand_on(results, refs))
        return new

    def _hand_on(self, values: Sequence[Value], refs: dict[int, Value]) -> list[Value]:
        """Stores the large values, and returns the others."""
        for n, ref in refs.items():
            self.store(Access.whole(ref), values[n])
        return [x for n, x in enumerate(values) if n not in refs]

    def _receive(self, small: Sequence[Value], refs: dict[int, Value]) -> list[Value]:
        rest, count = iter(small), len(small) + len(refs)
        return [self.load(Access.whole(refs[n])) if n in refs else next(rest) for n in range(count)]


def new_scratch(rewriter: Rewriter, value: Value, dtype: Any = None) -> Value:
    """Allocates a ref that can hold `value`, in its own dtype unless another is given."""
    (ref,) = rewriter.add("alloc", (), [RefType(value.shape, dtype or value.dtype)])
    ref.name = f"a {value.type} that is kept in memory"
    return ref
