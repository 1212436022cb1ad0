"""The shared expansions of elementwise ops, forced by a matrix that lacks their native cells."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from minipallas import lowering
from minipallas.lowering.expansions import casts
from minipallas.triton.target import TARGETS
from tests.differential.values import assert_same, edge_values, edges
from tests.helpers import elementwise
from tests.triton.harness import Runner, on_values

UNARY = (
    *("exp2", "expm1", "log1p", "rsqrt", "cbrt", "tan", "asin", "acos", "atan", "ceil", "round"),
    *("sinh", "cosh", "tanh", "asinh", "acosh", "atanh", "erf", "erfc", "erf_inv"),
)


def without(*ops):
    target = TARGETS["sm90"]
    for op in ops:
        target = target.with_matrix(target.matrix.removing(op))
    return lowering.override(target)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_relative_precision_from_tiny_to_huge(dtype):
    rng = np.random.default_rng(0)
    sizes = np.exp(rng.uniform(-30, 30, 300)) * rng.choice([-1, 1], 300)
    x = np.concatenate([rng.uniform(-1, 1, 300), rng.uniform(-9, 9, 300), sizes]).astype(dtype)
    x = np.concatenate([x, edges(dtype, small=True)])

    def fn(x):
        return {name: getattr(lax, name)(x) for name in UNARY} | {"atan2": lax.atan2(x, x[::-1])}

    with jax.enable_x64():
        with without(*UNARY, "atan2"):
            actual = on_values(fn, interpret="triton")(x)
        expected = jax.jit(fn)(x.astype(np.float64))
    info = np.finfo(dtype)
    for name, exact in expected.items():
        tolerance = 1e-13 if dtype == "float64" else 4 * info.eps
        with np.errstate(over="ignore"):
            wanted = np.asarray(exact).astype(dtype)
        np.testing.assert_allclose(actual[name], wanted, tolerance, 1e4 * info.tiny, err_msg=name)


@pytest.mark.parametrize("mode", ["triton", "mosaic"])
def test_logistic_in_float8_rounds_at_each_step_as_jax_does(mode):
    x = np.arange(256, dtype=np.uint8).view(jnp.float8_e4m3fn).reshape(2, 128)
    assert_same(elementwise(lax.logistic, interpret=mode)(x), jax.jit(lax.logistic)(x))


def test_gamma_functions():
    x = np.concatenate([np.linspace(-6.3, 40, 200), [1, 2, 1e-3, 1e9, np.inf]]).astype(np.float32)
    with without("lgamma"):
        Runner("simulated").check(lambda x: (lax.lgamma(x), lax.digamma(x)), x, rounds=True)


@pytest.mark.skipif(not hasattr(lax, "fma"), reason="this JAX has no fma")
def test_fma_keeps_what_a_product_would_round_away():
    a, b = np.random.default_rng(0).standard_normal((2, 100), np.float32)
    with without("fma"):
        Runner("simulated").check(lax.fma, a, b, -(a * b))


@pytest.mark.parametrize("dtype", ["int32", "uint32", "int8"])
def test_integer_ops(dtype):
    def fn(x):
        return -x, abs(x), ~x, lax.population_count(x), lax.clz(x)

    with without("neg", "abs", "not", "population_count", "clz"):
        Runner("simulated").check(fn, edge_values(dtype, (200,)))


@pytest.mark.parametrize(
    "name", ["float16", "float8_e4m3fn", "float8_e5m2", "float8_e3m4", "float8_e5m2fnuz"]
)
def test_narrow_floats_in_software_on_every_code_and_every_tie(name):
    dtype = jnp.dtype(name)
    codes = np.arange(256**dtype.itemsize).astype(f"u{dtype.itemsize}")
    values = codes.view(dtype).astype(np.float32)
    assert_same(casts.decode_float(jnp.asarray(codes, np.int32), dtype), values)

    with np.errstate(all="ignore"):
        ties = (values[:-1] + values[1:]) / 2
        x = np.concatenate([values, values * 1.04, ties, np.nextafter(ties, 0), edges("float32")])
        expected = x.astype(dtype)
    encoded = np.asarray(casts.encode_float(jnp.asarray(x), dtype)).astype(codes.dtype)
    assert_same(encoded.view(dtype), expected)


def test_unsigned_conversions_from_signed_ones():
    words = np.random.default_rng(0).integers(0, 2**32, 500, np.uint32)
    assert_same(casts.uint32_to_float32(jnp.asarray(words)), words.astype(np.float32))
    floats = jnp.concatenate([words.astype(np.float32), edges("float32")])
    assert_same(casts.float32_to_uint32(floats), floats.astype(np.uint32))
