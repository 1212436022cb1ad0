"""Generated kernels have the gradient of a plain loop over their grid."""

import functools

import jax
import pytest

import minipallas as pl
from tests.transforms.reverse.generator import Generator
from tests.transforms.reverse.programs import assert_close, gradient

SEEDS = [pytest.param(n, marks=() if n < 4 else pytest.mark.exhaustive) for n in range(300)]


@pytest.mark.parametrize("seed", SEEDS)
def test_gradient(seed):
    program = Generator(seed).program()
    wanted = jax.jit(gradient(program.loop))(*program.floats)

    def run(mode):
        return jax.jit(gradient(functools.partial(program.call, mode=mode)))(*program.floats)

    with pl.force_cpu_path(["native", "xla"][seed // 2 % 2]):
        assert_close(run(True), wanted, 1e-3)
    chip, target = [("mosaic", "tpu"), ("triton", "triton")][seed % 2]
    if pl.check(program.call, *program.floats, targets=[target]):
        assert_close(run(chip), wanted, 1e-3)
