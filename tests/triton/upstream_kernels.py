"""Kernels that upstream Pallas lowers, to prove the simulator independent of our own lowering.

Run as a program, this lowers each with upstream and pickles its custom call beside the value that
plain JAX gives. It is the only code in these tests that imports upstream.
"""

import pickle
import sys
import warnings

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from minipallas.tools.workbench.upstream_ir import text_of
from minipallas.triton.compilers.xla import calls_in
from tests.triton.harness import lower_for

CASES = {}


def floats(*shape, dtype=np.float32, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def integers(low, high, *shape, dtype=np.int32, seed=0):
    return np.random.default_rng(seed).integers(low, high, shape).astype(dtype)


def case(build):
    """`build(pl, plt)` returns the kernel, its arguments, the expected value and call options."""
    CASES[build.__name__] = build
    return build


def on_values(name, fn, *args):
    def build(pl, plt):
        def kernel(*refs):
            refs[-1][...] = fn(*(ref[...] for ref in refs[:-1]))

        return kernel, args, jax.jit(fn)(*args), {}

    CASES[name] = build


X, Y = floats(16, 32), floats(16, 32, seed=1)
BYTES = integers(-128, 128, 64, dtype=np.int8)
WORDS = integers(1, 2**32, 64, dtype=np.uint32)

on_values("arithmetic", lambda x, y: x * y - x / (y * y + 1), X, Y)
on_values("libdevice", lambda x: jnp.tanh(x) + jnp.log1p(jnp.exp(x)) + jnp.sin(x) ** 3, X)
on_values("two_argument_maths", lambda x, y: jnp.arctan2(x, y) + jnp.abs(x) ** y, X, Y)
on_values("wrap_around", lambda x: x * x + x, BYTES)
on_values("signed_division", lambda x: x // 7 + lax.rem(x, jnp.int8(5)), BYTES)
on_values("unsigned_order", lambda x: jnp.where(x > 2**30, jnp.maximum(x, 5), x % 7), WORDS)
on_values("shifts", lambda x: (x >> 7) ^ (x << 9) | ~x & 255, WORDS)
on_values("bit_counts", lambda x: lax.clz(x) + lax.population_count(x), WORDS.view(np.int32))
on_values("booleans", lambda p, x: p ^ (x > 0), X > 0.5, Y)
on_values("saturating_cast", lambda x: (x * 200).astype(jnp.int8), X)
on_values("bfloat16", lambda x: x * x, X.astype(jnp.bfloat16))
on_values("float8", lambda x: x.astype(jnp.float8_e4m3fn), X)
on_values("bitcast", lambda x: lax.bitcast_convert_type(x, jnp.int32) >> 23, X)
on_values("packed_int4", lambda x: x.astype(jnp.int32), integers(-8, 8, 8, 16, dtype=jnp.int4))
on_values("softmax", lambda x: jnp.exp(x - x.max(1)[:, None]) / jnp.exp(x).sum(), X)
on_values("argmax", lambda x: jnp.argmax(x, 1) - jnp.argmin(x, 1), np.round(X))
on_values("cumsum", lambda x: jnp.cumsum(x, 0), integers(-9, 9, 16, 8))
on_values("transposed_dot", lambda x, y: x @ y.T, X, Y)
on_values(
    "integer_dot",
    lambda x: jnp.dot(x, x, preferred_element_type=jnp.int32),
    integers(-128, 128, 32, 32, dtype=np.int8),
)
on_values("split_and_stack", lambda x: jnp.stack(jnp.split(x.reshape(8, 64), 2, 1), -1), X)
on_values("iota", lambda x: x + lax.broadcasted_iota(x.dtype, x.shape, 1), X)
on_values("while_loop", lambda x: lax.while_loop(lambda v: v.max() < 99, lambda v: v * 2, x), X)
on_values(
    "switch",
    lambda i, x: lax.switch(i, [jnp.sin, jnp.negative, jnp.floor], x),
    np.int32(2),
    X,
)


@case
def tiled_matmul(pl, plt):
    def kernel(a, b, out):
        def step(k, total):
            return total + a[:, pl.ds(k * 16, 16)] @ b[pl.ds(k * 16, 16), :]

        out[...] = lax.fori_loop(0, 4, step, jnp.zeros(out.shape))

    a, b = floats(32, 64), floats(64, 48, seed=1)
    specs = [
        pl.BlockSpec((16, 64), lambda i, j: (i, 0)),
        pl.BlockSpec((64, 16), lambda i, j: (0, j)),
    ]
    tile = pl.BlockSpec((16, 16), lambda i, j: (i, j))
    return kernel, (a, b), a @ b, dict(grid=(2, 3), in_specs=specs, out_specs=tile)


@case
def four_grid_axes(pl, plt):
    def kernel(out):
        out[...] = sum(pl.program_id(axis) * 10**axis for axis in range(4))

    grid = (2, 3, 4, 5)
    expected = sum(index * 10**axis for axis, index in enumerate(np.indices(grid, np.int32)))
    return kernel, (), expected, dict(grid=grid, out_specs=pl.BlockSpec((None,) * 4, lambda *i: i))


@case
def masks(pl, plt):
    def kernel(x, out):
        lanes = jnp.arange(16)
        loaded = plt.load(x.at[lanes], mask=lanes < 5, other=-1.0)
        plt.store(out.at[lanes], loaded, mask=lanes < 11)

    x = floats(5)
    return kernel, (x,), np.pad(x, (0, 6), constant_values=-1), {}


@case
def gather_and_strides(pl, plt):
    def kernel(x, rows, out):
        out[...] = x[rows[...], 1::2]

    rows = integers(0, 16, 8)
    return kernel, (X, rows), X[rows, 1::2], {}


@case
def histogram(pl, plt):
    """It counts in floats, because jax 0.10.2 lowers this sum of integers as one of floats."""

    def kernel(bins, start, counts):
        plt.atomic_add(counts, bins[...], jnp.ones(32, jnp.float32))

    bins = integers(0, 8, 32)
    expected = 3 * np.bincount(bins, minlength=8).astype(np.float32)
    options = dict(grid=(3,), input_output_aliases={1: 0})
    return kernel, (bins, np.zeros(8, np.float32)), expected, options


@case
def atomic_float_maximum(pl, plt):
    def kernel(x, start, out):
        plt.atomic_max(out, slice(None), x[pl.program_id(0)])

    x = X - 2
    return kernel, (x, x[0] - 1), x.max(0), dict(grid=(16,), input_output_aliases={1: 0})


@case
def counter_under_a_lock(pl, plt):
    def kernel(_, __, count, lock):
        lax.while_loop(lambda _: plt.atomic_cas(lock, 0, 1) == 1, lambda x: x, 0)
        seen = count[...]
        plt.debug_barrier()  # With jax 0.10.2 every thread loads it, and upstream orders nothing.
        count[...] = seen + 1
        plt.atomic_xchg(lock, (), 0)

    zero = np.int32(0)
    options = dict(grid=(7,), input_output_aliases={0: 0, 1: 1})
    return kernel, (zero, zero), [np.int32(7), zero], options


@case
def approximate_tanh(pl, plt):
    def kernel(x, out):
        out[...] = plt.approx_tanh(x[...])
        plt.debug_barrier()

    return kernel, (X,), np.tanh(X), {}


def lower_all():
    from jax.experimental import pallas as pl
    from jax.experimental.pallas import triton as plt

    for name, build in CASES.items():
        kernel, args, expected, options = build(pl, plt)
        shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), expected)
        call = pl.pallas_call(kernel, shapes, compiler_params=plt.CompilerParams(), **options)
        [kernel] = calls_in(text_of(lower_for("sm90", call, *args)))
        expected = [np.asarray(leaf) for leaf in jax.tree.leaves(expected)]
        aliases = options.get("input_output_aliases", {})
        yield name, (kernel.payload, args, expected, aliases)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    with open(sys.argv[1], "wb") as file:
        pickle.dump(dict(lower_all()), file)
