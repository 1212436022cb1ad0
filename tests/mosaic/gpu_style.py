"""Kernels as they are written for a GPU. Each case gives a call, its arguments and its value."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import minipallas as pl
from minipallas import tpu as pltpu
from minipallas import triton as plt
from tests.mosaic.harness import numbers

CASES = {}
# With so little VMEM, an array of a few hundred rows has to stay in HBM.
LITTLE_VMEM = pltpu.CompilerParams(vmem_limit_bytes=96 * 1024)


def case(build):
    CASES[build.__name__] = build
    return build


def centred(shape, block, dtype=np.float32):
    """Takes from each element the greatest of its block."""

    def kernel(x_ref, out_ref):
        out_ref[...] = x_ref[...] - x_ref[...].max()

    x, sizes = numbers(*shape, dtype=dtype), [size or 1 for size in block]
    grid, want = tuple(map(pl.cdiv, shape, sizes)), x.copy()
    for point in np.ndindex(grid):
        part = want[tuple(slice(i * n, i * n + n) for i, n in zip(point, sizes))]
        part -= part.max()
    spec = pl.BlockSpec(block, lambda *point: point)
    options = dict(in_specs=[spec], out_specs=spec, compiler_params=plt.CompilerParams(num_warps=8))
    return pl.pallas_call(kernel, x, grid=grid, **options), [x], want


@case
def one_row():
    return centred((20, 256), (None, 256))


@case
def two_packed_rows():
    return centred((32, 256), (2, 256), jnp.bfloat16)


@case
def sixty_four_columns():
    return centred((32, 192), (16, 64))


@case
def a_squeezed_middle_axis():
    return centred((32, 3, 64), (16, None, 64), jnp.bfloat16)


@case
def a_short_piece_of_a_vector():
    return centred((96,), (32,))


@case
def a_scalar_result():
    def kernel(x_ref, out_ref):
        out_ref[...] = x_ref[...].sum()

    x = numbers(12, 200)
    row, one = pl.BlockSpec((None, 200), lambda i: (i, 0)), pl.BlockSpec((None,), lambda i: (i,))
    return pl.pallas_call(kernel, x[:, 0], grid=12, in_specs=[row], out_specs=one), [x], x.sum(1)


def stencil(step):
    def kernel(x_ref, out_ref):
        out_ref[...] = x_ref[2:, 1:-1] - x_ref[:-2, 2:]

    x = numbers(2 * step + 2, 2 * step + 2)
    halo = pl.BlockSpec((pl.Element(step + 2),) * 2, lambda i, j: (step * i, step * j))
    tile, want = pl.BlockSpec((step, step), lambda i, j: (i, j)), x[2:, 1:-1] - x[:-2, 2:]
    return pl.pallas_call(kernel, want, grid=(2, 2), in_specs=[halo], out_specs=tile), [x], want


@case
def a_halo_of_34():
    return stencil(32)


@case
def a_halo_of_130():
    return stencil(128)


def updating(kernel, start, *inputs, specs=None, out_spec=None, **options):
    """A call whose one output starts as `start`."""
    out_spec = out_spec or pl.BlockSpec()
    call = pl.pallas_call(
        lambda *refs: kernel(*refs[:-2], refs[-1]),
        start,
        in_specs=[*(specs or [pl.BlockSpec()] * len(inputs)), out_spec],
        out_specs=out_spec,
        input_output_aliases={len(inputs): 0},
        **options,
    )
    return call, [*inputs, start]


@case
def a_histogram():
    def kernel(bins_ref, counts_ref):
        bins = bins_ref[...]
        plt.atomic_add(counts_ref, (bins,), jnp.ones_like(bins), mask=bins < 7)

    bins, specs = numbers(256, dtype=np.int32) + 4, [pl.BlockSpec((128,), lambda i: (i,))]
    call = updating(kernel, np.ones(7, np.int32), bins, specs=specs, grid=2)
    return *call, 1 + np.bincount(bins)[:7].astype(np.int32)


@case
def the_greatest_of_each_segment():
    def kernel(ids_ref, x_ref, out_ref):
        plt.atomic_max(out_ref, (ids_ref[0], slice(None)), x_ref[...])

    ids, x, start = numbers(1, 16, dtype=np.int32) + 4, numbers(16, 128), -(numbers(9, 128) ** 2)
    np.maximum.at(want := start.copy(), ids[0], x)
    return *updating(kernel, start, ids, x), want


@case
def a_sum_whose_outer_axis_is_split():
    def kernel(a_ref, b_ref, out_ref):
        plt.atomic_add(out_ref, ..., a_ref[...] @ b_ref[...])

    a, b, start = numbers(32, 128), numbers(128, 128, seed=1), numbers(32, 128, seed=2)
    specs = [
        pl.BlockSpec((16, 64), lambda k, i: (i, k)),
        pl.BlockSpec((64, 128), lambda k, i: (k, 0)),
    ]
    params = pltpu.CompilerParams(dimension_semantics=["parallel"] * 2)
    rows = pl.BlockSpec((16, 128), lambda k, i: (i, 0))
    options = dict(specs=specs, out_spec=rows, grid=(2, 2), compiler_params=params)
    return *updating(kernel, start, a, b, **options), start + a @ b


@case
def a_product_under_a_lock():
    def kernel(x_ref, out_ref):
        lock = out_ref.at[0, 0]
        lax.while_loop(lambda held: held == 1, lambda _: plt.atomic_cas(lock, 0, 1), 1)
        out_ref[1] *= x_ref[pl.program_id(0)]
        plt.atomic_xchg(out_ref, (0, 0), 0)

    x, start = numbers(4, 128, dtype=np.int32), np.int32([[0] * 128, [1] * 128])
    return *updating(kernel, start, x, grid=4), start * x.prod(0, dtype=np.int32)


@case
def rows_of_a_large_table():
    def kernel(ids_ref, table_ref, out_ref):
        out_ref[pl.program_id(0)] = table_ref[ids_ref[0, pl.program_id(0)]]

    ids, table = np.int32([[3, 202, 0, 199, 77]]), numbers(203, 256)
    call = pl.pallas_call(kernel, table[:5], grid=5, compiler_params=LITTLE_VMEM)
    return call, [ids, table], table[ids[0]]


@case
def a_gather_from_a_large_table():
    def kernel(ids_ref, table_ref, out_ref):
        out_ref[...] = table_ref[ids_ref[0], :]

    ids, table = np.int32([[3, 299, 0, 3, 77, 8, 9, 150]]), numbers(300, 256, dtype=jnp.bfloat16)
    return (
        pl.pallas_call(kernel, table[:8], compiler_params=LITTLE_VMEM),
        [ids, table],
        table[ids[0]],
    )


@case
def masked_pieces_of_large_vectors():
    def kernel(x_ref, out_ref):
        piece = pl.ds(pl.program_id(0) * 4096, 4096)
        mask = piece.start + jnp.arange(4096) < 30000
        plt.store(out_ref.at[piece], 2 * plt.load(x_ref.at[piece], mask=mask), mask=mask)

    x = numbers(30000)
    return pl.pallas_call(kernel, x, grid=8, compiler_params=LITTLE_VMEM), [x], 2 * x


@case
def a_sum_into_a_large_table():
    def kernel(ids_ref, x_ref, table_ref):
        plt.atomic_add(table_ref, (ids_ref[0], slice(None)), x_ref[...])

    ids, x, start = np.int32([[3, 202, 3, 3, 200, 9, 8, 0]]), numbers(8, 256), numbers(203, 256)
    np.add.at(want := start.copy(), ids[0], x)
    return *updating(kernel, start, ids, x, compiler_params=LITTLE_VMEM), want


@case
def long_strips_of_a_product():
    def kernel(a_ref, b_ref, out_ref):
        def add(k, total):
            return total + a_ref[:, pl.ds(k * 64, 64)] @ b_ref[pl.ds(k * 64, 64), :]

        out_ref[...] = lax.fori_loop(0, 8, add, jnp.zeros(out_ref.shape))

    a, b = numbers(20, 512), numbers(512, 256, seed=1)
    specs = [
        pl.BlockSpec((16, 512), lambda i, j: (i, 0)),
        pl.BlockSpec((512, 128), lambda i, j: (0, j)),
    ]
    tile = pl.BlockSpec((16, 128), lambda i, j: (i, j))
    call = pl.pallas_call(kernel, a @ b, grid=(2, 2), in_specs=specs, out_specs=tile)

    def on_a_small_chip(a, b):
        with pl.lowering.override(pl.get_target("v5e").with_memory(vmem=128 * 1024)):
            return call(a, b)

    return on_a_small_chip, [a, b], a @ b


@case
def programs_that_share_an_output_block():
    def kernel(x_ref, out_ref):
        out_ref[:, pl.ds(pl.program_id(0) * 48, 48)] = x_ref[...]

    x, rows = numbers(32, 96), pl.BlockSpec((16, 96), lambda j, i: (i, 0))
    half, params = pl.BlockSpec((16, 48), lambda j, i: (i, j)), plt.CompilerParams()
    options = dict(in_specs=[half], out_specs=rows, compiler_params=params)
    return pl.pallas_call(kernel, x, grid=(2, 2), **options), [x], x


@case
def a_batch_of_large_tables():
    call, (ids, table), _ = rows_of_a_large_table()
    tables = np.stack([table, -table])
    return jax.vmap(call, (None, 0)), [ids, tables], tables[:, ids[0]]
