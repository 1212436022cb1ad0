"""A tiled matrix product. Each program loops over K, so no two programs share an output block."""

import jax
import jax.numpy as jnp
import numpy as np

import minipallas as pl

BLOCK = 128


def matmul_kernel(a_ref, b_ref, o_ref):
    def step(k, total):
        part = pl.ds(pl.multiple_of(k * BLOCK, BLOCK), BLOCK)
        return total + jnp.dot(a_ref[:, part], b_ref[part, :], preferred_element_type=jnp.float32)

    zeros = jnp.zeros(o_ref.shape, jnp.float32)
    total = jax.lax.fori_loop(0, a_ref.shape[1] // BLOCK, step, zeros)
    o_ref[...] = total.astype(o_ref.dtype)


@jax.jit
def matmul(a, b):
    (m, k), n = a.shape, b.shape[1]
    return pl.pallas_call(
        matmul_kernel,
        out_shape=jax.ShapeDtypeStruct((m, n), a.dtype),
        grid=(m // BLOCK, n // BLOCK),
        in_specs=[
            pl.BlockSpec((BLOCK, k), lambda i, j: (i, 0)),
            pl.BlockSpec((k, BLOCK), lambda i, j: (0, j)),
        ],
        out_specs=pl.BlockSpec((BLOCK, BLOCK), lambda i, j: (i, j)),
    )(a, b)


if __name__ == "__main__":
    a, b = jax.random.normal(jax.random.key(0), (2, 256, 256), jnp.bfloat16)
    actual, expected = (np.asarray(x, np.float32) for x in (matmul(a, b), a @ b))
    np.testing.assert_allclose(actual, expected, rtol=1e-2, atol=1e-2)
    print("matmul matches a @ b")
