"""Checks the slot of a double buffer once, and not at every DMA that uses it.

libtpu guards each end of a DMA with a bounds check of about seven bundles, unless it can see that
the address is in range. It can for `slot & (n - 1)`. That is `slot` itself once the kernel has
checked that `0 <= slot < n`, and the chip halts at that check as it would have at the DMA.
"""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

from jax import lax

from ...core.language.helpers import is_power_of_two
from ...lowering.analysis.accesses import axes_that_may_leave
from ...lowering.importer.indexers import as_ref
from ...lowering.ir import DmaStartOp, Kernel, Op, RefIndexOp, Value
from ...lowering.ir.indexing import Point
from ...lowering.rewriter import Rewriter
from ..bit_arithmetic import round_down
from ..call_params import params_of

# An index, and the number of slots that it chooses among.
_Slot = tuple[Value, int]


def has_shared_slots(kernel: Kernel) -> bool:
    if params_of(kernel).disable_bounds_checks:
        return False
    regions = (kernel.body, *(region for op in kernel.body.walk() for region in op.regions))
    return any(_shared_slots(region.ops) for region in regions)


def check_slots_once(kernel: Kernel) -> Kernel:
    return _SlotChecker(kernel).run()


def _slots(end: Value) -> Iterator[tuple[int, _Slot]]:
    """The slots of one end of a DMA that may be out of range, each with its dimension."""
    view = end.producer
    if end.space in ("default", "vmem") and isinstance(view, RefIndexOp):
        access = view.access
        for position in axes_that_may_leave(access):
            dim, size = access.index.dims[position], access.ref.shape[position]
            is_computed = isinstance(dim, Point) and isinstance(dim.index, Value)
            if is_computed and size and is_power_of_two(size):
                yield position, (dim.start, size)


def _ends(op: Op) -> Sequence[Value]:
    return (op.source, op.destination) if isinstance(op, DmaStartOp) else ()


def _shared_slots(ops: Sequence[Op]) -> set[_Slot]:
    slots = (slot for op in ops for end in _ends(op) for _, slot in _slots(end))
    return {slot for slot, uses in collections.Counter(slots).items() if uses > 1}


def _is_below(index: Any, *, size: int) -> Any:
    return round_down(index, size) == 0


class _SlotChecker(Rewriter):
    def __init__(self, kernel: Kernel) -> None:
        super().__init__(kernel)
        # The shared slots of the current region; None until the first DMA that uses one.
        self._checked: dict[_Slot, Value | None] = {}

    def rewrite_ops(self, ops: Sequence[Op]) -> None:
        outer, self._checked = self._checked, dict.fromkeys(_shared_slots(ops))
        super().rewrite_ops(ops)
        self._checked = outer

    def rewrite_op(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        ends = [self._with_checked_slots(end) for end in _ends(op)]
        return self.copy(op, [*ends, *operands[len(ends) :]])

    def _with_checked_slots(self, end: Value) -> Value:
        shared = [(position, slot) for position, slot in _slots(end) if slot in self._checked]
        (view,) = self.lookup([end])
        if not shared:
            return view
        assert view.producer is not None
        access = view.producer.access
        dims = list(access.index.dims)
        for position, slot in shared:
            self._checked[slot] = self._checked[slot] or self._check(*slot, end.root.name)
            dims[position] = Point(self._checked[slot])
        index = dataclasses.replace(access.index, dims=tuple(dims))
        return as_ref(self, access.replace(index=index))

    def _check(self, index: Value, size: int, name: str) -> Value:
        (index,) = self.lookup([index])
        message = f"a DMA's index is out of bounds for {name}, which has {size} slots"
        is_inside = self.apply(_is_below, index, size=size)
        self.add("debug_check", [is_inside], (), {"message": message, "enabled": True})
        return self.apply(lax.bitwise_and, index, size - 1)
