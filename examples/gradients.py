"""Trains through a recurrence for which only the forward kernel is written."""

import jax
import jax.numpy as jnp
import numpy as np

import minipallas as pl
from minipallas import tpu as pltpu


def recurrence_kernel(x_ref, w_ref, o_ref, state_ref):
    @pl.when(pl.program_id(0) == 0)
    def _():
        state_ref[...] = jnp.zeros_like(state_ref)

    state_ref[...] = jnp.tanh(state_ref[...] @ w_ref[...] + x_ref[...])
    o_ref[...] = state_ref[...]


def recurrence(w, x):
    step = pl.BlockSpec((None, *x.shape[1:]), lambda t: (t, 0, 0))
    return pl.pallas_call(
        recurrence_kernel,
        out_shape=x,
        grid=(len(x),),
        in_specs=[step, pl.BlockSpec()],
        out_specs=step,
        scratch_shapes=[pltpu.VMEM(x.shape[1:], x.dtype)],
    )(x, w)


def plain_recurrence(w, x):
    return jax.lax.scan(lambda state, row: (jnp.tanh(state @ w + row),) * 2, 0 * x[0], x)[1]


def gradient(model):
    return jax.jit(jax.grad(lambda w, x: jnp.mean(model(w, x) ** 2)))


if __name__ == "__main__":
    rng = np.random.default_rng(0)
    w = rng.standard_normal((128, 128), np.float32) / 16
    x = rng.standard_normal((50, 16, 128), np.float32)
    actual, expected = (gradient(model)(w, x) for model in (recurrence, plain_recurrence))
    np.testing.assert_allclose(actual, expected, atol=1e-5)
    print("the gradient matches that of lax.scan\n")
    print(pl.check(gradient(recurrence), w, x))
