"""Accesses through chains of views, against NumPy's own views of an array of addresses."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from numpy.testing import assert_allclose, assert_array_equal

import minipallas as pl
from minipallas import triton as plt

ROWS = np.int32([0, 0, 1, 1, 5, 7, 3, 3])
X = np.arange(20 * 16, dtype=np.float32).reshape(20, 16)
ADDRESSES = np.arange(X.size).reshape(X.shape)


def index(x, *parts):
    return np.asarray(x[parts]) if isinstance(x, np.ndarray) else x.at[parts]


CHAINS = {
    "reshaped": lambda x, rows: index(x, rows).reshape(16, 8),
    "transposed": lambda x, rows: index(x, rows).T,
    "columns": lambda x, rows: index(x, slice(2, 6), rows).reshape(2, 16),
    "a part": lambda x, rows: index(index(x, rows).reshape(16, 8), slice(0, 3)),
    "deep": lambda x, rows: index(index(x.reshape(40, 8), rows).T, slice(1, 5)).reshape(8, 4).T,
    "of one element": lambda x, rows: index(index(x, 1, 2).reshape(1), rows * 0).reshape(2, 4),
    "twice": lambda x, rows: index(index(x, rows).reshape(16, 8), rows).T,
}
chains = pytest.mark.parametrize("chain", CHAINS.values(), ids=CHAINS)


def weights(places):
    return np.random.default_rng(0).integers(1, 99, places.shape).astype(np.float32)


def summed(places, terms):
    return np.bincount(places.ravel(), terms.ravel(), X.size).reshape(X.shape)


@chains
def test_a_load_and_its_gradient_count_every_repeat(chain):
    def kernel(x_ref, rows_ref, o_ref):
        o_ref[...] = chain(x_ref, rows_ref[...])[...]

    places = chain(ADDRESSES, ROWS)
    call = pl.pallas_call(kernel, weights(places))
    value, pullback = jax.vjp(lambda x: call(x, ROWS), X)
    assert_array_equal(value, places)
    assert_array_equal(pullback(weights(places))[0], summed(places, weights(places)))


@chains
def test_an_atomic_adds_every_repeat(chain):
    def kernel(terms_ref, rows_ref, o_ref):
        o_ref[...] = jnp.zeros_like(o_ref)
        plt.atomic_add(chain(o_ref, rows_ref[...]), ..., terms_ref[...])

    places = chain(ADDRESSES, ROWS)
    got = pl.pallas_call(kernel, X)(weights(places), ROWS)
    assert_array_equal(got, summed(places, weights(places)))


@chains
def test_a_store_is_not_undone_by_a_repeat_that_it_leaves_alone(chain):
    def kernel(rows_ref, o_ref):
        o_ref[...] = jnp.zeros_like(o_ref)
        view = chain(o_ref, rows_ref[...])
        view[0] = jnp.ones(view.shape[1:])

    written = np.isin(ADDRESSES, chain(ADDRESSES, ROWS)[0])
    assert_array_equal(pl.pallas_call(kernel, X)(ROWS), written)


def test_an_atomic_through_a_gather_and_a_bitcast():
    def adding(dtype):
        def kernel(rows_ref, o_ref):
            o_ref[...] = jnp.zeros_like(o_ref)
            view = o_ref.at[rows_ref[...]].bitcast(dtype)
            plt.atomic_add(view, ..., jnp.ones(view.shape, dtype))

        return pl.pallas_call(kernel, ADDRESSES.astype(np.uint32))(ROWS)

    assert_array_equal(adding(jnp.int32)[:, 0], np.bincount(ROWS, minlength=20))
    with pytest.raises(pl.UnsupportedKernelError, match="another width"):
        adding(jnp.int16)


def test_a_sum_through_a_narrower_bitcast_and_then_a_gather():
    def kernel(rows_ref, o_ref):
        o_ref[...] = jnp.zeros_like(o_ref)
        view = o_ref.bitcast(jnp.int16).at[2 * rows_ref[...]].reshape(16, 8)
        jax.ref.addupdate(view, ..., jnp.ones(view.shape, jnp.int16))

    got = pl.pallas_call(kernel, ADDRESSES.astype(np.int32))(ROWS)
    assert_array_equal(got[:, 0], np.bincount(ROWS, minlength=20))


@pytest.mark.parametrize(
    "load", [lambda view: view.T[...].T, lambda view: view.reshape(16, 8)[...].reshape(8, 16)]
)
def test_what_a_view_shows_past_its_ref_reaches_no_gradient(load):
    def kernel(x_ref, w_ref, o_ref):
        o_ref[...] = load(x_ref.at[pl.ds(8 * pl.program_id(0), 8)]) * w_ref[...]

    call = pl.pallas_call(kernel, X, grid=3, out_specs=pl.BlockSpec((8, 16), lambda i: (i, 0)))
    assert_allclose(jax.grad(lambda w: call(X, w).sum())(X[:1]), X.sum(0, keepdims=True))


def test_a_bitcast_to_the_same_dtype_stops_the_gradient():
    def kernel(x_ref, o_ref):
        o_ref[...] = lax.bitcast_convert_type(x_ref[...], jnp.float32) * x_ref[...]

    assert_array_equal(jax.grad(lambda x: pl.pallas_call(kernel, X)(x).sum())(X), X)
