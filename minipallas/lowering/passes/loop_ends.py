"""Moves out of a loop what only its first or its last round does.

A kernel for an ordered grid sets up under `pl.when(k == 0)` and finishes under a test for the last
step. Out of the way, those leave a loop of loads and arithmetic, which a compiler can pipeline.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from jax import lax

from ..analysis.assumptions import Assumptions
from ..analysis.forms import Forms
from ..analysis.integers import bounds_of
from ..analysis.linear import Linear
from ..analysis.variation import memory_of
from ..ir import Kernel, Op, Region, Trait, Value
from ..ir.definition import FOREIGN
from ..ir.indexing import views_read, views_written
from ..rewriter import Rewriter


def peel_branches(kernel: Kernel) -> Kernel:
    """Moves such branches, if they commute with the ops that they pass."""
    return _Peeler(kernel).run()


def sink_results(kernel: Kernel) -> Kernel:
    """Computes after a loop each result that no round reads, if it follows from the others."""
    return _Sinker(kernel).run()


def _always_runs(op: Op) -> bool:
    return op.name == "for" and bounds_of(op.operands[0])[1] < bounds_of(op.operands[1])[0]


def _within(op: Op) -> list[Op]:
    return [op, *(inner for region in op.regions for inner in region.walk())]


def _inputs(op: Op) -> list[Value]:
    """Every value that it, or an op in its regions, uses."""
    ops = _within(op)
    results = [x for each in ops for region in each.regions for x in region.results]
    return [x for each in ops for x in each.operands] + results


def _sources(body: Region, values: Iterable[Value]) -> tuple[list[Op], set[Value]]:
    """The ops of `body` that `values` come from, in order, and every value on the way."""
    ops, needed = [], set(values)
    for op in reversed(body.ops):
        if not needed.isdisjoint(op.results):
            ops.append(op)
            needed.update(_inputs(op))
    return ops[::-1], needed


class _Peeler(Rewriter):
    def __init__(self, kernel: Kernel) -> None:
        super().__init__(kernel)
        self._forms, self._memory = Forms(kernel), memory_of(kernel)
        self._certain: set[Op] = set()  # The branches that ask for their round and nothing else.

    def rewrite_op(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        if not _always_runs(op):
            return self.copy(op, operands)
        body, (lower, upper) = op.regions[0], map(self._forms.of, op.operands[:2])
        first = self._movable(body, body.ops, lower)
        last = self._movable(body, [x for x in body.ops[::-1] if x not in first], upper - 1)[::-1]
        self._run_once(body, first, operands[0])
        rest = Region(body.args, [x for x in body.ops if x not in first + last], body.results)
        self.location = op.location
        results = self.copy(op, operands, regions=(self.rewrite_region(rest),))
        if last:
            self._run_once(body, last, self.apply(lax.sub, operands[1], 1))
        return results

    def _run_once(self, body: Region, branches: list[Op], counter: Value) -> None:
        self.mapping[body.args[0]] = counter
        self.rewrite_ops(_sources(body, (x for op in branches for x in _inputs(op)))[0])
        for branch in branches:
            self.rewrite_ops(branch.regions[1].ops if branch in self._certain else [branch])

    def _movable(self, body: Region, ops: Sequence[Op], at: Linear) -> list[Op]:
        """The branches among `ops` that run only in the round `at`, and can pass the rest."""
        counter = self._forms.of(body.args[0])
        test = self._forms.compare("eq", counter, at)
        moved: list[Op] = []
        passed: list[Op] = []
        for op in ops:
            is_free = (
                self._runs_only_if(op, test)
                and self._can_stand_alone(op, body)
                and self._commute([op], passed)
            )
            (moved if is_free else passed).append(op)
        self._certain.update(op for op in moved if self._forms.of(op.operands[0]) == test)
        return moved

    def _runs_only_if(self, op: Op, test: Linear) -> bool:
        if op.name != "cond" or op.results or len(op.regions) != 2 or op.regions[0].ops:
            return False
        condition = self._forms.of(op.operands[0])
        known = Assumptions().given([(condition, 1)])
        return condition == test or (known is not None and known.imply((test, 1)))

    def _can_stand_alone(self, branch: Op, body: Region) -> bool:
        """Whether all that it takes from the loop follows from the counter."""
        ops, needed = _sources(body, _inputs(branch))
        if not needed.isdisjoint(body.args[1:]):
            return False
        is_repeatable = not any(op.effectful or op.name == "alloc" for op in ops)
        return is_repeatable and self._commute(ops, body.ops)

    def _commute(self, these: Sequence[Op], those: Sequence[Op]) -> bool:
        (reads, writes), (other_reads, other_writes) = map(self._effects, (these, those))
        return writes.isdisjoint(other_reads | other_writes) and reads.isdisjoint(other_writes)

    def _effects(self, ops: Sequence[Op]) -> tuple[set[Value | None], set[Value | None]]:
        """The memories that are read, and those written. Any unusual effect writes None."""
        reads: set[Value | None] = set()
        writes: set[Value | None] = set()
        for op in (inner for each in ops for inner in _within(each)):
            for found, views in ((reads, views_read(op)), (writes, views_written(op))):
                found.update(self._memory.get(view.root, view.root) for view in views)
            if op.has(Trait.ACCESS):
                reads.add(None)
            is_usual = op.regions or op.has(Trait.ACCESS) or not op.effectful
            if not is_usual or op.has(Trait.ATOMIC) or op.params.get("volatile"):
                writes.add(None)
        return reads, writes


class _Sinker(Rewriter):
    def rewrite_op(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        if not _always_runs(op) or not op.results:
            return self.copy(op, operands)
        body = op.regions[0]
        used = {x for inner in body.ops for x in _inputs(inner)} | set(body.results)
        carried = {body.results[n]: n for n, arg in enumerate(body.args[1:]) if arg in used}
        recipes = {
            n: recipe
            for n, arg in enumerate(body.args[1:])
            if arg not in used and (recipe := _recipe(body, body.results[n], carried)) is not None
        }
        kept = [n for n in range(len(op.results)) if n not in recipes]
        args = (body.args[0], *(body.args[1 + n] for n in kept))
        region = self.rewrite_region(Region(args, body.ops, tuple(body.results[n] for n in kept)))
        operands = [*operands[:2], *(operands[2 + n] for n in kept)]
        results = tuple(self.like(op.results[n]) for n in kept)
        if kept:
            self.copy(op, operands, regions=(region,), results=results)
        else:
            self.add("for", operands, (), op.params, regions=[region])
        found = dict(zip(kept, results))
        self.mapping.update((value, found[n]) for value, n in carried.items())
        for n, recipe in recipes.items():
            self.rewrite_ops(recipe)
            (found[n],) = self.lookup([body.results[n]])
        return [found[n] for n in range(len(op.results))]


def _recipe(body: Region, value: Value, known: Iterable[Value]) -> list[Op] | None:
    """The ops of `body` that make `value` of `known` ones and outer ones, if they are all cheap."""
    known, needed, ops = set(known), {value}, []
    for op in reversed(body.ops):
        if not (needed - known).isdisjoint(op.results):
            is_cheap = op.has(Trait.ELEMENTWISE) or op.has(Trait.MOVES) or not op.operands
            if not is_cheap or op.effectful or op.regions or op.definition is FOREIGN:
                return None
            ops.append(op)
            needed.update(op.operands)
    return ops[::-1] if (needed - known).isdisjoint(body.args) else None
