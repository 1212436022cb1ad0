"""The chip's conversions are not JAX's. The simulator has the chip's, and kernels get JAX's."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import minipallas as pl
from minipallas import tpu as pltpu
from minipallas.lowering.analysis.floats import may_be_nan
from minipallas.lowering.ir import StoreOp
from minipallas.mosaic.rules import casts
from tests.differential.values import assert_same, edges, strictly
from tests.helpers import elementwise, sampled, stages_of
from tests.mosaic import moves
from tests.mosaic.harness import EMULATING, HBM, SMEM, Trial, on_chip
from tests.mosaic.moves import bits_of, fragile

BF16 = jnp.bfloat16


def simulate(function, *args, chip="v4", **options):
    with on_chip(chip):
        return np.asarray(elementwise(function, interpret="mosaic", **options)(*args))


class TestTheSimulator:
    def test_narrowing_flushes_subnormal_numbers_and_has_one_nan(self):
        words = [0x007FFFFF, 0x807FFFFF, 0x00800000, 0xFF800001, 0x7FC30000, 0x3F818000]
        narrowed = simulate(lambda x: x.astype(BF16), np.uint32([words]).view(np.float32))
        assert bits_of(narrowed).tolist() == [[0, 0x8000, 0x0080, 0x7FC0, 0x7FC0, 0x3F82]]

    def test_widening_keeps_every_bit(self):
        x = fragile(BF16, (16, 128))
        widened = simulate(lambda x: x.astype(np.float32), x)
        np.testing.assert_array_equal(bits_of(widened), bits_of(x).astype(np.uint32) << 16)

    def test_nan_is_the_greatest_integer_without_the_guard(self, monkeypatch):
        monkeypatch.setattr(casts, "may_be_nan", lambda value: False)
        x = np.float32([[np.nan, -np.nan, -np.inf, 3e9, -2.7]])
        expected = [2**31 - 1, 2**31 - 1, -(2**31), 2**31 - 1, -2]
        assert simulate(lambda x: x.astype(np.int32), x).tolist() == [expected]


MOVES = [(case,) for seed in (0, 1) for case in moves.sample(4, seed)]


@pytest.mark.parametrize("case", sampled(MOVES, 40), ids=str)
def test_a_move_keeps_every_bit(case):
    moves.assert_keeps_bits(case.trial(), case.dtype, case.chip)


@pytest.mark.parametrize("dtype", [BF16, jnp.float8_e5m2])
def test_scalars_keep_their_bits_between_copies(dtype):
    """The buffers in SMEM hold integers, and so must the other ends of their copies."""

    def kernel(x_ref, out_ref, spread_ref, table, near):
        pltpu.sync_copy(x_ref, table)
        pltpu.sync_copy(x_ref, near)
        table[0], table[1] = table[1], table[0]
        pltpu.sync_copy(table, out_ref)
        spread_ref[...] = jnp.where(jnp.arange(512) == 0, table[0], near[...])

    x = fragile(dtype, (512,))
    swapped, spread = pl.pallas_call(
        kernel,
        [x, x],
        in_specs=[HBM],
        out_specs=[HBM, pl.BlockSpec()],
        scratch_shapes=[pltpu.SMEM(x.shape, dtype), pltpu.VMEM(x.shape, dtype)],
        input_output_aliases={0: 0},
        interpret="mosaic",
    )(x)
    codes = bits_of(x)
    np.testing.assert_array_equal(bits_of(swapped), codes[np.r_[1, 0, 2:512]])
    np.testing.assert_array_equal(bits_of(spread), codes[np.r_[1, 1:512]])


@pytest.mark.parametrize("dtype", moves.DTYPES)
def test_scalars_are_converted_as_in_jax(dtype):
    ties = np.float32([1 + 2**-8, 1 + 3 * 2**-8, 1.125, 1.375, 1.0625, -1.1875, 0.3])
    x = np.concatenate([edges(np.float32), ties, np.uint32([0x7F800001]).view(np.float32)])

    def kernel(x_ref, narrow_ref, wide_ref):
        @pl.loop(0, len(x))
        def _(i):
            narrow_ref[i] = x_ref[i].astype(dtype)
            wide_ref[i] = narrow_ref[i].astype(np.float32)

    expected = np.asarray(jnp.asarray(x).astype(dtype))
    options = dict(in_specs=[SMEM], out_specs=[SMEM, SMEM], interpret="mosaic")
    narrow, wide = pl.pallas_call(kernel, [expected, x], **options)(x)
    assert_same(narrow, expected)
    assert_same(wide, expected.astype(np.float32))


INTEGERS = "int4 uint4 int8 uint8 int16 uint16 int32 uint32 int64 uint64".split()
FLOATS = ["float32", "bfloat16", "float16", "float8_e4m3fn"]
CONVERSIONS = [(a, b, shape) for a in FLOATS for b in INTEGERS for shape in [(), (8, 128)]]


@pytest.mark.parametrize("source, result, shape", sampled(CONVERSIONS, 16))
def test_nan_becomes_zero(source, result, shape):
    x = np.resize(edges(jnp.dtype(source)), shape)
    assert np.isnan(x.flat[0])
    options = {"compiler_params": EMULATING} if "64" in result else {}
    Trial.of_values(lambda x: x.astype(result), x, **options).simulate("v4")


def _floats(n):
    return n.astype(np.float32)


NEVER_NAN = {
    "from_integers": lambda x, n: jnp.floor(_floats(n) * 0.5 + 3),
    "compared": lambda x, n: jnp.where(x > 0, x, 0) - 5,
    "moved": lambda x, n: jnp.maximum(_floats(n).T, 1).T,
    "product": lambda x, n: _floats(n) @ _floats(n).T,
}
SOMETIMES_NAN = {
    "loaded": lambda x, n: x,
    "clipped": lambda x, n: jnp.clip(x, -1, 1),
    "compared_the_other_way": lambda x, n: jnp.where(x > 0, 0, x),
    "unequal": lambda x, n: jnp.where(x != 0, x, 0),
    "infinities_that_cancel": lambda x, n: jnp.where(x > 0, x, 0) + jnp.where(-x < 0, -x, 0),
    "infinity_times_zero": lambda x, n: jnp.where(x > 0, x, 0) * _floats(n & 0),
    "overflow": lambda x, n: jnp.abs(big := _floats(n) * 1e38) - jnp.abs(lax.rev(big, [0])),
    "no_infinity": lambda x, n: _floats(n).astype(jnp.float8_e4m3fn).astype(np.float32),
    "filled": lambda x, n: jnp.take_along_axis(_floats(n), n, 1),
    "quotient": lambda x, n: _floats(n & 0) / _floats(n & 0),
}


@pytest.mark.parametrize("name", [*NEVER_NAN, *SOMETIMES_NAN])
def test_only_a_float_that_may_be_nan_is_guarded(name):
    function = {**NEVER_NAN, **SOMETIMES_NAN}[name]
    args = np.resize(edges(np.float32), (8, 128)), np.resize(edges(np.int32), (8, 128))
    assert np.isnan(strictly(function)(*args)).any() == (name in SOMETIMES_NAN)
    *_, kernel = stages_of(elementwise(function), *args).values()
    [store] = [op for op in kernel.walk() if isinstance(op, StoreOp)]
    assert may_be_nan(store.access.values[0]) == (name in SOMETIMES_NAN)
    if name != "product":  # Its sums round differently.
        converted = lambda *args: function(*args).astype(np.int32)
        np.testing.assert_array_equal(simulate(converted, *args), jax.jit(converted)(*args))
