"""Plain JAX, the CPU target and both simulators agree, or a target refuses the kernel directly."""

import hypothesis
import jax
import pytest

from minipallas.core import errors
from tests.differential.generator import for_generated_kernels
from tests.differential.values import assert_same, strictly

# Only a target's own limits may refuse a valid kernel; a fault in a rule or a simulator may not.
REFUSALS = {
    True: (),
    "triton": (errors.MemoryLimitError,),
    "mosaic": (
        errors.UnsupportedDtypeError,
        errors.UnsupportedOpError,
        errors.TilingError,
        errors.MemoryLimitError,
    ),
}


def check(case):
    with jax.enable_x64(case.x64):
        expected = strictly(case.reference)(*case.args)
        for mode, refusals in REFUSALS.items():
            try:
                actual = strictly(case.call(interpret=mode))(*case.args)
            except refusals as error:
                assert error.remedy and len(str(error)) < 1200
                hypothesis.event(f"{mode} refused", type(error).__name__)
            else:
                assert_same(actual, expected, case.rounds, f"with interpret={mode!r}")


@pytest.mark.parametrize("examples", [25, pytest.param(1500, marks=pytest.mark.exhaustive)])
def test_generated_kernels(examples):
    for_generated_kernels(check, examples)
