"""Bounds on ranks and sizes, beyond which NumPy fails or XLA aborts on every target."""

from __future__ import annotations

import math
from typing import Any

import jax

from .. import compat
from ..errors import ArgumentError, MemoryLimitError
from ..location import Location

RANK_LIMIT = 64
BYTES_LIMIT = 2**40
# The bytes of a complex128, or of the longest PRNG key.
_WIDEST_ELEMENT = 16


def check_rank(rank: int, function: str, what: str, location: Location | None = None) -> None:
    """Refuses a grid or an array with too many axes."""
    if rank > RANK_LIMIT:
        raise ArgumentError(
            function=function,
            argument=what,
            problem=f"has {rank} axes, but the limit is {RANK_LIMIT}",
            remedy="Merge axes, or drop those of size 1. Each vmap adds one.",
            location=location,
        )


def check_static(aval: Any, function: str, what: str, location: Location | None = None) -> None:
    """Under `jax.export` only a call's operands may have symbolic sizes."""
    if any(map(jax.export.is_symbolic_dim, getattr(aval, "shape", ()))):
        raise ArgumentError(
            function=function,
            argument=what,
            problem=f"has the symbolic shape {aval.shape}, but sizes in a kernel must be static",
            remedy="Give it the size of a block, or export for each shape.",
            location=location,
        )


def is_large(aval: Any) -> bool:
    """Whether an array may have enough elements to need `check_allocation`, which is slower."""
    size = math.prod(getattr(aval, "shape", ()))
    return not isinstance(size, int) or size >= BYTES_LIMIT // _WIDEST_ELEMENT


def check_allocation(
    aval: Any, function: str, what: str, location: Location | None = None, copies: int = 1
) -> None:
    """Refuses an array that a call would have to make, if it is too large or has too many axes."""
    aval = compat.physical_aval(aval)
    check_rank(aval.ndim, function, what, location)
    fixed = (size for size in aval.shape if not jax.export.is_symbolic_dim(size))
    size = copies * math.prod(fixed) * compat.itemsize_bits(aval.dtype) // 8
    if size >= BYTES_LIMIT:
        times = f"{copies} times " if copies > 1 else ""
        raise MemoryLimitError(
            target="every target",
            limit="less than 1 TiB",
            memory="room for one array",
            needed=f"{size // BYTES_LIMIT:,} TiB",
            detail=f"{function}: {what} is {times}{aval.dtype}{list(aval.shape)}",
            remedy="Check the shape, or split the work into several calls.",
            location=location,
        )
