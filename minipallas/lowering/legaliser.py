"""Rewrites a kernel through the table until only native ops remain. It builds no MLIR."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from ..core import errors
from ..core.errors import MinipallasError
from .failures import failure_summary
from .importer import Traced, trace
from .ir import ArrayType, ConstantOp, ForeignOp, Kernel, Op, Region, Step, Type, Value, is_64_bit
from .rewriter import Rewriter, drop_dead_code, drop_dead_ops
from .table import TABLE, Defer, Expand, Native, Overlay, Reject, Rule, Widen
from .target import Target
from .widening import widen_op

_SHOWN_STEPS = 8


@dataclasses.dataclass
class _Frame:
    """An expansion whose ops are being lowered."""

    step: Step
    body: Region
    remaining: Iterator[Op]


@dataclasses.dataclass
class _Obstacles:
    """Why rules do not apply to an op.

    Attributes:
        missing: a dtype of the op that the target lacks.
        unmet: the complaint about a parameter that the built-in rules ignore.
        reasons: the answers of guards.
        native_dtypes: the dtypes in which the op would be native.
    """

    missing: np.dtype | None
    unmet: str | None
    reasons: list[str]
    native_dtypes: set[np.dtype]

    @classmethod
    def of(cls, op: Op, target: Target) -> _Obstacles:
        dtypes = [x.type.dtype for x in op.results + op.operands]
        missing = next(itertools.filterfalse(target.matrix.holds, dtypes), None)
        return cls(missing, None if target.is_plain_jax else _unmet_parameter(op), [], set())


class Legaliser(Rewriter):
    """Calls `refuse` with each problem. If that returns, the op stays and the pass goes on."""

    def __init__(
        self,
        kernel: Kernel,
        target: Target,
        overlay: Overlay,
        refuse: Callable[[MinipallasError], None],
        keep_rules: bool = False,
    ) -> None:
        super().__init__(kernel)
        self._keep_rules = keep_rules
        self.rules_used: set[Rule | None] = set()
        self._target, self._overlay, self._refuse = target, overlay, refuse
        self._candidates = functools.cache(lambda op: [*TABLE.candidates(op, target.name, overlay)])

    def run(self) -> Kernel:
        return drop_dead_code(super().run())

    def rewrite_op(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        if self._keep_rules and op.rule is not None:
            return self.copy(op, operands)
        stack: list[_Frame] = []
        self._lower(op, stack)
        while stack:
            frame = stack[-1]
            inner = next(frame.remaining, None)
            if inner is not None:
                self._lower(inner, stack)
            else:
                stack.pop()
                self.mapping.update(zip(frame.step.op.results, self.lookup(frame.body.results)))
        return self.lookup(op.results)

    def _lower(self, op: Op, stack: list[_Frame]) -> None:
        """Appends `op` if it is native, or else pushes what replaces it."""
        op = op.with_values(self.lookup(op.operands), op.results)
        self.location = op.location
        rule = None
        try:
            rule = self._choose(op)
            self.rules_used.add(rule)
            if rule is not None and not isinstance(rule.action, Native | Defer):
                stack.append(self._replace(op, rule))
                return
        except MinipallasError as problem:
            rule = None
            self._refuse(problem)
        self.mapping.update(zip(op.results, self.copy(op, op.operands, rule=rule)))

    def _choose(self, op: Op) -> Rule | None:
        """The first rule that applies. None leaves an array constant for the pipeline to hoist."""
        target, obstacles = self._target, _Obstacles.of(op, self._target)
        is_array_constant = isinstance(op, ConstantOp) and op.result.ndim
        if obstacles.missing is None and is_array_constant and not target.is_plain_jax:
            return None
        if rule := self._first_that_applies(op, self._candidates(op.name), obstacles):
            return rule
        raise self._no_rule(op, obstacles.missing, obstacles.reasons, obstacles.native_dtypes)

    def _first_that_applies(self, op: Op, rules: list[Rule], obstacles: _Obstacles) -> Rule | None:
        """Raises the error of a rule that rejects `op`. Notes in `obstacles` why others fail."""
        target, missing, unmet = self._target, obstacles.missing, obstacles.unmet
        for rule in rules:
            action = rule.action
            if (missing is not None or unmet) and rule not in self._overlay.rules:
                obstacles.reasons += filter(None, [unmet])
                break
            if rule.dtypes is not None and op.dtype not in rule.dtypes:
                continue
            if isinstance(action, Widen) and (op.dtype is None or not action.wider(op.dtype)):
                continue
            if isinstance(action, Native) and action.cell is not None:
                row, dtype = action.cell(op)
                if not target.matrix.supports(row, dtype):
                    obstacles.native_dtypes |= target.matrix.rows.get(row, set())
                    continue
            reason = self._ask_guard(rule, op)
            if reason is None:
                if isinstance(action, Reject):
                    raise self._rejection(op, action)
                return rule
            if reason and not isinstance(action, Reject):
                obstacles.reasons.append(reason)
        return None

    def _ask_guard(self, rule: Rule, op: Op) -> str | None:
        """Why the rule does not apply, or None. A user's guard is shown a read-only copy."""
        if rule.guard is None:
            return None
        if rule not in self._overlay.rules:
            return rule.guard(op, self._target)
        shown = dataclasses.replace(op, params=types.MappingProxyType(dict(op.params)))
        try:
            return rule.guard(shown, self._target)
        except MinipallasError:
            raise
        except Exception as failure:
            problem = f"has a guard that {failure_summary(failure)}"
            remedy = "A guard only reads the op, and returns None or a reason."
            raise self._bad_result(op, rule, problem, remedy) from failure

    def _replace(self, op: Op, rule: Rule) -> _Frame:
        step = Step(rule, op, op.origin)
        self._check_chain(step)
        self.origin = step
        with self.region() as body:
            if isinstance(rule.action, Widen):
                body.results = tuple(widen_op(self, op, rule.action))
            else:
                body.results = tuple(self.splice(self._expansion(op, rule), op.operands))
        drop_dead_ops(body)
        return _Frame(step, body, iter(body.ops))

    def _expansion(self, op: Op, rule: Rule) -> Traced:
        assert isinstance(rule.action, Expand)
        expected = tuple(result.type for result in op.results)
        params = tuple(rule.action.arguments(op.params).items())
        key = rule.action, tuple(operand.type for operand in op.operands), expected, params
        try:
            traced = (_trace_cached if _is_hashable(params) else _trace_expansion)(*key)
        except MinipallasError as problem:
            problem.location = op.location
            raise
        except Exception as failure:
            raise self._bad_result(op, rule, failure_summary(failure)) from failure
        if tuple(traced.result_types) != expected:
            got, wanted = (
                ", ".join(map(str, x)) or "nothing" for x in (traced.result_types, expected)
            )
            raise self._bad_result(op, rule, f"returned {got} instead of {wanted}")
        return traced

    def _bad_result(self, op: Op, rule: Rule, problem: str, remedy: str = "") -> MinipallasError:
        return errors.RuleResultError(
            rule=str(rule),
            op=op.describe(),
            target=self._target.label,
            problem=problem,
            remedy=remedy or "A rule takes the op's operands and returns its shapes and dtypes.",
            location=op.location,
        )

    def _check_chain(self, step: Step) -> None:
        chain = step.chain()
        fields = {"op": chain[0].op.describe(), "target": self._target.label}
        if any(_same_work(earlier, step) for earlier in chain[:-1]):
            raise errors.RuleCycleError(
                **fields, chain=chain_text(chain), location=step.op.location
            )
        if len(chain) > self._overlay.depth_limit:
            raise errors.RuleDepthError(
                **fields,
                limit=self._overlay.depth_limit,
                chain=chain_text(chain),
                location=step.op.location,
            )

    def _rejection(self, op: Op, action: Reject) -> MinipallasError:
        if action.error is not None:
            problem = action.error(op, self._target)
            problem.location = op.location
            return problem
        return errors.UnsupportedOpError(
            target=self._target.label,
            op=describe_in_context(op),
            reason=action.reason,
            remedy=action.remedy or _OUTSIDE,
            location=op.location,
        )

    def _no_rule(
        self, op: Op, missing: np.dtype | None, reasons: list[str], native: set[np.dtype]
    ) -> MinipallasError:
        fields: dict[str, Any] = {
            "target": self._target.label,
            "op": describe_in_context(op),
            "location": op.location,
        }
        if missing is not None:
            remedy = self._target.dtype_remedy(missing)
            return errors.UnsupportedDtypeError(**fields, dtype=str(missing), remedy=remedy)
        if native and not reasons:
            remedy = f"Convert to one of {', '.join(sorted(map(str, native)))}."
            return errors.UnsupportedDtypeError(
                **fields, dtype=f"{op.dtype} {op.name}", remedy=remedy
            )
        reason = "; ".join(list(dict.fromkeys(reasons))[:3]) or "it has no rule for this op"
        return errors.UnsupportedOpError(**fields, reason=reason, remedy=_OUTSIDE)


