"""Threads share the programs of kernels with atomics or semaphores only if nothing changes.

The references are NumPy loops over the grid. They also note what each step touches and leaves
behind, so that a schedule is judged whether or not a race happens to show.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from numpy.testing import assert_array_equal

import minipallas as pl
from minipallas import tpu as pltpu
from minipallas import triton as plt
from minipallas.core.language.grid import GridAxis
from minipallas.cpu.native import schedule, totals
from tests.helpers import i32, ramp, sampled, stages_of

ANY, SMEM = pl.BlockSpec(memory_space=pl.ANY), pl.BlockSpec(memory_space=pltpu.SMEM)
SEEDS = [(seed,) for seed in range(1000)]


@pytest.fixture(autouse=True)
def native_code():
    with pl.force_cpu_path("native"):
        yield


@pytest.fixture
def any_work_pays(monkeypatch):
    """Even the smallest kernel gets every thread that its schedule allows."""
    monkeypatch.setattr(schedule, "_WORK_PER_THREAD", 1)
    monkeypatch.setattr(totals, "_WORK_PER_ELEMENT", 0)


def plan_of(call, *args):
    *_, kernel = stages_of(call, *args, target="native").values()
    return schedule.plan(kernel)


# Atomics

UPDATES = {
    "add": (plt.atomic_add, np.add),
    "max": (plt.atomic_max, np.maximum),
    "min": (plt.atomic_min, np.minimum),
    "and": (plt.atomic_and, np.bitwise_and),
    "or": (plt.atomic_or, np.bitwise_or),
    "xor": (plt.atomic_xor, np.bitwise_xor),
    "xchg": (plt.atomic_xchg, lambda old, new: new),
    "addupdate": (lambda ref, at, x, mask: jax.ref.addupdate(ref, at, x * mask), np.add),
    "load": (lambda ref, at, x, mask: ref[at], lambda old, new: old),
}
# The row that a step updates, from its indices and from a number in the data.
ROWS = {
    "own": lambda i, j, data: 4 * i + j,
    "by i": lambda i, j, data: i,
    "by j": lambda i, j, data: j,
    "diagonal": lambda i, j, data: i + j,
    "first": lambda i, j, data: 0,
    "by data": lambda i, j, data: data,
}
GRID, WIDTH = (3, 4), 19


@pytest.mark.parametrize(("seed",), sampled(SEEDS, 24))
def test_generated_updates(seed, any_work_pays):
    rng = np.random.default_rng(seed)
    dtype = np.dtype(rng.choice(["int32", "uint32", "float32"]))
    kinds = [x for x in UPDATES if dtype.kind != "f" or x not in ("and", "or", "xor")]
    first = rng.choice([x for x in kinds if x != "load"])
    kinds = [first, *(rng.choice([first, rng.choice(kinds)]) for _ in range(rng.integers(3)))]
    rows = [ROWS[rng.choice(list(ROWS))]] * len(kinds)
    rows[-1] = rows[-1] if rng.random() < 0.7 else ROWS[rng.choice(list(ROWS))]
    is_fetched = [x == "load" or (x != "addupdate" and rng.random() < 0.2) for x in kinds]
    is_scattered = [x != "xchg" and not y and rng.random() < 0.5 for x, y in zip(kinds, is_fetched)]
    table = rng.integers(0, 12, GRID).astype(np.int32)
    columns = rng.integers(0, WIDTH, (*GRID, WIDTH)).astype(np.int32)
    x, start = (
        rng.integers(-(2**31), 2**31, shape).astype(dtype) for shape in (columns.shape, (12, WIDTH))
    )

    def kernel(table_ref, columns_ref, x_ref, _, total_ref, seen_ref):
        i, j = pl.program_id(0), pl.program_id(1)
        mask, seen = columns_ref[i, j] != 3, jnp.zeros(WIDTH, dtype)
        for kind, row, fetches, scatters in zip(kinds, rows, is_fetched, is_scattered):
            at = row(i, j, table_ref[i, j]), columns_ref[i, j] if scatters else slice(None)
            old = UPDATES[kind][0](total_ref, at, x_ref[i, j], mask=mask)
            seen += jnp.where(mask, old, 0) if fetches else 0
        seen_ref[i, j] = seen

    total, seen, touches = start.copy(), np.zeros_like(x), []
    for step in np.ndindex(GRID):
        for kind, row, fetches, scatters in zip(kinds, rows, is_fetched, is_scattered):
            for lane in np.flatnonzero(columns[step] != 3):
                at = row(*step, table[step]), columns[step][lane] if scatters else lane
                if fetches:
                    np.add.at(seen[step], lane, total[at])
                total[at] = UPDATES[kind][1](total[at], x[step][lane])
                touches.append((at, step, kind != "load"))

    call = pl.pallas_call(kernel, [start, x], grid=GRID, input_output_aliases={3: 0})
    args = table, columns, x, start
    for got, want in zip(call(*args), (total, seen)):
        assert_array_equal(got, want)
    plan = plan_of(call, *args)
    same = {"add" if kind == "addupdate" else kind for kind in kinds}
    commute = dtype.kind != "f" and len(same) == 1 and first != "xchg" and not any(is_fetched)
    if commute:
        assert plan.shared == (0, 1)
    else:
        assert not plan.totals
    if not plan.totals:
        written = {at for at, _, writes in touches if writes}
        users = {(at, *(step[a] for a in plan.shared)) for at, step, _ in touches if at in written}
        assert len(users) == len(written), "two programs use one element"


def histogram(bins, dtype, rows=512):
    def kernel(x_ref, _, counts_ref):
        plt.atomic_add(counts_ref, x_ref[...], jnp.ones(x_ref.shape, dtype))

    x = np.random.default_rng(0).integers(0, 61, rows * 4096).astype(np.int32)
    specs = [pl.BlockSpec((4096,), lambda i: (i,)), pl.BlockSpec()]
    start = np.arange(bins).astype(dtype)
    call = pl.pallas_call(kernel, start, grid=rows, in_specs=specs, input_output_aliases={1: 0})
    return call, x, start


@pytest.mark.quick
def test_threads_share_a_histogram_and_lose_no_count():
    call, x, start = histogram(61, np.int32)
    assert "threads share axis 0" in str(pl.check(call, x, start, targets="cpu"))
    assert plan_of(call, x, start).threads > 1
    results = [jax.jit(call)(x, start) for _ in range(10)]
    assert_array_equal(results, [start + np.bincount(x)] * 10)


@pytest.mark.parametrize(
    ("bins", "dtype", "rows"),
    [(61, np.float32, 512), (1 << 17, np.int32, 512), (1 << 15, np.int32, 512), (61, np.int32, 2)],
    ids=["floats", "a large array", "little work for its size", "little work"],
)
def test_a_histogram_that_stays_in_order(bins, dtype, rows):
    reason = "sequential over axis 0: programs may write the same part of"
    assert reason in str(plan_of(*histogram(bins, dtype, rows)))


def test_threads_that_do_little_but_join_their_copies_lose_no_count(any_work_pays):
    def kernel(_, out_ref):
        plt.atomic_add(out_ref, ..., jnp.ones(out_ref.shape, np.int32))

    start = ramp(1 << 14, dtype=np.int32)
    call = jax.jit(pl.pallas_call(kernel, start, grid=128, input_output_aliases={0: 0}))
    assert plan_of(call, start).totals
    for _ in range(100):
        assert_array_equal(call(start), start + 128)


def test_threads_share_a_batch_of_float_histograms():
    call, x, start = histogram(61, np.float32, rows=128)
    batch = np.stack([x, x // 2, x // 3, x // 4])
    batched = jax.vmap(lambda x: call(x, start))
    assert str(plan_of(batched, batch)).startswith("threads share axis vmap; sequential")
    assert_array_equal(batched(batch), [start + np.bincount(x, minlength=61) for x in batch])


@pytest.mark.parametrize("dtype", ["int8", "uint16"])
def test_totals_in_blocks_that_overhang(dtype, any_work_pays):
    def kernel(x_ref, _, out_ref):
        jax.ref.addupdate(out_ref, ..., x_ref[...])

    x, start = ramp(8, 37, dtype=dtype), ramp(1, 37, dtype=dtype)
    block, sums = pl.BlockSpec((1, 32), lambda *at: at), pl.BlockSpec((1, 32), lambda i, j: (0, j))
    specs = dict(in_specs=[block, sums], out_specs=sums, input_output_aliases={1: 0})
    call = pl.pallas_call(kernel, start, grid=(8, 2), **specs)
    assert plan_of(call, x, start).shared == (0, 1)
    assert_array_equal(call(x, start), start + x.sum(0, dtype=dtype))


def test_two_totals_in_refs_of_the_caller(any_work_pays):
    def kernel(x_ref, least_ref, most_ref):
        plt.atomic_min(least_ref, ..., x_ref[...])
        plt.atomic_max(most_ref, ..., x_ref[...])

    x = np.random.default_rng(0).integers(-(2**62), 2**62, (50, 9))
    specs = [pl.BlockSpec((None, 9), lambda i: (i, 0)), pl.BlockSpec(), pl.BlockSpec()]
    call = pl.pallas_call(kernel, (), grid=50, in_specs=specs)

    def extremes(x):
        refs = jax.new_ref(x[0]), jax.new_ref(x[0])
        call(x, *refs)
        return [ref[...] for ref in refs]

    with jax.enable_x64():
        assert len(plan_of(extremes, x).totals) == 2
        assert_array_equal(jax.jit(extremes)(x), [x.min(0), x.max(0)])


def test_updates_through_a_bitcast_stay_in_order(any_work_pays):
    def kernel(_, out_ref):
        plt.atomic_max(out_ref.bitcast(np.uint32), ..., jnp.full((1, 8), 2**31, np.uint32))

    start = ramp(1, 8, dtype=np.int32)
    call = pl.pallas_call(kernel, start, grid=4, input_output_aliases={0: 0})
    assert not plan_of(call, start).shared
    assert_array_equal(call(start), np.full((1, 8), -(2**31)))


def test_an_axis_that_is_independent_only_if_updates_are_atomic_stays_in_order():
    """A transformation may mark such an axis, as sharding does."""
    *_, kernel = stages_of(*histogram(61, np.float32), target="native").values()
    assert not schedule.plan(kernel.replace(grid=(GridAxis(512, independent=True),))).shared


def test_the_gradient_of_a_gather_loses_no_term(any_work_pays):
    def kernel(x_ref, at_ref, out_ref):
        out_ref[...] = x_ref[at_ref[...]]

    x, at = ramp(8), np.random.default_rng(0).integers(0, 8, 64 * 1024).astype(np.int32)
    part = pl.BlockSpec((1024,), lambda i: (i,))
    specs = dict(grid=64, in_specs=[pl.BlockSpec(), part], out_specs=part)
    gather = pl.pallas_call(kernel, at.astype(x.dtype), **specs)
    gradient = jax.grad(lambda x: gather(x, at).sum())
    *_, backward = pl.check(gradient, x, targets="cpu").results
    assert "sequential over axis 0" in str(backward)
    assert_array_equal(gradient(x), np.bincount(at))


# Semaphores

# Each takes the step's indices, a loop's counter, and a number from the data that is below 3.
POSITIONS = [lambda i, j, k, n: 0, lambda i, j, k, n: j % 2, lambda i, j, k, n: (j + 1) % 2]
POSITIONS += [lambda i, j, k, n: k, lambda i, j, k, n: n, lambda i, j, k, n: i]
AMOUNTS = [lambda i, j, k, n: 1, lambda i, j, k, n: 2, lambda i, j, k, n: n, lambda i, j, k, n: k]
CONDITIONS = [lambda i, j, k, n: True] * 3 + [lambda i, j, k, n: j == 0, lambda i, j, k, n: j == 3]
CONDITIONS += [lambda i, j, k, n: j < 3, lambda i, j, k, n: j > 0, lambda i, j, k, n: n > k]
CONDITIONS += [lambda i, j, k, n: i == 0, lambda i, j, k, n: i == 2]
LENGTHS = [lambda i, j, n: 1] * 2 + [lambda i, j, n: 3, lambda i, j, n: n, lambda i, j, n: i]
# The conditions of a signal and a wait that match, but in different steps.
ACROSS_STEPS = [(3, 4), (5, 6), (8, 9)]


def generated_changes(rng):
    """Signals, and then waits, most of which match a signal in all but a part."""
    choices = POSITIONS, AMOUNTS, CONDITIONS, LENGTHS
    signals, waits = [], []
    for _ in range(rng.integers(1, 3)):
        signal = [options[rng.integers(len(options))] for options in choices]
        wait = list(signal)
        match rng.integers(4):
            case 0:
                part = rng.integers(4)
                wait[part] = choices[part][rng.integers(len(choices[part]))]
            case 1:
                signal[2], wait[2] = (CONDITIONS[n] for n in ACROSS_STEPS[rng.integers(3)])
        signals.append((1, *signal))
        waits.append((-1, *wait))
    return signals + waits


@pytest.mark.parametrize(("seed",), sampled(SEEDS, 24))
def test_generated_signals_and_waits(seed, any_work_pays):
    rng = np.random.default_rng(seed)
    changes, table = generated_changes(rng), rng.integers(0, 3, GRID).astype(np.int32)

    def kernel(table_ref, out_ref, sems):
        i, j = pl.program_id(0), pl.program_id(1)
        for slot in range(3):
            out_ref[i, j, slot] = pl.semaphore_read(sems.at[slot])
        for sign, position, amount, condition, length in changes:

            @pl.loop(0, length(i, j, table_ref[i, j]))
            def _(k):
                at = i, j, k, table_ref[i, j]
                change = pl.semaphore_signal if sign > 0 else pl.semaphore_wait
                pl.when(condition(*at))(lambda: change(sems.at[position(*at)], amount(*at)))

    counts, before, is_stuck = np.zeros(3, int), np.zeros((*GRID, 3), np.int32), False
    for step in np.ndindex(GRID):
        before[step] = counts
        for sign, position, amount, condition, length in changes:
            for at in ((*step, k, table[step]) for k in range(length(*step, table[step]))):
                counts[position(*at)] += sign * amount(*at) * condition(*at)
                is_stuck |= counts.min() < 0

    options = dict(grid=GRID, in_specs=[SMEM], out_specs=SMEM)
    call = pl.pallas_call(
        kernel, before, scratch_shapes=[pltpu.SemaphoreType.REGULAR((3,))], **options
    )
    if is_stuck:
        with pytest.raises(pl.SemaphoreError, match="can never end"):
            call(table)
    else:
        assert_array_equal(call(table), before)
    shared = plan_of(call, table).shared
    assert shared in [(), (0,), (0, 1)]
    if shared:
        assert not (before if shared == (0, 1) else before[:, 0]).any()


def test_a_signal_in_the_condition_of_a_loop_runs_once_more_than_its_body(any_work_pays):
    def kernel(out_ref, sem):
        def goes_on(n):
            pl.semaphore_signal(sem)
            return n < 2

        lax.while_loop(goes_on, lambda n: (pl.semaphore_wait(sem), n + 1)[1], 0)
        out_ref[pl.program_id(0)] = pl.semaphore_read(sem)

    scratch = [pltpu.SemaphoreType.REGULAR]
    call = pl.pallas_call(kernel, i32(8), grid=8, out_specs=SMEM, scratch_shapes=scratch)
    assert "the semaphore sem may carry a count" in str(plan_of(call))
    assert_array_equal(call(), np.arange(1, 9))


def test_a_count_that_passes_from_one_semaphore_to_another(any_work_pays):
    def kernel(out_ref, sems):
        step = pl.program_id(0)
        out_ref[step] = pl.semaphore_read(sems.at[step % 2])
        pl.when(step == 0)(lambda: pl.semaphore_signal(sems.at[0]))
        pl.semaphore_signal(sems.at[(step + 1) % 2])
        pl.semaphore_wait(sems.at[step % 2])
        pl.when(step == 7)(lambda: pl.semaphore_wait(sems.at[0]))

    scratch = [pltpu.SemaphoreType.REGULAR((2,))]
    call = pl.pallas_call(kernel, i32(8), grid=8, out_specs=SMEM, scratch_shapes=scratch)
    assert not plan_of(call).shared
    assert_array_equal(call(), [0] + [1] * 7)


def test_a_semaphore_that_is_an_operand_is_shared_by_all_steps(any_work_pays):
    def kernel(sem, out_ref):
        pl.semaphore_signal(sem, 2)
        out_ref[pl.program_id(0)] = pl.semaphore_read(sem)
        pl.semaphore_wait(sem, 2)

    semaphores = pl.BlockSpec(memory_space=pltpu.SEMAPHORE)
    call = pl.pallas_call(
        kernel, [pltpu.SemaphoreType.REGULAR(()), i32(8)], grid=8, out_specs=[semaphores, SMEM]
    )
    assert not plan_of(call).shared
    assert_array_equal(jax.jit(lambda: call()[1])(), [2] * 8)


X = ramp(4, 6, 8, 128)


def copy_and_wait(table_ref, x_ref, out_ref, slots, sems):
    pltpu.async_copy(x_ref.at[pl.program_id(0), pl.program_id(1)], slots.at[0], sems.at[0]).wait()
    out_ref[...] = slots[0]


def start_all_and_then_wait(table_ref, x_ref, out_ref, slots, sems):
    def copy(row):
        source = x_ref.at[pl.program_id(0), pl.program_id(1), row]
        return pltpu.make_async_copy(source, out_ref.at[row], sems.at[row])

    pl.loop(0, table_ref[0])(lambda row: copy(row).start())
    pl.loop(0, table_ref[0])(lambda row: copy(row).wait())


def wait_once_for_all_rows(table_ref, x_ref, out_ref, slots, sems):
    source = x_ref.at[pl.program_id(0), pl.program_id(1)]
    pl.loop(0, 8)(lambda n: pltpu.make_async_copy(source.at[n], out_ref.at[n], sems.at[0]).start())
    pltpu.make_async_copy(source, out_ref, sems.at[0]).wait()


def copy_a_computed_size(table_ref, x_ref, out_ref, slots, sems):
    rows = pl.ds(0, table_ref[0])
    source = x_ref.at[pl.program_id(0), pl.program_id(1), rows]
    pltpu.async_copy(source, out_ref.at[rows], sems.at[0]).wait()


def prefetching(step, steps, block_of, x_ref, out_ref, slots, sems):
    def copy(n):
        return pltpu.make_async_copy(x_ref.at[block_of(n)], slots.at[n % 2], sems.at[n % 2])

    pl.when(step == 0)(lambda: copy(step).start())
    pl.when(step + 1 < steps)(lambda: copy(step + 1).start())
    copy(step).wait()
    out_ref[...] = slots[step % 2]


def prefetch_along_a_row(table_ref, *refs):
    i = pl.program_id(0)
    prefetching(pl.program_id(1), 6, lambda n: (i, n), *refs)


def prefetch_across_rows(table_ref, *refs):
    prefetching(6 * pl.program_id(0) + pl.program_id(1), 24, lambda n: (n // 6, n % 6), *refs)


def wait_for_all_at_the_end(table_ref, x_ref, out_ref, slots, sems):
    i, j = pl.program_id(0), pl.program_id(1)
    copy = pltpu.async_copy(x_ref.at[i, j], slots.at[0], sems.at[0])
    out_ref[...] = x_ref[i, j]
    pl.when((i == 3) & (j == 5))(lambda: pl.loop(0, 24)(lambda _: copy.wait()))


@pytest.mark.parametrize(
    ("kernel", "shared"),
    [
        (copy_and_wait, (0, 1)),
        (start_all_and_then_wait, (0, 1)),
        (wait_once_for_all_rows, (0, 1)),
        (copy_a_computed_size, (0, 1)),
        (prefetch_along_a_row, (0,)),
        (prefetch_across_rows, ()),
        (wait_for_all_at_the_end, ()),
    ],
)
def test_kernels_with_copies(kernel, shared, any_work_pays):
    call = pl.pallas_call(
        kernel,
        X,
        grid=(4, 6),
        in_specs=[SMEM, pl.BlockSpec()],
        out_specs=pl.BlockSpec((None, None, 8, 128), lambda i, j: (i, j, 0, 0)),
        scratch_shapes=[pltpu.VMEM((2, 8, 128), X.dtype), pltpu.SemaphoreType.DMA((8,))],
    )
    assert plan_of(call, np.int32([8]), X).shared == shared
    assert_array_equal(call(np.int32([8]), X), X)


@pytest.mark.parametrize("rows", [0, 3])
def test_copies_on_a_grid_of_dynamic_size(rows, any_work_pays):
    def call(rows):
        return pl.pallas_call(
            prefetch_along_a_row,
            X,
            grid=(rows, 6),
            in_specs=[SMEM, ANY],
            out_specs=pl.BlockSpec((None, None, 8, 128), lambda i, j: (i, j, 0, 0)),
            scratch_shapes=[pltpu.VMEM((2, 8, 128), X.dtype), pltpu.SemaphoreType.DMA((2,))],
        )(np.int32([8]), X)

    assert plan_of(call, np.int32(rows)).shared == (0,)
    assert_array_equal(jax.jit(call)(rows)[:rows], X[:rows])
