"""Orders a program's accesses to the same memory.

Triton spreads a tensor over threads as it likes, so the thread that reads an element need not be
the one that wrote it. Without a barrier between the two, the read may see the old value. Likewise,
one thread takes or releases a lock for all, so barriers keep the others' accesses inside it.
"""

from __future__ import annotations

from collections.abc import Sequence

from ...lowering.analysis.dependence import takes_locks
from ...lowering.analysis.footprints import Footprints
from ...lowering.analysis.overlap import may_meet
from ...lowering.ir import AllocOp, BarrierOp, Kernel, LoopOp, Op, Region, Trait, Value
from ...lowering.rewriter import Rewriter
from ..hardware import Gpu
from ..rules.memory import BARRIER
from ..tuning import crowded_loops

# Bounds the work per access in a kernel with very many of them.
_MOST_PENDING = 64


def insert_barriers(kernel: Kernel, target: Gpu) -> Kernel:
    plan = _Plan(kernel)
    plan.after.update(loop.regions[0] for loop in crowded_loops(kernel, target))
    return _Inserter(kernel, plan).run() if plan.before or plan.after else kernel


class _Plan:
    """A barrier goes `before` each of some ops, and `after` the last op of some regions."""

    def __init__(self, kernel: Kernel) -> None:
        self._footprints = footprints = Footprints(kernel)
        self._tracked = {x.op: x for memory in footprints.written for x in footprints.of(memory)}
        self._signals = _signals(kernel)
        # No other program sees these, so no lock guards them.
        self._private = {x.ref for x in kernel.with_role("scratch")}
        self._private |= {op.result for op in kernel.body.walk() if isinstance(op, AllocOp)}
        self.before: set[Op] = set()
        self.after: set[Region] = set()
        self._order(kernel.body, [])

    def _order(self, region: Region, pending: list[Op]) -> list[Op]:
        """Takes and returns the accesses since the last barrier."""
        for op in region.ops:
            if isinstance(op, BarrierOp):
                pending = []
            elif op in self._tracked:
                if len(pending) > _MOST_PENDING or any(self._clash(x, op) for x in pending):
                    self.before.add(op)
                    pending = []
                pending = [*pending, op]
            elif isinstance(op, LoopOp):
                pending = self._order_loop(op, pending)
            elif op.regions:
                branches = (self._order(branch, pending) for branch in op.regions)
                pending = list(dict.fromkeys(x for branch in branches for x in branch))
        return pending

    def _order_loop(self, loop: LoopOp, before: list[Op]) -> list[Op]:
        inside = [op for region in loop.regions for op in region.walk() if op in self._tracked]
        # A barrier ahead of the loop runs once, and leaves the loop free to be pipelined.
        if self._any_clash(before, inside):
            self.before.add(loop)
            before = []
        pending = before
        for region in loop.regions:
            pending = self._order(region, pending)
        # What one iteration leaves pending may stay so for any number of later ones.
        carried = [op for op in pending if op in inside]
        if self._any_clash(carried, inside, loop):
            self.after.add(loop.body)
        # A loop may end at its test, before its body has run at all.
        return list(dict.fromkeys([*before, *inside]))

    def _any_clash(self, earlier: list[Op], later: list[Op], loop: Op | None = None) -> bool:
        if len(earlier) * len(later) > _MOST_PENDING**2:
            return True
        return any(self._clash(x, y, loop) for x in earlier for y in later)

    def _clash(self, first: Op, second: Op, loop: Op | None = None) -> bool:
        """Whether two accesses need ordering; with `loop`, when in different iterations of it."""
        a, b = self._tracked[first], self._tracked[second]
        is_public = self._private.isdisjoint((a.memory, b.memory))
        if is_public and (first in self._signals) != (second in self._signals):
            return True
        if a.memory is not b.memory or not (a.writes or b.writes) or _commute(first, second):
            return False
        return may_meet(self._footprints, a, b, loop)


def _signals(kernel: Kernel) -> set[Op]:
    """The accesses by which programs may order their others, if any program can listen."""
    ops = list(kernel.body.walk())
    used = {x for op in ops for x in op.operands}
    used |= {x for op in ops for region in op.regions for x in region.results}
    signals = {op for op in ops if op.has(Trait.UPDATE) or op.params.get("volatile")}
    listens = takes_locks(kernel) or any(not used.isdisjoint(op.results) for op in signals)
    return signals if listens else set()


def _commute(first: Op, second: Op) -> bool:
    """Atomics of one kind give the same memory in either order."""
    kinds = {op.params.get("kind", op.name) for op in (first, second)}
    return first.has(Trait.UPDATE) and len(kinds) == 1 and kinds.isdisjoint(("xchg", "atomic_cas"))


class _Inserter(Rewriter):
    def __init__(self, kernel: Kernel, plan: _Plan) -> None:
        super().__init__(kernel)
        self._plan = plan

    def rewrite_op(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        if op in self._plan.before:
            self.ops.append(self._barrier())
        return self.copy(op, operands)

    def rewrite_region(self, region: Region, args: Sequence[Value] | None = None) -> Region:
        new = super().rewrite_region(region, args)
        if region in self._plan.after:
            new.ops.append(self._barrier())
        return new

    def _barrier(self) -> Op:
        return Op.make(
            "debug_barrier", (), (), {}, location=self.location, effectful=True, rule=BARRIER
        )
