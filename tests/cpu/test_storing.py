"""A kernel with local copies can be exported and serialised."""

import jax
import numpy as np
import pytest
from jax.experimental import serialize_executable

import minipallas as pl
from minipallas import tpu as pltpu
from tests.helpers import ramp

X, HBM = ramp(16, 128), pl.BlockSpec(memory_space=pl.ANY)


def at_once(x_ref, o_ref):
    pltpu.sync_copy(x_ref, o_ref)


def pipelined(x_ref, o_ref):
    rows = pl.BlockSpec((8, 128), lambda i: (i, 0))
    body = pltpu.emit_pipeline(
        lambda x, o: o.set(x[...]), grid=(2,), in_specs=[rows], out_specs=[rows]
    )
    body(x_ref, o_ref)


def call_of(kernel):
    return jax.jit(pl.pallas_call(kernel, X, in_specs=[HBM], out_specs=HBM))


@pytest.mark.quick
@pytest.mark.parametrize("kernel", [at_once, pipelined])
def test_export(kernel):
    np.testing.assert_array_equal(jax.export.export(call_of(kernel))(X).call(X), X)


@pytest.mark.quick
@pytest.mark.parametrize("path", ["native", "xla"])
def test_serialise(path):
    np.testing.assert_array_equal(stored_and_loaded(pipelined, path)(X), X)


@pytest.mark.quick
@pytest.mark.parametrize("path", ["native", "xla"])
def test_a_loaded_executable_reports_a_wait_that_never_ends(path):
    def stuck(x_ref, o_ref):
        pl.run_scoped(
            lambda done: pltpu.make_async_copy(x_ref, o_ref, done).wait(), pltpu.SemaphoreType.DMA
        )

    with pytest.raises(Exception, match=r"(?s)done has 0 of the 8192.*test_storing.py"):
        jax.block_until_ready(stored_and_loaded(stuck, path)(X))


def stored_and_loaded(kernel, path):
    with pl.force_cpu_path(path):
        stored = serialize_executable.serialize(call_of(kernel).lower(X).compile())
    return serialize_executable.deserialize_and_load(*stored, execution_devices=jax.devices()[:1])
