"""What a vector subcore computes across the lanes of a vector, and its loop."""

from __future__ import annotations

import enum
from collections.abc import Callable
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from ....core import compat
from ....core.errors import ArgumentError
from ....core.language.control import loop
from .. import primitives

_NARROWER = {"float32": jnp.bfloat16, "int32": jnp.int16}
_WIDER = {"bfloat16": jnp.float32, "int16": jnp.int32}


class PackFormat(enum.Enum):
    """How `pack` lays out two vectors: in one vector by turns, or as the columns of a matrix."""

    COMPRESSED = "compressed"
    INTERLEAVED = "interleaved"


def _refuse(function: str, argument: str, problem: str, remedy: str = "") -> NoReturn:
    raise ArgumentError(function=function, argument=argument, problem=problem, remedy=remedy)


def lanes_of(function: str, x: Any, mask: Any, argument: str = "x") -> jax.Array:
    """The mask for the vector `x`, which takes every lane if none is given."""
    if np.ndim(x) != 1:
        _refuse(function, argument, f"has the shape {np.shape(x)}, but must be a vector")
    if mask is None:
        return jnp.ones(x.shape, bool)
    if np.shape(mask) != x.shape or jnp.result_type(mask) != np.bool_:
        found = f"{jnp.result_type(mask)}{list(np.shape(mask))}"
        _refuse(function, "mask", f"is {found}, but must be bool{list(x.shape)}")
    return jnp.asarray(mask)


def count_so_far(mask: jax.Array) -> jax.Array:
    """For each lane, how many lanes up to and including it are true."""
    return lax.cumsum(mask.astype(np.int32))


def parallel_loop(
    lower: Any, upper: Any, step: Any = 1, *, unroll: int = 1, carry: Any = None
) -> Callable[[Callable[..., Any]], Any]:
    """Like `pl.loop`, with a promise that no iteration reads or writes what another writes.

    Args:
        lower, upper, step: as for `range`.
        carry: if given, the body is `body(i, carry) -> carry` and the result is the last carry.
        unroll: tunes the code for a chip, and has no effect on the CPU.
    """
    return loop(lower, upper, step=step, init_carry=carry)


def bitcast(x: jax.Array, dtype: DTypeLike) -> jax.Array:
    """Reinterprets the bits of `x` as `dtype`. A change of width scales the last dimension."""
    return primitives.bitcast(x, dtype, dim=-1)


def cumsum(x: jax.Array, *, mask: Any = None) -> jax.Array:
    """The running sum of the vector `x`, over the lanes in which `mask` is true."""
    return lax.cumsum(jnp.where(lanes_of("cumsum", x, mask), x, jnp.zeros_like(x)))


def cummax(x: jax.Array, *, mask: Any = None) -> jax.Array:
    """The running maximum of the vector `x`, over the lanes in which `mask` is true.

    Each lane before the first of those keeps its own value.
    """
    mask = lanes_of("cummax", x, mask)
    least = jnp.iinfo(x.dtype).min if jnp.issubdtype(x.dtype, jnp.integer) else -np.inf
    running = lax.cummax(jnp.where(mask, x, np.array(least, x.dtype)))
    return jnp.where(count_so_far(mask) > 0, running, x)


def scan_count(x: jax.Array, mask: Any = None) -> tuple[jax.Array, jax.Array]:
    """For each lane of `x`, how often its value has come so far, and whether it comes no more.

    Args:
        mask: the lanes that count. The second result is false in the others.
    """
    mask = lanes_of("scan_count", x, mask)
    bits = lax.bitcast_convert_type(x, f"uint{compat.itemsize_bits(x.dtype)}")
    lane = lax.iota(np.int32, len(x))
    same = (bits[:, None] == bits[None]) & mask[None]
    so_far = jnp.sum(same & (lane[None] <= lane[:, None]), 1, np.int32)
    return so_far, mask & (so_far == jnp.sum(same, 1, np.int32))


