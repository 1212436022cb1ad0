"""Ops that make or move elements.

Slices and concatenations that fall on powers of two stay in registers, as splits and joins. The
shared expansions turn all other movement into `take_along`, which goes through shared memory.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ...core.language.helpers import next_power_of_2, strides_from_shape
from ...lowering.expansions.movement import positions, resized, take_along
from ...lowering.expansions.sorting import precedes
from ...lowering.guards import only_if
from ...lowering.ir import Op
from .. import builder as b
from .. import dialect as tt
from ..bindings import arith
from ..builder import Value
from ..module import Context
from .registry import (
    any_dtype_emitter,
    emitter,
    expansion,
    padded_bytes,
    reject_beyond_the_registers,
    widen,
)

# Beyond this many halvings, one trip through shared memory is cheaper.
_MOST_HALVINGS = 2


@any_dtype_emitter("constant")
def _constant(context: Context, op: Op) -> Value:
    return b.constant(op.params["value"], op.result.dtype)


@emitter("iota")
def _iota(context: Context, op: Op) -> Value:
    shape, axis = op.result.shape, op.params["dimension"]
    steps = b.resize_integer(b.arange(shape[axis]), op.result.dtype, signed=False)
    return b.broadcast(steps, shape, [axis])


@expansion("iota")
def _converted_iota(*, dtype: Any, shape: Sequence[int], dimension: int) -> Any:
    return lax.broadcasted_iota(np.int32, shape, dimension).astype(dtype)


@any_dtype_emitter("broadcast_in_dim")
def _broadcast(context: Context, op: Op, x: Value) -> Value:
    return b.broadcast(x, op.result.shape, op.params["broadcast_dimensions"])


@any_dtype_emitter("transpose")
def _transpose(context: Context, op: Op, x: Value) -> Value:
    return b.transpose(x, op.params["permutation"])


# Gathers


def _fits_shared_memory(op: Op, target: Any) -> str | None:
    return only_if(
        padded_bytes(op.operand) <= target.shared_memory,
        f"{op.operand.type} does not fit in {target.shared_memory >> 10} KiB of shared memory",
    )


def _gather(source: Value, indices: Value, axis: int) -> Value:
    """An index in a lane of garbage would read outside shared memory, so all are wrapped."""
    last = b.full_like(indices, b.shape_of(source)[axis] - 1)
    return tt.gather(source, arith.andi(indices, last), axis)


@emitter("take_along", guard=_fits_shared_memory)
def _take_along(context: Context, op: Op, x: Value, indices: Value) -> Value:
    return _gather(x, indices, op.params["axis"])


widen("take_along", dtypes="bool", to=np.int8)
reject_beyond_the_registers(
    "take_along", remedy="Use smaller blocks, or index the ref instead of the loaded value."
)


@expansion("take_along")
def _take_along_through_scratch(x: Any, indices: Any, *, axis: int) -> Any:
    """What is too large for shared memory goes through global memory."""
    places = [positions(indices.shape, number) for number in range(x.ndim)]
    places[axis] = jnp.clip(indices, 0, x.shape[axis] - 1)
    return jax.new_ref(x)[tuple(places)]


@expansion("sort_keys")
def _bitonic_network_as_a_loop(*keys: Any, axis: int) -> Any:
    """Unrolled, the network's many exchanges take the compiler minutes to lay out."""
    index, one = positions(keys[0].shape, axis), np.int32(1)

    def merge_runs(stage: Any, keys: Any) -> Any:
        def exchange(step: Any, keys: Any) -> Any:
            distance = one << (stage - step)
            partners = [take_along(key, index ^ distance, axis) for key in keys]
            # The upper element of a pair compares the other way, as does every second run.
            swaps = (
                precedes(partners, keys) ^ ((index & distance) != 0) ^ (((index >> stage) & 1) != 0)
            )
            return [lax.select(swaps, partner, key) for partner, key in zip(partners, keys)]

        return lax.fori_loop(one, stage + 1, exchange, keys)

    return lax.fori_loop(one, np.int32(keys[0].shape[axis].bit_length()), merge_runs, list(keys))


# Reshapes


def _runs(shape: Sequence[int]) -> list[int]:
    """`shape` with each axis that has no padding merged into the one before it."""
    runs: list[int] = []
    for size in shape:
        if runs and size == next_power_of_2(size):
            runs[-1] *= size
        elif size != 1:
            runs.append(size)
    return runs


