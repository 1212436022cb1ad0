"""A remedy that offers a block is followed. The kernel must then be accepted, and right."""

import ast
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import minipallas as pl
from tests.helpers import through_a_view, windows

MODES = {"v4": "mosaic", "v5e": "mosaic", "sm90": "triton"}
OFFER = re.compile(r"(?:block shape is|These fit:) (\([\d, ]+\))")


def doubled(x, block):
    """A TPU would serve these blocks, if the kernel made no view of a window."""
    grid, kernel = tuple(map(pl.cdiv, x.shape, block)), lambda x, o: o.set(through_a_view(x) * 2)
    tiles = pl.BlockSpec(block, lambda *steps: steps)
    return pl.pallas_call(kernel, x, grid=grid, in_specs=[windows(block)], out_specs=tiles)(x)


def doubled_upside_down(x, block):
    """A GPU cannot tile a value that is reversed along every axis."""

    def kernel(x_ref, o_ref):
        o_ref[...] = jnp.flip(jnp.flip(x_ref[...]) @ (2 * jnp.eye(block[1])))

    spec, grid = pl.BlockSpec(block, lambda *steps: steps), tuple(map(pl.cdiv, x.shape, block))
    return pl.pallas_call(kernel, x, grid=grid, in_specs=[spec], out_specs=spec)(x)


def doubled_by_a_gradient(x, block):
    return jax.vjp(lambda x: doubled_upside_down(x, block), x)[1](x)[0]


def offered_block(fn, x, target):
    problem, *_ = pl.check(fn, x, targets=target).problems
    return ast.literal_eval(OFFER.search(str(problem))[1])


def assert_accepted_and_right(fn, x, target, expected):
    report = pl.check(fn, x, targets=target)
    assert report, str(report)
    with pl.force_interpret(MODES[target]):
        assert_array_equal(fn(x), expected)


def small_integers(shape, dtype=np.float32):
    return np.random.default_rng(0).integers(-9, 9, shape).astype(dtype)


@pytest.mark.parametrize(
    "fn, shape, dtype, block, target",
    [
        (doubled, (32, 256), np.float32, (4, 64), "v5e"),
        (doubled, (64, 512), jnp.bfloat16, (12, 200), "v5e"),
        (doubled, (3, 20, 130), np.int32, (1, 5, 100), "v4"),
        (doubled_upside_down, (1024, 1024), np.float32, (512, 512), "sm90"),
        (doubled_by_a_gradient, (1024, 1024), np.float32, (512, 512), "sm90"),
    ],
)
def test_an_offered_block(fn, shape, dtype, block, target):
    x = small_integers(shape, dtype)
    better = offered_block(lambda x: fn(x, block), x, target)
    assert_accepted_and_right(lambda x: fn(x, better), x, target, 2 * x)


def test_an_offered_window_still_holds_its_halo():
    def differences(x, window):
        kernel = lambda x_ref, o_ref: o_ref.set(through_a_view(x_ref)[2:34] - x_ref[:32])
        wide = pl.BlockSpec(tuple(map(pl.Element, window)), lambda i: (32 * i, 0))
        specs = dict(in_specs=[wide], out_specs=pl.BlockSpec((32, 128), lambda i: (i, 0)))
        return pl.pallas_call(kernel, x[:64], grid=(2,), **specs)(x)

    x = small_integers((72, 128))
    better = offered_block(lambda x: differences(x, (34, 128)), x, "v5e")
    assert_accepted_and_right(lambda x: differences(x, better), x, "v5e", x[2:66] - x[:64])
