"""A call in a program of several devices becomes a `shard_map` of each device's share of it."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import AbstractMesh, AxisType

from ...core import compat
from ...core.calls.launch import Gather, Launch, Operand, abstract_eval, call_p
from ...core.errors import UnsupportedKernelError
from ...core.location import warn
from ...lowering.target import Target
from . import propagation
from .cuts import in_first_part
from .mapping import device_index, map_shards
from .plans import Plan, choose
from .shares import Shares
from .specs import Names, Spec, devices, in_whole_axes, partition_spec, spec_of
from .tilings import tilings_of


def sharded_abstract_eval(*avals: Any, launch: Launch) -> tuple[list[Any], set[Any]]:
    """Along explicit axes a sharding is part of a type, so the results' is decided here."""
    results, effects = abstract_eval(*avals, launch=launch)
    inputs = avals[launch.num_dynamic_bounds :]
    shardings = [x.sharding for x in inputs if any(spec_of(x.sharding, x.ndim))]
    shardings += [x.sharding for x in launch.outputs if x.sharding is not None]
    if not shardings:
        return results, effects
    mesh = shardings[0].mesh
    plan, _ = choose(launch, [_typed_specs(launch, inputs)], mesh.shape)
    typed = []
    for position, (result, output) in enumerate(zip(results, launch.outputs), len(inputs)):
        parts = _unreduced_axes(output)
        spec = tuple(in_whole_axes(names, mesh.shape) for names in plan.shares.specs[position])
        spec = tuple(names if set(parts).isdisjoint(names) else () for names in spec)
        if parts and launch.gives_stacks:
            shape = (devices(parts, mesh.shape), *result.shape)
            result, entries = result.update(shape=shape), partition_spec((parts, *spec))
        else:
            entries = jax.P(*partition_spec(spec), unreduced=frozenset(parts))
        typed.append(result.update(sharding=jax.NamedSharding(mesh, entries)))
    return typed, effects


def _unreduced_axes(output: Operand) -> Names:
    if output.sharding is None:
        return ()
    return tuple(x for x in output.sharding.mesh.axis_names if x in output.sharding.spec.unreduced)


def has_unreduced_results(*_: Any, launch: Launch) -> bool:
    return not launch.gives_stacks and any(map(_unreduced_axes, launch.outputs))


def through_stacks(*operands: Any, launch: Launch) -> list[Any]:
    """A call with unreduced results. JAX makes such an array from a stack of its parts."""
    types, _ = sharded_abstract_eval(*map(jax.typeof, operands), launch=launch)
    stacks = call_p.bind(*operands, launch=dataclasses.replace(launch, gives_stacks=True))
    return [
        lax.reduce_sum(x, (0,), out_sharding=aval.sharding) if x.ndim > aval.ndim else x
        for x, aval in zip(stacks, types)
    ]


def _typed_specs(launch: Launch, inputs: Sequence[Any]) -> list[Spec | None]:
    """How the inputs are sharded along explicit axes, and how `out_shape` wants the outputs."""
    specs: list[Spec | None] = [spec_of(x.sharding, x.ndim) for x in inputs]
    for output in launch.outputs:
        own = iter(spec_of(output.sharding, output.aval.ndim) if output.sharding else ())
        spec = tuple(next(own, ()) if axis is None else () for axis in output.batch_axes)
        specs.append(spec if output.sharding else None)
    return specs


def _both(typed: Spec | None, found: Spec) -> Spec:
    """What Shardy found, and any explicit axes that it was not told of, as for a result."""
    seen = {name for names in found for name in names}
    pairs = zip(typed or [()] * len(found), found)
    return tuple((*(x for x in first if x not in seen), *rest) for first, rest in pairs)


