"""Kernels that only move narrow floats, and so must keep every bit of them.

The right bits are those that the same function gives on integers of the same width.
"""

import dataclasses
import itertools
import random

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from minipallas import tpu as pltpu
from tests.mosaic import accesses, cells
from tests.mosaic.harness import CHIPS, SMEM, Trial, on_chip

DTYPES = ["bfloat16", "float8_e5m2", "float8_e4m3fn", "float8_e4m3b11fnuz", "float16"]


def bits_of(x):
    return np.asarray(x).view(f"u{x.dtype.itemsize}")


def fragile(dtype, shape, seed=0):
    """Subnormal numbers, and NaNs with every sign and payload."""
    dtype = jnp.dtype(dtype)
    every = np.arange(256**dtype.itemsize).astype(f"u{dtype.itemsize}").view(dtype)
    with np.errstate(invalid="ignore"):
        size = np.abs(every.astype(np.float32))
    chosen = every[np.isnan(size) | (size < float(jnp.finfo(dtype).tiny))]
    return np.asarray(np.random.default_rng(seed).choice(chosen, shape))


def assert_keeps_bits(trial, dtype, chip):
    """Simulates `trial` with fragile values in its operands of `dtype`."""
    numbered = enumerate(trial.args)
    args = [fragile(dtype, x.shape, n) if x.dtype == dtype else x for n, x in numbered]
    expected = jax.jit(trial.reference)(*(bits_of(x) if x.dtype == dtype else x for x in args))
    with on_chip(chip):
        actual = jax.jit(trial.call(interpret="mosaic"))(*args)
    for result, wanted in zip(actual, jax.tree.leaves(expected), strict=True):
        np.testing.assert_array_equal(bits_of(result), wanted)


def _code(y):
    return lax.bitcast_convert_type(y, f"uint{8 * y.dtype.itemsize}").astype(np.int32)


def _is_odd(y):
    return _code(y) % 2 == 1


def _first(x):
    return x.ravel()[0]


def _indices(y, axis):
    return _code(y) % y.shape[axis]


def _lookup(rng, y):
    axis = rng.randrange(y.ndim)
    return (*[slice(None)] * axis, _code(y.ravel()[:5]) % y.shape[axis])


def _scatter(rng, x, y):
    axis = rng.randrange(x.ndim)
    places = (jnp.arange(min(x.shape[axis], 3)) + _code(_first(y))) % x.shape[axis]
    index = (*[slice(None)] * axis, places)
    return x.at[index].set(y[index])


def _take_along(rng, x, y):
    axis = rng.randrange(x.ndim)
    return jnp.take_along_axis(x, _indices(y, axis), axis)


def _window(rng, x, y):
    sizes, starts = [rng.randint(1, n) for n in x.shape], [_code(_first(y)) % n for n in x.shape]
    return lax.dynamic_update_slice(y, lax.dynamic_slice(x, starts, sizes), starts[::-1])


def _roll(rng, x, y):
    shift = rng.choice([rng.randrange(300), _code(_first(y))])
    return pltpu.roll(x, shift, rng.randrange(x.ndim))


def _with_a_constant(rng, x, y):
    """The constant is a NaN with a payload, in the types that have one."""
    code = np.array(-2 if x.dtype.itemsize == 1 else -3).astype(f"u{x.dtype.itemsize}")
    return jnp.where(_is_odd(y), x, code.view(x.dtype))


def _sort(rng, x, y):
    return lax.sort((_code(y), x), rng.randrange(x.ndim), num_keys=1)[1]


# Each has its least rank, and a function as in `cells.Op`.
OPS = {
    **{
        name: (cells.OPS[name].least_rank, cells.OPS[name].function)
        for name in """control_flow broadcast reshape transpose slice element concatenate stack pad
        flip scan""".split()
    },
    "select": (0, lambda rng, x, y: jnp.where(_is_odd(y), x, y)),
    "select_scalars": (0, lambda rng, x, y: jnp.where(_is_odd(y), _first(x), _first(y))),
    "select_constant": (0, _with_a_constant),
    "select_among_three": (0, lambda rng, x, y: lax.select_n(_code(y) % 3, x, y, x)),
    "tile": (1, lambda rng, x, y: jnp.tile(x, 2)),
    "gather": (1, lambda rng, x, y: x[_lookup(rng, y)]),
    "scatter": (1, _scatter),
    "scatter_row": (1, lambda rng, x, y: x.at[_code(_first(y)) % x.shape[0]].set(y[0])),
    "take_along_axis": (1, _take_along),
    "window": (1, _window),
    "roll": (1, _roll),
    "sort": (1, _sort),
}


@dataclasses.dataclass(frozen=True)
class Move:
    op: str
    dtype: str
    rank: int
    chip: str

    def __str__(self):
        return f"move-{self.op}-{self.dtype}-rank{self.rank}-{self.chip}"

    def trial(self):
        rng = random.Random(str(self))
        shape, seed = rng.choice(cells.SHAPES[self.rank]), rng.randrange(1000)
        options = {"in_specs": [SMEM, SMEM]} if not shape and seed % 2 else {}

        def function(x, y):
            return OPS[self.op][1](random.Random(seed), x, y)

        return Trial.of_values(function, *[np.zeros(shape, jnp.dtype(self.dtype))] * 2, **options)


def sample(each, seed):
    """`each` moves for every op, and as many accesses as that makes in all. Half are bfloat16."""
    rng, dtypes, found = random.Random(seed), DTYPES + ["bfloat16"] * 3, []
    for (op, (least, _)), _ in itertools.product(OPS.items(), range(each)):
        found.append(Move(op, rng.choice(dtypes), rng.randint(least, 3), rng.choice(CHIPS)))
    drawn = accesses.sample(len(found), seed)
    return list(
        dict.fromkeys(found + [dataclasses.replace(x, dtype=rng.choice(dtypes)) for x in drawn])
    )
