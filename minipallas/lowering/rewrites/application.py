"""Applies a user's passes, once each, and then their rewrites until none matches."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from typing import Any

from jax import lax

from ...core import errors
from ..analysis.integers import counter_facts
from ..failures import failure_summary
from ..importer import trace
from ..ir import ConstantOp, ForOp, Kernel, LoadOp, Op, Region, Step, Value
from ..legaliser import chain_text
from ..rewriter import Rewriter, drop_dead_code
from ..table import Pass, Rewrite, Rule
from .graph import Graph
from .patterns import Pattern

# Rewrites may make a kernel this many times as long, and this many ops longer.
_MOST_GROWTH, _SPARE_OPS = 16, 2000
# What Python and NumPy say of a write to one of the read-only stand-ins.
_REFUSED_WRITE = re.compile(
    "read-only|item assignment|item deletion|'(mappingproxy|tuple)' object has no"
)
_HOW_TO_CHANGE_OPS = (
    "Ops, their parameters and their values are read-only. "
    "To change an op, call graph.replace(op, fn, *values)."
)


class Rewrites:
    """A user's passes and rewrites. `note_use` is called with each rule that finds work."""

    def __init__(
        self, rules: Sequence[Rule], depth_limit: int, target: str, note_use: Callable[[Rule], None]
    ) -> None:
        self._rules, self._depth_limit, self._target = rules, depth_limit, target
        self._note_use = note_use

    def apply(self, kernel: Kernel) -> Kernel:
        for rule in self._rules:
            if isinstance(rule.action, Pass):
                kernel = drop_dead_code(self._run_pass(rule, rule.action, kernel))
        patterns = {x: Pattern(x.action) for x in self._rules if isinstance(x.action, Rewrite)}
        for rule, pattern in patterns.items():
            if (failure := pattern.problem()) is not None:
                remedy = "Give `like` arguments that it takes."
                raise self._fault(
                    rule, "its pattern", failure_summary(failure), remedy, rule.location
                )
        most = _MOST_GROWTH * len(list(kernel.body.walk())) + _SPARE_OPS
        while patterns:
            editor = _Editor(kernel, lambda editor, op: self._rewrite(editor, op, patterns))
            kernel = drop_dead_code(editor.edited())
            if editor.last is None:
                break
            if len(list(kernel.body.walk())) > most:
                raise self._endless(editor.last)
        return kernel

    def _run_pass(self, rule: Rule, action: Pass, kernel: Kernel) -> Kernel:
        graph = Graph(kernel)
        try:
            action.fn(graph)
        except Exception as failure:
            problem = failure_summary(failure)
            may_have_written = _REFUSED_WRITE.search(str(failure))
            remedy = _HOW_TO_CHANGE_OPS if may_have_written else ""
            raise self._fault(
                rule, f"the kernel {kernel.name}", problem, remedy, rule.location
            ) from failure

        def edit(editor: _Editor, op: Op) -> Sequence[Value] | None:
            if op not in graph._replacements:
                return None
            fn, values = graph._replacements[op]
            if not editor.visible.issuperset(values):
                problem = "uses a value that does not exist where that op runs"
                raise self._fault(rule, op.describe(), problem, "", op.location)
            editor.begin(rule, op)
            return self._results(editor, rule, op, fn, editor.lookup(values))

        return _Editor(kernel, edit).edited()

    def _rewrite(
        self, editor: _Editor, op: Op, patterns: dict[Rule, Pattern]
    ) -> Sequence[Value] | None:
        if len(op.results) != 1 or isinstance(op, ConstantOp) or op.result.is_ref:
            return None
        for rule, pattern in patterns.items():
            if rule.dtypes is not None and op.result.dtype not in rule.dtypes:
                continue
            # An op that has just been replaced may no longer be a part of the pattern.
            if (found := pattern.arguments(op)) is None or editor.has_changed(op, found):
                continue
            if len((step := editor.begin(rule, op)).chain()) > self._depth_limit:
                raise self._endless(step)
            args = editor.lookup([x.value for x in found])
            args = [
                editor.apply(lax.reshape, x, new_sizes=own.shape) for x, own in zip(args, found)
            ]
            assert isinstance(rule.action, Rewrite)
            return self._results(editor, rule, op, rule.action.fn, args)
        return None

    def _results(
        self, editor: _Editor, rule: Rule, op: Op, fn: Callable[..., Any], args: Sequence[Value]
    ) -> Sequence[Value]:
        self._note_use(rule)
        remedy = "Return the dtype of what is replaced, in a shape that broadcasts to its own."
        try:
            traced = trace(
                fn, [x.type for x in args], any(x.dtype.itemsize == 8 for x in op.results)
            )
        except errors.MinipallasError:
            raise
        except Exception as failure:
            problem = failure_summary(failure)
            raise self._fault(rule, op.describe(), problem, remedy, op.location) from failure
        types = traced.result_types
        if len(types) != len(op.results) or not all(map(_fits, types, op.results)):
            wanted = ", ".join(str(x.type) for x in op.results)
            problem = f"returned {', '.join(map(str, types)) or 'nothing'} instead of {wanted}"
            raise self._fault(rule, op.describe(), problem, remedy, op.location)
        return [
            editor.broadcast(new, old.shape)
            for new, old in zip(editor.splice(traced, args), op.results)
        ]

    def _fault(self, rule: Rule, op: str, problem: str, remedy: str, location: Any) -> Exception:
        return errors.RuleResultError(
            rule=str(rule),
            op=op,
            target=self._target,
            problem=problem,
            remedy=remedy,
            location=location,
        )

    def _endless(self, step: Step) -> Exception:
        chain = step.chain()
        fields: Any = {
            "op": chain[0].op.describe(),
            "target": self._target,
            "chain": chain_text(chain),
        }
        if len({each.rule for each in chain}) == len(chain):
            return errors.RuleDepthError(
                **fields, limit=self._depth_limit, location=step.op.location
            )
        remedy = "Keep the patterns out of the replacements, or use ir_pass, which runs once."
        return errors.RuleCycleError(**fields, remedy=remedy, location=step.op.location)


