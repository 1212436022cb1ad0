"""Kernels for the CPU benchmarks, each beside the plain JAX that does the same job.

Each takes a Pallas module and a scale, which multiplies its grid, and returns
(kernel, plain, arguments).
"""

import jax
import jax.numpy as jnp
import numpy as np


def random(*shapes):
    rng = np.random.default_rng(0)
    return [jnp.asarray(rng.standard_normal(shape, np.float32)) for shape in shapes]


def over_rows(pl, fn, rows, x, *shared):
    """`fn` applied to `rows` rows of `x` at a time. The other arguments are passed whole."""

    def kernel(*refs):
        refs[-1][...] = fn(*(ref[...] for ref in refs[:-1]))

    block = pl.BlockSpec((rows, x.shape[1]), lambda i: (i, 0))
    call = pl.pallas_call(
        kernel,
        jax.ShapeDtypeStruct(x.shape, x.dtype),
        grid=pl.cdiv(len(x), rows),
        in_specs=[block, *(pl.BlockSpec() for _ in shared)],
        out_specs=block,
        interpret=True,
    )
    return call, fn, [x, *shared]


def scale_and_shift(pl, scale):
    """Thousands of small blocks."""
    return over_rows(pl, lambda x: 2 * x + 1, 8, *random((int(16384 * scale), 128)))


def softmax(pl, scale):
    return over_rows(pl, jax.nn.softmax, 8, *random((2048 * scale, 1024)))


def rms_norm(pl, scale):
    """Its last block overhangs the array."""

    def normalise(x, weights):
        return x * weights * jax.lax.rsqrt(jnp.mean(x * x, axis=1, keepdims=True) + 1e-6)

    return over_rows(pl, normalise, 32, *random((4001 * scale, 512), (1, 512)))


