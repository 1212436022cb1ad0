"""Absurd ranks and sizes get a direct error, before anything is allocated."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import minipallas as pl
from minipallas import tpu as pltpu
from minipallas.core.calls.limits import BYTES_LIMIT, RANK_LIMIT
from tests.helpers import copy_kernel, every_mode, f32, ramp

X = ramp(8, 128)
HUGE = f32(2**20, 2**20)
DEEP = f32(*[1] * (RANK_LIMIT + 1))


def idle(*refs):
    pass


def call(kernel=idle, out_shape=X, **options):
    return lambda x, mode: pl.pallas_call(kernel, out_shape, interpret=mode, **options)(x)


def mapped(fn, size, times=1):
    """`fn` under `vmap`, with a batch of small inputs."""

    def run(x, mode):
        member = lambda x: fn(x, mode)
        for _ in range(times):
            member = jax.vmap(member)
        return member(jnp.zeros((size,) * times))

    return run


def written_input(x, mode):
    def kernel(large_ref, x_ref, o_ref):
        large_ref[0, 0] = x_ref[...]

    call = pl.pallas_call(kernel, f32(), interpret=mode)
    return call(jnp.zeros((2**10, 2**10)), x)


TOO_LARGE = {
    "output": call(out_shape=HUGE),
    "an output whose size overflows": call(out_shape=f32(*[2**30] * 40)),
    "scratch": call(scratch_shapes=[HUGE]),
    "semaphores": call(scratch_shapes=[pltpu.SemaphoreType.DMA(HUGE.shape)]),
    "run_scoped": call(lambda *_: pl.run_scoped(idle, pltpu.VMEM.like(HUGE))),
    "new ref": call(lambda *_: idle(pl.empty_ref_like(HUGE))),
    "value": call(lambda *_: idle(jnp.zeros(HUGE.shape))),
    "block": call(in_specs=[pl.BlockSpec(HUGE.shape)]),
    "batch of outputs": mapped(call(out_shape=f32(2**10, 2**10)), 2**18),
    "batch of private copies": mapped(written_input, 2**18),
}
TOO_DEEP = {
    "grid": call(grid=(1,) * 70),
    "grid under vmap": mapped(call(grid=(1,) * (RANK_LIMIT - 1)), 2, times=2),
    "output": call(out_shape=DEEP),
    "output under vmap": mapped(call(out_shape=f32(*[1] * RANK_LIMIT)), 2),
    "input": lambda x, mode: jax.jit(lambda: call()(jnp.zeros(DEEP.shape), mode))(),
    "scratch": call(scratch_shapes=[DEEP]),
    "value": call(lambda *_: idle(jnp.zeros(DEEP.shape))),
}
CASES = [
    *(pytest.param(fn, pl.MemoryLimitError, "1 TiB", id=name) for name, fn in TOO_LARGE.items()),
    *(pytest.param(fn, pl.ArgumentError, "limit is 64", id=name) for name, fn in TOO_DEEP.items()),
]


@pytest.mark.quick
@pytest.mark.parametrize(("fn", "error", "words"), CASES)
def test_what_is_over_a_limit_is_refused(fn, error, words):
    for mode in (False, True, "checked", "mosaic", "triton"):
        with pytest.raises(error, match=words) as caught:
            fn(X, mode)
        assert caught.value.location.file == __file__
        assert caught.value.remedy
    for result in pl.check(fn, X, False).results:
        assert [type(problem) for problem in result.problems] == [error]


@every_mode
def test_a_grid_of_the_highest_rank_runs(mode):
    rows = pl.BlockSpec((8, 128), lambda *point: (sum(point), 0))
    grid, x = (*[1] * (RANK_LIMIT - 2), 2), ramp(2, 16, 128)
    call = pl.pallas_call(
        copy_kernel, x[0], grid=grid, in_specs=[rows], out_specs=rows, interpret=mode
    )
    np.testing.assert_array_equal(jax.vmap(call)(x), x)


def test_an_array_of_the_highest_rank_runs():
    x = X.reshape(*[1] * (RANK_LIMIT - 2), 8, 128)
    np.testing.assert_array_equal(np.asarray(pl.pallas_call(copy_kernel, x)(x)).ravel(), X.ravel())


def test_the_largest_output_is_accepted():
    length = BYTES_LIMIT // (4 * 2**14) - 8
    rows = pl.BlockSpec((8, 2**14), lambda i: (i, 0))

    def kernel(o_ref):
        o_ref[...] = jnp.zeros(o_ref.shape)

    call = pl.pallas_call(kernel, f32(length, 2**14), grid=length // 8, out_specs=rows)
    assert pl.check(call, targets=["cpu", "tpu"])
