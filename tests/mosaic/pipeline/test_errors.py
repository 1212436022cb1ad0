"""A pipeline that is described wrongly gets a direct error while it is traced."""

import jax
import numpy as np
import pytest

import minipallas as pl
from minipallas import tpu as pltpu
from tests.mosaic.harness import numbers
from tests.mosaic.pipeline.harness import TILE, add_one, in_hbm, rows

bounded = (pl.BoundedSlice(8), 128)
FAULTS = {
    "strictly positive": dict(grid=(0,)),
    r"grid\[0\] must be an integer": dict(grid=(2.0,)),
    "exclude each other": dict(core_axis=0, core_axis_name="x"),
    "2 entries for 1 grid axes": dict(dimension_semantics=["parallel"] * 2),
    "structure of its 3 specs": dict(in_specs=[rows(), rows()]),
    "not a BlockSpec": dict(in_specs=[8]),
    "block shape of rank 1": dict(in_specs=pl.BlockSpec((8,), lambda i: i)),
    "cannot take 1 arguments": dict(in_specs=pl.BlockSpec(TILE, lambda i, j: (i, j))),
    "returns 1 indices": dict(in_specs=pl.BlockSpec(TILE, lambda i: i)),
    "divide with //": dict(in_specs=pl.BlockSpec(TILE, lambda i: (i / 2, 0))),
    "pl.ds for each BoundedSlice": dict(in_specs=pl.BlockSpec(bounded, lambda i: (i, 0))),
    "padded pl.Element": dict(in_specs=pl.BlockSpec((pl.Element(8, (1, 1)), 128))),
    "multiple of 8": dict(in_specs=rows(height=6)),
    "at least 2": dict(in_specs=rows(pipeline_mode=pl.Buffered(1, use_lookahead=True))),
    "at least 1": dict(in_specs=rows(pipeline_mode=pl.Buffered(0))),
    "no window buffer": dict(in_specs=rows(pipeline_mode=pl.Buffered(2, prefetched_count=1))),
    "neither lookahead": dict(out_specs=rows(pipeline_mode=pl.Buffered(2, use_lookahead=True))),
    "must return None": dict(body=lambda x, out: x[...]),
    "cannot take 2 arguments": dict(body=lambda x: None),
}


@pytest.mark.parametrize("message", FAULTS)
def test_bad_arguments(message):
    def kernel(x, out):
        options = dict(body=add_one, grid=(2,), in_specs=rows(), out_specs=rows())
        pltpu.emit_pipeline(**options | FAULTS[message])(x, out)

    x = numbers(16, 128)
    with pytest.raises(pl.MinipallasError, match=message) as caught:
        jax.eval_shape(in_hbm(kernel, x), x)
    assert isinstance(caught.value, ValueError)
    assert caught.value.location.file.endswith(("test_errors.py", "harness.py"))


PIPELINE = pltpu.emit_pipeline(add_one, grid=(2,), in_specs=rows(), out_specs=rows())
UNMADE = [pltpu.BufferedRef.input(rows(), np.float32)]
BAD_CALLS = {
    "run_scoped": lambda x, out: PIPELINE(x.at[0], out.at[0], allocations=UNMADE),
    "batched by vmap": lambda x, out: jax.vmap(PIPELINE)(x, out),
    "computed in the kernel": lambda x, out: PIPELINE(x.at[0, pl.ds(0, pl.program_id(0))], out),
}


@pytest.mark.parametrize("message", BAD_CALLS)
def test_bad_operands(message):
    x = numbers(2, 16, 128)
    with pytest.raises(pl.ArgumentError, match=message):
        jax.eval_shape(in_hbm(BAD_CALLS[message], x, grid=2), x)


def test_an_output_buffer_ignores_lookahead():
    """Libraries pass one setting to the buffers of both directions."""
    spec = pl.BlockSpec((8, 128), lambda i: (i, 0))
    buffered = pltpu.BufferedRef.create(spec, "float32", pltpu.BufferType.OUTPUT, 2, 1, True)
    assert not buffered.use_lookahead
