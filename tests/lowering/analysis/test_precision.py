"""Common kernels get a definite verdict, on grids that are too large to play through."""

import jax.numpy as jnp
import pytest
from jax import lax

import minipallas as pl
from minipallas import tpu as pltpu
from minipallas import triton as plt
from minipallas.lowering.analysis.coverage import is_filled
from minipallas.lowering.analysis.dependence import Dependences
from minipallas.lowering.analysis.footprints import Footprints
from minipallas.lowering.analysis.overlap import may_meet
from minipallas.lowering.passes.simplification import simplify
from minipallas.lowering.rewriter import drop_dead_code
from tests.helpers import f32, i32
from tests.lowering.analysis.traced import imported

pytestmark = pytest.mark.quick
BIG = 2**20
big_or_dynamic = pytest.mark.parametrize("size", [BIG, None])
ROW = pl.BlockSpec((None, 8), lambda i: (i, 0))
FREE, CARRIED, UNKNOWN = "INDEPENDENT", "CARRIED", "UNKNOWN"


def verdicts(*args, **options):
    kernel = drop_dead_code(simplify(imported(*args, **options)))
    dependences = Dependences(kernel)
    return [dependences.along(axis).verdict.name for axis in range(len(kernel.grid))]


def with_scratch(body, size, *shape):
    """The verdict on `body(table_ref, o_ref, scratch_ref)`, where each step has its own output."""
    specs = {"in_specs": [ROW], "out_specs": ROW, "scratch_shapes": [pltpu.VMEM(shape, "float32")]}
    return verdicts(body, f32(BIG, 8), i32(BIG, 8), grid=(size,), **specs)[0]


@pytest.mark.parametrize("grid", [(4096, 4096, 64), (None, None, None)])
@pytest.mark.parametrize("in_scratch", [False, True])
def test_a_tiled_matmul_carries_only_its_last_axis(grid, in_scratch):
    def kernel(x_ref, y_ref, o_ref, *scratch):
        total = scratch[0] if in_scratch else o_ref

        @pl.when(pl.program_id(2) == 0)
        def _():
            total[...] = jnp.zeros_like(total)

        total[...] += x_ref[...] @ y_ref[...]

        @pl.when(pl.program_id(2) == pl.num_programs(2) - 1)
        def _():
            o_ref[...] = total[...]

    maps = lambda i, j, k: (i, k), lambda i, j, k: (k, j), lambda i, j, k: (i, j)
    *in_specs, out_specs = (pl.BlockSpec((8, 8), each) for each in maps)
    scratch = [pltpu.VMEM((8, 8), "float32")] if in_scratch else []
    options = {"in_specs": in_specs, "out_specs": out_specs, "scratch_shapes": scratch}
    x = f32(2**15, 2**15)
    assert verdicts(kernel, x, x, x, grid=grid, **options) == [FREE, FREE, CARRIED]


def increment(x_ref, o_ref):
    o_ref[...] += x_ref[...]


def grouped(i):
    """The order in which Triton's matmul tutorial visits 1024 by 1024 blocks."""
    return i // 8192 * 8 + i % 8, i % 8192 // 8


