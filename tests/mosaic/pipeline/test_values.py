"""Pipelines give the right values in every interpret mode, raise no false alarm, and compile."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import minipallas as pl
from minipallas import tpu as pltpu
from tests.mosaic.harness import HBM, MODES, SMEM, check, numbers
from tests.mosaic.pipeline.harness import TILE, add_one, in_hbm, rows

pytestmark = pytest.mark.parametrize("mode", MODES)


def matmul_pipeline(buffering=(None, None, None), **options):
    def body(x, y, out, total):
        @pl.when(pl.program_id(2) == 0)
        def _():
            total[...] = jnp.zeros_like(total)

        total[...] += x[...] @ y[...]

        @pl.when(pl.program_id(2) == pl.num_programs(2) - 1)
        def _():
            out[...] = total[...]

    def kernel(x, y, out, total):
        pltpu.emit_pipeline(
            body,
            grid=(3, 2, 2),
            in_specs=[
                pl.BlockSpec(TILE, lambda i, j, k: (i, k), buffering[0]),
                pl.BlockSpec((128, 128), lambda i, j, k: (k, j), buffering[1]),
            ],
            out_specs=pl.BlockSpec(TILE, lambda i, j, k: (i, j), buffering[2]),
            **options,
        )(x, y, out, scratches=[total])

    return kernel


def check_matmul(mode, kernel, chip="v5e", **options):
    x, y = numbers(24, 256), numbers(256, 256, seed=1)
    call = in_hbm(kernel, x @ y, scratch_shapes=[pltpu.VMEM(TILE, np.float32)], **options)
    check(mode, call, x, y, expected=x @ y, chip=chip)


@pytest.mark.quick
def test_matmul(mode):
    check_matmul(mode, matmul_pipeline())


def test_one_buffer_and_many(mode):
    check_matmul(mode, matmul_pipeline([pl.Buffered(1), pl.Buffered(4), pl.Buffered(3)]))


def test_no_pipelining(mode):
    check_matmul(mode, matmul_pipeline(no_pipelining=True))


def test_two_cores_share_a_parallel_axis(mode):
    kernel = matmul_pipeline(core_axis=0, dimension_semantics=[pltpu.PARALLEL, "arbitrary", None])
    params = pltpu.CompilerParams(dimension_semantics=["parallel"])
    check_matmul(mode, kernel, "v5p", grid=(2,), compiler_params=params)


@pytest.mark.parametrize("semantics", ["parallel", "arbitrary"])
def test_cores_of_a_mesh(mode, semantics):
    x = numbers(8, 128)

    def body(x, out):
        options = dict(core_axis_name="core", dimension_semantics=[semantics])
        pltpu.emit_pipeline(add_one, grid=(1,), in_specs=rows(), out_specs=rows(), **options)(
            x, out
        )

    mesh = pltpu.TensorCoreMesh(axis_name="core", num_cores=2)
    check(mode, pl.kernel(body, x, mesh=mesh), x, expected=x + 1, chip="v4")


@pytest.mark.parametrize("buffered", [pl.Buffered(3), pl.Buffered(3, use_lookahead=True)], ids=str)
def test_blocks_picked_by_data_on_a_dynamic_grid(mode, buffered):
    x, picks = numbers(32, 128), np.int32([6, 2, 2, 2, 0, 3, 3, 99])
    expected = x.reshape(4, *TILE)[picks[1:7]].reshape(-1, 128) + 1

    def kernel(picks, x, out):
        picked = pl.BlockSpec(TILE, lambda i: (picks[i + 1], 0), buffered)
        pltpu.emit_pipeline(add_one, grid=(picks[0],), in_specs=picked, out_specs=rows())(x, out)

    check(mode, in_hbm(kernel, expected, [SMEM, HBM]), picks, x, expected=expected)


@pytest.mark.parametrize(
    "shape, block, dtype",
    [((21, 300), (16, 128), np.float32), ((2, 40, 128), (None, 32, 128), np.int8)],
    ids=["float32", "int8"],
)
def test_overhanging_blocks(mode, shape, block, dtype):
    x, spec = numbers(*shape, dtype=dtype), pl.BlockSpec(block, lambda *point: point)
    grid = [pl.cdiv(size, each or 1) for size, each in zip(shape, block)]
    kernel = pltpu.emit_pipeline(add_one, grid=grid, in_specs=spec, out_specs=spec)
    check(mode, in_hbm(kernel, x), x, expected=x + 1)


def test_vectors(mode):
    x, spec = numbers(2500), pl.BlockSpec((1024,), lambda i: i)
    kernel = pltpu.emit_pipeline(add_one, grid=(3,), in_specs=spec, out_specs=spec)
    check(mode, in_hbm(kernel, x), x, expected=x + 1)


@pytest.mark.quick
def test_bounded_slices(mode):
    x, cuts = numbers(12, *TILE), np.int32([0, 3, 3, 7, 12])

    def kernel(cuts, x, out):
        spec = pl.BlockSpec(
            (pl.BoundedSlice(5), *TILE), lambda i: (pl.ds(cuts[i], cuts[i + 1] - cuts[i]), 0, 0)
        )
        pltpu.emit_pipeline(add_one, grid=(4,), in_specs=spec, out_specs=spec)(x, out)

    check(mode, in_hbm(kernel, x, [SMEM, HBM]), cuts, x, expected=x + 1)


def test_overlapping_element_windows(mode):
    x = numbers(40, 128)
    expected = np.concatenate([x[start : start + 16] for start in (0, 8, 16, 24)]) + 1
    window = pl.BlockSpec((pl.Element(16), 128), lambda i: (i * 8, 0))
    kernel = pltpu.emit_pipeline(add_one, grid=(4,), in_specs=window, out_specs=rows(height=16))
    check(mode, in_hbm(kernel, expected), x, expected=expected)


def test_pytrees_whole_arrays_scalars_and_absent_operands(mode):
    x, bias, scales = numbers(24, 128), numbers(*TILE, seed=1), numbers(3, 1, 128, seed=2)
    expected = x * np.repeat(scales[:, 0, :1], 8, 0) + np.tile(bias, (3, 1))

    def body(inputs, absent, scale, out):
        assert absent is None
        out[...] = inputs["x"][...] * scale[0, 0] + inputs["bias"][...]

    def kernel(x, bias, scales, out):
        scale = pl.BlockSpec((None, 1, 128), lambda i: (i, 0, 0), memory_space=pltpu.SMEM)
        in_specs = [{"x": rows(), "bias": pl.BlockSpec()}, None, scale]
        pipeline = pltpu.emit_pipeline(body, grid=(3,), in_specs=in_specs, out_specs=[rows()])
        pipeline({"x": x, "bias": bias}, None, scales, out)

    check(mode, in_hbm(kernel, x), x, bias, scales, expected=expected)


@pytest.mark.parametrize("height", [24, 20])
def test_refs_in_vmem_keep_their_contents(mode, height):
    x, vmem = numbers(height, 128), pl.BlockSpec(memory_space=pltpu.VMEM)

    def accumulate(x, out):
        out[...] += x[...]

    def kernel(x, out):
        out[...] = x[...]
        pltpu.emit_pipeline(accumulate, grid=(3,), in_specs=rows(), out_specs=rows())(x, out)

    check(mode, pl.pallas_call(kernel, x, in_specs=[vmem], out_specs=vmem), x, expected=2 * x)


def test_nested_pipelines_have_their_own_program_ids(mode):
    x = numbers(32, 128)
    position = jax.jit(lambda: pl.program_id(0) + 10 * pl.num_programs(0))

    def outer(x, out):
        outside = position()

        def inner(x, out):
            out[...] = x[...] + 100 * outside + position()

        pltpu.emit_pipeline(inner, grid=(2,), in_specs=rows(), out_specs=rows())(x, out)

    half = rows(height=16, memory_space=pl.ANY)
    kernel = pltpu.emit_pipeline(outer, grid=(2,), in_specs=half, out_specs=half)
    expected = x + np.repeat(np.float32([2020, 2021, 2120, 2121]), 8)[:, None]
    check(mode, in_hbm(kernel, x), x, expected=expected)


def test_explicit_steps_leave_program_id_alone_under_vmap(mode):
    x = numbers(2, 32, 128)

    def body(step, x, out):
        [i] = step
        out[...] = x[...] + i + 10 * step.local_index + 100 * pl.program_id(0)

    def kernel(x, out):
        half = pl.ds(pl.program_id(0) * 16, 16)
        pltpu.emit_pipeline(
            body, grid=(2,), in_specs=rows(), out_specs=rows(), _explicit_indices=True
        )(x.at[half], out.at[half])

    expected = x + np.repeat(np.float32([0, 11, 100, 111]), 8)[:, None]
    check(mode, jax.vmap(in_hbm(kernel, x[0], grid=(2,))), x, expected=expected)
