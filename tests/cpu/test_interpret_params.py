"""`pltpu.InterpretParams` makes the CPU act as a TPU, in the ways that its options choose."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from numpy.testing import assert_array_equal

import minipallas as pl
from minipallas import tpu as pltpu
from tests.helpers import copy_kernel, f32, i32, ramp

X = ramp(8)
PAIRS = pl.BlockSpec((2,), lambda i: i)
SINGLES = pl.BlockSpec((1,), lambda i: i)
HBM = pl.BlockSpec(memory_space=pl.ANY)
PARALLEL = {"compiler_params": pltpu.CompilerParams(dimension_semantics=["parallel"])}


def run(kernel, *args, params=None, out_shape=X, grid=4, **options):
    mode = pltpu.InterpretParams(**params or {})
    return pl.pallas_call(kernel, out_shape, grid=grid, interpret=mode, **options)(*args or [X])


def past_the_end(x_ref, o_ref):
    o_ref[...] = x_ref[pl.ds(pl.program_id(0) * 2 + 1, 2)]


def test_reads_out_of_bounds():
    with pytest.raises(IndexError):
        run(past_the_end, out_specs=PAIRS)
    params = dict(out_of_bounds_reads="uninitialized", uninitialized_memory="zero")
    assert_array_equal(run(past_the_end, out_specs=PAIRS, params=params), [*X[1:], 0])


def test_blocks_out_of_bounds():
    specs = dict(in_specs=[pl.BlockSpec((2,), lambda i: i + 1)], out_specs=PAIRS)
    with pytest.raises(pl.OutOfBoundsError):
        run(copy_kernel, **specs)
    result = run(copy_kernel, params=dict(out_of_bounds_reads="uninitialized"), **specs)
    assert_array_equal(result, [*X[2:], np.nan, np.nan])


def test_a_written_index_is_checked_only_if_it_runs():
    def kernel(x_ref, o_ref):
        o_ref[...] = x_ref[...]

        @pl.when(x_ref[0] > 0)
        def _():
            o_ref[8] = x_ref[-1]

    assert_array_equal(run(kernel), X)
    with pytest.raises(pl.OutOfBoundsError):
        run(kernel, X + 1)


@pytest.mark.parametrize("row, space", [(12, pltpu.VMEM), (16, pltpu.VMEM), (12, pltpu.SMEM)])
def test_padding_takes_writes_and_gives_nothing_back(row, space):
    def kernel(x_ref, o_ref, scratch):
        pltpu.sync_copy(x_ref, scratch.at[row])
        o_ref[...] = scratch[row]

    options = dict(scratch_shapes=[space((9, 8), np.float32)], params=dict(buffer_bounds="padded"))
    if (row, space) == (12, pltpu.VMEM):
        assert np.isnan(run(kernel, **options)).all()
    else:
        with pytest.raises(pl.OutOfBoundsError):
            run(kernel, **options)


def test_only_different_cores_race():
    def overlapping(x_ref, o_ref):
        o_ref[pl.ds(pl.program_id(0), 2)] = x_ref[:2]

    for params in dict(num_cores_or_threads=2), dict(detect_races=True):
        assert np.isnan(run(overlapping, params=params, **PARALLEL)[5:]).all()
    with pytest.raises(pl.RaceError, match=r"index \[2\], as did core 0") as caught:
        run(overlapping, params=dict(num_cores_or_threads=2, detect_races=True), **PARALLEL)
    assert isinstance(caught.value, jax.errors.JaxRuntimeError)


def test_each_core_counts_in_its_own_memory_in_the_order_of_the_seed():
    seen = []

    def record(token, point, core):
        seen.append((int(point[0]), int(core)))
        return token

    def count(counter, o_ref):
        o_ref[0] = counter[0]
        counter[0] += 1

    params = dict(random_seed=1, num_cores_or_threads=3, detect_races=True)
    options = dict(out_shape=i32(8), grid=8, out_specs=SINGLES, **PARALLEL)
    result = run(count, np.int32([5]), params=params | dict(grid_point_recorder=record), **options)
    points, cores = map(list, zip(*seen))
    assert points == jax.random.permutation(jax.random.split(jax.random.key(1))[1], 8).tolist()
    assert cores == [0, 0, 0, 1, 1, 1, 2, 2]
    assert_array_equal(np.asarray(result)[points], [5, 6, 7, 5, 6, 7, 5, 6])


def test_skipping_floats_leaves_integers():
    def kernel(x_ref, o_ref, count):
        o_ref[...] = jnp.sin(x_ref[...])
        count[0] = pl.program_id(0)

    floats, count = run(kernel, out_shape=[X, i32(1)], params=dict(skip_floating_point_ops=True))
    assert np.isposinf(floats).all()
    assert count[0] == 3


def test_hbm_is_reached_only_by_dma():
    def through_hbm(x_ref, o_ref):
        @pl.with_scoped(pltpu.HBM(X.shape, X.dtype))
        def copy_twice(scratch):
            pltpu.sync_copy(x_ref, scratch)
            pltpu.sync_copy(scratch, o_ref)

        copy_twice()

    with pytest.raises(pl.MemorySpaceError, match="load from x_ref"):
        run(copy_kernel, in_specs=[HBM])
    with pytest.raises(pl.MemorySpaceError, match="allocate"):
        run(through_hbm)
    assert_array_equal(run(through_hbm, params=dict(allow_hbm_allocation_in_run_scoped=True)), X)


def test_a_block_is_not_revisited():
    spec = pl.BlockSpec((2,), lambda i: i % 2)
    with pytest.raises(pl.HazardError, match="returns to it"):
        run(copy_kernel, in_specs=[spec], out_specs=spec)


def test_force_tpu_interpret_mode():
    call = jax.jit(pl.pallas_call(past_the_end, X, grid=4, out_specs=PAIRS))
    assert np.isnan(call(X)[-1])
    with pltpu.force_tpu_interpret_mode(), pytest.raises(Exception, match="out of bounds"):
        jax.block_until_ready(call(X))


def on_cores(body, interpret):
    mesh = pltpu.TensorCoreMesh(axis_name="core", num_cores=3)
    scratch = [pltpu.SemaphoreType.REGULAR]
    return pl.kernel(body, f32(3, 8, 128), mesh=mesh, scratch_types=scratch, interpret=interpret)


@pytest.mark.parametrize(
    "interpret", [True, pltpu.InterpretParams(allow_hbm_allocation_in_run_scoped=True)]
)
def test_cores_see_each_others_writes_after_a_barrier(interpret):
    def body(x_ref, o_ref, sem):
        @pl.with_scoped(pltpu.HBM(x_ref.shape, x_ref.dtype))
        def pass_round(shared):
            core = lax.axis_index("core")
            pltpu.sync_copy(x_ref.at[core], shared.at[core])
            pltpu.core_barrier(sem, core_axis_name="core")
            pltpu.sync_copy(shared.at[(core + 1) % 3], o_ref.at[core])

        pass_round()

    x = ramp(3, 8, 128)
    assert_array_equal(on_cores(body, interpret)(x), np.roll(x, -1, 0))


def test_cores_that_wait_for_each_other_fail():
    def body(o_ref, sem):
        pl.semaphore_wait(sem)
        pl.semaphore_signal(sem, core_index=0)

    with pytest.raises(pl.SemaphoreError):
        on_cores(body, pltpu.InterpretParams())()


def on_devices(kernel, out_shape, scratch_shapes):
    """`kernel` on four devices, each with one row of an array. It returns its first output."""
    call = pl.pallas_call(
        kernel,
        out_shape,
        in_specs=[HBM],
        out_specs=[HBM] * len(out_shape),
        scratch_shapes=scratch_shapes,
        interpret=pltpu.InterpretParams(detect_races=True),
    )
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:4]), ("x",))
    specs = dict(mesh=mesh, in_specs=jax.P("x"), out_specs=jax.P("x"), check_vma=False)
    return jax.jit(jax.shard_map(lambda x: call(x[0])[0][None], **specs))


@pytest.mark.exhaustive
def test_a_ring_that_sums_with_a_pipeline_raises_no_alarm():
    rows = pl.BlockSpec((8, 128), lambda i: (i, 0))

    def add(x_ref, y_ref, o_ref):
        o_ref[...] = x_ref[...] + y_ref[...]

    def kernel(x_ref, o_ref, received, sent, arrived):
        pltpu.sync_copy(x_ref, o_ref)

        @pl.loop(0, 3)
        def _(step):
            right = (lax.axis_index("x") + 1) % 4
            pltpu.async_remote_copy(o_ref, received.at[step], sent, arrived.at[step], right).wait()
            pipeline = pltpu.emit_pipeline(add, grid=(2,), in_specs=[rows] * 2, out_specs=rows)
            pipeline(x_ref, received.at[step], o_ref)

    x, sems = ramp(4, 16, 128), [pltpu.SemaphoreType.DMA, pltpu.SemaphoreType.DMA(3)]
    total = on_devices(kernel, [x[0], x[:3]], sems)(x)
    assert_array_equal(total, [x.sum(0)] * 4)


def test_two_devices_write_the_same_place():
    def kernel(x_ref, o_ref, sent, arrived):
        me = lax.axis_index("x")
        pltpu.async_remote_copy(x_ref, o_ref.at[0], sent, arrived, me // 2).wait_send()

        @pl.when(me < 2)
        def _():
            pltpu.make_async_copy(o_ref, o_ref, arrived).wait()

    with pytest.raises(jax.errors.JaxRuntimeError, match="race on o_ref"):
        call = on_devices(kernel, [f32(2, 8)], [pltpu.SemaphoreType.DMA] * 2)
        jax.block_until_ready(call(ramp(4, 8)))
    with contextlib.suppress(jax.errors.JaxRuntimeError):
        jax.effects_barrier()  # Or JAX would report the fault again when Python exits.
