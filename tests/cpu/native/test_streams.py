"""The loops for kernels that memory bounds, on generated cases with exact results from NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import minipallas as pl
from minipallas import triton as plt
from tests.helpers import f32, like, lowered_text, sampled


def seeds(count):
    return pytest.mark.parametrize("seed", sampled([(seed,) for seed in range(300)], count))


@seeds(16)
def test_products_of_a_few_rows(seed, machine):
    """The blocks of the weights overhang, and the weights are converted as they are read."""
    rng = np.random.default_rng(seed)
    dtype = ["float32", "bfloat16", "int8", "int4", "uint4"][seed % 5]
    rows, depth = rng.integers(1, 6), rng.choice([1, 7, 32, 70])
    columns, block = rng.choice([2, 19, 64, 150]), int(rng.choice([2, 24, 64]))
    x = rng.integers(-3, 4, (rows, depth)).astype(np.float32)
    w = rng.integers(0 if dtype == "uint4" else -8, 8, (depth, columns))
    is_transposed = bool(rng.integers(2))

    def kernel(x_ref, w_ref, o_ref):
        axes = ((1,), (int(is_transposed),)), ((), ())
        o_ref[...] = lax.dot_general(x_ref[...], w_ref[...].astype(np.float32), axes)

    across, down = (pl.BlockSpec((n, block), lambda j: (0, j)) for n in (rows, depth))
    spec = pl.BlockSpec((block, depth), lambda j: (j, 0)) if is_transposed else down
    options = {"in_specs": [pl.BlockSpec(), spec], "out_specs": across}
    call = pl.pallas_call(kernel, f32(rows, columns), grid=pl.cdiv(columns, block), **options)
    given = jnp.asarray(w.T if is_transposed else w).astype(dtype)
    np.testing.assert_array_equal(call(x, given), x @ w)


@pytest.mark.quick
@seeds(8)
def test_any_part_of_an_input_of_4_bits(seed, machine):
    rng = np.random.default_rng(seed)
    x = rng.integers(-8, 8, (rng.integers(2, 6), rng.choice([9, 40, 41, 64])))
    stride, size = int(rng.choice([1, 1, 2])), int(rng.choice([1, 4, 5]))
    start, picks = rng.integers(0, x.shape[1] - 8, 1), rng.integers(0, x.shape[1], 11)

    def kernel(start_ref, picks_ref, x_ref, *outs):
        part = x_ref[1:, pl.ds(start_ref[0], size, stride)]
        for out, value in zip(outs, (part, x_ref[...], x_ref[...].T, x_ref[1, picks_ref[...]])):
            out[...] = value.astype(np.int32)

    wanted = x[1:, start[0] :: stride][:, :size], x, x.T, x[1, picks]
    call = pl.pallas_call(kernel, [like(each, np.int32) for each in wanted])
    for got, want in zip(call(start, picks, jnp.asarray(x).astype(jnp.int4)), wanted):
        np.testing.assert_array_equal(got, want)


@seeds(16)
def test_masks_that_positions_decide(seed, machine):
    rng = np.random.default_rng(seed)
    shape = int(rng.choice([1, 3, 9])), int(rng.choice([5, 32, 100, 256]))
    x = rng.integers(-9, 10, shape).astype(np.float32)
    dtype = rng.choice(["int32", "int8", "uint8"])  # The narrow ones wrap around.

    def draw():
        name = rng.choice(["less", "less_equal", "greater", "greater_equal"])
        factors = rng.choice([0, 0, 1, -1]), rng.choice([1, 1, -1, 2, 0]), rng.integers(-9, 120)
        a, b, limit = (np.array(number).astype(dtype) for number in factors)

        def mask(xp):
            rows, columns = (xp.arange(size).astype(dtype) for size in shape)
            return getattr(xp, name)(a * rows[:, None] + b * columns, limit)

        return mask

    first, second = draw(), draw()

    def kernel(x_ref, out_ref, sum_ref):
        value = plt.load(x_ref, mask=first(jnp), other=2.0)
        sum_ref[...] = jnp.where(first(jnp) & second(jnp), value, -1).sum(1)
        out_ref[...] = jnp.zeros(shape)
        plt.store(out_ref, value, mask=second(jnp))

    out, total = pl.pallas_call(kernel, [like(x), f32(shape[0])])(x)
    np.testing.assert_array_equal(out, np.where(second(np), np.where(first(np), x, 2), 0))
    np.testing.assert_array_equal(total, np.where(first(np) & second(np), x, -1).sum(1))


def test_scales_of_8_bits(machine):
    codes = np.arange(1, 255, dtype=np.uint8)

    def kernel(x_ref, o_ref):
        o_ref[...] = lax.bitcast_convert_type(x_ref[...], jnp.float8_e8m0fnu).astype(np.float32)

    actual = jax.jit(pl.pallas_call(kernel, f32(254)))(codes)
    np.testing.assert_array_equal(actual, 2.0 ** (codes - 127.0))


@seeds(8)
def test_windows_of_short_rows(seed, machine):
    """Later rows are prefetched, also those beyond the array's end."""
    rng = np.random.default_rng(seed)
    rows, columns = int(rng.choice([3, 5, 16])), int(rng.choice([64, 100, 256]))
    x = rng.integers(-99, 99, (rng.integers(20, 40), rng.integers(600, 700))).astype(np.float32)
    expected = x[:-1, :-2] - x[1:, 2:]

    def kernel(x_ref, o_ref):
        o_ref[...] = x_ref[:-1, :-2] - x_ref[1:, 2:]

    window = pl.Element(rows + 1), pl.Element(columns + 2)
    call = pl.pallas_call(
        kernel,
        like(expected),
        grid=tuple(map(pl.cdiv, expected.shape, (rows, columns))),
        in_specs=[pl.BlockSpec(window, lambda i, j: (rows * i, columns * j))],
        out_specs=pl.BlockSpec((rows, columns), lambda i, j: (i, j)),
    )
    assert "llvm.prefetch" in lowered_text(call, x, platform="cpu")
    np.testing.assert_array_equal(call(x), expected)
