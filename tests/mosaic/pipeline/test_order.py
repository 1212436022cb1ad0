"""On every target, a pipeline gives the value of its steps in order, or stops."""

import itertools
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import minipallas as pl
from minipallas import tpu as pltpu
from tests.helpers import stages_of
from tests.mosaic.harness import HBM, SMEM, numbers, on_chip
from tests.mosaic.pipeline.harness import TILE, add_one, in_hbm, rows
from tests.mosaic.test_block_order import (
    BLOCKS,
    START,
    STEPS,
    X,
    in_runs,
    outcome,
    random_tables,
)

BY_STEP = pl.BlockSpec((None, *TILE), lambda i: (i, 0, 0))


def by_table(table, buffers=2):
    return pl.BlockSpec((None, *TILE), lambda i: (table[i], 0, 0), pl.Buffered(buffers))


def in_place(kernel, **options):
    """A function of two tables, whose kernel changes a copy of START."""
    specs = dict(in_specs=[SMEM, SMEM, HBM, HBM], out_specs=HBM, input_output_aliases={3: 0})
    return lambda *tables: pl.pallas_call(kernel, START, **specs, **options)(*tables, X, START)


def segment_sums(table, _, x, __, out):
    def body(x, out):
        step = pl.program_id(0)
        seen = sum((table[i] == table[step]) & (i < step) for i in range(STEPS))
        out[...] = jax.lax.cond(seen > 0, lambda: out[...], lambda: jnp.zeros(TILE)) + x[...]

    pltpu.emit_pipeline(body, grid=STEPS, in_specs=BY_STEP, out_specs=by_table(table))(x, out)


def overwrites(table, _, x, __, out):
    specs = dict(in_specs=BY_STEP, out_specs=by_table(table, 3))
    pltpu.emit_pipeline(add_one, grid=STEPS, **specs)(x, out)


def reads_its_output(table, parents, x, source, out):
    specs = dict(in_specs=by_table(parents), out_specs=by_table(table))
    pltpu.emit_pipeline(add_one, grid=STEPS, **specs)(source, out)


def reads_a_view_of_its_output(table, parents, x, source, out):
    shifted = pl.BlockSpec((None, *TILE), lambda i: (jnp.maximum(parents[i] - 1, 0), 0, 0))
    pipeline = pltpu.emit_pipeline(add_one, grid=STEPS, in_specs=shifted, out_specs=by_table(table))
    pipeline(source.at[1:], out)


def reads_blocks_in(table, _, x, __, out):
    def body(total, x):
        total[...] = 2 * total[...] + x[...]

    pipeline = pltpu.emit_pipeline(body, grid=STEPS, in_specs=[by_table(table), BY_STEP])
    buffers = pltpu.BufferedRef.input_output(by_table(table), np.float32, (2, 2))
    pl.run_scoped(lambda buffers: pipeline(out, x, allocations=[buffers]), buffers)


def writes_an_input(table, _, x, __, out):
    def body(x, out):
        x[...] += 1
        out[...] = x[...]

    last = pl.BlockSpec((None, *TILE), lambda i: (0, 0, 0))
    pltpu.emit_pipeline(body, grid=STEPS, in_specs=by_table(table), out_specs=last)(x, out)


def in_order(kernel, table, parents):
    out, x = START.copy(), X.copy()
    for step, (block, parent) in enumerate(zip(table, parents)):
        if kernel is segment_sums:
            out[block] = (out[block] if block in table[:step] else 0) + x[step]
        elif kernel is overwrites:
            out[block] = x[step] + 1
        elif kernel is reads_its_output:
            out[block] = out[parent] + 1
        elif kernel is reads_a_view_of_its_output:
            out[block] = out[max(parent, 1)] + 1
        elif kernel is reads_blocks_in:
            out[block] = 2 * out[block] + x[step]
        else:
            x[block] += 1
            out[0] = x[block]
    return out


def must_work(kernel, table, parents):
    is_late = not any(a == c != b for a, b, c in zip(table, table[1:], table[2:]))
    if kernel in (overwrites, reads_blocks_in):
        return is_late
    if kernel in (reads_its_output, reads_a_view_of_its_output):
        least = int(kernel is reads_a_view_of_its_output)
        return not any(max(parent, least) in table[:step] for step, parent in enumerate(parents))
    return in_runs(table)


