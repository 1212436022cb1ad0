"""Hints, prints, inline assembly, GPU models, and what the target refuses."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import minipallas as pl
from minipallas import triton as plt
from minipallas.core import errors
from tests.helpers import like
from tests.triton.harness import compile_for, lower_for, on_values, targeting, triton_ir

X = np.linspace(-2, 2, 24, dtype=np.float32)


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_approx_tanh(run, dtype):
    actual = run(functools.partial(on_values, plt.approx_tanh), X.astype(dtype))
    np.testing.assert_allclose(actual.astype(np.float32), np.tanh(X), atol=1e-2)


def test_each_chip_uses_the_instructions_that_it_has():
    call, x = (
        on_values(lambda x: plt.approx_tanh(x).astype(jnp.float8_e4m3fn)),
        X.astype("bfloat16"),
    )
    hopper, ampere, rocm = (triton_ir(call, x, chip=chip) for chip in ("sm90", "sm80", "rocm"))
    assert "tanh.approx.bf16" in hopper and "tt.fp_to_fp" in hopper
    assert "tanh.approx.f32" in ampere and "tt.fp_to_fp" not in ampere
    assert "__ocml_tanh_f32" in rocm and "__nv_" not in rocm


def assembly(text, x):
    return plt.elementwise_inline_asm(
        text, args=[x], constraints="=f,f", pack=1, result_shape_dtypes=[x]
    )[0]


def test_inline_assembly(run):
    actual = run(functools.partial(on_values, lambda x: assembly("ex2.approx.f32 $0, $1;", x)), X)
    np.testing.assert_allclose(actual, np.exp2(X), rtol=1e-5)


def test_the_simulator_does_not_guess_at_assembly():
    with pytest.raises(errors.SimulatorGapError, match="cvt.rni.f32.f32"):
        on_values(lambda x: assembly("cvt.rni.f32.f32 $0, $1;", x), interpret="triton")(X)


def promising(x, start, out):
    first = pl.multiple_of(start[...] * 3, 12)
    out[...] = x[plt.max_contiguous(first + jnp.arange(8), 8)]


@pytest.mark.quick
def test_promises(run):
    args = X, np.int32(4)
    np.testing.assert_array_equal(run.call(promising, like(X[:8]), *args), X[12:20])
    text = triton_ir(pl.pallas_call(promising, like(X[:8])), *args)
    assert "tt.divisibility = dense<4>" in text and "tt.contiguity = dense<8>" in text


def printing(x, out):
    pl.debug_print("plain")
    pl.debug_print("first:", x[0].astype(jnp.bfloat16))
    pl.debug_print("a = {} and b = {}", x[-2:].astype(np.int8), jnp.uint32(2**31))
    out[...] = x[...]


@pytest.mark.quick
def test_debug_print(capfd):
    pl.pallas_call(printing, like(X), interpret="triton")(X)
    assert [
        line.removeprefix("pid (0, 0, 0) ").strip() for line in capfd.readouterr().out.splitlines()
    ] == [
        "plain",
        "idx () first: -2.000000",
        "idx (0) a = 1",
        "idx (1) a = 2",
        "idx () and b = 2147483648",
    ]


def checking(x, out):
    pl.debug_check(x[0] > 0, "x starts above zero")
    out[...] = x[...]


def test_debug_check():
    with pl.enable_debug_checks(), pytest.raises(errors.FailedCheckError, match="starts above"):
        pl.pallas_call(checking, like(X), interpret="triton")(X)


@pytest.mark.compilers
def test_prints_and_checks_compile():
    compile_for("sm90", pl.pallas_call(printing, like(X)), X)
    with pl.enable_debug_checks():
        compile_for("sm90", pl.pallas_call(checking, like(X)), X)


def test_random_numbers(run):
    run.check(
        lambda data: jax.random.bits(jax.random.wrap_key_data(data), (3, 5)), np.uint32([1, 2])
    )


def test_gpu_info():
    assert plt.get_gpu_info_from_version(plt.GpuVersion.A10).compute_capability == 86
    with targeting("sm80"):
        assert plt.is_gpu_device() and plt.get_gpu_info().gpu_version is plt.GpuVersion.A100
    with targeting("rocm"):
        assert plt.get_gpu_info() == plt.GpuInfo(
            gpu_version=None, arch_name="gfx942", compute_capability=0
        )


def copying(x, out, *scratch):
    out[...] = x[...]


@pytest.mark.parametrize(
    ("kernel", "x", "options", "error", "words"),
    [
        (
            copying,
            X,
            {"in_specs": [pl.BlockSpec(memory_space=pl.HOST)]},
            errors.MemorySpaceError,
            "host's memory",
        ),
        (copying, X.astype(np.complex64), {}, errors.UnsupportedDtypeError, "real and imaginary"),
        (
            lambda x, out: pl.debug_print("", x[...]),
            np.ones((1025, 1000), np.int32),
            {},
            errors.MemoryLimitError,
            "power of 2",
        ),
        (
            lambda x, out: out.set(plt.load(x, cache_modifier=".xx")),
            X,
            {},
            errors.UnsupportedOpError,
            "cache_modifier is '.xx'",
        ),
    ],
)
def test_refusals(kernel, x, options, error, words):
    with pytest.raises(error, match=words) as info:
        lower_for("sm90", pl.pallas_call(kernel, like(x), **options), x)
    assert info.value.remedy and info.value.location.file == __file__


def with_gpu(kind):
    device = jax.sharding.AbstractDevice(kind, None, "gpu")
    return jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), (), abstract_device=device))


@pytest.mark.quick
@pytest.mark.parametrize(
    "kind, capability",
    [("NVIDIA L40S", 89), ("NVIDIA A10G", 86), ("NVIDIA H20", 90), ("Tesla V100-SXM2", 70)],
)
def test_a_gpu_that_has_no_version(kind, capability):
    with with_gpu(kind):
        assert plt.get_gpu_info().compute_capability == capability


@pytest.mark.quick
@pytest.mark.parametrize("interpret", ["triton", "ptx"])
def test_an_unknown_gpu_is_not_taken_for_an_h100(interpret):
    x = np.zeros(4, np.float32)
    call = pl.pallas_call(lambda x_ref, o_ref: None, x, interpret=interpret)
    with with_gpu("NVIDIA X9"), pytest.raises(pl.ArgumentError, match="'NVIDIA X9'"):
        call(x)
