"""Every generated kernel that the target accepts compiles, to code that is right."""

import jax
import numpy as np
import pytest

from minipallas.core import errors
from minipallas.triton.compilers import SHARED_MEMORY
from tests.differential.generator import for_generated_kernels
from tests.differential.values import assert_same, strictly
from tests.helpers import sampled
from tests.triton.harness import targeting
from tests.triton.shared_memory_programs import program

CHIPS = ["sm80", "sm90", "sm90", "sm120", "sm90", "sm75"]


def is_right_as_ptx(case):
    with jax.enable_x64(case.x64):
        try:
            actual = strictly(case.call(interpret="ptx"))(*case.args)
        except errors.MemoryLimitError as refusal:
            assert refusal.memory != SHARED_MEMORY, "the target left this refusal to the compiler"
            return
        assert_same(actual, strictly(case.reference)(*case.args), case.rounds, "as PTX")


@pytest.mark.compilers
@pytest.mark.parametrize("examples", [10, pytest.param(400, marks=pytest.mark.exhaustive)])
def test_generated_kernels(examples):
    for_generated_kernels(is_right_as_ptx, examples)


@pytest.mark.compilers
@pytest.mark.parametrize(("number",), sampled([(number,) for number in range(500)], 10))
def test_threads_pass_data_without_races(number):
    case = program(number)
    with targeting(CHIPS[number % len(CHIPS)]):
        np.testing.assert_array_equal(case.run("ptx"), case.expected(), case.source, strict=True)


@pytest.mark.gpu
@pytest.mark.parametrize("number", range(40))
def test_threads_pass_data_on_a_gpu(number):
    case = program(number)
    np.testing.assert_array_equal(case.run(False), case.expected(), case.source, strict=True)
