"""Whatever schedule a kernel gets, its result is that of the sequential grid."""

import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax
from numpy.testing import assert_allclose, assert_array_equal

import minipallas as pl
from minipallas import tpu as pltpu
from minipallas import triton as plt
from minipallas.cpu.xla import chunks
from tests.helpers import copy_kernel, f32, like, ramp

LEAST = -(2**31)


def seeded(examples):
    return settings(max_examples=examples, deadline=None, derandomize=True, database=None)


def when(condition, body):
    """`pl.when`, for a kernel that may be running on NumPy arrays."""
    pl.when(condition)(body)


# Each takes the grid point and blocks of the input, the output and scratch, as refs or arrays.


def overwrite(ids, x, o, scratch):
    o[...] = x[...] * 3 + sum((n + 1) * i for n, i in enumerate(ids))


def accumulate(ids, x, o, scratch):
    o[...] = o[...] * 3 + x[...]


def treat_rows_alike(ids, x, o, scratch):
    o[...] = x[...] - x[...].max(axis=-1, keepdims=True) if x.ndim else x[...]


def start_afresh(ids, x, o, scratch):
    def reset():
        scratch[...] = x[...] * 0

    when(ids[-1] == 0, reset)
    scratch[...] = scratch[...] * 3 + x[...]
    o[...] = scratch[...]


def carry(ids, x, o, scratch):
    scratch[...] = scratch[...] * 3 + x[...]
    o[...] = scratch[...]


def sometimes(ids, x, o, scratch):
    def write():
        o[...] = x[...] + 1

    when(sum(ids) % 2 == 0, write)


BODIES = [overwrite, accumulate, treat_rows_alike, start_afresh, carry, sometimes]


