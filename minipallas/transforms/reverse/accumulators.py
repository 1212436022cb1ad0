"""Splits a kernel that sums in scratch into one that only sums, and one that uses the totals.

The cotangent of a sum is the same for each of its terms. Once the totals are arrays, the steps of a
backward kernel need nothing from each other, and can take the order that suits each cotangent.

The two give the kernel's results if each total is loaded only at the last step of its run, after
all that is written to it; and if nothing that is written to it depends on any changing memory.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from ...lowering.analysis.dependence import Dependences
from ...lowering.analysis.footprints import Footprint
from ...lowering.analysis.linear import Linear
from ...lowering.analysis.overlap import may_come_after
from ...lowering.ir import Kernel, Region, Value
from ...lowering.rewriter import Rewriter
from ..carried import carried_axes
from .flow import Flow
from .preparation import MOST_PAIRS
from .pruning import prune
from .stacks import stacked_buffer
from .sweeps import memory_used
from .tapes import size_in_bytes

# The totals take at most this many times the bytes of the call's arrays.
_MOST_SHARE = 4


class Halves(NamedTuple):
    """Both take the call's operands. `rest` then takes the outputs of `sums`."""

    sums: Kernel
    rest: Kernel


def split(dependences: Dependences) -> Halves | None:
    kernel = dependences.kernel
    totals = [buffer.ref for buffer in kernel.with_role("scratch")]
    runs = {frozenset(carried_axes(dependences, ref)) for ref in totals}
    sizes = [size for size in kernel.sizes if size]
    if len(runs) != 1 or len(sizes) < len(kernel.grid) or kernel.extras:
        return None
    (run,) = runs
    outer = {axis: size for axis, size in enumerate(sizes) if axis not in run}
    if any(axis > min(run) and size > 1 for axis, size in outer.items()):
        return None
    if math.prod(outer.values()) * size_in_bytes(totals) > _MOST_SHARE * kernel.total_bytes:
        return None
    if not all(_is_total(dependences, ref, run) for ref in totals):
        return None
    if not Flow(dependences.footprints).unset.isdisjoint(totals):
        return None
    summing = Rewriter(kernel).rewrite_region(kernel.body)
    changing = dependences.footprints.written
    memory = dependences.footprints.memory
    used = prune([summing], totals, {})
    loads = (op for op in summing.walk() if op.results and memory_used(op) is not None)
    if any(memory.get(x, x) in changing for x in map(memory_used, loads) if x is not None):
        return None
    if not used.issubset(memory):
        return None
    outputs = tuple(stacked_buffer(kernel, "output", ref, outer) for ref in totals)
    inputs = tuple(stacked_buffer(kernel, "input", ref, outer) for ref in totals)
    return Halves(
        kernel.replace(name=f"{kernel.name}_sums", buffers=kernel.operands + outputs, body=summing),
        kernel.replace(
            buffers=kernel.operands + inputs + kernel.outputs,
            body=_without_writes(Rewriter(kernel).rewrite_region(kernel.body), totals),
        ),
    )


def _is_total(dependences: Dependences, ref: Value, run: frozenset[int]) -> bool:
    footprints = dependences.footprints
    uses = footprints.of(ref)
    loads, writes = [x for x in uses if not x.writes], [x for x in uses if x.writes]

    def is_last(load: Footprint) -> bool:
        axes = map(footprints.forms.axis, run)
        known = load.assumptions
        return known is None or all(known.imply((Linear.of(x), x.bounds[1])) for x in axes)

    if len(loads) * len(writes) > MOST_PAIRS or not all(map(is_last, loads)):
        return False
    return not any(may_come_after(footprints, load, write) for load in loads for write in writes)


def _without_writes(region: Region, refs: list[Value]) -> Region:
    region.ops[:] = [op for op in region.ops if op.results or memory_used(op) not in refs]
    for inner in (inner for op in region.ops for inner in op.regions):
        _without_writes(inner, refs)
    return region
