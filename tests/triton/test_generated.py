"""XLA compiles every generated kernel that the target accepts, to code that is right."""

import contextlib

import jax
import numpy as np
import pytest

from minipallas.core import errors
from tests.differential.generator import for_generated_kernels
from tests.differential.values import assert_same, strictly
from tests.helpers import sampled
from tests.triton.harness import targeting
from tests.triton.shared_memory_programs import program


def is_right_as_ptx(case):
    with jax.enable_x64(case.x64), contextlib.suppress(errors.MemoryLimitError):
        actual = strictly(case.call(interpret="ptx"))(*case.args)
        assert_same(actual, strictly(case.reference)(*case.args), case.rounds, "as PTX")


@pytest.mark.compilers
@pytest.mark.parametrize("examples", [10, pytest.param(400, marks=pytest.mark.exhaustive)])
def test_generated_kernels(examples):
    for_generated_kernels(is_right_as_ptx, examples)


@pytest.mark.compilers
@pytest.mark.parametrize(("number",), sampled([(number,) for number in range(500)], 10))
def test_threads_pass_data_without_races(number):
    case = program(number)
    with targeting("sm80" if number % 3 == 0 else "sm90"):
        np.testing.assert_array_equal(case.run("ptx"), case.expected(), case.source, strict=True)


@pytest.mark.gpu
@pytest.mark.parametrize("number", range(40))
def test_threads_pass_data_on_a_gpu(number):
    case = program(number)
    np.testing.assert_array_equal(case.run(False), case.expected(), case.source, strict=True)
