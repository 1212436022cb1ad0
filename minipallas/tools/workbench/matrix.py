"""Shows capability matrices."""

from __future__ import annotations

import textwrap
from collections.abc import Iterable
from typing import Any

import jax.numpy as jnp
import numpy as np

from ...core import compat
from ...lowering.target import Target

LEGEND = (
    "Each entry lists ops, then the dtypes in which they are native. In the target's other "
    "dtypes an op is widened or expanded, or else refused directly."
)


def dtype_names(dtypes: Iterable[np.dtype]) -> list[str]:
    def order(dtype: np.dtype) -> tuple[Any, ...]:
        kinds = (jnp.bool_, jnp.signedinteger, jnp.unsignedinteger, jnp.inexact)
        kind = next(rank for rank, kind in enumerate(kinds) if jnp.issubdtype(dtype, kind))
        return kind, compat.itemsize_bits(dtype), dtype.name

    return [dtype.name for dtype in sorted(dtypes, key=order)]


def grouped_rows(target: Target) -> list[tuple[str, str]]:
    """(ops, native dtypes), with the ops that have the same dtypes together."""
    groups: dict[str, list[str]] = {}
    for row, dtypes in sorted(target.matrix.rows.items()):
        groups.setdefault(", ".join(dtype_names(dtypes)) or "none", []).append(row)
    return [(", ".join(rows), dtypes) for dtypes, rows in groups.items()]


def held_dtypes(target: Target) -> str:
    held = target.matrix.dtypes
    return "every dtype of JAX" if held is None else ", ".join(dtype_names(held))


def status(target: Target) -> str:
    if target.is_plain_jax:
        return "every op that XLA compiles is native"
    if not target.is_chip:
        return "held against plain JAX"
    return "held against its compiler" if target.matrix.compiled else "never compiled"


def matrix_json(target: Target) -> dict[str, Any]:
    matrix = target.matrix
    return {
        "chip": target.label,
        "compiled": matrix.compiled,
        "dtypes": None if matrix.dtypes is None else dtype_names(matrix.dtypes),
        "native": {row: dtype_names(dtypes) for row, dtypes in sorted(matrix.rows.items())},
    }


def matrix_text(target: Target) -> str:
    def wrapped(text: str, indent: int) -> str:
        return textwrap.fill(text, 100, initial_indent=" " * indent, subsequent_indent=" " * indent)

    lines = [f"{target.label} ({status(target)})", wrapped(f"dtypes: {held_dtypes(target)}", 2)]
    for ops, dtypes in grouped_rows(target):
        lines += ["", wrapped(ops, 2), wrapped(dtypes, 6)]
    return "\n".join(lines)
