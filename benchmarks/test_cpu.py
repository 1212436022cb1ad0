"""Times the CPU's overheads and checked mode. `cpu_table.py` times its kernels."""

import functools

import jax
import numpy as np
import pytest
from jax.experimental import pallas as upstream
from jax.experimental.pallas import tpu as upstream_tpu

import minipallas
from benchmarks.cpu_kernels import matmul, over_rows, random


def finished(fn, *args):
    return jax.block_until_ready(fn(*args))


@pytest.mark.parametrize("way", ["jitted", "eager", "eager, rebuilt each time"])
def test_a_small_call(benchmark, way):
    (x,) = random((64, 128))
    build = lambda: over_rows(minipallas, jax.nn.relu, 8, x)[0]
    call = {"jitted": jax.jit(build()), "eager": build()}.get(way, lambda x: build()(x))
    benchmark.group = "a small call"
    finished(call, x)
    np.testing.assert_array_equal(benchmark(finished, call, x), np.maximum(x, 0))


@pytest.mark.parametrize("scale", [1, 1000])
def test_compile_time(benchmark, scale):
    def compile_softmax():
        x = jax.ShapeDtypeStruct((2048 * scale, 1024), np.float32)
        block = minipallas.BlockSpec((8, 1024), lambda i: (i, 0))

        def kernel(x_ref, o_ref):
            o_ref[...] = jax.nn.softmax(x_ref[...])

        call = minipallas.pallas_call(
            kernel, x, grid=256 * scale, in_specs=[block], out_specs=block
        )
        return jax.jit(call).lower(x).compile()

    benchmark.group = "compiling, by the size of the grid"
    assert benchmark.pedantic(compile_softmax, rounds=5, warmup_rounds=1).as_text()


@pytest.mark.parametrize("side", ["minipallas", "upstream"])
@pytest.mark.parametrize("first_call", [True, False], ids=["first call", "later calls"])
def test_checked_matmul(benchmark, side, first_call):
    pl, mode = {
        "minipallas": (minipallas, "checked"),
        "upstream": (upstream, upstream_tpu.InterpretParams()),
    }[side]
    kernel, plain, args = matmul(pl, 1, size=512, interpret=mode)
    benchmark.group = f"checking a 512x512 matmul, {'first call' if first_call else 'later calls'}"
    call = functools.partial(finished, jax.jit(kernel), *args)
    setup = jax.clear_caches if first_call else None
    result = benchmark.pedantic(call, setup=setup, rounds=3, warmup_rounds=1)
    np.testing.assert_allclose(result, plain(*args), rtol=1e-2, atol=1e-2)
