"""Whole kernels on the meshes of a SparseCore."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from numpy.testing import assert_array_equal

import minipallas as pl
from minipallas import tpu as pltpu
from minipallas import tpu_sc as plsc
from tests.helpers import f32, i32, like, lowered_text, ramp
from tests.mosaic.sparse_core.harness import every_path, run, subcores

TABLE = ramp(40, 24)
ROWS = np.random.default_rng(0).permutation(40).astype(np.int32)[:32]


def me():
    return lax.axis_index(("core", "subcore"))


@every_path
@pytest.mark.parametrize("in_a_ref", [False, True])
def test_a_pipeline_gathers_and_scatters_rows(path, in_a_ref):
    def body(table, rows, gathered, scattered, own):
        pltpu.sync_copy(rows.at[pl.ds(4 * me(), 4)], own)
        pair = lambda i: own.at[pl.ds(2 * i, 2)] if in_a_ref else own[pl.ds(2 * i, 2)]
        by_rows = pl.BlockSpec((pl.Indirect(2), 16), lambda i, j: (pair(i), j))
        in_order = pl.BlockSpec((2, 16), lambda i, j: (2 * me() + i, j))

        def copy(block, first, second):
            first[...], second[...] = block[...], -block[...]

        specs = {"in_specs": by_rows, "out_specs": [in_order, by_rows]}
        pltpu.emit_pipeline(copy, grid=(2, 2), **specs)(table, gathered, scattered)

    scattered = jax.new_ref(jnp.zeros_like(TABLE))
    with_output = lambda table, rows, out, own: body(table, rows, out, scattered, own)
    scratch = [pltpu.VMEM((4,), jnp.int32)]
    assert_array_equal(
        run(path, with_output, f32(32, 24), TABLE, ROWS, scratch_types=scratch), TABLE[ROWS]
    )
    assert_array_equal(scattered[...], np.where(np.isin(range(40), ROWS)[:, None], -TABLE, 0))


@every_path
@pytest.mark.parametrize("ignored", [None, int(ROWS[5])])
def test_a_gather_reads_its_positions_when_it_starts(path, ignored):
    def body(table, rows, out, *, own, block, sem):
        block[...] = jnp.zeros_like(block)
        gather = pltpu.make_async_copy(table.at[plsc.Indices(own, ignored)], block, sem)
        pltpu.sync_copy(rows.at[pl.ds(4 * me(), 4)], own)
        gather.start()
        gather.wait()
        pltpu.sync_copy(block, out.at[pl.ds(4 * me(), 4)])

    scratch = {
        "own": pltpu.VMEM((4,), jnp.int32),
        "block": pltpu.VMEM((4, 24), jnp.float32),
        "sem": pltpu.SemaphoreType.DMA,
    }
    actual = run(path, body, f32(32, 24), TABLE, ROWS, scratch_types=scratch)
    assert_array_equal(actual, np.where(np.equal(ROWS, ignored)[:, None], 0, TABLE[ROWS]))


@every_path
def test_scalar_subcores(path):
    def body(out, sem, count):
        pl.semaphore_signal(sem, 3)
        count[0] = pl.semaphore_read(sem) + lax.axis_index("core")
        pl.semaphore_wait(sem, 3)
        pltpu.sync_copy(count, out.at[pl.ds(lax.axis_index("core"), 1)])

    scratch = pltpu.SemaphoreType.REGULAR, pltpu.SMEM((1,), jnp.int32)
    mesh = plsc.ScalarSubcoreMesh(axis_name="core")
    assert_array_equal(run(path, body, i32(2), mesh=mesh, scratch_types=scratch), [3, 4])


def test_checked_mode_names_a_subcores_faults():
    def unwritten(out, mine):
        pl.when(me() == 0)(lambda: mine.set(jnp.ones(4)))
        pltpu.sync_copy(mine, out.at[me()])

    def racing(out, mine):
        mine[...] = jnp.full(4, me(), jnp.float32)
        pltpu.sync_copy(mine, out.at[me() // 2])

    scratch = [pltpu.VMEM((4,), jnp.float32)]
    with pytest.raises(pl.UninitializedReadError, match="mine"):
        run("checked", unwritten, f32(8, 4), scratch_types=scratch)
    with pytest.raises(pl.RaceError):
        run("checked", racing, f32(4, 4), scratch_types=scratch)


def double(x):
    def body(x_ref, out_ref, row):
        pltpu.sync_copy(x_ref.at[me()], row)
        row[...] *= 2
        pltpu.sync_copy(row, out_ref.at[me()])

    return pl.kernel(body, like(x), mesh=subcores(), scratch_types=[pltpu.VMEM.like(x[0])])(x)


def test_transformations():
    x = ramp(3, 8, 16)
    assert_array_equal(jax.vmap(double)(x), 2 * x)
    assert_array_equal(jax.grad(lambda x: double(x).sum())(x[0]), np.full((8, 16), 2))


@pytest.mark.parametrize("platform", ["tpu", "cuda"])
def test_no_chip_gets_it_from_us(platform):
    with pytest.raises(pl.UnsupportedKernelError, match=r"(?s)only upstream.*install\(\)"):
        lowered_text(double, ramp(8, 16), platform=platform)


def test_a_forced_simulator_says_that_it_is_left_out():
    with pl.force_interpret("mosaic"), pytest.warns(RuntimeWarning, match="unsimulated"):
        assert_array_equal(double(ramp(8, 16)), 2 * ramp(8, 16))


def test_a_mesh_must_fit_its_chip():
    with pytest.raises(pl.ArgumentError, match="num_subcores is 17"):
        subcores(1, 17)
    with pl.as_chip("v5p"):
        assert plsc.ScalarSubcoreMesh(axis_name="core").size == 4
    with pl.as_chip("v5e"), pytest.raises(pl.UnsupportedKernelError, match="has none"):
        subcores()


def test_a_concrete_ref_can_be_viewed_in_words():
    ref = jax.new_ref(jnp.zeros((32, 16), jnp.uint8))

    def body(x_ref, bytes_ref):
        pltpu.sync_copy(x_ref.at[me()], bytes_ref.bitcast(jnp.int32).at[me()])

    pl.kernel(body, mesh=subcores())(np.full((8, 16), 0x04030201, np.int32), ref)
    assert_array_equal(ref[:, 0], [1, 2, 3, 4] * 8)
