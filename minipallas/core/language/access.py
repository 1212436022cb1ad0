"""Masked loads and stores, and atomics."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .. import compat
from ..dtypes import is_float
from ..errors import ArgumentError
from .effects import KERNEL_PRIMITIVES, kernel_primitive
from .refs import View, as_view, require_static_size
from .selection import takes_selected_refs

_load = kernel_primitive("masked_load", writes=False)
_swap = kernel_primitive("masked_swap")
compat.print_as_indexing(KERNEL_PRIMITIVES["masked_load"])
compat.print_as_indexing(KERNEL_PRIMITIVES["masked_swap"])
_atomic = kernel_primitive("atomic")
_compare_and_swap = kernel_primitive("atomic_cas")


def _view(ref: Any, index: Any, function: str) -> View:
    view = as_view(ref, function)
    view = view if index is None else view.at[index]
    require_static_size(view)
    return view


def _aval(view: View) -> Any:
    return compat.ShapedArray(view.shape, view.dtype)


def _broadcast(value: Any, view: View, function: str, argument: str) -> Any:
    try:
        return jnp.broadcast_to(value, view.shape)
    except ValueError:
        problem = f"has shape {np.shape(value)}, which does not broadcast to {view.shape}"
        raise ArgumentError(function=function, argument=argument, problem=problem) from None


def _mask(mask: Any, view: View, function: str) -> Any:
    if mask is None:
        return None
    return _broadcast(jnp.asarray(mask).astype(bool), view, function, "mask")


def _stored(value: Any, view: View, function: str, argument: str = "val") -> Any:
    aval = jax.typeof(value)
    if aval.weak_type and jnp.result_type(value, view.dtype) == view.dtype:
        value = jnp.asarray(value, view.dtype)
    elif aval.dtype != view.dtype:
        raise ArgumentError(
            function=function,
            argument=argument,
            problem=f"is {aval.dtype}, but the ref holds {view.dtype}",
            remedy=f"Convert it with .astype(jnp.{view.dtype}).",
        )
    return _broadcast(value, view, function, argument)


@takes_selected_refs
def load(
    ref: Any,
    index: Any = None,
    *,
    mask: Any = None,
    other: Any = None,
    cache_modifier: str | None = None,
    eviction_policy: str | None = None,
    volatile: bool = False,
) -> Any:
    """Reads `ref[index]` where `mask` is true. The other elements are `other`, or undefined."""
    view = _view(ref, index, "load")
    if other is not None:
        other = _broadcast(jnp.asarray(other).astype(view.dtype), view, "load", "other")
    return _load(
        [view, _mask(mask, view, "load"), None if mask is None else other],
        [_aval(view)],
        cache_modifier=cache_modifier,
        eviction_policy=eviction_policy,
        volatile=volatile,
    )[0]


@takes_selected_refs
def swap(
    ref: Any, index: Any, val: Any, *, mask: Any = None, eviction_policy: str | None = None
) -> Any:
    """Writes `ref[index]` where `mask` is true. Returns the old value there, `val` elsewhere."""
    view = _view(ref, index, "store")
    operands = [view, _stored(val, view, "store"), _mask(mask, view, "store")]
    return _swap(operands, [_aval(view)], eviction_policy=eviction_policy)[0]


def store(
    ref: Any, index: Any, val: Any, *, mask: Any = None, eviction_policy: str | None = None
) -> None:
    """Writes `val` to `ref[index]` where `mask` is true."""
    swap(ref, index, val, mask=mask, eviction_policy=eviction_policy)


def _atomic_update(kind: str, meaning: str, integer_only: bool = False) -> Callable[..., Any]:
    name = f"atomic_{kind}"

    @takes_selected_refs
    def update(x_ref_or_view: Any, idx: Any, val: Any, *, mask: Any = None) -> Any:
        view = _view(x_ref_or_view, idx, name)
        if integer_only and is_float(view.dtype):
            problem = f"holds {view.dtype}, and bitwise atomics need integers"
            raise ArgumentError(function=name, argument="the ref", problem=problem)
        operands = [view, _stored(val, view, name), _mask(mask, view, name)]
        return _atomic(operands, [_aval(view)], kind=kind)[0]

    update.__name__ = update.__qualname__ = name
    update.__doc__ = f"""Atomically sets `ref[idx]` to {meaning}, and returns the old value.

    Args:
        x_ref_or_view: the ref. `idx` may be None, for all of it.
        mask: booleans that say which elements to update.
    """
    return update


atomic_add = _atomic_update("add", "its sum with `val`")
atomic_max = _atomic_update("max", "the greater of it and `val`")
atomic_min = _atomic_update("min", "the lesser of it and `val`")
atomic_xchg = _atomic_update("xchg", "`val`")
atomic_and = _atomic_update("and", "its bitwise and with `val`", integer_only=True)
atomic_or = _atomic_update("or", "its bitwise or with `val`", integer_only=True)
atomic_xor = _atomic_update("xor", "its bitwise xor with `val`", integer_only=True)


@takes_selected_refs
def atomic_cas(ref: Any, cmp: Any, val: Any) -> Any:
    """Atomically sets `ref` to `val` where it equals `cmp`, and returns the old value."""
    view = _view(ref, None, "atomic_cas")
    operands = [view, _stored(cmp, view, "atomic_cas", "cmp"), _stored(val, view, "atomic_cas")]
    return _compare_and_swap(operands, [_aval(view)])[0]
