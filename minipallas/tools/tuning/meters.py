"""Adds up what a kernel computes and moves, from how often each of its ops runs."""

from __future__ import annotations

import collections
import itertools
import math

from ...core.location import Location
from ...lowering.analysis.counts import Counts
from ...lowering.analysis.traffic import access_bytes, element_bytes
from ...lowering.ir import (
    AccessOp,
    DmaStartOp,
    DmaWaitOp,
    DotOp,
    Kernel,
    Op,
    RefIndexOp,
    Value,
)
from ...lowering.ir.indexing import Range
from ...lowering.ir.ops.memory import all_of
from ...lowering.passes.block_checks import is_read_in
from .profiles import Line
from .rates import Rates

_FAR_SPACES = ("any", "hbm", "host")


class Meter:
    """Adds up a kernel's arithmetic, and the time for which it keeps each unit busy."""

    def __init__(self, kernel: Kernel, counts: Counts, rates: Rates | None) -> None:
        self._rates = rates
        self.matrix_flops = self.padded_flops = self.transcendentals = 0.0
        self.seconds = {"matrix": 0.0, "vector": 0.0}
        self.line_flops: dict[Location | None, float] = collections.defaultdict(float)
        self._line_seconds: dict[Location | None, float] = collections.defaultdict(float)
        for op in kernel.body.walk():
            if runs := counts.runs(op):
                self._add(op, runs)

    def _add(self, op: Op, runs: float) -> None:
        work, rates = op.cost, self._rates
        ops = rates.vector_ops(op) if rates else work.flops + work.transcendentals
        if not ops:
            return
        self.line_flops[op.location] += runs * work.flops
        self.transcendentals += runs * work.transcendentals
        self.matrix_flops += runs * work.matrix_flops
        if rates is not None:
            unit, once = "vector", ops / rates.vector
            if isinstance(op, DotOp):
                self.padded_flops += runs * rates.padded_flops(op)
                unit, once = "matrix", rates.padded_flops(op) / rates.matrix_rate(op)
            self.seconds[unit] += runs * once
            self._line_seconds[op.location] += runs * once

    def lines(self) -> tuple[Line, ...]:
        times = self._line_seconds
        lines = (Line(x, round(flops), times.get(x)) for x, flops in self.line_flops.items())
        return tuple(sorted(lines, key=lambda line: -(line.seconds or line.flops)))

    def peak_flops(self) -> float | None:
        """The peak rate of the unit which does most of the work."""
        if self._rates is None or not self.seconds["matrix"]:
            return self._rates.vector if self._rates else None
        return self.padded_flops / self.seconds["matrix"]


def bytes_of_blocks(kernel: Kernel, counts: Counts) -> float:
    total = 0.0
    for buffer in kernel.with_role("prefetch", "input", "output"):
        if buffer.is_windowed:
            ways = 2 if buffer.role == "output" and is_read_in(buffer) else 1
            total += ways * counts.elements_moved(buffer) * element_bytes(buffer.ref)
        if buffer.split_dims:  # XLA reads and writes the whole array, to change its layout.
            total += 2 * math.prod(buffer.array.shape) * element_bytes(buffer.ref)
    for op in kernel.body.walk():
        if isinstance(op, DmaStartOp):
            total += _far_bytes(op, counts)
        elif isinstance(op, AccessOp) and op.ref.space in _FAR_SPACES:
            total += counts.runs(op) * access_bytes(op)
    return total


def _sizes(view: Value) -> list[Value | int]:
    sliced = next((op for op in view.views if isinstance(op, RefIndexOp)), None)
    if None not in view.shape or sliced is None:
        return list(view.shape)
    return [dim.size for dim in sliced.access.index.dims if isinstance(dim, Range)]


def bytes_sent(kernel: Kernel, counts: Counts) -> float:
    """The bytes that a kernel copies to other chips."""
    copies = (
        op for op in kernel.body.walk() if isinstance(op, DmaStartOp) and op.device is not None
    )
    return sum(counts.runs(op, *_sizes(op.source)) * element_bytes(op.source) for op in copies)


def blocking_copies(kernel: Kernel, counts: Counts) -> tuple[float, float]:
    """How many local DMAs are waited for as soon as they start, and their bytes to or from HBM."""
    number = size = 0.0
    for region in (kernel.body, *(x for op in kernel.body.walk() for x in op.regions)):
        acts = [op for op in region.ops if op.effectful or op.cost.flops]
        for start, wait in itertools.pairwise(acts):
            if (
                isinstance(start, DmaStartOp)
                and isinstance(wait, DmaWaitOp)
                and _is_for(wait, start)
            ):
                number += counts.runs(start)
                size += _far_bytes(start, counts)
    return number, size


def _is_for(wait: DmaWaitOp, start: DmaStartOp) -> bool:
    """A pipeline waits for another slot than the one that it has just started."""
    own, started = all_of(wait.semaphore), all_of(start.semaphore)
    return not start.is_remote and (own.ref, own.index) == (started.ref, started.index)


def _far_bytes(copy: DmaStartOp, counts: Counts) -> float:
    ends = (end for end in (copy.source, copy.destination) if end.space in _FAR_SPACES)
    return sum(counts.runs(copy, *_sizes(end)) * element_bytes(end) for end in ends)
