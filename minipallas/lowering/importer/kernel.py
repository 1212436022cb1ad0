"""Imports a whole launch: its buffers, index maps and body."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax import lax
from jax.export import is_symbolic_dim

from ...core.calls.launch import Captured, Launch, Operand
from ...core.language.memory import UNWINDOWED_SPACES
from ...core.language.specs import BlockDim, Blocked, Squeezed, squeezed
from ...core.settings import InterpretParams
from ..ir import ArrayType, Buffer, Kernel, RefType, Value
from ..ir.indexing import Access, Dim, Index, Point, Range
from .indexers import as_ref
from .memory import read_whole
from .walker import Importer, type_of


def import_kernel(launch: Launch, importer: Importer | None = None) -> Kernel:
    importer = importer or Importer(launch.grid, launch.mesh, launch.location)
    importer.order = launch.order
    importer.ignores_checks, importer.keeps_checks = launch.is_checkified, bool(launch.search)
    importer.defers_bounds = isinstance(launch.mode, InterpretParams)
    buffers: list[Buffer] = []
    operands = (*launch.inputs, *launch.outputs)
    aliases = {len(launch.inputs) + result: source for source, result in launch.aliases}
    for position, operand in enumerate(operands):
        role = "output" if position >= len(launch.inputs) else "input"
        role = "prefetch" if position < launch.num_prefetch else role
        prefetch = buffers[: launch.num_prefetch] if role != "prefetch" else []
        if launch.origins and prefetch:
            importer.origins = prefetch.pop().ref, dict(launch.origins)
        buffers.append(_buffer(importer, launch, operand, role, prefetch, aliases.get(position)))
    for aval, name in zip(launch.scratch_avals, launch.scratch_names):
        buffers.append(whole_buffer("scratch", type_of(aval), name, "scratch"))

    importer.location = launch.location
    with importer.region() as body:
        refs = [_own_batch(importer, *pair) for pair in zip(buffers, operands)]
        constants = [
            _constant(importer, constant, aval, refs)
            for constant, aval in zip(launch.constants, launch.constant_avals)
        ]
        args = [refs[position] for position in launch.arguments]
        args += [buffer.ref for buffer in buffers[len(operands) :]]
        importer.inline(launch.jaxpr, [*constants, *args])
    return Kernel(
        name=launch.name,
        grid=launch.grid,
        buffers=tuple(
            dataclasses.replace(b, location=b.location or launch.location) for b in buffers
        ),
        body=body,
        mesh=launch.mesh,
        compiler_params=launch.compiler_params,
        cost_estimate=launch.cost_estimate,
        metadata=launch.metadata,
        has_side_effects=launch.has_side_effects,
        location=launch.location,
    )


def whole_buffer(role: Any, ref_type: Any, name: str, origin: str) -> Buffer:
    """A buffer of which every program sees everything."""
    importer = Importer()
    with importer.region() as index_map:
        index_map.results = tuple(importer.constant(0, np.int32) for _ in ref_type.shape)
    array = ArrayType(ref_type.shape, ref_type.dtype)
    block = tuple(map(Blocked, ref_type.shape))
    return Buffer(role, Value(ref_type, name=name), origin, array, block, index_map)


def _constant(importer: Importer, constant: Any, aval: Any, refs: Sequence[Value]) -> Value:
    if not isinstance(constant, Captured):
        return importer.array(constant, aval)
    ref = refs[constant.position]
    return ref if isinstance(type_of(aval), RefType) else read_whole(importer, ref)


def _buffer(
    importer: Importer,
    launch: Launch,
    operand: Operand,
    role: Any,
    prefetch: list[Buffer],
    alias: int | None,
) -> Buffer:
    array, symbolic = launch.array_aval(operand), None
    if any(map(is_symbolic_dim, array.shape)):
        symbolic, array = array.shape, launch.array_aval(_at_its_largest(operand))
    importer.location = operand.location or launch.location
    block: list[BlockDim] = []
    indices = []
    with importer.region() as index_map:
        pairs = zip(prefetch, launch.inputs) if operand.index_map is not None else ()
        tables = [_own_batch(importer, *pair) for pair in pairs]
        own = iter(zip(operand.block, _block_indices(importer, operand, tables)))
        for size, axis in zip(array.shape, operand.batch_axes):
            if axis is None:
                dim, index = next(own)
            elif _has_every_member(role, operand):
                dim, index = Blocked(size), importer.constant(0, np.int32)
            else:
                dim, index = squeezed, importer.grid_query("program_id", axis)
            block.append(dim)
            indices.append(importer.convert(index, np.int64 if size >= 2**31 else np.int32))
        index_map.results = tuple(indices)
    shape = tuple(dim.block_size for dim in block if not isinstance(dim, Squeezed))
    return Buffer(
        role=role,
        ref=Value(RefType(shape, array.dtype, operand.space), name=operand.name),
        origin=operand.origin,
        array=ArrayType(array.shape, array.dtype),
        block=tuple(block),
        index_map=index_map,
        symbolic_shape=symbolic,
        alias=alias,
        pipeline_mode=operand.pipeline_mode,
        location=operand.location,
        batch_dims=() if role == "prefetch" else _batch_dims(operand),
        result_space=operand.result_space,
        discarded=operand.discarded,
    )


def _batch_dims(operand: Operand) -> tuple[int, ...]:
    own = [dim for dim, axis in enumerate(operand.batch_axes) if axis is None]
    kept = {dim for number, dim in enumerate(own) if number not in operand.stacked_dims}
    return tuple(dim for dim in range(len(operand.batch_axes)) if dim not in kept)


def _at_its_largest(operand: Operand) -> Operand:
    shape = tuple(
        (2**31 - 1) // dim.block_size * dim.block_size if is_symbolic_dim(size) else size
        for size, dim in zip(operand.aval.shape, operand.block)
    )
    return dataclasses.replace(operand, aval=operand.aval.update(shape=shape))


def _block_indices(importer: Importer, operand: Operand, prefetch: list[Value]) -> list[Value]:
    indices = []
    if operand.index_map is not None:
        axes = [position for position, axis in enumerate(importer.grid) if not axis.batched]
        point = {axis: importer.index_in_call(axis) for axis in axes}
        indices = importer.inline(operand.index_map, [*point.values(), *prefetch])
        # Every shard is gone through as the first one is.
        for dim, steps in operand.shard_dims:
            first = point | {axis: _step_in_shard(importer, axis, count) for axis, count in steps}
            indices[dim] = importer.inline(operand.index_map, [*first.values(), *prefetch])[dim]
    return indices + [importer.constant(0, np.int32) for _ in operand.block[len(indices) :]]


def _step_in_shard(importer: Importer, axis: int, steps: int) -> Value:
    if steps == importer.grid[axis].size:
        return importer.grid_query("program_id", axis)
    return importer.apply(lax.rem, importer.index_in_call(axis), steps)  # Devices share the shard.


def _has_every_member(role: str, operand: Operand) -> bool:
    """Whether the ref shows the whole batch of a `vmap`, as it has no block that could move."""
    return role == "prefetch" or operand.space in UNWINDOWED_SPACES


def _own_batch(importer: Importer, buffer: Buffer, operand: Operand) -> Value:
    """The ref as the kernel's code expects it, without the dimensions that `vmap` added."""
    if not operand.batch_dims or not _has_every_member(buffer.role, operand):
        return buffer.ref
    dims: list[Dim] = [
        Range(0, dim.block_size) if axis is None else Point(importer.grid_query("program_id", axis))
        for dim, axis in zip(buffer.block, operand.batch_axes)
        if not isinstance(dim, Squeezed)
    ]
    return as_ref(importer, Access(buffer.ref, Index(tuple(dims))))
