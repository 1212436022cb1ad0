"""The way of a kernel from its trace to native ops. `check` and real lowering both take it."""

from __future__ import annotations

import collections
import copy
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import ClassVar

import numpy as np

from ..core import compat
from ..core.calls.eager import as_traced
from ..core.calls.launch import Launch, Operand
from ..core.errors import (
    ArgumentError,
    MinipallasError,
    RuleDepthError,
    UnsupportedDtypeError,
    UnsupportedKernelError,
    UnsupportedOpError,
)
from ..core.language.grid import named_axes
from ..core.settings import SIMULATORS, InterpretParams, reserve_stack
from .failures import reporting_failures
from .importer.walker import is_translated
from .ir import Kernel
from .legaliser import EarlyLegaliser, Legaliser
from .op_names import require_known_op
from .passes.block_checks import blocks_outside
from .passes.constants import hoist_constants
from .passes.empty_arrays import drop_empty_arrays, has_empty_arrays
from .passes.lockstep import run_in_lockstep
from .passes.meaning import lost_writes, uninitialised_sums
from .passes.narrowing import narrow
from .passes.order.pipelines import import_with_guards
from .passes.simplification import simplify
from .rewriter import drop_dead_code
from .rewrites.application import Rewrites
from .stages import Attempt, Check, Consult, Legalise, Pass, Stage
from .table import SEVERAL_OPS, Native, Overlay, Rule
from .target import Target


