"""Ops that move the elements of values: the native ones, and ways round the shapes they lack."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax

from ...core.dtypes import is_float
from ...core.language.helpers import align_to, is_power_of_two
from ...lowering.expansions import movement
from ...lowering.expansions.movement import between, extend, positions, resized, take_along
from ...lowering.expansions.numerics import Array, as_signed
from ...lowering.guards import PASSED_OVER, only_if, when
from ...lowering.ir import Op
from ...lowering.table import TABLE, expand
from ..bindings import ir, tpu, vector
from ..bit_arithmetic import floor_divide, remainder
from ..capabilities import NARROW_FLOATS, WORDS, bits
from ..chips import LANES, SUBLANES
from ..emitter import Emitter
from ..language.primitives import roll_p, roll_within
from ..shapes import can_reshape, relabels
from .registry import BACKEND, emits, expands

# Up to this many candidates, a chain of selects is cheaper than transposing to gather lanes.
_MOST_SELECTED = 8


# Broadcasts and reshapes


def _from_or_to_scalar(op: Op) -> tuple[str, Any]:
    scalar = not (op.operand.ndim and op.result.ndim)
    return f"{op.name} (scalar)" if scalar else op.name, op.dtype


@emits("broadcast_in_dim", "reshape", cell=None, guard=when(lambda op: _is_splat(op)))
def splat(context: Emitter, op: Op, x: ir.Value) -> ir.Value:
    return context.constant(op.operand.constant, op.result.dtype, op.result.shape)


def _is_splat(op: Op) -> bool:
    return op.operand.constant is not None


def _aligned_shape(op: Op) -> tuple[int, ...]:
    """The operand of a broadcast, with an axis of size 1 for each that it lacks."""
    sizes = dict(zip(op.params["broadcast_dimensions"], op.operand.shape))
    return tuple(sizes.get(axis, 1) for axis in range(op.result.ndim))


def _can_align(op: Op) -> bool:
    source = op.operand
    return not source.ndim or source.dtype in WORDS or relabels(source.shape, _aligned_shape(op))


@emits("broadcast_in_dim", cell=_from_or_to_scalar, guard=when(_can_align))
def broadcast(context: Emitter, op: Op, x: ir.Value) -> ir.Value:
    if op.operand.ndim:
        x = context.reshape(x, _aligned_shape(op))
    type_ = context.type_of(op.result)
    return x if x.type == type_ else vector.broadcast(type_, x)


def _only_relabels(op: Op) -> bool:
    return relabels(op.operand.shape, op.result.shape)


def _reshapes_in_one_step(op: Op) -> bool:
    before, after = op.operand.shape, op.result.shape
    return not (before and after) or can_reshape(before, after, bits(op.dtype))


@emits("reshape", cell=_from_or_to_scalar, guard=when(_reshapes_in_one_step))
@emits("reshape", cell=None, guard=when(_only_relabels), name="relabel_axes")
def reshape(context: Emitter, op: Op, x: ir.Value) -> ir.Value:
    if not op.operand.ndim:
        return vector.broadcast(context.type_of(op.result), x)
    if not op.result.ndim:
        return vector.extract(x, [], [0] * op.operand.ndim)
    return context.reshape(x, op.result.shape)


@expands("reshape", dtypes=WORDS, guard=when(lambda op: op.result.size))
def merge_then_split_rows(x: Array, *, new_sizes: Sequence[int]) -> Array:
    """libtpu can merge rows into one, and split one into rows, but not both in one step."""
    groups = math.gcd(math.prod(x.shape[:-1]), math.prod(new_sizes[:-1]))
    if new_sizes[-1] == 1:
        groups = 1  # It cannot pack a column that was put together from several.
    rows = x.reshape(groups, -1, x.shape[-1]).reshape(groups, -1)
    return rows.reshape(groups, -1, new_sizes[-1]).reshape(new_sizes)


@emits("transpose")
def transpose(context: Emitter, op: Op, x: ir.Value) -> ir.Value:
    return tpu.transpose(context.type_of(op.result), x, list(op.params["permutation"]))


@emits("iota", guard=when(lambda op: op.result.ndim > 1))
def iota(context: Emitter, op: Op) -> ir.Value:
    return tpu.iota(context.type_of(op.result), dimensions=[op.params["dimension"]])


@expands("iota", guard=when(lambda op: op.result.size))
def int32_iota(*, dtype: Any, shape: Sequence[int], dimension: int) -> Array:
    if len(shape) == 1:
        return positions((1, *shape), 1).reshape(shape).astype(dtype)
    return positions(shape, dimension).astype(dtype)


# Slices


def _has_unit_strides(op: Op) -> bool:
    strides = op.params["strides"] or ()
    return all(stride == 1 or size == 1 for stride, size in zip(strides, op.result.shape))


@emits("slice", guard=when(_has_unit_strides))
def slice_(context: Emitter, op: Op, x: ir.Value) -> ir.Value:
    result, starts = op.result, [int(start) for start in op.params["start_indices"]]
    return vector.extract_strided_slice(
        context.type_of(result), x, starts, list(result.shape), [1] * result.ndim
    )


@emits("concatenate")
def concatenate(context: Emitter, op: Op, *parts: ir.Value) -> ir.Value:
    return tpu.concatenate(parts, dimension=op.params["dimension"]) if len(parts) > 1 else parts[0]


@expands(
    "concatenate", guard=when(lambda op: op.result.size and not all(x.size for x in op.operands))
)
def skip_empty_parts(*parts: Array, dimension: int) -> Array:
    return lax.concatenate([part for part in parts if part.size], dimension)


def _every(x: Array, picked: range, axis: int) -> Array:
    """The elements at some static, evenly spaced positions along an axis."""
    if picked.step == 1 or len(picked) == 1:
        return between(x, picked[0], picked[-1] + 1, axis)
    if axis < x.ndim - 2 or len(picked) <= _MOST_SELECTED:
        return lax.concatenate([between(x, i, i + 1, axis) for i in picked], axis)
    if axis == x.ndim - 2:
        return _every(x.swapaxes(-1, -2), picked, axis + 1).swapaxes(-1, -2)
    parts = []
    for first in range(0, len(picked), LANES):
        chunk = picked[first : first + LANES]
        source = between(x, min(chunk), max(chunk) + 1, axis)
        lanes = positions(resized(x.shape, axis, len(chunk)), axis) * chunk.step
        parts.append(take_along(source, lanes + (chunk[0] - min(chunk)), axis))
    return lax.concatenate(parts, axis)


@expands("slice", dtypes=WORDS, guard=when(lambda op: op.result.size and not _has_unit_strides(op)))
def strided_slice(
    x: Array, *, start_indices: Sequence[int], limit_indices: Sequence[int], strides: Sequence[int]
) -> Array:
    for axis, bounds in enumerate(zip(start_indices, limit_indices, strides)):
        x = _every(x, range(*bounds), axis)
    return x


@expands("rev", dtypes=WORDS, guard=when(lambda op: op.result.size))
def reverse(x: Array, *, dimensions: Sequence[int]) -> Array:
    for axis in dimensions:
        x = _every(x, range(x.shape[axis])[::-1], axis)
    return x


# Rotations, and the dynamic slices that are made of them


def _tile(rank: int, axis: int) -> int:
    """What the length of an axis must be a multiple of, for a rotation by a traced amount."""
    return LANES if axis == rank - 1 else SUBLANES if axis == rank - 2 else 1


def _can_rotate(op: Op, target: Any) -> str | None:
    x, axis, stride = op.operand, op.params["axis"], op.params["stride"]
    if x.ndim < 2 or x.shape[axis] % _tile(x.ndim, axis):
        return PASSED_OVER
    if not stride:
        return None
    # A skewed rotation turns the rows of a register by amounts that must not pass its width.
    is_skewed = (op.params["stride_axis"], axis) == (x.ndim - 2, x.ndim - 1)
    reach = op.params["distance"] % LANES + stride * (x.shape[-2] - 1)
    fits = len(op.operands) == 1 and reach < LANES and x.shape[-2] % SUBLANES == 0
    return only_if(is_skewed and fits and target.info.generation >= 5)


@emits("roll", guard=_can_rotate)
def roll(context: Emitter, op: Op, x: ir.Value, shift: ir.Value | None = None) -> ir.Value:
    params = op.params
    return tpu.dynamic_rotate(
        x,
        context.constant(params["distance"]) if shift is None else shift,
        params["axis"],
        stride=params["stride"] or None,
        stride_dimension=params["stride_axis"],
    )


def rotate_padded(x: Array, distance: Array, size: int, axis: int) -> Array:
    """Moves elements by `distance`, either way, and keeps `size`. The gaps hold anything."""
    if x.ndim == 1:
        return rotate_padded(x[None], distance, size, 1)[0]
    length = align_to(max(size, x.shape[axis]), _tile(x.ndim, axis))
    shift = remainder(distance, length) if is_power_of_two(length) else distance % length
    return between(roll_within(extend(x, length, axis), shift, axis), 0, size, axis)


def _has_computed_distance_and_no_stride(op: Op) -> bool:
    return len(op.operands) > 1 and not op.params["stride"]


@expands("roll", dtypes=WORDS, guard=when(_has_computed_distance_and_no_stride))
def roll_two_copies(x: Array, shift: Array, *, axis: int) -> Array:
    size = x.shape[axis]
    return rotate_padded(lax.concatenate([x, x], axis), shift - size, size, axis)


@expands("dynamic_slice", dtypes=WORDS, guard=when(lambda op: op.result.size))
def rotate_then_slice(x: Array, *starts: Array, slice_sizes: Sequence[int]) -> Array:
    for axis, (start, size) in enumerate(zip(starts, slice_sizes)):
        if size != x.shape[axis]:
            x = rotate_padded(x, -movement.clip_index(start, x.shape[axis] - size), size, axis)
    return x


def place(x: Array, start: Array, size: int, axis: int) -> Array:
    """Moves `x` to `start` on an axis of `size` elements. The rest hold anything."""
    if x.shape[axis] == 1:
        return jnp.broadcast_to(x, resized(x.shape, axis, size))
    return rotate_padded(x, start, size, axis)


@expands("dynamic_update_slice", dtypes=WORDS, guard=when(lambda op: op.update.size))
def rotate_then_select(x: Array, update: Array, *starts: Array) -> Array:
    return movement.dynamic_update_slice(x, update, *starts, place=place)


# Gathers


def _is_within_a_register(op: Op) -> bool:
    x, indices = op.operands
    is_lanes = x.ndim > 1 and op.params["axis"] == x.ndim - 1
    return is_lanes and x.shape == indices.shape and 1 < x.shape[-1] <= LANES


@emits("take_along", guard=when(_is_within_a_register))
def gather_lanes(context: Emitter, op: Op, x: ir.Value, indices: ir.Value) -> ir.Value:
    return tpu.dynamic_gather(x, indices, [op.params["axis"]])


@expands("take_along", dtypes=WORDS, guard=when(lambda op: op.result.size))
def gather_register_by_register(x: Array, indices: Array, *, axis: int) -> Array:
    size, count = x.shape[axis], indices.shape[axis]
    if size == 1 or (size <= _MOST_SELECTED and axis < x.ndim - 1):
        rows = [jnp.broadcast_to(between(x, i, i + 1, axis), indices.shape) for i in range(size)]
        return _pick(indices, rows)
    if x.ndim == 1:
        return take_along(x[None], indices[None], 1)[0]
    if axis < x.ndim - 1:
        swapped = (value.swapaxes(axis, -1) for value in (x, indices))
        return take_along(*swapped, x.ndim - 1).swapaxes(axis, -1)  # type: ignore[call-arg]
    sources, parts = _registers(x), []
    for chunk in _registers(indices):
        lanes = remainder(chunk, LANES)
        register = floor_divide(chunk, LANES)
        parts.append(_pick(register, [take_along(source, lanes, axis) for source in sources]))
    return between(lax.concatenate(parts, axis), 0, count, axis)


def _registers(x: Array) -> list[Array]:
    """Cuts the last axis into whole registers."""
    axis = x.ndim - 1
    x = extend(x, align_to(x.shape[axis], LANES), axis)
    return [between(x, start, start + LANES, axis) for start in range(0, x.shape[axis], LANES)]


def _pick(which: Array, cases: Sequence[Array]) -> Array:
    result = cases[0]
    for number, case in enumerate(cases[1:], 1):
        result = lax.select(which == number, case, result)
    return result


def _move_bits(primitive: Any, *operands: Array, **params: Any) -> Array:
    """Moves narrow floats as integers, which keep every bit when they are widened and narrowed."""
    dtype = next(x.dtype for x in operands if is_float(x.dtype))
    words = [as_signed(x) if x.dtype == dtype else x for x in operands]
    return lax.bitcast_convert_type(primitive.bind(*words, **params), dtype)


TABLE.add(
    *(
        expand(primitive, functools.partial(_move_bits, primitive), BACKEND, NARROW_FLOATS)
        for primitive in (
            *(lax.broadcast_in_dim_p, lax.reshape_p, lax.transpose_p, lax.slice_p, lax.rev_p),
            *(lax.concatenate_p, lax.select_n_p, lax.dynamic_slice_p, lax.dynamic_update_slice_p),
            *(movement.take_along_p, roll_p),
        )
    )
)
TABLE.add(
    expand(
        lax.scatter_p,
        functools.partial(_move_bits, lax.scatter_p),
        BACKEND,
        NARROW_FLOATS,
        guard=when(lambda op: op.params.get("update_jaxpr") is None),
    )
)
