"""Moves out of a loop what not every iteration needs to do.

A kernel for an ordered grid sets up under `pl.when(k == 0)`, finishes under a test for the last
step, and skips the steps that are masked out. Without those branches, a loop of loads and
arithmetic is left, which a compiler can pipeline.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, TypeGuard

from jax import lax

from ..analysis import intervals
from ..analysis.arithmetic import BOOL
from ..analysis.assumptions import Assumptions
from ..analysis.forms import Forms
from ..analysis.integers import between, bounds_of
from ..analysis.linear import Atom, Computed, Linear
from ..analysis.variation import Variation, memory_of
from ..ir import AccessOp, AllocOp, CondOp, ForeignOp, ForOp, Kernel, Op, Region, Trait, Value
from ..rewriter import Rewriter


def peel_branches(kernel: Kernel) -> Kernel:
    """Moves such branches, if they commute with the ops that they pass."""
    return _Peeler(kernel).run()


def trim_idle_iterations(kernel: Kernel) -> Kernel:
    """Narrows a loop to one range of iterations, if a condition makes all the others idle."""
    return _Trimmer(kernel).run()


def sink_results(kernel: Kernel) -> Kernel:
    """Computes after a loop each result that no iteration reads, if it follows from the others."""
    return _Sinker(kernel).run()


def _always_runs(op: Op) -> TypeGuard[ForOp]:
    return isinstance(op, ForOp) and bounds_of(op.lower)[1] < bounds_of(op.upper)[0]


def _constant_refs(kernel: Kernel) -> set[Value]:
    """The operands whose arrays nothing writes."""
    memory = memory_of(kernel)
    written = {memory.get(ref, ref) for ref in kernel.body.refs_written()}
    return {x.ref for x in kernel.operands} - written


def _is_a_when(op: Op) -> TypeGuard[CondOp]:
    return (
        isinstance(op, CondOp) and not op.results and len(op.regions) == 2 and not op.regions[0].ops
    )


def _within(op: Op) -> list[Op]:
    return [op, *(inner for region in op.regions for inner in region.walk())]


def _inputs(op: Op) -> list[Value]:
    """Every value that `op`, or an op in its regions, uses."""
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
        # The branches that ask for their iteration and nothing else.
        self._certain: set[Op] = set()

    def rewrite_op(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        if not _always_runs(op):
            return self.copy(op, operands)
        body, (lower, upper) = op.body, map(self._forms.of, (op.lower, op.upper))
        first = self._movable(body, body.ops, lower)
        last = self._movable(body, [x for x in body.ops[::-1] if x not in first], upper - 1)[::-1]
        self._run_once(body, first, *self.lookup([op.lower]))
        rest = Region(body.args, [x for x in body.ops if x not in first + last], body.results)
        self.location = op.location
        results = self.copy(op, operands, regions=(self.rewrite_region(rest),))
        if last:
            self._run_once(body, last, self.apply(lax.sub, *self.lookup([op.upper]), 1))
        return results

    def _run_once(self, body: Region, branches: list[Op], counter: Value) -> None:
        self.mapping[body.args[0]] = counter
        self.rewrite_ops(_sources(body, (x for op in branches for x in _inputs(op)))[0])
        for branch in branches:
            self.rewrite_ops(branch.regions[1].ops if branch in self._certain else [branch])

    def _movable(self, body: Region, ops: Sequence[Op], at: Linear) -> list[Op]:
        """The branches among `ops` that run only in the iteration `at`, and can pass the rest."""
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
        self._certain.update(
            op for op in moved if _is_a_when(op) and self._forms.of(op.index) == test
        )
        return moved

    def _runs_only_if(self, op: Op, test: Linear) -> bool:
        if not _is_a_when(op):
            return False
        condition = self._forms.of(op.index)
        known = Assumptions().given([(condition, 1)])
        return condition == test or (known is not None and known.imply((test, 1)))

    def _can_stand_alone(self, branch: Op, body: Region) -> bool:
        """Whether all that it takes from the loop follows from the counter."""
        ops, needed = _sources(body, _inputs(branch))
        if not needed.isdisjoint(body.args[1:]):
            return False
        is_repeatable = not any(op.effectful or isinstance(op, AllocOp) for op in ops)
        return is_repeatable and self._commute(ops, body.ops)

    def _commute(self, these: Sequence[Op], those: Sequence[Op]) -> bool:
        (reads, writes), (other_reads, other_writes) = map(self._effects, (these, those))
        return writes.isdisjoint(other_reads | other_writes) and reads.isdisjoint(other_writes)

    def _effects(self, ops: Sequence[Op]) -> tuple[set[Value | None], set[Value | None]]:
        """The memories that are read, and those written.

        None is a memory that each access reads and any unusual effect writes, to keep their order.
        """
        reads: set[Value | None] = set()
        writes: set[Value | None] = set()
        for op in (inner for each in ops for inner in _within(each)):
            for found, views in ((reads, op.reads), (writes, op.writes)):
                found.update(self._memory.get(view.root, view.root) for view in views)
            if isinstance(op, AccessOp):
                reads.add(None)
            is_usual = op.regions or isinstance(op, AccessOp) or not op.effectful
            if not is_usual or op.has(Trait.ATOMIC) or op.params.get("volatile"):
                writes.add(None)
        return reads, writes


class _Trimmer(Rewriter):
    def __init__(self, kernel: Kernel) -> None:
        super().__init__(kernel)
        self._forms, self._variation = Forms(kernel), Variation(kernel)
        self._constant_refs = _constant_refs(kernel)

    def rewrite_op(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        if not isinstance(op, ForOp) or op.results:
            return self.copy(op, operands)
        body = op.body
        acts = [x for x in body.ops if x.effectful]
        if len(acts) != 1 or not _is_a_when(branch := acts[0]):
            return self.copy(op, operands)
        if not self._holds_for_one_range(self._forms.of(branch.index), op):
            return self.copy(op, operands)
        test = _sources(body, branch.operands)[0]
        read = (view for each in test for x in _within(each) for view in x.reads)
        if not all(view.root in self._constant_refs for view in read):
            return self.copy(op, operands)
        limits = self._range_where(body, test, branch.index, *operands)
        at = body.ops.index(branch)
        ops = [*body.ops[:at], *branch.regions[1].ops]
        self.location = op.location
        return self.copy(op, limits, regions=(self.rewrite_region(Region(body.args, ops, ())),))

    def _holds_for_one_range(self, condition: Linear, loop: ForOp) -> bool:
        """Whether `condition` is a conjunction of comparisons that are linear in the counter."""

        def is_steady(atom: Atom) -> bool:
            return loop not in self._variation.of_atom(atom)

        counter, pending = self._forms.of(loop.counter).atom, [condition]
        while pending:
            form = pending.pop()
            if all(map(is_steady, form.terms)):
                continue
            atom = form.atom or (Linear(1) - form).atom  # The second is a negation.
            if not isinstance(atom, Computed):
                return False
            if atom.name == "and" and atom.type == BOOL and form.atom:  # Not a negated one.
                pending += atom.args
            elif atom.name != "lt" or not all(
                x is counter or is_steady(x) for x in atom.args[0].terms
            ):
                return False
        return True

    def _range_where(
        self, body: Region, test: list[Op], condition: Value, lower: Value, upper: Value
    ) -> Sequence[Value]:
        """Finds the range in which `condition` holds, with a cheap loop over scalars."""
        counter, first, end = self.like(body.args[0]), Value(lower.type), Value(lower.type)
        self.mapping[body.args[0]] = counter
        with self.region([counter, first, end]) as search:
            self.rewrite_ops(test)
            search.results = tuple(
                self.call(_widened, *self.lookup([condition]), counter, first, end)
            )
        limits = self.add("for", [lower, upper, upper, lower], [lower.type] * 2, regions=[search])
        for limit in limits:
            limit.facts = between(*intervals.union(bounds_of(lower), bounds_of(upper)))
        return limits


def _widened(holds: Any, counter: Any, first: Any, end: Any) -> tuple[Any, Any]:
    holds = holds.astype(bool)
    return lax.select(holds, lax.min(first, counter), first), lax.select(holds, counter + 1, end)


class _Sinker(Rewriter):
    """Drops each carry that no iteration reads, if it follows cheaply from the `carried` ones."""

    def rewrite_op(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        if not _always_runs(op) or not op.results:
            return self.copy(op, operands)
        body = op.body
        used = {x for inner in body.ops for x in _inputs(inner)} | set(body.results)
        own = {*body.args, *(x for inner in body.ops for x in inner.results)}
        pairs = enumerate(zip(body.args[1:], body.results))
        carried = {result: n for n, (arg, result) in pairs if arg in used and result in own}
        recipes = {
            n: recipe
            for n, arg in enumerate(body.args[1:])
            if arg not in used and (recipe := _recipe(body, body.results[n], carried)) is not None
        }
        kept = [n for n in range(len(op.results)) if n not in recipes]
        args = (body.args[0], *(body.args[1 + n] for n in kept))
        region = self.rewrite_region(Region(args, body.ops, tuple(body.results[n] for n in kept)))
        operands = self.lookup([op.lower, op.upper, *(op.carry[n] for n in kept)])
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
            if not is_cheap or op.effectful or op.regions or isinstance(op, ForeignOp):
                return None
            ops.append(op)
            needed.update(op.operands)
    return ops[::-1] if (needed - known).isdisjoint(body.args) else None
