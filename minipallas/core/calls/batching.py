"""`vmap` of a call: one more grid axis, or a loop of calls if the members' grids differ."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from .. import compat
from ..language.grid import GridAxis
from ..location import warn
from .launch import Launch, Operand, call_p
from .limits import check_allocation, check_rank

Dims = Sequence[int | None]
# The members' prefetched tables are put into one only up to this size, as a TPU has little SMEM.
_MOST_TABLE_BYTES = 64 * 1024
_LOOP_GATHERS = (
    "vmap of {} is a loop of calls, as each member has its own grid, or a prefetched table that is "
    "large or written. So it gathers a batch that is sharded along an automatic axis. Make that "
    "axis explicit, or put the vmap in a jax.shard_map."
)


def _batch(axis: Any, args: Sequence[Any], dims: Dims, *, launch: Launch) -> tuple[Any, Dims]:
    if all(dim is None for dim in dims):
        return call_p.bind(*args, launch=launch), [None] * len(launch.outputs)
    if axis.size == 0:
        avals = map(launch.array_aval, launch.outputs)
        return [jnp.zeros((0, *x.shape), x.dtype) for x in avals], [0] * len(launch.outputs)
    return _stacked_results(axis, args, dims, launch), [0] * len(launch.outputs)


def _stacked_results(axis: Any, args: Sequence[Any], dims: Dims, launch: Launch) -> list[Any]:
    bounds = launch.num_dynamic_bounds
    tables = slice(bounds, bounds + launch.num_prefetch)
    own_tables = [x for x, dim in zip(args[tables], dims[tables]) if dim is not None]
    symbolic = not isinstance(axis.size, int)
    if not symbolic:
        _check_copies(launch, launch.outputs, axis.size)
    if symbolic or axis.size == 1:
        return _loop_on_each_device(axis.explicit_mesh_axis, args, dims, launch)
    # Only an axis of the grid can be shared along an automatic axis of the mesh.
    may_be_sharded = not axis.explicit_mesh_axis and _has_automatic_axes(args)
    table_bytes = sum(x.size * x.dtype.itemsize for x in own_tables)
    if (
        launch.search is not None  # Each member gets findings of its own.
        or any(dim is not None for dim in dims[:bounds])
        or any(position < launch.num_prefetch for position in launch.changed_inputs)
        or (own_tables and not (may_be_sharded and table_bytes <= _MOST_TABLE_BYTES))
    ):
        if may_be_sharded:
            warn(_LOOP_GATHERS.format(launch.name), launch.location)
        return _loop_on_each_device(axis.explicit_mesh_axis, args, dims, launch)

    check_rank(len(launch.grid) + 1, "vmap", f"the grid of {launch.name}", launch.location)
    arrays, array_dims = list(args[bounds:]), list(dims[bounds:])
    # Each member of the batch needs its own copy of whatever the kernel may change.
    for position in launch.changed_inputs:
        dim, array = array_dims[position], arrays[position]
        if dim is None:
            _check_copies(launch, [launch.inputs[position]], axis.size)
        arrays[position] = (
            lax.broadcast(array, [axis.size]) if dim is None else jnp.moveaxis(array, dim, 0)
        )
        array_dims[position] = 0
    # A DMA cannot pick one position of a tiled dimension, and only the last two are tiled.
    for position, (operand, dim) in enumerate(zip(launch.inputs, array_dims)):
        if operand.space in ("any", "hbm") and dim is not None and dim >= arrays[position].ndim - 2:
            arrays[position], array_dims[position] = jnp.moveaxis(arrays[position], dim, 0), 0
    cost = launch.cost_estimate
    batched = dataclasses.replace(
        launch,
        grid=(GridAxis(axis.size, batched=True), *launch.grid),
        inputs=tuple(map(_with_batch_dim, launch.inputs, array_dims)),
        outputs=tuple(_with_batch_dim(output, 0) for output in launch.outputs),
        cost_estimate=cost and cost.scaled(axis.size),
    )
    for operand in (*batched.inputs, *batched.outputs):
        check_rank(batched.array_aval(operand).ndim, "vmap", operand.label, launch.location)
    return call_p.bind(*args[:bounds], *arrays, launch=batched)


def _has_automatic_axes(args: Sequence[Any]) -> bool:
    meshes = jax.sharding.get_abstract_mesh(), *(jax.typeof(x).sharding.mesh for x in args)
    return any(mesh.shape[name] > 1 for mesh in meshes for name in mesh.auto_axes)


def _check_copies(launch: Launch, operands: Sequence[Operand], count: int) -> None:
    for operand in operands:
        check_allocation(launch.array_aval(operand), "vmap", operand.label, launch.location, count)


def _with_batch_dim(operand: Operand, dim: int | None) -> Operand:
    shifted = tuple((dimension, axis + 1) for dimension, axis in operand.batch_dims)
    return dataclasses.replace(operand, batch_dims=shifted if dim is None else (*shifted, (dim, 0)))


def _loop_on_each_device(
    mesh_axes: tuple[Any, ...] | None, args: Sequence[Any], dims: Dims, launch: Launch
) -> list[Any]:
    """Loops over a batch. If explicit `mesh_axes` shard it, each device takes its members."""
    if not mesh_axes:
        return _loop_of_calls(args, dims, launch)
    mesh = jax.sharding.get_abstract_mesh()
    if mesh.empty:
        mesh = next(x.sharding.mesh for x in map(jax.typeof, args) if not x.sharding.mesh.empty)
    return jax.shard_map(
        lambda *shards: _loop_of_calls(shards, dims, launch),
        mesh=mesh,
        in_specs=tuple(jax.P() if d is None else jax.P(*[None] * d, mesh_axes) for d in dims),
        out_specs=jax.P(mesh_axes),
        axis_names=set(mesh_axes),
        check_vma=False,
    )(*args)


def _loop_of_calls(args: Sequence[Any], dims: Dims, launch: Launch) -> list[Any]:
    def call(members: Sequence[Any]) -> list[Any]:
        own = [shared if member is None else member for shared, member in zip(args, members)]
        return call_p.bind(*own, launch=launch)

    stacks = [None if dim is None else jnp.moveaxis(x, dim, 0) for x, dim in zip(args, dims)]
    if jax.tree.leaves(stacks)[0].shape[0] == 1:
        return [result[None] for result in call(jax.tree.map(lambda x: x[0], stacks))]
    return lax.map(call, stacks)


compat.batching_rules[call_p] = _batch
