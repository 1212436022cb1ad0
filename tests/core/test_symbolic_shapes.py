"""One export with static blocks serves arrays of any size."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import export
from jax._src.interpreters.mlir import refine_polymorphic_shapes

import minipallas as pl
from minipallas import tpu as pltpu
from tests.helpers import copy_kernel, like, ramp


def symbolic(*shapes, dtype=np.float32):
    scope = export.SymbolicScope()
    return [jax.ShapeDtypeStruct(export.symbolic_shape(x, scope=scope), dtype) for x in shapes]


def exported(fn, *shapes, platform="cpu", **options):
    return export.export(jax.jit(fn), platforms=[platform])(*symbolic(*shapes, **options))


def tiles(x, **options):
    def kernel(x_ref, out_ref):
        out_ref[...] = x_ref[...] + (pl.program_id(0) + pl.num_programs(1)).astype(x.dtype)

    tile = pl.BlockSpec((8, 128), lambda i, j: (i, j))
    grid = pl.cdiv(x.shape[0], 8), pl.cdiv(x.shape[1], 128)
    return pl.pallas_call(kernel, like(x), grid=grid, in_specs=[tile], out_specs=tile, **options)(x)


def matmul(a, b):
    def kernel(a_ref, b_ref, out_ref, sum_ref):
        @pl.when(pl.program_id(1) == 0)
        def _():
            sum_ref[...] = jnp.zeros_like(sum_ref)

        sum_ref[...] += a_ref[...] @ b_ref[...]
        out_ref[...] = sum_ref[...]

    return pl.pallas_call(
        kernel,
        jax.ShapeDtypeStruct((a.shape[0], 128), a.dtype),
        grid=(a.shape[0] // 8, a.shape[1] // 128),
        in_specs=[
            pl.BlockSpec((8, 128), lambda i, k: (i, k)),
            pl.BlockSpec((128, 128), lambda i, k: (k, 0)),
        ],
        out_specs=pl.BlockSpec((8, 128), lambda i, k: (i, 0)),
        scratch_shapes=[pltpu.VMEM((8, 128), a.dtype)],
    )(a, b)


@pytest.mark.quick
@pytest.mark.parametrize("aliases", [{}, {0: 0}])
def test_any_shape_with_overhanging_blocks(aliases):
    call = exported(lambda x: tiles(x, input_output_aliases=aliases), "m, n").call
    for rows, columns in (1, 1), (8, 128), (21, 300):
        x = ramp(rows, columns)
        want = x + (np.arange(rows) // 8)[:, None] + pl.cdiv(columns, 128)
        np.testing.assert_array_equal(call(x), want)


def test_a_sum_along_a_symbolic_dimension():
    call = exported(matmul, "8 * m, 128 * k", "128 * k, 128").call
    for m, k in (8, 128), (24, 384):
        a, b = ramp(m, k) % 5, ramp(k, 128) % 3
        np.testing.assert_array_equal(call(a, b), a @ b)


@pytest.mark.parametrize("batch", ["3", "b"])
def test_under_vmap_and_jvp(batch):
    def fn(x):
        return jax.vmap(lambda x: jax.jvp(tiles, (x,), (x,)))(x)

    x = ramp(3, 16, 128)
    primal, tangent = exported(fn, f"{batch}, m, 128").call(x)
    np.testing.assert_array_equal(primal, jax.vmap(tiles)(x))
    np.testing.assert_array_equal(tangent, x)


def test_squeezed_dimensions_and_a_static_grid():
    def fn(x):
        block = pl.BlockSpec((None, None, None, 4), lambda i: (i, 1, 0, 0))
        options = dict(in_specs=[block], out_specs=block, input_output_aliases={0: 0})
        return pl.pallas_call(lambda x, out: out.set(-x[...]), like(x), grid=2, **options)(x)

    x = ramp(3, 2, 2, 4)
    want = x.copy()
    want[:2, 1, 0] *= -1
    np.testing.assert_array_equal(exported(fn, "a, b, c, 4").call(x), want)


@pytest.mark.quick
@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
def test_an_export_for_a_tpu_is_refined_when_it_is_called(dtype):
    artifact = exported(matmul, "8 * m, 128 * k", "128 * k, 128", platform="tpu")
    assert "-> tensor<?x128xf32>" in artifact.mlir_module()

    artifact = exported(tiles, "m, n", platform="tpu", dtype=dtype)
    x = jax.ShapeDtypeStruct((24, 256), dtype)
    lowered = jax.jit(artifact.call).trace(x).lower(lowering_platforms=("tpu",))
    refined = str(refine_polymorphic_shapes(lowered.compiler_ir()))  # As the compiler does first.
    (call,) = [line for line in refined.splitlines() if "@tpu_custom_call" in line]
    assert "?" not in call.rpartition(" : ")[2]
    assert call.count("tensor<24x256x") == 2


def test_refusals():
    with pytest.raises(pl.ArgumentError, match=r"x_ref \(args\[0\]\).*no static block along m"):
        exported(lambda x: pl.pallas_call(copy_kernel, like(x))(x), "m, 128")
    with pytest.raises(pl.ArgumentError, match="block_shape"):
        exported(
            lambda x: pl.pallas_call(copy_kernel, like(x), in_specs=[pl.BlockSpec(x.shape)])(x), "m"
        )
    with pytest.raises(pl.UnsupportedKernelError, match=r"Triton.*the shape \(m, n\)"):
        exported(tiles, "m, n", platform="cuda")
    with pytest.raises(pl.UnsupportedKernelError, match="static in this interpret mode"):
        exported(lambda x: tiles(x, interpret="checked"), "m, n")


@pytest.mark.parametrize(
    "make",
    [jnp.ones, lambda shape: pl.run_scoped(lambda ref: ref[0], pltpu.VMEM(shape, np.float32))],
    ids=["array", "scoped"],
)
def test_a_kernel_makes_nothing_of_symbolic_size(make):
    def fn(x):
        def kernel(out_ref):
            out_ref[...] = make(x.shape).sum()

        return pl.pallas_call(kernel, like(np.float32(0)))()

    with pytest.raises(pl.ArgumentError, match=r"symbolic shape \(m,\)"):
        exported(fn, "m")


def test_scratch_of_symbolic_size():
    with pytest.raises(pl.ArgumentError, match=r"scratch_shapes\[0\] has the symbolic shape"):
        exported(lambda x: tiles(x, scratch_shapes=[pltpu.VMEM(x.shape, x.dtype)]), "m, 128")
