"""Dots of every shape, dtype and precision."""

import functools

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import minipallas as pl
from minipallas import triton as plt
from minipallas.triton.dialect import Precision
from tests.helpers import like
from tests.triton.harness import on_values, targeting, triton_ir

Preset = lax.DotAlgorithmPreset


def whole(*shape, dtype=np.float32, seed=0):
    """Small whole numbers, whose products are exact even in TF32 and float8."""
    return np.random.default_rng(seed).integers(-3, 4, shape).astype(dtype)


@pytest.mark.parametrize(
    ("spec", "lhs", "rhs"),
    [
        ("k,k", (37,), (37,)),
        ("mk,k", (20, 37), (37,)),
        ("m,n", (5,), (9,)),
        ("mk,kn", (3, 5), (5, 2)),
        ("mk,kn", (70, 3), (3, 40)),
        ("km,nk", (37, 20), (24, 37)),
        ("bmk,bkn->bmn", (3, 17, 20), (3, 20, 18)),
        ("amkj,jnak->nam", (2, 20, 3, 7), (7, 18, 2, 3)),
    ],
)
def test_shapes(run, spec, lhs, rhs):
    run.check(functools.partial(jnp.einsum, spec), whole(*lhs), whole(*rhs, seed=1))


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize(
    ("lhs", "rhs", "result", "sizes"),
    [
        ("float64", "float64", "float64", (4, 40, 40)),
        ("float32", "float32", "float64", (16, 16, 16)),
        ("int8", "int8", "int32", (32, 16, 32)),
        ("uint8", "int8", "int32", (16, 16, 16)),
        ("int64", "int64", "int64", (32, 70, 32)),
        ("int8", "bfloat16", "float32", (16, 16, 16)),
        ("float8_e4m3fn", "float8_e5m2", "float32", (16, 32, 16)),
        ("float16", "bfloat16", "float32", (16, 16, 16)),
    ],
)
def test_dtypes(run, lhs, rhs, result, sizes):
    m, k, n = sizes
    a, b = whole(m, k, dtype=lhs), whole(k, n, dtype=rhs, seed=1)
    dot = functools.partial(lax.dot, preferred_element_type=result)
    actual = run(functools.partial(on_values, dot), a, b)
    np.testing.assert_array_equal(actual, a.astype(result) @ b.astype(result), strict=True)


def test_garbage_in_the_padding_does_not_reach_the_product(run):
    run.check(
        lambda a, b: (1 / a) @ (1 / b), np.ones((20, 19), np.float32), np.ones((19, 20), np.float32)
    )


@pytest.mark.parametrize(
    ("precision", "error"),
    [
        ("highest", 1e-5),
        (Preset.DEFAULT, 3e-2),
        (Preset.F16_F16_F16, 1e-1),
        (Preset.F16_F16_F32, 3e-2),
        (Preset.BF16_BF16_BF16, 3e-1),
        (Preset.BF16_BF16_F32, 1e-1),
        (Preset.BF16_BF16_F32_X3, 1e-3),
        (Preset.BF16_BF16_F32_X6, 2e-5),
        (Preset.BF16_BF16_F32_X9, 2e-5),
        (Preset.TF32_TF32_F32, 3e-2),
        (Preset.TF32_TF32_F32_X3, 5e-5),
        (Preset.F32_F32_F32, 1e-5),
    ],
)
def test_precisions(run, precision, error):
    a, b = np.random.default_rng(0).standard_normal((2, 32, 32), np.float32)
    actual = run(
        functools.partial(on_values, functools.partial(plt.dot, precision=precision)), a, b
    )
    assert np.abs(actual - a.astype(np.float64) @ b).max() < error


@pytest.mark.parametrize(
    ("precision", "spelling", "count"),
    [
        (None, f"inputPrecision = {Precision.TF32}", 1),
        ("highest", f"inputPrecision = {Precision.IEEE}", 1),
        (Preset.TF32_TF32_F32_X3, f"inputPrecision = {Precision.TF32X3}", 1),
        (Preset.BF16_BF16_F32_X6, "tt.dot", 6),
    ],
)
def test_the_precision_reaches_the_compiler(precision, spelling, count):
    """The simulator multiplies in float32 whatever is asked, so only the IR can show this."""
    call = on_values(functools.partial(jnp.dot, precision=precision))
    assert triton_ir(call, whole(16, 16), whole(16, 16)).count(spelling) == count


@pytest.mark.compilers
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "int8", "float8_e4m3fn", "float32"])
def test_a_t4_multiplies_without_tensor_cores(dtype):
    a, b = whole(32, 64, dtype=dtype), whole(64, 16, dtype=dtype, seed=1)
    with targeting("sm75"):
        product = on_values(plt.dot, interpret="ptx")(a, b)
    np.testing.assert_array_equal(product, a.astype(np.float64) @ b.astype(np.float64))


@pytest.mark.parametrize("dtype", ["uint8", "int32"])
def test_rocm_multiplies_wide_integers_without_a_dot(dtype):
    a, b = (np.random.default_rng(n).integers(0, 2**31, (20, 20)).astype(dtype) for n in (0, 1))
    assert "tt.dot" not in triton_ir(on_values(plt.dot), a, b, chip="rocm")
    with targeting("rocm"):
        product = on_values(plt.dot, interpret="triton")(a, b)
    np.testing.assert_array_equal(product, a.astype(np.int32) @ b.astype(np.int32))


def test_a_t4_takes_a_large_dot_in_a_loop():
    """Each product is an instruction there, and too many would take minutes to compile."""
    x = whole(128, 64, dtype="float16")
    loops = ["scf.for" in triton_ir(on_values(plt.dot), x, x.T, chip=c) for c in ("sm75", "sm80")]
    assert loops == [True, False]


def test_infinity_survives_the_split_into_bfloat16_pieces(run):
    a = np.ones((16, 16), np.float32)
    a[0, 0] = np.inf
    dot = functools.partial(jnp.dot, precision=Preset.BF16_BF16_F32_X3)
    np.testing.assert_array_equal(run(functools.partial(on_values, dot), a, a), a @ a)


def test_operands_larger_than_shared_memory(run):
    run.check(jnp.dot, whole(32, 1024), whole(1024, 32, seed=1))


def test_a_pipeline_that_would_overfill_shared_memory_gets_fewer_stages(run):
    def kernel(a, b, out):
        def step(i, total):
            return total + plt.dot(a[:, pl.ds(i * 256, 256)], b[pl.ds(i * 256, 256), :])

        out[...] = lax.fori_loop(0, 4, step, jnp.zeros(out.shape))

    a, b = whole(128, 1024, dtype="float16"), whole(1024, 128, dtype="float16", seed=1)
    expected = a.astype(np.float32) @ b.astype(np.float32)
    np.testing.assert_array_equal(run.call(kernel, like(expected), a, b), expected)
