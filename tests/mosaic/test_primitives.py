"""The ops of `pltpu` mean the same on the CPU and in the simulator, and compile."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import minipallas as pl
from minipallas import tpu as pltpu
from tests.helpers import elementwise, f32, i32, ramp, sampled
from tests.mosaic.harness import COMPILED, MODES, SMEM, check, compile_for, numbers

ROLLS = itertools.product(
    ["cpu", "mosaic"],
    ["float32", "bfloat16", "int8", "int4"],
    [(0, None), (1, None), (2, None), (1, 0), (2, 0), (2, 1)],
    [False, True],
)


@pytest.mark.parametrize("mode, dtype, axes, is_traced", sampled(list(ROLLS), 10))
def test_roll(mode, dtype, axes, is_traced):
    x, (axis, stride_axis) = numbers(3, 20, 200, dtype=jnp.dtype(dtype)), axes
    skew = {} if stride_axis is None else dict(stride=129, stride_axis=stride_axis)
    rows = np.split(x, x.shape[stride_axis or 0], stride_axis or 0) if skew else [x]
    rolled = [np.roll(row, 217 + 129 * number, axis) for number, row in enumerate(rows)]

    def roll(x, shift):
        return pltpu.roll(x, shift[0] if is_traced else 217, axis, **skew)

    expected = np.concatenate(rolled, stride_axis or 0)
    check(mode, elementwise(roll), x, np.int32([217]), expected=expected)


@pytest.mark.parametrize("mode", MODES)
class TestValues:
    def test_bitcast_packs_neighbouring_rows(self, mode):
        x = ramp(2, 4, 128, dtype=np.uint16)
        expected = x[:, ::2] | x[:, 1::2].astype(np.uint32) << 16
        check(mode, elementwise(lambda x: pltpu.bitcast(x, np.uint32)), x, expected=expected)

    def test_packing_and_unpacking(self, mode):
        def round_trip(x):
            packed = pltpu.pack_elementwise([x + i for i in range(8)], packed_dtype=jnp.int4)
            types = dict(packed_dtype=jnp.int4, unpacked_dtype=np.int32)
            return pltpu.unpack_elementwise(packed, index=3, **types)

        x = numbers(8, 128, dtype=np.int32)
        check(mode, elementwise(round_trip), x, expected=x + 3)

    def test_stochastic_rounding_follows_the_random_bits(self, mode):
        def round_(x, bits):
            return pltpu.stochastic_round(x, bits, target_dtype=jnp.bfloat16)

        x, bits = np.full((8, 128), 257, np.float32), np.zeros((8, 128), np.uint32)
        bits[4:] = 0xFFFF
        expected = np.where(bits, 258, 256).astype(jnp.bfloat16)
        check(mode, elementwise(round_), x, bits, expected=expected)

    def test_einshape(self, mode):
        x, rearrange = ramp(8, 256), lambda x: pltpu.einshape("a(bc)->bac", x, b=2)
        check(mode, elementwise(rearrange), x, expected=x.reshape(8, 2, 128).swapaxes(0, 1))

    @pytest.mark.quick
    def test_threefry_matches_jax(self, mode):
        def kernel(key, out):
            out[...] = jax.random.uniform(jax.random.fold_in(key[...], 3), out.shape)

        key = jax.random.key(7)
        expected = jax.random.uniform(jax.random.fold_in(key, 3), (8, 128))
        call = lambda data: pl.pallas_call(kernel, expected)(jax.random.wrap_key_data(data))
        check(mode, call, jax.random.key_data(key), expected=expected)


def draw(sampler, **options):
    def kernel(seed, out):
        pltpu.prng_seed(seed[0], pl.program_id(0), 5)
        out[...] = sampler(out.shape)

    block = pl.BlockSpec((32, 128), lambda i: (i, 0))
    return pl.pallas_call(kernel, f32(64, 128), grid=2, in_specs=[SMEM], out_specs=block, **options)


@pytest.mark.parametrize("mode", ["cpu", "mosaic"])
def test_the_hardware_generator_depends_on_its_seed_alone(mode):
    call = draw(pltpu.stateful_uniform, interpret=mode)
    first, again, other = (np.asarray(call(np.int32([seed]))) for seed in (1, 1, 2))
    np.testing.assert_array_equal(first, again)
    assert (first != other).mean() > 0.99
    assert (first[:32] != first[32:]).mean() > 0.99
    assert abs(first.mean() - 0.5) < 0.02


def blockwise(rows, **options):
    def kernel(key, out):
        sizes = dict(block_size=out.shape, tile_size=(8, 128), total_size=(32, 128))
        out[...] = pltpu.sample_block(jax.random.normal, key[...], **sizes)

    block = pl.BlockSpec((rows, 128), lambda i, j: (i, j))
    grid = (32 // rows, 1)
    call = pl.pallas_call(
        kernel, f32(32, 128), grid=grid, in_specs=[SMEM], out_specs=block, **options
    )
    return lambda seed: call(pltpu.to_pallas_key(jax.random.key(seed)))


@pytest.mark.parametrize("mode", ["cpu", "mosaic"])
def test_sample_block_does_not_depend_on_the_blocks(mode):
    small, large = (blockwise(rows, interpret=mode)(0) for rows in (8, 16))
    np.testing.assert_array_equal(small, large)
    assert abs(np.std(small) - 1) < 0.05


@pytest.mark.quick
@pytest.mark.compilers
def test_the_hardware_generator_compiles():
    compile_for(draw(pltpu.stateful_normal), i32(1), chip="v4")
    compile_for(blockwise(16), i32(), chip="v6e")


@pytest.mark.quick
@pytest.mark.parametrize("mode", ["mosaic", COMPILED])
def test_prints_checks_and_traces(mode, capfd):
    def kernel(count, x, out):
        pl.debug_print("count {} of {}", count[0], jnp.float32(2.5))
        pl.debug_print("row: {}", x[...].astype(jnp.bfloat16))
        pl.debug_check(count[0] > 0, "nothing to count")
        pltpu.trace_value("count", count[0])
        pl.delay(10)
        out[...] = x[...]

    x = ramp(1, 4)
    with pl.enable_debug_checks(True):
        call = pl.pallas_call(kernel, x, in_specs=[SMEM, pl.BlockSpec()])
        check(mode, call, np.int32([3]), x, expected=x)
    if mode == "mosaic":
        text = capfd.readouterr().out
        assert all(part in text for part in ("count", "3", "2.5", "row: [[0. 1. 2. 3.]]"))


@pytest.mark.parametrize(
    "misuse",
    [
        lambda x: pltpu.roll(x, 1, 2),
        lambda x: pltpu.roll(x, 1.5, 0),
        lambda x: pltpu.roll(x, 1, 0, stride=1),
        lambda x: pltpu.bitcast(x.astype(np.int8), np.int32),
        lambda x: pltpu.reciprocal(x.astype(np.int32)),
        lambda x: pltpu.pack_elementwise([x], packed_dtype=jnp.bfloat16),
        lambda x: pltpu.einshape("a(bc)->abc", x),
        lambda x: pltpu.with_memory_space_constraint(x, pltpu.SEMAPHORE),
        lambda x: pltpu.CompilerParams(dimension_semantics=["sequential"]),
        lambda x: pltpu.get_tpu_info_for_chip(pltpu.ChipVersion.TPU_V5E, 2),
    ],
)
def test_bad_arguments(misuse):
    with pytest.raises(pl.ArgumentError) as caught:
        jax.eval_shape(misuse, f32(3, 128))
    assert caught.value.location.file == __file__
