"""The generated kernels and programs have their values in native code too."""

import jax
import pytest

from tests.differential.generator import for_generated_kernels
from tests.differential.programs.cases import program
from tests.differential.test_generated_programs import ALL, compare, expected_of
from tests.differential.values import assert_same, strictly
from tests.helpers import sampled

pytestmark = pytest.mark.filterwarnings("ignore", "error:Native code was asked for")


@pytest.mark.parametrize(("number",), sampled([(number,) for number in range(ALL // 2)], 16))
def test_a_generated_program(number, machine):
    case = program(number)
    compare(case, expected_of(case), True)
    if number % 25 == 0:
        jax.clear_caches()


@pytest.mark.parametrize("examples", [15, pytest.param(500, marks=pytest.mark.exhaustive)])
def test_generated_kernels(examples, machine):
    def check(case):
        with jax.enable_x64(case.x64):
            actual = strictly(case.call(interpret=True))(*case.args)
            assert_same(actual, strictly(case.reference)(*case.args), case.rounds)

    for_generated_kernels(check, examples)
