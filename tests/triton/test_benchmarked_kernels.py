"""The GPU benchmark's kernels are right, which can be known with no GPU."""

import functools

import pytest

import minipallas as pl
from benchmarks.gpu_kernels import WORKLOADS, assert_close, operands
from benchmarks.ported_code import instructions
from minipallas import triton as plt
from tests.triton.harness import reference


@pytest.mark.parametrize("name", WORKLOADS)
def test_values(run, name):
    kernel, plain, _, _ = WORKLOADS[name]
    args = operands(name, 128)
    actual = run(lambda interpret: functools.partial(kernel, pl, plt, interpret=interpret), *args)
    assert_close(actual, reference(plain, *args))


@pytest.mark.compilers
@pytest.mark.exhaustive
def test_a_ported_matmul_is_about_as_long_as_one_for_triton():
    assert instructions("ported matmul") <= 1.15 * instructions("matmul")
