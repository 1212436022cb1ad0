"""The kernels that test the TPU target, and those that JAX ships for a TPU, are right on a GPU."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import minipallas as pl
from minipallas import tpu as pltpu
from tests.mosaic import kernels
from tests.mosaic import test_shipped_kernels as shipped
from tests.triton.harness import compile_for, reference

MODES = {"simulated": "triton", "compiled": "ptx", "gpu": False}
SMALL = {**kernels.CASES, **kernels.MENDED_CASES}
# With 256 keys to a block and heads of 192, these need more shared memory than an H100 has.
TOO_LARGE = ("grad_splash_attention", "vmap_grad_splash_attention")


@pytest.mark.parametrize("name", SMALL)
@pytest.mark.parametrize(
    "run",
    [
        "simulated",
        pytest.param("compiled", marks=[pytest.mark.compilers, pytest.mark.exhaustive]),
        pytest.param("gpu", marks=pytest.mark.gpu),
    ],
    indirect=True,
)
def test_small_kernels(run, name):
    case = SMALL[name](pl, pltpu)
    kernels.assert_same(run(functools.partial(case.call, pl), *case.operands), case.expected)


def check_shipped(run, name, dtype):
    kernel, plain, args = shipped.BUILDERS[name](jnp.dtype(dtype))
    with pl.force_interpret(MODES[run.mode]):
        actual = jax.jit(lambda *args: kernel(*args))(*args)
    exact = 1e-4 if run.mode == "simulated" else 4e-3  # The simulator does not round to TF32.
    tolerance = exact if dtype == "float32" and "paged" not in name else 4e-2
    for result, wanted in zip(*map(jax.tree.leaves, (actual, reference(plain, *args)))):
        result, wanted = np.asarray(result, np.float32), np.asarray(wanted, np.float32)
        np.testing.assert_allclose(result, wanted, atol=tolerance * np.abs(wanted).max())


@pytest.mark.parametrize("name", ["matmul", "flash_attention"])
def test_shipped_matmul_and_attention(run, name):
    check_shipped(run, name, "bfloat16")


@pytest.mark.exhaustive
@pytest.mark.parametrize("name, dtype", shipped.CASES)
def test_every_shipped_kernel(run, name, dtype):
    if name in TOO_LARGE and run.mode != "simulated":
        pytest.skip("its blocks do not fit in shared memory")
    check_shipped(run, name, dtype)


@pytest.mark.compilers
@pytest.mark.exhaustive
@pytest.mark.parametrize("name, dtype", [x for x in shipped.CASES if x[0] not in TOO_LARGE])
def test_shipped_kernels_compile(name, dtype):
    kernel, _, args = shipped.BUILDERS[name](jnp.dtype(dtype))
    compile_for("sm90", kernel, *args)
