"""What stands for an undefined value wherever one must be chosen."""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
import numpy as np


def filler(dtype: np.dtype) -> Any:
    """NaN, the least integer or False, so that a use of it shows."""
    if jnp.issubdtype(dtype, jnp.inexact):
        return np.array(np.nan).astype(dtype)
    return np.array(jnp.iinfo(dtype).min if dtype != np.bool_ else False, dtype)
