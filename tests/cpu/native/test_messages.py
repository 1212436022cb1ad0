"""Remote copies and signals in native code, against NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from numpy.testing import assert_array_equal

import minipallas as pl
from minipallas import tpu as pltpu
from minipallas.cpu.native import handler, links
from tests.helpers import ramp

ANY = pl.BlockSpec(memory_space=pl.ANY)
X = ramp(32, 128)


@pytest.fixture(autouse=True)
def native_code():
    with pl.force_cpu_path("native"):
        yield


def ring(kernel, *arrays, devices=4, is_native=True, **options):
    """Each device has a part of each array. The result starts as the last of them."""

    def call(*parts):
        defaults = dict(in_specs=[ANY] * len(parts), out_specs=ANY)
        return pl.pallas_call(
            kernel,
            jax.ShapeDtypeStruct(parts[-1].shape, parts[-1].dtype),
            scratch_shapes=[pltpu.SemaphoreType.DMA] * 2,
            input_output_aliases={len(parts) - 1: 0},
            compiler_params=pltpu.CompilerParams(collective_id=0),
            **{**defaults, **options},
        )(*parts)

    mesh, spec = jax.sharding.Mesh(jax.devices("cpu")[:devices], "x"), jax.P("x")
    mapped = jax.jit(jax.shard_map(call, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False))
    assert (handler.CUSTOM_CALL_TARGET in mapped.lower(*arrays).as_text()) == is_native
    return mapped


def right():
    return ((lax.axis_index("x") + 1) % lax.axis_size("x"),)


def shift(x_ref, _, out_ref, sent, received):
    pltpu.async_remote_copy(x_ref, out_ref, sent, received, right()).wait()


@pytest.mark.parametrize("seed", range(16))
def test_a_generated_copy_lands_where_numpy_puts_it(seed):
    """Each sender has its own starts and row count. What is outside the target is dropped."""
    rng = np.random.default_rng(seed)
    dtype = jnp.dtype(rng.choice(["float32", "bfloat16", "int8", "int4", "bool"]))
    shape = tuple(int(n) for n in rng.choice([1, 5, 8, 19], size=rng.integers(1, 4)))
    is_cut = [axis == 0 or rng.random() < 0.5 for axis in range(len(shape))]
    sizes = [int(rng.integers(1, n + 1)) if cut else n for n, cut in zip(shape, is_cut)]
    has_computed_size = bool(seed % 2)
    rows = rng.integers(0, sizes[0] + 1, 4) if has_computed_size else np.full(4, sizes[0])
    starts = rng.integers(-1, np.array(shape) - sizes + 3, (4, len(shape))) * is_cut
    table = np.column_stack([starts, rows, np.roll(rows, 1)]).astype(np.int32)
    x, old = (rng.integers(0, 7, (4, *shape)).astype(dtype) for _ in range(2))

    def kernel(table_ref, x_ref, _, out_ref, sent, received):
        def copy(count):
            counts = [count if has_computed_size else sizes[0], *sizes[1:]]
            source = [pl.ds(0, n) for n in counts]
            target = [pl.ds(table_ref[0, a] if is_cut[a] else 0, n) for a, n in enumerate(counts)]
            ends = x_ref.at[0, *source], out_ref.at[0, *target]
            return pltpu.make_async_remote_copy(*ends, sent, received, right())

        copy(table_ref[0, len(shape)]).start()
        copy(table_ref[0, len(shape)]).wait_send()
        copy(table_ref[0, len(shape) + 1]).wait_recv()

    expected = old.copy()
    for sender in range(4):
        for position in np.ndindex(rows[sender], *sizes[1:]):
            place = starts[sender] + position
            if (place >= 0).all() and (place < shape).all():
                expected[(sender + 1) % 4, *place] = x[sender, *position]
    specs = [pl.BlockSpec(memory_space=pltpu.SMEM), ANY, ANY]
    assert_array_equal(ring(kernel, table, x, old, in_specs=specs)(table, x, old), expected)


@pytest.mark.parametrize(
    ("stored", "seen"), [(jnp.bfloat16, np.int32), (np.float32, np.int8)], ids=["wider", "narrower"]
)
def test_a_copy_between_repacked_views(stored, seen):
    def kernel(x_ref, _, out_ref, sent, received):
        ends = (ref.bitcast(seen) for ref in (x_ref, out_ref))
        pltpu.async_remote_copy(*ends, sent, received, right()).wait()

    x = (X % 251).astype(stored)
    assert_array_equal(ring(kernel, x, x)(x, 0 * x), np.roll(x, 8, 0))


@pytest.mark.parametrize("in_a_loop", [False, True])
def test_a_value_read_before_a_copy_lands_stays_as_it_was(in_a_loop):
    def kernel(x_ref, _, out_ref, sent, received):
        def body(slot):
            slot[...] = -x_ref[...]
            before, barrier = slot[...], pltpu.get_barrier_semaphore()
            pl.semaphore_signal(barrier, device_id=((lax.axis_index("x") + 3) % 4,))
            pl.semaphore_wait(barrier)
            copy = pltpu.async_remote_copy(x_ref, slot, sent, received, right())
            if in_a_loop:
                pl.loop(0, jnp.minimum(lax.axis_index("x") + 1, 1))(lambda _: copy.wait())
            else:
                copy.wait()
            out_ref[...] = slot[...] + 2 * before

        pl.run_scoped(body, pltpu.VMEM((8, 128), np.float32))

    call = ring(kernel, X, X, in_specs=[pl.BlockSpec()] * 2, out_specs=pl.BlockSpec())
    assert_array_equal(call(X, X), np.roll(X, 8, 0) - 2 * X)


def test_a_read_sees_signals_that_nobody_waited_for():
    def kernel(_, out_ref, sent, received):
        def body(counted, done):
            pl.semaphore_signal(counted, lax.axis_index("x") + 1, device_id=(0,))
            pl.semaphore_signal(done, device_id=(0,))
            pl.semaphore_wait(done, jnp.where(lax.axis_index("x") == 0, 4, 0))
            out_ref[0] = pl.semaphore_read(counted)

        pl.run_scoped(body, *[pltpu.SemaphoreType.REGULAR] * 2)

    x, smem = np.zeros(4, np.int32), pl.BlockSpec(memory_space=pltpu.SMEM)
    assert ring(kernel, x, in_specs=[smem], out_specs=smem)(x).tolist() == [10, 0, 0, 0]


@pytest.mark.quick
@pytest.mark.parametrize("devices", [1, 4])
def test_calls_in_a_loop_and_side_by_side(devices):
    call = ring(shift, X, X, devices=devices)
    both = jax.jit(lambda x: (lax.fori_loop(0, 7, lambda _, y: call(y, y), x), call(-x, x)))
    for _ in range(5):
        looped, single = both(X)
        assert_array_equal(looped, np.roll(X, 7 * 32 // devices, 0))
        assert_array_equal(single, np.roll(-X, 32 // devices, 0))
    jax.effects_barrier()
    assert not links._callers and not links._mailboxes


def test_independent_calls_that_share_their_code_do_not_mix():
    """Each device starts them as its own matmuls end, so in any order and several at once."""
    x, call = ramp(512, 256), ring(shift, X, X)
    several = jax.jit(lambda x, zeros: [call(x @ zeros + x + n, x) for n in range(6)])
    pending = [several(x + 10 * run, np.zeros((256, 256), np.float32)) for run in range(40)]
    for run, results in enumerate(pending):
        assert_array_equal(results, [np.roll(x, 128, 0) + 10 * run + n for n in range(6)])


@pytest.mark.parametrize(
    ("device", "error", "text"),
    [
        (4, pl.OutOfBoundsError, r"device 4 .*4 devices, at grid point \(\) on device 2"),
        (2, pl.SemaphoreError, r"has 0 of the 4096 .* on device 3"),
    ],
)
def test_a_fault_is_named_and_the_next_call_works(device, error, text):
    def kernel(to_ref, x_ref, _, out_ref, sent, received):
        pltpu.async_remote_copy(x_ref, out_ref, sent, received, (to_ref[0],)).wait()

    good = np.int32([1, 2, 3, 0])
    call = ring(kernel, good, X, X, in_specs=[pl.BlockSpec(memory_space=pltpu.SMEM), ANY, ANY])
    with pytest.raises(Exception, match=f"{error.__name__}.*{text}"):
        jax.block_until_ready(call(np.int32([1, 2, device, 0]), X, X))
    assert_array_equal(call(good, X, X), np.roll(X, 8, 0))


def test_every_step_runs_in_a_kernel_that_only_signals():
    def kernel(_, out_ref, sent, received):
        pl.semaphore_signal(pltpu.get_barrier_semaphore(), 0, device_id=right())
        out_ref[...] = jnp.ones_like(out_ref)

    rows = pl.BlockSpec((2, 128), lambda i: (i, 0))
    assert_array_equal(ring(kernel, X, grid=(4,), in_specs=[rows], out_specs=rows)(X), 0 * X + 1)


@pytest.mark.parametrize("path", ["native", "xla"])
def test_the_copies_of_an_unrolled_loop_land_in_their_own_rows(path):
    def kernel(x_ref, _, out_ref, sent, received):
        ends = [(x_ref.at[row], out_ref.at[7 - row]) for row in range(8)]
        for copy in [pltpu.async_remote_copy(*x, sent, received, right()) for x in ends]:
            copy.wait()

    with pl.force_cpu_path(path):
        result = ring(kernel, X, X, is_native=path == "native")(X, 0 * X)
    assert_array_equal(result, np.roll(X.reshape(4, 8, 128)[:, ::-1], 1, 0).reshape(X.shape))


def test_a_copy_may_add():
    def kernel(x_ref, _, out_ref, sent, received):
        copy = pltpu.make_async_remote_copy(x_ref, out_ref, sent, received, right())
        copy.start(add=True)
        copy.wait()

    assert_array_equal(ring(kernel, X, X)(X, 2 * X), np.roll(X, 8, 0) + 2 * X)


def test_a_copy_to_a_block():
    rows = pl.BlockSpec((4, 128), lambda i: (i, 0))
    call = ring(shift, X, X, grid=(2,), in_specs=[rows] * 2, out_specs=rows)
    assert_array_equal(call(X, 0 * X), np.roll(X, 8, 0))
