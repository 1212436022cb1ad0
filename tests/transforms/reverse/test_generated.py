"""Generated kernels have the derivatives of a plain loop over their grid."""

import functools

import jax
import jax.numpy as jnp
import pytest

import minipallas as pl
from tests.transforms.reverse.generator import Generator
from tests.transforms.reverse.programs import assert_close, gradient

QUICKLY = {"xla_backend_optimization_level": 0}


def seeds(first, sampled, count):
    slow = pytest.mark.exhaustive
    return [pytest.param(first + n, marks=() if n < sampled else slow) for n in range(count)]


def tangent(function):
    return lambda *floats: jax.jvp(function, floats, tuple(map(jnp.cos, floats)))[1]


def forward_over_reverse(function):
    return tangent(gradient(function))


def reverse_over_reverse(function):
    return gradient(gradient(function))


def compare(derivative, seed, on_a_chip=False):
    generator = Generator(seed)
    program = generator.program()
    if derivative is tangent and generator.has_backward_rule:
        derivative = gradient

    def run(function):
        return jax.jit(derivative(function), compiler_options=QUICKLY)(*program.floats)

    wanted = run(program.loop)
    with pl.force_cpu_path(["native", "xla"][seed // 2 % 2]):
        assert_close(run(program.call), wanted, 1e-3)
    chip, target = [("mosaic", "tpu"), ("triton", "triton")][seed % 2]
    if on_a_chip and pl.check(program.call, *program.floats, targets=[target]):
        assert_close(run(functools.partial(program.call, mode=chip)), wanted, 1e-3)


@pytest.mark.parametrize("seed", seeds(0, 4, 300))
def test_gradient(seed):
    compare(gradient, seed, on_a_chip=True)


@pytest.mark.parametrize("seed", seeds(1000, 2, 100))
def test_tangent(seed):
    compare(tangent, seed)


@pytest.mark.parametrize("seed", seeds(2000, 1, 50))
@pytest.mark.parametrize("derivative", [forward_over_reverse, reverse_over_reverse])
def test_second_derivative(derivative, seed):
    compare(derivative, seed)
