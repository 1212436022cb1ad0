"""A library as upstream's users write it, with a kernel for each of three backends in one module.

The kernels share a helper, and objects that were made before any of them was traced.
"""

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.experimental.pallas import program_id, run_scoped
from jax.experimental.pallas import tpu as pltpu
from jax.experimental.pallas import tpu_sc as plsc

ROWS = pl.BlockSpec((8, 128), lambda i: (i, 0))
SCRATCH = {"own": pltpu.VMEM((8,), jnp.int32), "sem": pltpu.SemaphoreType.DMA}
IN_WORDS = pltpu.CompilerParams(needs_layout_passes=False)
MATRIX = jax.ShapeDtypeStruct((16, 128), jnp.float32)


@jax.jit
def step():
    return program_id(0).astype(jnp.float32)


def add_step(x_ref, out_ref):
    out_ref[...] = x_ref[...] + step()


def on_a_tensor_core(x):
    return pl.pallas_call(add_step, x, grid=(2,), in_specs=[ROWS], out_specs=ROWS)(x)


def on_a_sparse_core(x):
    """The rows of `x` from the last to the first."""
    mesh = plsc.VectorSubcoreMesh(
        core_axis_name="core", subcore_axis_name="subcore", num_cores=1, num_subcores=2
    )

    @pl.kernel(out_type=MATRIX, mesh=mesh, scratch_types=SCRATCH, compiler_params=IN_WORDS)
    def reverse(x_ref, rows_ref, out_ref, *, own, sem):
        assert jax.typeof(own).memory_space == pltpu.VMEM
        mine = pl.ds(8 * jax.lax.axis_index("subcore"), 8)
        pltpu.async_copy(rows_ref.at[mine], own, sem).wait()
        block = jax.empty_ref(jax.ShapeDtypeStruct((8, 128), x.dtype), memory_space=pltpu.VMEM)
        pltpu.sync_copy(x_ref.at[plsc.Indices(own)], block)
        plsc.subcore_barrier()
        run_scoped(
            lambda sem: pltpu.async_copy(block, out_ref.at[mine], sem).wait(), SCRATCH["sem"]
        )

    return reverse(x, 15 - jnp.arange(16))


def on_mosaic_gpu(x):
    def double(x_ref, out_ref):
        @pl.loop(0, 16)
        def _(row):
            out_ref[row] = 2 * x_ref[row]

    return plgpu.kernel(double, out_type=MATRIX)(x)


def with_a_gpus_pipeline(x):
    def body(x_ref, out_ref):
        blocks = plgpu.BlockSpec((pl.Blocked(8), 128), lambda i: (i, 0))
        copy = lambda _, a, b: b.set(a[...] + step())
        plgpu.emit_pipeline(copy, grid=(2,), in_specs=[ROWS], out_specs=[blocks])(x_ref, out_ref)

    return plgpu.kernel(body, out_type=MATRIX, grid=(1,), grid_names=("x",))(x)


def adding_on_a_sparse_core(x):
    """Its body is a pipeline, and its loop too is made before any kernel is traced."""
    lanes = plsc.parallel_loop(0, 128, 16, unroll=2)

    def add_one(x_ref, out_ref):
        lanes(lambda i: out_ref.set(x_ref[0, pl.ds(i, 16)] + 1, (0, pl.ds(i, 16))))

    row = pl.BlockSpec((1, 128), lambda i: (i, 0))
    pipeline = pltpu.emit_pipeline(add_one, grid=(16,), in_specs=[row], out_specs=[row])
    names = {"core_axis_name": "core", "subcore_axis_name": "subcore"}
    mesh = plsc.VectorSubcoreMesh(**names, num_cores=1, num_subcores=1)
    return pl.kernel(pipeline, out_type=MATRIX, mesh=mesh, name="add")(x)


def counting_on_a_sparse_core(x):
    """It has a function that only the chip runs."""
    mesh = plsc.VectorSubcoreMesh(core_axis_name="core", subcore_axis_name="subcore")

    @pl.kernel(out_type=MATRIX, mesh=mesh, scratch_types=[pltpu.SMEM((1,), jnp.int32)])
    def count(x_ref, out_ref, total):
        plsc.fetch_and_add(total.at[0], 1, subcore_id=0)

    return count(x)
