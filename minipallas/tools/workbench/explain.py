"""`explain` and `lower`: what became of each line of a kernel, and the kernel after each pass."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Iterator
from typing import Any

from ...core.calls.launch import Launch
from ...core.location import Location
from ...lowering.ir import Op, Step, Tiling
from ...lowering.ir.text import kernel_text
from ...lowering.pipeline import Pipeline
from ...lowering.table import Rule
from ...lowering.target import Target
from ..check.modules import Module
from ..check.verdicts import place_json, problem_json
from ..text import paint, plural, tool_error


@dataclasses.dataclass
class Node:
    """An op, the rule that lowered it, and the ops that the rule made of it."""

    name: str
    op: str
    rule: Rule | None
    children: list[Node] = dataclasses.field(default_factory=list)

    @property
    def native_ops(self) -> collections.Counter[str]:
        if not self.children:
            return collections.Counter([self.name] if self.rule else [])
        return sum((child.native_ops for child in self.children), collections.Counter())

    def to_json(self) -> dict[str, Any]:
        return {
            "op": self.op,
            "rule": self.rule and self.rule.name,
            "action": self.rule.kind if self.rule else "refused",
            **place_json(self.rule.location if self.rule else None),
            "native_ops": self.native_ops.total(),
            "children": [child.to_json() for child in self.children],
        }

    def lines(self) -> list[str]:
        if self.rule is None:
            return [f"{self.op}: {paint('refused', 'red')}"]
        if not self.children:
            return [f"{self.op}: {paint('native', 'green')} {self.rule.name}"]
        cost = plural(self.native_ops.total(), "op")
        head = f"{self.op}: {paint(self.rule.kind, 'yellow')} {self.rule}, {cost}"
        return [head, *(f"  {line}" for line in _sibling_lines(self.children))]


def _sibling_lines(nodes: list[Node]) -> Iterator[str]:
    """Equal subtrees are shown once, with a count."""
    for (head, *rest), count in collections.Counter(tuple(x.lines()) for x in nodes).items():
        yield head + (paint(f" (x{count})", "dim") if count > 1 else "")
        yield from rest


@dataclasses.dataclass(frozen=True)
class Explanation:
    pipeline: Pipeline
    lines: dict[Location | None, Node]

    @classmethod
    def of(cls, launch: Launch, target: Target) -> Explanation:
        pipeline = Pipeline(launch, target, collect=True)
        pipeline.run()
        lowered = [kernel for name, kernel in pipeline.stages.items() if "legalise" in name]
        # The CPU's later passes add the addressing of blocks, which no line of the kernel asks for.
        shown = lowered[:1] if pipeline.target.is_plain_jax else lowered[-1:]
        lines: dict[Location | None, Node] = {}
        nodes: dict[Step, Node] = {}
        for op in (op for kernel in shown for op in kernel.body.walk()):
            _add(op, lines.setdefault(op.location, Node("", "", None)), nodes)
        order = sorted(lines, key=lambda place: (place.file, place.line) if place else ("", 0))
        return cls(pipeline, {place: lines[place] for place in order})

    @property
    def ok(self) -> bool:
        return not self.pipeline.problems

    @property
    def tiling(self) -> list[Tiling]:
        """How the step was cut to fit the chip."""
        return [x for kernel in [*self.pipeline.stages.values()][-1:] for x in kernel.tiling]

    def to_json(self) -> dict[str, Any]:
        lines = [
            {
                **place_json(place),
                "source": place and place.text,
                "native_ops": dict(root.native_ops),
                "ops": [child.to_json() for child in root.children],
            }
            for place, root in self.lines.items()
        ]
        tiling = [{**place_json(x.location), "text": x.text} for x in self.tiling]
        return {**_heading_json(self.pipeline), "lines": lines, "tiling": tiling}

    def __str__(self) -> str:
        total = sum(root.native_ops.total() for root in self.lines.values())
        text = [f"{_heading(self.pipeline)}: {plural(total, 'native op')}"]
        for note, place in self.tiling:
            text.append(f"  tiled: {note}" + (f" ({place.file_and_line})" if place else ""))
        for place, root in self.lines.items():
            source = f"{place.file_and_line}  {place.text}" if place else "(no line)"
            counts = ", ".join(f"{n} {name}" for name, n in root.native_ops.most_common())
            text += ["", paint(source, "bold"), *(f"  {x}" for x in _sibling_lines(root.children))]
            text.append(paint(f"  = {counts or 'nothing'}", "cyan"))
        return "\n".join([*text, *_problem_lines(self.pipeline)])


def _add(op: Op, parent: Node, nodes: dict[Step, Node]) -> None:
    for step in op.origin.chain() if op.origin else ():
        if step not in nodes:
            nodes[step] = Node(step.op.name, step.op.describe(), step.rule)
            parent.children.append(nodes[step])
        parent = nodes[step]
    parent.children.append(Node(op.name, op.describe(), op.rule))


def _heading(pipeline: Pipeline) -> str:
    path = f" ({pipeline.target.path})" if pipeline.target.path else ""
    return paint(f"{pipeline.launch.name} on {pipeline.chip}", "bold") + path


def _heading_json(pipeline: Pipeline) -> dict[str, Any]:
    return {
        "kernel": pipeline.launch.name,
        "target": pipeline.chip,
        "problems": list(map(problem_json, pipeline.problems)),
    }


def _problem_lines(pipeline: Pipeline) -> list[str]:
    return [f"\n{paint(type(x).__name__, 'red')}: {x}" for x in pipeline.problems]


@dataclasses.dataclass(frozen=True)
class Listing:
    """A kernel at one stage. `text` is None if a refusal came first."""

    pipeline: Pipeline
    stage: str
    stages: list[str]
    text: str | None

    @classmethod
    def of(cls, launch: Launch, target: Target, stage: str) -> Listing:
        pipeline = Pipeline(launch, target, collect=True)
        kernel = pipeline.run()
        stages = ["jaxpr", *pipeline.stages, *(["ir", "mlir"] if kernel else [])]
        name = {"legalize": "legalise"}.get(stage, stage)
        is_native = not (pipeline.target.is_plain_jax or pipeline.target.is_chip)
        if name not in stages and target.is_plain_jax and is_native:
            return cls.of(launch, target.portable(), stage)  # It may be a stage of the XLA path.
        text = None
        if name == "jaxpr":
            text = launch.jaxpr.pretty_print(use_color=False)
        elif name in pipeline.stages:
            text = kernel_text(pipeline.stages[name])
        elif kernel is not None and name == "ir":
            text = kernel_text(kernel)
        elif kernel is not None and name == "mlir" and target.is_plain_jax:
            text = Module.of(launch, target.portable()).text  # The StableHLO of the XLA path.
        elif kernel is not None and name == "mlir":
            text = pipeline.target.emit(kernel)
        elif kernel is not None:
            problem = f"is no stage of {launch.name} on {target.label}"
            raise tool_error(stage, problem, f"Its stages are {', '.join(stages)}.")
        return cls(pipeline, name, stages, text)

    @property
    def ok(self) -> bool:
        return self.text is not None

    def to_json(self) -> dict[str, Any]:
        fields = {"stage": self.stage, "stages": self.stages, "text": self.text}
        return {**_heading_json(self.pipeline), **fields}

    def __str__(self) -> str:
        head = f"// {_heading(self.pipeline)}, stage {self.stage} (of {', '.join(self.stages)})"
        return "\n".join([head, *([self.text] if self.text else _problem_lines(self.pipeline))])
