"""Refs are indexed as NumPy arrays are."""

import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from numpy.testing import assert_array_equal

import minipallas as pl
from tests.helpers import every_mode, f32, like, ramp

SEEDED = settings(max_examples=40, deadline=None, derandomize=True, database=None)
SHAPES = hnp.array_shapes(min_dims=1, max_dims=3, min_side=2, max_side=6)


def check_read_and_write(x, index, mode=True):
    expected = x[index]

    def kernel(x_ref, picked_ref, o_ref):
        picked_ref[...] = x_ref[index]
        o_ref[...] = x_ref[...]
        o_ref[index] = -x_ref[index]

    picked, written = pl.pallas_call(kernel, (like(expected), x), interpret=mode)(x)
    assert_array_equal(picked, expected)
    changed = x.copy()
    changed[index] = -expected
    assert_array_equal(written, changed)


@SEEDED
@given(st.data())
def test_basic_indices(data):
    shape = data.draw(SHAPES)
    index = data.draw(hnp.basic_indices(shape, allow_newaxis=True))
    check_read_and_write(ramp(*shape) + 1, index)


@SEEDED
@given(st.data())
def test_integer_arrays_among_slices_and_ints(data):
    shape = data.draw(SHAPES)
    array_shapes = st.sampled_from([(3,), (2, 1), (2, 3), ()])

    def term(size):
        arrays = hnp.arrays(np.int32, array_shapes, elements=st.integers(-size, size - 1))
        return st.one_of(arrays, st.slices(size), st.integers(-size, size - 1))

    check_read_and_write(ramp(*shape) + 1, tuple(data.draw(term(size)) for size in shape))


@SEEDED
@given(st.data())
def test_chains_of_views(data):
    x = view = ramp(*data.draw(SHAPES))
    chain = []
    for _ in range(data.draw(st.integers(1, 3))):
        forwards = [
            st.integers(-n, n - 1)
            | st.builds(slice, st.integers(0, n - 1), st.none(), st.integers(1, 3))
            for n in view.shape
        ]
        chain.append(data.draw(st.tuples(*forwards)))
        view = view[chain[-1]]

    def kernel(x_ref, o_ref):
        for index in chain:
            x_ref = x_ref.at[index]
        o_ref[...] = x_ref[...]

    assert_array_equal(pl.pallas_call(kernel, like(view))(x), view)


@pytest.mark.quick
@every_mode
@pytest.mark.parametrize("index", [np.s_[-1], np.s_[1:, ::2], np.s_[::-1, -3:]], ids=str)
def test_every_target_agrees(mode, index):
    check_read_and_write(ramp(4, 16, 128), index, mode)


@every_mode
def test_computed_negative_indices_wrap(mode):
    def kernel(x_ref, o_ref):
        o_ref[...] = x_ref[-1 - pl.program_id(0)]

    x = ramp(3, 8, 128)
    spec = pl.BlockSpec((None, 8, 128), lambda i: (i, 0, 0))
    assert_array_equal(
        pl.pallas_call(kernel, x, grid=3, out_specs=spec, interpret=mode)(x), x[::-1]
    )


def test_a_slice_past_the_end_is_not_moved_back_inside():
    def kernel(start_ref, x_ref, o_ref, y_ref):
        part = pl.ds(start_ref[0], 4)
        o_ref[...] = x_ref[part]
        y_ref[...] = jnp.zeros_like(y_ref)
        y_ref[part] = jnp.ones(4)

    read, written = pl.pallas_call(kernel, (f32(4), f32(6)))(np.int32([4]), ramp(6))
    assert_array_equal(read, [4, 5, np.nan, np.nan])
    assert_array_equal(written, [0, 0, 0, 0, 1, 1])


def test_reshape_and_bitcast_views_pack_rows_as_a_tpu_does():
    def kernel(x_ref, o_ref):
        o_ref[...] = x_ref.reshape(4, 128).bitcast(jnp.uint32).at[1:][...]

    x = ramp(2, 2, 128, dtype=np.uint16)
    result = pl.pallas_call(kernel, like(x[0, :1], jnp.uint32))(x)
    assert_array_equal(result[0], x[1, 0] + (x[1, 1].astype(np.uint32) << 16))


VIEWS = {
    "reshape": lambda ref: ref.reshape(16, 8, 8).at[3],
    "sliced reshape": lambda ref: ref.at[16:, 1::2].reshape(24, 2, 8).at[:, 1],
    "transpose": lambda ref: ref.T,
    "same width": lambda ref: ref.bitcast(jnp.int16),
    "wider": lambda ref: ref.bitcast(jnp.uint32),
    "narrower": lambda ref: ref.reshape(2, 32, 16).at[1].bitcast(jnp.uint8),
}


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
@pytest.mark.parametrize("index", [np.s_[3, 2], np.s_[2:5, 1:3]], ids=["one", "some"])
def test_a_small_store_through_a_view_changes_only_its_elements(view, index):
    def kernel(x_ref, direct_ref, whole_ref):
        direct_ref[...] = whole_ref[...] = x_ref[...]
        values = view(x_ref)[...]
        view(direct_ref)[index] = ~values[index]
        view(whole_ref)[...] = values.at[index].set(~values[index])

    x = ramp(64, 16, dtype=np.uint16) * 61
    direct, whole = pl.pallas_call(kernel, (x, x))(x)
    assert_array_equal(direct, whole)
    assert (direct != x).any()
