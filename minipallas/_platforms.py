"""Connects the call primitive to the backends. This is the one place that lists them."""

from __future__ import annotations

import contextlib
import functools
import gc
from collections.abc import Iterator, Sequence
from typing import Any

import jax.numpy as jnp

from .core import compat
from .core.calls.launch import OBSERVERS, Launch, call_p
from .core.errors import MinipallasError, UnsupportedKernelError
from .core.language.grid import named_axes
from .core.language.hostcall import NoRuntimeForCallback
from .core.settings import lowering_on, posed_chip
from .cpu import backend as _cpu  # noqa: F401  (each registers itself)
from .cpu import faults
from .cpu.native import handler
from .lowering.backends import BACKENDS, target_for
from .lowering.failures import reporting_failures
from .lowering.ir import ArrayType, Buffer, Kernel, is_64_bit
from .lowering.ir.text import kernel_text
from .lowering.pipeline import Pipeline
from .lowering.target import Target
from .lowering.undefined import filler
from .mosaic import backend as _mosaic  # noqa: F401
from .transforms.forward.tangents import tangent_p
from .transforms.reverse import rules as _reverse  # noqa: F401
from .transforms.sharding import partitioning
from .triton import backend as _triton  # noqa: F401


@contextlib.contextmanager
def _without_collections() -> Iterator[None]:
    """Passes make so many objects that looking for garbage among them takes a fifth of the time."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


@_without_collections()
def _lower(ctx: Any, *values: Any, launch: Launch, platform: str) -> Sequence[Any]:
    with lowering_on(compat.first_device(ctx)):
        target = target_for(launch, platform)
        whole = functools.partial(_lower_whole, values=values, target=target, platform=platform)
        if compat.spans_unmapped_devices(ctx):
            return partitioning.lower_shared(ctx, values, launch, target, whole)
        return partitioning.lower_unshared(ctx, launch, whole)


def _lower_whole(
    ctx: Any, launch: Launch, values: Sequence[Any], target: Target, platform: str
) -> Sequence[Any]:
    zeros = compat.lower_fun(lambda *_: [jnp.zeros(x.shape, x.dtype) for x in ctx.avals_out])
    if any(observer.skips(launch) for observer in OBSERVERS):
        return zeros(ctx, *values)
    if compat.is_for_export(ctx):
        target = target.for_export()
    elif platform != compat.HOST_PLATFORM or compat.spans_unmapped_devices(ctx):
        target = target.portable()
    pipeline, simulate = (
        Pipeline(launch, target),
        launch.mode != "device" or platform == compat.HOST_PLATFORM,
    )
    try:
        if not simulate and (unshared := partitioning.gather_refusal(launch, target)):
            raise unshared
        kernel = pipeline.run()
    except MinipallasError as refusal:
        if not [observer for observer in OBSERVERS if observer.lowering(launch, refusal)]:
            raise refusal.with_traceback(None)  # noqa: B904  (the passes' frames are no help)
        return zeros(ctx, *values)
    for observer in OBSERVERS:
        observer.lowering(launch, None)
    partitioning.warn_of_gather(launch)
    if simulate and posed_chip.value and not compat.is_for_export(ctx):
        # On a chip a program's text has the names of its kernels, and libraries' tests look there.
        compat.emit_note(launch.name)
    assert kernel is not None
    target, imported = pipeline.target, pipeline.stages["import"]

    def run(*arrays: Any) -> Sequence[Any]:
        operands = arrays[kernel.num_dynamic_bounds :]
        if 0 in kernel.sizes:
            return _untouched_results(imported, operands)
        extras = [_extra_input(extra, operands) for extra in kernel.extras]
        try:
            results = target.launch(kernel, [*arrays, *extras], simulate)
        except MinipallasError as refusal:  # A vendor's compiler may run in there.
            pipeline.improve_remedy(refusal)
            raise
        inputs = [*operands, *extras]
        return [_total(output, x, inputs) for output, x in zip(kernel.outputs, results)]

    dtypes = {x.dtype for op in (*imported.walk(), *kernel.walk()) for x in op.results}
    dtypes |= {buffer.array.dtype for buffer in imported.buffers}
    with reporting_failures(launch, target.label):
        if launch.debug:
            print(launch.jaxpr, kernel_text(kernel), sep="\n")
            if not target.is_plain_jax:
                print(target.emit(kernel))
        with compat.lowering_scope(any(map(is_64_bit, dtypes)), named_axes(launch.grid)):
            try:
                return compat.lower_fun(run, multiple_results=True)(ctx, *values)
            except NoRuntimeForCallback:
                raise UnsupportedKernelError(
                    target=target.label,
                    kernel=launch.name,
                    reason="in this interpret mode it calls back into Python, which needs a "
                    f"program for one attached platform, not {ctx.module_context.platforms}",
                    remedy="Lower it for the CPU, or without interpret= and force_interpret.",
                    location=launch.location,
                ) from None


def _extra_input(extra: Any, operands: Sequence[Any]) -> Any:
    if isinstance(extra, ArrayType):
        return jnp.zeros(extra.shape, extra.dtype)
    return operands[extra] if isinstance(extra, int) else jnp.asarray(extra)


def _total(output: Buffer, result: Any, operands: Sequence[Any]) -> Any:
    if output.parts:
        result = result.sum(tuple(range(output.parts)), result.dtype)
    return result if output.addend is None else result + operands[output.addend]


def _untouched_results(kernel: Kernel, arrays: Sequence[Any]) -> list[Any]:
    """The results of a grid with no points."""
    return [
        jnp.full(output.true_shape, filler(output.array.dtype))
        if output.alias is None
        else arrays[output.alias]
        for output in kernel.outputs
    ]


call_p.def_effectful_abstract_eval(partitioning.sharded_abstract_eval)
compat.expand_before_lowering(
    call_p, partitioning.has_unreduced_results, partitioning.through_stacks
)
compat.expand_before_lowering(
    tangent_p,
    lambda *_, tangent: partitioning.has_unreduced_results(launch=tangent.source),
    tangent_p.impl,
)
for _platform in (name for backend in BACKENDS for name in backend.platforms):
    compat.register_lowering(call_p, functools.partial(_lower, platform=_platform), _platform)
faults.register()
handler.register()
