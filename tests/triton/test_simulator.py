"""What a GPU leaves undefined is an error, at the user's line, in the simulator."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import minipallas as pl
from minipallas import triton as plt
from minipallas.core import errors
from tests.helpers import like

X = np.arange(8, dtype=np.float32)


def reads_past_the_end(x, out):
    out[...] = x[pl.ds(x[1].astype(int), 8)]  # <-


def uses_a_masked_off_element(x, out):
    value = plt.load(x, mask=jnp.arange(8) < 5)  # <-
    out[...] = value * 2


def branches_on_a_masked_off_element(x, out):
    value = plt.load(x, mask=jnp.arange(8) < 5)  # <-
    pl.when(value.sum() > 0)(lambda: out.set(x[...]))


def reads_fresh_memory(x, out):
    old = out[...]  # <-
    out[...] = jnp.maximum(old, x[...])


def races(x, out):
    out[x[pl.program_id(0)].astype(int) // 8] = x[pl.program_id(0)]  # <-


def never_releases_a_lock(x, out):
    out[0] = 1.0
    jax.lax.while_loop(lambda _: plt.atomic_cas(out.at[0], 0, 1) == 1, lambda _: 0, 0)  # <-


@pytest.mark.parametrize(
    ("kernel", "grid", "words"),
    [
        (reads_past_the_end, (), "load is out of bounds: element 8 of input 0"),
        (uses_a_masked_off_element, (), "output 0 depends on a masked-off element"),
        (branches_on_a_masked_off_element, (), "a branch on line .* masked-off"),
        (reads_fresh_memory, (), "never written"),
        (never_releases_a_lock, (), "waits for a change to output 0"),
        (races, (2,), "race"),
    ],
)
def test_undefined_behaviour(kernel, grid, words):
    with pytest.raises(errors.UndefinedBehaviorError, match=words) as info:
        pl.pallas_call(
            kernel, like(X), grid=grid, interpret="triton", compiler_params=plt.CompilerParams()
        )(X)
    assert info.value.location.text.endswith("# <-")


def test_undefined_values_that_go_unused_are_harmless():
    def kernel(x, out):
        mask = jnp.arange(8) < 5
        out[:6] = jnp.where(mask, plt.load(x, mask=mask), -1)[:6]

    result = jax.jit(pl.pallas_call(kernel, like(X), interpret="triton"))(X)
    np.testing.assert_array_equal(result, [0, 1, 2, 3, 4, -1, np.nan, np.nan])
