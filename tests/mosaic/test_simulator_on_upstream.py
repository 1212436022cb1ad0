"""The simulator gives the right values for IR that upstream Pallas emitted."""

import numpy as np
import pytest

import minipallas as pl
from minipallas.mosaic import simulator
from tests.mosaic import kernels


@pytest.mark.parametrize("name", kernels.CASES)
def test_upstream_kernel(name, upstream_calls):
    call, operands, expected, aliases = upstream_calls[name]
    [actual] = simulator.run(call["backend_config"], operands, [expected], aliases)
    kernels.assert_same(actual, expected)


@pytest.mark.parametrize("name", kernels.MESH_CASES)
def test_upstream_kernel_on_a_mesh(name, upstream_calls):
    call, operands, expected, _ = upstream_calls[name]
    on_each = list(zip(*operands, strict=True))
    results = simulator.run_on_mesh(call["backend_config"], on_each, [expected[0]])
    kernels.assert_same(np.stack([result for [result] in results]), expected)


@pytest.mark.parametrize("name", kernels.MENDED_CASES)
def test_what_upstream_leaves_undefined_is_noticed(name, upstream_calls):
    call, operands, expected, aliases = upstream_calls[name]
    with pytest.raises(pl.UndefinedBehaviorError):
        simulator.run(call["backend_config"], operands, [expected], aliases)
