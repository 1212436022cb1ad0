"""Finds clashing writes of a TPU's cores, and uses of memory that a DMA is still moving."""

from __future__ import annotations

import collections
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from ...core.errors import MinipallasError, RaceError
from ...lowering.ir import (
    AccessOp,
    AddUpdateOp,
    CopyMarkOp,
    CopyStartedOp,
    CopyWaitedOp,
    Kernel,
    LoadOp,
    Op,
    StoreOp,
    SwapOp,
    Value,
)
from ...lowering.ir.indexing import Access, Gather, Index, Point
from ...lowering.passes.views import unpacked
from ..devices.sync import DMA_NOTES
from ..instrument import INT32, INT64, Instrumenter, first_where, index_text, is_foreign
from ..options import FAR_SPACES, Options

# A copy's mark holds its semaphore's number above these bits, and in them the total that must
# have been waited for on that semaphore before the copy is known to be over.
_TOTAL_BITS = 44
_TOTAL_MASK = (1 << _TOTAL_BITS) - 1


def _mark(number: Any, total: Any) -> Any:
    return (number.astype(np.int64) << _TOTAL_BITS) | total


def _semaphore_of(mark: Any) -> Any:
    return (mark >> _TOTAL_BITS).astype(np.int32)


def in_flight(mark: Any, waited: Any) -> Any:
    return (mark & _TOTAL_MASK) > waited


class RaceChecks(Instrumenter):
    """The base of the passes that raise `RaceError`."""

    def report_race(self, wrong: Value, access: Access, error: Any, *details: Value) -> None:
        """Reports the first wrong element, as `error(place, name, index, *its_details)`."""
        if not wrong.size:
            return
        if access.mask is not None:
            wrong = self.apply(jnp.logical_and, wrong, access.mask)
        name, count = access.ref.root.name, len(details)
        self.report(
            wrong,
            lambda place, *x: error(place, name, index_text(x[count:]), *x[:count]),
            lambda: [
                *(self.apply(first_where, wrong, detail) for detail in details),
                *self.first_position(wrong, access.index),
            ],
            warn=self.options.races_only_warn,
        )


