"""Splits a kernel whose scratch holds only constants and totals into stages.

A *constant* is written only at the first step of its run, and a *total* is loaded only at the last.
A stage makes some of them, as outputs with a block for each run, and later stages take those as
inputs. That gives the kernel's results if no later stage loads what the step has yet to finish,
and if no stage but the last touches memory that changes. It gives the kernel's gradient too, unless
two stages would each apply a user's rule to a part of one cotangent.
"""

from __future__ import annotations

import collections
import itertools
import math
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from ....lowering.analysis.dependence import Dependences
from ....lowering.analysis.footprints import Footprints
from ....lowering.analysis.overlap import MOST_PAIRS
from ....lowering.ir import Buffer, Kernel, Region, Value
from ....lowering.rewriter import Rewriter
from ..custom import custom_of, needs_whole_cotangent
from ..flow import Flow
from ..pruning import prune
from ..stacks import stacked_buffer
from ..sweeps import memory_used
from ..tapes import size_in_bytes
from .runs import Run, at_step, is_overtaken

# The arrays between stages take at most this many times the bytes of the call's own.
_MOST_SHARE = 4


class Group(NamedTuple):
    """Scratch that one stage makes."""

    are_totals: bool
    run: Run


def split(dependences: Dependences) -> list[Kernel] | None:
    """Each stage takes the call's operands, and then the outputs of all the stages before it."""
    kernel, footprints = dependences.kernel, dependences.footprints
    scratch = [buffer.ref for buffer in kernel.with_role("scratch")]
    if not scratch or kernel.extras or not Flow(footprints).unset.isdisjoint(scratch):
        return None
    groups: dict[Group, list[Value]] = collections.defaultdict(list)
    for ref in scratch:
        if (group := _group_of(dependences, ref)) is None:
            return None
        groups[group].append(ref)
    sizes = (math.prod(x.run.outer.values()) * size_in_bytes(refs) for x, refs in groups.items())
    if sum(sizes) > _MOST_SHARE * kernel.total_bytes:
        return None
    stages, given = [], list[Buffer]()
    for group in sorted(groups):
        stage = stage_for(footprints, groups[group], group.run, given)
        name = f"{kernel.name}_{'sums' if group.are_totals else 'start'}"
        stages.append(stage and stage.replace(name=name))
        given += (stacked_buffer(kernel, "input", x, group.run.outer) for x in groups[group])
    stages.append(_stage(footprints, kernel.outputs, given, max(groups).run, is_last=True))
    made = list(filter(None, stages))
    rules = [_rules_in(stage) for stage in made]
    is_shared = any(not a.isdisjoint(b) for a, b in itertools.combinations(rules, 2))
    return made if all(stages) and not is_shared else None


def _rules_in(stage: Kernel) -> set[object]:
    """Stands for its ops with rules of their own. Copies of one op have the same function."""
    return {custom_of(op) for op in stage.body.walk() if needs_whole_cotangent(op)}


def _group_of(dependences: Dependences, ref: Value) -> Group | None:
    uses = dependences.footprints.of(ref)
    loads, writes = [x for x in uses if not x.writes], [x for x in uses if x.writes]
    if (run := Run.of(dependences, ref)) is None or len(loads) * len(writes) > MOST_PAIRS:
        return None
    if all(run.is_only_at(run.first, x.assumptions) for x in writes):
        return Group(False, run)
    return Group(True, run) if all(run.is_only_at(run.last, x.assumptions) for x in loads) else None


def stage_for(
    footprints: Footprints, refs: Sequence[Value], run: Run, others: Sequence[Buffer]
) -> Kernel | None:
    """The kernel that gives what scratch `refs` hold after each run, if they need nothing else.

    It may use the operands and the `others`, which are inputs or scratch.
    """
    kernel = footprints.kernel
    outputs = [stacked_buffer(kernel, "output", ref, run.outer) for ref in refs]
    return _stage(footprints, outputs, others, run, is_last=False)


def _stage(
    footprints: Footprints,
    outputs: Sequence[Buffer],
    others: Sequence[Buffer],
    run: Run,
    is_last: bool,
) -> Kernel | None:
    given, scratch = ([x for x in others if x.role == role] for role in ("input", "scratch"))
    kernel, rewriter = footprints.kernel, Rewriter(footprints.kernel)
    body = _without_writes(rewriter.rewrite_region(kernel.body), {x.ref for x in given})
    used = prune([body], [x.ref for x in outputs], footprints.memory)
    operands = (x.ref for x in kernel.operands)
    steady = [x for x in operands if is_last or footprints.memory[x] not in footprints.written]
    outside = {ref for ref in used if ref.producer is None}
    if not outside.issubset([*steady, *(x.ref for x in (*others, *outputs))]):
        return None
    results = {x for op in body.walk() for x in op.results}
    for load in (use for x in given for use in footprints.of(x.ref) if not use.writes):
        is_used = load.op is not None and rewriter.mapping[load.op.result] in results
        if is_used and is_overtaken(footprints, load):
            return None
    stage = kernel.replace(buffers=(*kernel.operands, *given, *outputs, *scratch), body=body)
    return at_step(stage, _only_step(stage, run))


def _only_step(stage: Kernel, run: Run) -> Mapping[int, int]:
    """The first or the last step of a run, if no other writes anything. Or else nothing."""
    footprints = Footprints(stage)
    uses = [use for x in stage.buffers for use in footprints.through(x.ref) if use.writes]
    for step in (run.first, run.last):
        if all(run.is_only_at(step, use.assumptions) for use in uses):
            return step
    return {}


def _without_writes(region: Region, refs: Collection[Value]) -> Region:
    region.ops[:] = [op for op in region.ops if op.results or memory_used(op) not in refs]
    for inner in (inner for op in region.ops for inner in op.regions):
        _without_writes(inner, refs)
    return region
