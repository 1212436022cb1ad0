"""Times tracing and lowering beside upstream: the kernels that JAX ships, and very long ones."""

import functools

import jax
import jax.numpy as jnp
import pytest
from jax.experimental import pallas as upstream

import minipallas
from minipallas.tools.check.targets import device_scope, platform_of
from tests.mosaic import test_shipped_kernels as tpu_kernels
from tests.triton import test_production_kernels as gpu_kernels

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::RuntimeWarning")
both_sides = pytest.mark.parametrize("side", ["upstream", "minipallas"])
TPU_NAMES = [
    name for name in tpu_kernels.BUILDERS if not name.startswith(("vmap", "int8", "float8"))
]


def time_lowering(benchmark, fn, args, target, rounds=5):
    target = minipallas.get_target(target)

    def lower():
        with device_scope(target):
            return jax.jit(fn).trace(*args).lower(lowering_platforms=(platform_of(target),))

    lowered = benchmark.pedantic(lower, setup=jax.clear_caches, rounds=rounds, warmup_rounds=1)
    assert "custom_call" in lowered.as_text()


def from_upstream(backend, name):
    return pytest.importorskip(f"jax.experimental.pallas.ops.{backend}.{name}")


@both_sides
@pytest.mark.parametrize("name", TPU_NAMES)
def test_tpu_kernel(benchmark, monkeypatch, name, side):
    if side == "upstream":
        monkeypatch.setattr(tpu_kernels, "shipped", functools.partial(from_upstream, "tpu"))
    kernel, _, args = tpu_kernels.BUILDERS[name](jnp.dtype("bfloat16"))
    benchmark.group = f"lowering {name} for a TPU"
    time_lowering(benchmark, kernel, args, "tpu")


@both_sides
@pytest.mark.parametrize("name", ["attention", "layer norm", "softmax", "grouped decoding"])
def test_gpu_kernel(benchmark, monkeypatch, name, side):
    if side == "upstream":
        monkeypatch.setattr(gpu_kernels, "shipped", functools.partial(from_upstream, "gpu"))
    kernel, _, args = gpu_kernels.KERNELS[name]("float16")
    if name in gpu_kernels.DIFFERENTIABLE:
        kernel = gpu_kernels.gradient(kernel)
    benchmark.group = f"lowering {name} for a GPU"
    time_lowering(benchmark, kernel, args, "triton")


@both_sides
@pytest.mark.parametrize("ops", [100, 1000, 10_000])
@pytest.mark.parametrize("target", ["tpu", "triton"])
def test_long_kernel(benchmark, target, ops, side):
    def kernel(x_ref, o_ref):
        x = x_ref[...]
        for step in range(ops // 4):
            x = jnp.maximum(jnp.exp(x) * x, x - step)
        o_ref[...] = x

    pl, plt = minipallas, minipallas.triton
    if side == "upstream":
        pl, plt = upstream, pytest.importorskip("jax.experimental.pallas.triton")
    x = jax.ShapeDtypeStruct((8, 128), jnp.float32)
    params = plt.CompilerParams() if target == "triton" else None
    benchmark.group = f"lowering a long kernel for {target}"
    time_lowering(benchmark, pl.pallas_call(kernel, x, compiler_params=params), [x], target, 3)
