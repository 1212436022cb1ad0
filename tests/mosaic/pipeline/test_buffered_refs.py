"""Buffers that the caller allocates, shares, fills beforehand or moves in its own way."""

import dataclasses

import jax
import numpy as np
import pytest

import minipallas as pl
from minipallas import tpu as pltpu
from tests.mosaic.harness import HBM, MODES, SMEM, check, numbers
from tests.mosaic.pipeline.harness import TILE, add_one, in_hbm, rows

pytestmark = pytest.mark.parametrize("mode", MODES)


def test_two_runs_share_their_allocations(mode):
    x = numbers(24, 128)
    pipeline, describe = pltpu.emit_pipeline_with_allocations(
        add_one, grid=(3,), in_specs=rows(), out_specs=rows()
    )

    def kernel(x, first, second):
        @pl.with_scoped(describe(x, first))
        def run_twice(allocations):
            pipeline(x, first, allocations=allocations)
            pipeline(first, second, allocations=allocations)

        run_twice()

    check(mode, in_hbm(kernel, [x, x]), x, expected=[x + 1, x + 2])


@pytest.mark.parametrize("count", [2, (3, 2)], ids=str)
def test_updating_in_place_with_buffers_from_scratch_shapes(mode, count):
    x, spec = numbers(40, 128), pl.BlockSpec(TILE, lambda i, j: (i, 0))

    def double(block):
        block[...] *= 2

    def kernel(_, out, buffers):
        pltpu.emit_pipeline(double, grid=(5, 2))(out, allocations=[buffers])

    scratch = [pltpu.BufferedRef.input_output(spec, np.float32, count)]
    call = in_hbm(kernel, x, scratch_shapes=scratch, input_output_aliases={0: 0})
    check(mode, call, x, expected=4 * x)


def test_prefetched_blocks_are_not_fetched_again(mode):
    x = numbers(32, 128)

    def kernel(x, out, window, buffers):
        window[0] = np.full(TILE, 7, np.float32)
        pipeline = pltpu.emit_pipeline(add_one, grid=(4,), in_specs=rows(), out_specs=rows())
        pipeline(x, out, allocations=[buffers.with_window_ref(window)])

    scratch = [
        pltpu.VMEM((2, *TILE), np.float32),
        pltpu.BufferedRef.input(rows(), np.float32, prefetched_count=1),
    ]
    expected = np.concatenate([np.full(TILE, 7, np.float32), x[8:]]) + 1
    check(mode, in_hbm(kernel, x, scratch_shapes=scratch), x, expected=expected)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class GatheredPages(pltpu.BufferedRef):
    """Fills each block with the pages that a table names."""

    pages: int = dataclasses.field(metadata={"static": True})

    def copy_in(self, src_ref, grid_indices):
        (cache, table), slot = src_ref, self.current_copy_in_slot
        for page in range(self.pages):
            source = cache.at[table[grid_indices[0] * self.pages + page]]
            pltpu.async_copy(source, self.window_ref.at[slot, page], self.sem_recvs.at[slot])

    def wait_in(self, src_ref, grid_indices):
        slot = self.current_wait_in_slot
        block = self.window_ref.at[slot]
        pltpu.make_async_copy(block, block, self.sem_recvs.at[slot]).wait()


@pytest.mark.quick
def test_a_subclass_moves_blocks_in_its_own_way(mode):
    cache, table = numbers(5, *TILE), np.int32([4, 0, 2, 2, 1, 3])
    spec = pl.BlockSpec((2, *TILE), lambda i: (i, 0, 0))
    by_step = spec.replace(index_map=lambda i: (i,))  # It need only tell the blocks apart.
    plain = pltpu.BufferedRef.create(by_step, np.float32, pltpu.BufferType.INPUT, 3, 1, True)
    fields = {field.name: getattr(plain, field.name) for field in dataclasses.fields(plain)}

    def kernel(table, cache, out):
        pipeline = pltpu.emit_pipeline(add_one, grid=(3,), in_specs=[spec], out_specs=[spec])
        pl.run_scoped(
            lambda *allocations: pipeline((cache, table), out, allocations=allocations),
            GatheredPages(pages=2, **fields),
            pltpu.BufferedRef.output(spec, cache.dtype),
        )

    check(mode, in_hbm(kernel, cache[table], [SMEM, HBM]), table, cache, expected=cache[table] + 1)
