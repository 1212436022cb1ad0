"""Where the data orders a TPU's blocks, the chip gives the value of the steps in order, or stops.

Each kernel comes with a NumPy loop, and with a plain statement of the tables that must work.
"""

import dataclasses
import itertools
import random
import re
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import minipallas as pl
from minipallas import tpu as pltpu
from minipallas.lowering.passes.order import records
from tests.helpers import stages_of
from tests.mosaic.harness import HBM, numbers, on_chip

STEPS, BLOCKS, TILE = 6, 5, (8, 128)
X, START = numbers(STEPS, *TILE) + 5, numbers(BLOCKS, *TILE, seed=1)
BY_STEP = pl.BlockSpec((None, *TILE), lambda i, *_: (i, 0, 0))


def by_table(number=0, **options):
    return pl.BlockSpec((None, *TILE), lambda i, *tables: (tables[number][i], 0, 0), **options)


def in_runs(table):
    """Whether equal entries are next to each other."""
    return len(set(table)) == len(list(itertools.groupby(table)))


def returns_late(table):
    """Whether every return to an entry has at least two other steps before it."""
    return not any(a == c != b for a, b, c in zip(table, table[1:], table[2:]))


def call_of(kernel, in_specs, out_specs, like, grid=STEPS, tables=1, scratch=(), **options):
    spec = pltpu.PrefetchScalarGridSpec(tables, grid, in_specs, out_specs, scratch)
    return pl.pallas_call(kernel, like, grid_spec=spec, interpret="mosaic", **options)


@dataclasses.dataclass
class Case:
    """`run` and `loop` take two tables. `must_work` says which tables may not stop the chip."""

    run: Callable
    loop: Callable
    must_work: Callable


def segment_sums(**options):
    def kernel(table, firsts, x_ref, o_ref):
        @pl.when(firsts[pl.program_id(0)] == 1)
        def _():
            o_ref[...] = jnp.zeros_like(o_ref)

        o_ref[...] += x_ref[...]

    def run(table, _):
        firsts = jnp.argmax(table[:, None] == table, 0) == jnp.arange(STEPS)
        call = call_of(kernel, [BY_STEP], by_table(), START, tables=2, **options)
        return call(table, firsts.astype(np.int32), X)[table]

    def loop(table, _):
        out = np.zeros_like(START)
        np.add.at(out, table, X)
        return out[table]

    return Case(run, loop, lambda table, _: in_runs(table))


def updates_in_place(buffers=2, **options):
    def kernel(table, x_ref, old_ref, o_ref):
        o_ref[...] = 2 * old_ref[...] + x_ref[...]

    def loop(table, _):
        out = START.copy()
        for step, block in enumerate(table):
            out[block] = 2 * out[block] + X[step]
        return out

    spec = by_table(pipeline_mode=pl.Buffered(buffers))
    call = call_of(kernel, [BY_STEP, spec], spec, START, input_output_aliases={2: 0}, **options)
    return Case(lambda t, _: call(t, X, START), loop, lambda t, _: buffers == 1 or returns_late(t))


def writes_one_row(**options):
    """Its steps are independent, but they may share a block."""

    def kernel(table, x_ref, _, o_ref):
        o_ref[pl.ds(pl.program_id(0), 1)] = x_ref[:1]

    def loop(table, _):
        out = START.copy()
        out[table, np.arange(STEPS)] = X[:, 0]
        return out

    call = call_of(
        kernel, [BY_STEP, HBM], by_table(), START, input_output_aliases={2: 0}, **options
    )
    return Case(lambda table, _: call(table, X, START), loop, lambda table, _: in_runs(table))


def counts_in_an_input():
    def kernel(table, count_ref, o_ref):
        count_ref[...] += 1
        o_ref[...] = count_ref[...]

    def loop(table, _):
        return np.stack([START[b] + list(table[: i + 1]).count(b) for i, b in enumerate(table)])

    call = call_of(kernel, [by_table()], BY_STEP, X)
    return Case(lambda table, _: call(table, START), loop, lambda table, _: in_runs(table))


def overwrites_or_skips():
    """A return is harmless if it replaces the block, and not if it leaves the block alone."""

    def kernel(table, others, x_ref, o_ref):
        @pl.when(others[pl.program_id(0)] > 1)
        def _():
            o_ref[...] = x_ref[...]

    def run(table, others):
        out = call_of(kernel, [BY_STEP], by_table(), START, tables=2)(table, others, X)
        return jnp.where((others > 1)[:, None, None], out[table], 0)

    def loop(table, others):
        last = {block: step for step, block in enumerate(table) if others[step] > 1}
        return np.stack([X[last[b]] if on > 1 else 0 * X[0] for b, on in zip(table, others)])

    return Case(run, loop, lambda table, others: in_runs(table) or min(others) > 1)


