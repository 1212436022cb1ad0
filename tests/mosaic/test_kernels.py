"""The kernels that upstream can lower too give the right values in every mode, and compile."""

import itertools

import jax
import numpy as np
import pytest

import minipallas as pl
from minipallas import tpu as pltpu
from minipallas.mosaic import payload
from tests.helpers import sampled
from tests.mosaic import kernels
from tests.mosaic.harness import CHIPS, compile_for, tpu_mesh


@pytest.mark.parametrize(
    "mode, name",
    [
        *itertools.product(["mosaic"], kernels.CASES),
        *sampled(list(itertools.product(["cpu", "checked"], kernels.CASES)), 8),
    ],
)
def test_values(mode, name):
    case = kernels.CASES[name](pl, pltpu)
    kernels.assert_same(case.call(pl, interpret=mode)(*case.operands), case.expected)


@pytest.mark.compilers
@pytest.mark.parametrize("chip, name", sampled(list(itertools.product(CHIPS, kernels.CASES)), 25))
def test_compiles(chip, name):
    case = kernels.CASES[name](pl, pltpu)
    compile_for(case.call(pl), *case.operands, chip=chip)


@pytest.mark.parametrize("mode", ["mosaic", "cpu"])
@pytest.mark.parametrize("name", kernels.MESH_CASES)
def test_values_on_a_mesh(mode, name):
    case = kernels.MESH_CASES[name](pl, pltpu)
    mesh = jax.sharding.Mesh(np.array(jax.devices()[: kernels.DEVICES]), ("x",))
    actual = jax.jit(case.sharded_call(pl, mesh, interpret=mode))(*case.args)
    kernels.assert_same(actual, case.expected)


@pytest.mark.quick
@pytest.mark.compilers
@pytest.mark.parametrize("chip", ["v4", "v5e", "7x"])
@pytest.mark.parametrize("name", kernels.MESH_CASES)
def test_remote_copies_and_barriers_compile(chip, name):
    case = kernels.MESH_CASES[name](pl, pltpu)
    call = case.sharded_call(pl, tpu_mesh(chip, kernels.DEVICES))
    compile_for(call, *case.args, chip=chip, devices=kernels.DEVICES)


@pytest.mark.skipif(jax.__version_info__ < (0, 12, 2), reason="its Mosaic lacks these versions")
@pytest.mark.parametrize(
    "version, name", sampled(list(itertools.product([15, 20, 22], kernels.CASES)), 9)
)
def test_values_in_the_ir_of_an_older_libtpu(version, name, monkeypatch):
    """JAX asks for version 15 in an export, and for 20 or 22 beside a libtpu before 0.0.56."""
    encode, encoded = payload.encode, []

    def in_older_version(module, call_config, backend_config, _):
        encoded.append(encode(module, call_config, backend_config, version))
        return encoded[-1]

    monkeypatch.setattr(payload, "encode", in_older_version)
    case = kernels.CASES[name](pl, pltpu)
    call = case.call(pl, interpret="mosaic")
    kernels.assert_same(jax.jit(lambda *args: call(*args))(*case.operands), case.expected)
    assert encoded