KERNELS = [
    segment_sums,
    overwrites,
    reads_its_output,
    reads_a_view_of_its_output,
    reads_blocks_in,
    writes_an_input,
]
MODES = ["mosaic", "triton", "native", "xla", "checked"]
# Each kernel meets the simulated TPU and one other target by default.
SAMPLE = {*zip(KERNELS, itertools.cycle(MODES[1:])), *((x, "mosaic") for x in KERNELS)}


def running_on(mode):
    return pl.force_cpu_path(mode) if mode in ("native", "xla") else pl.force_interpret(mode)


@pytest.mark.parametrize(
    "kernel, mode",
    [
        pytest.param(*pair, marks=() if pair in SAMPLE else pytest.mark.exhaustive)
        for pair in itertools.product(KERNELS, MODES)
    ],
)
def test_random_tables(kernel, mode):
    stops, count = 0, 25
    # Checked mode may see the race of a fetch ahead, before the assertion of its step is reached.
    errors = "FailedCheckError|RaceError" if mode == "checked" else "FailedCheckError"
    with running_on(mode):
        run = jax.jit(in_place(kernel))
        for tables in random_tables(kernel.__name__, count):
            lists = [table.tolist() for table in tables]
            if (result := outcome(run, *tables, stops=errors)) is None:
                assert not must_work(kernel, *lists), lists
                stops += 1
            else:
                assert_array_equal(result, in_order(kernel, *lists), str(lists))
    assert 0 < stops < count


def test_slices_that_overlap():
    def kernel(starts, sizes, x, _, out):
        def body(out):
            out[:8] = jnp.full(TILE, pl.program_id(0) + 1.0)

        spec = pl.BlockSpec((pl.BoundedSlice(16), 128), lambda i: (pl.ds(starts[i], sizes[i]), 0))
        pltpu.emit_pipeline(body, grid=STEPS, out_specs=spec)(out.reshape(-1, 128))

    rng, run, stops = random.Random(0), jax.jit(in_place(kernel, interpret="mosaic")), 0
    for _ in range(30):
        starts, sizes = rng.sample(range(8 * BLOCKS - 4), STEPS), rng.choices([1, 2, 4], k=STEPS)
        covered = [row for start, size in zip(starts, sizes) for row in range(start, start + size)]
        result = outcome(run, np.int32(starts), np.int32(sizes))
        assert (result is None) == (len(set(covered)) < len(covered))
        if result is not None:
            expected = START.reshape(-1, 128).copy()
            expected[covered] = np.repeat(np.arange(STEPS) + 1, sizes)[:, None]
            assert_array_equal(result.reshape(-1, 128), expected)
        stops += result is None
    assert 0 < stops < 30


def test_two_outputs_in_one_array():
    def kernel(table, others, x, _, out):
        def body(x, first, second):
            first[...], second[...] = x[...], -x[...]

        specs = dict(in_specs=BY_STEP, out_specs=[by_table(table), by_table(others)])
        pltpu.emit_pipeline(body, grid=2, **specs)(x, out, out)

    run = in_place(kernel, interpret="mosaic")
    assert_array_equal(run(*np.int32([[0, 1], [2, 3]]))[:4], [*X[:2], *-X[:2]])
    for others in ([0, 3], [2, 0], [1, 3]):
        assert outcome(run, *np.int32([[0, 1], others])) is None


def changing_a_table(distance, lookahead=False):
    def kernel(table, _, x, __, out):
        def body(x, out):
            table[jnp.minimum(pl.program_id(0) + distance, STEPS - 1)] = table[STEPS - 1]
            out[...] = x[...]

        source = by_table(table).replace(pipeline_mode=pl.Buffered(2, use_lookahead=lookahead))
        pltpu.emit_pipeline(body, grid=BLOCKS, in_specs=source, out_specs=BY_STEP)(x, out)

    return in_place(kernel, interpret="mosaic")(*np.int32([range(STEPS)] * 2))


def test_a_body_that_changes_a_table():
    assert_array_equal(changing_a_table(2), X[[0, 1, 5, 5, 5]])
    with pytest.raises(pl.FailedCheckError, match="changes what the index_map of operand 0"):
        changing_a_table(1)
    with pytest.raises(pl.HazardError, match="use_lookahead"):
        changing_a_table(2, lookahead=True)


