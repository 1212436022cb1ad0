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
import numpy as np

from ...core.errors import CompilerError, MinipallasError
from ...core.subprocesses import summary
from ...lowering.ir import is_64_bit
from ...lowering.target import Target
from .. import probes
from ..compilers import compile_module, run_python
from ..modules import Module, types_from_json
from ..targets import platform_of
from ..text import tool_error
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


def wrong_value(case: Case, module: Module) -> str | None:
    """How upstream's IR, run in our simulator, differs from plain JAX, if it does."""
    for edges in (False,) if case.accumulates else (False, True):
        inputs = probes.inputs_for(case.dtype, SHAPE, case.probe.arity, edges, seed=0)
        with jax.enable_x64(is_64_bit(case.dtype)):
            expected = jax.tree.leaves(jax.jit(case.probe.fn)(*inputs))
        try:
            actual = module.simulate(inputs)
        except MinipallasError as error:
            return error.summary
        for got, wanted in zip(actual, map(np.asarray, expected), strict=True):
            wrong = np.argwhere(~_close(case, got, wanted))
            if len(wrong):
                at = tuple(wrong[0])
                is_elementwise = got.shape == SHAPE and not case.accumulates
                given = ", ".join(str(x[at]) for x in inputs)
                place = f"for {given}" if is_elementwise else f"at {list(map(int, at))}"
                return f"{place} it gives {got[at]!s}, and plain JAX {wanted[at]!s}"
    return None


def _close(case: Case, actual: np.ndarray, expected: np.ndarray) -> np.ndarray:
    if not case.tolerance:
        return probes.ulps(actual, expected) == 0
    got, wanted = actual.astype(np.float64), expected.astype(np.float64)
    scale = np.abs(wanted[np.isfinite(wanted)]).max(initial=1) if case.accumulates else 1
    return np.isclose(got, wanted, case.tolerance, case.tolerance * scale, equal_nan=True)
