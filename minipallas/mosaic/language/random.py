"""`jax.random` on top of the TPU's own generator."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ...core import compat
from ...core.dtypes import is_key
from ...core.errors import ArgumentError
from ...core.language.grid import program_id
from ...core.language.helpers import cdiv
from ...core.language.random import prng_random_bits, prng_seed

_KEY_SHAPE = (1, 2)


def _next_bits(_: jax.Array, bit_width: int, shape: Sequence[int]) -> jax.Array:
    if bit_width > 32:
        problem = f"needs {bit_width} bits an element, and the TPU's generator gives 32"
        raise ArgumentError(function="jax.random", argument="this dtype", problem=problem)
    return prng_random_bits(shape).astype(f"uint{bit_width}")


def _seeded_bits(key: jax.Array, bit_width: int, shape: Sequence[int]) -> jax.Array:
    prng_seed(key)
    return _next_bits(key, bit_width, shape)


def _fold_in(key: jax.Array, data: jax.Array) -> jax.Array:
    """Cheap, as seeding mixes the words anyway. For one key, no two data give the same key."""
    first, second = key[0, 0], key[0, 1] + data.astype(np.uint32)
    first += second
    second = ((second << 13) | (second >> 19)) ^ first
    return jnp.where(lax.broadcasted_iota(np.int32, _KEY_SHAPE, 1) == 0, first, second)


def _cannot_split(key: jax.Array, shape: Sequence[int]) -> jax.Array:
    raise ArgumentError(
        function="jax.random.split",
        argument="key",
        problem="is a key of the TPU's generator, which cannot be split",
        remedy="Derive keys with jax.random.fold_in.",
    )


def _generator(random_bits: Any, name: str, tag: str) -> Any:
    return compat.PRNGImpl(
        key_shape=_KEY_SHAPE,
        seed=lambda seed: jnp.full(_KEY_SHAPE, seed, np.uint32),
        split=_cannot_split,
        random_bits=random_bits,
        fold_in=_fold_in,
        name=name,
        tag=tag,
    )


_KEYED = _generator(_seeded_bits, "pallas_tpu", "pl")
_STATEFUL = _generator(_next_bits, "pallas_tpu_stateful", "pl_stateful")
compat.OWN_GENERATORS.update({x.name: x for x in (_KEYED, _STATEFUL)})


def to_pallas_key(key: jax.Array) -> jax.Array:
    """Turns JAX keys into keys with which `jax.random`, in a kernel, uses the TPU's generator.

    Args:
        key: one key, or an array of them.
    """
    draw: Any = functools.partial(jax.random.bits, shape=_KEY_SHAPE, dtype=np.uint32)
    for _ in range(key.ndim if is_key(key.dtype) else key.ndim - 1):
        draw = jax.vmap(draw)
    return jax.random.wrap_key_data(draw(key), impl=_KEYED)


def _stateful(sampler: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    def sample(*args: Any, **kwargs: Any) -> jax.Array:
        unused_key = jax.random.wrap_key_data(jnp.zeros(_KEY_SHAPE, np.uint32), impl=_STATEFUL)
        return sampler(unused_key, *args, **kwargs)

    sample.__name__ = sample.__qualname__ = f"stateful_{sampler.__name__}"
    name = f"jax.random.{sampler.__name__}"
    sample.__doc__ = f"`{name}` of `args` and `kwargs`, with no key: it follows `prng_seed`."
    return sample


stateful_bits = _stateful(jax.random.bits)
stateful_uniform = _stateful(jax.random.uniform)
stateful_bernoulli = _stateful(jax.random.bernoulli)
stateful_normal = _stateful(jax.random.normal)


def sample_block(
    sampler_fn: Callable[..., jax.Array],
    global_key: jax.Array,
    block_size: Sequence[int],
    tile_size: Sequence[int],
    total_size: Sequence[int],
    block_index: Sequence[Any] | None = None,
    **kwargs: Any,
) -> jax.Array:
    """One block of a random array that is the same however it is cut into blocks.

    Each tile is drawn with its row-major number folded into the key, so `tile_size` must divide
    every block size in use. `block_index` defaults to the program ids.

    Args:
        sampler_fn: such as `jax.random.uniform`. It also gets `kwargs`.
        global_key: the key of the whole array.
        block_size, total_size: the shapes of the block and of the whole array.
    """
    if len(block_size) != len(tile_size) or any(b % t for b, t in zip(block_size, tile_size)):
        problem = f"is {tuple(tile_size)}, which does not divide block_size {tuple(block_size)}"
        raise ArgumentError(function="pltpu.sample_block", argument="tile_size", problem=problem)
    index = [program_id(i) for i in range(len(block_size))] if block_index is None else block_index

    def draw(axis: int, number: Any) -> jax.Array:
        if axis == len(block_size):
            key = jax.random.fold_in(global_key, number)
            return sampler_fn(key, shape=tuple(tile_size), **kwargs)
        count = block_size[axis] // tile_size[axis]
        first = number * cdiv(total_size[axis], tile_size[axis]) + index[axis] * count
        return jnp.concatenate([draw(axis + 1, first + i) for i in range(count)], axis)

    return draw(0, 0)
