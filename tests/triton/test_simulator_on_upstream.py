"""The simulator gives the right values for IR that upstream Pallas emitted."""

import pickle
import subprocess
import sys

import jax.numpy as jnp
import numpy as np
import pytest

from minipallas.lowering.ir import ArrayType
from minipallas.triton import simulator
from minipallas.triton.payload import CustomCall
from minipallas.triton.ptx.call import runner
from tests.triton import upstream_kernels


@pytest.fixture(scope="module")
def lowered(tmp_path_factory, pytestconfig):
    path = tmp_path_factory.mktemp("upstream") / "calls.pickle"
    command = [sys.executable, "-m", upstream_kernels.__name__, path]
    subprocess.run(command, check=True, timeout=300, cwd=pytestconfig.rootpath)
    return pickle.loads(path.read_bytes())


@pytest.mark.quick
@pytest.mark.parametrize("name", upstream_kernels.CASES)
def test_upstream_kernel(name, lowered):
    payload, args, expected, aliases = lowered[name]
    for actual, wanted in zip(
        simulator.run(payload, args, expected, aliases), expected, strict=True
    ):
        if jnp.issubdtype(wanted.dtype, jnp.floating) and wanted.itemsize >= 4:
            np.testing.assert_allclose(actual, wanted, rtol=1e-5, atol=1e-5, strict=True)
        else:
            np.testing.assert_array_equal(actual, wanted, strict=True)


@pytest.mark.compilers
@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize("name", upstream_kernels.CASES)
def test_upstream_kernel_as_ptx(name, capability, lowered):
    payload, args, expected, aliases = lowered[name]
    types = (tuple(ArrayType(x.shape, x.dtype) for x in arrays) for arrays in (args, expected))
    call = CustomCall(payload, *types, tuple(aliases.items()))
    for actual, wanted in zip(runner(call, capability, "a GPU")(*args), expected, strict=True):
        if jnp.issubdtype(wanted.dtype, jnp.floating) and wanted.itemsize >= 4:
            np.testing.assert_allclose(actual, wanted, rtol=1e-5, atol=1e-5, strict=True)
        else:
            np.testing.assert_array_equal(actual, wanted, strict=True)
