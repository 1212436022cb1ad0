"""Imports ops on values: makes broadcasts explicit, and gives each meaning one spelling."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from ...core import compat
from ...core.dtypes import is_key
from ...core.errors import ArgumentError
from ..analysis.integers import between
from ..ir import DEFINITIONS, ArrayType, Trait, Value, names_with
from ..ir.ops import SHARDING_PARAMS
from ..op_names import op_name
from ..undefined import filler
from .keys import word_by_word
from .parameters import normalise
from .walker import PLAIN, Importer, imports, trace, type_of

_ELEMENTWISE = frozenset(names_with(Trait.ELEMENTWISE))


@imports(PLAIN)
def plain(importer: Importer, eqn: Any, operands: list[Value]) -> Sequence[Value]:
    name = op_name(eqn.primitive)
    if (meaning := compat.lower_high_level(eqn)) is not None:
        return importer.splice(trace(meaning, [x.type for x in operands]), operands)
    for axis in compat.named_axes_used(eqn):
        if axis not in dict(importer.mesh):
            raise ArgumentError(
                function=name,
                argument=repr(axis),
                problem="is no axis of a shard_map",
                remedy="Combine the programs of a grid, or of a vmap, outside the kernel.",
                location=importer.location,
            )
    types = [type_of(variable.aval) for variable in eqn.outvars]
    params = eqn.params
    if name in DEFINITIONS and types:
        operands, params = normalise(importer, name, operands, params, types[0])
    params = {key: None if key in SHARDING_PARAMS else value for key, value in params.items()}
    if name in _ELEMENTWISE:
        operands = [importer.broadcast(operand, types[0].shape) for operand in operands]
    if len(types) == 1 and isinstance(types[0], ArrayType) and not eqn.effects:
        return [importer.fold(name, operands, types[0], params, eqn.primitive)]
    return importer.add(
        name, operands, types, params, primitive=eqn.primitive, effectful=bool(eqn.effects)
    )


@imports(
    *("copy", "stop_gradient", "name", "optimization_barrier", "device_put", "pvary", "reshard"),
    *("sharding_constraint", "mesh_cast", "with_memory_space_constraint", "xla_metadata_value"),
)
def _identity(importer: Importer, eqn: Any, operands: list[Value]) -> Sequence[Value]:
    return operands


@imports("add_any")
def _add_any(importer: Importer, eqn: Any, operands: list[Value]) -> Sequence[Value]:
    return importer.call(lax.add, *operands)


@imports("broadcast_in_dim")
def _broadcast(importer: Importer, eqn: Any, operands: list[Value]) -> Sequence[Value]:
    """Dimensions that are out of order also transpose."""
    dims = list(eqn.params["broadcast_dimensions"])
    if is_key(eqn.invars[0].aval.dtype):
        return word_by_word(importer, eqn, operands)
    if dims == sorted(dims):
        return plain(importer, eqn, operands)
    order = tuple(np.argsort(dims).tolist())
    ordered = importer.apply(lax.transpose, operands[0], permutation=order)
    return [importer.broadcast(ordered, eqn.params["shape"], sorted(dims))]


@imports("broadcast_to")
def _broadcast_to(importer: Importer, eqn: Any, operands: list[Value]) -> Sequence[Value]:
    """JAX's own functions on refs, such as `jax.ref.addupdate`, spread their indices with this."""
    return [importer.broadcast(operands[0], eqn.params["shape"])]


@imports("squeeze")
def _squeeze(importer: Importer, eqn: Any, operands: list[Value]) -> Sequence[Value]:
    return importer.call(lax.reshape, operands[0], new_sizes=type_of(eqn.outvars[0].aval).shape)


@imports("empty", "empty2")
def _empty(importer: Importer, eqn: Any, operands: list[Value]) -> Sequence[Value]:
    result = type_of(eqn.outvars[0].aval)
    return [importer.full(result.shape, filler(result.dtype), result.dtype)]


@imports("enter_grid", "leave_grid")
def _inner_grid(importer: Importer, eqn: Any, operands: list[Value]) -> Sequence[Value]:
    if eqn.primitive.name == "enter_grid":
        importer.inner_grids.append(operands)
    else:
        importer.inner_grids.pop()
    return []


@imports("program_id", "num_programs")
def _grid_query(importer: Importer, eqn: Any, operands: list[Value]) -> Sequence[Value]:
    if importer.inner_grids:
        values = importer.inner_grids[-1]
        first = len(values) // 2 if eqn.primitive.name == "num_programs" else 0
        return [values[first + eqn.params["axis"]]]
    axis = eqn.params["axis"] + sum(axis.batched for axis in importer.grid)
    if eqn.primitive.name == "program_id":
        return [importer.index_in_call(axis)]
    return [importer.grid_query("num_programs", axis)]


@imports("axis_index")
def _axis_index(importer: Importer, eqn: Any, operands: list[Value]) -> Sequence[Value]:
    names = eqn.params["axis_name"]
    (name,) = names if isinstance(names, tuple) else (names,)
    for position, axis in enumerate(importer.grid):
        if axis.name == name:
            return [importer.index_in_call(position)]
    sizes = dict(importer.mesh)
    if name not in sizes:
        raise ArgumentError(
            function="axis_index",
            argument=repr(name),
            problem="is an axis of neither the grid nor a shard_map",
            remedy="Compute the index outside the kernel, and pass it in.",
            location=importer.location,
        )
    (device,) = importer.add("device_id", (), [ArrayType((), np.dtype(np.int32))])
    device.facts = between(0, math.prod(sizes.values()) - 1)
    stride = math.prod(list(sizes.values())[list(sizes).index(name) + 1 :])
    return [importer.apply(lax.rem, importer.apply(lax.div, device, stride), sizes[name])]


@imports("check")
def _checkify_check(importer: Importer, eqn: Any, operands: list[Value]) -> Sequence[Value]:
    if importer.keeps_checks:
        return importer.add("check", operands, (), eqn.params, effectful=True)
    if importer.ignores_checks:
        return []
    # Plain JAX never lets a false `check` pass. It does drop a `checkify.debug_check`.
    is_asked_for = compat.debug_checks.value
    is_enabled = is_asked_for or not eqn.params["debug"]
    for failed, message in compat.checkify_conditions(eqn.params["err_tree"], operands):
        params = {"message": message, "enabled": is_enabled, "optional": not is_asked_for}
        holds = importer.apply(lax.bitwise_not, importer.apply(jnp.any, failed))
        importer.add("debug_check", [holds], (), params)
    return []


@imports("dynamic_slice")
def _dynamic_slice(importer: Importer, eqn: Any, operands: list[Value]) -> Sequence[Value]:
    """A dynamic slice at constant starts, as `x[3]` and unrolled loops give, is a static one."""
    array, *starts = operands
    if is_key(eqn.invars[0].aval.dtype):
        return word_by_word(importer, eqn, operands)
    if any(start.constant is None for start in starts):
        return plain(importer, eqn, operands)
    sizes = eqn.params["slice_sizes"]
    first = tuple(
        min(max(int(start.constant), 0), length - size)
        for start, length, size in zip(starts, array.shape, sizes)
    )
    limits = tuple(start + size for start, size in zip(first, sizes))
    return importer.call(lax.slice, array, start_indices=first, limit_indices=limits)
