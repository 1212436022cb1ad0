"""The gradient through a call is that of a plain loop over its grid, on every target."""

import functools

import jax
import pytest

from tests.helpers import sampled
from tests.transforms.reverse.cases import CASES
from tests.transforms.reverse.programs import assert_close, gradient


@functools.cache
def expected(name):
    program = CASES[name][0]()
    return jax.jit(gradient(program.loop))(*program.floats)


def runs(*modes):
    return [(name, mode) for name in CASES for mode in modes if mode not in CASES[name][1]]


@pytest.mark.parametrize(
    ("name", "mode"), [*runs(True), *sampled(runs("mosaic", "triton", "checked"), 36)]
)
def test_gradient(name, mode):
    program = CASES[name][0]()
    call = functools.partial(program.call, mode=mode)
    assert_close(jax.jit(gradient(call))(*program.floats), expected(name))
