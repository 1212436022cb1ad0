"""A backward pass can have blocks of its own, which `autotune` can choose."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import minipallas as pl
from minipallas.tools.check.verdicts import launches_of
from tests.helpers import f32
from tests.transforms.reverse.programs import assert_close, gradient, normal

X, GAIN = normal(64, 128), normal(1, 128)


def scaled(x, gain, *, rows=8, power=2):
    def kernel(x_ref, gain_ref, o_ref):
        o_ref[...] = x_ref[...] ** power * gain_ref[...]

    spec = pl.BlockSpec((rows, 128), lambda i: (i, 0))
    options = dict(grid=(len(x) // rows,), in_specs=[spec, pl.BlockSpec()], out_specs=spec)
    return pl.pallas_call(kernel, x, **options)(x, gain)


def steps_of(function, *args):
    profiles = pl.profile(jax.value_and_grad(lambda *xs: function(*xs).sum()), *args, target="v5e")
    return {x.kernel: x.steps for x in profiles}


@pytest.mark.quick
@pytest.mark.parametrize("around", [lambda f: f, jax.jit, jax.checkpoint, gradient])
def test_the_derivative_has_other_blocks_and_the_same_values(around):
    fn = lambda x, gain: pl.with_backward(scaled, rows=32)(x, gain, rows=16, power=3)
    assert_close(*(gradient(around(f))(X, GAIN) for f in (fn, lambda x, gain: x**3 * gain)))
    assert steps_of(fn, X, GAIN) == {"kernel": 4, "kernel_backward": 2}


@pytest.mark.quick
@pytest.mark.parametrize("by", [0, 1])
def test_it_may_close_over_tracers_and_take_static_arrays(by):
    def layer(x, gain):
        def closure(x, powers, rows=8):
            return scaled(x, gain, rows=rows, power=int(powers[0]))

        return pl.with_backward(closure, rows=32)(x, np.array([3])).sum()

    plain = lambda x, gain: (x**3 * gain).sum()
    assert_close(*(jax.grad(jax.jit(f), by)(X, GAIN) for f in (layer, plain)))


def test_without_a_derivative_there_is_one_call():
    assert len(launches_of(pl.with_backward(scaled, rows=32), (X, GAIN))) == 1


def test_a_ref_is_refused():
    with pytest.raises(pl.ArgumentError, match="jax.Ref"):
        pl.with_backward(scaled, rows=32)(jax.new_ref(jnp.asarray(X)), GAIN)


@pytest.mark.parametrize("reference", [None, lambda x, gain: x**2 * gain])
def test_autotune_searches_for_the_backward_pass_when_it_is_needed(reference, capsys):
    options = dict(target="v5e", backward={"rows": [8, 64]}, reference=reference, file=False)
    tuned = pl.autotune(scaled, {"rows": [8, 16], "power": [2]}, **options)
    np.testing.assert_allclose(tuned(X, GAIN), X**2 * GAIN, rtol=1e-5)
    assert "scaled_backward" not in capsys.readouterr().err
    assert_close(jax.jit(gradient(tuned))(X, GAIN), gradient(scaled)(X, GAIN))
    assert steps_of(tuned, X, GAIN) == {"kernel": 4, "kernel_backward": 1}
    assert tuned.backward.search(f32(64, 128), f32(1, 128), power=2).best == {"rows": 64}
