"""`diff`: two lowerings of one kernel, side by side, with their values, ops and device code."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from ...core.calls.launch import Launch, call_p
from ...core.errors import CompilerError, MemoryLimitError, MinipallasError
from ...core.language import hostcall
from ...core.settings import plain_mode
from ...lowering.target import Target
from ..check import compilers
from ..check.modules import Module
from ..check.targets import needs_x64
from ..check.verdicts import place_json
from ..running.scripts import Recording
from ..text import paint, table
from . import probes
from .rules_file import RulesFile
from .upstream import Upstream, as_upstream_compiles

Arrays = Sequence[np.ndarray]
_MOST_OPS_SHOWN = 12


@dataclasses.dataclass
class Side:
    """The measures of one lowering of a kernel.

    Attributes:
        refusal: why there is none, or why the vendor's compiler would not take it.
        fault: why its simulation has no values.
        ulps: the largest distance of those values from the CPU target's with the built-in rules.
        device_code: the number of instructions in the compiled kernel.
    """

    name: str
    refusal: str | None = None
    fault: str | None = None
    values: Arrays | None = None
    ulps: float | None = None
    ops: collections.Counter[str] | None = None
    device_code: int | None = None

    def to_json(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "accepted": self.refusal is None,
            "refusal": self.refusal,
            "simulation_error": self.fault,
            "ulps_from_cpu": _json_number(self.ulps),
            "op_count": self.ops and self.ops.total(),
            "ops": self.ops and dict(self.ops),
            "device_code": self.device_code,
        }


@dataclasses.dataclass(frozen=True)
class Comparison:
    launch: Launch
    target: Target
    before: Side
    after: Side

    @property
    def ulps(self) -> float | None:
        return largest_error(self.after.values, self.before.values)

    @property
    def ok(self) -> bool:
        """Whether the second side lowers and runs wherever the first does."""
        before, after = (side.refusal or side.fault for side in (self.before, self.after))
        return bool(before) or not after

    def to_json(self) -> dict[str, Any]:
        return {
            "kernel": self.launch.name,
            **place_json(self.launch.location),
            "target": self.target.label,
            "ulps": _json_number(self.ulps),
            "sides": [self.before.to_json(), self.after.to_json()],
        }

    def __str__(self) -> str:
        sides = self.before, self.after
        toolchain = self.target.toolchain()
        unit = toolchain.counted if toolchain else "instructions"
        measures: dict[str, Callable[[Side], Any]] = {
            "result": lambda side: "refused" if side.refusal else "accepted",
            "ULPs from the CPU target": lambda side: side.ulps,
            unit: lambda side: side.device_code,
            "MLIR ops": lambda side: side.ops and side.ops.total(),
        }
        for name in self._changed_ops():
            measures[f"  {name}"] = lambda side, name=name: side.ops[name]  # type: ignore[misc]
        rows = [[label, *map(measure, sides)] for label, measure in measures.items()]
        rows = [list(map(_cell, row)) for row in rows if row[1:] != [None, None]]
        lines = [
            paint(f"{self.launch.name} on {self.target.label}", "bold"),
            table(["", *(side.name for side in sides)], rows),
        ]
        if self.ulps is not None:
            lines.append(f"largest error between the simulated values: {self.ulps:g} ULPs")
        lines += [f"{x.name}: {x.refusal or x.fault}" for x in sides if x.refusal or x.fault]
        return "\n".join(lines)

    def _changed_ops(self) -> list[str]:
        if self.before.ops is None or self.after.ops is None:
            return []
        changes = (self.before.ops - self.after.ops) + (self.after.ops - self.before.ops)
        return sorted(name for name, _ in changes.most_common(_MOST_OPS_SHOWN))


def _cell(value: Any) -> str:
    return "-" if value is None else f"{value:g}" if isinstance(value, float) else str(value)


def _json_number(number: float | None) -> float | str | None:
    return "inf" if number == np.inf else number


def largest_error(actual: Arrays | None, expected: Arrays | None) -> float | None:
    if actual is None or expected is None:
        return None
    return max((probes.ulps(a, b).max(initial=0) for a, b in zip(actual, expected)), default=0.0)


def compare_script(
    recording: Recording,
    pairs: Sequence[tuple[Launch, Target]],
    rules: RulesFile,
    *,
    upstream: bool,
    compile: bool,
    timeout: float,
    ptx: bool = False,
) -> list[Comparison]:
    """Compares each recorded launch with its lowering by upstream, or else without `rules`."""
    targets = list({target.label: target for _, target in pairs}.values())
    theirs = Upstream.run(recording.script, targets, timeout) if upstream and pairs else None
    ours = "minipallas" if upstream else "with the rules"
    comparisons = []
    for launch, target in pairs:
        plain = dataclasses.replace(launch, overlay=rules.removed_from(launch.overlay))
        inputs, as_ptx = recording.inputs.get(launch), ptx or launch.mode == "ptx"
        trial = _Trial(plain, target, inputs, timeout if compile else None, as_ptx)
        if theirs is None:
            before = trial.side("built-in rules", _lowered(plain, target))
        else:
            before = trial.side("upstream", theirs.module(launch, target), is_upstream=True)
        comparisons.append(
            Comparison(launch, target, before, trial.side(ours, _lowered(launch, target)))
        )
    return comparisons


def _lowered(launch: Launch, target: Target) -> Module | str:
    try:
        return Module.of(launch, target)
    except MinipallasError as refusal:
        return f"{type(refusal).__name__}: {refusal.summary}"


class _Trial:
    """Measures lowerings of one launch. With a `timeout`, it also compiles them."""

    def __init__(
        self,
        launch: Launch,
        target: Target,
        inputs: Arrays | None,
        timeout: float | None,
        ptx: bool,
    ) -> None:
        self._as_ptx = ptx
        self._launch, self._target, self._timeout = launch, target, timeout
        # A kernel that talks to other devices cannot run alone.
        self._inputs = None if launch.mesh else inputs
        self._reference = None if self._inputs is None else self._on_the_host(self._inputs)

    def _on_the_host(self, inputs: Arrays) -> Arrays | None:
        launch = dataclasses.replace(self._launch, mode=plain_mode())
        arrays = [*inputs, *map(launch.array_aval, launch.outputs)]
        try:
            with jax.enable_x64(needs_x64(arrays)), hostcall.original_errors():
                return list(map(np.asarray, call_p.bind(*inputs, launch=launch)))
        except MinipallasError:
            return None

    def side(self, name: str, module: Module | str, is_upstream: bool = False) -> Side:
        if isinstance(module, str):
            return Side(name, refusal=module)
        side = Side(name)
        target = as_upstream_compiles(self._target) if is_upstream else self._target
        if not target.is_plain_jax:
            side.ops = collections.Counter(module.kernel_ops())
        if self._timeout and target.platform is not None and compilers.is_installed(target):
            try:
                side.device_code = compilers.compile_module(
                    module, target, mesh=self._launch.mesh, timeout=self._timeout, count=True
                )
            except (CompilerError, MemoryLimitError) as error:
                side.refusal = error.summary
                return side
        if self._inputs is not None:
            try:
                side.values = module.simulate(self._inputs, target if self._as_ptx else None)
            except MinipallasError as fault:
                side.fault = f"{type(fault).__name__}: {fault.summary}"
        side.ulps = largest_error(side.values, self._reference)
        return side
