"""Checked mode names each fault with its line, ref, grid point and index, and cries no wolf."""

import linecache

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import minipallas as pl
from minipallas import tpu as pltpu
from minipallas import triton as plt
from tests.helpers import f32, like, ramp

X = ramp(8)
PAIRS = pl.BlockSpec((2,), lambda i: i)
PARALLEL = pltpu.CompilerParams(dimension_semantics=["parallel"])
DMA = [pltpu.VMEM((2,), jnp.float32), pltpu.SemaphoreType.DMA]


def run(kernel, *args, mode="checked", out_shape=X, grid=4, **options):
    return pl.pallas_call(kernel, out_shape, grid=grid, interpret=mode, **options)(*args or [X])


def fault(error, words, kernel, *args, **options):
    """Runs a kernel whose faulty line is marked, and checks the error."""
    with pytest.raises(error, match=words) as caught:
        run(kernel, *args, **options)
    place = caught.value.location
    assert "# fault" in linecache.getline(place.file, place.line)


@pytest.mark.quick
def test_a_slice_out_of_bounds():
    def kernel(x_ref, o_ref):
        o_ref[...] = x_ref[pl.ds(pl.program_id(0) * 2 + 1, 2)]  # fault

    words = r"index \[8\] is out of bounds for x_ref.* at grid point \(3,\)"
    fault(pl.OutOfBoundsError, words, kernel, out_specs=PAIRS)


def test_a_gather_or_a_scatter_out_of_bounds():
    def gather(x_ref, o_ref):
        o_ref[...] = x_ref[jnp.arange(2) * 7 + pl.program_id(0)]  # fault

    def scatter(x_ref, o_ref):
        o_ref[jnp.arange(2) * 7 + pl.program_id(0)] = x_ref[:2]  # fault

    fault(pl.OutOfBoundsError, r"\[8\] .* x_ref.* point \(1,\)", gather, out_specs=PAIRS)
    fault(pl.OutOfBoundsError, r"\[8\] .* o_ref.* point \(1,\)", scatter)


def test_a_block_index_out_of_bounds():
    def kernel(order_ref, x_ref, o_ref):
        o_ref[...] = x_ref[...]

    picked = pl.BlockSpec((2,), lambda i, order: order[i])  # fault
    spec = pltpu.PrefetchScalarGridSpec(1, 4, [picked], pl.BlockSpec((2,), lambda i, _: i))
    words = r"block index 4 at grid point \(2,\) is out of bounds for x_ref"
    fault(pl.OutOfBoundsError, words, kernel, np.int32([0, 3, 4, 1]), X, grid=(), grid_spec=spec)


def test_a_dma_out_of_bounds():
    def kernel(x_ref, o_ref, buffer, sem):
        pltpu.async_copy(x_ref.at[pl.ds(pl.program_id(0) * 3, 2)], buffer, sem).wait()  # fault
        o_ref[...] = buffer[...]

    words = r"a DMA at index \[9\] .* x_ref"
    fault(pl.OutOfBoundsError, words, kernel, out_specs=PAIRS, scratch_shapes=DMA)


def test_masked_accesses_may_leave_the_array():
    def kernel(x_ref, o_ref):
        lanes = pl.program_id(0) * 3 + jnp.arange(3)
        plt.store(o_ref.at[lanes], plt.load(x_ref.at[lanes], mask=lanes < 8), mask=lanes < 8)

    assert_array_equal(run(kernel, compiler_params=plt.CompilerParams()), X)


@pytest.mark.parametrize("dtype", [np.float32, np.int32])
def test_an_accumulator_that_is_initialised_too_late(dtype):
    def kernel(x_ref, o_ref, total):
        pl.when(pl.program_id(0) == 1)(lambda: total.set(x_ref[...]))
        total[...] += x_ref[...]  # fault
        o_ref[...] = total[...]

    x = X.astype(dtype)
    options = {"in_specs": [PAIRS], "out_specs": PAIRS, "scratch_shapes": [like(x[:2])]}
    words = r"total is read before it is written.* reaches o_ref.*index \[0\].*point \(0,\)"
    fault(pl.UninitializedReadError, words, kernel, x, out_shape=x, **options)


def test_an_output_that_is_read_before_it_is_written():
    def kernel(x_ref, o_ref):
        o_ref[...] = jax.lax.fori_loop(0, 2, lambda _, y: y + x_ref[:2], o_ref[...])  # fault

    fault(pl.UninitializedReadError, "o_ref is read before", kernel, out_specs=PAIRS)


def test_padding_counts_only_if_it_reaches_an_output():
    def kernel(x_ref, o_ref, *, masks):
        x = x_ref[...]  # fault
        inside = pl.program_id(0) * 3 + jnp.arange(3) < 8
        o_ref[...] = x - jnp.sum(jnp.where(inside, x, 0) if masks else x)

    spec = pl.BlockSpec((3,), lambda i: i)
    options = {"grid": 3, "in_specs": [spec], "out_specs": spec}
    result = run(lambda *refs: kernel(*refs, masks=True), **options)
    assert_array_equal(result, X - np.repeat([3, 12, 13], 3)[:8])
    fault(pl.UninitializedReadError, "x_ref", lambda *refs: kernel(*refs, masks=False), **options)


