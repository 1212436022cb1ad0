"""Checked mode finds each thing that makes a call undefined, and leaves right kernels alone."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import minipallas as pl
from minipallas import tpu as pltpu
from minipallas import triton as plt
from tests.cpu.test_checked import DMA, PAIRS, PARALLEL, X, fault, run
from tests.triton import test_order_with_atomics as atomics

GPU = plt.CompilerParams()
ONE_PAIR = [pltpu.VMEM((2,), jnp.float32)]
IN_PLACE = dict(input_output_aliases={0: 0}, compiler_params=GPU)


def carries_scratch(x_ref, o_ref, total_ref):
    @pl.when(pl.program_id(0) == 0)
    def _():
        total_ref[...] = jnp.zeros(2)

    total_ref[...] += x_ref[...]  # fault
    o_ref[...] = total_ref[...]


def test_scratch_carried_along_a_parallel_axis():
    specs = dict(in_specs=[PAIRS], out_specs=PAIRS, scratch_shapes=ONE_PAIR)
    words = r"total_ref .* grid point \(1,\), which was written at another index of the parallel"
    fault(pl.UninitializedReadError, words, carries_scratch, compiler_params=PARALLEL, **specs)
    # A GPU's parameters make no promise about scratch.
    for params in (None, GPU):
        result = run(carries_scratch, compiler_params=params, **specs)
        assert_array_equal(result, X.reshape(4, 2).cumsum(0).ravel())


def test_scratch_carried_from_one_member_of_a_batch_to_the_next():
    def kernel(x_ref, o_ref, kept_ref):
        @pl.when(x_ref[0] == 0)
        def _():
            kept_ref[...] = x_ref[:2]

        o_ref[...] = jnp.tile(kept_ref[...], 4)

    batched = jax.vmap(lambda x: run(kernel, x, grid=(), scratch_shapes=ONE_PAIR))
    with pytest.raises(jax.errors.JaxRuntimeError, match="kept_ref is read before"):
        batched(np.stack([0 * X, X + 1])).block_until_ready()


def test_another_programs_scratch_may_be_read_and_discarded():
    def kernel(x_ref, o_ref, total_ref):
        total_ref[...] = jnp.where(pl.program_id(1) == 0, 0, total_ref[...]) + x_ref[...]
        o_ref[...] = total_ref[...]

    result = run(
        kernel,
        grid=(2, 2),
        out_shape=X[:4],
        in_specs=[pl.BlockSpec((2,), lambda i, k: 2 * i + k)],
        out_specs=pl.BlockSpec((2,), lambda i, k: i),
        scratch_shapes=ONE_PAIR,
        compiler_params=pltpu.CompilerParams(dimension_semantics=["parallel", "arbitrary"]),
    )
    assert_array_equal(result, X.reshape(2, 2, 2).sum(1).ravel())


def test_an_unused_output_carried_along_a_parallel_axis():
    specs = dict(in_specs=[PAIRS], out_specs=[PAIRS, pl.BlockSpec()], compiler_params=PARALLEL)
    first = jax.jit(lambda: run(carries_scratch, out_shape=[X, X[:2]], **specs)[0])
    with pytest.raises(jax.errors.JaxRuntimeError, match="total_ref is read before"):
        first().block_until_ready()


def reads_the_one_before(x_ref, o_ref):
    i = pl.program_id(0)
    o_ref[i] = o_ref[jnp.maximum(i - 1, 0)] + 1  # fault


def reads_it_through_an_alias(x_ref, o_ref):
    i = pl.program_id(0)
    o_ref[i] = x_ref[jnp.maximum(i - 1, 0)] + 1  # fault


def reads_the_next(x_ref, o_ref):
    o_ref[pl.program_id(0)] = x_ref[pl.program_id(0) + 1]  # fault


def swaps_one_element(x_ref, o_ref):
    old = jax.ref.swap(o_ref, 0, x_ref[7])  # fault
    o_ref[pl.program_id(0) + 1] = old


def resets_a_sum(x_ref, o_ref):
    @pl.when(pl.program_id(0) == 0)
    def _():
        o_ref[0] = 0.0

    plt.atomic_add(o_ref, 0, 1.0)  # fault


def reads_a_sum(x_ref, o_ref):
    plt.atomic_add(o_ref, 0, 1.0)  # fault
    o_ref[pl.program_id(0) + 1] = o_ref[0]


@pytest.mark.parametrize(
    "kernel, words",
    [
        (reads_the_one_before, r"reads index \[0\], which the one with index 0 on axis 0 wrote"),
        (reads_it_through_an_alias, r"x_ref: .* reads index \[0\], which the one with index 0"),
        (reads_the_next, r"writes index \[1\], which the one with index 0 on axis 0 read"),
        (swaps_one_element, r"index \[0\], .* the one with index 0"),
        (resets_a_sum, r"updates index \[0\], which the one with index 0 on axis 0 wrote"),
        (reads_a_sum, r"updates index \[0\], which the one with index 0 on axis 0 read"),
    ],
)
def test_steps_that_depend_on_each_other(kernel, words):
    fault(pl.RaceError, words, kernel, **IN_PLACE)


@pytest.mark.parametrize("body", atomics.ORDERED + atomics.PARALLEL)
def test_a_lock_covers_only_what_it_protects(body):
    def kernel(table, _, __, state, out):
        body(table, state, out)

    def call():
        options = dict(input_output_aliases={1: 0, 2: 1}, compiler_params=GPU)
        return run(kernel, table, zeros, zeros, out_shape=[zeros, zeros], grid=8, **options)[1]

    table, zeros = np.int32([0, 1, 2] * 3)[:8], np.zeros(8, np.int32)
    if body in atomics.PARALLEL:
        assert_array_equal(call(), np.bincount(table, np.arange(8), 8))
    else:
        with pytest.raises(pl.RaceError, match="race on out"):
            call()


def test_the_last_program_to_count_may_read_the_others():
    def kernel(x_ref, _, parts_ref, count_ref, total_ref):
        parts_ref[pl.program_id(0)] = x_ref[pl.program_id(0)]

        @pl.when(plt.atomic_add(count_ref, (), 1) == 7)
        def _():
            total_ref[...] = parts_ref[...].sum()

    shapes, options = [X, np.int32(0), X[0]], dict(input_output_aliases={1: 1}, compiler_params=GPU)
    assert run(kernel, X, np.int32(0), out_shape=shapes, grid=8, **options)[2] == X.sum()


@pytest.mark.parametrize("length", [2, 4])
def test_max_contiguous(length):
    def kernel(x_ref, o_ref):
        indices = jnp.arange(8) ^ 2
        o_ref[...] = x_ref[plt.max_contiguous(indices, length)]  # fault

    if length == 2:
        assert_array_equal(run(kernel, grid=()), X[np.arange(8) ^ 2])
    else:
        fault(pl.FailedCheckError, r"max_contiguous\(..., 4\) is false", kernel, grid=())


def test_an_element_that_a_mask_turns_off():
    def kernel(x_ref, o_ref):
        o_ref[...] = plt.load(x_ref, mask=jnp.arange(8) < 5)  # fault

    fault(pl.UninitializedReadError, r"index \[5\] .* which a mask turns off", kernel, grid=())


@pytest.mark.parametrize("writes", [False, True])
def test_undefined_indices(writes):
    def kernel(x_ref, o_ref, indices_ref):
        indices = jnp.clip(indices_ref[...], 0, 7)  # fault
        o_ref[...] = x_ref[...] if writes else x_ref[indices]
        if writes:
            o_ref[indices] = jnp.zeros(8)

    scratch = [pltpu.VMEM((8,), jnp.int32)]
    fault(pl.UninitializedReadError, "indices_ref", kernel, grid=(), scratch_shapes=scratch)


def test_an_index_outside_a_view():
    def kernel(x_ref, o_ref):
        o_ref[...] = jnp.full(8, x_ref.at[2:5][pl.program_id(0)])  # fault

    assert_array_equal(run(kernel, grid=3), np.full(8, X[4]))
    fault(pl.OutOfBoundsError, r"index \[3\] .* shape is \(3,\)", kernel, grid=4)


@pytest.mark.parametrize("mode", ["checked", "cpu"])
def test_a_promise_in_an_index_map(mode):
    def call(start):
        source = pl.BlockSpec((pl.Element(4),), lambda i, start: pl.multiple_of(start[0], 4))
        spec = pltpu.PrefetchScalarGridSpec(1, 1, [source], pl.BlockSpec())
        copy = pl.pallas_call(lambda _, x, o: o.set(x[...]), X[:4], grid_spec=spec, interpret=mode)
        return copy(np.int32([start]), X)

    assert_array_equal(call(4), X[4:])
    if mode == "checked":
        with pytest.raises(pl.FailedCheckError, match="the value is 3"):
            call(3)


def test_a_prefetched_scalar_carried_along_a_parallel_axis():
    def kernel(count_ref, o_ref):
        count_ref[0] += 1
        o_ref[...] = jnp.full(2, count_ref[0], np.float32)

    spec = pltpu.PrefetchScalarGridSpec(1, 4, [], pl.BlockSpec((2,), lambda i, _: i))
    call = pl.pallas_call(kernel, X, grid_spec=spec, compiler_params=PARALLEL, interpret="checked")
    with pytest.raises(pl.UninitializedReadError, match="another index of the parallel axis 0"):
        call(np.int32([0]))


def test_a_seed_carried_along_a_parallel_axis():
    def kernel(seeding_steps, x_ref, o_ref):
        pl.when(pl.program_id(0) < seeding_steps)(lambda: pltpu.prng_seed(1))
        o_ref[...] = pltpu.prng_random_bits((2,)).astype(np.float32)  # fault

    options = dict(out_specs=PAIRS, compiler_params=PARALLEL)
    assert len(np.unique(run(functools.partial(kernel, 4), **options))) == 2
    fault(pl.RaceError, r"\(1,\) draws from a seed", functools.partial(kernel, 1), **options)


def test_a_copy_in_flight_seen_through_an_alias():
    def kernel(x_ref, o_ref, pair_ref, sem):
        pair_ref[...] = jnp.ones(2)
        copy = pltpu.async_copy(pair_ref, o_ref.at[:2], sem)
        early = x_ref[0]  # fault
        copy.wait()
        o_ref[2] = early

    far = pl.BlockSpec(memory_space=pl.ANY)
    options = dict(in_specs=[far], out_specs=far, input_output_aliases={0: 0}, scratch_shapes=DMA)
    fault(pl.RaceError, "before the wait for a DMA into it", kernel, grid=(), **options)


def test_the_earlier_of_two_copies_from_one_buffer():
    def kernel(x_ref, o_ref, pair_ref, first_sem, second_sem):
        pair_ref[...] = jnp.ones(2)
        first = pltpu.async_copy(pair_ref, o_ref.at[:2], first_sem)
        pltpu.async_copy(pair_ref, o_ref.at[2:4], second_sem).wait()
        pair_ref[0] = 0.0  # fault
        first.wait()

    fault(pl.RaceError, "a DMA from it", kernel, grid=(), scratch_shapes=[*DMA, DMA[1]])


@pytest.mark.parametrize("dtype, row", [(jnp.int32, 1), (jnp.int8, 4)])
def test_a_copy_in_flight_seen_at_another_width(dtype, row):
    def kernel(row, x_ref, o_ref, rows_ref, sem):
        rows_ref[...] = jnp.zeros_like(rows_ref)
        copy = pltpu.async_copy(x_ref, rows_ref.at[2], sem)
        o_ref[...] = rows_ref.bitcast(dtype)[row].astype(np.float32)  # fault
        copy.wait()

    x = np.ones(8, np.int16)
    options = dict(grid=(), scratch_shapes=[pltpu.VMEM((4, 8), np.int16), DMA[1]])
    assert_array_equal(run(functools.partial(kernel, row - 1), x, **options), 0)
    fault(pl.RaceError, r"index \[2, 0\] is read", functools.partial(kernel, row), x, **options)


def test_a_race_through_a_wider_view():
    def kernel(x_ref, o_ref):
        o_ref.bitcast(jnp.int32)[pl.program_id(0) // 2] = jnp.full(8, pl.program_id(0))  # fault

    options = dict(out_shape=np.zeros((4, 8), np.int16), compiler_params=GPU)
    fault(pl.RaceError, r"\(1,\) writes index \[0, 0\]", kernel, **options)
