"""`pl.kernel` finds each operand in the memory that was asked for it."""

import jax
import numpy as np
import pytest

import minipallas as pl
from minipallas import tpu as pltpu
from tests.helpers import ramp, require_compilers, tpu_modes

ARGS = np.int32([3]), ramp(8, 128, dtype=np.int32)


def body(n_ref, tree, o_ref, buffer):
    buffer[...] = tree["x"][...] + n_ref[0]
    pltpu.sync_copy(buffer, o_ref)


def added(place, n, x):
    mesh, scratch = pltpu.TensorCoreMesh(axis_name="core"), [pltpu.VMEM(x.shape, x.dtype)]
    call = pl.kernel(body, x, mesh=mesh, scratch_types=scratch)
    return call(place(n, memory_space=pltpu.SMEM), {"x": place(x, memory_space=pltpu.VMEM)})


each_way = pytest.mark.parametrize("place", [pltpu.with_memory_space_constraint, jax.new_ref])


@pytest.mark.quick
@tpu_modes
@each_way
def test_values(place, mode):
    with pl.force_interpret(mode):
        np.testing.assert_array_equal(jax.jit(added, static_argnums=0)(place, *ARGS), ARGS[1] + 3)


@pytest.mark.quick
def test_eagerly_only_the_constrained_array_moves():
    n, x = map(jax.numpy.asarray, ARGS)
    with pl.force_interpret("mosaic"):
        np.testing.assert_array_equal(added(pltpu.with_memory_space_constraint, n, x), x + 3)
        with pytest.raises(pl.MemorySpaceError):
            added(lambda x, memory_space: x, n, x)


@pytest.mark.compilers
@each_way
def test_it_compiles(place):
    require_compilers("tpu")
    assert pl.check(lambda *args: added(place, *args), *ARGS, targets=["v5e"], compile=True).ok


@pytest.mark.parametrize("mode", [True, "mosaic"])
def test_a_copy_starts_in_one_call_and_ends_in_the_next(mode):
    def start(x_ref, y_ref, sems):
        pltpu.async_copy(x_ref, y_ref, sems.at[1])

    def finish(x_ref, y_ref, sems, _):
        pltpu.make_async_copy(x_ref, y_ref, sems.at[1]).wait()

    @jax.jit
    def fn(x):
        far, counters = (pl.BlockSpec(memory_space=space) for space in (pl.ANY, pltpu.SEMAPHORE))
        shapes = x, pltpu.SemaphoreType.DMA((2,))
        y, sems = pl.pallas_call(start, shapes, in_specs=[far], out_specs=(far, counters))(x)
        options = dict(in_specs=[far, far, counters], out_specs=far, input_output_aliases={1: 0})
        return pl.pallas_call(finish, x, **options)(x, y, sems)

    x = np.arange(1024, dtype=np.float32).reshape(8, 128)
    with pl.force_interpret(mode):
        np.testing.assert_array_equal(fn(x), x)


@pytest.mark.parametrize("mode", [True, "mosaic"])
def test_copies_to_and_from_the_host(mode):
    def copy(x, source, target):
        specs = dict(
            in_specs=[pl.BlockSpec(memory_space=source)],
            out_specs=pl.BlockSpec(memory_space=target),
        )
        return pl.pallas_call(pltpu.sync_copy, target(x.shape, x.dtype), **specs, interpret=mode)(x)

    x = np.arange(1024, dtype=np.float32).reshape(8, 128)
    on_host = jax.device_put(copy(x, pl.ANY, pl.HOST), pl.HOST)
    np.testing.assert_array_equal(copy(on_host, pl.HOST, pl.ANY), x)


@pytest.mark.parametrize("mode", [True, "mosaic"])
def test_upstreams_keys_are_ours(mode):
    upstream = pytest.importorskip("jax._src.pallas.mosaic.random")

    def kernel(key_ref, out_ref):
        first, second = upstream.unwrap_pallas_seed(key_ref[...])
        key = upstream.wrap_pallas_seed(second, first, impl=jax.random.key_impl(keys[0]))
        out_ref[...] = pltpu.sample_block(
            jax.random.bits, key, (8, 128), (8, 128), (8, 128), (0, 0)
        )

    def swapped(key_ref, out_ref):
        out_ref[...] = jax.random.bits(jax.random.fold_in(key_ref[...], 0), (8, 128))

    ours = jax.random.key_impl(pltpu.to_pallas_key(jax.random.key(0)))
    keys = (
        jax.random.wrap_key_data(np.uint32([[1, 2]]), impl=upstream.tpu_key_impl),
        jax.random.wrap_key_data(np.uint32([[2, 1]]), impl=ours),
    )
    options = dict(in_specs=[pl.BlockSpec(memory_space=pltpu.SMEM)], interpret=mode)
    bits = jax.ShapeDtypeStruct((8, 128), np.uint32)
    got, want = (pl.pallas_call(k, bits, **options)(x) for k, x in zip((kernel, swapped), keys))
    np.testing.assert_array_equal(got, want)
    assert len(np.unique(got)) > 1000


@pytest.mark.parametrize("mode", [True, "mosaic"])
def test_an_empty_ref_keeps_its_memory_between_kernels(mode):
    def fn():
        table = pl.empty_ref_like(pltpu.SMEM((2,), np.int32))
        result = pl.empty_ref_like(pltpu.HBM((2,), np.int32))
        sem = pl.empty_ref_like(pltpu.SemaphoreType.DMA(()))

        def start():
            table[0], table[1] = 3, 4
            pltpu.async_copy(table, result, sem)

        for body in start, lambda: pltpu.make_async_copy(table, result, sem).wait():
            pl.kernel(body, out_type=(), mesh=pltpu.TensorCoreMesh(axis_name="core"))()
        return result[...]

    with pl.force_interpret(mode):
        np.testing.assert_array_equal(jax.jit(fn)(), [3, 4])


def test_an_error_has_the_names_of_the_body():
    mesh, huge = pltpu.TensorCoreMesh(axis_name="core"), pltpu.VMEM((1 << 16, 128), np.int32)
    fill = lambda x_ref, o_ref, buffer: pltpu.sync_copy(x_ref, buffer.at[:8])
    call = pl.kernel(fill, ARGS[1], mesh=mesh, scratch_types=[huge])
    [problem] = pl.check(call, ARGS[1], targets="v4").problems
    assert "(buffer: 32 MiB)" in str(problem)
