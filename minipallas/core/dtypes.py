"""The kinds of dtype that every layer asks about."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp


def is_key(dtype: Any) -> bool:
    """Whether `dtype` is that of typed PRNG keys."""
    return bool(jnp.issubdtype(dtype, jax.dtypes.prng_key))


def is_float(dtype: Any) -> bool:
    """Whether `dtype` is a real floating-point type, of any width."""
    return bool(jnp.issubdtype(dtype, jnp.floating))
