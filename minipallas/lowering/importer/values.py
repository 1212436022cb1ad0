"""Imports ops on values: makes broadcasts explicit, and gives each meaning one spelling."""

from __future__ import annotations

import math
import string
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from ...core import compat
from ...core.errors import ArgumentError
from ..ir import ArrayType, Value
from ..undefined import filler
from .keys import word_by_word
from .memory import read_whole
from .walker import PLAIN, Importer, imports, is_key, trace, type_of

BROADCASTING = frozenset(
    """add sub mul div rem max min pow atan2 nextafter and or xor shift_left shift_right_logical
    shift_right_arithmetic eq ne lt le gt ge eq_to lt_to le_to select_n clamp complex mulhi igamma
    igammac igamma_grad_a zeta polygamma regularized_incomplete_beta threefry2x32""".split()
)
_SHARDING_PARAMS = ("sharding", "out_sharding")


@imports(PLAIN)
def plain(importer: Importer, eqn: Any, operands: list[Value]) -> Sequence[Value]:
    name = eqn.primitive.name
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
    if name in BROADCASTING:
        operands = [importer.broadcast(operand, types[0].shape) for operand in operands]
    params = {key: None if key in _SHARDING_PARAMS else value for key, value in eqn.params.items()}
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
    return [grid_query(importer, eqn.primitive.name, axis)]


def grid_query(importer: Importer, name: str, axis: int) -> Value:
    size = importer.grid[axis].size
    if name == "program_id" and size == 1:
        return importer.constant(0, np.int32)
    (value,) = importer.add(name, (), [ArrayType((), np.dtype(np.int32))], {"axis": axis})
    value.bounds = (int(name == "num_programs"), math.inf if size is None else max(size - 1, 0))
    return value


@imports("axis_index")
def _axis_index(importer: Importer, eqn: Any, operands: list[Value]) -> Sequence[Value]:
    names = eqn.params["axis_name"]
    (name,) = names if isinstance(names, tuple) else (names,)
    for position, axis in enumerate(importer.grid):
        if axis.name == name:
            return [grid_query(importer, "program_id", position)]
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
    device.bounds = 0, math.prod(sizes.values()) - 1
    stride = math.prod(list(sizes.values())[list(sizes).index(name) + 1 :])
    return [importer.apply(lax.rem, importer.apply(lax.div, device, stride), sizes[name])]


@imports("debug_print")
def _jax_debug_print(importer: Importer, eqn: Any, operands: list[Value]) -> Sequence[Value]:
    """`jax.debug.print`, with its named and numbered fields turned into plain ones."""
    params = eqn.params
    operands = [read_whole(importer, x) if x.is_ref else x for x in operands]
    args, kwargs = compat.merge_print_arguments(params["in_tree"], operands, params["static_args"])
    formatter, automatic = string.Formatter(), iter(args)
    fmt, values = "", []
    for text, field, spec, _ in formatter.parse(params["fmt"]):
        fmt += _escaped(text)
        if field is not None:
            value = formatter.get_field(field, args, kwargs)[0] if field else next(automatic)
            if isinstance(value, Value):
                fmt += f"{{:{spec}}}" if spec else "{}"
                values.append(value)
            else:
                fmt += _escaped(format(value, spec or ""))
    return importer.add("debug_print", values or operands, (), {"fmt": fmt}, effectful=True)


def _escaped(text: str) -> str:
    return text.replace("{", "{{").replace("}", "}}")


@imports("check")
def _checkify_check(importer: Importer, eqn: Any, operands: list[Value]) -> Sequence[Value]:
    for failed, message in compat.checkify_conditions(eqn, operands):
        params = {"message": message, "enabled": compat.debug_checks.value}
        holds = importer.apply(lax.bitwise_not, importer.apply(jnp.any, failed))
        importer.add("debug_check", [holds], (), params, effectful=True)
    return []


@imports("dynamic_slice")
def _dynamic_slice(importer: Importer, eqn: Any, operands: list[Value]) -> Sequence[Value]:
    """A dynamic slice at constant starts, as `x[3]` and unrolled loops give, is a static one."""
    array, *starts = operands
    if is_key(eqn.invars[0].aval):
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
