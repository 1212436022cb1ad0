"""`verify`: tries rules against plain JAX, and finds the smallest input on which one fails."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from ...core import errors
from ...core.calls.launch import call_p
from ...core.dtypes import COMMON_DTYPES, is_float
from ...core.language import hostcall
from ...lowering.ir import DEFINITIONS, Trait, is_64_bit
from ...lowering.op_names import require_known_op
from ...lowering.pipeline import Pipeline
from ...lowering.table import SEVERAL_OPS, Rule
from ...lowering.target import Target
from ..check.targets import get_target, host_target, retarget
from ..check.verdicts import launches_of
from ..text import paint, plural, progress
from . import probes
from .accuracy import Error, Judge, Tolerance, worst
from .probes import Probe
from .rules_file import RulesFile

_RULE_FAULTS = (errors.RuleCycleError, errors.RuleDepthError, errors.RuleResultError)
_SEEDS = 4
_SWEEP_SHAPE = (64, 128)
_MOST_SIMPLIFIED = 24

Arrays = list[np.ndarray]


@dataclasses.dataclass(frozen=True)
class Failure:
    expression: str
    inputs: Arrays
    problem: str

    def lines(self) -> list[str]:
        inputs = [f"{name} = {_array_text(x)}" for name, x in zip("xyz", self.inputs)]
        return [self.expression, *inputs, *self.problem.splitlines()]


@dataclasses.dataclass(frozen=True)
class Verdict:
    rule: Rule
    target: str
    cases: int
    failure: Failure | None
    errors: Sequence[Error] = ()  # The largest for each float dtype.

    @property
    def ok(self) -> bool:
        return self.failure is None and (self.cases > 0 or self.rule.kind == "reject")

    def to_json(self) -> dict[str, Any]:
        failure = self.failure and {
            "expression": self.failure.expression,
            "inputs": list(map(_array_text, self.failure.inputs)),
            "problem": self.failure.problem,
        }
        fields = {"rule": self.rule.name, "op": self.rule.op, "target": self.target, "ok": self.ok}
        errors = [error.to_json() for error in self.errors]
        return {**fields, "cases": self.cases, "failure": failure, "largest_errors": errors}

    def __str__(self) -> str:
        head = f"{self.rule} for {self.rule.op} on {self.target}"
        errors = "".join(f"\n      largest error: {error}" for error in self.errors)
        if self.failure is not None and not self.cases:
            return f"{paint('FAIL', 'red')}  {head} is unverified: {self.failure.problem}"
        if self.rule.kind == "reject":
            return f"{paint('skip', 'dim')}  {head}: it computes nothing"
        if self.ok:
            return f"{paint('pass', 'green')}  {head}: {plural(self.cases, 'case')}{errors}"
        if self.failure is None:
            advice = ". Give it `examples`" if self.rule.kind == "pass" else ""
            unreached = f"no trial reached this rule, so it is unverified{advice}"
            return f"{paint('FAIL', 'red')}  {head}: {unreached}"
        lines = "".join(f"\n        {line}" for line in self.failure.lines())
        return f"{paint('FAIL', 'red')}  {head}. The smallest failing input:{lines}{errors}"


def _array_text(array: np.ndarray) -> str:
    shown = array.astype(np.float64) if array.dtype.kind not in "biuf" else array
    elements = " ".join(np.array2string(shown, separator=", ", threshold=32).split())
    return f"{array.dtype}{list(array.shape)} {elements}"


def verify(rules: RulesFile, target: Target | None, tolerance: Tolerance) -> list[Verdict]:
    """A rule runs in the simulator of its own backend, or else of `target`, or else on the CPU."""
    mistyped = {rule: failure for rule in rules.rules if (failure := _unknown_op(rule))}
    # With one of those in force, no kernel would be lowered at all.
    usable = dataclasses.replace(
        rules, entries=tuple(x for x in rules.entries if x not in mistyped)
    )
    verdicts = []
    for rule in rules.rules:
        own = target if target and rule.target in (None, target.name) else None
        with usable.scope():
            own = own or get_target(rule.target or host_target())
            if rule in mistyped:
                verdicts.append(Verdict(rule, own.label, 0, mistyped[rule]))
            else:
                verdicts.append(verify_rule(rule, own, tolerance))
    return verdicts


def _unknown_op(rule: Rule) -> Failure | None:
    try:
        if rule.primitive is None and rule.op != SEVERAL_OPS:
            require_known_op(rule.op, rule.kind, "primitive", rule.location)
    except errors.ArgumentError as problem:
        return Failure(rule.op, [], f"{problem.summary}. {problem.remedy}")
    return None


def verify_rule(rule: Rule, target: Target, tolerance: Tolerance) -> Verdict:
    """Tries one rule, which must be in force."""
    dtypes = [x for x in COMMON_DTYPES if rule.dtypes is None or x in rule.dtypes]
    dtypes += [x for x in rule.dtypes or () if x not in dtypes]
    if rule.dtypes is None:  # The exotic ones are tried only if the rule names them.
        dtypes = [x for x in dtypes if "float8" not in x.name and "int4" not in x.name]
    uses = probes.probes_for(rule)
    trials = [_Trial(rule, target, probe, tolerance) for probe in uses]
    is_elementwise = Trait.ELEMENTWISE in DEFINITIONS[rule.op].traits
    shapes = *probes.SHAPES, *(() if is_elementwise else probes.LONG_SHAPES), _SWEEP_SHAPE
    cases, failure = 0, None
    for shape, dtype, trial in progress(rule.name, list(itertools.product(shapes, dtypes, trials))):
        # After a failure only the sweep goes on, to find how bad it gets.
        with jax.enable_x64(is_64_bit(dtype)):
            for inputs in (
                trial.inputs(dtype, shape) if not failure or shape == _SWEEP_SHAPE else ()
            ):
                if (problem := trial.run(inputs)) is None:
                    break
                cases += 1
                if problem and failure is None:
                    failure = trial.smallest(inputs, problem)
                if problem and shape != _SWEEP_SHAPE:
                    break
    errors = [error for trial in trials for error in trial.errors if is_float(error.dtype)]
    groups = [
        [x for x in errors if x.dtype == each] for each in dict.fromkeys(x.dtype for x in errors)
    ]
    return Verdict(rule, target.label, cases, failure, list(map(worst, groups)))


def sweep(rule: Rule, target: Target, dtype: np.dtype, tolerance: Tolerance) -> Error | None:
    """The largest error of a rule that is in force, if it is reached in this dtype."""
    trials = [_Trial(rule, target, probe, tolerance) for probe in probes.probes_for(rule)]
    with jax.enable_x64(is_64_bit(dtype)):
        for trial in trials:
            for inputs in trial.inputs(dtype, _SWEEP_SHAPE):
                trial.run(inputs)
    return max((x for trial in trials for x in trial.errors), key=lambda x: x.ulps, default=None)


def _inputs(dtype: np.dtype, shape: tuple[int, ...], arity: int) -> Iterator[Arrays]:
    if shape == (1,) and arity < 3:  # Every combination of edge values, the simplest first.
        for values in itertools.product(probes.edge_values(dtype), repeat=arity):
            yield [np.full(shape, value) for value in values]
    for edges, seed in itertools.product((False, True), range(_SEEDS)):
        yield probes.inputs_for(dtype, shape, arity, edges, seed)


def _inputs_like(like: Sequence[Any], dtype: np.dtype) -> Iterator[Arrays]:
    """Inputs in the shapes of a rewrite's own examples, for any dtype that those have."""
    for seed in range(_SEEDS if any(x.dtype == dtype for x in like) else 0):
        yield [
            probes.inputs_for(x.dtype, x.shape, len(like), False, seed)[n]
            for n, x in enumerate(like)
        ]