def _keeps_padding(op: Op, target: Any) -> str | None:
    """Whether every real element has the same place in both padded tensors."""
    return only_if(_runs(op.operand.shape) == _runs(op.result.shape))


@any_dtype_emitter("reshape", guard=_keeps_padding)
def _reshape(context: Context, op: Op, x: Value) -> Value:
    return b.reshape(x, b.padded(op.result.shape))


widen("reshape", dtypes="bool", to=np.int8)


@any_dtype_emitter("reshape", guard=_fits_shared_memory)
def _reshape_by_gathering(context: Context, op: Op, x: Value) -> Value:
    old, new = op.operand.shape, op.result.shape
    if not op.result.size:
        return b.constant(0, op.result.dtype, new)
    lanes = b.arange(math.prod(b.padded(new)))
    indices = _change_radix(_change_radix(lanes, b.padded(new), new), old, b.padded(old))
    flat = b.reshape(x, [math.prod(b.padded(old))])
    return b.reshape(_gather(flat, indices, 0), b.padded(new))


@expansion("reshape")
def _reshape_through_scratch(x: Any, *, new_sizes: Sequence[int]) -> Any:
    return jax.new_ref(x).reshape(new_sizes)[...]


def _change_radix(numbers: Value, old: Sequence[int], new: Sequence[int]) -> Value:
    """The flat positions, in an array of shape `new`, of the elements at `numbers` in `old`."""
    if tuple(old) == tuple(new):
        return numbers
    total = None
    for size, stride, new_stride in zip(old, strides_from_shape(old), strides_from_shape(new)):
        quotient = arith.divui(numbers, b.full_like(numbers, stride))
        digit = arith.remui(quotient, b.full_like(numbers, size))
        term = arith.muli(digit, b.full_like(numbers, new_stride))
        total = b.broadcasting(arith.addi, total, term)
    return total


# Slices and concatenations


def _halves(x: Value, axis: int) -> Sequence[Value]:
    shape = b.shape_of(x)
    pairs = b.reshape(x, (*shape[:axis], 2, shape[axis] // 2, *shape[axis + 1 :]))
    others = [number for number in range(len(shape) + 1) if number != axis]
    return tt.split(b.transpose(pairs, [*others, axis]))


def _joined(first: Value, second: Value, axis: int) -> Value:
    shape = b.shape_of(first)
    pairs = b.transpose(
        tt.join(first, second), [*range(axis), len(shape), *range(axis, len(shape))]
    )
    return b.reshape(pairs, resized(shape, axis, 2 * shape[axis]))


def _is_aligned_slice(op: Op, target: Any) -> str | None:
    old, new = b.padded(op.operand.shape), b.padded(op.result.shape)
    aligned = all(start % size == 0 for start, size in zip(op.params["start_indices"], new))
    few = math.prod(old) <= (math.prod(new) << _MOST_HALVINGS)
    dense = set(op.params["strides"] or ()) <= {1}
    return only_if(dense and aligned and (few or _fits_shared_memory(op, target) is not None))


@any_dtype_emitter("slice", guard=_is_aligned_slice)
def _slice_by_splitting(context: Context, op: Op, x: Value) -> Value:
    for axis, (start, size) in enumerate(
        zip(op.params["start_indices"], b.padded(op.result.shape))
    ):
        while (half := b.shape_of(x)[axis] // 2) >= size:
            lower, upper = _halves(x, axis)
            x = upper if start & half else lower
    return x


def _has_equal_parts(op: Op, target: Any) -> str | None:
    """The parts are of one power of two; only the last may be padded to it.

    Joining single elements crashes the compiler.
    """
    *sizes, last = (part.shape[op.params["dimension"]] for part in op.operands)
    return only_if(last > 0 and set(sizes) <= {next_power_of_2(last)} and op.operand.size > 1)


@any_dtype_emitter("concatenate", guard=_has_equal_parts)
def _concatenate_by_joining(context: Context, op: Op, *operands: Value) -> Value:
    padding = [operands[-1]] * (next_power_of_2(len(operands)) - len(operands))
    parts = [*operands, *padding]
    while len(parts) > 1:
        parts = [_joined(*pair, op.params["dimension"]) for pair in zip(parts[::2], parts[1::2])]
    return parts[0]
