"""Indexers, masks, blocks, views and scratch."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from numpy.testing import assert_array_equal

import minipallas as pl
from minipallas import triton as plt
from tests.differential.values import edge_values
from tests.helpers import like
from tests.triton.harness import compile_for, triton_ir

X = np.arange(7 * 12 * 3, dtype=np.float32).reshape(7, 12, 3)
ROWS = np.array([[6, 0, -1], [2, 2, 5]], np.int32)
INDICES = [
    (-1,),
    (slice(1, None, 2), -3),
    (slice(None, None, -1), slice(2, 7), 1),
    (ROWS,),
    (slice(None), ROWS, slice(1, 3)),
    (ROWS, slice(0, 5), ROWS % 3),
    (2, 3, 1),
]


def test_loads_mean_what_numpy_means(run):
    def kernel(x, *outputs):
        for output, index in zip(outputs, INDICES):
            output[...] = x[index]

    expected = [X[index] for index in INDICES]
    for actual, wanted in zip(run.call(kernel, [like(x) for x in expected], X), expected):
        assert_array_equal(actual, wanted)


def test_stores_keep_their_order(run):
    def kernel(x, out):
        out[...] = x[...]
        out[1::2, -1] = jnp.zeros((3, 3))
        old = jax.ref.swap(out, (0,), x[6])
        out[5] = old + out[1]

    expected = X.copy()
    expected[1::2, -1] = 0
    expected[0], expected[5] = X[6], X[0] + expected[1]
    assert_array_equal(run.call(kernel, like(X), X), expected)


@pytest.mark.quick
@pytest.mark.parametrize("dtype", ["float32", "bool", "int4"])
def test_masks_and_cache_hints(run, dtype):
    def kernel(x, out):
        lanes = jnp.arange(24) - 2
        hints = {
            "cache_modifier": ".cg",
            "eviction_policy": "evict_last",
            "volatile": dtype == "bool",
        }
        value = plt.load(x.at[lanes], mask=(lanes >= 0) & (lanes < 5), other=1, **hints)
        plt.store(out.at[lanes + 2], value, mask=lanes < 9, eviction_policy="evict_first")

    x = edge_values(dtype, (5,))
    expected = np.concatenate([np.ones(2, dtype), x, np.ones(4, dtype)])
    assert_array_equal(run.call(kernel, like(expected), x), expected)


@pytest.mark.filterwarnings("ignore:pl.swap is an old spelling")
def test_a_masked_swap_returns_the_new_value_where_it_is_off(run):
    def kernel(_, state, old):
        old[...] = pl.swap(state, None, jnp.full(6, -1), mask=jnp.arange(6) % 2 == 0)

    x = np.arange(6, dtype=np.int32)
    state, old = run.call(kernel, [like(x)] * 2, x, input_output_aliases={0: 0})
    assert (list(state), list(old)) == ([-1, 1, -1, 3, -1, 5], [0, -1, 2, -1, 4, -1])


def doubling(x, out):
    out[...] = x[...] * 2


@pytest.mark.parametrize("block", [(4, 8), (3, 5), (16, 16)])
def test_blocks_that_overhang(run, block):
    x, spec = X[..., 0], pl.BlockSpec(block, lambda i, j: (i, j))
    grid = tuple(map(pl.cdiv, x.shape, block))
    assert_array_equal(
        run.call(doubling, like(x), x, grid=grid, in_specs=[spec], out_specs=spec), x * 2
    )


def test_element_blocks_with_padding(run):
    def stencil(x, out):
        position = pl.program_id(0) * 4 - 1 + jnp.arange(6)
        window = jnp.where((position >= 0) & (position < 12), x[...], 0)
        out[...] = window[:-2] + window[1:-1] + window[2:]

    x = X[1, :, 0]
    halo = pl.BlockSpec((pl.Element(6, (1, 1)),), lambda i: (4 * i,))
    tile = pl.BlockSpec((4,), lambda i: (i,))
    result = run.call(stencil, like(x), x, grid=(3,), in_specs=[halo], out_specs=tile)
    assert_array_equal(result, np.convolve(x, np.ones(3), "same"))


def test_even_blocks_get_no_mask_and_no_barrier():
    x, spec = np.ones((64, 128), np.float32), pl.BlockSpec((16, 32), lambda i, j: (i, j))
    call = pl.pallas_call(doubling, like(x), grid=(4, 4), in_specs=[spec], out_specs=spec)
    text = triton_ir(call, x)
    assert "tt.store" in text and "i1>" not in text and "barrier" not in text


@pytest.mark.parametrize("dtype", ["int4", "uint4"])
def test_packed_loads(run, dtype):
    def kernel(x, pairs, singles):
        pairs[...] = x[:, 2:8].astype(np.int32)
        singles[...] = x[:, 1::3].astype(np.int32)

    x = edge_values(dtype, (6, 20))
    spec = lambda width: pl.BlockSpec((3, width), lambda i, j: (i, j))
    halves = x.astype(np.int32).reshape(6, 2, 10)
    expected = [halves[..., 2:8].reshape(6, 12), halves[..., 1::3].reshape(6, 6)]
    options = dict(grid=(2, 2), in_specs=[spec(10)], out_specs=[spec(6), spec(3)])
    for actual, wanted in zip(run.call(kernel, list(map(like, expected)), x, **options), expected):
        assert_array_equal(actual, wanted)


@pytest.mark.quick
def test_views_compose(run):
    def kernel(x, out):
        rows = x.at[pl.ds(2, 4), :, 1].reshape(6, 8)
        out.T[...] = rows.bitcast(np.int32)[1::2]

    expected = X[2:6, :, 1].reshape(6, 8).view(np.int32)[1::2].T
    assert_array_equal(run.call(kernel, like(expected), X), expected)


def test_each_program_has_its_own_scratch(run):
    def kernel(x, out, scratch):
        def reverse(spare):
            scratch[...] = x[...]
            spare[...] = scratch[::-1]
            return spare[...]

        out[...] = pl.run_scoped(reverse, like(scratch))

    x, rows = X[..., 0], pl.BlockSpec((None, 12), lambda i: (i, 0))
    options = dict(grid=(7,), in_specs=[rows], out_specs=rows, scratch_shapes=[like(x[0])])
    assert_array_equal(run.call(kernel, like(x), x, **options), x[:, ::-1])


def test_writing_an_input_leaves_the_callers_array_alone(run):
    def kernel(x, out):
        x[0] = x[1]
        out[...] = x[...]

    def build(interpret):
        return lambda x: pl.pallas_call(kernel, like(x), interpret=interpret)(x) - x

    assert_array_equal(run(build, X)[0], X[1] - X[0])


def test_empty_arrays(run):
    run.check(lambda x, y: (x + 1, x.sum(0) + y), np.ones((0, 3), np.float32), X[0, 0])


def barriers_in(kernel):
    x = np.ones((8, 32), np.float32)
    return triton_ir(pl.pallas_call(kernel, like(x)), x).count("gpu.barrier")


def test_a_read_of_what_other_threads_wrote_waits_for_them():
    def kernel(x, out):
        out[...] = x[...]
        out[0] = out[::-1].sum(0)

    assert barriers_in(kernel) == 2


@pytest.mark.parametrize(("step", "barriers"), [(2, 0), (1, 1)])
def test_a_loop_needs_a_barrier_only_if_its_stores_overlap(step, barriers):
    def kernel(x, out):
        @pl.loop(0, 3)
        def _(i):
            out[pl.ds(i * step, 2)] = x[pl.ds(i, 2)]

    assert barriers_in(kernel) == barriers


@pytest.mark.compilers
def test_large_arrays_get_64_bit_offsets():
    def call(rows):
        x = jax.ShapeDtypeStruct((rows, 1024), np.int8)
        spec = pl.BlockSpec((8, 1024), lambda i: (i, 0))
        return pl.pallas_call(doubling, x, grid=(rows // 8,), in_specs=[spec], out_specs=spec), x

    assert "i64" not in triton_ir(*call(2**20))
    multiplications = [
        line
        for line in triton_ir(*call(2**22)).splitlines()
        if "muli" in line and "xi8" not in line
    ]
    assert multiplications and all("i64" in line for line in multiplications)
    compile_for("sm90", *call(2**22))


@pytest.mark.quick
def test_odd_shapes_through_control_flow(run):
    def fn(x):
        total, partial = lax.scan(lambda c, row: (c + row, c * 2), x[0], x, reverse=True)
        grown = lax.while_loop(lambda v: v.max() < 5000, lambda v: v * 2, total)
        branches = [jnp.negative, jnp.square, jnp.flip, lambda v: v + 1]
        picked = [lax.switch(x[0, 0, 0].astype(int) + i, branches, grown) for i in range(4)]
        return partial, picked, jax.checkpoint(jax.nn.relu)(x - 9)

    run.check(fn, X)
