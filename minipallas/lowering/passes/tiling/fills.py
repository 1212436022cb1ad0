"""Makes one store of a loop that fills a ref strip by strip, so that it can be cut like any other.

The loop's only effect is to store a constant. Iteration `i` takes the `i`th strip of one axis, and
the same positions of the others, so together they store that constant to one box.
"""

from __future__ import annotations

from collections.abc import Sequence

from ...analysis.forms import Forms
from ...ir import ForOp, Kernel, Op, StoreOp, Value
from ...ir.indexing import Access, Gather, Index, Range
from ...rewriter import Rewriter


def merge_fills(kernel: Kernel) -> Kernel:
    return _Merger(kernel).run()


class _Merger(Rewriter):
    def __init__(self, kernel: Kernel) -> None:
        super().__init__(kernel)
        self._forms = Forms(kernel)

    def rewrite_op(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        counts, inner = {}, op
        while isinstance(inner, ForOp) and not inner.results and inner.lower.constant == 0:
            effects = [x for x in inner.body.ops if x.effectful]
            if len(effects) != 1 or (inner.upper.constant or 0) < 2:
                break
            counts[inner.counter], inner = int(inner.upper.constant), effects[0]
        if not counts or not isinstance(inner, StoreOp) or not (index := self._box(inner, counts)):
            return self.copy(op, operands)
        own = {x for region in op.regions for each in region.walk() for x in each.results}
        if inner.value.constant is None or inner.is_masked or inner.ref in own:
            return self.copy(op, operands)
        filler = self.constant(inner.value.constant, inner.value.dtype)
        self.store(Access(self.lookup([inner.ref])[0], index), filler)
        return ()

    def _box(self, store: StoreOp, counts: dict[Value, int]) -> Index | None:
        """What all the iterations write, if each counter steps along one axis, inside the ref."""
        dims, left = list(store.access.index.dims), dict(counts)
        for position, (dim, size) in enumerate(zip(dims, store.ref.shape)):
            if isinstance(dim, Gather) or (isinstance(dim, Range) and dim.stride != 1):
                return None
            if isinstance(dim.start, Value):
                start = self._forms.of(dim.start)
                counter = next((x for x in left if start == self._forms.of(x) * dim.extent), None)
                if counter is None or left[counter] * dim.extent > size:
                    return None
                dims[position] = Range(0, left.pop(counter) * dim.extent)
        return Index(tuple(dims))
