"""Dynamic slices and updates that stay slices under `vmap`, where JAX's become gathers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ...core import compat


def _read(array: Any, *starts: Any, sizes: tuple[int, ...]) -> Any:
    """A dynamic slice with clamped starts. XLA may merge two slices, and then clamp only once."""
    inside = [
        lax.clamp(np.zeros((), start.dtype), start, jnp.asarray(length - size, start.dtype))
        for start, length, size in zip(starts, array.shape, sizes)
    ]
    return lax.dynamic_slice(array, inside, sizes, allow_negative_indices=False)


def _write(array: Any, update: Any, *starts: Any) -> Any:
    return lax.dynamic_update_slice(array, update, starts, allow_negative_indices=False)


def _with_zero(starts: Sequence[Any], position: int) -> list[Any]:
    zero = np.zeros((), starts[0].dtype)
    return [*starts[:position], zero, *starts[position:]]


def _batch_read(axis: Any, args: Any, dims: Any, *, sizes: tuple[int, ...]) -> tuple[Any, Any]:
    (array, *starts), dim = args, dims[0]
    if any(start is not None for start in dims[1:]):
        return jax.vmap(lambda *a: _read(*a, sizes=sizes), tuple(dims))(*args), 0
    if dim is not None:
        starts, sizes = _with_zero(starts, dim), (*sizes[:dim], axis.size, *sizes[dim:])
    return _read_p.bind(array, *starts, sizes=sizes), dim


def _batch_write(axis: Any, args: Any, dims: Any) -> tuple[Any, Any]:
    if any(start is not None for start in dims[2:]):
        return jax.vmap(_write, tuple(dims))(*args), 0
    dim = dims[1] if dims[0] is None else dims[0]
    if dim is None:
        return _write_p.bind(*args), None
    array, update = (
        jnp.moveaxis(lax.broadcast(x, [axis.size]) if own is None else x, own or 0, dim)
        for x, own in zip(args[:2], dims)
    )
    return _write_p.bind(array, update, *_with_zero(args[2:], dim)), dim


def _primitive(name: str, meaning: Any, abstract_eval: Any, batch: Any) -> Any:
    primitive = compat.own_primitive(name)
    primitive.def_abstract_eval(abstract_eval)
    compat.register_lowering(primitive, compat.lower_fun(meaning, multiple_results=False))
    compat.batching_rules[primitive] = batch
    return primitive


_read_p = _primitive(
    "read_window", _read, lambda x, *_, sizes: compat.ShapedArray(sizes, x.dtype), _batch_read
)
_write_p = _primitive("write_window", _write, lambda x, *_: x, _batch_write)


def _same_dtype(starts: Sequence[Any]) -> list[Any]:
    wide = any(np.dtype(getattr(start, "dtype", np.int32)).itemsize == 8 for start in starts)
    dtype = np.int64 if wide else np.int32

    def signed(start: Any) -> Any:
        if getattr(start, "dtype", None) in (np.uint32, np.uint64):  # It must not turn negative.
            start = lax.min(start, np.array(np.iinfo(start.dtype).max // 2, start.dtype))
        return jnp.asarray(start, dtype)

    return list(map(signed, starts))


def read_window(array: Any, starts: Sequence[Any], sizes: Sequence[int]) -> Any:
    """A slice from ints or traced scalars. As in XLA, a window that overhangs is moved inside."""
    if all(isinstance(start, int) for start in (*starts, *array.shape)):
        return lax.slice(array, starts, [start + size for start, size in zip(starts, sizes)])
    return _read_p.bind(array, *_same_dtype(starts), sizes=tuple(sizes))


def own_copy(array: Any) -> Any:
    """The same values, in memory that XLA does not take for that of any other array.

    XLA updates the reshape of an array in place even while it computes the update from the array
    itself, and so reads what it has just overwritten.
    """
    if not array.ndim:
        return array
    everywhere = lax.broadcasted_iota(np.int32, array.shape, 0) != -1
    return lax.select(everywhere, array, jnp.zeros_like(array))


def write_window(array: Any, update: Any, starts: Sequence[Any]) -> Any:
    if update.shape == array.shape:
        return update
    return _write_p.bind(array, update, *_same_dtype(starts))
