"""The steps of staging, and the verdict on them."""

from __future__ import annotations

import dataclasses
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from ...core.errors import CompilerError, MinipallasError, ToolError
from ...core.subprocesses import DEFAULT_TIMEOUT
from ...lowering.table import Expand, Rule
from ...lowering.target import Target
from ..check import compilers
from ..check.modules import Module
from ..text import plural, tool_error
from ..workbench.accuracy import Error, Tolerance
from ..workbench.rules_file import RulesFile
from ..workbench.upstream import as_upstream_compiles, lack_in_upstream
from ..workbench.verify import verify_rule
from . import backends, library, selection
from .backends import BACKENDS, Backend, Primitive
from .files import SourceFile
from .layout import require_ruff
from .porting import NotPortable, port
from .proof import Outcome, Workshop, largest_error
from .reproducer import Case, cases_for, op_test, regression_test

Outcomes = Mapping[Case, Outcome]


@dataclasses.dataclass(frozen=True)
class Patch:
    """A diff for `git apply`, and what upstream made of each case without it and with it."""

    rule: Rule
    target: Target
    diff: str
    before: Outcomes
    after: Outcomes
    compiled: bool
    errors: Mapping[Case, Error]
    test: str

    def __str__(self) -> str:
        works = "compiles" if self.compiled else "lowers (not compiled)"
        lines = [f"{self.rule} for {self.rule.op} on {self.target.label}"]
        for case, after in self.after.items():
            before = self.before[case]
            lines += [
                f"  {case}",
                f"    before: {f'fails: {before}' if isinstance(before, str) else works}",
                f"    after:  still fails: {after}"
                if isinstance(after, str)
                else f"    after:  {works}, and the simulator gives the right values",
            ]
            lines += [f"    largest error: {self.errors[case]}"] if case in self.errors else []
        fixed = sum(isinstance(self.before[case], str) for case in _working(self.after))
        verdict = f"fixes {plural(fixed, 'case')}" if fixed else "replaces a rule that works"
        return "\n".join([*lines, f"The patch {verdict}. Its test is in {self.test}."])


def stage(
    name: str,
    target: Target,
    rules: RulesFile,
    *,
    checkout: Path | None = None,
    compile: bool = True,
    allowed: Tolerance | None = None,
    timeout: float = DEFAULT_TIMEOUT,
) -> Patch:
    """The patch for the rule called `name`. Unless it is proved, a `ToolError` says why not."""
    if lack := lack_in_upstream(target):
        raise lack
    require_ruff()
    target = as_upstream_compiles(target)
    backend, root = BACKENDS[target.name], selection.find_checkout(checkout, target)
    rule, lowering, helper = _port_first(selection.find_rules(name, rules, target), backend, root)
    attribute = selection.attribute_in_lax(rule)
    assert attribute is not None and isinstance(rule.action, Expand)
    if not (cases := cases_for(rule, target, allowed or Tolerance())):
        raise _unproved(rule, f"minipallas knows no kernel that uses {rule.op} in its dtypes")
    if compile and not compilers.is_installed(target):
        remedy = "Install the compilers, or prove the values alone with --no-compile."
        raise CompilerError(target=target.label, outcome="is not available", remedy=remedy)

    if rule in rules.rules:
        with rules.scope():
            verdict = verify_rule(rule, target, allowed or Tolerance())
        if not verdict.ok:
            remedy = "Mend it, or allow an approximation with --ulps, --atol or --range."
            raise _unproved(rule, f"`minipallas verify` fails it.\n{verdict}", remedy)

    with tempfile.TemporaryDirectory() as folder:
        workshop = Workshop(Path(folder).resolve(), target, compile, timeout)
        workshop.copy_from(root)
        primitive, before = workshop.run(attribute, cases)
        dtypes = _dtypes_to_patch(rule, rule in rules.rules, primitive, before)
        unchanged = SourceFile(backend.path, root)
        is_gap = rule not in rules.rules and not primitive.has_rule
        if is_gap and library.has_row_for(rule.op, target, unchanged):
            library.add_row(rule.op, attribute, lowering := unchanged)
            library_name = "the function of libdevice and ocml"
            rule = dataclasses.replace(rule, name=library_name, location=None)
        else:
            assert isinstance(rule.action, Expand)
            backends.register(lowering, backend, primitive, rule.action, helper, dtypes)
        workshop.apply(lowering)
        _, after = workshop.run(attribute, [x for x in cases if not dtypes or x.dtype in dtypes])
    errors = _judge(rule, before, after)

    stem, working = attribute.removesuffix("_p"), list(_working(after))
    if (test := op_test(stem, working, target, root)) is None:
        test = regression_test(stem, working, target, lowering.licence)
        if (root / test.path).exists():
            raise tool_error(root / test.path, "exists already", "Revert the earlier patch first.")
    return Patch(
        rule, target, lowering.diff() + test.diff(), before, after, compile, errors, test.path
    )