class Pipeline:
    """Lowers one launch for one target.

    Attributes:
        chip: the label of the target that was asked for, which may hand the kernel on.
        problems: with `collect`, every problem that was found; otherwise the first is raised.
        stages: the kernel after each pass, by the pass's name.
    """

    # The tests set this, to see each kernel that is recorded.
    inspect: ClassVar[Callable[[Pipeline, str], None] | None] = None

    def __init__(self, launch: Launch, target: Target, collect: bool = False) -> None:
        if target.is_chip:
            launch = as_traced(launch, f"lowering for {target.label}")
        self.launch = launch
        self.overlay: Overlay = launch.overlay or Overlay()
        self.target = self.overlay.target_for(target).for_launch(launch)
        self.chip = self.target.label
        self.problems: list[MinipallasError] = []
        self.stages: dict[str, Kernel] = {}
        self.rules_used: set[Rule | None] = set()
        self._collect = collect
        self._stuck = False

    def run(self) -> Kernel | None:
        """The kernel in native ops, or None if problems were collected."""
        reserve_stack()
        try:
            with (
                reporting_failures(self.launch, self.target.label),
                compat.lowering_scope(False, named_axes(self.launch.grid)),
            ):
                return self._prepare()
        except MinipallasError as problem:
            self.refuse(problem)
            return None

    def _prepare(self) -> Kernel | None:
        for rule in self.overlay.rules:
            if rule.primitive is None and rule.op != SEVERAL_OPS:
                require_known_op(rule.op, rule.kind, "primitive", rule.location)
            _require_reachable(rule)
        may_be_symbolic = self.target.exports_symbolic_shapes and not self.launch.is_interpreted
        if (operand := self.launch.symbolic_operand) and not may_be_symbolic:
            raise _symbolic_shape(self.launch, operand, self.target)
        if self.launch.upstream_backend and self.target.is_chip:
            raise _only_for_upstream(self.launch, self.target)
        kernel = self._record("import", import_with_guards(self.launch, self.target.label))
        kernel = self.run_stages(self._shared_stages(), kernel)
        if not self.target.takes(kernel.compiler_params):
            self.refuse(_foreign_params(kernel, self.target))
            kernel = kernel.replace(compiler_params=None)
        kernel = self._prepare_for_target(kernel)
        if self.problems:
            return None
        for op in kernel.walk():
            assert op.rule and isinstance(op.rule.action, Native), f"a pass left {op.name} behind"
        return kernel

    def _prepare_for_target(self, kernel: Kernel) -> Kernel:
        usual, self.target = self.target, self.target.for_kernel(self.launch, kernel)
        if self.target.name != usual.name:
            saved = dict(self.stages), set(self.rules_used), self._collect
            try:
                self._collect = False
                return self.target.prepare(kernel, self)
            except (UnsupportedOpError, UnsupportedDtypeError, RuleDepthError) as problem:
                self.target = self.target.after_refusal(problem) or usual
                self.stages, self.rules_used, _ = saved
            finally:
                self._collect = saved[2]
        return self.target.prepare(kernel, self)

    def _shared_stages(self) -> Iterator[Stage]:
        mode = self.launch.mode
        emulates = isinstance(mode, InterpretParams)
        if "subcore_barrier" in self.launch.primitive_names:
            marks = mode == "checked" and self.target.is_plain_jax
            yield Pass("lockstep", functools.partial(run_in_lockstep, marks=marks))
        if isinstance(mode, InterpretParams) and mode.out_of_bounds_reads == "uninitialized":
            yield Check(lambda kernel, _: blocks_outside(kernel, kernel.outputs))
        else:
            yield Check(lambda kernel, _: blocks_outside(kernel, kernel.buffers))
        if not emulates:  # There, fresh memory holds what the user asked for.
            yield Check(lambda kernel, _: lost_writes(kernel))
            yield Check(lambda kernel, _: uninitialised_sums(kernel))
        yield Pass("empty", drop_empty_arrays, has_empty_arrays)
        floats = not self.target.matrix.holds(np.dtype(np.float64))
        yield Pass("narrow", functools.partial(narrow, floats=floats))
        yield Pass("simplify", simplify)
        own = (rule for rule in self.overlay.rules if rule.target in (None, self.target.name))
        if rules := [rule for rule in own if rule.op == SEVERAL_OPS]:
            rewrites = Rewrites(rules, self.overlay.depth_limit, self.chip, self.rules_used.add)
            yield Pass("rewrite", rewrites.apply)

    def run_stages(self, stages: Iterable[Stage], kernel: Kernel) -> Kernel:
        """Once some op could not be lowered, only checks run."""
        for stage in stages:
            if (self._stuck and not isinstance(stage, Check)) or not stage.when(kernel):
                continue
            if isinstance(stage, Check):
                for problem in stage.find(kernel, self.target):
                    self.refuse(problem)
            elif isinstance(stage, Pass):
                kernel = self._record(stage.name, self._rewritten(kernel, stage))
            elif isinstance(stage, Consult):
                kernel = self._consult(kernel, stage)
            else:
                kernel = self._record("legalise", self._legalise(kernel, stage))
        return kernel

    def attempt(self, stages: Iterable[Stage], kernel: Kernel) -> Attempt:
        """Runs stages on the side. Nothing is recorded or raised until the outcome is accepted."""
        trial = copy.copy(self)
        trial.problems, trial._collect = [], True
        trial.stages, trial.rules_used = dict(self.stages), set(self.rules_used)
        kernel = trial.run_stages(stages, kernel)
        return Attempt(kernel, trial.problems, trial.stages, trial.rules_used)

    def accept(self, attempt: Attempt) -> Kernel:
        self.stages, self.rules_used = attempt.stages, attempt.rules_used
        for problem in attempt.problems:
            self.refuse(problem)
        return attempt.kernel

    def improve_remedy(self, problem: MinipallasError) -> None:
        if (kernel := self.stages.get("import")) is not None:
            problem.remedy = self.target.better_remedy(problem, kernel) or problem.remedy

    def refuse(self, problem: MinipallasError) -> None:
        self.improve_remedy(problem)
        if not self._collect:
            raise problem
        if not any(str(problem) == str(earlier) for earlier in self.problems):
            self.problems.append(problem)

    def _rewritten(self, kernel: Kernel, stage: Pass) -> Kernel:
        """An optimisation is undone if it would take an op from a user's emitter."""
        if (new := stage.rewrite(kernel)) is kernel:
            return kernel
        new = drop_dead_code(new)
        if stage.is_optimisation and self._users_ops(kernel) - self._users_ops(new):
            return kernel
        return new

    def _users_ops(self, kernel: Kernel) -> collections.Counter[Rule]:
        """How many ops each of the user's rules is to emit."""
        ops = kernel.body.walk() if self.overlay.rules else ()
        return collections.Counter(op.rule for op in ops if op.rule in self.overlay.rules)

    def _consult(self, kernel: Kernel, stage: Consult) -> Kernel:
        """A refusal here stops no pass, so that the legaliser goes on to find the others."""
        target = stage.target or self.target
        legaliser = EarlyLegaliser(
            kernel, target, self.overlay, self.refuse, for_pass=stage.for_pass
        )
        if not legaliser.has_work():
            return kernel
        kernel = legaliser.run()
        self.rules_used |= legaliser.rules_used
        return self._record("consult", kernel)

    def _legalise(self, kernel: Kernel, stage: Legalise) -> Kernel:
        def refuse(problem: MinipallasError) -> None:
            self.refuse(problem)
            self._stuck = True

        target = stage.target or self.target
        overlay = Overlay() if stage.only_new else self.overlay
        while True:
            if not target.is_plain_jax:
                kernel = hoist_constants(kernel)
            legaliser = Legaliser(kernel, target, overlay, refuse, stage.only_new)
            kernel = legaliser.run()
            self.rules_used |= legaliser.rules_used
            # An expansion may have brought new constants, whose loads need lowering in turn.
            if self._stuck or all(op.rule is not None for op in kernel.body.walk()):
                return kernel

    def _record(self, name: str, kernel: Kernel) -> Kernel:
        repeats = sum(stage.partition("-")[0] == name for stage in self.stages)
        name = f"{name}-{repeats + 1}" if repeats else name
        self.stages[name] = kernel
        if Pipeline.inspect is not None:
            Pipeline.inspect(self, name)
        return kernel


