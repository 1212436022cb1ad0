"""Connects the call primitive to the targets. This is the one place that knows all three."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp

from .core import compat
from .core.errors import MinipallasError
from .core.grid import named_axes
from .core.launch import OBSERVERS, Launch, call_p
from .lowering.ir import Kernel, is_64_bit
from .lowering.ir.printer import kernel_text
from .lowering.pipeline import Pipeline
from .lowering.target import Target
from .lowering.undefined import filler


def target_for(launch: Launch, platform: str) -> Target:
    """The target that runs `launch` when JAX compiles for `platform`."""
    if launch.mode == "mosaic" or (launch.mode == "device" and platform == "tpu"):
        from .mosaic.target import current_target as current_tpu

        return current_tpu()
    if launch.mode == "triton" or (launch.mode == "device" and platform != "cpu"):
        from .triton.target import current_target as current_gpu

        return current_gpu("rocm" if platform == "rocm" else "cuda")
    if launch.cooperating_cores > 1:
        # The CPU target runs a grid in order, and these cores have to run side by side.
        from .mosaic.target import interpreting_target

        return interpreting_target(launch)
    from .cpu.target import cpu_target

    return cpu_target(launch.mode)


def _lower(ctx: Any, *values: Any, launch: Launch, platform: str) -> Sequence[Any]:
    pipeline = Pipeline(launch, target_for(launch, platform))
    try:
        kernel = pipeline.run()
    except MinipallasError as refusal:
        if not [observer for observer in OBSERVERS if observer.lowering(launch, refusal)]:
            raise refusal.with_traceback(None)  # noqa: B904  (the passes' frames are no help)
        blanks = compat.lower_fun(lambda *_: [jnp.zeros(x.shape, x.dtype) for x in ctx.avals_out])
        return blanks(ctx, *values)
    for observer in OBSERVERS:
        observer.lowering(launch, None)
    assert kernel is not None
    if launch.debug:
        print(launch.jaxpr, kernel_text(kernel), sep="\n")
        if pipeline.target.name != "cpu":
            print(pipeline.target.emit(kernel))

    def run(*arrays: Any) -> Sequence[Any]:
        if any(axis.size == 0 for axis in kernel.grid):
            return _untouched_results(imported, arrays[kernel.num_dynamic_bounds :])
        constants = map(jnp.asarray, kernel.constants)
        simulate = launch.mode != "device" or platform == "cpu"
        return pipeline.target.launch(kernel, [*arrays, *constants], simulate)

    imported = pipeline.stages["import"]
    dtypes = {x.dtype for op in (*imported.walk(), *kernel.walk()) for x in op.results}
    dtypes |= {buffer.array.dtype for buffer in imported.buffers}
    with compat.lowering_scope(any(map(is_64_bit, dtypes)), named_axes(launch.grid)):
        return compat.lower_fun(run, multiple_results=True)(ctx, *values)


def _untouched_results(kernel: Kernel, arrays: Sequence[Any]) -> list[Any]:
    """The results of a grid with no points."""
    return [
        jnp.full(output.array.shape, filler(output.array.dtype))
        if output.alias is None
        else arrays[output.alias]
        for output in kernel.outputs
    ]


for _platform in ("cpu", "tpu", "cuda", "rocm"):
    compat.register_lowering(call_p, functools.partial(_lower, platform=_platform), _platform)
