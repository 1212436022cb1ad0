"""The gradient of a copy within one array, whose blocks a table chooses."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import minipallas as pl
from minipallas import tpu as pltpu


@pytest.mark.filterwarnings("ignore:.* in order over")
@pytest.mark.parametrize("mode", [False, "mosaic", "triton"])
def test_pages_that_are_copied_within_a_pool(mode):
    sources, targets = np.array([1, 2, 1], np.int32), np.array([3, 0, 5], np.int32)

    def kernel(sources_ref, targets_ref, in_ref, out_ref):
        out_ref[...] = 3 * in_ref[...]

    def copy(pool):
        spec = pltpu.PrefetchScalarGridSpec(
            2,
            grid=3,
            in_specs=[pl.BlockSpec((None, 8, 128), lambda i, s, t: (s[i], 0, 0))],
            out_specs=pl.BlockSpec((None, 8, 128), lambda i, s, t: (t[i], 0, 0)),
        )
        call = pl.pallas_call(
            kernel, pool, grid_spec=spec, input_output_aliases={2: 0}, interpret=mode
        )
        return call(sources, targets, pool)

    pool, seed = jnp.asarray(np.random.default_rng(0).integers(9, size=(2, 6, 8, 128)), jnp.float32)
    ours, plain = (
        jax.vjp(f, pool)[1](seed) for f in (copy, lambda x: x.at[targets].set(3 * x[sources]))
    )
    np.testing.assert_array_equal(ours, plain)
