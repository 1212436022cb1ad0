"""The kinds of dtype that every layer asks about."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp


def is_key(dtype: Any) -> bool:
    """Whether `dtype` is that of typed PRNG keys."""
    return bool(jnp.issubdtype(dtype, jax.dtypes.prng_key))


# The dtypes that the tools try, and that a lowered call's arrays may have.
COMMON_DTYPES = tuple(
    map(
        jnp.dtype,
        """float32 int32 bfloat16 float16 uint32 int8 uint8 int16 uint16 bool float64 int64 uint64
        float8_e4m3fn float8_e5m2 int4 uint4""".split(),
    )
)


def is_float(dtype: Any) -> bool:
    """Whether `dtype` is a real floating-point type, of any width."""
    return bool(jnp.issubdtype(dtype, jnp.floating))


def has_tangent(value: Any) -> bool:
    """Whether an array, a ref or the type of either holds real or complex floats."""
    return jnp.issubdtype(getattr(value, "dtype", type(value)), jnp.inexact)