class EarlyLegaliser(Legaliser):
    """Applies only the user's rules, and the deferrals to one pass. Other ops get no rule yet."""

    def __init__(self, *arguments: Any, for_pass: str) -> None:
        super().__init__(*arguments)
        self._deferral = Defer(for_pass)

    def has_work(self) -> bool:
        names = {op.name for op in self.kernel.body.walk()}
        return any(self._is_early(rule) for name in names for rule in self._candidates(name))

    def _is_early(self, rule: Rule) -> bool:
        return rule.action == self._deferral or rule in self._overlay.rules

    def _choose(self, op: Op) -> Rule | None:
        if isinstance(op, ConstantOp) and op.result.ndim:
            return None
        rules = list(itertools.takewhile(self._is_early, self._candidates(op.name)))
        return self._first_that_applies(op, rules, _Obstacles.of(op, self._target))


_OUTSIDE = "Compute it outside the kernel, or give it a rule with minipallas.lowering.expand."


def _unmet_parameter(op: Op) -> str | None:
    """Why the built-in rules for a chip cannot serve `op`, if it has a parameter they ignore."""
    definition = op.definition
    if isinstance(op, ForeignOp):
        return None
    for name, value in op.params.items():
        is_read = name in definition.params or name in definition.notes
        if not is_read and value is not definition.fixed.get(name):
            return f"it cannot honour {name}={value}"
    return None


