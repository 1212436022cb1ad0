"""Emulated 64-bit integers, beyond single ops: in scratch, scalar memory, loops and copies."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import minipallas as pl
from minipallas import tpu as pltpu
from tests.differential.values import edge_values
from tests.helpers import elementwise
from tests.mosaic.harness import COMPILED, EMULATING, HBM, check

pytestmark = pytest.mark.parametrize("mode", ["mosaic", COMPILED])


@pytest.fixture(autouse=True)
def _x64():
    with jax.enable_x64():
        yield


@pytest.mark.quick
def test_a_generator_in_a_loop(mode):
    def advance(state):
        step = lambda _, x: (x * np.uint64(6364136223846793005) + np.uint64(1)) ^ (x >> 33)
        return lax.fori_loop(0, 5, step, state)

    x = edge_values(np.dtype(np.uint64), (8, 128))
    check(mode, elementwise(advance, compiler_params=EMULATING), x, expected=advance(x))


@pytest.mark.parametrize("dtype", [np.int64, np.uint64])
def test_division_of_every_pair_of_edge_values(mode, dtype):
    def divide(x, y):
        return jnp.stack([lax.div(x, y), lax.rem(x, y)])

    x, y = (edge_values(np.dtype(dtype), (8, 128), seed) for seed in (0, 1))
    x[4:] *= dtype(0x123456789AB)
    y[6:] *= dtype(0x1FFFFFFF1)
    check(mode, elementwise(divide, compiler_params=EMULATING), x, y, expected=divide(x, y))


def test_prefetch_scratch_copies_and_aliases(mode):
    def kernel(offsets, x, out, scratch):
        rows = pl.ds(pl.program_id(0) * 8, 8)
        pltpu.sync_copy(x.at[rows], scratch)
        scratch[...] += offsets[pl.program_id(0)] + scratch[...].sum()
        pltpu.sync_copy(scratch, out.at[rows])

    x, offsets = edge_values(np.dtype(np.int64), (24, 128)), np.int64([2**40, -1])
    spec = pltpu.PrefetchScalarGridSpec(1, 2, [HBM], HBM, [pltpu.VMEM((8, 128), np.int64)])
    options = dict(grid_spec=spec, input_output_aliases={1: 0}, compiler_params=EMULATING)
    added = np.append(offsets + x[:16].reshape(2, -1).sum(1), 0)
    expected = x + np.repeat(added, 8)[:, None]
    check(mode, pl.pallas_call(kernel, x, **options), offsets, x, expected=expected)


def test_a_written_input_in_hbm(mode):
    def kernel(x, out):
        pltpu.sync_copy(x, out)
        out[...] *= 3
        pltpu.sync_copy(out, x)
        pltpu.sync_copy(x, out)

    x = edge_values(np.dtype(np.int64), (8, 128))
    call = pl.pallas_call(kernel, x, in_specs=[HBM], compiler_params=EMULATING)
    check(mode, lambda x: (call(x), x), x, expected=(3 * x, x))
