"""Which values and memories a derivative passes through."""

from __future__ import annotations

import collections
import functools
from collections.abc import Iterable, Iterator

from ...core.dtypes import has_tangent
from ...lowering.analysis.coverage import is_written_first
from ...lowering.analysis.footprints import Footprints, without_repeats
from ...lowering.analysis.index_maps import resting_axes
from ...lowering.ir import AccessOp, AllocOp, LoopOp, Op, Value, ViewOp
from .custom import is_custom


class Flow:
    """A graph of a kernel's values and memories, with an edge wherever data may go."""

    def __init__(self, footprints: Footprints) -> None:
        self.footprints = footprints
        self._edges = [(op, *x) for op in footprints.kernel.body.walk() for x in self._moves(op)]

    def memory(self, ref: Value) -> Value:
        return self.footprints.memory.get(ref.root, ref.root)

    def active(self, varied: Iterable[Value], seeded: Iterable[Value]) -> set[Value]:
        """All that lies on a way of floats from a `varied` ref to a `seeded` one."""
        edges = [
            (source, target)
            for op, source, target in self._edges
            if _may_hold_floats(source)
            and _may_hold_floats(target)
            and not is_custom(op, "stop_gradient")
        ]
        forward = reached(map(self.memory, varied), edges)
        return forward & reached(map(self.memory, seeded), [edge[::-1] for edge in edges])

    def reached_from(self, sources: Iterable[Value]) -> set[Value]:
        """The `sources`, which are values and memories, and all that is computed from them."""
        return reached(sources, [(source, target) for _, source, target in self._edges])

    @functools.cached_property
    def unset(self) -> set[Value]:
        """The refs that may be read where nothing has written. The backward pass clears them."""
        kernel = self.footprints.kernel
        refs = [x.ref for x in kernel.with_role("output", "scratch") if x.alias is None]
        refs += (op.result for op in kernel.body.walk() if isinstance(op, AllocOp))
        return set(filter(self._may_be_unset, refs))

    def _may_be_unset(self, ref: Value) -> bool:
        buffer = self.footprints.buffers.get(ref)
        axes = resting_axes(self.footprints, buffer) if buffer else []
        runs = [axes[first:] for first in range(len(axes), -1, -1)]
        reads = without_repeats([use for use in self.footprints.through(ref) if use.reads])
        return not all(
            any(is_written_first(self.footprints, x, run) for run in runs) for x in reads
        )

    def _moves(self, op: Op) -> Iterator[tuple[Value, Value]]:
        if isinstance(op, AccessOp):
            access, memory = op.access, self.memory(op.ref)
            yield from ((value, memory) for value in access.values)
            sources = memory, *(x for x in op.operands if not x.is_ref)
            yield from ((x, y) for x in sources for y in op.results)
        elif op.regions:
            ends = [op.body.results, op.data] if isinstance(op, LoopOp) else []
            for region in op.regions:
                carried = region.args[len(region.args) - len(op.results) :]
                yield from (edge for end in ends for edge in zip(end, carried))
            for end in ends or [region.results for region in op.regions]:
                yield from zip(end, op.results)
        elif not isinstance(op, ViewOp):
            yield from ((operand, result) for operand in op.operands for result in op.results)


def _may_hold_floats(value: Value) -> bool:
    """Any memory may, through a bitcast view."""
    return value.is_ref or has_tangent(value)


def reached(starts: Iterable[Value], edges: Iterable[tuple[Value, ...]]) -> set[Value]:
    successors: dict[Value, list[Value]] = collections.defaultdict(list)
    for source, target in edges:
        successors[source].append(target)
    found: set[Value] = set()
    pending = list(starts)
    while pending:
        if (node := pending.pop()) not in found:
            found.add(node)
            pending += successors[node]
    return found
