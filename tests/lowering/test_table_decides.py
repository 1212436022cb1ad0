"""A user's rule holds for an op that a target's own pass would otherwise remove."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import minipallas as pl
from minipallas import lowering
from minipallas import tpu as pltpu
from tests.helpers import every_mode, ramp, stages_of

X = ramp(8, 128)
FAR = pl.BlockSpec(memory_space=pl.ANY)
TARGETS = ["cpu", "native", "tpu", "triton"]


def synchronising(**options):
    def kernel(x_ref, o_ref, arrived, sem):
        pltpu.async_copy(x_ref, o_ref, arrived).wait()
        pl.semaphore_signal(sem, 2)
        o_ref[...] += pl.semaphore_read(sem).astype(np.float32)
        pl.semaphore_wait(sem, 2)

    scratch = [pltpu.SemaphoreType.DMA, pltpu.SemaphoreType.REGULAR]
    return pl.pallas_call(kernel, X, in_specs=[FAR], scratch_shapes=scratch, **options)


def with_equal_columns(**options):
    def kernel(x_ref, o_ref, sums):
        sums[...] = jnp.broadcast_to(x_ref[...].sum(1, keepdims=True), sums.shape)
        o_ref[...] = jnp.concatenate([sums[...]] * 2, 1)

    out = np.zeros((8, 256), np.float32)
    return pl.pallas_call(kernel, out, scratch_shapes=[pltpu.VMEM(X.shape, X.dtype)], **options)


def reasons(call, target):
    return [problem.reason for problem in pl.check(call, X, targets=target).problems]


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    "op", ["dma_start", "dma_wait", "semaphore_signal", "semaphore_wait", "semaphore_read"]
)
def test_a_rejected_sync_op_is_refused(op, target):
    with lowering.override(lowering.reject(op, "not wanted")):
        assert reasons(synchronising(), target) == ["not wanted"]


@every_mode
def test_an_expansion_replaces_a_copy(mode):
    def fill(source, destination, sem):
        destination[...] = jnp.full(destination.shape, -5, destination.dtype)

    rules = lowering.expand("dma_start", fill), lowering.expand("dma_wait", lambda *refs: None)
    with lowering.override(*rules):
        np.testing.assert_array_equal(synchronising(interpret=mode)(X), np.full_like(X, -3))


def test_an_emitter_gets_a_sync_op_on_a_gpu():
    seen = []
    rule = lowering.native("semaphore_wait", lambda _, op, *rest: seen.append(op.name), "triton")
    with lowering.override(rule):
        np.testing.assert_array_equal(synchronising(interpret="triton")(X), X + 2)
    assert seen == ["semaphore_wait"]


def test_a_rule_whose_guard_declines_leaves_the_op_to_the_pass():
    with lowering.override(lowering.reject("dma_start", guard=lambda op, target: "")):
        np.testing.assert_array_equal(synchronising(interpret="triton")(X), X + 2)


def test_check_goes_on_after_an_early_refusal():
    rules = lowering.reject("dma_wait", "early"), lowering.reject("store", "late")
    with lowering.override(*rules):
        assert set(reasons(synchronising(), "triton")) == {"early", "late"}


@pytest.mark.parametrize("target", ["native", "triton"])
def test_a_rule_holds_for_an_op_on_equal_columns(target):
    def concatenates():
        kernel = stages_of(with_equal_columns(), X, target=target)["legalise"]
        return any(op.name == "concatenate" for op in kernel.body.walk())

    assert not concatenates()
    with lowering.override(lowering.reject("concatenate", "not wanted")):
        assert reasons(with_equal_columns(), target) == ["not wanted"]
    with lowering.override(lowering.native("concatenate", lambda _, op, x, y: x, target)):
        assert concatenates()


def test_a_rule_holds_for_an_index_array_that_native_code_makes_a_slice():
    def kernel(x_ref, o_ref):
        o_ref[...] = x_ref[jnp.arange(8), :]

    with lowering.override(lowering.reject("iota", "not wanted")):
        assert reasons(pl.pallas_call(kernel, X), "native") == ["not wanted"]


def test_a_rule_holds_for_a_view_that_a_tpu_stages():
    def kernel(x_ref, o_ref):
        o_ref[...] = x_ref.reshape(16, 64)[...]

    call = pl.pallas_call(kernel, X.reshape(16, 64))
    assert "views" in stages_of(call, X)
    with lowering.override(lowering.reject("ref_reshape", "not wanted")):
        assert reasons(call, "tpu") == ["not wanted"]


def test_an_emitter_keeps_the_index_array_that_would_become_a_slice():
    def kernel(x_ref, o_ref):
        o_ref[...] = x_ref[jnp.arange(8), :]

    def backwards(_, op):
        return jnp.arange(7, -1, -1, dtype=op.dtype).reshape(op.results[0].shape)

    with lowering.override(lowering.native("iota", backwards, "cpu")):
        np.testing.assert_array_equal(pl.pallas_call(kernel, X)(X), X[::-1])


@pytest.mark.parametrize("primitive", ["get", "run_scoped", jax.lax.scan_p])
def test_a_rule_that_no_op_could_meet_is_refused(primitive):
    rule = lowering.reject(primitive)
    with lowering.override(rule), pytest.raises(pl.ArgumentError, match="becomes other ops"):
        synchronising()(X)
