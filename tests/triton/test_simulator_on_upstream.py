"""The simulator, and the PTX interpreter, give the right values for IR that upstream emitted."""

import pickle
import subprocess
import sys

import jax.numpy as jnp
import numpy as np
import pytest

import minipallas as pl
from minipallas.lowering.ir import ArrayType
from minipallas.tools.workbench.upstream import as_upstream_compiles
from minipallas.triton import simulator
from minipallas.triton.compilers import Request
from minipallas.triton.payload import CustomCall
from minipallas.triton.ptx.call import runner
from tests.triton import upstream_kernels

pytestmark = pytest.mark.upstream_triton


@pytest.fixture(scope="module")
def lowered(tmp_path_factory, pytestconfig):
    path = tmp_path_factory.mktemp("upstream") / "calls.pickle"
    command = [sys.executable, "-m", upstream_kernels.__name__, path]
    subprocess.run(command, check=True, timeout=300, cwd=pytestconfig.rootpath)
    return pickle.loads(path.read_bytes())


def assert_values(results, expected, tolerance=1e-5):
    for actual, wanted in zip(results, expected, strict=True):
        if jnp.issubdtype(wanted.dtype, jnp.floating) and wanted.itemsize >= 4:
            np.testing.assert_allclose(actual, wanted, tolerance, tolerance, strict=True)
        else:
            np.testing.assert_array_equal(actual, wanted, strict=True)


@pytest.mark.quick
@pytest.mark.parametrize("name", upstream_kernels.CASES)
def test_upstream_kernel(name, lowered):
    payload, args, expected, aliases = lowered[name]
    assert_values(simulator.run(payload, args, expected, aliases), expected)


@pytest.mark.compilers
@pytest.mark.parametrize("capability", [80, pytest.param(90, marks=pytest.mark.quick)])
@pytest.mark.parametrize("name", upstream_kernels.CASES)
def test_upstream_kernel_as_ptx(name, capability, lowered):
    if (name, capability) == ("float8", 80):
        pytest.skip("the compiler aborts, as this GPU has no float8")
    payload, args, expected, aliases = lowered[name]
    types = (tuple(ArrayType(x.shape, x.dtype) for x in arrays) for arrays in (args, expected))
    call = CustomCall(payload, *types, tuple(aliases.items()))
    run = runner(Request(call, as_upstream_compiles(pl.get_target(f"sm{capability}"))))
    is_tf32 = name in ("transposed_dot", "tiled_matmul")
    assert_values(run(*args), expected, 2e-2 if is_tf32 else 1e-5)