def reads_through_an_alias(far):
    def kernel(table, parents, parent_ref, o_ref):
        if far:
            pltpu.sync_copy(parent_ref.at[parents[pl.program_id(0)]], o_ref)
        o_ref[...] = (o_ref if far else parent_ref)[...] + 1

    def loop(table, parents):
        out = START.copy()
        for block, parent in zip(table, parents):
            out[block] = out[parent] + 1
        return out

    source = HBM if far else by_table(1)
    call = call_of(kernel, [source], by_table(), START, tables=2, input_output_aliases={2: 0})
    return Case(
        lambda table, parents: call(table, parents, START),
        loop,
        lambda table, parents: not any(p in table[:step] for step, p in enumerate(parents)),
    )


def writes_into_one_block():
    def kernel(table, parents, parent_ref, o_ref):
        o_ref[table[pl.program_id(0)]] = parent_ref[...] + 1

    call = call_of(
        kernel, [by_table(1)], pl.BlockSpec(), START, tables=2, input_output_aliases={2: 0}
    )
    return dataclasses.replace(reads_through_an_alias(False), run=lambda *t: call(*t, START))


def overlapping_windows():
    def kernel(table, x_ref, old_ref, o_ref):
        o_ref[:8] = x_ref[...]

    def loop(table, _):
        out = np.zeros((8 * BLOCKS + 8, 128), np.float32)
        for step, block in enumerate(table):
            out[8 * block : 8 * block + 8] = X[step]
        return out

    def is_apart(table, _):
        return in_runs(table) and all(abs(a - b) != 1 for a in table for b in table)

    spec = pl.BlockSpec((pl.Element(16), 128), lambda i, table: (8 * table[i], 0))
    zeros = np.zeros((8 * BLOCKS + 8, 128), np.float32)
    call = call_of(kernel, [BY_STEP, HBM], spec, zeros, input_output_aliases={2: 0})
    return Case(lambda table, _: call(table, X, zeros), loop, is_apart)


PARALLEL = pltpu.CompilerParams(dimension_semantics=["parallel"])
CASES = {
    "segment sums": (segment_sums, "v5e"),
    "in place": (updates_in_place, "v5e"),
    "in place, one buffer": (lambda: updates_in_place(1), "v5e"),
    "one row": (writes_one_row, "v5e"),
    "one row, two cores": (lambda: writes_one_row(compiler_params=PARALLEL), "v5p"),
    "written input": (counts_in_an_input, "v5e"),
    "overwrite or skip": (overwrites_or_skips, "v5e"),
    "alias": (lambda: reads_through_an_alias(far=False), "v5e"),
    "alias in HBM": (lambda: reads_through_an_alias(far=True), "v5e"),
    "alias of a whole output": (writes_into_one_block, "v5e"),
    "windows": (overlapping_windows, "v5e"),
}


def random_tables(seed, count):
    rng = random.Random(seed)
    for _ in range(count):
        first, second = (rng.sample(range(BLOCKS), rng.randint(1, BLOCKS)) for _ in range(2))
        table = rng.choices(first, k=STEPS)
        if rng.random() < 0.4:
            table.sort(key=first.index)
        yield np.int32(table), np.int32(rng.choices(second, k=STEPS))


def outcome(run, *args, stops="FailedCheckError"):
    """The result, or None if an assertion in the kernel stopped it."""
    try:
        return np.asarray(run(*args))
    except (jax.errors.JaxRuntimeError, ValueError) as error:  # Under jit, JAX wraps it in either.
        assert re.search(stops, f"{type(error).__name__} {error}")
        return None


