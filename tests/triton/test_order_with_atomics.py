"""An atomic frees only its own memory, and what a lock protects, from the order of the steps."""

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from numpy.testing import assert_array_equal

import minipallas as pl
from minipallas import triton as plt
from tests.helpers import stages_of

STEPS = 8
pytestmark = pytest.mark.filterwarnings("ignore:.*That may be slow")


def acquire(lock):
    lax.while_loop(lambda _: plt.atomic_cas(lock, 0, 1) == 1, lambda x: x, 0)


def release(lock):
    plt.atomic_xchg(lock, (), 0)


def double(table, out):
    place = table[pl.program_id(0)]
    out[place] = 2 * out[place] + pl.program_id(0)


def add(table, out):
    out[table[pl.program_id(0)]] += pl.program_id(0)


def beside_a_counter(table, state, out):
    plt.atomic_add(state, 0, 1)
    double(table, out)


def beside_an_exchange(table, state, out):
    plt.atomic_xchg(state, 0, 1)
    double(table, out)


def beside_a_swap(table, state, out):
    plt.atomic_cas(state.at[0], 0, 1)
    double(table, out)


def before_a_lock(table, state, out):
    double(table, out)
    acquire(state.at[0])
    release(state.at[0])


def after_a_lock(table, state, out):
    acquire(state.at[0])
    release(state.at[0])
    double(table, out)


def under_a_lock_of_its_own(table, state, out):
    acquire(state.at[pl.program_id(0)])
    double(table, out)
    release(state.at[pl.program_id(0)])


def after_failing_to_take_a_lock(table, state, out):
    @pl.when(plt.atomic_cas(state.at[0], 1, 2) != 1)
    def _():
        double(table, out)
        release(state.at[0])


def histogram(table, state, out):
    plt.atomic_add(state, 0, 1)
    plt.atomic_add(out, table[pl.program_id(0)], pl.program_id(0))


def under_one_lock(table, state, out):
    acquire(state.at[0])
    add(table, out)
    release(state.at[0])


def under_the_lock_of_a_bin(table, state, out):
    lock = state.at[table[pl.program_id(0)]]
    acquire(lock)
    add(table, out)
    release(lock)


def with_a_count_beside_the_lock(table, state, out):
    acquire(state.at[0])

    @pl.when(state[1] == 0)
    def _():
        plt.atomic_xchg(state, 1, 1)

    add(table, out)
    release(state.at[0])


def trying_until_the_lock_is_free(table, state, out):
    def attempt(_):
        is_taken = plt.atomic_cas(state.at[0], 0, 1) == 1

        @pl.when(~is_taken)
        def _():
            add(table, out)
            release(state.at[0])

        return is_taken

    lax.while_loop(lambda is_taken: is_taken, attempt, True)


def swapping_until_it_holds(table, state, out):
    total = out.at[table[pl.program_id(0)]]

    def fails(_):
        old = total[...]
        return plt.atomic_cas(total, old, old + pl.program_id(0)) != old

    lax.while_loop(fails, lambda x: x, 0)


def call_of(body):
    def kernel(table, _, __, state, out):
        body(table, state, out)

    zeros = np.zeros(STEPS, np.int32)
    options = dict(grid=STEPS, input_output_aliases={1: 0, 2: 1}, interpret="triton")
    return lambda table: pl.pallas_call(kernel, [zeros, zeros], **options)(table, zeros, zeros)[1]


def is_ordered(call, table):
    return bool(stages_of(call, table, target="sm90")["order"].ordered_axes)


ORDERED = [
    beside_a_counter,
    beside_an_exchange,
    beside_a_swap,
    before_a_lock,
    after_a_lock,
    under_a_lock_of_its_own,
    after_failing_to_take_a_lock,
]
PARALLEL = [
    histogram,
    under_one_lock,
    under_the_lock_of_a_bin,
    with_a_count_beside_the_lock,
    trying_until_the_lock_is_free,
    swapping_until_it_holds,
]


@pytest.mark.parametrize("body", ORDERED + PARALLEL)
def test_random_tables(body):
    call = call_of(body)
    for table in np.random.default_rng(0).integers(0, 3, (3, STEPS), np.int32):
        expected = np.zeros(STEPS, np.int32)
        for step, place in enumerate(table):
            expected[place] = expected[place] * (2 if body in ORDERED else 1) + step
        assert_array_equal(call(table), expected)
    assert is_ordered(call, table) == (body in ORDERED)


@pytest.mark.parametrize("reserved", [1, 2])
def test_room_that_a_counter_reserves(reserved):
    """The stores of two elements are apart only if each reserves two."""

    def body(table, state, out):
        @pl.when(table[pl.program_id(0)] > 0)
        def _():
            out[pl.ds(plt.atomic_add(state, 0, reserved), 2)] = jnp.full(2, 7)

    call, table = call_of(body), np.int32([0, 1, 0, 1, 1, 0, 0, 0])
    assert_array_equal(call(table), 7 * (np.arange(STEPS) < 2 * reserved + 2))
    assert is_ordered(call, table) == (reserved == 1)


def test_an_append_of_one_element_is_parallel():
    def body(table, state, out):
        out[plt.atomic_add(state, 0, 1)] = table[pl.program_id(0)]

    call, table = call_of(body), np.arange(STEPS, dtype=np.int32)
    assert_array_equal(np.sort(call(table)), table)
    assert not is_ordered(call, table)
