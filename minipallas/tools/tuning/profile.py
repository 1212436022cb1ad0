"""`profile`: what a function's kernels would cost on a chip, with no chip."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ...core import compat
from ...core.location import kernel_name
from ...core.subprocesses import DEFAULT_TIMEOUT
from ...lowering.analysis.counts import Counts
from ...lowering.analysis.traffic import bytes_accessed, count_programs
from ...lowering.calls import Call, calls_of
from ...lowering.ir import Kernel
from ...lowering.pipeline import Pipeline
from ...lowering.target import Target
from ..check.targets import default_names, get_target, host_target
from ..check.verdicts import handed_over, no_kernels, trace_function, tracing_for, upstream_kernels
from ..text import plural
from .measuring import measured_seconds
from .meters import (
    Meter,
    blocking_copies,
    bytes_of_blocks,
    bytes_sent,
)
from .profiles import Profile, Profiles
from .rates import Rates, rates_of


def profile(
    fn: Callable[..., Any],
    *args: Any,
    target: str | Target | None = None,
    compile: bool = False,
    timeout: float = DEFAULT_TIMEOUT,
    **kwargs: Any,
) -> Profiles:
    """Counts the work and the traffic of each kernel that `fn(*args, **kwargs)` calls.

    For a chip nothing runs. For the CPU, each kernel is also timed alone, on made-up floats.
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
        traced, arrays = trace_function(fn, args, kwargs)
        platform = chip.platform or compat.HOST_PLATFORM
        calls = calls_of(traced.jaxpr, arrays, platform)
    profiles = Profiles()
    profiles.note_upstreams(upstream_kernels(traced, platform))
    for call in calls:
        if kernel := handed_over(call.launch, chip):
            profiles.note_upstreams([kernel])
        else:
            profiles.append(profile_call(call, chip, timeout if compile else None))
    if not profiles and not profiles.upstream:
        raise no_kernels(kernel_name(fn))
    return profiles


def calls_in(fn: Callable[..., Any], args: Sequence[Any], kwargs: Any, chip: Target) -> list[Call]:
    traced, arrays = trace_function(fn, args, kwargs)
    return calls_of(traced.jaxpr, arrays, chip.platform or compat.HOST_PLATFORM)


def profile_call(call: Call, target: Target, timeout: float | None = None) -> Profile:
    """The profile of one call. With a `timeout`, the call is also compiled."""
    pipeline, asked = Pipeline(call.launch, target), target
    lowered, target = pipeline.run(), pipeline.target
    assert lowered is not None
    kernel = pipeline.stages.get("rewrite") or pipeline.stages["simplify"]  # Before any expansion.
    counts, rates = Counts(kernel, call.arrays), rates_of(target, kernel)
    steps = counts.steps
    # A kernel that was fitted to its chip has other programs, blocks and padding.
    fitted = (x for x in pipeline.stages.values() if x.tiling and x.tiling == lowered.tiling)
    if (found := pipeline.stages.get("tile") or next(fitted, None)) is not None:
        kernel = found
        counts = Counts(kernel, call.arrays)
    meter = Meter(kernel, counts, rates)
    if not target.moves_blocks:
        final = Counts(lowered, call.arrays)
        moved, programs = bytes_accessed(lowered, final), count_programs(lowered, final)
    else:
        moved, programs = bytes_of_blocks(kernel, counts), 1
    roofline = bound = seconds = cause = None
    if rates is not None:
        busy = {**meter.seconds, "memory": moved / rates.bandwidth}
        if rates.link_bandwidth is not None:
            busy["link"] = bytes_sent(kernel, counts) / rates.link_bandwidth
        bound = max(busy, key=busy.__getitem__)
        roofline = busy[bound]
        seconds, cause = _estimate(kernel, counts, rates, busy, programs)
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
        steps=steps,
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
        cause=cause,
        measured_seconds=measured_seconds(call, asked)
        if asked.label == host_target().label
        else None,
        lines=meter.lines(),
        guesses=(*call.guesses, *counts.guesses),
        peak_flops=meter.peak_flops(),
        peak_bandwidth=rates.bandwidth if rates else None,
        compiled=compiled,
    )


def _estimate(
    kernel: Kernel, counts: Counts, rates: Rates, busy: Mapping[str, float], programs: int
) -> tuple[float, str]:
    """A call's time, and what most of it goes on, from how long each resource is busy.

    Data moves while steps compute, unless the kernel waits for a copy as soon as it has started it.
    """
    copies, size = blocking_copies(kernel, counts) if rates.dma_seconds else (0, 0)
    waiting = copies * rates.dma_seconds + size / rates.bandwidth
    stepping = counts.steps * rates.step_seconds
    moving = max(busy["memory"] - size / rates.bandwidth, busy.get("link", 0))
    working = max(max(busy["matrix"], busy["vector"]) + stepping, moving)
    waves = -(-programs // rates.programs)
    idle = working * (waves * rates.programs / max(programs, 1) - 1) if programs else 0
    bound = max(busy, key=busy.__getitem__)
    shares = {
        f"{bound}-bound": busy[bound],
        "the fixed cost of its steps": stepping,
        "the latency of copies that it waits for at once": copies * rates.dma_seconds,
        f"only {plural(programs, 'program')} for {rates.programs} multiprocessors": idle,
        "the fixed cost of a launch": rates.launch_seconds,
    }
    return working + waiting + idle + rates.launch_seconds, max(shares, key=shares.__getitem__)