@pytest.mark.parametrize(
    ("size", "index_map", "verdict"),
    [
        (BIG, lambda i: (i // 1024, i % 1024), FREE),
        (None, lambda i: (i // 1000, i % 1000), FREE),
        (BIG, lambda i: (i % 1000, i // 1000), FREE),
        (BIG, lambda i: (i >> 10, i & 1023), FREE),
        (BIG, lambda i: (i // 3 // 1000, i // 3 % 1000 * 3 + i % 3), FREE),
        (BIG, grouped, FREE),
        (BIG, lambda i: ((i + 1) % BIG, 0), FREE),
        (BIG, lambda i: ((i - 1) % BIG, 0), FREE),
        (BIG - 1, lambda i: ((i + 1) % (BIG - 1), 0), FREE),
        (BIG - 1, lambda i: ((i - 1) % (BIG - 1), 0), FREE),
        (BIG, lambda i: (BIG - 1 - i, 0), FREE),
        (BIG, lambda i: (i // 1024, i % 512), CARRIED),
        (None, lambda i: (i // 2, 0), CARRIED),
        (BIG + 1, lambda i: ((i + 1) % BIG, 0), UNKNOWN),
    ],
)
def test_a_flat_grid_that_is_taken_apart(size, index_map, verdict):
    spec, x = pl.BlockSpec((1, 1), index_map), f32(BIG, 4096)
    assert verdicts(increment, x, x, grid=(size,), in_specs=[spec], out_specs=spec) == [verdict]


@big_or_dynamic
@pytest.mark.parametrize(
    "slot", [lambda _: pl.program_id(0) % 2, lambda _: (pl.program_id(0) + 1) % 3, lambda t: t[0]]
)
def test_a_computed_slot_that_is_written_and_then_read(size, slot):
    def kernel(table_ref, o_ref, slots_ref):
        slots_ref[slot(table_ref)] = jnp.ones(8)
        o_ref[...] = slots_ref[slot(table_ref)]

    assert with_scratch(kernel, size, 3, 8) == FREE


@big_or_dynamic
def test_the_other_slot_is_carried(size):
    def kernel(_, o_ref, slots_ref):
        slots_ref[(pl.program_id(0) + 1) % 2] = jnp.ones(8)
        o_ref[...] = slots_ref[pl.program_id(0) % 2]

    assert with_scratch(kernel, size, 2, 8) == CARRIED


CONDITIONS = [
    lambda _: pl.program_id(0) % 3 == 1,
    lambda _: pl.program_id(0) < pl.num_programs(0) - 1,
    lambda t: t[0] > t[1],
    lambda t: (t[0] > 0) & (pl.program_id(0) > 5),
    lambda t: (t[0] == 7) | (t[1] != 2),
]


@big_or_dynamic
@pytest.mark.parametrize("condition", CONDITIONS)
def test_the_same_condition_twice(size, condition):
    def kernel(table_ref, o_ref, scratch_ref):
        @pl.when(condition(table_ref))
        def _():
            scratch_ref[...] = jnp.ones(8)

        @pl.when(condition(table_ref))
        def _():
            o_ref[...] = scratch_ref[...]

    assert with_scratch(kernel, size, 8) == FREE


COMPLEMENTS = [
    *((each, lambda t, each=each: ~each(t)) for each in CONDITIONS),
    (lambda t: t[0] < t[1], lambda t: t[0] >= t[1]),
    (lambda t: t[0] == t[1], lambda t: t[1] != t[0]),
    (lambda _: pl.program_id(0) == 0, lambda _: pl.program_id(0) > 0),
    (lambda _: pl.program_id(0) % 2 == 0, lambda _: pl.program_id(0) % 2 == 1),
]


@big_or_dynamic
@pytest.mark.parametrize("conditions", COMPLEMENTS)
def test_complementary_conditions(size, conditions):
    def kernel(table_ref, o_ref, scratch_ref):
        for number, condition in enumerate(conditions):

            @pl.when(condition(table_ref))
            def _():
                scratch_ref[...] = jnp.full(8, float(number))

        o_ref[...] = scratch_ref[...]

    assert with_scratch(kernel, size, 8) == FREE
    scratch = [pltpu.VMEM((8,), "float32")]
    footprints = Footprints(imported(kernel, f32(8), i32(8), grid=(size,), scratch_shapes=scratch))
    first, second, _ = footprints.of(footprints.kernel.buffers[-1].ref)
    assert not may_meet(footprints, first, second)


@big_or_dynamic
@pytest.mark.parametrize("rows", [1, 4])
@pytest.mark.parametrize("extra", [0, 1])
@pytest.mark.parametrize(
    "limits", [lambda t: (0, t[0]), lambda t: (t[0], t[1]), lambda t: (0, jnp.minimum(t[0], 16))]
)
def test_one_loop_fills_what_another_reads(size, rows, extra, limits):
    def kernel(table_ref, o_ref, scratch_ref):
        def fill(k, _):
            scratch_ref[pl.ds(k * rows, rows)] = jnp.ones((rows, 8))

        def add(k, total):
            return total + scratch_ref[pl.ds(k * rows, rows)].sum(0)

        lax.fori_loop(*limits(table_ref), fill, None)
        lower, upper = limits(table_ref)
        o_ref[...] = lax.fori_loop(lower, upper + extra if extra else upper, add, jnp.zeros(8))

    assert with_scratch(kernel, size, 64, 8) == (UNKNOWN if extra else FREE)


@big_or_dynamic
@pytest.mark.parametrize(("starts", "is_whole"), [((0, 1, 2), True), ((0, 2), False)])
def test_interleaved_strides_fill_a_ref(size, starts, is_whole):
    def kernel(_, o_ref, scratch_ref):
        for start in starts:
            scratch_ref[start::3] = jnp.ones_like(scratch_ref[start::3])
        o_ref[...] = scratch_ref[...]

    scratch = [pltpu.VMEM((8,), "float32")]
    footprints = Footprints(imported(kernel, f32(8), i32(8), grid=(size,), scratch_shapes=scratch))
    whole = footprints.whole_block(footprints.kernel.buffers[-1].ref)
    assert is_filled(footprints, whole, []) == is_whole


@pytest.mark.parametrize(("stride", "verdict"), [(BIG, FREE), (1000, CARRIED)])
def test_steps_that_interleave(stride, verdict):
    def kernel(o_ref):
        o_ref[pl.ds(pl.program_id(0), 8, stride)] += 1

    assert verdicts(kernel, f32(8 * BIG), grid=(BIG,)) == [verdict]


@pytest.mark.parametrize("limit", [lambda _: 128 * BIG - 5, lambda n_ref: n_ref[0]])
@pytest.mark.parametrize("as_slice", [False, True])
def test_masked_offsets(limit, as_slice):
    def kernel(n_ref, o_ref):
        start = pl.program_id(0) * 128
        offsets = start + jnp.arange(128)
        view = o_ref.at[pl.ds(start, 128) if as_slice else offsets]
        mask = offsets < limit(n_ref)
        plt.store(view, plt.load(view, mask=mask, other=0.0) + 1, mask=mask)

    assert verdicts(kernel, f32(128 * BIG - 5), i32(1), grid=(BIG,)) == [FREE]
    # With over 2**25 steps, `start` would wrap around and come back.
    assert verdicts(kernel, f32(128 * BIG - 5), i32(1), grid=(None,)) == [UNKNOWN]


@pytest.mark.parametrize(
    "mask_of",
    [
        lambda rows, columns, m, n: (rows[:, None] < m) & (columns[None, :] < n),
        lambda rows, columns, m, n: (rows < m)[:, None] & (columns < n)[None, :],
    ],
)
@pytest.mark.parametrize("spill", [0, 1])
def test_a_flattened_tile_with_a_masked_edge(mask_of, spill):
    m, n = 30_001, 20_003

    def kernel(o_ref):
        rows, columns = (pl.program_id(axis) * 32 + jnp.arange(32) for axis in (0, 1))
        view = o_ref.at[rows[:, None] * n + columns[None, :]]
        mask = mask_of(rows, columns, m, n + spill)
        plt.store(view, plt.load(view, mask=mask, other=0.0) + 1, mask=mask)

    found = verdicts(kernel, f32(m * n + 1), grid=(pl.cdiv(m, 32), pl.cdiv(n, 32)))
    assert FREE not in found if spill else found == [FREE, FREE]


def test_a_masked_row_that_is_padded_to_a_power_of_two():
    def kernel(o_ref):
        columns = jnp.arange(128)
        view = o_ref.at[pl.program_id(0) * 100 + columns]
        plt.store(view, plt.load(view, mask=columns < 100, other=0.0) + 1, mask=columns < 100)

    assert verdicts(kernel, f32(100 * BIG), grid=(BIG,)) == [FREE]


def test_a_masked_slice_that_is_padded_to_a_power_of_two():
    def kernel(o_ref):
        view, mask = o_ref.at[pl.ds(pl.program_id(0) * 100, 128)], jnp.arange(128) < 100
        plt.store(view, plt.load(view, mask=mask, other=0.0) + 1, mask=mask)

    assert verdicts(kernel, f32(100 * BIG), grid=(BIG,)) == [FREE]


def test_a_persistent_kernel_strides_over_its_tiles():
    def kernel(o_ref):
        def tile(k, _):
            o_ref[pl.ds((k * 132 + pl.program_id(0)) * 128, 128)] += 1

        lax.fori_loop(0, 10_000, tile, None)

    assert verdicts(kernel, f32(10_000 * 132 * 128), grid=(132,)) == [FREE]