def _in_every_lane(function: str, number: jax.Array, x: jax.Array, reduce: int) -> jax.Array:
    if reduce < 1 or len(x) % reduce:
        _refuse(function, "reduce", f"is {reduce}, which does not divide the {len(x)} lanes")
    return jnp.full(len(x) // reduce, number)


def all_reduce_population_count(x: jax.Array, *, reduce: int = 1) -> jax.Array:
    """How many lanes of the bools `x` are true, in each lane of a vector `reduce` times shorter."""
    function = "all_reduce_population_count"
    return _in_every_lane(function, jnp.sum(lanes_of(function, x, x), dtype=np.int32), x, reduce)


def all_reduce_ffs(x: jax.Array, *, reduce: int = 1) -> jax.Array:
    """The first true lane of the bools `x`, or their number if none is true.

    It is in each lane of a vector that is `reduce` times shorter.
    """
    lane = jnp.where(lanes_of("all_reduce_ffs", x, x), lax.iota(np.int32, len(x)), np.int32(len(x)))
    return _in_every_lane("all_reduce_ffs", lane.min(), x, reduce)


def sort_key_val(
    keys: jax.Array, values: jax.Array, *, mask: Any = None, descending: bool = False
) -> tuple[jax.Array, ...]:
    """Sorts the vectors `keys` and `values` by the keys. Equal keys keep their order.

    Args:
        mask: the lanes to sort. The others go last, in their order, and the
            sorted mask is a third result.
        descending: puts the greatest key first.
    """
    is_left_out = ~lanes_of("sort_key_val", keys, mask, "keys")
    rank = keys
    if descending:
        rank = ~keys if jnp.issubdtype(keys.dtype, jnp.integer) else -keys
    rank = jnp.where(is_left_out, jnp.zeros_like(rank), rank)
    operands = is_left_out.astype(np.int32), rank, keys, values
    left_out, _, keys, values = lax.sort(operands, num_keys=2)
    return (keys, values) if mask is None else (keys, values, left_out == 0)


def _resized(function: str, dtype: Any, wanted: Any, usual: dict[str, Any], factor: float) -> Any:
    """The dtype that `function` converts to, which is `factor` times as wide as `dtype`."""
    new, width = wanted or usual.get(dtype.name), int(compat.itemsize_bits(dtype) * factor)
    if new is None or compat.itemsize_bits(new) != width:
        _refuse(function, "preferred_element_type", f"must be a dtype of {width} bits, for {dtype}")
    return new


def pack(
    a: jax.Array, b: jax.Array, /, *, format: PackFormat, preferred_element_type: Any = None
) -> jax.Array:
    """Converts the vectors `a` and `b` to a dtype of half their width, and joins them.

    Args:
        format: a `PackFormat`.
        preferred_element_type: by default bfloat16 for float32, and int16 for int32.
    """
    if a.ndim != 1 or (a.shape, a.dtype) != (b.shape, b.dtype):
        _refuse("pack", "a and b", "must be vectors of one length and dtype")
    dtype = _resized("pack", a.dtype, preferred_element_type, _NARROWER, 0.5)
    pairs = jnp.stack([a, b], 1).astype(dtype)
    return pairs.reshape(-1) if format is PackFormat.INTERLEAVED else pairs


def unpack(
    ab: jax.Array, /, *, format: PackFormat, preferred_element_type: Any = None
) -> tuple[jax.Array, jax.Array]:
    """The two vectors that `pack` joined into `ab`, in a dtype of twice its width.

    Args:
        format: a `PackFormat`.
        preferred_element_type: by default float32 for bfloat16, and int32 for int16.
    """
    pairs = ab.size // 2
    if ab.shape != ((2 * pairs,) if format is PackFormat.INTERLEAVED else (pairs, 2)):
        _refuse("unpack", "ab", f"has the shape {ab.shape}, which no {format.value} pair has")
    dtype = _resized("unpack", ab.dtype, preferred_element_type, _WIDER, 2)
    wide = ab.astype(dtype).reshape(pairs, 2)
    return wide[:, 0], wide[:, 1]
