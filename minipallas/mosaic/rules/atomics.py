"""Atomics, as loads and stores. `passes/atomics.py` sees to it that no other core comes between."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import lax

from ...lowering.atomic_updates import ATOMIC_UPDATES
from ...lowering.guards import when
from ...lowering.importer import access_op
from ...lowering.ir.indexing import Access
from ...lowering.table import TABLE, expand
from ..one_by_one import one_by_one
from .registry import BACKEND


def _exchange_if_equal(old: Any, expected: Any, new: Any) -> Any:
    """Floats are compared by their bits, as on a GPU."""
    as_bits = functools.partial(lax.bitcast_convert_type, new_dtype=f"int{8 * old.dtype.itemsize}")
    is_float = jnp.issubdtype(old.dtype, jnp.floating)
    return lax.select(as_bits(old) == as_bits(expected) if is_float else old == expected, new, old)


_UPDATES: dict[str, Callable[..., Any]] = {
    **ATOMIC_UPDATES,
    "cas": _exchange_if_equal,
}


def _update(kind: str, access: Access) -> Any:
    old = access_op("load", access.replace(values=()))
    access_op("store", access.replace(values=(_UPDATES[kind](old, *access.values),)))
    return old


def load_update_store(*operands: Any, kind: str = "cas", **params: Any) -> Any:
    return _update(kind, Access.unpack(operands, params))


def update_one_by_one(*operands: Any, kind: str = "cas", **params: Any) -> Any:
    """An element that is named again sees the update before."""
    return one_by_one(Access.unpack(operands, params), functools.partial(_update, kind), True)


_REPEATS = when(lambda op: op.access.index.has_arrays)
for _name in ("atomic", "atomic_cas"):
    TABLE.add(
        expand(_name, update_one_by_one, BACKEND, guard=_REPEATS),
        expand(_name, load_update_store, BACKEND),
    )
