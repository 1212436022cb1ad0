"""Times kernels from both compilers on a real GPU, beside upstream's Triton and plain XLA."""

import dataclasses
import functools
import importlib

import jax
import pytest

from benchmarks.gpu_kernels import DERIVED, PORTED, WORKLOADS, assert_close, operands
from minipallas.tools.check.targets import attached_target
from minipallas.triton.compilers import ENVIRONMENT_VARIABLE
from tests.helpers import require_compilers
from tests.triton.harness import require_gpu

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore::DeprecationWarning")]

SIZE = 4096
# A call takes about as long as waiting for one, so each round waits only for the last of several.
CALLS_PER_ROUND = 20
# Our two sides, each with its value of MINIPALLAS_GPU_COMPILER.
OURS = {"minipallas, triton package": "triton", "minipallas, XLA's call": "xla"}
PACKAGES = {**dict.fromkeys(OURS, "minipallas"), "upstream": "jax.experimental.pallas"}


def implementation(name, side):
    kernel, plain, _, _ = WORKLOADS[name]
    if side == "xla":
        return jax.jit(plain)
    plt = pytest.importorskip(f"{PACKAGES[side]}.triton")
    return jax.jit(functools.partial(kernel, importlib.import_module(PACKAGES[side]), plt))


@pytest.mark.parametrize("side", [*PACKAGES, "xla"])
@pytest.mark.parametrize("name", WORKLOADS)
def test_speed(benchmark, name, side, monkeypatch):
    require_gpu()
    if OURS.get(side) == "triton":
        require_compilers(dataclasses.replace(attached_target(), compiler="triton"))
    if OURS.get(side) == "xla" and jax.__version_info__ >= (0, 12, 2):
        pytest.skip("this JAX has dropped the Triton backend that XLA's call was for")
    monkeypatch.setenv(ENVIRONMENT_VARIABLE, OURS.get(side, ""))
    jax.clear_caches()
    if name in DERIVED and side == "upstream":
        pytest.skip("upstream has no reverse mode")
    if name in PORTED and side not in OURS:
        pytest.skip("it is shown beside the same workload, written for Triton")
    fn, args = implementation(name, side), jax.device_put(operands(name, SIZE))

    def several_calls():
        for _ in range(CALLS_PER_ROUND):
            result = fn(*args)
        return result.block_until_ready()

    device = jax.devices()[0].device_kind
    benchmark.group = f"{PORTED.get(name, name)}, {CALLS_PER_ROUND} calls on {device}"
    result = benchmark.pedantic(several_calls, rounds=30, warmup_rounds=3)
    assert_close(result, implementation(name, "xla")(*args))
