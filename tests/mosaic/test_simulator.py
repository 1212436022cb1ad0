"""The simulator reports, at the user's line, what would go wrong silently on a chip."""

import linecache

import jax.numpy as jnp
import numpy as np
import pytest

import minipallas as pl
from minipallas import tpu as pltpu
from minipallas.mosaic import target
from tests.helpers import ramp
from tests.mosaic.harness import HBM, SMEM

X = ramp(8, 128)
SCRATCH = [pltpu.VMEM.like(X), pltpu.SemaphoreType.DMA]


def early_read(n, x, out, scratch, sem):
    copy = pltpu.async_copy(x, scratch, sem)  # fault
    out[...] = scratch[...]
    copy.wait()


def unwritten_scratch(n, x, out, scratch, sem):
    out[...] = scratch[...] + 1  # fault


def overwritten_source(n, x, out, scratch, sem):
    scratch[...] = jnp.zeros_like(scratch)
    copy = pltpu.async_copy(scratch, out, sem)  # fault
    scratch[...] += 1
    copy.wait()


def forgotten_wait(n, x, out, scratch, sem):
    pltpu.async_copy(x, scratch, sem)  # fault


def endless_wait(n, x, out, scratch, sem):
    pltpu.make_async_copy(x, scratch, sem).wait()  # fault


def store_out_of_bounds(n, x, out, scratch, sem):
    out[n[0]] = jnp.zeros(128)  # fault


def copy_out_of_bounds(n, x, out, scratch, sem):
    pltpu.sync_copy(x.at[pl.ds(n[0] * 8, 8)], out)  # fault


def false_promise(n, x, out, scratch, sem):
    out[...] = jnp.full(out.shape, pl.multiple_of(n[0], 8), out.dtype)  # fault


@pytest.mark.parametrize(
    "kernel, error",
    [
        (early_read, pl.UndefinedBehaviorError),
        (unwritten_scratch, pl.UndefinedBehaviorError),
        (overwritten_source, pl.RaceError),
        (forgotten_wait, pl.SemaphoreError),
        (endless_wait, pl.SemaphoreError),
        (store_out_of_bounds, pl.UndefinedBehaviorError),
        (copy_out_of_bounds, pl.UndefinedBehaviorError),
        (false_promise, pl.FailedCheckError),
    ],
)
def test_faults(kernel, error):
    call = pl.pallas_call(
        kernel, X, in_specs=[SMEM, HBM], scratch_shapes=SCRATCH, interpret="mosaic"
    )
    with pytest.raises(error) as caught:
        call(np.int32([9]), X)
    place = caught.value.location
    assert "# fault" in linecache.getline(place.file, place.line)


def test_an_output_block_is_never_read_in(monkeypatch):
    monkeypatch.setattr(target, "join_aliases", lambda kernel: kernel)

    def accumulate(x, out):
        out[...] += x[...]

    call = pl.pallas_call(accumulate, X, input_output_aliases={0: 0}, interpret="mosaic")
    with pytest.raises(pl.UndefinedBehaviorError):
        call(X)


def test_a_block_that_data_revisits_has_lost_its_contents(monkeypatch):
    """That is what the lowering's guard prevents, so here the guard is taken away."""
    monkeypatch.setattr("minipallas.mosaic.target.has_doubtful_order", lambda kernel: False)

    def kernel(picks, out):
        @pl.when(pl.program_id(0) < 2)
        def _():
            out[...] = jnp.ones_like(out)

    block = pl.BlockSpec((8, 128), lambda i, picks: (picks[i], 0))
    spec = pltpu.PrefetchScalarGridSpec(1, grid=3, out_specs=block)
    call = pl.pallas_call(kernel, ramp(16, 128), grid_spec=spec, interpret="mosaic")
    assert (call(np.int32([0, 1, 1])) == 1).all()
    assert np.isnan(call(np.int32([0, 1, 0]))[:8]).all()
