"""libtpu compiles each kernel of the differential tests, unless minipallas refuses it first."""

import collections

import hypothesis
import jax
import pytest
from hypothesis import strategies as st

import minipallas as pl
from tests.differential.generator import kernels
from tests.mosaic.harness import CHIPS, EMULATING, compile_for

REFUSALS = (pl.UnsupportedDtypeError, pl.TilingError, pl.MemoryLimitError)


@pytest.mark.compilers
@pytest.mark.parametrize("examples", [15, pytest.param(1400, marks=pytest.mark.exhaustive)])
def test_generated_kernels(examples):
    outcomes, failures = collections.Counter(), []

    @hypothesis.seed(examples)
    @hypothesis.settings(
        max_examples=examples,
        deadline=None,
        database=None,
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(kernels(), st.sampled_from(CHIPS))
    def attempt(case, chip):
        try:
            with jax.enable_x64(case.x64):
                compile_for(case.call(compiler_params=EMULATING), *case.args, chip=chip)
            outcomes["compiled"] += 1
        except REFUSALS as error:
            outcomes[type(error).__name__] += 1
        except Exception as error:
            failures.append(f"{chip} {case}: {str(error)[:400]}")

    attempt()
    print(dict(outcomes))
    assert not failures, "\n".join(failures)
    assert outcomes["compiled"] > examples // 2
