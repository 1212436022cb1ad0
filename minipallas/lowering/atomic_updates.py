"""What each atomic writes, for targets that make it of a load and a store."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp

# Each takes the old value and the operand. Compare-and-swap is left to the target, as it compares
# bits, and targets differ in the integer types that they have for them.
ATOMIC_UPDATES: dict[str, Callable[..., Any]] = {
    "add": jnp.add,
    "max": jnp.maximum,
    "min": jnp.minimum,
    "and": jnp.bitwise_and,
    "or": jnp.bitwise_or,
    "xor": jnp.bitwise_xor,
    "xchg": lambda old, new: new,
}
