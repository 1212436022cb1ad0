"""The functions of a vector subcore, against loops over the lanes."""

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import minipallas as pl
from minipallas import tpu_sc as plsc
from tests.mosaic.sparse_core.harness import LANES, every_path, in_vmem, on_vectors

EVERY_LANE = range(LANES)


def vectors(dtype):
    """Vectors with repeats, each with a mask. One mask is all true, and one all false."""
    rng = np.random.default_rng(0)
    for share in (0, 0.3, 0.7, 1):
        yield rng.integers(-4, 5, LANES).astype(dtype), rng.random(LANES) < share


@every_path
@pytest.mark.parametrize("dtype", [np.int32, np.float32])
def test_scans_and_counts(path, dtype):
    def scans(x, mask):
        return [
            plsc.cumsum(x, mask=mask),
            plsc.cummax(x, mask=mask),
            *plsc.scan_count(x, mask),
            plsc.all_reduce_population_count(mask),
            plsc.all_reduce_ffs(mask, reduce=2),
        ]

    for x, mask in vectors(dtype):
        sums, peaks, counts, is_last, trues, first = on_vectors(path, scans, x, mask)
        so_far = [[x[j] for j in range(i + 1) if mask[j]] for i in EVERY_LANE]
        assert_array_equal(sums, list(map(sum, so_far)))
        assert_array_equal(peaks, [max(so_far[i], default=x[i]) for i in EVERY_LANE])
        assert_array_equal(counts, [so_far[i].count(x[i]) for i in EVERY_LANE])
        assert_array_equal(is_last, mask & (counts == np.array([so_far[-1].count(v) for v in x])))
        assert_array_equal(trues, [mask.sum()] * LANES)
        assert_array_equal(first, [[*mask, True].index(True)] * (LANES // 2))


@every_path
@pytest.mark.parametrize("descending", [False, True])
@pytest.mark.parametrize("dtype", [np.uint32, np.float32])
def test_a_sort_is_stable_and_puts_what_is_masked_last(path, dtype, descending):
    sort = lambda *a: plsc.sort_key_val(*a[:2], mask=a[2], descending=descending)
    for x, mask in vectors(np.int32):
        x = (x + 4).astype(dtype)
        keys, lanes, is_kept = on_vectors(path, sort, x, np.arange(LANES, dtype=np.int32), mask)
        order = sorted(np.flatnonzero(mask), key=x.__getitem__, reverse=descending)
        assert_array_equal(is_kept, np.arange(LANES) < len(order))
        assert_array_equal(lanes, [*order, *np.flatnonzero(~mask)])
        assert_array_equal(keys, x[np.asarray(lanes)])


@every_path
def test_packing(path):
    a, b = np.arange(LANES, dtype=np.float32), -np.arange(LANES, dtype=np.float32)
    by_turns, in_columns = plsc.PackFormat.INTERLEAVED, plsc.PackFormat.COMPRESSED

    def pack(a, b):
        packed = plsc.pack(a, b, format=by_turns)
        columns = plsc.pack(a, b, format=in_columns)
        words = plsc.bitcast(packed, jnp.uint32)
        return [packed, words, columns, *plsc.unpack(packed, format=by_turns)]

    packed, words, columns, first, second = on_vectors(path, pack, a, b)
    expected = np.array([v for pair in zip(a, b) for v in pair]).astype(jnp.bfloat16)
    assert_array_equal(packed, expected)
    assert_array_equal(words, expected.view(np.uint32))
    assert_array_equal(columns, expected.reshape(LANES, 2))
    assert_array_equal([first, second], [a, b])


@every_path
def test_each_lane_has_its_own_address(path):
    table = np.arange(4 * LANES, dtype=np.int32).reshape(4, LANES)

    def body(table_ref, x_ref, mask_ref, gathered, spread, scattered, summed, packed):
        x, mask, lane = x_ref[...], mask_ref[...], jnp.arange(LANES)
        gathered[...] = jnp.where(mask, plsc.load_gather(table_ref, [x & 3, x + 4], mask=mask), 0)
        spread[...] = jnp.where(mask, plsc.load_expanded(table_ref.at[1], mask=mask), 0)
        for ref in (scattered, summed, packed):
            ref[...] = jnp.ones(ref.shape, ref.dtype)
        plsc.store_scatter(scattered, [LANES - 1 - lane], x, mask=mask)
        plsc.addupdate_scatter(summed, [x + 4], lane, mask=mask)
        plsc.addupdate(summed, x)
        plsc.store_compressed(packed.at[pl.ds(3, LANES)], x, mask=mask)
        plsc.addupdate_compressed(packed.at[pl.ds(4, LANES)], x, mask=mask)

    for x, mask in vectors(np.int32):
        outs = [x, x, x, x, np.tile(x, 2)]
        expected = [0 * x, 0 * x, 0 * x + 1, x + 1, np.ones(2 * LANES)]
        for count, lane in enumerate(np.flatnonzero(mask)):
            expected[0][lane] = table[x[lane] & 3, x[lane] + 4]
            expected[1][lane] = table[1, count]
            expected[2][LANES - 1 - lane] = x[lane]
            expected[3][x[lane] + 4] += lane
            expected[4][3 + count] = x[lane]
        expected[4][4 : 4 + mask.sum()] += x[mask]
        for actual, wanted in zip(in_vmem(path, body, outs, table, x, mask), expected):
            assert_array_equal(actual, wanted)


@pytest.mark.parametrize(
    ("fn", "words"),
    [
        (lambda x: plsc.cumsum(x.reshape(4, 4)), "must be a vector"),
        (lambda x: plsc.cummax(x, mask=x), r"must be bool\[16\]"),
        (lambda x: plsc.all_reduce_ffs(x > 0, reduce=3), "does not divide"),
        (lambda x: plsc.unpack(x, format=plsc.PackFormat.INTERLEAVED), "a dtype of 64 bits"),
        (lambda x: plsc.subcore_barrier(), "VectorSubcoreMesh"),
    ],
)
def test_a_bad_argument_is_named(fn, words):
    with pytest.raises(pl.ArgumentError, match=words):
        fn(jnp.arange(LANES))
