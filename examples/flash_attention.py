"""Causal flash attention: an online softmax over blocks of keys, for CPU, TPU and GPU alike."""

import jax
import jax.numpy as jnp
import numpy as np

import minipallas as pl

BLOCK = 128


def attention_kernel(q_ref, k_ref, v_ref, o_ref):
    q = q_ref[...] * q_ref.shape[-1] ** -0.5
    rows = pl.program_id(1) * BLOCK + jax.lax.broadcasted_iota(jnp.int32, (BLOCK, BLOCK), 0)
    columns = jax.lax.broadcasted_iota(jnp.int32, (BLOCK, BLOCK), 1)

    def step(j, carry):
        peak, total, out = carry
        keys = pl.ds(pl.multiple_of(j * BLOCK, BLOCK), BLOCK)
        scores = jnp.where(j * BLOCK + columns <= rows, q @ k_ref[keys, :].T, -jnp.inf)
        new_peak = jnp.maximum(peak, scores.max(axis=-1, keepdims=True))
        weights, decay = jnp.exp(scores - new_peak), jnp.exp(peak - new_peak)
        total = total * decay + weights.sum(axis=-1, keepdims=True)
        return new_peak, total, out * decay + weights @ v_ref[keys, :]

    start = jnp.full((BLOCK, 1), -jnp.inf), jnp.zeros((BLOCK, 1)), jnp.zeros(q.shape)
    _, total, out = jax.lax.fori_loop(0, pl.program_id(1) + 1, step, start)
    o_ref[...] = out / total


@jax.jit
def attention(q, k, v):
    heads, length, width = q.shape
    tile = pl.BlockSpec((None, BLOCK, width), lambda h, i: (h, i, 0))
    head = pl.BlockSpec((None, length, width), lambda h, i: (h, 0, 0))
    return pl.pallas_call(
        attention_kernel,
        out_shape=jax.ShapeDtypeStruct(q.shape, q.dtype),
        grid=(heads, length // BLOCK),
        in_specs=[tile, head, head],
        out_specs=tile,
    )(q, k, v)


def plain_attention(q, k, v):
    scores = q @ k.swapaxes(1, 2) * q.shape[-1] ** -0.5
    causal = jnp.tri(q.shape[1], dtype=bool)
    return jax.nn.softmax(jnp.where(causal, scores, -jnp.inf)) @ v


if __name__ == "__main__":
    q, k, v = jax.random.normal(jax.random.key(0), (3, 2, 512, 64), jnp.float32)
    np.testing.assert_allclose(attention(q, k, v), plain_attention(q, k, v), atol=1e-2)
    error = jnp.abs(attention(q, k, v) - plain_attention(q, k, v)).max()
    print(f"attention matches plain JAX (largest difference {error:.1e})")
