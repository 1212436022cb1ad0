"""Generated programs whose subcores meet at barriers, against Python's generators."""

import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import minipallas as pl
from minipallas import tpu as pltpu
from minipallas import tpu_sc as plsc
from tests.helpers import f32, i32, sampled
from tests.mosaic.sparse_core.harness import every_path, run, subcores

CORES, SUBCORES = 2, 3
SCRATCH = pltpu.VMEM((2,), jnp.int32), pltpu.VMEM_SHARED((SUBCORES,), jnp.int32)


def statements(rng, depth):
    """A list of (kind, a number, inner statements). Each changes a subcore's one value."""
    kinds = ["mix", "keep", "pass", "pass", *["for", "while", "if", "scope"] * bool(depth)]
    chosen = (rng.choice(kinds) for _ in range(rng.randint(1, 3)))
    return [
        (x, rng.randint(0, 2), statements(rng, depth - 1) if x in kinds[4:] else []) for x in chosen
    ]


def traced(program, x, own, shared):
    core, subcore = lax.axis_index("core"), lax.axis_index("subcore")
    for kind, n, inner in program:
        rest = lambda x, own=own: traced(inner, x, own, shared)
        if kind == "mix":
            x = 3 * x + subcore + n
        elif kind == "keep":
            x, own[n % 2] = own[n % 2] + 1, x
        elif kind == "pass":
            shared[subcore] = x
            plsc.subcore_barrier()
            x -= shared[(subcore + n) % SUBCORES] * 2
            plsc.subcore_barrier()
        elif kind == "for":
            x = lax.fori_loop(0, n + core, lambda i, x: rest(x + i), x)
        elif kind == "while":
            x += lax.while_loop(lambda c: c[0] < n, lambda c: (c[0] + 1, rest(c[1])), (core, x))[1]
        elif kind == "if":
            x = lax.cond(core == n, rest, lambda x: x + 7, x)
        else:

            def scoped(fresh):
                view = fresh.at[subcore % 2]
                view[...] = jnp.full(2, x)
                return rest(x, view) + view[0]

            x = pl.run_scoped(scoped, pltpu.VMEM((2, 2), jnp.int32))
    return x


def played(program, x, own, shared, core, subcore):
    """The same for one subcore, as a generator that yields at each barrier."""
    for kind, n, inner in program:
        rest = lambda x, own=own: played(inner, x, own, shared, core, subcore)
        if kind == "mix":
            x = 3 * x + subcore + n
        elif kind == "keep":
            x, own[n % 2] = own[n % 2] + 1, x
        elif kind == "pass":
            shared[subcore] = x
            yield
            x -= shared[(subcore + n) % SUBCORES] * 2
            yield
        elif kind == "for":
            for i in range(n + core):
                x = yield from rest(x + i)
        elif kind == "while":
            carried = x
            for _ in range(core, n):
                carried = yield from rest(carried)
            x += carried
        elif kind == "if":
            x = (yield from rest(x)) if core == n else x + 7
        else:
            fresh = [x, x]
            x = (yield from rest(x, fresh)) + fresh[0]
    return x


def expected(program):
    results = np.zeros((CORES, SUBCORES), np.uint32)

    def one(core, subcore, shared):
        own = [subcore, subcore]
        x = yield from played(program, 10 * core + subcore, own, shared, core, subcore)
        results[core, subcore] = (x + own[1]) % 2**32

    for core in range(CORES):
        shared = [None] * SUBCORES
        running = [one(core, subcore, shared) for subcore in range(SUBCORES)]
        while running := [each for each in running if next(each, "done") is None]:
            pass
    return results.view(np.int32)


CASES = [(seed, path) for seed in range(100) for path in ("native", "xla", "checked")]


@pytest.mark.parametrize(("seed", "path"), sampled(CASES, 15))
def test_generated_programs(seed, path):
    program = statements(random.Random(seed), 2)

    def body(out, own, shared):
        core, subcore = lax.axis_index("core"), lax.axis_index("subcore")
        own[...] = jnp.full(2, subcore)
        out[core, subcore] = traced(program, 10 * core + subcore, own, shared) + own[1]

    mesh = subcores(CORES, SUBCORES)
    actual = run(path, body, i32(CORES, SUBCORES), mesh=mesh, scratch_types=SCRATCH)
    np.testing.assert_array_equal(actual, expected(program))