def describe_in_context(op: Op) -> str:
    """Describes `op`, and the user's op if this one comes from its expansion."""
    if op.origin is None:
        return op.describe()
    return f"{op.describe()}, needed for {op.origin.chain()[0].op.describe()}"


def _trace_expansion(
    action: Expand, types: tuple[Type, ...], results: tuple[Type, ...], params: Any
) -> Traced:
    wide = any(isinstance(result, ArrayType) and is_64_bit(result.dtype) for result in results)
    return trace(functools.partial(action.fn, **dict(params)), types, wide)


# One step at a time: caching whole chains would bypass the depth limit and the overlay.
_trace_cached = functools.lru_cache(maxsize=4096)(_trace_expansion)


def _is_hashable(value: Any) -> bool:
    try:
        hash(value)
    except TypeError:
        return False
    return True


def _same_work(a: Step, b: Step) -> bool:
    def signature(op: Op) -> tuple[Any, ...]:
        return op.name, [x.type for x in (*op.operands, *op.results)], repr(op.params)

    return a.rule is b.rule and signature(a.op) == signature(b.op)


def chain_text(chain: list[Step]) -> str:
    lines = [f"  {step.op.describe()}: {step.rule}" for step in chain]
    if len(lines) > _SHOWN_STEPS:
        half = _SHOWN_STEPS // 2
        # Every rule is shown once; only its repeats are left out.
        middle = [
            x for x in dict.fromkeys(lines[half:-half]) if x not in lines[:half] + lines[-half:]
        ]
        left_out = len(lines) - _SHOWN_STEPS - len(middle)
        if left_out:
            middle.append(f"  ({left_out} repeats)")
        lines = [*lines[:half], *middle, *lines[-half:]]
    return "\n".join(lines)