def matmul(pl, scale, size=1024, interpret=True):
    """A scratch accumulator is carried along the last axis of the grid."""

    def kernel(a_ref, b_ref, o_ref, total_ref):
        @pl.when(pl.program_id(2) == 0)
        def _():
            total_ref[...] = jnp.zeros(total_ref.shape)

        total_ref[...] += jnp.dot(a_ref[...], b_ref[...])
        o_ref[...] = total_ref[...]

    tile = 128, 128
    call = pl.pallas_call(
        kernel,
        jax.ShapeDtypeStruct((size * scale, size), jnp.float32),
        grid=(size * scale // 128, size // 128, size // 128),
        in_specs=[
            pl.BlockSpec(tile, lambda m, n, k: (m, k)),
            pl.BlockSpec(tile, lambda m, n, k: (k, n)),
        ],
        out_specs=pl.BlockSpec(tile, lambda m, n, k: (m, n)),
        scratch_shapes=[pl.tpu.VMEM(tile, jnp.float32)],
        interpret=interpret,
    )
    return call, jnp.matmul, random((size * scale, size), (size, size))


def attention(pl, scale):
    """Each program takes 128 queries against every key. The scale multiplies the length."""

    def attend(q, k, v):
        return jax.nn.softmax(jnp.einsum("...qd,...kd->...qk", q, k)) @ v

    def kernel(q_ref, k_ref, v_ref, o_ref):
        o_ref[...] = attend(q_ref[...], k_ref[...], v_ref[...])

    shape = 4, 1024 * scale, 64
    queries = pl.BlockSpec((None, 128, 64), lambda head, i: (head, i, 0))
    keys = pl.BlockSpec((None, *shape[1:]), lambda head, i: (head, 0, 0))
    call = pl.pallas_call(
        kernel,
        jax.ShapeDtypeStruct(shape, jnp.float32),
        grid=(4, 8 * scale),
        in_specs=[queries, keys, keys],
        out_specs=queries,
        interpret=True,
    )
    return call, attend, random(shape, shape, shape)


def own_slices(pl, scale):
    """No block specs: each program computes the positions of its elements."""

    def kernel(x_ref, o_ref):
        mine = 2048 * pl.program_id(0) + jnp.arange(2048)
        o_ref[mine] = jnp.exp(x_ref[mine])

    (x,) = random((scale << 21,))
    return pl.pallas_call(kernel, x, grid=1024 * scale, interpret=True), jnp.exp, [x]


def running_total(pl, scale):
    """Each step needs the one before, so the grid stays sequential."""

    def kernel(x_ref, o_ref, total_ref):
        before = jnp.where(pl.program_id(0) == 0, 0, total_ref[...])
        o_ref[...] = total_ref[...] = before + x_ref[...]

    (x,) = random((int(2048 * scale), 1024))
    row = pl.BlockSpec((None, 1024), lambda i: (i, 0))
    scratch = [pl.tpu.VMEM((1024,), jnp.float32)]
    call = pl.pallas_call(
        kernel,
        x,
        grid=len(x),
        in_specs=[row],
        out_specs=row,
        scratch_shapes=scratch,
        interpret=True,
    )
    return call, lambda x: jnp.cumsum(x, 0), [x]


def masked_norm(pl, scale):
    """As for a GPU: a row is padded to a power of two, and masked."""

    def normalise(x, mask=True):
        centred = jnp.where(mask, x - x.sum(-1, keepdims=True) / 600, 0)
        return centred * jax.lax.rsqrt((centred * centred).sum(-1, keepdims=True) / 600 + 1e-6)

    def kernel(x_ref, o_ref):
        columns = jnp.arange(1024)
        x = pl.triton.load(x_ref.at[columns], mask=columns < 600, other=0)
        pl.triton.store(o_ref.at[columns], normalise(x, columns < 600), mask=columns < 600)

    (x,), row = random((3072 * scale, 600)), pl.BlockSpec((None, 600), lambda i: (i, 0))
    return (
        pl.pallas_call(kernel, x, grid=len(x), in_specs=[row], out_specs=row, interpret=True),
        normalise,
        [x],
    )


def stencil(pl, scale):
    """Windows that overlap."""

    def laplacian(x):
        return x[:-2, 1:-1] + x[2:, 1:-1] + x[1:-1, :-2] + x[1:-1, 2:] - 4 * x[1:-1, 1:-1]

    call = pl.pallas_call(
        lambda x_ref, o_ref: o_ref.set(laplacian(x_ref[...])),
        jax.ShapeDtypeStruct((2048 * scale, 1024), jnp.float32),
        grid=128 * scale,
        in_specs=[pl.BlockSpec((pl.Element(18), pl.Element(1026)), lambda i: (16 * i, 0))],
        out_specs=pl.BlockSpec((16, 1024), lambda i: (i, 0)),
        interpret=True,
    )
    return call, laplacian, random((2048 * scale + 2, 1026))


def recurrence(pl, scale):
    """A moving average, row by row in a loop."""

    def step(state, row):
        return (0.9 * state + 0.1 * row,) * 2

    def kernel(x_ref, o_ref):
        def body(t, state):
            state, o_ref[t] = step(state, x_ref[t])
            return state

        jax.lax.fori_loop(0, 1024, body, jnp.zeros(256))

    (x,), series = (
        random((8 * scale, 1024, 256)),
        pl.BlockSpec((None, 1024, 256), lambda i: (i, 0, 0)),
    )
    call = pl.pallas_call(
        kernel, x, grid=len(x), in_specs=[series], out_specs=series, interpret=True
    )
    return call, jax.vmap(lambda x: jax.lax.scan(step, jnp.zeros(256), x)[1]), [x]


def embedding_bag(pl, scale):
    """Rows of a table, chosen by the data and summed."""

    def kernel(ids_ref, table_ref, o_ref):
        add = lambda n, total: total + table_ref[ids_ref[n]]
        o_ref[...] = jax.lax.fori_loop(0, 16, add, jnp.zeros(256))

    ids = jnp.asarray(np.random.default_rng(0).integers(0, 10000, (2048 * scale, 16)), jnp.int32)
    call = pl.pallas_call(
        kernel,
        jax.ShapeDtypeStruct((len(ids), 256), jnp.float32),
        grid=len(ids),
        in_specs=[pl.BlockSpec((None, 16), lambda i: (i, 0)), pl.BlockSpec()],
        out_specs=pl.BlockSpec((None, 256), lambda i: (i, 0)),
        interpret=True,
    )
    return call, lambda ids, table: table[ids].sum(1), [ids, *random((10000, 256))]


KERNELS = [scale_and_shift, softmax, rms_norm, masked_norm, own_slices, stencil]
KERNELS += [running_total, recurrence, embedding_bag, matmul, attention]
