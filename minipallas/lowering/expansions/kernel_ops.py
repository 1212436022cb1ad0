"""Accesses in terms of simpler accesses, and hints that a target may ignore."""

from __future__ import annotations

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from ..importer import access_op
from ..ir import AccessOp, HintOp, Op, names_with
from ..ir.indexing import Access
from ..table import expansion
from ..target import Target


def _read(access: Access) -> Any:
    return access_op("load", Access(access.ref, access.index, mask=access.mask))


@expansion("swap")
def load_then_store(*operands: Any, **params: Any) -> Any:
    access = Access.unpack(operands, params)
    old = _read(access)
    access_op("store", access)
    return old if access.mask is None else jnp.where(access.mask, old, access.values[0])


def _distinct_elements(op: AccessOp, target: Target) -> str | None:
    return "an index array may repeat an element" if op.access.index.has_arrays else None


@expansion("addupdate", guard=_distinct_elements)
def load_add_store(*operands: Any, **params: Any) -> None:
    access = Access.unpack(operands, params)
    access_op("store", access.replace(values=(_read(access) + access.values[0],)))


@expansion(*names_with(HintOp))
def ignore_hint(x: Any) -> Any:
    return x


def _disabled(op: Op, target: Target) -> str | None:
    return "debug checks are enabled" if op.params["enabled"] else None


@expansion("debug_check", guard=_disabled)
def skip_check(condition: Any) -> None:
    """Unless debug checks are enabled, only checked mode looks at the condition."""


def _one_word(op: Op, target: Target) -> str | None:
    return "it counts past 2**32" if math.prod(op.params["shape"]) > 2**32 else None


@expansion("iota_2x32_shape", guard=_one_word)
def flat_counter(*, shape: tuple[int, ...]) -> tuple[Any, Any]:
    """The high and low words of each element's position, which JAX's generators encrypt."""
    low = jnp.zeros(shape, np.uint32)
    for axis, size in enumerate(shape):
        low = low * np.uint32(size) + lax.broadcasted_iota(np.int32, shape, axis).astype(np.uint32)
    return jnp.zeros(shape, np.uint32), low