@pytest.mark.parametrize("steps", [2, 4])
def test_two_cores_with_one_block(steps):
    def kernel(table, _, x, __, out):
        def in_two_parts(out):
            out[:4], out[4:] = jnp.zeros((4, 128)), jnp.ones((4, 128))

        options = dict(core_axis=0, dimension_semantics=["parallel"])
        pltpu.emit_pipeline(in_two_parts, grid=steps, out_specs=by_table(table), **options)(out)

    params = pltpu.CompilerParams(dimension_semantics=["parallel"])
    run = jax.jit(in_place(kernel, grid=2, compiler_params=params, interpret="mosaic"))
    apart, shared = np.int32([[3, 1, 0, 2, 0, 0], [3, 3, 3, 2, 0, 0]])
    with on_chip("v5p"):
        assert_array_equal(run(apart, apart)[apart[:steps], :, 0], [[0] * 4 + [1] * 4] * steps)
        assert outcome(run, shared, shared) is None


def test_the_guard_of_a_pipeline_in_a_pipeline():
    def kernel(table, _, x, __, out):
        def outer(x, out):
            segment_sums(table, None, x, None, out)

        whole = pl.BlockSpec(memory_space=pl.ANY)
        pltpu.emit_pipeline(outer, grid=2, in_specs=whole, out_specs=whole)(x, out)

    run, table = in_place(kernel, interpret="mosaic"), np.int32([2, 2, 0, 4, 4, 4])
    assert_array_equal(run(table, table), in_order(segment_sums, table.tolist(), table))
    assert outcome(run, np.int32([2, 0, 2, 4, 4, 4]), table) is None


@pytest.mark.parametrize("mode", ["mosaic", "cpu"])
def test_derivatives_and_batches_keep_the_guard(mode):
    def run(table, x):
        def kernel(table, x, out):
            segment_sums(table, None, x, None, out)

        return in_hbm(kernel, START, in_specs=[SMEM, HBM], interpret=mode)(table, x)

    def tangent(table):
        return jax.jvp(lambda x: run(table, x), (X,), (2 * X,))[1]

    @jax.jit
    def gradient(table):
        return jax.grad(lambda x: run(table, x).sum())(X)

    table, returning = np.int32([[0, 1, 2, 3, 4, 4], [0, 1, 2, 3, 4, 0]])
    expected = in_order(segment_sums, table.tolist(), table)
    assert_array_equal(tangent(table), 2 * expected)
    assert outcome(tangent, returning) is None
    assert_array_equal(gradient(table), np.ones_like(X))
    assert outcome(gradient, returning) is None
    assert_array_equal(jax.vmap(run, (0, None))(np.stack([table, table]), X), [expected] * 2)
    assert outcome(jax.vmap(run, (0, None)), np.stack([table, returning]), X) is None


@pytest.mark.parametrize(
    "grid, index_map, is_guarded",
    [
        ((2, 3), lambda i, k: (i, 0), False),
        ((2, 3), lambda i, k: (3 * i + k, 0), False),
        ((2, 3), lambda i, k: (5 - k - 3 * i, 0), False),
        ((1, 3), lambda k, i: (i, 0), False),
        ((2, 3), lambda k, i: (i, 0), True),
        ((2, 3), lambda i, k: (2 * i + k, 0), True),
    ],
)
def test_only_a_doubtful_order_is_guarded(grid, index_map, is_guarded):
    def kernel(x, out):
        def body(out):
            out[0] = jnp.ones(128)

        pltpu.emit_pipeline(body, grid=grid, out_specs=pl.BlockSpec(TILE, index_map))(out)

    x = numbers(48, 128)
    names = {op.name for op in stages_of(in_hbm(kernel, x), x)["import"].walk()}
    assert ("debug_check" in names) == is_guarded


def test_an_update_in_place_needs_no_guard():
    def kernel(x, out):
        pltpu.emit_pipeline(add_one, grid=6, in_specs=rows(), out_specs=rows())(x, out)

    x = numbers(48, 128)
    call = in_hbm(kernel, x, input_output_aliases={0: 0})
    assert all(op.name != "debug_check" for op in stages_of(call, x)["import"].walk())
    assert_array_equal(call(x), x + 1)