def _require_reachable(rule: Rule) -> None:
    """Refuses a rule for a primitive that the importer turns into other ops."""
    is_jaxs = rule.primitive is None or compat.is_built_in(rule.primitive)
    if is_jaxs and is_translated(rule.op):
        raise ArgumentError(
            function=rule.kind,
            argument="primitive",
            problem=f"is {rule.op!r}, which becomes other ops before any rule is asked",
            remedy="Name one of those ops, such as 'load' or 'for'. "
            "`minipallas lower --stage import` shows them.",
            location=rule.location,
        )


def _foreign_params(kernel: Kernel, target: Target) -> MinipallasError:
    return UnsupportedKernelError(
        target=target.label,
        kernel=kernel.name,
        reason=f"its compiler_params are for the {kernel.compiler_params.backend} backend",
        remedy="Pass this backend's CompilerParams, or none.",
        location=kernel.location,
    )


def _only_for_upstream(launch: Launch, target: Target) -> MinipallasError:
    is_run_here = launch.cooperating_cores > 1 and launch.mode not in SIMULATORS
    return UnsupportedKernelError(
        target=target.label,
        kernel=launch.name,
        reason=f"only upstream Pallas lowers a {launch.upstream_backend} kernel"
        + (", and its cores signal each other, which the host cannot run" if is_run_here else ""),
        remedy="Under minipallas.install(), upstream takes it if it is traced with its chip "
        "attached, or named by an abstract mesh.",
        location=launch.location,
    )


def _symbolic_shape(launch: Launch, operand: Operand, target: Target) -> MinipallasError:
    where = " in this interpret mode" if target.exports_symbolic_shapes else ""
    return UnsupportedKernelError(
        target=target.label,
        kernel=launch.name,
        reason=f"{operand.label} has the shape {operand.aval.shape}, which must be static{where}",
        remedy="Export the function once for each shape.",
        location=launch.location,
    )