class _Trial:
    """Runs one probe, in a kernel and in plain JAX."""

    def __init__(self, rule: Rule, target: Target, probe: Probe, tolerance: Tolerance) -> None:
        self._rule, self._target, self._probe, self._tolerance = rule, target, probe, tolerance
        self._compiled: dict[Any, Callable[..., Any] | None] = {}
        self._judge = Judge(rule.op, probe, tolerance)
        self.errors: list[Error] = []

    def inputs(self, dtype: np.dtype, shape: tuple[int, ...]) -> Iterable[Arrays]:
        if (like := getattr(self._rule.action, "like", None)) and shape == probes.SHAPES[0]:
            return map(self._judge.admitted, _inputs_like(like, dtype))
        if not probes.uses(self._probe, self._rule.op, dtype, shape):
            return []
        if shape == _SWEEP_SHAPE:
            return self._judge.sweep(dtype, shape)
        return map(self._judge.admitted, _inputs(dtype, shape, self._probe.arity))

    def _kernel(self, inputs: Arrays) -> Callable[..., Any] | None:
        """The probe as a kernel, or None if it skips the rule or is refused anyway."""
        if (key := tuple((x.shape, x.dtype) for x in inputs)) not in self._compiled:
            (launch,) = launches_of(probes.as_kernel(self._probe.fn), inputs)
            launch = retarget(launch, self._target, simulate=True)
            pipeline = Pipeline(launch, self._target, collect=True)
            usable = pipeline.run() is not None and self._rule in pipeline.rules_used
            for problem in pipeline.problems:
                if isinstance(problem, _RULE_FAULTS) and self._rule in pipeline.rules_used:
                    raise problem
            exact = {"xla_allow_excess_precision": False}
            call = jax.jit(lambda *xs: call_p.bind(*xs, launch=launch), compiler_options=exact)
            self._compiled[key] = call if usable else None
        return self._compiled[key]

    def run(self, inputs: Arrays) -> str | None:
        """What is wrong, "" if nothing is, or None if this is no test of the rule."""
        try:
            expected = self._judge.plain(inputs)
        except (NotImplementedError, TypeError, ValueError):
            return None
        try:
            kernel = self._kernel(inputs)
            if kernel is None:
                return None
            with hostcall.original_errors():
                actual = list(map(np.asarray, kernel(*inputs)))
        except errors.MinipallasError as problem:
            return f"{type(problem).__name__}: {problem.summary}"
        self.errors.append(error := self._judge.error(inputs, actual))
        if error.is_allowed:
            return ""
        wanted, got = (", ".join(map(_array_text, arrays)) for arrays in (expected, actual))
        return f"plain JAX gives {wanted}\nthe rule gives  {got}\nerror: {error.ulps:.3g} ULPs"

    def smallest(self, inputs: Arrays, problem: str) -> Failure:
        while True:
            simpler = (
                (x, found) for x in _simpler(inputs) if self._accepts(x) and (found := self.run(x))
            )
            step = next(simpler, None)
            if step is None:
                return Failure(self._probe.source, inputs, problem)
            inputs, problem = step

    def _accepts(self, inputs: Arrays) -> bool:
        is_in_range = all(self._tolerance.holds(x).all() for x in inputs)
        return is_in_range and probes.uses(
            self._probe, self._rule.op, inputs[0].dtype, inputs[0].shape
        )


def _simpler(inputs: Sequence[np.ndarray]) -> Iterator[Arrays]:
    """Smaller arrays, and then the same ones with an element made plainer."""
    if len({(x.shape, x.dtype) for x in inputs}) > 1:
        return
    for axis, size in enumerate(inputs[0].shape):
        if size == 1 and inputs[0].ndim > 1:
            yield [x.squeeze(axis) for x in inputs]
        parts = [range(size // 2), range(size // 2, size)]
        parts += (range(size - (size >> n)) for n in range(2, size.bit_length()))
        parts += [range(size - 1), range(1, size)]
        for part in parts if size > 1 else ():
            yield [np.take(x, part, axis) for x in inputs]
    plain = probes.edge_values(inputs[0].dtype)[:3]
    for number, array in enumerate(inputs if inputs[0].size <= _MOST_SIMPLIFIED else ()):
        for position in np.ndindex(array.shape):
            for value in itertools.takewhile(lambda x: x != array[position], plain):  # noqa: B023
                changed = array.copy()
                changed[position] = value
                yield [*inputs[:number], changed, *inputs[number + 1 :]]
