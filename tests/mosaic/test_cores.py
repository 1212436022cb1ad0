"""What the cores of one chip share: memory, in which they may race, and barriers."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import minipallas as pl
from minipallas import tpu as pltpu
from tests.helpers import f32, i32, ramp
from tests.mosaic.custom_calls import custom_call
from tests.mosaic.harness import lower_without_libtpu, on_chip

X = ramp(8, 128) + 1
DMA, REGULAR = pltpu.SemaphoreType.DMA, pltpu.SemaphoreType.REGULAR
MESH = pltpu.TensorCoreMesh(axis_name="core", num_cores=2)


class Core:
    """The steps from which a test makes each core's program. `shared` is a tile in HBM."""

    def __init__(self, x, out, near, inbox, done, sent, received, ready):
        self.x, self.shared, self.result = x, out.at[0], out.at[1]
        self.near, self.done, self.ready = near, done, ready
        self.inbox, self.other = inbox, {"core": 1 - lax.axis_index("core")}
        self.message = pltpu.make_async_remote_copy(near, inbox, sent, received, self.other)

    def run(self, program):
        steps = {
            "write": lambda: pltpu.sync_copy(self.x, self.shared),
            "start_writing": pltpu.make_async_copy(self.x, self.shared, self.done).start,
            "end_writing": pltpu.make_async_copy(self.x, self.shared, self.done).wait,
            "clear": self.clear,
            "leave_undefined": lambda: pltpu.sync_copy(self.near, self.shared),
            "read": lambda: pltpu.sync_copy(self.shared, self.near),
            "start_reading": pltpu.make_async_copy(self.shared, self.near, self.done).start,
            "end_reading": pltpu.make_async_copy(self.shared, self.near, self.done).wait,
            "report": lambda: pltpu.sync_copy(self.near, self.result),
            "signal": lambda: pl.semaphore_signal(self.ready, 1, device_id=self.other),
            "wait": lambda: pl.semaphore_wait(self.ready, 1),
            "poll": self.poll,
            "fetch": lambda: pltpu.sync_copy(self.x, self.near),
            "send": lambda: (self.message.start(), self.message.wait_send()),
            "receive": self.message.wait_recv,
            "store": lambda: self.inbox.set(jnp.zeros_like(self.inbox)),
            "load": lambda: self.near.set(self.inbox[...]),
        }
        for step in program.split():
            steps[step]()

    def clear(self):
        self.near[...] = jnp.zeros_like(self.near)
        pltpu.sync_copy(self.near, self.shared)

    def poll(self):
        lax.while_loop(lambda n: n == 0, lambda _: pl.semaphore_read(self.ready), jnp.int32(0))


def on_two_cores(*programs):
    def body(*refs):
        core = Core(*refs)
        for index, program in enumerate(programs):
            pl.when(lax.axis_index("core") == index)(lambda: core.run(program))

    scratch = [*[pltpu.VMEM(X.shape, X.dtype)] * 2, DMA, DMA, DMA, REGULAR]
    call = pl.kernel(body, f32(2, 8, 128), mesh=MESH, scratch_types=scratch, interpret="mosaic")
    with on_chip("v4"):
        return np.asarray(call(X))


# The simulator starts core 0 first, so each pair of programs is tried both ways round.
both_ways = pytest.mark.parametrize("order", [1, -1])


@both_ways
@pytest.mark.parametrize(
    "programs",
    [
        ("write signal", "read wait report"),
        ("signal write", "wait read report"),
        ("start_writing signal end_writing", "wait read report"),
        ("write", "clear"),
        ("leave_undefined", "write"),
        ("write signal clear", "wait read report"),
        ("write signal wait clear", "wait start_reading signal end_reading report"),
        ("fetch send", "store receive load report"),
        ("fetch send clear send", "receive load report receive"),
    ],
    ids=" | ".join,
)
def test_a_race_is_reported(programs, order):
    with pytest.raises(pl.RaceError, match="two cores|still filling") as caught:
        on_two_cores(*programs[::order])
    assert caught.value.location.file == __file__


