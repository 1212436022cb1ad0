"""Tries the reproducer on a temporary copy of JAX: lowering, the vendor's compiler, and values."""

from __future__ import annotations

import dataclasses
import itertools
import json
import os
import shutil
import stat
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax

from ...core.errors import CompilerError
from ...core.subprocesses import run_python, summary
from ...lowering.target import Target
from ..check.compilers import compile_module
from ..check.modules import Module, types_from_json
from ..check.targets import platform_of
from ..text import tool_error
from ..workbench import probes
from ..workbench.accuracy import Error, Judge, worst
from . import reproducer
from .backends import BACKENDS, Primitive
from .files import SourceFile
from .reproducer import SHAPE, Case

WORKER = Path(__file__).with_name("worker.py")

# What upstream made of a case, or why it made nothing that compiles.
Outcome = Module | str


@dataclasses.dataclass(frozen=True)
class Workshop:
    """A copy of JAX in `root`, which is the only JAX that is ever written to."""

    root: Path
    target: Target
    compiles: bool
    timeout: float

    def copy_from(self, checkout: Path) -> None:
        shutil.copytree(checkout / "jax", self.root / "jax", ignore_dangling_symlinks=True)

    def apply(self, file: SourceFile) -> None:
        path = self.root / file.path
        path.chmod(path.stat().st_mode | stat.S_IWUSR)
        path.write_bytes(file.contents.encode())

    def run(self, attribute: str, cases: Sequence[Case]) -> tuple[Primitive, dict[Case, Outcome]]:
        answer = self._lower(attribute, cases)
        outcomes: dict[Case, Outcome] = {}
        for case, entry in zip(cases, answer["cases"], strict=True):
            if "refusal" in entry:
                outcomes[case] = summary(entry["refusal"]).partition(" Please ")[0]
            else:
                outputs = types_from_json(entry["outputs"])
                inputs = [(SHAPE, case.dtype.name)] * case.probe.arity
                outcomes[case] = Module(entry["text"], inputs, outputs)
        modules = {case: x for case, x in outcomes.items() if isinstance(x, Module)}
        if self.compiles:
            outcomes |= self._complaints(modules)
        return Primitive(cases[0].op, attribute, **answer["primitive"]), outcomes

    def _lower(self, attribute: str, cases: Sequence[Case]) -> dict[str, Any]:
        backend, answer = BACKENDS[self.target.name], self.root / "answer.json"
        answer.unlink(missing_ok=True)
        (self.root / "reproducer.py").write_text(reproducer.script(cases, self.target), "utf-8")
        job = {"root": str(self.root), "attribute": attribute}
        job |= {"module": backend.module, "rules": backend.rules}
        paths = os.pathsep.join([str(self.root), *(path or os.getcwd() for path in sys.path)])
        status, output = run_python(
            [str(WORKER), json.dumps(job)], self.timeout, {"PYTHONPATH": paths}
        )
        if status is None:
            problem = f"gave no answer in {self.timeout:g} s"
            raise tool_error("the copy of JAX", problem, "Allow it more time with --timeout.")
        if not answer.exists():
            raise tool_error(
                "the copy of JAX",
                f"does not run ({summary(''.join(output.strip().splitlines()[-1:]))})",
                "A checkout must work with the jaxlib that is installed beside minipallas.",
            )
        return json.loads(answer.read_text("utf-8"))

    def _complaints(self, modules: dict[Case, Module]) -> dict[Case, str]:
        """Starting a compiler takes longer than compiling, so all are tried together first."""
        if not modules:
            return {}
        try:
            together = _together(list(modules.values()), self.target)
            compile_module(together, self.target, timeout=self.timeout)
        except CompilerError as error:
            if len(modules) == 1:
                return dict.fromkeys(modules, error.summary)
            alone = (self._complaints({case: module}) for case, module in modules.items())
            return {case: text for found in alone for case, text in found.items()}
        return {}


def _together(modules: Sequence[Module], target: Target) -> Module:
    def call(*arrays: Any) -> list[Any]:
        given = iter(arrays)
        return [x for m in modules for x in m.call(*itertools.islice(given, len(m.inputs)))]

    with jax.enable_x64(any(module.needs_x64 for module in modules)):
        traced = jax.jit(call).trace(*(x for module in modules for x in module.arguments))
        text = traced.lower(lowering_platforms=(platform_of(target),)).as_text()
    inputs = [x for module in modules for x in module.inputs]
    return Module(text, inputs, [x for module in modules for x in module.outputs])


def largest_error(case: Case, module: Module) -> Error:
    """The largest error of upstream's IR in our simulator. The simulator's errors propagate."""
    judge = Judge(case.op, case.probe, case.allowed)
    usual = (
        probes.inputs_for(case.dtype, SHAPE, case.probe.arity, x, seed=0) for x in (False, True)
    )
    errors = []
    for inputs in (*map(judge.admitted, usual), *judge.sweep(case.dtype, SHAPE)):
        errors.append(judge.error(inputs, module.simulate(inputs)))
        if not errors[-1].is_allowed:
            break
    return worst(errors)
