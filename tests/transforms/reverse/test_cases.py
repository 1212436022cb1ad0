"""The gradient through a call is that of a plain loop over its grid, on every target."""

import functools

import jax
import jax.numpy as jnp
import pytest

import minipallas as pl
from minipallas import tpu as pltpu
from minipallas.tools.check.verdicts import launches_of
from tests.helpers import f32, sampled
from tests.transforms.reverse.cases import CASES
from tests.transforms.reverse.programs import assert_close, gradient


@functools.cache
def expected(name):
    program = CASES[name][0]()
    return jax.jit(gradient(program.loop))(*program.floats)


def runs(*modes):
    return [(name, mode) for name in CASES for mode in modes if mode not in CASES[name][1]]


@pytest.mark.parametrize(
    ("name", "mode"), [*runs(True), *sampled(runs("mosaic", "triton", "checked"), 18)]
)
def test_gradient(name, mode):
    program = CASES[name][0]()
    call = functools.partial(program.call, mode=mode)
    assert_close(jax.jit(gradient(call))(*program.floats), expected(name))


@pytest.mark.parametrize(
    ("block", "tapes"), [(lambda i, k: 16 * i + k, 4), (lambda i, k: jnp.minimum(k, 4 * i), 1)]
)
def test_runs_share_a_tape_if_they_add_to_one_cotangent_and_so_are_in_order(block, tapes):
    def kernel(x_ref, o_ref, state_ref):
        pl.when(pl.program_id(1) == 0)(lambda: state_ref.set(jnp.zeros_like(state_ref)))
        state_ref[...] = jnp.sin(state_ref[...] + x_ref[...])
        o_ref[...] = state_ref[...]

    call = pl.pallas_call(
        kernel,
        f32(4, 256, 128),
        grid=(4, 16),
        in_specs=[pl.BlockSpec((None, 256, 128), lambda i, k: (block(i, k), 0, 0))],
        out_specs=pl.BlockSpec((None, 256, 128), lambda i, k: (i, 0, 0)),
        scratch_shapes=[pltpu.VMEM((256, 128), jnp.float32)],
    )
    backward = launches_of(gradient(call), [f32(64, 256, 128)], {})[-1]
    assert backward.outputs[-1].aval.size == tapes * 16 * 256 * 128
