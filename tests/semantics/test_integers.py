"""Counters, grid indices and index maps wrap around as JAX's integers do."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from numpy.testing import assert_array_equal

import minipallas as pl
from minipallas import tpu as pltpu
from minipallas import triton as plt
from tests.helpers import copy_kernel, elementwise, every_mode, i32, ramp

X = ramp(8, 128, dtype=np.int32) + 5
TOP = 2**31 - 1


def counting_scan(first, **options):
    def fn(x):
        last, ys = lax.scan(lambda n, row: (n + 1, row + n // 3), first(x), x, **options)
        return ys + last

    return fn


FUNCTIONS = {
    "hash": lambda x: lax.fori_loop(0, x[0, 3], lambda i, c: c + (i * 2654435 * 1021) % 97, x),
    "sign": lambda x: lax.fori_loop(0, x[0, 3], lambda i, c: c + (i << 29 < 0), x),
    "negative range": lambda x: lax.fori_loop(-x[0, 0], 2, lambda i, c: c * 3 + i // 2, x),
    "empty range": lambda x: lax.fori_loop(x[0, 0], 0, lambda i, c: c + i, x),
    "scan": counting_scan(lambda x: np.int32(0)),
    "scan near the top": counting_scan(lambda x: np.int32(TOP - 2)),
    "scan from data": counting_scan(lambda x: x[0, 0] + (TOP - 7), reverse=True),
    "unrolled scan": counting_scan(lambda x: np.int32(TOP - 4), unroll=3),
    "no integers": lambda x: x + jnp.min(jnp.arange(0), initial=9),
    "unsigned start": lambda x: lax.dynamic_slice(
        x, (x[0, 0].astype(jnp.uint32) << 29, np.uint32(0)), (2, 128)
    ),
    "permuting broadcast": lambda x: lax.broadcast_in_dim(x, (128, 2, 8), (2, 0)),
}


@every_mode
@pytest.mark.parametrize("fn", FUNCTIONS.values(), ids=FUNCTIONS)
def test_as_in_plain_jax(fn, mode):
    assert_array_equal(elementwise(fn, interpret=mode)(X), jax.jit(fn)(X))


@every_mode
def test_a_64_bit_product_of_a_counter(mode):
    def fn(x):
        step = lambda i, c: c + (i.astype(jnp.int64) * 3_000_000_000 >> 31).astype(jnp.int32)
        return lax.fori_loop(np.int32(0), x[0, 0], step, x)

    params = pltpu.CompilerParams(emulate_int64=True) if mode == "mosaic" else None
    with jax.enable_x64():
        assert_array_equal(elementwise(fn, interpret=mode, compiler_params=params)(X), fn(X))


@every_mode
def test_a_hash_of_a_dynamic_grid_index(mode):
    def kernel(o):
        o[...] = jnp.full((8, 128), (pl.program_id(0) * TOP + 8) % 7)

    spec = pl.BlockSpec((8, 128), lambda i: (i, 0))
    call = lambda n: pl.pallas_call(
        kernel, i32(32, 128), grid=(n,), out_specs=spec, interpret=mode
    )()
    assert_array_equal(jax.jit(call)(4)[::8, 0], (jnp.arange(4) * TOP + 8) % 7)


@every_mode
def test_an_index_map_with_many_branches(mode):
    order = np.random.default_rng(0).permutation(80).tolist()
    source = pl.BlockSpec(
        (None, 8, 128), lambda i: (lax.switch(i, [lambda n=n: n for n in order]), 0, 0)
    )
    x, target = ramp(80, 8, 128), pl.BlockSpec((None, 8, 128), lambda i: (i, 0, 0))
    call = pl.pallas_call(
        copy_kernel, x, grid=80, in_specs=[source], out_specs=target, interpret=mode
    )
    assert_array_equal(call(x), x[order])


@every_mode
def test_a_stride_of_zero(mode):
    def kernel(x, loaded, masked, stored):
        loaded[...] = x[pl.ds(x[0, 0], 8, 0)]
        lanes = lax.broadcasted_iota(jnp.int32, (8, 128), 1) < 9
        masked[...] = plt.load(x.at[:, pl.ds(2, 128, 0)], mask=lanes, other=-1)
        stored[...] = x[...]
        stored[pl.ds(1, 4, 0)] = jnp.zeros((4, 128), jnp.int32)

    loaded, masked, stored = pl.pallas_call(kernel, (X, X, X), interpret=mode)(X)
    assert_array_equal(loaded, X[[5] * 8])
    assert_array_equal(masked, np.where(np.arange(128) < 9, X[:, 2:3], -1))
    assert_array_equal(stored, X * (np.arange(8) != 1)[:, None])


def test_a_copy_with_a_stride_of_zero_is_refused():
    def kernel(x, o):
        pltpu.sync_copy(x.at[pl.ds(0, 8, 0)], o)

    with pytest.raises(pl.IndexingError, match="stride of 0"):
        pl.pallas_call(kernel, X)(X)
