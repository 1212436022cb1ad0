"""A softmax over rows whose length need not be a power of two."""

import jax
import jax.numpy as jnp
import numpy as np

import minipallas as pl


def softmax_kernel(x_ref, o_ref):
    x = x_ref[...]
    weights = jnp.exp(x - x.max(axis=-1, keepdims=True))
    o_ref[...] = weights / weights.sum(axis=-1, keepdims=True)


@jax.jit
def softmax(x):
    rows = pl.BlockSpec((8, x.shape[1]), lambda i: (i, 0))
    return pl.pallas_call(
        softmax_kernel,
        out_shape=jax.ShapeDtypeStruct(x.shape, x.dtype),
        grid=(pl.cdiv(x.shape[0], 8),),
        in_specs=[rows],
        out_specs=rows,
    )(x)


if __name__ == "__main__":
    x = jax.random.normal(jax.random.key(0), (60, 1000), jnp.float32)
    np.testing.assert_allclose(softmax(x), jax.nn.softmax(x), rtol=1e-5)
    print("softmax matches jax.nn.softmax")