def test_an_unwritten_value_that_is_discarded_is_no_fault():
    def kernel(x_ref, o_ref, total):
        total[...] = jnp.where(pl.program_id(0) == 0, 0, total[...]) + x_ref[...]
        o_ref[...] = total[...]

    result = run(kernel, in_specs=[PAIRS], out_specs=PAIRS, scratch_shapes=[f32(2)])
    assert_array_equal(result, X.reshape(4, 2).cumsum(0).ravel())


def overlapping(x_ref, o_ref):
    o_ref[pl.ds(pl.program_id(0), 2)] = x_ref[:2]  # fault


@pytest.mark.parametrize("params", [plt.CompilerParams(), PARALLEL], ids=["triton", "tpu"])
def test_parallel_programs_that_write_one_element(params):
    words = r"o_ref: the program at grid point \(1,\) writes index \[1\].* index 0 on axis 0"
    fault(pl.RaceError, words, overlapping, compiler_params=params)


def test_sequential_axes_and_atomics_may_share_elements():
    def atomic(x_ref, o_ref):
        plt.atomic_add(o_ref, pl.ds(pl.program_id(0), 2), jnp.ones(2))

    params = pltpu.CompilerParams(dimension_semantics=["arbitrary"])
    assert_array_equal(run(overlapping, compiler_params=params)[:5], [0, 0, 0, 0, 1])
    result = run(atomic, compiler_params=plt.CompilerParams(), input_output_aliases={0: 0})
    assert_array_equal(result - X, [1, 2, 2, 2, 1, 0, 0, 0])


def test_an_output_that_serves_as_scratch_and_is_discarded_may_be_shared():
    def kernel(x_ref, o_ref, spare_ref):
        spare_ref[...] = x_ref[...]
        o_ref[...] = spare_ref[...]

    options = {"in_specs": [PAIRS], "out_specs": [PAIRS, None], "compiler_params": PARALLEL}
    call = lambda x: run(kernel, x, out_shape=(X, X[:2]), **options)
    assert_array_equal(jax.jit(lambda x: call(x)[0])(X), X)
    with pytest.raises(pl.RaceError, match="spare_ref"):
        call(X)


def test_a_buffer_used_before_its_wait():
    def early_read(x_ref, o_ref, buffer, sem):
        copy = pltpu.async_copy(x_ref.at[:2], buffer, sem)
        o_ref[...] = buffer[...]  # fault
        copy.wait()

    def early_write(x_ref, o_ref, buffer, sem):
        buffer[...] = x_ref[:2]
        copy = pltpu.async_copy(buffer, o_ref, sem)
        buffer[1] = 0.0  # fault
        copy.wait()

    options = {"out_specs": PAIRS, "scratch_shapes": DMA}
    fault(pl.RaceError, r"buffer: index \[0\] is read .* a DMA into it", early_read, **options)
    fault(pl.RaceError, r"buffer: index \[1\] is written .* a DMA from it", early_write, **options)


def test_double_buffering_is_no_fault():
    def kernel(x_ref, o_ref, buffers, sems):
        def copy(i):
            return pltpu.make_async_copy(
                x_ref.at[pl.ds(2 * i, 2)], buffers.at[i % 2], sems.at[i % 2]
            )

        i = pl.program_id(0)
        pl.when(i == 0)(copy(0).start)
        pl.when(i < 3)(lambda: copy(i + 1).start())
        copy(i).wait()
        o_ref[...] = buffers[i % 2]

    scratch = [pltpu.VMEM((2, 2), jnp.float32), pltpu.SemaphoreType.DMA((2,))]
    assert_array_equal(run(kernel, out_specs=PAIRS, scratch_shapes=scratch), X)


def test_a_semaphore_left_over_and_a_wait_that_never_ends():
    def signals(x_ref, o_ref, sem):
        pl.semaphore_signal(sem, 2)
        pl.semaphore_wait(sem)

    def waits(x_ref, o_ref, sem):
        pl.semaphore_wait(sem)  # fault

    scratch = [pltpu.SemaphoreType.REGULAR]
    with pytest.raises(pl.SemaphoreError, match="sem is 4 when the kernel ends"):
        run(signals, scratch_shapes=scratch)
    for mode in (True, "checked"):
        fault(pl.SemaphoreError, "can never end", waits, scratch_shapes=scratch, mode=mode)


def test_false_promises():
    def misaligned(x_ref, o_ref):
        o_ref[...] = x_ref[pl.ds(pl.multiple_of(pl.program_id(0) * 2, 4), 2)]  # fault

    def untrue(x_ref, o_ref):
        pl.debug_check(x_ref[pl.program_id(0)] < 2, "x is small")  # fault

    fault(pl.FailedCheckError, r"value is 2 at grid point \(1,\)", misaligned, out_specs=PAIRS)
    fault(pl.FailedCheckError, r"x is small, at grid point \(2,\)", untrue)
    assert_array_equal(run(misaligned, out_specs=PAIRS, mode=True), X)
    with pl.enable_debug_checks():
        fault(pl.FailedCheckError, "x is small", untrue, mode=True)


def test_under_jit_a_fault_arrives_with_its_whole_message():
    with pytest.raises(jax.errors.JaxRuntimeError, match=r"(?s)RaceError: race on o_ref.*# fault"):
        jax.block_until_ready(jax.jit(lambda x: run(overlapping, x, compiler_params=PARALLEL))(X))
