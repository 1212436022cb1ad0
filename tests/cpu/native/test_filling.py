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
