"""Long sums, missing semaphores, atomics and ragged dots, on both paths of the CPU."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import minipallas as pl
from minipallas import tpu as pltpu
from minipallas import triton as plgpu
from tests.helpers import elementwise, ramp


@pytest.mark.parametrize("fn", [jnp.sum, jnp.cumsum])
@pytest.mark.parametrize(("shape", "axis"), [((20000, 19), 0), ((2, 300001), 1), ((50000, 3), 0)])
def test_a_long_sum_keeps_its_digits(fn, shape, axis):
    x = np.full(shape, 0.1, np.float32)
    with pl.force_cpu_path("native"):
        result = elementwise(lambda x: fn(x, axis))(x)
    np.testing.assert_allclose(result, getattr(np, fn.__name__)(x, axis, np.float64), rtol=2e-7)


@pytest.mark.parametrize("path", ["native", "xla"])
def test_a_wait_for_a_semaphore_that_is_not_there(path):
    def kernel(which_ref, x_ref, o_ref, sems):
        pltpu.async_copy(x_ref, o_ref, sems.at[which_ref[0]]).wait()

    x = ramp(8, 128)
    call = pl.pallas_call(kernel, x, scratch_shapes=[pltpu.SemaphoreType.DMA((2,))])
    with pl.force_cpu_path(path), pytest.raises(pl.SemaphoreError, match="outside them"):
        call(np.int32([2]), x)


def test_a_ragged_dot_in_a_grid():
    def kernel(x_ref, w_ref, o_ref):
        o_ref[...] = lax.ragged_dot(x_ref[...], w_ref[...], jnp.array([3, 5]))

    x, w, rows = ramp(16, 4), ramp(2, 4, 4), pl.BlockSpec((8, 4), lambda i: (i, 0))
    call = pl.pallas_call(kernel, x, grid=(2,), in_specs=[rows, pl.BlockSpec()], out_specs=rows)
    expected = jax.vmap(lambda row, group: row @ jnp.asarray(w)[group])(
        x, np.int32(np.arange(16) % 8 >= 3)
    )
    np.testing.assert_allclose(call(x, w), expected)


@pytest.mark.parametrize("path", ["native", "xla"])
@pytest.mark.parametrize("period", [32, 5], ids=["distinct", "repeated"])
def test_an_atomic_through_an_index_array_returns_what_came_before(path, period):
    def kernel(_, total_ref, old_ref):
        lanes = jnp.arange(20)
        indices = 25 - 2 * lanes if period == 32 else lanes % period
        old_ref[...] = plgpu.atomic_add(total_ref, (indices,), lanes + 1, mask=indices >= 0)

    start = 100 * np.arange(32, dtype=np.int32)
    call = pl.pallas_call(kernel, [start, start[:20]], input_output_aliases={0: 0})
    with pl.force_cpu_path(path):
        total, old = call(start)
    expected = start.copy()
    for lane in range(13 if period == 32 else 20):
        index = 25 - 2 * lane if period == 32 else lane % period
        assert old[lane] == expected[index]
        expected[index] += lane + 1
    np.testing.assert_array_equal(total, expected)


@pytest.mark.parametrize("path", ["native", "xla"])
def test_zero_over_zero_is_the_same_in_every_expression(path):
    def count_trips(i):
        first = lax.div(0, i)
        last = first + lax.rem(lax.div(i * 1664525 + 1000, 3), 4)
        return lax.fori_loop(first, last, lambda n, total: total * 10 + n + 2, 0)

    with pl.force_cpu_path(path):
        assert elementwise(count_trips)(np.int32(0)) == 1
