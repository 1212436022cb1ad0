"""A call in a program of several devices becomes a `shard_map` of each device's share of it."""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import AbstractMesh, AxisType

from ..core import compat
from ..core.calls.launch import Launch, abstract_eval, call_p
from ..core.errors import UnsupportedKernelError
from ..lowering.target import Target
from . import propagation
from .shares import Shares, Spec, partition_spec
from .tilings import tilings_of


def sharded_abstract_eval(*avals: Any, launch: Launch) -> tuple[list[Any], set[Any]]:
    """Along explicit axes a sharding is part of a type, so the results' is decided here."""
    results, effects = abstract_eval(*avals, launch=launch)
    inputs = avals[launch.num_dynamic_bounds :]
    mesh = next((x.sharding.mesh for x in inputs if any(_typed_spec(x))), None)
    if mesh is None:
        return results, effects
    specs = Shares(launch, list(map(_typed_spec, inputs)), mesh.shape).specs[len(inputs) :]
    shardings = (jax.NamedSharding(mesh, partition_spec(spec)) for spec in specs)
    return [x.update(sharding=sharding) for x, sharding in zip(results, shardings)], effects


def _typed_spec(aval: Any) -> Spec:
    entries = (*aval.sharding.spec, *[None] * aval.ndim)[: aval.ndim]
    return tuple(x if isinstance(x, tuple) else () if x is None else (x,) for x in entries)


def lower_shared(
    ctx: Any, values: Sequence[Any], launch: Launch, target: Target, lower_whole: Callable[..., Any]
) -> Sequence[Any]:
    """`lower_whole(ctx, launch)` lowers a call as it is, and leaves its devices to XLA."""
    bounds = launch.num_dynamic_bounds
    mesh = _mesh_of(ctx)
    given = list(map(_typed_spec, ctx.avals_in[bounds:]))
    if mesh.empty or any(mesh.shape[name] > 1 for name in mesh.auto_axes):
        if launch.symbolic_operand:
            return lower_whole(ctx, launch)
        if propagation.is_asking():
            types = [compat.tensor_type(aval) for aval in ctx.avals_out]
            return propagation.placeholder(launch, values[bounds:], types)
        if (answer := propagation.next_answer(ctx)) is None:
            return lower_whole(ctx, launch)
        if mesh.empty or (answer.sizes and not mesh.manual_axes):
            sizes = answer.sizes or {"devices": compat.device_count(ctx)}
            mesh = AbstractMesh(
                tuple(sizes.values()), tuple(sizes), abstract_device=mesh.abstract_device
            )
        given = answer.specs

    # With every axis automatic, XLA moves an operand that is not where `shard_map` wants it.
    free = [name for name in mesh.axis_names if name not in mesh.manual_axes]
    ctx, mesh = _with_automatic_axes(ctx, mesh)
    shares = Shares(launch, given, {name: mesh.shape[name] for name in free})
    # XLA cannot partition a chip's kernel, nor a callback inside a `shard_map` of only some axes.
    needs_map = shares.axes or target.is_chip or mesh.manual_axes
    with jax.sharding.use_abstract_mesh(mesh):
        if tilings_of(launch).uses_the_mesh or not needs_map:
            return lower_whole(ctx, dataclasses.replace(launch, gather=shares.gather()))
        return compat.lower_fun(_mapped(launch, shares, free), multiple_results=True)(ctx, *values)


def lower_unshared(ctx: Any, launch: Launch, lower_whole: Callable[..., Any]) -> Sequence[Any]:
    """Lowers a call that has one device, whose arrays' types may still name axes of size 1."""
    if not (mesh := _mesh_of(ctx)).explicit_axes:
        return lower_whole(ctx, launch)
    ctx, mesh = _with_automatic_axes(ctx, mesh)
    with jax.sharding.use_abstract_mesh(mesh):
        return lower_whole(ctx, launch)


def _mesh_of(ctx: Any) -> AbstractMesh:
    current, typed = jax.sharding.get_abstract_mesh(), (x.sharding.mesh for x in ctx.avals_in)
    return next((mesh for mesh in (current, *typed) if not mesh.empty), current)


def _with_automatic_axes(ctx: Any, mesh: AbstractMesh) -> tuple[Any, AbstractMesh]:
    """Makes every axis that is not manual automatic, so that no type has a sharding."""
    free = [name for name in mesh.axis_names if name not in mesh.manual_axes]
    mesh = mesh.update_axis_types(dict.fromkeys(free, AxisType.Auto))
    sharding = jax.NamedSharding(mesh, jax.P())
    given, made = (
        [x.update(sharding=sharding) for x in xs] for xs in (ctx.avals_in, ctx.avals_out)
    )
    return ctx.replace(avals_in=given, avals_out=made), mesh


def _mapped(launch: Launch, shares: Shares, free: Sequence[Any]) -> Callable[..., Any]:
    local, bounds = shares.local_launch(), launch.num_dynamic_bounds

    def run_share(*arrays: Any) -> Sequence[Any]:
        operands = list(arrays)
        if local.origins:
            steps = [(shares.axes[axis], local.grid[axis].size) for axis, _ in local.origins]
            origins = jnp.stack([lax.axis_index(names) * count for names, count in steps])
            operands.insert(bounds + launch.num_prefetch, origins)
        return tuple(call_p.bind(*operands, launch=local))

    specs = [*[jax.P()] * bounds, *map(partition_spec, shares.specs)]
    count = bounds + len(launch.inputs)
    return jax.shard_map(
        run_share,
        in_specs=tuple(specs[:count]),
        out_specs=tuple(specs[count:]),
        axis_names=set(free),
        check_vma=False,
    )


def gather_refusal(launch: Launch, target: Target) -> UnsupportedKernelError | None:
    """What the chip itself says to a call that needs an operand gathered."""
    if launch.gather is None or target.gathers:
        return None
    return UnsupportedKernelError(
        target=target.label,
        kernel=launch.name,
        reason=launch.gather.reason,
        remedy=launch.gather.remedy,
        location=launch.location,
    )


def warn_of_gather(launch: Launch) -> None:
    if launch.gather is not None:
        file, line = (launch.location.file, launch.location.line) if launch.location else ("", 0)
        reason, remedy = launch.gather
        text = f"{launch.name} gathers an operand, which a TPU refuses: {reason}. {remedy}"
        warnings.warn_explicit(text, RuntimeWarning, file, line)
