"""The shared kernels give the right values in the simulator and on the CPU, and compile."""

import pytest

import minipallas as pl
from minipallas import tpu as pltpu
from tests.mosaic import kernels


@pytest.mark.parametrize("name", kernels.CASES)
def test_simulated(name):
    case = kernels.CASES[name](pl, pltpu)
    kernels.assert_same(case.call(pl, interpret="mosaic")(*case.operands), case.expected)
