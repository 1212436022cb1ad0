"""A slot that several DMAs share is checked once, and chooses the same memory as before."""

import jax.numpy as jnp
import numpy as np
import pytest

import minipallas as pl
from minipallas import tpu as pltpu
from tests.helpers import ramp, stages_of
from tests.mosaic.harness import HBM, SMEM, compile_for

X = ramp(3, 8, 128)


def through_slots(count, **options):
    def kernel(slot, x, o, sem):
        o[...] = jnp.zeros(o.shape)
        for page in range(3):
            pltpu.async_copy(x.at[page], o.at[slot[0], page], sem).wait()

    specs = dict(in_specs=[SMEM, HBM], scratch_shapes=[pltpu.SemaphoreType.DMA])
    return pl.pallas_call(kernel, np.zeros((count, *X.shape), X.dtype), **specs, **options)


@pytest.mark.parametrize("count", [1, 2, 3, 4])
def test_every_slot_is_right_or_out_of_bounds(count):
    call = through_slots(count, interpret="mosaic")
    for slot in range(-count, count):
        expected = np.zeros((count, *X.shape))
        expected[slot] = X
        np.testing.assert_array_equal(call(np.int32([slot]), X), expected)
    for slot in (count, 2 * count, -count - 1, -(2**31)):
        with pytest.raises(pl.MinipallasError, match="out of bounds"):
            call(np.int32([slot]), X)


def test_there_is_one_check_unless_bounds_checks_are_off():
    kernel = stages_of(through_slots(2), np.int32([0]), X)["slots"]
    assert sum(op.name == "debug_check" for op in kernel.walk()) == 1
    unchecked = through_slots(2, compiler_params=pltpu.CompilerParams(disable_bounds_checks=True))
    assert "slots" not in stages_of(unchecked, np.int32([0]), X)


@pytest.mark.quick
@pytest.mark.compilers
@pytest.mark.parametrize("chip", ["v4", "v5e", "7x"])
def test_compiles(chip):
    compile_for(through_slots(2), np.int32([0]), X, chip=chip)