@both_ways
@pytest.mark.parametrize(
    "programs",
    [
        ("write signal", "wait read report"),
        ("write signal", "poll read report wait"),
        ("write read report", "write read report"),
        ("write signal wait clear", "wait read signal report"),
        ("wait fetch send", "store signal receive load report"),
        ("write fetch send", "receive read report"),
        ("fetch send wait clear send", "receive load signal report receive"),
    ],
    ids=" | ".join,
)
def test_accesses_in_order_are_no_race(programs, order):
    np.testing.assert_array_equal(on_two_cores(*programs[::order])[1], X)


def _random_bits(seeds, chip="v5e"):
    def kernel(out):
        pl.when(pl.program_id(0) < seeds)(lambda: pltpu.prng_seed(7))
        out[...] = pltpu.prng_random_bits(out.shape)

    call = pl.pallas_call(
        kernel,
        i32(2, 8, 128),
        grid=(2,),
        out_specs=pl.BlockSpec((None, 8, 128), lambda i: (i, 0, 0)),
        compiler_params=pltpu.CompilerParams(["parallel"]),
        interpret="mosaic",
    )
    with on_chip(chip):
        return np.asarray(call())


@pytest.mark.parametrize(
    "seeds, chip, repeats",
    [(0, "v5e", [False, False]), (1, "v5e", [True, True]), (1, "v4", [True, False])],
)
def test_only_a_core_that_is_seeded_repeats_its_bits(seeds, chip, repeats):
    first, second = _random_bits(seeds, chip), _random_bits(seeds, chip)
    assert (first == second).all((1, 2)).tolist() == repeats


def test_a_barrier_between_cores_is_no_communication():
    def body(x, out):
        barrier = pltpu.get_barrier_semaphore()
        pl.semaphore_signal(barrier, 1, device_id={"core": 1 - lax.axis_index("core")})
        pl.semaphore_wait(barrier, 1)
        pltpu.sync_copy(x, out)

    params = pltpu.CompilerParams(collective_id=3)
    call = pl.kernel(body, X, mesh=MESH, compiler_params=params)
    fields = custom_call(lower_without_libtpu(call, X, chip="v4"))
    config = json.loads(fields["backend_config"])["custom_call_config"]
    assert config["collective_id"] == 3 and "has_communication" not in config
    for mode in ("cpu", "mosaic"):
        with on_chip("v4"), pl.force_interpret(mode):
            np.testing.assert_array_equal(call(X), X)


class TestRefsThatAreOnlyRead:
    @staticmethod
    def doubling(x):
        source, target = jax.new_ref(x), jax.new_ref(jnp.zeros_like(x))

        def double(source, target, near):
            pltpu.sync_copy(source, near)
            near[...] *= 2
            pltpu.sync_copy(near, target)

        mesh = pltpu.TensorCoreMesh(axis_name="core", num_cores=1)
        pl.kernel(double, mesh=mesh, scratch_types=[pltpu.VMEM(x.shape, x.dtype)])(source, target)
        return source[...], target[...]

    @pytest.mark.quick
    def test_only_the_written_one_is_aliased(self):
        fields = custom_call(lower_without_libtpu(self.doubling, X))
        assert (len(fields["operand_types"]), len(fields["result_types"])) == (2, 1)
        assert fields["output_operand_aliases"].count("operand_index") == 1

    @pytest.mark.quick
    @pytest.mark.parametrize("mode", ["cpu", "checked", "mosaic", "triton"])
    def test_values(self, mode):
        with pl.force_interpret(mode):
            np.testing.assert_array_equal(jax.jit(self.doubling)(X), [X, 2 * X])

    def test_transformations(self):
        with pl.force_interpret("cpu"):
            _, tangents = jax.jvp(self.doubling, [X], [X])
            gradient = jax.grad(lambda x: sum(y.sum() for y in self.doubling(x)))(X)
            batch = jax.vmap(self.doubling)(np.stack([X, -X]))
        np.testing.assert_array_equal(tangents, [X, 2 * X])
        np.testing.assert_array_equal(gradient, np.full_like(X, 3))
        np.testing.assert_array_equal(batch[1], [2 * X, -2 * X])
