"""The stateful generator of a TPU core."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .. import compat
from ..dtypes import is_key
from .effects import kernel_primitive

_seed = kernel_primitive("prng_seed")
_bits = kernel_primitive("prng_random_bits")


def prng_seed(*seeds: Any) -> None:
    """Seeds this core's generator with integers, or with the words of a key.

    Args:
        seeds: scalars, or one key.
    """
    words = []
    for seed in map(jnp.asarray, seeds):
        if is_key(seed.dtype):
            seed = jax.random.key_data(seed)
        words += [seed[index].astype(jnp.int32) for index in np.ndindex(seed.shape)]
    _seed(words)


def prng_random_bits(shape: Sequence[int]) -> Any:
    """The generator's next int32s. Their stream differs between the CPU and a chip.

    On a TPU, a core that has not called `prng_seed` gets other bits in each call.

    Args:
        shape: that of the result.
    """
    return _bits([], [compat.ShapedArray(tuple(shape), np.int32)])[0]