def _fits(type_: Any, value: Value) -> bool:
    sizes = zip(type_.shape[::-1], value.shape[::-1])
    is_smaller = len(type_.shape) <= value.ndim and all(new in (1, old) for new, old in sizes)
    return is_smaller and type_.dtype == value.dtype


class _Editor(Rewriter):
    """Copies a kernel, but for the ops to which `edit` gives new results.

    Attributes:
        visible: the old values that exist where the op at hand runs.
        last: the latest replacement.
    """

    def __init__(
        self, kernel: Kernel, edit: Callable[[_Editor, Op], Sequence[Value] | None]
    ) -> None:
        super().__init__(kernel)
        self._edit, self._replaced = edit, set[Value]()
        self.visible: set[Value] = set()
        self.last: Step | None = None

    def edited(self) -> Kernel:
        return self.kernel.replace(body=self.rewrite_region(self.kernel.body))

    def begin(self, rule: Rule, op: Op) -> Step:
        """New ops will say that they come of this."""
        self.last = self.origin = Step(rule, op, op.origin)
        self._replaced.update(op.results)
        return self.last

    def has_changed(self, op: Op, arguments: Sequence[Any]) -> bool:
        """Whether something between `op` and these arguments has been replaced."""
        seen, pending = {x.value for x in arguments}, list(op.operands)
        while pending:
            if (value := pending.pop()) not in seen:
                if value in self._replaced:
                    return True
                seen.add(value)
                pending += value.producer.operands if value.producer else ()
        return False

    def rewrite_region(self, region: Region, args: Sequence[Value] | None = None) -> Region:
        self.visible.update(region.args)
        new = super().rewrite_region(region, args)
        self.visible.difference_update(region.args, *(op.results for op in region.ops))
        return new

    def rewrite_op(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        results = self._edit(self, op)
        if results is None:
            results = self._copy_with_fresh_facts(op, operands)
        self.visible.update(op.results)
        return results

    def _copy_with_fresh_facts(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        """A rule may have changed an integer, so what followed from the operands is found anew."""
        changes = {}
        if isinstance(op, ForOp):
            counter, *carry = args = list(map(self.like, op.regions[0].args))
            counter.facts = counter_facts(*operands[:2])
            self.mapping.update(zip(op.regions[0].args, args))
            changes["regions"] = (self.rewrite_region(op.regions[0], [counter, *carry]),)
        results = self.copy(op, operands, **changes)
        if op.operands and not isinstance(op, LoadOp):
            for result in results:
                result.facts = None
        self.infer_facts(self.ops[-1])
        return results
