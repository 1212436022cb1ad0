"""The simulator gives the right values for IR that upstream Pallas emitted."""

import pathlib
import pickle
import subprocess
import sys

import numpy as np
import pytest

from minipallas.mosaic import simulator
from tests.mosaic import kernels


@pytest.fixture(scope="module")
def lowered(tmp_path_factory):
    path = tmp_path_factory.mktemp("upstream") / "calls.pickle"
    command = [sys.executable, "-m", "tests.mosaic.lower_with_upstream", path]
    subprocess.run(command, check=True, timeout=300, cwd=pathlib.Path(__file__).parents[2])
    return pickle.loads(path.read_bytes())


@pytest.mark.parametrize("name", kernels.CASES)
def test_upstream_kernel(name, lowered):
    payload, operands, expected, aliases = lowered[name]
    [actual] = simulator.run(payload, operands, [expected], aliases)
    kernels.assert_same(actual, expected)


@pytest.mark.parametrize("name", kernels.MESH_CASES)
def test_upstream_kernel_on_a_mesh(name, lowered):
    payload, operands, expected, _ = lowered[name]
    results = simulator.run_on_mesh(payload, list(zip(*operands, strict=True)), [expected[0]])
    kernels.assert_same(np.stack([result for [result] in results]), expected)
