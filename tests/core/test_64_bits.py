"""Three failures that users of upstream reported, all about 64-bit types."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from numpy.testing import assert_allclose, assert_array_equal

import minipallas as pl
from minipallas import tpu as pltpu
from tests.helpers import elementwise, like, lowered_text, ramp, require_compilers

pytestmark = pytest.mark.quick
SMEM = pl.BlockSpec(memory_space=pltpu.SMEM)


@pytest.fixture
def x64():
    with jax.enable_x64():
        yield


def widening_sum(**options):
    def kernel(a_ref, b_ref, o_ref):
        a, b = a_ref[0, 0], b_ref[0, 0]
        x = (a + b).astype(jnp.int64)
        o_ref[0, 0] = x

    result = jax.ShapeDtypeStruct((1, 1), jnp.int64)
    return pl.pallas_call(kernel, result, in_specs=[SMEM, SMEM], out_specs=SMEM, **options)


WORDS = np.full((1, 1), 2**31, np.uint32), np.full((1, 1), 5, np.uint32)


def test_int64_on_a_tpu_is_a_direct_error(x64):
    with pytest.raises(pl.UnsupportedDtypeError) as caught:
        lowered_text(widening_sum(), *WORDS, platform="tpu")
    summary, place, line, remedy = str(caught.value).splitlines()
    assert summary == "TPU v5e has no int64 (convert_element_type uint32 -> int64)"
    assert "test_64_bits.py:" in place and place.endswith(", in kernel")
    assert line == "    x = (a + b).astype(jnp.int64)"
    assert remedy == "Use int32 or uint32, or pass pltpu.CompilerParams(emulate_int64=True)."


def test_int64_works_on_the_cpu_and_by_emulation(x64):
    params = pltpu.CompilerParams(emulate_int64=True)
    for call in (widening_sum(), widening_sum(compiler_params=params, interpret="mosaic")):
        assert_array_equal(call(*WORDS), np.int64([[2**31 + 5]]), strict=True)


@pytest.mark.compilers
def test_a_float32_kernel_compiles_for_a_tpu_with_x64_on(x64):
    def kernel(x_ref, o_ref):
        o_ref[...] = lax.fori_loop(0, 3, lambda i, x: x * 2 + i + 0.5, x_ref[...])

    x, spec = ramp(16, 128), pl.BlockSpec((8, 128), lambda i: (i, 0))
    call = functools.partial(pl.pallas_call, kernel, x, grid=2, in_specs=[spec], out_specs=spec)
    assert_array_equal(call(interpret="mosaic")(x), x * 8 + 7.5)
    require_compilers("tpu")
    assert pl.check(call(), x, targets="tpu", compile=True).results[0].compiled


def old_style_matmul(accumulator, size=512, **options):
    def kernel(a_ref, b_ref, o_ref):
        def step(k, total):
            part = pl.dslice(k * 32, 32)
            a = pl.load(a_ref, (pl.dslice(None), part))
            b = pl.load(b_ref, (part, pl.dslice(None)))
            total += pl.dot(a, b)
            return total

        total = lax.fori_loop(0, size // 32, step, jnp.zeros((16, 32), accumulator))
        pl.store(o_ref, (pl.dslice(None), pl.dslice(None)), total.astype(o_ref.dtype))

    return pl.pallas_call(
        kernel,
        jax.ShapeDtypeStruct((size, size), jnp.float64),
        grid=(size // 16, size // 32),
        in_specs=[
            pl.BlockSpec(lambda i, j: (i, 0), [16, size]),
            pl.BlockSpec(lambda i, j: (0, j), [size, 32]),
        ],
        out_specs=pl.BlockSpec(lambda i, j: (i, j), [16, 32]),
        **options,
    )


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(("accumulator", "error"), [(jnp.float32, 1e-4), (jnp.float64, 1e-12)])
class TestOldStyleFloat64Matmul:
    @pytest.mark.parametrize(("mode", "size"), [(True, 512), ("triton", 64)])
    def test_values(self, x64, accumulator, error, mode, size):
        a, b = np.random.default_rng(0).standard_normal((2, size, size))
        result = old_style_matmul(accumulator, size, interpret=mode)(a, b)
        assert_allclose(result, a @ b, rtol=0, atol=error)

    @pytest.mark.compilers
    def test_compiles(self, x64, accumulator, error):
        require_compilers("triton")
        a = np.zeros((512, 512))
        report = pl.check(old_style_matmul(accumulator), a, a, targets="triton", compile=True)
        assert report.results[0].compiled, report


@pytest.mark.parametrize("mode", [True, "triton"])
@pytest.mark.parametrize("fn", [lambda a: a % 2, lambda a: 1 + a], ids=["remainder", "sum"])
class TestAnX64ScopeInsideJit:
    X = np.array([0, 1, 2**31 + 1, 2**32 - 1], np.uint32)

    @staticmethod
    def through_uint64(fn, x):
        return (fn(x.astype(jnp.uint64) * 3) >> 1 | fn(x.astype(jnp.uint64))).astype(jnp.uint32)

    def test_around_the_call(self, fn, mode):
        @jax.jit
        def run(x):
            with jax.enable_x64():
                wide = elementwise(fn, interpret=mode)(x.astype(jnp.uint64) << 8)
                return (wide >> 8 | wide & 1).astype(jnp.uint32)

        wide = fn(self.X.astype(np.uint64) << 8)
        assert_array_equal(run(self.X), (wide >> 8 | wide & 1).astype(np.uint32))

    def test_inside_the_kernel(self, fn, mode):
        def kernel(x_ref, o_ref):
            with jax.enable_x64():
                o_ref[...] = self.through_uint64(fn, x_ref[...])

        result = jax.jit(pl.pallas_call(kernel, self.X, interpret=mode))(self.X)
        assert_array_equal(result, self.through_uint64(fn, self.X))


def test_no_cache_mixes_the_two_modes():
    def kernel(x_ref, o_ref):
        o_ref[...] = x_ref[...] * jnp.asarray(1).dtype.itemsize

    x = np.ones(4, np.float32)
    call = pl.pallas_call(kernel, like(x))
    for enabled in (False, True, False, True):
        with jax.enable_x64(enabled):
            for fn in (call, jax.jit(call), pl.pallas_call(kernel, like(x))):
                assert_array_equal(fn(x), x * (8 if enabled else 4))