def _port_first(
    candidates: Sequence[Rule], backend: Backend, root: Path
) -> tuple[Rule, SourceFile, str]:
    """The first rule that can be ported, the file that now holds it, and its name there."""
    reasons = {}
    for rule in candidates:
        try:
            if reason := selection.why_not_portable(rule):
                raise NotPortable(reason)
            assert isinstance(rule.action, Expand)
            file = SourceFile(backend.path, root)
            name = f"_{rule.op.replace('-', '_')}_lowering_helper"
            return rule, file, port(rule.action.fn, name, file)
        except NotPortable as reason:
            reasons[rule] = reason
    rule = min(reasons, key=lambda rule: rule.kind != "expand" or rule.guard is not None)
    raise tool_error(
        f"the rule {rule}",
        f"cannot be ported: {reasons[rule]}",
        "Write it as expand(primitive, fn), from jax, numpy and the standard library alone.",
    )


def _dtypes_to_patch(
    rule: Rule, is_the_users: bool, primitive: Primitive, before: Outcomes
) -> list[np.dtype] | None:
    """The dtypes, or None for all. A user's rule replaces upstream's; ours fills its gaps."""
    if is_the_users or not primitive.has_rule:
        return None if rule.dtypes is None else sorted(rule.dtypes, key=str)
    gaps = [case.dtype for case, outcome in before.items() if isinstance(outcome, str)]
    if not gaps:
        dtypes = ", ".join(dict.fromkeys(str(case.dtype) for case in before))
        raise tool_error(rule.op, f"works in this JAX already ({dtypes}), so there is no patch")
    return list(dict.fromkeys(gaps))


def _working(outcomes: Outcomes) -> dict[Case, Module]:
    return {case: x for case, x in outcomes.items() if isinstance(x, Module)}


def _judge(rule: Rule, before: Outcomes, after: Outcomes) -> dict[Case, Error]:
    """Each working case's error. Some case must work, none may break, and none may be wrong."""
    working = _working(after)
    for case, outcome in after.items():
        if case not in working and (not working or case in _working(before)):
            raise _unproved(
                rule,
                f"with the patch, {case} fails: {outcome}",
                "Use only ops that upstream lowers, or stage and apply the missing one first.",
            )
    errors = {}
    for case, module in working.items():
        wrong = f"with the patch, {case} is wrong in the simulator"
        try:
            error = errors[case] = largest_error(case, module)
        except MinipallasError as fault:
            raise _unproved(rule, f"{wrong}: {fault.summary}") from None
        if not error.is_allowed:
            given = f"for {', '.join(map(str, error.inputs))} " if error.inputs else ""
            raise _unproved(
                rule,
                f"{wrong}: {given}it gives {error.actual!s} and not {float(error.true):.9g}, "
                f"which is {error.ulps:.3g} ULPs out",
                "Try the rule with `minipallas verify`. Allow an approximation with --ulps, --atol "
                "or --range.",
            )
    return errors


def _unproved(rule: Rule, reason: str, remedy: str = "") -> ToolError:
    return tool_error(f"the rule {rule}", f"cannot be proved: {reason}", remedy)
