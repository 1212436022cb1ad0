"""Arrays are computed late, and still have the values that they had when they were made."""

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import minipallas as pl
from minipallas import tpu as pltpu
from tests.helpers import lowered_text, ramp

X = np.asarray(ramp(24, 40))

VIEWS = {
    "reshape": lambda ref: ref.reshape(12, 80),
    "bitcast": lambda ref: ref.bitcast(jnp.int32),
    "both": lambda ref: ref.reshape(12, 80).at[2:4].bitcast(jnp.int32),
}


def natively(kernel):
    call = pl.pallas_call(kernel, X)
    (result,) = pl.check(call, X, targets="cpu").results
    assert result.path.startswith("native code")
    return call(X)


@pytest.mark.parametrize("in_a_loop", [False, True])
@pytest.mark.parametrize("view", VIEWS)
def test_a_load_outlives_a_write_through_a_view_of_scoped_memory(view, in_a_loop, machine):
    def kernel(x_ref, out_ref):
        def scoped(ref):
            def clear(*_):
                part = VIEWS[view](ref)
                part[...] = jnp.zeros(part.shape, part.dtype)

            ref[...] = x_ref[...] * 2
            before = ref[...]
            lax.fori_loop(0, 2, clear, None) if in_a_loop else clear()
            out_ref[...] = before

        pl.run_scoped(scoped, pltpu.VMEM(X.shape, X.dtype))

    np.testing.assert_array_equal(natively(kernel), X * 2)


SHUFFLES = {
    "view": lambda x: x.reshape(12, 10, 8).transpose(1, 0, 2),
    "recipe": lambda x: x.reshape(12, 10, 8).transpose(1, 0, 2) + 1,
    "across rows": lambda x: x.reshape(40, 24).T,
}


@pytest.mark.parametrize("is_loaded", [False, True])
@pytest.mark.parametrize("shuffle", SHUFFLES)
def test_a_long_chain_of_reshapes_and_transposes_compiles(shuffle, is_loaded, machine):
    def shuffled(x):
        for _ in range(30):
            x = SHUFFLES[shuffle](x)
        return x.reshape(X.shape).astype(X.dtype)

    def kernel(x_ref, out_ref):
        out_ref[...] = shuffled(x_ref[...] if is_loaded else jnp.arange(X.size))

    np.testing.assert_array_equal(natively(kernel), shuffled(X if is_loaded else np.arange(X.size)))


@pytest.mark.parametrize("path", ["native", "xla"])
def test_writes_through_views_of_two_widths(path):
    def kernel(x_ref, out_ref):
        out_ref[...] = x_ref[...]
        halves, bytes_ = out_ref.bitcast(jnp.int16), out_ref.bitcast(jnp.int8)
        halves[...] = halves[...][::-1]
        bytes_[1:4] = bytes_[0:3]

    x = X.astype(np.uint32) * 1000003
    expected = (x << 16 | x >> 16)[::-1].copy()
    expected[0] = expected[0] << 8 | expected[0] & 0xFF
    with pl.force_cpu_path(path):
        np.testing.assert_array_equal(pl.pallas_call(kernel, x)(x), expected)


@pytest.mark.parametrize("path", ["native", "xla"])
def test_a_slice_of_a_slice_is_moved_inside_each(path):
    def kernel(starts_ref, x_ref, out_ref):
        rows = lax.dynamic_slice_in_dim(x_ref[...], starts_ref[0], 6)
        out_ref[...] = lax.dynamic_slice_in_dim(rows, starts_ref[1], 3)

    with pl.force_cpu_path(path):
        call = pl.pallas_call(kernel, X[:3])
        for starts, first in ((6, 5), 9), ((21, 1), 19):
            np.testing.assert_array_equal(call(np.int32(starts), X), X[first : first + 3])


def test_copies_of_computed_sizes_share_their_code(machine):
    sizes, x = np.int32([3, 0, 8, 1, 5, 2]), np.arange(48 * 32, dtype=np.float32).reshape(48, 32)

    def copies(count):
        def kernel(sizes_ref, x_ref, o_ref, semaphore):
            o_ref[...] = jnp.zeros_like(o_ref)
            for n in range(count):
                rows = pl.ds(sizes_ref[n] + 7 * n, sizes_ref[n])
                pltpu.async_copy(x_ref.at[rows], o_ref.at[rows], semaphore).wait()

        return pl.pallas_call(kernel, x, scratch_shapes=[pltpu.SemaphoreType.DMA])

    expected = np.zeros_like(x)
    for n, size in enumerate(sizes):
        expected[size + 7 * n :][:size] = x[size + 7 * n :][:size]
    np.testing.assert_array_equal(copies(6)(sizes, x), expected)
    few, many = (lowered_text(copies(n), sizes, x, platform="cpu") for n in (2, 6))
    assert few.count(" = phi ") == many.count(" = phi ") > 0