@pytest.mark.parametrize("count", [30, pytest.param(1000, marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize("name", CASES)
def test_random_tables(name, count):
    build, chip = CASES[name]
    case, stops = build(), 0
    with on_chip(chip):
        run = jax.jit(case.run)
        for tables in random_tables(name, count):
            if (result := outcome(run, *tables)) is None:
                assert not case.must_work(*(table.tolist() for table in tables)), tables
                stops += 1
            else:
                assert_array_equal(result, case.loop(*tables), str(tables))
    assert stops < count and (stops > 0) == (name != "in place, one buffer")


@pytest.mark.parametrize("chip", ["v5e", "v5p"])
def test_each_member_of_a_batch_has_its_own_record(chip):
    case = segment_sums()
    tables = np.int32([[0, 0, 1, 1, 4, 4], [4, 1, 1, 0, 0, 0], [4, 4, 4, 4, 4, 4]])
    with on_chip(chip):
        run = jax.jit(jax.vmap(case.run))
        assert_array_equal(run(tables, tables), [case.loop(x, x) for x in tables])
        tables[2, 3] = 0
        assert outcome(run, tables, tables) is None


def test_two_cores_keep_a_parallel_axis_that_the_table_does_not_follow():
    def kernel(table, x_ref, _, o_ref):
        o_ref[pl.ds(pl.program_id(1), 1)] = x_ref[:1]

    def run(table):
        rows = pl.BlockSpec((None, *TILE), lambda j, i, table: (i, 0, 0))
        spec = pl.BlockSpec((None, *TILE), lambda j, i, table: (table[i], 0, j))
        params = pltpu.CompilerParams(dimension_semantics=["parallel", "arbitrary"])
        options = dict(compiler_params=params, input_output_aliases={2: 0})
        wide = np.tile(START, 2)
        return call_of(kernel, [rows, HBM], spec, wide, (2, STEPS), **options)(table, X, wide)

    table = np.int32([3, 3, 0, 2, 2, 1])
    with on_chip("v5p"):
        assert_array_equal(jax.jit(run)(table), np.tile(writes_one_row().loop(table, None), 2))
        assert outcome(jax.jit(run), np.int32([3, 0, 2, 2, 1, 3])) is None
    assert stages_of(run, table, target="v5p")["order"].parallel_axes == [0]


def test_a_return_far_along_a_dynamic_axis():
    def kernel(o_ref):
        o_ref[0] = jnp.full(128, pl.program_id(0), np.float32)

    @jax.jit
    def run(steps):
        spec = pl.BlockSpec(TILE, lambda i: (i // 2500 % 2, 0))
        like = jax.ShapeDtypeStruct((16, 128), np.float32)
        return pl.pallas_call(kernel, like, grid=steps, out_specs=spec, interpret="mosaic")()

    assert_array_equal(run(2502)[::8, 0], [2499, 2501])
    assert outcome(run, 5001) is None


def test_a_table_that_the_kernel_changes():
    def kernel(table, later, o_ref):
        table[pl.program_id(0) + 3] = later[pl.program_id(0)]
        o_ref[0] = jnp.ones(128)

    call = call_of(kernel, [], by_table(), START, tables=2)
    table = np.int32([0, 1, 1, *[0] * STEPS])
    assert_array_equal(call(table, np.int32([2, 2, 3, 0, 0, 0]))[:4, 0], 1)
    assert outcome(call, table, np.int32([2, 2, 1, 0, 0, 0])) is None


def test_an_array_with_too_many_blocks_for_bits(monkeypatch):
    monkeypatch.setattr(records, "MOST_CELLS", 2)
    case = segment_sums()
    run = jax.jit(case.run)
    for table in np.int32([[0, 1, 1, 2, 4, 4], [4, 3, 3, 3, 1, 0]]):
        assert_array_equal(run(table, table), case.loop(table, table))
    assert outcome(run, *np.int32([[0, 1, 0, 2, 4, 4]] * 2)) is None


def test_blocks_in_many_words_of_the_record():
    def kernel(table, o_ref):
        o_ref[0] = jnp.ones(128)

    spec = pl.BlockSpec((pl.Element(320), 128), lambda i, table: (8 * table[i], 0))
    call = call_of(kernel, [], spec, np.zeros((1600, 128), np.float32), grid=2)
    for first, second in itertools.product([0, 31, 32, 63], [23, 24, 39, 40, 71, 72, 103]):
        stops = outcome(call, np.int32([first, second])) is None
        assert stops == (abs(first - second) < 40), (first, second)


def test_the_error_names_the_ref_the_line_and_a_remedy():
    call = call_of(lambda t, o_ref: o_ref.at[0].set(jnp.ones(128)), [], by_table(), START)
    with pytest.raises(pl.FailedCheckError, match=r"output o_ref.*consecutive") as caught:
        call(np.int32([0, 1, 0, 2, 3, 4]))
    assert caught.value.location.file == __file__
    [result] = pl.check(call, np.zeros(STEPS, np.int32), targets="v5e").results
    assert result.ok and "o_ref" in result.warning


def test_a_guard_adds_only_scalar_work():
    stages = stages_of(segment_sums().run, *np.zeros((2, STEPS), np.int32))
    before, after = (
        [op.name for op in stages[name].walk() if any(x.ndim for x in op.results)]
        for name in ("simplify", "order")
    )
    assert before == after
    assert {x.ref.space for x in stages["order"].with_role("scratch")} == {"smem"}


@pytest.mark.parametrize("index_map", [lambda i, t: (i // 2, 0, 0), lambda i, t: (t[i], 0, 0)])
def test_a_proved_order_gets_no_guard(index_map):
    """The first map is in order, and under the second every step replaces its block."""

    def kernel(table, o_ref):
        o_ref[...] = jnp.ones(TILE)

    call = call_of(kernel, [], pl.BlockSpec((None, *TILE), index_map), START)
    assert "order" not in stages_of(call, np.zeros(STEPS, np.int32))
