"""Runs flash attention on the CPU, compares it with plain JAX, and checks it for TPU and GPU."""

import jax
import numpy as np
from flash_attention import attention, plain_attention

import minipallas as pl

q, k, v = jax.random.normal(jax.random.key(0), (3, 2, 256, 64))
expected = plain_attention(q, k, v)

for where, mode in (("CPU", True), ("TPU simulator", "mosaic"), ("GPU simulator", "triton")):
    with pl.force_interpret(mode):
        actual = attention(q, k, v)
    np.testing.assert_allclose(actual, expected, atol=1e-2)
    print(f"{where}: differs from plain JAX by at most {np.abs(actual - expected).max():.1e}")

print()
print(pl.check(attention, q, k, v))
