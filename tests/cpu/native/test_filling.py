"""An output is filled first unless the kernel is proved to write all of it."""

import itertools

import jax.numpy as jnp
import numpy as np
import pytest

import minipallas as pl
from minipallas import triton as plt
from minipallas.cpu.native import large_outputs
from tests.helpers import f32, lowered_text, sampled


def is_filled_first(call):
    return "stablehlo.constant dense<0x7FC00000>" in lowered_text(call, platform="cpu")


def masked_call(shape, tile, block, grid, mask, shift=(0, 0)):
    """Each step stores a tile of ones, in its own block or, with none, in the whole array."""

    def kernel(o_ref):
        own = jnp.arange(tile[0])[:, None] + shift[0], jnp.arange(tile[1])[None] + shift[1]
        places = [pl.program_id(n) * (block or tile)[n] + own[n] for n in range(2)]
        wanted = jnp.broadcast_to(mask(own, places), tile)
        plt.store(o_ref.at[own if block else tuple(places)], jnp.ones(tile), mask=wanted)

    spec = pl.BlockSpec(block, lambda i, j: (i, j)) if block else pl.BlockSpec()
    return pl.pallas_call(kernel, f32(*shape), grid=grid, out_specs=spec)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("tile", "block", "grid", "mask"),
    [
        ((1, 64), (1, 50), (6, 1), lambda own, _: own[1] < 50),
        ((1, 64), (1, 64), (6, 1), lambda own, _: own[1] <= 49),
        ((4, 16), (4, 16), (2, 4), lambda _, at: (at[0] < 6) & (at[1] < 50)),
        ((4, 16), None, (2, 4), lambda _, at: (at[0] < 6) & (at[1] < 50)),
    ],
)
def test_a_mask_that_only_guards_the_end_needs_no_filling(tile, block, grid, mask, machine):
    call = masked_call((6, 50), tile, block, grid, mask)
    assert not is_filled_first(call)
    np.testing.assert_array_equal(call(), np.ones((6, 50)))


@pytest.mark.parametrize("seed", sampled([(seed,) for seed in range(600)], 20))
def test_what_a_masked_store_leaves_out_is_filled(seed, machine, monkeypatch):
    """Each case is a store of everything, or differs from one by a few small mistakes."""
    rng = np.random.default_rng(seed)
    monkeypatch.setattr(large_outputs, "LEAST_STREAMED", 1 if seed % 2 else 1 << 30)

    def mistakes():
        return rng.choice([-1, 0, 1], 2, p=[0.07, 0.86, 0.07])

    shape = rng.integers(2, 9), rng.integers(17, 70)
    tile = np.array([rng.choice([2, 4]), rng.choice([16, 32])])
    block = tile - rng.integers(0, 2, 2) + mistakes().clip(0) if rng.integers(3) else None
    steps = tile if block is None else block
    grid = (-(-np.array(shape) // steps) - mistakes().clip(0)).clip(1)
    shift = mistakes().clip(0)
    limits, own_limits, is_strict = shape + mistakes(), steps + mistakes(), rng.integers(2)

    def mask(own, places):
        tests = [*zip(places, limits), *(zip(own, own_limits) if block is not None else ())]
        result = True
        for x, limit in tests:
            result &= x < int(limit) if is_strict else x <= int(limit) - 1
        return result

    expected = np.full(shape, np.nan)
    for point, lane in itertools.product(np.ndindex(*grid), np.ndindex(*tile)):
        own = lane + shift
        place = point * steps + own
        if mask(own, place) and all(place < shape) and (block is None or all(own < block)):
            expected[tuple(place)] = 1
    shape, tile, grid, shift = (tuple(map(int, x)) for x in (shape, tile, grid, shift))
    call = masked_call(shape, tile, block is not None and tuple(map(int, block)), grid, mask, shift)
    assert is_filled_first(call) or not np.isnan(expected).any()
    np.testing.assert_array_equal(call(), expected)


def add_under_a_mask(o_ref):
    places = pl.program_id(0) * 16 + jnp.arange(16)
    old = plt.load(o_ref.at[places], mask=places < 50, other=0.0)
    plt.store(o_ref.at[places], old + 1, mask=places < 50)


def reverse_in_place(o_ref):
    o_ref[...] = jnp.sqrt(o_ref[::-1])


@pytest.mark.parametrize("kernel", [add_under_a_mask, reverse_in_place])
def test_an_output_that_is_read_before_it_is_written_is_filled(kernel, machine):
    call = pl.pallas_call(kernel, f32(50), grid=4)
    assert is_filled_first(call) and np.isnan(call()).all()


def test_an_output_that_is_zeroed_and_then_added_to_needs_no_filling(machine):
    def kernel(o_ref):
        pl.when(pl.program_id(1) == 0)(lambda: o_ref.set(jnp.zeros(16)))
        o_ref[...] += 1

    spec = pl.BlockSpec((16,), lambda i, k: i)
    call = pl.pallas_call(kernel, f32(50), grid=(4, 3), out_specs=spec)
    assert not is_filled_first(call)
    np.testing.assert_array_equal(call(), np.full(50, 3))


def test_a_store_that_moves_out_of_its_block_leaves_the_rest_filled(machine):
    def kernel(o_ref):
        places = pl.program_id(0) * 24 + jnp.arange(24)
        plt.store(o_ref.at[places], jnp.ones(24), mask=places < 50)

    call = pl.pallas_call(kernel, f32(50), grid=3, out_specs=pl.BlockSpec((48,), lambda i: 0))
    assert is_filled_first(call)
    np.testing.assert_array_equal(call(), [1] * 48 + [np.nan] * 2)


@pytest.mark.parametrize("tile", [10, 16])
def test_a_store_that_moves_out_of_its_view_leaves_the_rest_filled(tile, machine):
    def kernel(o_ref):
        view = o_ref.at[:40].bitcast(jnp.int32)
        view[pl.ds(pl.program_id(0) * tile, tile), :] = jnp.zeros((tile, 3), jnp.int32)

    call = pl.pallas_call(kernel, f32(50, 3), grid=pl.cdiv(50, tile))
    assert is_filled_first(call)
    np.testing.assert_array_equal(call()[:, 0], [0] * 40 + [np.nan] * 10)
