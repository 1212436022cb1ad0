"""`profile`: what a function's kernels would cost on a chip, with no chip."""

from __future__ import annotations

import collections
import math
from collections.abc import Callable
from typing import Any

from ...core import compat
from ...core.location import Location, kernel_name
from ...core.subprocesses import DEFAULT_TIMEOUT
from ...lowering.analysis.counts import Counts
from ...lowering.ir import AccessOp, DmaStartOp, DotOp, Kernel, Op, RefIndexOp, Trait, Value
from ...lowering.ir.indexing import Range
from ...lowering.passes.block_checks import is_read_in
from ...lowering.pipeline import Pipeline
from ...lowering.target import Target
from ..check.targets import default_names, get_target
from ..check.verdicts import no_kernels, tracing_for
from .calls import Call, calls_in
from .profiles import Line, Profile, Profiles
from .rates import Rates, rates_of

# A transcendental takes a vector unit about as long as this many additions.
_TRANSCENDENTAL_OPS = 4
_FAR_SPACES = ("any", "hbm", "host")


def profile(
    fn: Callable[..., Any],
    *args: Any,
    target: str | Target | None = None,
    compile: bool = False,
    timeout: float = DEFAULT_TIMEOUT,
    **kwargs: Any,
) -> Profiles:
    """Counts the work and the traffic of each kernel that `fn(*args, **kwargs)` calls. None runs.

    Returns a list of `Profile`s, and raises the target's error if it refuses a kernel.

    Args:
        fn: a function that calls kernels.
        args: arrays, or `jax.ShapeDtypeStruct`s. Give the integer arrays that choose blocks or
            bounds as real ones, and their effect is counted.
        target: a name such as "v6e" or "sm90". The default is the first chip's, "tpu".
        compile: also run the vendor's compiler, for the figures that only it knows.
        timeout: the seconds that one run of the compiler may take.
        kwargs: are passed to `fn`.
    """
    chip = get_target(default_names(chips_only=True)[0] if target is None else target)
    with tracing_for(chip):
        calls = calls_in(fn, args, kwargs)
    if not calls:
        raise no_kernels(kernel_name(fn))
    return Profiles(profile_call(call, chip, timeout if compile else None) for call in calls)


def profile_call(call: Call, target: Target, timeout: float | None = None) -> Profile:
    """The profile of one call. With a `timeout`, the call is also compiled."""
    pipeline = Pipeline(call.launch, target)
    lowered, target = pipeline.run(), pipeline.target
    assert lowered is not None
    kernel = pipeline.stages.get("rewrite") or pipeline.stages["simplify"]  # Before any expansion.
    counts, rates = Counts(kernel, call.arrays), rates_of(target, kernel)
    meter = _Meter(kernel, counts, rates)
    if not target.moves_blocks:
        final = Counts(lowered, call.arrays)
        moved, programs = _bytes_accessed(lowered, final), _programs(lowered, counts)
    else:
        moved, programs = _bytes_of_blocks(kernel, counts), 1
    roofline = bound = seconds = None
    if rates is not None:
        busy = {**meter.seconds, "memory": moved / rates.bandwidth}
        bound = max(busy, key=busy.__getitem__)
        roofline = busy[bound]
        waves = -(-programs // rates.programs) * rates.programs / max(programs, 1)
        seconds = roofline * waves + counts.steps * rates.step_seconds + rates.launch_seconds
    memory, needed, limit = target.fast_memory(lowered) or (None, None, None)
    compiled = {}
    if timeout is not None and target.is_chip:
        from ..check.compilers import compiled_figures

        compiled = compiled_figures(call.launch, target, needed or 0, timeout)
    return Profile(
        kernel=kernel.name,
        location=kernel.location,
        chip=pipeline.chip,
        calls=call.times,
        steps=counts.steps,
        flops=round(sum(meter.line_flops.values())),
        matrix_flops=round(meter.matrix_flops),
        transcendentals=round(meter.transcendentals),
        bytes_moved=round(moved),
        memory=memory,
        memory_bytes=needed,
        memory_limit=limit,
        padding_waste=1 - meter.matrix_flops / meter.padded_flops if meter.padded_flops else 0,
        roofline_seconds=roofline,
        bound=bound,
        seconds=seconds,
        lines=meter.lines(),
        guesses=(*call.guesses, *counts.guesses),
        peak_flops=meter.peak_flops(),
        peak_bandwidth=rates.bandwidth if rates else None,
        compiled=compiled,
    )


class _Meter:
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
        size = op.result.size if op.has(Trait.ELEMENTWISE) and op.result.ndim else 0
        ops = max(work.flops + work.transcendentals * _TRANSCENDENTAL_OPS, size)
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


def _element_bytes(ref: Value) -> float:
    return compat.itemsize_bits(ref.dtype) / 8


def _bytes_of_blocks(kernel: Kernel, counts: Counts) -> float:
    total = 0.0
    for buffer in kernel.with_role("prefetch", "input", "output"):
        if buffer.is_windowed:
            ways = 2 if buffer.role == "output" and is_read_in(buffer) else 1
            total += ways * counts.elements_moved(buffer) * _element_bytes(buffer.ref)
    for op in kernel.body.walk():
        if isinstance(op, DmaStartOp):
            for end in (end for end in (op.source, op.destination) if end.space in _FAR_SPACES):
                total += counts.runs(op, *_sizes(end)) * _element_bytes(end)
        elif isinstance(op, AccessOp) and op.ref.space in _FAR_SPACES:
            total += counts.runs(op) * _access_bytes(op)
    return total


def _sizes(view: Value) -> list[Value | int]:
    sliced = next((op for op in view.views if isinstance(op, RefIndexOp)), None)
    if None not in view.shape or sliced is None:
        return list(view.shape)
    return [dim.size for dim in sliced.access.index.dims if isinstance(dim, Range)]


def _access_bytes(op: AccessOp) -> float:
    ways = len(op.reads) + len(op.writes)
    return ways * math.prod(op.static_index.shape) * _element_bytes(op.ref)


def _bytes_accessed(kernel: Kernel, counts: Counts) -> float:
    """A GPU's ordered axes have become loops, but are still in the grid."""
    repeats = math.prod(counts.sizes[axis] for axis in kernel.ordered_axes) or 1
    accesses = (op for op in kernel.body.walk() if isinstance(op, AccessOp))
    return sum(counts.runs(op) * _access_bytes(op) for op in accesses) / repeats


def _programs(kernel: Kernel, counts: Counts) -> int:
    return math.prod(x for axis, x in enumerate(counts.sizes) if axis not in kernel.ordered_axes)
