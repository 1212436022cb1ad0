"""Whatever the buffering, each block moves once for each run of steps that use it."""

import dataclasses
import itertools
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import minipallas as pl
from minipallas import tpu as pltpu
from tests.mosaic.harness import HBM, SMEM, numbers
from tests.mosaic.pipeline import test_values
from tests.mosaic.pipeline.harness import TILE, in_hbm

MOST_STEPS = 9


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Counted(pltpu.BufferedRef):
    """Its operand is a pair: the array, and a count of the blocks that were fetched."""

    def copy_in(self, src_ref, grid_indices):
        src_ref[1][0] += 1
        super().copy_in(src_ref[0], grid_indices)

    def wait_in(self, src_ref, grid_indices):
        super().wait_in(src_ref[0], grid_indices)


def segment_sums(fetched, written, lookahead):
    """Adds up the picked blocks of each segment, on a grid of two dynamic axes."""

    def kernel(sizes, picks, segments, x, _, out, fetches):
        def number(i, j):
            return i * sizes[1] + j

        def body(x, out):
            step = number(pl.program_id(0), pl.program_id(1))
            continues = (step > 0) & (segments[jnp.maximum(step - 1, 0)] == segments[step])
            out[...] = jnp.where(continues, out[...], 0) + x[...]

        source = pl.BlockSpec(TILE, lambda i, j: (picks[number(i, j)], 0))
        result = pl.BlockSpec(TILE, lambda i, j: (segments[number(i, j)], 0), pl.Buffered(written))
        pipeline = pltpu.emit_pipeline(
            body, grid=(sizes[0], sizes[1]), in_specs=source, out_specs=result
        )
        fetches[0] = 0
        pl.run_scoped(
            lambda buffers: pipeline((x, fetches), out, allocations=[buffers]),
            Counted.input(source, np.float32, fetched, use_lookahead=lookahead),
        )

    return pl.pallas_call(
        kernel,
        [np.zeros((MOST_STEPS * 8, 128), np.float32), np.zeros(1, np.int32)],
        in_specs=[SMEM, SMEM, SMEM, HBM, HBM],
        out_specs=[HBM, SMEM],
        input_output_aliases={4: 0},
    )


@pytest.mark.parametrize(
    "mode, fetched, written, lookahead",
    [
        ("mosaic", 1, 1, False),
        ("mosaic", 2, 2, True),
        ("mosaic", 3, 4, False),
        ("mosaic", 5, 3, True),
        ("checked", 3, 3, True),
    ],
)
def test_random_visits(mode, fetched, written, lookahead):
    rng, x = random.Random(0), numbers(32, 128)
    with pl.force_interpret(mode):
        call = jax.jit(segment_sums(fetched, written, lookahead))
        for sizes in itertools.product(range(4), repeat=2):
            steps = sizes[0] * sizes[1]
            picks = np.int32(rng.choices([0, 0, 0, 1, 2, 3], k=MOST_STEPS))
            segments = np.int32(sorted(rng.choices(range(MOST_STEPS), k=MOST_STEPS)))
            picks[steps:] = segments[steps:] = 10**6
            expected = np.zeros((MOST_STEPS, *TILE), np.float32)
            np.add.at(expected, segments[:steps], x.reshape(-1, *TILE)[picks[:steps]])
            zeros = np.zeros((MOST_STEPS * 8, 128), np.float32)
            out, fetches = call(np.int32(sizes), picks, segments, x, zeros)
            np.testing.assert_array_equal(out, expected.reshape(-1, 128))
            assert fetches[0] == len(list(itertools.groupby(picks[:steps])))


def test_a_block_past_the_end_is_reported():
    x, spec = numbers(20, 128), pl.BlockSpec(TILE, lambda i: (i, 0))
    kernel = pltpu.emit_pipeline(lambda x: None, grid=(4,), in_specs=spec)
    with pytest.raises(pl.OutOfBoundsError):
        in_hbm(lambda x, out: kernel(x), x, interpret="checked")(x).block_until_ready()


def test_checked_mode_accepts_overhanging_blocks():
    test_values.test_overhanging_blocks("checked", (21, 300), (16, 128), np.float32)
