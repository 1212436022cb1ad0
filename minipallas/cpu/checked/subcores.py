"""Finds races between subcores that run in lockstep, which the grid no longer tells apart.

A *round* is the time between two barriers. Twins record which subcore last read, wrote and updated
each element that subcores share, and in which round. Only accesses of one round can race.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax

from ...core.errors import MinipallasError, RaceError
from ...lowering.ir import AccessOp, Kernel, Op, SubcoreBarrierOp, SubcoreTurnOp, Trait, Value
from ...lowering.ir.indexing import Access, Index
from ...lowering.passes.views import unpacked
from ..instrument import INT32, INT64
from ..options import Options
from .programs import CLASHES, PAST, UPDATE, kind_of
from .races import CopyChecks, RaceChecks, in_flight

# A twin holds a round times this, plus a subcore's number or `_SEVERAL`. Rounds count from 1.
_ROUND = 1 << 16
_SEVERAL = _ROUND - 1


def _is_another_in_this_round(previous: Any, own: Any) -> Any:
    return (previous // _ROUND == own // _ROUND) & (previous != own)


def _joined(previous: Any, own: Any) -> Any:
    return jnp.where(_is_another_in_this_round(previous, own), own | _SEVERAL, own)


def has_barriers(kernel: Kernel) -> bool:
    return any(isinstance(op, SubcoreBarrierOp) for op in kernel.body.walk())


def _is_shared(root: Value, kernel: Kernel) -> bool:
    is_operand = any(root is x.ref for x in kernel.buffers if x.role != "scratch")
    return root.space == "vmem_shared" or (is_operand and root.space != "semaphore")


def _kind(op: AccessOp) -> str:
    """A copy that adds into shared VMEM is atomic, which one into HBM is not."""
    return UPDATE if op.has(Trait.UPDATE) and op.ref.space == "vmem_shared" else kind_of(op)


class SubcoreCopyChecks(CopyChecks):
    """A copy that is in flight at a barrier stays so, for the other subcores, until the next."""

    def __init__(self, kernel: Kernel, options: Options) -> None:
        super().__init__(kernel, options)
        shape = self._waited.shape
        self._subcore = Access.whole(self.state("the subcore", (), INT32))
        # For each semaphore: who last started a copy on it, and the total that this will bring.
        self._starter = self.state("the starters", shape, INT32)
        self._started = self.state("bytes started", shape, INT64)
        self._at_barrier = {
            x: self.state(x.name, shape, INT64) for x in (self._waited, self._started)
        }

    def rewrite_op(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        if isinstance(op, SubcoreTurnOp):
            self.store(self._subcore, operands[0])
        elif isinstance(op, SubcoreBarrierOp):
            for totals, kept in self._at_barrier.items():
                self.store(Access.whole(kept), self.load(Access.whole(totals)))
        return super().rewrite_op(op, operands)

    def _note_start(self, semaphore: Index, total: Value) -> None:
        self.store(Access(self._starter, semaphore), self.load(self._subcore))
        self.store(Access(self._started, semaphore), total)

    def _is_in_flight(self, mark: Value, semaphores: Index) -> Value:
        refs = *self._at_barrier.values(), self._starter
        waited, started, starter = (self.load(Access(ref, semaphores)) for ref in refs)
        operands = mark, waited, started, starter, self.load(self._subcore)
        was_in_flight = self.apply(_was_anothers_at_the_barrier, *operands)
        return self.apply(lax.bitwise_or, super()._is_in_flight(mark, semaphores), was_in_flight)


def _was_anothers_at_the_barrier(
    mark: Any, waited: Any, started: Any, starter: Any, own: Any
) -> Any:
    return in_flight(mark, waited) & ~in_flight(mark, started) & (starter != own)


class SubcoreChecks(RaceChecks):
    """Reports an element that one subcore changes and another uses, with no barrier between."""

    def __init__(self, kernel: Kernel, options: Options) -> None:
        super().__init__(kernel, options)
        self._kinds: dict[Value, set[str]] = {}
        for op in kernel.body.walk():
            if isinstance(op, AccessOp) and _is_shared(op.ref.root, kernel):
                self._kinds.setdefault(op.ref.root, set()).add(_kind(op))
        self._label = Access.whole(self.state("the round and the subcore", (), INT64))

    def before_step(self) -> None:
        self._start_a_round()

    def _start_a_round(self) -> None:
        self.store(self._label, self.apply(lambda x: (x | _SEVERAL) + 1, self.load(self._label)))

    def rewrite_op(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        if isinstance(op, SubcoreBarrierOp):
            self._start_a_round()
            return ()
        if isinstance(op, SubcoreTurnOp):
            start = self.apply(lax.bitwise_and, self.load(self._label), ~_SEVERAL)
            self.store(self._label, self.apply(lax.add, start, self.convert(operands[0], INT64)))
            return ()
        if isinstance(op, AccessOp) and op.ref.root in self._kinds:
            self._check(op, Access.unpack(operands, op.params))
        return self.copy(op, operands)

    def _check(self, op: AccessOp, access: Access) -> None:
        kind, kinds, own = _kind(op), self._kinds[op.ref.root], self.load(self._label)
        if not any(kinds.intersection(CLASHES[each]) for each in kinds):
            return
        access, is_whole = unpacked(self, access)
        for other in (x for x in CLASHES[kind] if x in kinds):
            if twin := self.twin(f"subcore that {other}", access, INT64):
                self._report(access, kind, other, self.load(twin), own)
        if is_whole and (twin := self.twin(f"subcore that {kind}", access, INT64)):
            self.store(twin, self.apply(_joined, self.load(twin), own))

    def _report(self, access: Access, kind: str, other: str, previous: Value, own: Value) -> None:
        def error(place: str, name: str, index: str, *labels: Any) -> MinipallasError:
            theirs, ours = (int(label) % _ROUND for label in labels)
            who = "another" if theirs == _SEVERAL else f"subcore {theirs}"
            return RaceError(
                ref=name,
                detail=f"subcore {ours} {kind} {index}, which {who} {PAST[other]} with no barrier "
                f"between, {place}",
                remedy="Put a plsc.subcore_barrier() between the two.",
            )

        wrong = self.apply(_is_another_in_this_round, previous, own)
        self.report_race(wrong, access, error, previous, self.broadcast(own, previous.shape))
