"""XLA compiles every generated kernel that the target accepts."""

import contextlib

import jax
import pytest

from minipallas.core import errors
from tests.differential.generator import for_generated_kernels
from tests.triton.harness import compile_for


def compiles(case):
    with jax.enable_x64(case.x64), contextlib.suppress(errors.MemoryLimitError):
        compile_for("sm90", case.call(), *case.args)


@pytest.mark.compilers
@pytest.mark.parametrize("examples", [10, pytest.param(400, marks=pytest.mark.exhaustive)])
def test_generated_kernels_compile(examples):
    for_generated_kernels(compiles, examples)
