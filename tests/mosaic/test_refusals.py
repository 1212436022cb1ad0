"""What a TPU cannot do is refused before libtpu sees it, with the numbers and a way out."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import minipallas as pl
from minipallas import tpu as pltpu
from tests.helpers import copy_kernel, elementwise, f32, i32, ramp, through_a_view
from tests.mosaic.harness import HBM, SMEM, check, lower_without_libtpu


def refusal(error, function, *args, chip="v5e"):
    with pytest.raises(error) as caught:
        lower_without_libtpu(function, *args, chip=chip)
    assert "tests" in caught.value.location.file
    assert caught.value.remedy
    return str(caught.value)


def blocked(shape, block, index_map=lambda i: (i, 0), **options):
    spec = pl.BlockSpec(block, index_map, options.pop("pipeline_mode", None))
    options = dict(grid=2, in_specs=[spec], out_specs=spec) | options
    return pl.pallas_call(copy_kernel, f32(*shape), **options), f32(*shape)


@pytest.mark.parametrize(
    "shape, block, nearest",
    [
        ("64 * n, 512", (6, 100), "(8, 128)"),
        ("20 * n, 300", (10, 290), "(8, 300)"),
        ("4096 * n", (1500,), "(1024,)"),
    ],
)
def test_the_nearest_legal_block_is_suggested_for_a_symbolic_shape(shape, block, nearest):
    x = jax.ShapeDtypeStruct(jax.export.symbolic_shape(shape), np.float32)
    spec = pl.BlockSpec(block, lambda i: (i, 0)[: len(block)])
    call = pl.pallas_call(copy_kernel, x, grid=2, in_specs=[spec], out_specs=spec)
    with pytest.raises(pl.TilingError, match=re.escape(f"shape is {nearest}")):
        jax.export.export(jax.jit(call), platforms=["tpu"])(x)


def test_unaligned_element_offsets():
    spec = pl.BlockSpec((pl.Element(8), pl.Element(128)), lambda i: (3 * i, 0))
    call = pl.pallas_call(
        lambda x, o: o.set(through_a_view(x)), f32(8, 128), grid=2, in_specs=[spec]
    )
    assert "pl.multiple_of" in refusal(pl.TilingError, call, f32(64, 128))


def test_double_buffers_count_against_vmem():
    message = refusal(pl.MemoryLimitError, *blocked((2560, 1024), (1280, 1024)), chip="v4")
    assert "16 MiB" in message and "2 buffers of 5 MiB" in message
    single = blocked((2560, 1024), (1280, 1024), pipeline_mode=pl.Buffered(1))
    lower_without_libtpu(*single, chip="v4")


def test_scoped_buffers_count_against_the_limit():
    def kernel(out):
        pl.run_scoped(
            lambda big: pltpu.sync_copy(big.at[:8], out), pltpu.VMEM((4096, 128), np.float32)
        )

    params = pltpu.CompilerParams(vmem_limit_bytes=1 << 20)
    call = pl.pallas_call(kernel, f32(8, 128), compiler_params=params)
    assert "big: 2 MiB" in refusal(pl.MemoryLimitError, call)


def test_smem_is_small():
    call = pl.pallas_call(lambda x, out: None, f32(8, 128), in_specs=[SMEM])
    assert "of SMEM" in refusal(pl.MemoryLimitError, call, i32(1 << 19))
    assert "needs 1,048,580" in refusal(pl.MemoryLimitError, call, i32((1 << 18) + 1))


def test_hbm_is_not_loaded_from():
    call = pl.pallas_call(copy_kernel, f32(8, 128), in_specs=[HBM])
    assert "x_ref, which is in pl.ANY" in refusal(pl.MemorySpaceError, call, f32(8, 128))


def test_the_gradient_of_a_ragged_pipeline_is_told_to_pad():
    def kernel(x, out):
        specs = [pl.BlockSpec((8, 128), lambda i: (i, 0))]
        pltpu.emit_pipeline(copy_kernel, grid=(3,), in_specs=specs, out_specs=specs)(x, out)

    @jax.grad
    def gradient(x):
        call = pl.pallas_call(kernel, f32(*x.shape), in_specs=[HBM], out_specs=HBM)
        return call(x).sum()

    assert "pad the array" in refusal(pl.MemorySpaceError, gradient, f32(20, 128))
    check("mosaic", gradient, ramp(24, 128), expected=np.ones((24, 128), np.float32))


def test_a_revisited_output_block():
    call = blocked((16, 128), (8, 128), lambda i, j: (j, 0), grid=(3, 2))
    assert "returns to it" in refusal(pl.HazardError, *call)


@pytest.mark.parametrize("dtype, remedy", [("int64", "emulate_int64=True"), ("float64", "float32")])
def test_64_bit_types(dtype, remedy):
    with jax.enable_x64():
        message = refusal(
            pl.UnsupportedDtypeError, elementwise(lambda x: x.astype(dtype)), i32(8, 128)
        )
    assert f"TPU v5e has no {dtype} (convert_element_type int32 -> {dtype})" in message
    assert remedy in message


@pytest.mark.parametrize(
    "dtype, index, words",
    [("float32", np.s_[:, 8:136], "8:136 of the last"), ("bfloat16", np.s_[3:5], "multiples of 2")],
)
def test_a_misaligned_copy(dtype, index, words):
    x = np.zeros((16, 256), jnp.dtype(dtype))
    call = pl.pallas_call(
        lambda x, out: pltpu.sync_copy(x.at[index], out), x[index], in_specs=[HBM]
    )
    assert words in refusal(pl.TilingError, call, x)


def barrier(out):
    pl.semaphore_wait(pltpu.get_barrier_semaphore(), 0)


def two_cores(out, sem):
    pltpu.core_barrier(sem, core_axis_name="core")


@pytest.mark.parametrize(
    "words, call",
    [
        ("without a collective_id", pl.pallas_call(barrier, f32(8, 128))),
        (
            "dimension_semantics has 1",
            pl.pallas_call(
                lambda out: None, f32(8, 128), compiler_params=pltpu.CompilerParams(["parallel"])
            ),
        ),
        (
            "is scratch in HBM",
            pl.pallas_call(lambda *_: None, f32(8), scratch_shapes=[pltpu.HBM((8,), np.float32)]),
        ),
        (
            "2 cores signal each other, and a device has 1",
            pl.kernel(
                two_cores,
                f32(8),
                mesh=pltpu.TensorCoreMesh(axis_name="core", num_cores=2),
                scratch_types=[pltpu.SemaphoreType.REGULAR],
            ),
        ),
    ],
    ids=["barrier", "semantics", "scratch", "cores"],
)
def test_calls_that_a_tpu_cannot_express(words, call):
    assert words in refusal(pl.UnsupportedKernelError, call)


@pytest.mark.parametrize("rows", [34, 9])
def test_the_block_that_is_offered_for_a_window_keeps_its_halo(rows):
    def shifted(rows, size):
        window = pl.BlockSpec((pl.Element(rows), pl.Element(128)), lambda i: (8 * i, 0))
        tile, x = (
            pl.BlockSpec((8, 128), lambda i: (i, 0)),
            np.arange(64 * 128.0, dtype="f").reshape(64, 128),
        )
        kernel = lambda x_ref, o_ref: o_ref.set(through_a_view(x_ref)[size - 8 : size])
        call = pl.pallas_call(
            kernel, x[:16], grid=(2,), in_specs=[window], out_specs=tile, interpret="mosaic"
        )
        np.testing.assert_array_equal(call(x), x[size - 8 : size + 8])

    with pytest.raises(pl.TilingError) as refusal:
        shifted(rows, rows)
    shifted(int(re.search(r"\((\d+), 128\)", refusal.value.remedy)[1]), rows)
