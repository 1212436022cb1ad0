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
from ...lowering.ir import AccessOp, Kernel, Op, SubcoreBarrierOp, SubcoreTurnOp, Value
from ...lowering.ir.indexing import Access
from ...lowering.passes.views import unpacked
from ..instrument import INT64
from ..options import Options
from .programs import CLASHES, PAST, kind_of
from .races import RaceChecks

# A twin holds a round times this, plus a subcore's number or `_SEVERAL`. Rounds count from 1.
_ROUND = 1 << 16
_SEVERAL = _ROUND - 1


def _is_another_in_this_round(previous: Any, own: Any) -> Any:
    return (previous // _ROUND == own // _ROUND) & (previous != own)


def _joined(previous: Any, own: Any) -> Any:
    return jnp.where(_is_another_in_this_round(previous, own), own | _SEVERAL, own)


class SubcoreChecks(RaceChecks):
    """Reports an element that one subcore changes and another uses, with no barrier between."""

    def __init__(self, kernel: Kernel, options: Options) -> None:
        super().__init__(kernel, options)
        shared = {
            x.ref for x in kernel.buffers if x.role != "scratch" or x.ref.space == "vmem_shared"
        }
        shared -= {ref for ref in shared if ref.space == "semaphore"}
        self._kinds: dict[Value, set[str]] = {}
        for op in kernel.body.walk():
            if isinstance(op, AccessOp) and op.ref.root in shared:
                self._kinds.setdefault(op.ref.root, set()).add(kind_of(op))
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
        kind, kinds, own = kind_of(op), self._kinds[op.ref.root], self.load(self._label)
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