def lower_shared(
    ctx: Any, values: Sequence[Any], launch: Launch, target: Target, lower_whole: Callable[..., Any]
) -> Sequence[Any]:
    """`lower_whole(ctx, launch)` lowers a call as it is, and leaves its devices to XLA."""
    bounds, mesh = launch.num_dynamic_bounds, _mesh_of(ctx)
    uses: Sequence[Sequence[Spec | None]] = [_typed_specs(launch, ctx.avals_in[bounds:])]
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
        uses = [[*map(_both, uses[0], specs)] for specs in answer.uses]

    free = {name: size for name, size in mesh.shape.items() if name not in mesh.manual_axes}
    plan, gather = choose(launch, uses, free)
    # With every axis automatic, XLA moves an operand that is not where `shard_map` wants it.
    plain, mesh = _with_automatic_axes(ctx, mesh)
    # XLA cannot partition a chip's kernel, nor a callback inside a `shard_map` of only some axes.
    # And it would share out the CPU's code for a kernel only by moving more data.
    is_sharded = any(names for specs in uses for spec in specs for names in spec or ())
    needs_map = is_sharded or target.is_chip or mesh.manual_axes
    if tilings_of(launch).uses_the_mesh or not (needs_map or launch.gives_stacks):
        with jax.sharding.use_abstract_mesh(mesh):
            return lower_whole(plain, dataclasses.replace(launch, gather=gather))
    with jax.sharding.use_abstract_mesh(mesh):
        run = functools.partial(_with_stacks, plan, gather, ctx.avals_out)
        return compat.lower_fun(run)(plain, *values)


def _with_stacks(
    plan: Plan, gather: Gather | None, types: Sequence[Any], *arrays: Any
) -> list[Any]:
    """The call's results, of these `types`. Those that are unreduced are stacks."""
    launch = plan.shares.launch
    wanted = dict(enumerate(map(_unreduced_axes, launch.outputs), len(launch.inputs)))
    in_parts = [n for n, names in wanted.items() if names and plan.unreduced(n) == names]
    made = zip(_run(plan, arrays, gather, in_parts), types, wanted.values())
    return [
        _as_typed(x if x.ndim == aval.ndim else in_first_part(x, aval), aval, bool(names))
        for x, aval, names in made
    ]


def _as_typed(result: Any, aval: Any, is_stack: bool) -> Any:
    """JAX makes an unreduced sum rightly only of an array that is sharded as its type says."""
    spec = spec_of(aval.sharding, aval.ndim)
    if not any(spec) or (aval.sharding.mesh.auto_axes and not is_stack):
        return result
    return lax.with_sharding_constraint(result, jax.P(*(x or jax.P.UNCONSTRAINED for x in spec)))


def _run(
    plan: Plan, arrays: Sequence[Any], gather: Gather | None, unreduced: Collection[int] = ()
) -> list[Any]:
    """The call's results. The first call that is made for them tells of the `gather`."""
    if plan.cut is None:
        return _mapped(plan.shares, gather)(*arrays)

    def bind(launch: Launch, operands: Sequence[Any]) -> list[Any]:
        assert plan.parts is not None
        if plan.finish is not None and launch is plan.finish.shares.launch:
            return _run(plan.finish, operands, None)
        return _run(plan.parts, operands, gather)

    return plan.cut.run(plan.shares.launch, arrays, bind, unreduced)


def lower_unshared(ctx: Any, launch: Launch, lower_whole: Callable[..., Any]) -> Sequence[Any]:
    """Lowers a call that has one device, whose arrays' types may still name axes of size 1."""
    if not (mesh := _mesh_of(ctx)).explicit_axes:
        return lower_whole(ctx, launch)
    ctx, mesh = _with_automatic_axes(ctx, mesh)
    with jax.sharding.use_abstract_mesh(mesh):
        return lower_whole(ctx, launch)


def _mesh_of(ctx: Any) -> AbstractMesh:
    current = jax.sharding.get_abstract_mesh()
    typed = (x.sharding.mesh for x in (*ctx.avals_in, *ctx.avals_out))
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


def _mapped(shares: Shares, gather: Gather | None) -> Callable[..., Any]:
    launch, bounds = shares.launch, shares.launch.num_dynamic_bounds
    local = dataclasses.replace(shares.local_launch(), gather=gather, gives_stacks=False)

    def run_share(*arrays: Any) -> Sequence[Any]:
        operands = list(arrays)
        if local.origins:
            indices = [device_index(shares.spread[axis], shares.sizes) for axis, _ in local.origins]
            operands.insert(bounds + launch.num_prefetch, jnp.stack(indices))
        return call_p.bind(*operands, launch=local)

    inputs, outputs = shares.specs[: len(launch.inputs)], shares.specs[len(launch.inputs) :]
    return map_shards(run_share, [*[()] * bounds, *inputs], outputs, shares.sizes)


def gather_refusal(launch: Launch, target: Target) -> UnsupportedKernelError | None:
    """What a target that gathers nothing says to a call that needs an operand gathered."""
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
        reason, remedy = launch.gather
        warn(f"{launch.name} gathers an operand: {reason}. {remedy}", launch.location)
