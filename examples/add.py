"""The smallest kernel: adds two matrices, a block at a time."""

import jax
import jax.numpy as jnp
import numpy as np

import minipallas as pl


def add_kernel(x_ref, y_ref, o_ref):
    o_ref[...] = x_ref[...] + y_ref[...]


@jax.jit
def add(x, y):
    block = pl.BlockSpec((32, 128), lambda i, j: (i, j))
    return pl.pallas_call(
        add_kernel,
        out_shape=jax.ShapeDtypeStruct(x.shape, x.dtype),
        grid=(pl.cdiv(x.shape[0], 32), pl.cdiv(x.shape[1], 128)),
        in_specs=[block, block],
        out_specs=block,
    )(x, y)


if __name__ == "__main__":
    x, y = jax.random.normal(jax.random.key(0), (2, 100, 300), jnp.float32)
    np.testing.assert_array_equal(add(x, y), x + y)
    print("add equals x + y")
