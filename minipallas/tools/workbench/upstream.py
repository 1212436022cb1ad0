"""Has upstream Pallas lower a script's kernels, in a subprocess that never loads minipallas."""

from __future__ import annotations

import dataclasses
import importlib.util
import json
import os
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax

from ...core.calls.launch import Launch
from ...core.errors import ToolError
from ...core.subprocesses import run_python, summary
from ...lowering.target import Target
from ..check.modules import Module, types_from_json, types_of
from ..check.targets import operand_types, platform_of
from ..running.programs import Program
from ..running.scripts import Script
from ..text import tool_error

WORKER = Path(__file__).with_name("upstream_worker.py")


@dataclasses.dataclass(frozen=True)
class Upstream:
    """What the worker wrote about each call, and why the script stopped early if it did."""

    calls: list[dict[str, Any]]
    stopped: str

    @classmethod
    def run(cls, script: Script, targets: Sequence[Target], timeout: float) -> Upstream:
        if type(script.program) is not Program or script.args is not None:
            remedy = "Write a script that calls the kernel."
            raise tool_error(script.program.name, "only a script can be run with upstream", remedy)
        with tempfile.TemporaryDirectory() as folder:
            answer = Path(folder, "answer")
            answer.touch()
            job = {
                "path": str(script.program.name),
                "function": script.function,
                "arguments": list(script.program.arguments),
                "devices": {target.label: _device(target) for target in targets},
                "answer": str(answer),
            }
            status, output = run_python([str(WORKER), json.dumps(job)], timeout)
            lines = answer.read_text(encoding="utf-8").splitlines(keepends=True)
        last_words = summary("".join(output.strip().splitlines()[-1:]))
        stopped = {0: "", None: f"it gave no answer in {timeout:g} s"}.get(status, last_words)
        return cls([json.loads(line) for line in lines if line.endswith("\n")], stopped)

    def module(self, launch: Launch, target: Target) -> Module | str:
        """Upstream's lowering of the call that `launch` came from, or why there is none."""
        place = launch.location and [os.path.realpath(launch.location.file), launch.location.line]
        here = [x for x in self.calls if x["place"] == place and x["target"] == target.label]
        wanted = types_of(operand_types(launch))
        for call in sorted(here, key=lambda call: call["name"] != launch.name):
            inputs = types_from_json(call["inputs"])
            if "refusal" in call and inputs == wanted[: len(inputs)]:
                return summary(call["refusal"])
            if inputs == wanted:
                return Module(call["text"], wanted, types_from_json(call["outputs"]))
        return f"the script did not make this call ({self.stopped or 'it ran to its end'})"


def _device(target: Target) -> dict[str, Any]:
    device = target.device()
    assert device is not None
    return {"kind": device.device_kind, "cores": device.num_cores, "platform": platform_of(target)}


def lack_in_upstream(target: Target) -> ToolError | None:
    """Why upstream Pallas, in the installed JAX, lowers no kernel for `target`; None if it does."""
    if not target.is_chip:
        return tool_error("--target cpu", "upstream lowers nothing for it", "Use tpu or triton.")
    if target.name == "triton" and importlib.util.find_spec("jaxlib.triton") is None:
        problem = "has no Triton backend to compare with, as upstream has dropped it"
        remedy = "Use --target tpu, or install jax 0.12.1 or older."
        return tool_error(f"jax {jax.__version__}", problem, remedy)
    return None


def as_upstream_compiles(target: Target) -> Target:
    """`target`, with the compiler that upstream's kernels get: on a GPU, that is always XLA."""
    changes: Any = {"compiler": "xla"}
    return dataclasses.replace(target, **changes) if target.name == "triton" else target
