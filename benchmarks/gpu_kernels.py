"""GPU workloads, each as a kernel and as plain JAX.

A kernel's first two arguments are the `pl` and `plt` modules of an implementation of Pallas. The
ported ones are written for a TPU, so only minipallas runs them on a GPU.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from minipallas import tpu as pltpu


def _dot(a, b):
    return jnp.dot(a, b, preferred_element_type=jnp.float32)


def matmul(pl, plt, a, b, **options):
    rows, inner, columns = 128, 64, 128
    (m, k), n = a.shape, b.shape[1]

    def kernel(a_ref, b_ref, out_ref):
        def step(i, total):
            part = pl.ds(i * inner, inner)
            return total + _dot(a_ref[:, part], b_ref[part, :])

        total = lax.fori_loop(0, k // inner, step, jnp.zeros((rows, columns), jnp.float32))
        out_ref[...] = total.astype(out_ref.dtype)

    return pl.pallas_call(
        kernel,
        jax.ShapeDtypeStruct((m, n), a.dtype),
        grid=(m // rows, n // columns),
        in_specs=[
            pl.BlockSpec((rows, k), lambda i, j: (i, 0)),
            pl.BlockSpec((k, columns), lambda i, j: (0, j)),
        ],
        out_specs=pl.BlockSpec((rows, columns), lambda i, j: (i, j)),
        compiler_params=plt.CompilerParams(num_warps=8, num_stages=3),
        **options,
    )(a, b)


def ported_matmul(pl, plt, a, b, **options):
    """`matmul` as it is written for a TPU: K is an axis of the grid, and the total is scratch."""
    rows, inner, columns = 128, 64, 128
    (m, k), n = a.shape, b.shape[1]

    def kernel(a_ref, b_ref, out_ref, total_ref):
        @pl.when(pl.program_id(2) == 0)
        def _():
            total_ref[...] = jnp.zeros_like(total_ref)

        total_ref[...] += _dot(a_ref[...], b_ref[...])

        @pl.when(pl.program_id(2) == pl.num_programs(2) - 1)
        def _():
            out_ref[...] = total_ref[...].astype(out_ref.dtype)

    return pl.pallas_call(
        kernel,
        jax.ShapeDtypeStruct((m, n), a.dtype),
        grid=(m // rows, n // columns, k // inner),
        in_specs=[
            pl.BlockSpec((rows, inner), lambda i, j, step: (i, step)),
            pl.BlockSpec((inner, columns), lambda i, j, step: (step, j)),
        ],
        out_specs=pl.BlockSpec((rows, columns), lambda i, j, step: (i, j)),
        scratch_shapes=[pltpu.VMEM((rows, columns), jnp.float32)],
        compiler_params=pltpu.CompilerParams(("parallel", "parallel", "arbitrary")),
        **options,
    )(a, b)


def _row_by_row(fn):
    """A kernel in which each program applies `fn` to one row, and to whole vectors."""

    def call(pl, plt, x, *vectors, **options):
        def kernel(*refs):
            refs[-1][...] = fn(*(ref[...] for ref in refs[:-1]))

        row = pl.BlockSpec((None, x.shape[1]), lambda i: (i, 0))
        return pl.pallas_call(
            kernel,
            jax.ShapeDtypeStruct(x.shape, x.dtype),
            grid=(x.shape[0],),
            in_specs=[row, *[pl.BlockSpec()] * len(vectors)],
            out_specs=row,
            compiler_params=plt.CompilerParams(num_warps=8),
            **options,
        )(x, *vectors)

    return call


def plain_softmax(x):
    weights = jnp.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def plain_layer_norm(x, scale, shift):
    centred = x - x.mean(-1, keepdims=True)
    return centred * lax.rsqrt(jnp.square(centred).mean(-1, keepdims=True) + 1e-5) * scale + shift


def attention(pl, plt, q, k, v, **options):
    """Flash attention over arrays of the shape (heads, length, size)."""
    queries, keys = 128, 64
    heads, length, size = q.shape

    def kernel(q_ref, k_ref, v_ref, out_ref):
        query = q_ref[...]

        def step(i, carry):
            peak, total, weighted = carry
            part = pl.ds(i * keys, keys)
            scores = _dot(query, k_ref[part, :].T) * size**-0.5
            new_peak = jnp.maximum(peak, scores.max(1))
            weights, decay = jnp.exp(scores - new_peak[:, None]), jnp.exp(peak - new_peak)
            weighted = weighted * decay[:, None] + _dot(weights.astype(v.dtype), v_ref[part, :])
            return new_peak, total * decay + weights.sum(1), weighted

        zeros = jnp.zeros(queries, jnp.float32)
        start = zeros - jnp.inf, zeros, jnp.zeros((queries, size), jnp.float32)
        _, total, weighted = lax.fori_loop(0, length // keys, step, start)
        out_ref[...] = (weighted / total[:, None]).astype(out_ref.dtype)

    tile = pl.BlockSpec((None, queries, size), lambda i, head: (head, i, 0))
    whole = pl.BlockSpec((None, length, size), lambda i, head: (head, 0, 0))
    return pl.pallas_call(
        kernel,
        jax.ShapeDtypeStruct(q.shape, q.dtype),
        grid=(length // queries, heads),
        in_specs=[tile, whole, whole],
        out_specs=tile,
        compiler_params=plt.CompilerParams(num_warps=4, num_stages=2),
        **options,
    )(q, k, v)


def ported_attention(pl, plt, q, k, v, **options):
    """`attention` as it is written for a TPU, whose statistics fill all 128 lanes of a tile."""
    queries, keys, lanes = 128, 64, 128
    heads, length, size = q.shape

    def kernel(q_ref, k_ref, v_ref, out_ref, peak_ref, total_ref, weighted_ref):
        @pl.when(pl.program_id(2) == 0)
        def _():
            peak_ref[...] = jnp.full_like(peak_ref, -jnp.inf)
            total_ref[...] = jnp.zeros_like(total_ref)
            weighted_ref[...] = jnp.zeros_like(weighted_ref)

        scores = _dot(q_ref[...], k_ref[...].T) * size**-0.5
        peak = jnp.maximum(peak_ref[...], scores.max(1)[:, None])
        weights, decay = jnp.exp(scores - peak[:, :keys]), jnp.exp(peak_ref[...] - peak)
        update = _dot(weights.astype(v.dtype), v_ref[...])
        weighted_ref[...] = weighted_ref[...] * decay[:, :size] + update
        total_ref[...] = total_ref[...] * decay + weights.sum(1)[:, None]
        peak_ref[...] = peak

        @pl.when(pl.program_id(2) == pl.num_programs(2) - 1)
        def _():
            out_ref[...] = (weighted_ref[...] / total_ref[...][:, :size]).astype(out_ref.dtype)

    tile = pl.BlockSpec((None, queries, size), lambda i, head, step: (head, i, 0))
    part = pl.BlockSpec((None, keys, size), lambda i, head, step: (head, step, 0))
    return pl.pallas_call(
        kernel,
        jax.ShapeDtypeStruct(q.shape, q.dtype),
        grid=(length // queries, heads, length // keys),
        in_specs=[tile, part, part],
        out_specs=tile,
        scratch_shapes=[pltpu.VMEM((queries, n), jnp.float32) for n in (lanes, lanes, size)],
        compiler_params=pltpu.CompilerParams(("parallel", "parallel", "arbitrary")),
        **options,
    )(q, k, v)


def plain_attention(q, k, v):
    scores = jnp.einsum("hqd,hkd->hqk", q, k, preferred_element_type=jnp.float32)
    return plain_softmax(scores * q.shape[-1] ** -0.5).astype(v.dtype) @ v


# For each: the kernel, plain JAX, the dtype, and the operands' shapes for a size n.
WORKLOADS = {
    "matmul": (matmul, jnp.matmul, "float16", lambda n: [(n, n), (n, n)]),
    "softmax": (_row_by_row(plain_softmax), plain_softmax, "float32", lambda n: [(4 * n, n)]),
    "layer norm": (
        _row_by_row(plain_layer_norm),
        plain_layer_norm,
        "float32",
        lambda n: [(4 * n, n), (n,), (n,)],
    ),
    "attention": (attention, plain_attention, "float16", lambda n: [(n // 128, n, 64)] * 3),
}
# For each ported kernel, the workload that is written for Triton with the same blocks.
PORTED = {"ported matmul": "matmul", "ported attention": "attention"}
WORKLOADS["ported matmul"] = (ported_matmul, *WORKLOADS["matmul"][1:])
WORKLOADS["ported attention"] = (ported_attention, *WORKLOADS["attention"][1:])


def _gradient(fn):
    """That of half the sum of the result's squares, by each of the three operands."""

    def run(*args, **options):
        out, pull_back = jax.vjp(functools.partial(fn, *args[:-3], **options), *args[-3:])
        return jnp.stack(pull_back(out))

    return run


# The backward kernels of these are derived.
DERIVED = ["attention's gradient"]
WORKLOADS[DERIVED[0]] = (*map(_gradient, WORKLOADS["attention"][:2]), *WORKLOADS["attention"][2:])


def operands(name, size):
    _, _, dtype, shapes = WORKLOADS[name]
    rng = np.random.default_rng(0)
    return [rng.standard_normal(shape, np.float32).astype(dtype) for shape in shapes(size)]


def assert_close(actual, expected):
    """Within what float16 and the order of additions explain."""
    actual, expected = (np.asarray(x, np.float32) for x in (actual, expected))
    assert np.abs(actual - expected).max() <= 1e-2 * np.abs(expected).max()
