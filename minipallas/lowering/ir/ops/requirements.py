"""What the type rules of ops are written with."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from ..nodes import ArrayType, Op, Type, Value

BOOL, INT32, INT64 = np.dtype(np.bool_), np.dtype(np.int32), np.dtype(np.int64)
FLAG, WORD = ArrayType((), BOOL), ArrayType((), INT32)
COUNTERS = (WORD, ArrayType((), INT64))


class Fault(Exception):
    """What is wrong, before it is known where."""


def require(condition: Any, problem: str) -> None:
    if not condition:
        raise Fault(problem)


def require_same(what: str, found: Any, wanted: Any) -> None:
    if found != wanted:
        raise Fault(f"{what}: {as_text(found)} instead of {as_text(wanted)}")


def as_text(thing: Any) -> str:
    return f"({', '.join(map(str, thing))})" if isinstance(thing, list | tuple) else str(thing)


def types_of(values: Iterable[Value]) -> list[Type]:
    return [value.type for value in values]


def is_integer(value: Value) -> bool:
    is_integer = value.dtype.kind in "iu" or jnp.issubdtype(value.dtype, jnp.integer)
    return is_integer and not value.is_ref


def require_arrays(op: Op) -> None:
    require(not any(x.is_ref for x in (*op.operands, *op.results)), "it takes or gives a ref")


def require_result(op: Op, shape: Iterable[int], dtype: Any = None) -> None:
    """Requires one result of this shape, by default of the first operand's dtype."""
    dtype = op.operands[0].dtype if dtype is None else np.dtype(dtype)
    require_same("results", types_of(op.results), [ArrayType(tuple(shape), dtype)])


def require_axes(axes: Sequence[int], rank: int) -> None:
    if len(set(axes)) != len(axes) or not all(0 <= axis < rank for axis in axes):
        raise Fault(f"{as_text(axes)} are not distinct axes of an array of rank {rank}")


def without(shape: Sequence[int], axes: Sequence[int]) -> list[int]:
    require_axes(axes, len(shape))
    return [size for axis, size in enumerate(shape) if axis not in axes]


def permuted(shape: Sequence[int], order: Sequence[int]) -> tuple[int, ...]:
    require(not without(shape, order), "its permutation leaves an axis out")
    return tuple(shape[axis] for axis in order)
