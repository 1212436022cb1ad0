"""Kernels for a TPU on a GPU: their loops, their memories, and what is refused."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from numpy.testing import assert_array_equal

import minipallas as pl
from benchmarks.gpu_kernels import ported_matmul
from minipallas import tpu as pltpu
from minipallas import triton as plt
from tests.helpers import f32, i32, like, ramp, stages_of
from tests.triton.harness import payload_for, triton_ir

X = ramp(32, 16, dtype=np.int32)
BLOCKS = X.reshape(4, 8, 16)
HBM = pl.BlockSpec(memory_space=pl.ANY)
SMEM = pl.BlockSpec(memory_space=pltpu.SMEM)
TOTAL = [pltpu.VMEM((8, 16), jnp.int32)]


def rows(index=lambda i: i):
    return pl.BlockSpec((8, 16), lambda *ids: (index(*ids), 0))


def semantics(*kinds):
    return pltpu.CompilerParams(dimension_semantics=kinds)


def checked(call, *args):
    [result] = pl.check(call, *args, targets="triton").results
    return result


# Axes


def scatter(kind):
    def kernel(table, x, o):
        o[...] = x[...]

    chosen = rows(lambda i, table: table[i])
    spec = pltpu.PrefetchScalarGridSpec(1, (4,), [rows(lambda i, _: i)], chosen)
    return pl.pallas_call(kernel, X, grid_spec=spec, compiler_params=semantics(kind))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("kind", "programs"), [("parallel", 4), ("arbitrary", 1)])
def test_an_axis_in_doubt_is_ordered_unless_it_is_declared_parallel(kind, programs):
    assert payload_for("sm90", scatter(kind), i32(4), X).grid == (programs, 1, 1)


def test_an_arbitrary_axis_that_is_proved_independent_is_not_ordered():
    specs = dict(in_specs=[rows()], out_specs=rows(), compiler_params=semantics("arbitrary"))
    call = pl.pallas_call(lambda x, o: o.set(x[...]), X, grid=4, **specs)
    assert checked(call, X).schedule is None


def test_a_declaration_does_not_cover_an_input_that_each_core_would_have_a_copy_of(run):
    def kernel(slots, counts, o):
        slot = slots[pl.program_id(0)]
        counts[slot] += 1
        o[pl.program_id(0)] = counts[slot]

    options = dict(in_specs=[SMEM] * 2, out_specs=SMEM, compiler_params=semantics("parallel"))
    result = run.call(kernel, i32(4), np.int32([1, 0, 1, 1]), np.int32([0, 10]), grid=4, **options)
    assert_array_equal(result, [11, 1, 12, 13])


def test_check_names_the_loops_and_warns_of_few_programs():
    def result(size):
        operand = jax.ShapeDtypeStruct((size, size), jnp.float16)
        return pl.check(functools.partial(ported_matmul, pl, plt), operand, operand, targets="sm90")

    small, large = result(256), result(2048)
    assert "in order over axis 2: its steps depend on each other through total_ref" in str(large)
    assert small.ok and "leave 4 programs" in small.to_json()["results"][0]["warning"]
    assert "Warning" in str(small) and "Warning" not in str(large)


@pytest.mark.filterwarnings("ignore:.* in order over")
@pytest.mark.parametrize("inner", [1, 2])
def test_blocks_that_a_table_comes_back_to(run, inner):
    def kernel(table, x, start, o):
        o[...] = o[...] * 2 + x[...]

    table, expected = np.int32([2, 0, 2, 1]), BLOCKS.copy()
    for step in np.repeat(range(4), inner):
        expected[table[step]] = expected[table[step]] * 2 + BLOCKS[step]
    chosen = rows(lambda i, k, table: table[i])
    spec = pltpu.PrefetchScalarGridSpec(1, (4, inner), [rows(lambda i, *_: i), HBM], chosen)
    result = run.call(kernel, X, table, X, X, grid_spec=spec, input_output_aliases={2: 0})
    assert_array_equal(result, expected.reshape(X.shape))


def test_an_ordered_axis_may_come_before_a_parallel_one(run):
    def kernel(x, o):
        o[...] = jnp.where(pl.program_id(0) == 0, 0, o[...]) * 2 + x[...]

    specs = dict(in_specs=[rows(lambda k, j: 2 * k + j)], out_specs=rows(lambda k, j: j))
    assert_array_equal(run.call(kernel, X[:16], X, grid=(2, 2), **specs), X[:16] * 2 + X[16:])


def test_a_table_that_the_kernel_changes_moves_the_next_block(run):
    def kernel(table, x, o):
        o[...] = x[...]
        table[0] = (table[0] + 3) % 4

    spec = pltpu.PrefetchScalarGridSpec(1, (4,), [rows(lambda i, t: t[0])], rows(lambda i, _: i))
    result = run.call(kernel, X, np.int32([1]), X, grid_spec=spec)
    assert_array_equal(result, BLOCKS[[1, 0, 3, 2]].reshape(X.shape))


@pytest.mark.parametrize("steps", [3, 0, -1])
def test_a_dynamic_ordered_axis_under_vmap(run, steps):
    def kernel(x, start, o, total):
        pl.when(pl.program_id(0) == 0)(lambda: total.set(jnp.ones_like(total)))
        total[...] += x[...]
        pl.when(pl.program_id(0) == pl.num_programs(0) - 1)(lambda: o.set(total[...]))

    def build(interpret):
        def call(n, x):
            options = dict(scratch_shapes=TOTAL, input_output_aliases={1: 0}, interpret=interpret)
            specs = dict(grid=(n,), in_specs=[rows(), HBM])
            return pl.pallas_call(kernel, i32(8, 16), **specs, **options)(x, -x[:8])

        return jax.vmap(call, (None, 0))

    batch = np.stack([X, 2 * X])
    expected = batch.reshape(2, 4, 8, 16)[:, :3].sum(1) + 1 if steps > 0 else -batch[:, :8]
    assert_array_equal(run(build, np.int32(steps), batch), expected)


# Loops and registers


def test_a_matmul_is_one_loop_with_no_branch_barrier_or_scratch():
    operand = jax.ShapeDtypeStruct((256, 256), jnp.float16)
    text = triton_ir(functools.partial(ported_matmul, pl, plt), operand, operand)
    assert (text.count("scf.for"), text.count("tt.load"), text.count("tt.store")) == (1, 2, 1)
    assert not re.search("scf.if|barrier|num_stages", text)


def test_skipped_steps_are_left_out_of_the_loop(run):
    def kernel(lengths, x, o, total):
        i, k = pl.program_id(0), pl.program_id(1)
        pl.when(k == 0)(lambda: total.set(jnp.zeros_like(total)))
        pl.when((k >= i) & (k * 8 < lengths[i]))(lambda: total.set(total[...] + x[...]))
        pl.when(k == 3)(lambda: o.set(total[...]))

    specs = [rows(lambda i, k, _: k)], rows(lambda i, k, _: i)
    spec, lengths = pltpu.PrefetchScalarGridSpec(1, (4, 4), *specs, TOTAL), np.int32([9, 32, 3, 25])
    expected = [BLOCKS[0] + BLOCKS[1], BLOCKS[1:].sum(0), 0 * BLOCKS[0], BLOCKS[3]]
    assert_array_equal(run.call(kernel, X, lengths, X, grid_spec=spec), np.concatenate(expected))
    assert "scf.if" not in triton_ir(pl.pallas_call(kernel, X, grid_spec=spec), lengths, X)


def test_a_first_or_last_branch_stays_behind_what_it_does_not_commute_with(run):
    def kernel(x, o):
        o[...] += 1
        pl.when(pl.program_id(0) == 0)(lambda: o.set(o[...] * 2))
        pl.when(pl.program_id(0) == 2)(lambda: o.set(o[...] * 5))
        o[...] += 1

    result = run.call(kernel, X, X, grid=3, input_output_aliases={0: 0})
    assert_array_equal(result, ((X + 1) * 2 + 4) * 5 + 1)


def test_a_block_is_not_written_back_by_programs_that_left_it_alone(run):
    def kernel(x, o):
        pl.when(pl.program_id(0) == 0)(lambda: o.set(o[...] * 2))

    assert_array_equal(run.call(kernel, X, X, grid=(3, 2), input_output_aliases={0: 0}), X * 4)


def test_the_simulator_finds_undefined_scratch_that_is_in_registers():
    def kernel(x, o, total):
        pl.when(x[0, 0] > 0)(lambda: total.set(x[...]))
        o[...] = total[...]

    call = pl.pallas_call(kernel, BLOCKS[0], scratch_shapes=TOTAL, interpret="triton")
    with pytest.raises(pl.UndefinedBehaviorError, match="never written"):
        call(BLOCKS[0])


# Memory


def test_padding_holds_what_was_written_while_its_block_stays(run):
    def kernel(x, peaks, o):
        pl.when(pl.program_id(0) == 0)(lambda: peaks.at[:].set(jnp.zeros_like(peaks)))
        pl.when(x[0, 1] > 0)(lambda: peaks.at[:4].set(peaks[:4] + x[:4]))
        o[...] = peaks[...]

    specs = dict(in_specs=[rows()], out_specs=[rows(lambda i: 0)] * 2)
    options = dict(grid=4, compiler_params=semantics("arbitrary"), **specs)
    narrow, wide = run.call(kernel, [i32(8, 1), i32(8, 16)], X, **options)
    assert_array_equal(wide, BLOCKS.sum(0) * (np.arange(8) < 4)[:, None])
    assert_array_equal(narrow, wide[:, :1])


def test_a_load_past_the_end_of_an_aliased_input_is_not_moved(run):
    def kernel(x, o):
        shift = pl.program_id(0) + 1
        o[...] = jnp.zeros_like(o)
        o[...] += jnp.where(jnp.arange(8)[:, None] < 8 - shift, x[pl.ds(shift, 8)], 0)

    options = dict(in_specs=[rows()], out_specs=rows(), compiler_params=semantics("arbitrary"))
    result = run.call(kernel, like(X), X, grid=4, input_output_aliases={0: 0}, **options)
    moved = [np.pad(block[n:], ((0, n), (0, 0))) for n, block in enumerate(BLOCKS, 1)]
    assert_array_equal(result, np.concatenate(moved))


def test_a_prefetched_table_may_be_read_ahead(run):
    def kernel(table, o):
        i = pl.program_id(0)
        o[i] = jnp.where(i < 3, table[i + 1], -1)

    spec = pltpu.PrefetchScalarGridSpec(1, (4,))
    result = run.call(kernel, i32(4), np.int32([4, 5, 6, 7]), grid_spec=spec)
    assert_array_equal(result, [5, 6, 7, -1])


def test_a_large_block_may_overhang():
    def kernel(o):
        o[:8] = jnp.zeros((8, 1024), np.int32)
        o[:8] += 1

    block = pl.BlockSpec((2048, 1024), lambda i: (i, 0))
    params = semantics("parallel")
    assert checked(
        pl.pallas_call(kernel, i32(2100, 1024), grid=2, out_specs=block, compiler_params=params)
    ).ok


def test_a_load_past_the_end_is_harmless_as_on_a_tpu(run):
    def kernel(table, o):
        position = pl.program_id(0) * 1000 + 1
        o[pl.program_id(0)] = jnp.where(position < 4, table[position], -1)

    result = run.call(kernel, i32(2), np.int32([4, 5, 6, 7]), grid=2, in_specs=[SMEM])
    assert_array_equal(result, [5, -1])


@pytest.mark.parametrize("size", [None, 0, 200])
def test_a_large_copy_goes_in_pieces(run, size):
    def kernel(n, x, start, o):
        part = ... if size is None else (slice(None), pl.ds(3, n[0]))
        pltpu.sync_copy(x.at[part], o.at[part], add=True)

    x = ramp(2, 300, 130, dtype=np.int32)
    options = dict(in_specs=[SMEM, HBM, HBM], out_specs=HBM, input_output_aliases={2: 0})
    result = run.call(kernel, x, np.int32([size or 0]), x, 2 * x, **options)
    is_copied = True if size is None else np.isin(np.arange(300), range(3, 3 + size))[:, None]
    assert_array_equal(result, 2 * x + x * is_copied)


def test_a_semaphore_that_is_read_keeps_its_count(run):
    def kernel(x, o, sem, done, copy):
        step = pl.program_id(0)
        pl.semaphore_signal(sem.at[1], 3)
        pl.semaphore_wait(sem.at[1], 1)
        dma = pltpu.async_copy(x, copy, done)
        o[step, 0], o[step, 1] = pl.semaphore_read(sem.at[1]), pl.semaphore_read(done)
        dma.wait()

        def scoped(own):
            pl.semaphore_signal(own, step)
            o[step, 2] = pl.semaphore_read(own)
            pl.semaphore_wait(own, step)

        pl.run_scoped(scoped, pltpu.SemaphoreType.REGULAR)
        pl.when(step == 2)(lambda: pl.semaphore_wait(sem.at[1], 6))

    scratch = [pltpu.SemaphoreType.REGULAR((2,)), pltpu.SemaphoreType.DMA, *TOTAL]
    options = dict(grid=3, in_specs=[HBM], out_specs=SMEM, scratch_shapes=scratch)
    result = run.call(kernel, i32(3, 3), BLOCKS[0], **options)
    assert_array_equal(result, [[2, 512, 0], [4, 512, 1], [6, 512, 2]])


def test_a_pipeline_with_a_ragged_end(run):
    def kernel(x, o):
        spec = pl.BlockSpec((16, 128), lambda i: (i, 0))
        body = lambda x, o: o.set(pltpu.roll(x[...], 3, 1))
        pltpu.emit_pipeline(body, grid=(3,), in_specs=[spec], out_specs=[spec])(x, o)

    x = ramp(40, 128)
    assert_array_equal(run.call(kernel, x, x, in_specs=[HBM], out_specs=HBM), np.roll(x, 3, 1))


def repacked(x, dtype):
    """The narrow elements of adjacent rows share a word."""
    return np.ascontiguousarray(x.T).view(dtype).T


@pytest.mark.parametrize(
    "dtypes",
    ["uint16 uint32", "bfloat16 int32", "int32 uint8", "uint32 bfloat16", "uint8 uint16 int32"],
)
def test_a_view_of_another_width(run, dtypes):
    first, *others = map(jnp.dtype, dtypes.split())

    def kernel(start, x, o, seen):
        view = functools.reduce(lambda ref, dtype: ref.bitcast(dtype), others, o)
        seen[...] = view[pl.ds(start[0], 3, 2)]
        view.reshape(-1, 2, 16)[0, 0] = jnp.ones(16, view.dtype)

    size = 32 * 16 * first.itemsize
    x = np.random.default_rng(0).integers(1, 100, size, np.uint8).view(first).reshape(32, 16)
    wanted = repacked(x, others[-1]).copy()
    shapes = [like(x), like(wanted[:3])]
    result, seen = run.call(kernel, shapes, np.int32([1]), x, input_output_aliases={1: 0})
    assert_array_equal(seen, wanted[1:7:2])
    wanted[0] = 1
    assert np.asarray(result).tobytes() == repacked(wanted, first).tobytes()


# Refusals


def refusal(call, *args):
    problem = pl.check(call, *args, targets="sm90").problems[0]
    assert problem.location.file == __file__ and "Triton on sm_90" in problem.summary
    return problem


def test_remote_dma_is_refused():
    def kernel(x, o, sent, received):
        pltpu.async_remote_copy(x, o, sent, received, (1 - lax.axis_index("x"),)).wait()

    sems = [pltpu.SemaphoreType.DMA] * 2
    call = pl.pallas_call(kernel, X[:16], in_specs=[HBM], out_specs=HBM, scratch_shapes=sems)
    mesh = jax.sharding.Mesh(jax.devices("cpu")[:2], ("x",))
    specs = dict(in_specs=jax.P("x"), out_specs=jax.P("x"), check_vma=False)
    problem = refusal(jax.shard_map(call, mesh=mesh, **specs), X)
    assert "dma_start" in problem.summary and "lax.ppermute" in problem.remedy


def test_cores_that_wait_for_each_other_are_refused():
    def kernel(o, sem):
        pltpu.core_barrier(sem, core_axis_name="core")

    mesh = pltpu.TensorCoreMesh(axis_name="core", num_cores=2)
    call = pl.kernel(kernel, like(X), mesh=mesh, scratch_types=[pltpu.SemaphoreType.REGULAR])
    assert "another core" in refusal(call).summary


SEEDINGS = [
    pytest.param(seeds, mode, marks=() if is_usual else [pytest.mark.exhaustive, *marks])
    for seeds in ("at each step", "for each row", "once", "never")
    for mode, marks in (("triton", ()), ("ptx", [pytest.mark.compilers]))
    for is_usual in [(seeds, mode) == ("for each row", "triton")]
]


@pytest.mark.parametrize(("seeds", "mode"), SEEDINGS)
def test_the_generator_gives_the_bits_of_the_cpu(seeds, mode):
    def kernel(o):
        i, j = pl.program_id(0), pl.program_id(1)
        is_due = {"at each step": True, "for each row": j == 0, "once": (i == 0) & (j == 0)}
        pl.when(is_due.get(seeds, False))(lambda: pltpu.prng_seed(7, i, j))
        o[...] = pltpu.prng_random_bits(o.shape)

    spec = pl.BlockSpec((4, 12), lambda i, j: (i, j))
    out = jax.ShapeDtypeStruct((12, 24), np.int32)
    call = functools.partial(pl.pallas_call, kernel, out, grid=(3, 2), out_specs=spec)
    expected = call(interpret=True)()
    assert len(np.unique(expected)) == expected.size
    np.testing.assert_array_equal(call(interpret=mode)(), expected)
    ordered = stages_of(call(), target="sm90")["order"].ordered_axes
    assert list(ordered) == {"at each step": [], "for each row": [1]}.get(seeds, [0, 1])


def test_a_pipeline_whose_blocks_are_too_large_gets_buffers_that_fit():
    def kernel(x, o):
        spec = pl.BlockSpec((512, 512), lambda i: (i, 0))
        body = lambda x, o: o.set(jnp.flip(x[...]))
        pltpu.emit_pipeline(body, grid=(2,), in_specs=[spec], out_specs=[spec])(x, o)

    x = jax.ShapeDtypeStruct((1024, 512), jnp.float32)
    assert (
        "(2, 128, 128)"
        in refusal(pl.pallas_call(kernel, x, in_specs=[HBM], out_specs=HBM), x).remedy
    )


def test_stages_are_lowered_until_wide_operands_fit():
    """A compiler may also stage the operand that every step shares."""

    def kernel(x, w, o):
        pl.when(pl.program_id(0) == 0)(lambda: o.set(jnp.zeros_like(o)))
        o[...] += jnp.dot(x[...], w[...].T, preferred_element_type=np.float32)

    x, w = (jax.ShapeDtypeStruct((n, 1024), jnp.bfloat16) for n in (32, 256))
    specs = [pl.BlockSpec(), pl.BlockSpec((32, 1024), lambda i: (i, 0))]
    params = pltpu.CompilerParams(dimension_semantics=["arbitrary"])
    call = pl.pallas_call(kernel, f32(32, 32), grid=(8,), in_specs=specs, compiler_params=params)
    [cost] = pl.profile(call, x, w, target="sm90")
    assert cost.memory_bytes <= cost.memory_limit