@pytest.mark.parametrize("path", ["native", "checked"])
def test_a_copy_may_be_in_flight_at_a_barrier(path):
    x = np.arange(24, dtype=np.int32)

    def body(x_ref, out_ref, shared):
        subcore = lax.axis_index("subcore")

        def swap(mine, theirs):
            pltpu.sync_copy(mine, shared.at[subcore])
            plsc.subcore_barrier()
            pltpu.sync_copy(shared.at[1 - subcore], theirs)
            plsc.subcore_barrier()

        block = pl.BlockSpec((4,), lambda i: 2 * i + subcore)
        pltpu.emit_pipeline(swap, grid=(3,), in_specs=block, out_specs=block)(x_ref, out_ref)

    scratch = [pltpu.VMEM_SHARED((2, 4), jnp.int32)]
    actual = run(path, body, i32(24), x, mesh=subcores(1, 2), scratch_types=scratch)
    np.testing.assert_array_equal(actual, x.reshape(3, 2, 4)[:, ::-1].ravel())


@pytest.mark.parametrize("path", ["xla", "checked"])
def test_a_barrier_that_only_some_subcores_reach_is_an_error(path):
    def body(out):
        pl.when(lax.axis_index("subcore") == 1)(plsc.subcore_barrier)
        out[lax.axis_index("core"), lax.axis_index("subcore")] = 1

    with pytest.raises(pl.FailedCheckError, match="disagree"):
        run(path, body, i32(2, 4))


@pytest.mark.parametrize("missing", [0, 1])
def test_checked_mode_finds_a_missing_barrier(missing):
    def body(out, shared):
        subcore = lax.axis_index("subcore")
        shared[subcore] = 0
        plsc.subcore_barrier()
        for step in range(2):
            seen = shared[(subcore + 1 - 2 * step) % SUBCORES]
            if step != missing:
                plsc.subcore_barrier()
            shared[subcore] = seen + 1
            plsc.subcore_barrier()
        out[subcore] = shared[subcore]

    with pytest.raises(pl.RaceError, match=r"shared.*subcore \d.*no barrier"):
        run("checked", body, i32(SUBCORES), mesh=subcores(1, SUBCORES), scratch_types=SCRATCH[1:])


def pass_on(x_ref, out_ref, shared, waits_late=False):
    """Each subcore gets the row of the one before it."""
    subcore = lax.axis_index("subcore")

    def copy_in(sem):
        copy = pltpu.async_copy(x_ref.at[subcore], shared.at[subcore], sem)
        for step in (copy.wait, plsc.subcore_barrier)[:: -1 if waits_late else 1]:
            step()

    pl.run_scoped(copy_in, pltpu.SemaphoreType.DMA)
    pltpu.sync_copy(shared.at[jnp.maximum(subcore - 1, 0)], out_ref.at[subcore])


ROWS = np.arange(12, dtype=np.float32).reshape(3, 4)
SHARED_ROWS = pltpu.VMEM_SHARED.like(ROWS)


@every_path
def test_shared_memory_may_be_scoped(path):
    body = lambda x, out: pl.run_scoped(lambda shared: pass_on(x, out, shared), SHARED_ROWS)
    actual = run(path, body, f32(3, 4), ROWS, mesh=subcores(1, 3))
    np.testing.assert_array_equal(actual, ROWS[[0, 0, 1]])


def test_checked_mode_finds_a_wait_that_follows_the_barrier():
    body = lambda x, out, shared: pass_on(x, out, shared, waits_late=True)
    with pytest.raises(pl.RaceError, match="before the wait"):
        run("checked", body, f32(3, 4), ROWS, mesh=subcores(1, 3), scratch_types=[SHARED_ROWS])


def test_copies_may_add_into_shared_memory_at_once():
    def body(x_ref, out_ref, total):
        is_first = lax.axis_index("subcore") == 0
        pl.when(is_first)(lambda: total.set(jnp.zeros(4)))
        plsc.subcore_barrier()
        pltpu.sync_copy(x_ref.at[lax.axis_index("subcore")], total, add=True)
        plsc.subcore_barrier()
        pl.when(is_first)(lambda: pltpu.sync_copy(total, out_ref))

    options = {"mesh": subcores(1, 3), "scratch_types": [pltpu.VMEM_SHARED.like(ROWS[0])]}
    np.testing.assert_array_equal(run("checked", body, f32(4), ROWS, **options), ROWS.sum(0))


def test_forward_mode_goes_through_a_barrier_and_reverse_mode_refuses():
    call = pl.kernel(pass_on, f32(3, 4), mesh=subcores(1, 3), scratch_types=[SHARED_ROWS])
    np.testing.assert_array_equal(jax.jvp(call, [ROWS], [2 * ROWS])[1], 2 * ROWS[[0, 0, 1]])
    with pytest.raises(pl.TransformationError, match="barrier"):
        jax.grad(lambda x: call(x).sum())(ROWS)
