"""For those who replace their imports: a library's TPU kernel runs on the CPU, unedited."""

import jax
import numpy as np

import minipallas

minipallas.install()  # Before the library is imported.

from jax.experimental.pallas.ops.tpu import flash_attention  # noqa: E402

q, k, v = jax.random.normal(jax.random.key(0), (3, 1, 2, 256, 128)) / 4
expected = jax.nn.softmax(q @ k.swapaxes(2, 3)) @ v

# The library passes no `interpret`. It needs none on a CPU; checked mode also looks for faults.
with minipallas.force_interpret("checked"):
    np.testing.assert_allclose(flash_attention.flash_attention(q, k, v), expected, atol=1e-3)

print(minipallas.check(flash_attention.flash_attention, q, k, v, targets="v4,v6e"))
