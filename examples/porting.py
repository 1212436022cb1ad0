"""A matrix product as it is written for a TPU, which runs unchanged on a GPU."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import minipallas as pl
from minipallas import tpu as pltpu


def matmul_kernel(a_ref, b_ref, o_ref, total_ref):
    @pl.when(pl.program_id(2) == 0)
    def _():
        total_ref[...] = jnp.zeros_like(total_ref)

    total_ref[...] += jnp.dot(a_ref[...], b_ref[...], preferred_element_type=jnp.float32)

    @pl.when(pl.program_id(2) == pl.num_programs(2) - 1)
    def _():
        o_ref[...] = total_ref[...].astype(o_ref.dtype)


def matmul(a, b, block=128):
    (m, k), n = a.shape, b.shape[1]
    return pl.pallas_call(
        matmul_kernel,
        out_shape=jax.ShapeDtypeStruct((m, n), a.dtype),
        grid=(m // block, n // block, k // block),
        in_specs=[
            pl.BlockSpec((block, block), lambda i, j, step: (i, step)),
            pl.BlockSpec((block, block), lambda i, j, step: (step, j)),
        ],
        out_specs=pl.BlockSpec((block, block), lambda i, j, step: (i, j)),
        scratch_shapes=[pltpu.VMEM((block, block), jnp.float32)],
        compiler_params=pltpu.CompilerParams(("parallel", "parallel", "arbitrary")),
    )(a, b)


if __name__ == "__main__":
    a, b = jax.random.normal(jax.random.key(0), (2, 256, 256), jnp.bfloat16)
    for simulator in ("mosaic", "triton"):
        with pl.force_interpret(simulator):
            actual, expected = (np.asarray(x, np.float32) for x in (matmul(a, b), a @ b))
        np.testing.assert_allclose(actual, expected, rtol=1e-2, atol=1e-2)
        print(f"In the {simulator} simulator, matmul matches a @ b.")

    large = jax.ShapeDtypeStruct((2048, 2048), jnp.bfloat16)
    print("\nOn a GPU, the last axis becomes a loop:")
    print(pl.check(matmul, large, large, targets=["tpu", "triton"]))
    print("\nBlocks that are too large for a GPU are tiled:")
    print(pl.check(functools.partial(matmul, block=512), large, large, targets=["tpu", "triton"]))
