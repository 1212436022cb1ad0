"""Plain JAX, the CPU target and both simulators agree, or a target refuses the kernel directly."""

import collections

import hypothesis
import jax
import pytest

from tests.differential.generator import for_generated_kernels
from tests.differential.values import REFUSALS, assert_same, strictly

# The share of kernels that a target may refuse. A TPU lacks 64-bit dtypes.
MOST_REFUSED = {True: 0, "triton": 0.05, "mosaic": 0.5}


def check(case, counts):
    counts["kernels"] += 1
    with jax.enable_x64(case.x64):
        expected = strictly(case.reference)(*case.args)
        for mode, refusals in REFUSALS.items():
            try:
                actual = strictly(case.call(interpret=mode))(*case.args)
            except refusals as error:
                assert error.remedy and len(str(error)) < 1200
                hypothesis.event(f"{mode} refused", type(error).__name__)
                counts[mode] += 1
            else:
                assert_same(actual, expected, case.rounds, f"with interpret={mode!r}")


@pytest.mark.parametrize("examples", [25, pytest.param(1500, marks=pytest.mark.exhaustive)])
def test_generated_kernels(examples):
    counts = collections.Counter()
    for_generated_kernels(lambda case: check(case, counts), examples)
    for mode, share in MOST_REFUSED.items():
        assert counts[mode] <= share * counts["kernels"], f"{mode} refuses too many: {counts}"
