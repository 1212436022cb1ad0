"""The loads and stores of a vector subcore in which each lane has its own address."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax

from ....core.errors import ArgumentError
from ....core.language import access
from ....core.language.refs import View, as_view
from .vectors import count_so_far, lanes_of


def _scattered(function: str, ref: Any, indices: Sequence[Any]) -> View:
    view = as_view(ref, function)
    if len(indices) != view.ndim:
        problem = f"has {len(indices)} vectors, but the ref has {view.ndim} dimensions"
        raise ArgumentError(function=function, argument="indices", problem=problem)
    return view.at[tuple(indices)]


def _compressed(function: str, ref: Any, mask: Any) -> View:
    """A view that gives the true lanes of `mask` the first elements of `ref`, one after another."""
    view = as_view(ref, function)
    return view.at[count_so_far(lanes_of(function, view, mask, "ref")) - 1]


def load_gather(ref: Any, indices: Sequence[Any], *, mask: Any = None) -> jax.Array:
    """Reads one element of `ref` for each lane.

    Args:
        indices: a vector for each dimension of `ref`.
        mask: the lanes to read. The others are undefined.
    """
    return access.load(_scattered("load_gather", ref, indices), mask=mask)


def store_scatter(ref: Any, indices: Sequence[Any], x: jax.Array, *, mask: Any = None) -> None:
    """Writes each lane of `x` to its own element of `ref`.

    Args:
        indices: a vector for each dimension of `ref`.
        mask: the lanes to write.
    """
    access.store(_scattered("store_scatter", ref, indices), None, x, mask=mask)


def addupdate_scatter(ref: Any, indices: Sequence[Any], x: jax.Array, *, mask: Any = None) -> None:
    """Adds each lane of `x` to its own element of `ref`. Lanes may share an element.

    Args:
        indices: a vector for each dimension of `ref`.
        mask: the lanes to add.
    """
    access.atomic_add(_scattered("addupdate_scatter", ref, indices), None, x, mask=mask)


def addupdate(ref: Any, x: jax.Array) -> None:
    """Adds `x` to what `ref` holds."""
    jax.ref.addupdate(as_view(ref, "addupdate"), None, x)


def load_expanded(ref: Any, *, mask: Any) -> jax.Array:
    """Reads the first elements of `ref` into the true lanes of `mask`. The rest are undefined."""
    return access.load(_compressed("load_expanded", ref, mask), mask=mask)


def store_compressed(ref: Any, x: jax.Array, *, mask: Any) -> None:
    """Writes the lanes of `x` in which `mask` is true to the first elements of `ref`."""
    access.store(_compressed("store_compressed", ref, mask), None, x, mask=mask)


def addupdate_compressed(ref: Any, x: jax.Array, *, mask: Any) -> None:
    """Adds the lanes of `x` in which `mask` is true to the first elements of `ref`."""
    access.atomic_add(_compressed("addupdate_compressed", ref, mask), None, x, mask=mask)
