"""Small functions that kernels and their launchers share."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..dtypes import is_float
from ..errors import ArgumentError
from .memory import TpuMemorySpace


def cdiv(a: Any, b: Any) -> Any:
    """`a / b`, rounded up."""
    if isinstance(a, jax.Array | np.ndarray) or isinstance(b, jax.Array | np.ndarray):
        numerator = jnp.asarray(a + (b - 1))
        return lax.div(numerator, jnp.asarray(b, numerator.dtype))
    return -(-a // b)


def align_to(a: Any, alignment: Any) -> Any:
    """The least multiple of `alignment` that is at least `a`."""
    return cdiv(a, alignment) * alignment


def is_power_of_two(x: int) -> bool:
    return x > 0 and int(x).bit_count() == 1


def next_power_of_2(x: int) -> int:
    """The least power of two that is at least `x`."""
    if x < 0:
        raise ArgumentError(function="next_power_of_2", argument="x", problem=f"is negative: {x}")
    return 1 << max(operator.index(x) - 1, 0).bit_length()


def strides_from_shape(shape: Sequence[int]) -> tuple[int, ...]:
    """The strides, in elements, of a row-major array.

    Args:
        shape: the array's.
    """
    return tuple(int(math.prod(shape[axis + 1 :])) for axis in range(len(shape)))


def empty(shape: Sequence[int], dtype: Any, *, out_sharding: Any = None) -> Any:
    """An array with undefined contents.

    Args:
        shape, dtype, out_sharding: as for `jnp.zeros`.
    """
    return lax.empty(tuple(shape), jnp.dtype(dtype), out_sharding=out_sharding)


def empty_like(x: Any) -> Any:
    """A pytree of arrays with undefined contents, shaped like the leaves of `x`."""
    return jax.tree.map(lambda leaf: empty(leaf.shape, leaf.dtype), x)


def empty_ref_like(x: Any) -> Any:
    """A `jax.Ref` with undefined contents, shaped like `x`, and in any TPU memory that it names."""
    space = getattr(
        jax.typeof(x) if isinstance(x, jax.Ref | jax.Array) else x, "memory_space", None
    )
    is_placed = isinstance(space, TpuMemorySpace)
    return jax.new_ref(empty_like(x), memory_space=space if is_placed else None)


def dot(
    a: Any,
    b: Any,
    trans_a: bool = False,
    trans_b: bool = False,
    allow_tf32: bool | None = None,
    precision: Any = None,
) -> Any:
    """The product of two matrices, accumulated in int32, float32 or float64.

    Args:
        a, b: the matrices.
        trans_a, trans_b: whether to transpose each first.
        allow_tf32, precision: how float32 is rounded. Give at most one.
    """
    for name, matrix in (("a", a), ("b", b)):
        if matrix.ndim != 2:
            problem = f"must be a matrix, but has shape {matrix.shape}"
            raise ArgumentError(function="dot", argument=name, problem=problem, remedy="Use @.")
    if allow_tf32 is not None and precision is not None:
        raise ArgumentError(function="dot", argument="allow_tf32", problem="excludes precision")
    if allow_tf32 is not None:
        precision = "high" if allow_tf32 else "highest"
    dtypes = (a.dtype, b.dtype)
    accumulator: Any = jnp.int32
    if any(map(is_float, dtypes)):
        accumulator = jnp.float64 if np.dtype(np.float64) in dtypes else jnp.float32
    contraction = ((int(not trans_a),), (int(trans_b),))
    return lax.dot_general(a, b, (contraction, ((), ())), precision, accumulator)


def legacy_dot(a: Any, b: Any, *args: Any, **kwargs: Any) -> Any:
    """`dot` as old kernels expect it: its result could always join a float32 accumulator.

    A float64 product keeps its precision but is weakly typed, so it takes the accumulator's type.
    """
    product = dot(a, b, *args, **kwargs)
    if product.dtype != np.float64:
        return product
    return lax.convert_element_type_p.bind(
        product, new_dtype=product.dtype, weak_type=True, sharding=None
    )