def reference_loop(body, grid, x, block, in_map, out_map, aliased):
    counts = [-(-size // (length or 1)) for size, length in zip(x.shape, block)]
    margins = [(0, n * (b or 1) - size) for n, b, size in zip(counts, block, x.shape)]
    source = np.pad(x, margins, constant_values=LEAST)
    result = source if aliased else np.full_like(source, LEAST)
    scratch = np.full([length for length in block if length], LEAST, np.int32)

    def window(array, index):
        parts = [i if b is None else slice(i * b, (i + 1) * b) for i, b in zip(index, block)]
        return array[(*parts, ...)]

    for ids in itertools.product(*map(range, grid)):
        with np.errstate(over="ignore"):
            body(ids, window(source, in_map(*ids)).copy(), window(result, out_map(*ids)), scratch)
    return result[tuple(map(slice, x.shape))]


@st.composite
def index_maps(draw, grid, counts):
    """Each block index is an axis (perhaps reversed or wrapped), a sum of two, or a constant."""
    axes = st.integers(0, len(grid) - 1)
    kinds = st.sampled_from(["axis"] * 4 + ["reversed", "flat", "constant"])
    terms = [(draw(kinds), draw(axes), draw(axes)) for _ in counts]

    def index(ids, kind, a, b, count):
        if kind == "constant":
            return count - 1
        if kind == "flat":
            flat = ids[a] * grid[b] + ids[b]
            return flat if grid[a] * grid[b] <= count else flat % count
        inside = ids[a] if grid[a] <= count else ids[a] % count
        return count - 1 - inside if kind == "reversed" else inside

    return lambda *ids: tuple(index(ids, *term, count) for term, count in zip(terms, counts))


def check_blocked_kernel(data):
    draw = data.draw
    block = draw(st.lists(st.sampled_from([None, 1, 2, 4]), min_size=1, max_size=3))
    shape = [draw(st.integers(1, 9)) for _ in block]
    counts = [-(-size // (length or 1)) for size, length in zip(shape, block)]
    if draw(st.booleans()):  # A regular tiling, in any order, perhaps with a further axis.
        order = draw(st.permutations(range(len(block) + draw(st.integers(0, 1)))))
        grid = [counts[dim] if dim < len(block) else 3 for dim in order]
        in_map = out_map = lambda *ids: tuple(ids[order.index(dim)] for dim in range(len(block)))
    else:
        grid = draw(st.lists(st.integers(1, 4), min_size=1, max_size=3))
        in_map, out_map = (draw(index_maps(grid, counts)) for _ in range(2))
    body, aliased = draw(st.sampled_from(BODIES)), draw(st.booleans())
    merged = draw(st.integers(1, len(grid)))  # So many axes are one, which the kernel takes apart.
    launched = [math.prod(grid[:merged]), *grid[merged:]]

    def apart(flat, *rest):
        digits = [flat // math.prod(grid[axis + 1 : merged]) % grid[axis] for axis in range(merged)]
        return [*(digits if merged > 1 else [flat]), *rest]

    def kernel(*refs):
        body(apart(*map(pl.program_id, range(len(launched)))), *refs)

    x = np.random.default_rng(0).integers(-99, 99, shape, np.int32)
    call = pl.pallas_call(
        kernel,
        x,
        grid=launched,
        in_specs=[pl.BlockSpec(block, lambda *ids: in_map(*apart(*ids)))],
        out_specs=pl.BlockSpec(block, lambda *ids: out_map(*apart(*ids))),
        scratch_shapes=[pltpu.VMEM([length for length in block if length], jnp.int32)],
        input_output_aliases={0: 0} if aliased else {},
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(chunks, "CHUNK_BYTES", draw(st.sampled_from([1 << 23, 200, 1])))
        actual = jax.jit(call)(x)
    assert_array_equal(actual, reference_loop(body, grid, x, block, in_map, out_map, aliased))


@seeded(50)
@given(st.data())
def test_blocked_kernels_equal_the_reference_loop(data):
    check_blocked_kernel(data)


@pytest.mark.exhaustive
@seeded(2000)
@given(st.data())
def test_many_blocked_kernels_equal_the_reference_loop(data):
    check_blocked_kernel(data)


@seeded(50)
@given(
    grid=st.tuples(st.integers(1, 4), st.integers(1, 3)),
    reads=st.tuples(st.integers(0, 6), st.integers(0, 4), st.integers(0, 3)),
    writes=st.tuples(st.integers(0, 9), st.integers(0, 4), st.integers(0, 3)),
    size=st.integers(1, 3),
    spelling=st.sampled_from(["ds", "array"]),
    in_place=st.booleans(),
)
def test_kernels_that_slice_for_themselves(grid, reads, writes, size, spelling, in_place):
    def start(factors, i, j):
        return factors[0] * i + factors[1] * j + factors[2]

    def kernel(x_ref, o_ref):
        i, j = pl.program_id(0), pl.program_id(1)
        source, target = (
            pl.ds(first, size) if spelling == "ds" else first + jnp.arange(size)
            for first in (start(reads, i, j), start(writes, i, j))
        )
        o_ref[target] = (o_ref if in_place else x_ref)[source] * 2 + i - j

    x = ramp(41, dtype=np.int32)
    expected = x.copy() if in_place else np.full_like(x, LEAST)
    for i, j in itertools.product(*map(range, grid)):
        part = (expected if in_place else x)[start(reads, i, j) :][:size]
        expected[start(writes, i, j) :][:size] = part * 2 + i - j
    call = pl.pallas_call(kernel, x, grid=grid, input_output_aliases={0: 0} if in_place else {})
    assert_array_equal(call(x), expected)


ROW_KERNELS = {
    "normalised": lambda x, w: (x - x.mean(1, keepdims=True)) * w[0],
    "product": lambda x, w: (w @ x.T).T + lax.broadcasted_iota(x.dtype, x.shape, 1),
    "looped": lambda x, w: lax.fori_loop(0, 2, lambda _, y: y @ w / 99 + x, jnp.ones_like(x)),
    "position": lambda x, w: x + lax.broadcasted_iota(x.dtype, x.shape, 0),
    "shared rows": lambda x, w: x + w,
    "mixed rows": lambda x, w: jnp.cumsum(x, 0),
    "first row": lambda x, w: x - x[0],
    "square": lambda x, w: jnp.nan_to_num(x) + jnp.nan_to_num(x).T,
    "column sums": lambda x, w: x + jnp.nansum(x, 0),
}


@pytest.mark.parametrize("fn", ROW_KERNELS.values(), ids=ROW_KERNELS)
def test_blocks_are_resized_only_where_rows_are_treated_alike(fn):
    def kernel(x_ref, w_ref, o_ref):
        o_ref[...] = fn(x_ref[...], w_ref[...])

    x, w, spec = ramp(10, 4), ramp(4, 4), pl.BlockSpec((4, 4), lambda i: (i, 0))
    call = pl.pallas_call(kernel, x, grid=3, in_specs=[spec, None], out_specs=spec)
    padded = np.pad(x, [(0, 2), (0, 0)], constant_values=np.nan)
    expected = np.concatenate([fn(jnp.asarray(part), w) for part in np.split(padded, 3)])
    assert_allclose(call(x, w), expected[:10], rtol=1e-6)
    is_padded = "pad" in jax.jit(call).lower(x, w).as_text()
    assert is_padded == (fn not in list(ROW_KERNELS.values())[:3])


def schedule_of(kernel, out_map=lambda i, j: (i, j), grid=(4, 4), **options):
    spec = pl.BlockSpec((2, 2), lambda i, j: (i, j))
    call = pl.pallas_call(
        kernel,
        f32(8, 8),
        grid=grid,
        in_specs=[spec],
        out_specs=pl.BlockSpec((2, 2), out_map),
        **options,
    )
    return pl.check(call, f32(8, 8), targets="cpu").results[0].schedule


@pytest.mark.quick
def test_check_says_which_schedule_and_why():
    def printing(x_ref, o_ref):
        pl.debug_print("here")

    def atomic(x_ref, o_ref):
        plt.atomic_xchg(o_ref, ..., x_ref[...])

    def carrying(x_ref, o_ref, total):
        when(pl.program_id(0) + pl.program_id(1) == 0, lambda: total.set(x_ref[...]))
        o_ref[...] = total[...] = total[...] + x_ref[...]

    assert schedule_of(copy_kernel, lambda i, j: (j, i)) == "vectorised over axes 0, 1"
    assert schedule_of(copy_kernel, lambda i, j: (i, 0)) == (
        "vectorised over axis 0; sequential over axis 1: programs may write the same part of o_ref"
    )
    assert schedule_of(copy_kernel, lambda i, j: (i % 2 + 2 * (j // 2), j % 2 * 2 + i // 2)) == (
        "vectorised over axes 0 // 2, 0 % 2, 1 // 2, 1 % 2"
    )
    assert schedule_of(printing) == "sequential over axes 0, 1: it prints"
    assert schedule_of(atomic) == "sequential over axes 0, 1: it uses atomics"
    assert schedule_of(carrying, scratch_shapes=[like(f32(2, 2))]) == (
        "sequential over axes 0, 1: the scratch total carries values between steps"
    )


@pytest.mark.quick
@pytest.mark.parametrize("width", [2, 64])
def test_vectorised_programs_derive_their_own_keys(width):
    def bits(key, i, j):
        return jax.random.bits(jax.random.fold_in(jax.random.fold_in(key, i), j), (width,))

    def kernel(key_ref, o_ref):
        o_ref[...] = bits(key_ref[...], pl.program_id(0), pl.program_id(1))

    key, spec = jax.random.key(3), pl.BlockSpec((None, None, width), lambda i, j: (i, j, 0))
    expected = np.array([[bits(key, i, j) for j in range(3)] for i in range(2)])
    assert_array_equal(pl.pallas_call(kernel, expected, grid=(2, 3), out_specs=spec)(key), expected)


def test_a_ragged_loop_that_writes_is_not_vectorised():
    def kernel(lengths_ref, x_ref, out_ref):
        out_ref[...] = x_ref[...]

        @pl.loop(0, lengths_ref[pl.program_id(0)])
        def _(row):
            out_ref[row] *= 2

    x, lengths, block = (
        ramp(2, 256, 128),
        np.int32([3, 200]),
        pl.BlockSpec((None, 256, 128), lambda i: (i, 0, 0)),
    )
    call = pl.pallas_call(kernel, x, grid=2, in_specs=[None, block], out_specs=block)
    with pl.force_cpu_path("xla"):
        assert "different length" in pl.check(call, lengths, x, targets="cpu").results[0].schedule
        assert_array_equal(
            call(lengths, x), x * (1 + (np.arange(256) < lengths[:, None]))[..., None]
        )


@pytest.mark.parametrize(("takers", "words"), [(1, "few programs take"), (16, "vectorised")])
def test_a_rare_and_costly_branch_is_not_vectorised(takers, words):
    def kernel(x_ref, out_ref):
        out_ref[...] = x = x_ref[...]

        @pl.when(pl.program_id(0) < takers)
        def _():
            out_ref[...] = lax.fori_loop(0, 200, lambda _, y: y + x, x_ref[...])

    x, block = ramp(256, 128), pl.BlockSpec((8, 128), lambda i: (i, 0))
    call = pl.pallas_call(kernel, x, grid=32, in_specs=[block], out_specs=block)
    with pl.force_cpu_path("xla"):
        assert words in pl.check(call, x, targets="cpu").results[0].schedule
        assert_array_equal(call(x), x * np.where(np.arange(256) < 8 * takers, 201, 1)[:, None])
