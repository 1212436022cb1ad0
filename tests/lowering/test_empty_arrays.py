"""Arrays and scratch of no elements work on every target."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import minipallas as pl
from minipallas import tpu as pltpu
from tests.helpers import ramp


def stored(x, none):
    none[...] = x[0:0] * 2
    return jnp.concatenate([none[...], x[...]])


USES = {
    "unused": lambda x, none: x[...],
    "stored": stored,
    "sum": lambda x, none: x[...] + x[3:3].sum(0),
    "maximum": lambda x, none: x[...] + x[3:3].max(0, initial=2.0),
    "product": lambda x, none: x[...] + jnp.prod(x[3:3]) + 4 * jnp.all(x[3:3] > 0),
    "dot": lambda x, none: x[...] + x[:, :0] @ none[...],
    "pad": lambda x, none: jnp.pad(none[...], ((4, 4), (0, 0)), constant_values=3),
    "update": lambda x, none: lax.dynamic_update_slice(x[...], none[...], (1, 0)),
    "for": lambda x, none: lax.fori_loop(0, 3, lambda _, c: (c[0] + 1, c[1] + 1), (x[:0], x[...]))[
        1
    ],
    "while": lambda x, none: lax.while_loop(
        lambda c: c[1] < 3, lambda c: (c[0] + 1, c[1] + 1, c[2] * 2), (x[:0], 0, x[...])
    )[2],
    "cond": lambda x, none: jnp.concatenate(
        lax.cond(x[0, 0] > 0, lambda: (x[:0], x[...]), lambda: (x[:0] + 1, x[...] + 1))
    ),
}


@pytest.mark.parametrize("mode", [True, "checked", "mosaic", "triton"])
@pytest.mark.parametrize("name", USES)
def test_an_empty_array(name, mode):
    def kernel(x_ref, out_ref, none_ref):
        out_ref[...] = USES[name](x_ref, none_ref)

    x = ramp(8, 128)
    scratch = [pltpu.VMEM((0, 128), x.dtype)]
    got = pl.pallas_call(kernel, x, scratch_shapes=scratch, interpret=mode)(x)
    np.testing.assert_array_equal(got, USES[name](jnp.asarray(x), jax.new_ref(x[:0])))