class CoreChecks(RaceChecks):
    """Reports an element that two cores write. A twin records which core wrote each one last."""

    def __init__(self, kernel: Kernel, options: Options) -> None:
        super().__init__(kernel, options)
        is_shared_out = any(kernel.grid[axis].size != 1 for axis in kernel.parallel_axes)
        shared = kernel.with_role("input", "output") if is_shared_out else ()
        self._shared = {b.ref for b in shared if b.ref.space != "semaphore" and not b.discarded}
        # Each core has a copy of an input's block.
        self._shared -= {b.ref for b in kernel.operands if b.ref.space not in FAR_SPACES}

    def rewrite_op(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        # A DMA that adds is not atomic, unlike any other update.
        is_adding_copy = isinstance(op, AddUpdateOp) and op.params.get("what") == DMA_NOTES["what"]
        is_plain_write = isinstance(op, StoreOp | SwapOp) or is_adding_copy
        if isinstance(op, AccessOp) and is_plain_write and op.ref.root in self._shared:
            self._check(Access.unpack(operands, op.params))
        return self.copy(op, operands)

    def _check(self, access: Access) -> None:
        writers = self.twin("writers", access, INT32)
        if writers is None:
            return

        def error(place: str, name: str, index: str, other: Any) -> MinipallasError:
            return RaceError(
                ref=name,
                detail=f"the program {place} writes {index}, as did core {other - 1} before it",
                remedy='Give each core its own elements, or make the axis "arbitrary".',
            )

        writer, previous = self.apply(lax.add, self.core(), 1), self.load(writers)
        self.report_race(self.apply(is_foreign, previous, writer), access, error, previous)
        self.store(writers, writer)


def has_copies(kernel: Kernel) -> bool:
    return any(isinstance(op, CopyMarkOp) for op in kernel.body.walk())


class CopyChecks(RaceChecks):
    """Reports uses of memory in flight. Twins record the last copy from and into each element."""

    def __init__(self, kernel: Kernel, options: Options) -> None:
        super().__init__(kernel, options)
        self._first_numbers: dict[Value, int] = {}
        # An aliased pair is one memory at every moment if the input is not copied in blocks.
        self._joined = {out.ref: x.ref for x, out in kernel.aliases if not x.is_windowed}
        # How many ops start a copy from each memory, and how many one into it.
        self._starts = collections.Counter[tuple[Value, bool]]()
        count = 0
        for op in kernel.body.walk():
            if isinstance(op, CopyMarkOp):
                root = op.semaphore.root
                if root not in self._first_numbers:
                    self._first_numbers[root], count = count, count + root.size
            if isinstance(op, CopyStartedOp):
                self._starts[self._memory(op.access.ref), op.is_writing] += 1
        self._waited = self.state("bytes waited for", (max(count, 1),), INT64)

    def rewrite_op(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        if isinstance(op, CopyMarkOp):
            self._note(op.with_values(operands, ()), self._first_numbers[op.semaphore.root])
            return ()
        if isinstance(op, AccessOp):
            directions = (True,) if isinstance(op, LoadOp) else (True, False)
            for writes in (x for x in directions if self._starts[self._memory(op.ref), x]):
                access, _ = unpacked(self, Access.unpack(operands, op.params))
                for marks in self._marks(access, writes):
                    self._check(op, access, marks, writes)
        return self.copy(op, operands)

    def _note(self, op: CopyMarkOp, first_number: int) -> None:
        number = self.apply(lax.add, op.position, first_number)
        total = Access(self._waited, Index((Point(number),)))

        def total_after(*amounts: Value) -> Value:
            reached = self.load(total)
            for amount in amounts:
                reached = self.apply(lax.add, reached, self.convert(amount, INT64))
            return reached

        if isinstance(op, CopyWaitedOp):
            self.store(total, total_after(op.size))
            return
        assert isinstance(op, CopyStartedOp)
        self._note_start(total.index, end := total_after(op.count, op.size))
        access, is_whole = unpacked(self, op.access)
        if is_whole and (twins := self._marks(access, op.is_writing)):
            latest, *rest = twins
            for earlier in rest:
                kept, displaced = self.load(earlier), self.load(latest)
                self.store(earlier, self.apply(lax.select, self._is_live(kept), kept, displaced))
            self.store(latest, self.apply(_mark, number, end))

    def _memory(self, ref: Value) -> Value:
        return self._joined.get(ref.root, ref.root)

    def _marks(self, access: Access, writes: bool) -> list[Access]:
        """The twin of the last copy. Copies from one place may overlap, so it can have a second."""
        starts = self._starts[self._memory(access.ref), writes]
        kinds = ["incoming copies"] if writes else ["outgoing copies", "earlier outgoing copies"]
        is_joined = access.ref.root in self._joined
        twins = (self.twin(kind, access, INT64, is_joined) for kind in kinds[:starts])
        return [twin for twin in twins if twin is not None]

    def _is_live(self, mark: Value) -> Value:
        """Whether each copy has yet to be waited for."""
        numbers = self.apply(_semaphore_of, mark)
        index = (
            Index((Gather(numbers),), numbers.shape) if numbers.ndim else Index((Point(numbers),))
        )
        return self._is_in_flight(mark, index)

    def _is_in_flight(self, mark: Value, semaphores: Index) -> Value:
        return self.apply(in_flight, mark, self.load(Access(self._waited, semaphores)))

    def _note_start(self, semaphore: Index, total: Value) -> None:
        """Lets a subclass record that a copy is over once `total` has been waited for."""

    def _check(self, op: Op, access: Access, marks: Access, writes: bool) -> None:
        wrong = self._is_live(self.load(marks))
        use = "read" if isinstance(op, LoadOp) else "written"
        direction = "into" if writes else "from"

        def error(place: str, name: str, index: str) -> MinipallasError:
            return RaceError(
                ref=name,
                detail=f"{index} is {use} {place}, before the wait for a DMA {direction} it",
                remedy="Call the copy's wait() first.",
            )

        self.report_race(wrong, access, error)
