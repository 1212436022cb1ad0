"""Times both simulators, and the PTX interpreter, on kernels that are lowered already."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import minipallas as pl

SIZE = 256


def tiled_matmul(tile, simulator):
    def kernel(a_ref, b_ref, out_ref):
        out_ref[...] = jnp.zeros(out_ref.shape)

        @pl.loop(0, SIZE // 128)
        def _(k):
            part = pl.ds(pl.multiple_of(k * 128, 128), 128)
            out_ref[...] += a_ref[:, part] @ b_ref[part, :]

    return pl.pallas_call(
        kernel,
        jax.ShapeDtypeStruct((SIZE, SIZE), jnp.float32),
        grid=(SIZE // tile[0], SIZE // tile[1]),
        in_specs=[
            pl.BlockSpec((tile[0], SIZE), lambda i, j: (i, 0)),
            pl.BlockSpec((SIZE, tile[1]), lambda i, j: (0, j)),
        ],
        out_specs=pl.BlockSpec(tile, lambda i, j: (i, j)),
        interpret=simulator,
    )


@pytest.mark.parametrize("simulator", ["mosaic", "triton"])
@pytest.mark.parametrize("tile", [(128, 128), (16, 128)], ids=str)
def test_tiled_matmul(benchmark, simulator, tile):
    a, b = np.random.default_rng(0).integers(-3, 4, (2, SIZE, SIZE)).astype(np.float32)
    matmul = jax.jit(tiled_matmul(tile, simulator))
    benchmark.group = f"simulating a {SIZE}x{SIZE} matmul"
    result = benchmark.pedantic(lambda: np.asarray(matmul(a, b)), rounds=10, warmup_rounds=1)
    np.testing.assert_array_equal(result, a @ b)


@pytest.mark.compilers
def test_matmul_as_ptx(benchmark):
    def kernel(a_ref, b_ref, out_ref):
        out_ref[...] = a_ref[...] @ b_ref[...]

    a, b = np.random.default_rng(0).integers(-3, 4, (2, 128, 128)).astype(np.float32)
    matmul = jax.jit(pl.pallas_call(kernel, a, interpret="ptx"))
    result = benchmark.pedantic(lambda: np.asarray(matmul(a, b)), rounds=5, warmup_rounds=1)
    np.testing.assert_array_equal(result, a @ b)
