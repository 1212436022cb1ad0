"""Remote DMA and barriers, on several CPU devices and compiled for a mesh of TPUs."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from numpy.testing import assert_array_equal

import minipallas as pl
from minipallas import tpu as pltpu
from tests.helpers import f32, ramp, require_compilers, tpu_modes

ANY = pl.BlockSpec(memory_space=pl.ANY)
X = ramp(32, 128)


def on_mesh(kernel, mode, out_shape=None, shape=(4,), barrier=True, out_spec=ANY):
    names = ("x", "y")[: len(shape)]
    kinds = (jax.sharding.AxisType.Auto,) * len(shape)
    mesh = jax.make_mesh(shape, names, kinds, devices=jax.devices("cpu")[:4])
    call = pl.pallas_call(
        kernel,
        out_shape or f32(8, 128),
        in_specs=[ANY],
        out_specs=out_spec,
        scratch_shapes=[pltpu.SemaphoreType.DMA, pltpu.SemaphoreType.DMA((4,))],
        compiler_params=pltpu.CompilerParams(collective_id=0 if barrier else None),
        interpret=mode,
    )
    spec = jax.P(names)
    return jax.jit(jax.shard_map(call, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False))


def all_gather(x_ref, o_ref, sent, received):
    me = lax.axis_index("x")
    barrier = pltpu.get_barrier_semaphore()
    pl.semaphore_signal(barrier, device_id=((me + 3) % 4,))
    pl.semaphore_wait(barrier)
    pltpu.async_copy(x_ref, o_ref.at[me], sent).wait()

    @pl.loop(0, 3)
    def _(step):
        part = o_ref.at[(me + 4 - step) % 4]
        right = {"x": (me + 1) % 4}
        pltpu.async_remote_copy(part, part, sent, received.at[step], right).wait()


@pytest.mark.quick
@tpu_modes
def test_a_ring_gathers_everything(mode):
    result = on_mesh(all_gather, mode, f32(4, 8, 128))(X)
    assert_array_equal(result.reshape(4, 32, 128), np.stack([X] * 4))


@tpu_modes
def test_a_sum_may_start_from_a_slot_that_the_sender_chose(mode):
    def kernel(x_ref, o_ref, sent, received):
        def add_left_neighbour(slots, own):
            me = lax.axis_index("x")
            barrier = pltpu.get_barrier_semaphore()
            pl.semaphore_signal(barrier, device_id=((me + 3) % 4,))
            pl.semaphore_wait(barrier)
            right = ((me + 1) % 4,)
            pltpu.async_remote_copy(x_ref, slots.at[me % 2], sent, received.at[0], right).wait()
            pltpu.sync_copy(x_ref, own)
            slots[1 - me % 2] += own[...]
            o_ref[...] = slots[1 - me % 2]

        types = pltpu.VMEM((2, 8, 128), jnp.float32), pltpu.VMEM((8, 128), jnp.float32)
        pl.run_scoped(add_left_neighbour, *types)

    result = on_mesh(kernel, mode, out_spec=pl.BlockSpec())(X)
    assert_array_equal(result, X + np.roll(X, 8, axis=0))


@tpu_modes
def test_a_device_id_may_name_one_axis_of_a_mesh(mode):
    def swap(x_ref, o_ref, sent, received):
        other = {"y": 1 - lax.axis_index("y")}
        pltpu.async_remote_copy(x_ref, o_ref, sent, received.at[0], other).wait()

    result = on_mesh(swap, mode, shape=(2, 2), barrier=False)(X)
    assert_array_equal(result, X.reshape(2, 2, 8, 128)[:, ::-1].reshape(X.shape))


@tpu_modes
@pytest.mark.parametrize("senders", [0, 3], ids=["nobody sends", "one does not"])
def test_a_wait_that_can_never_end_is_an_error(mode, senders):
    def kernel(x_ref, o_ref, sent, received):
        me = lax.axis_index("x")
        copy = pltpu.make_async_remote_copy(x_ref, o_ref, sent, received.at[0], ((me + 1) % 4,))

        @pl.when(me < jnp.int32(senders))
        def _():
            copy.start()
            copy.wait_send()

        copy.wait_recv()

    with pytest.raises(Exception, match="SemaphoreError"):
        jax.block_until_ready(on_mesh(kernel, mode, barrier=False)(X))


@pytest.mark.compilers
def test_the_ring_compiles_for_a_tpu_mesh():
    require_compilers("tpu")
    report = pl.check(on_mesh(all_gather, False, f32(4, 8, 128)), X, targets="tpu", compile=True)
    assert report.results[0].compiled, report


@pytest.mark.parametrize("mode", [True, "checked", "mosaic"])
def test_a_regular_semaphore_counts_only_copies_that_move_something(mode):
    def kernel(sizes_ref, x_ref, zeros_ref, o_ref, count_ref, sem):
        for row in range(3):
            part = pl.ds(row, sizes_ref[row])
            pltpu.make_async_copy(x_ref.at[part], o_ref.at[part], sem).start()
        pl.semaphore_wait(sem, 2)
        count_ref[0] = pl.semaphore_read(sem)

    x, far = np.ones((3, 8, 128), np.float32), pl.BlockSpec(memory_space=pl.ANY)
    smem = pl.BlockSpec(memory_space=pltpu.SMEM)
    call = pl.pallas_call(
        kernel,
        [x, np.int32([0])],
        in_specs=[smem, far, far],
        out_specs=[far, smem],
        scratch_shapes=[pltpu.SemaphoreType.REGULAR],
        input_output_aliases={2: 0},
        interpret=mode,
    )
    with pl.as_chip("v6e"):  # Earlier chips have no such copy.
        out, count = call(np.int32([1, 0, 1]), x, 0 * x)
    assert (out[:, 0, 0].tolist(), count[0]) == ([1, 0, 1], 0)


def test_a_mesh_of_one_device_has_no_second():
    def kernel(x_ref, o_ref, sent, received):
        pltpu.async_remote_copy(x_ref, o_ref, sent, received.at[0], (1,)).wait()

    with pytest.raises(Exception, match="device 1"):
        jax.block_until_ready(on_mesh(kernel, "checked", shape=(1,), barrier=False)(X[:8]))
