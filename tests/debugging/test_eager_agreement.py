"""Eager mode agrees with the compiled modes where a step cannot see all that they see."""

import sys
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from numpy.testing import assert_array_equal

import minipallas as pl
from minipallas import tpu as pltpu
from minipallas import tpu_sc as plsc
from tests.differential.programs.cases import program
from tests.differential.test_generated_programs import compare, expected_of

X = np.arange(12, dtype=np.float32)
MODES = pytest.mark.parametrize("mode", ["eager", pl.Eager(at=1)], ids=["all", "one"])


def reads_only(x_ref, o_ref):
    o_ref[...] = x_ref[:4] + 100
    o_ref[...] += x_ref[:4]


def reads_then_writes(x_ref, o_ref):
    reads_only(x_ref, o_ref)
    x_ref[2:4] = x_ref[2:4] * 2
    o_ref[...] += 1


def writes_in_a_branch_not_taken(x_ref, o_ref):
    reads_only(x_ref, o_ref)
    pl.when(x_ref[0] < 0)(lambda: x_ref.set(x_ref[...] * 2))


def aliased(kernel, spec, mode):
    fours = pl.BlockSpec((4,), lambda i: i)
    options = {"in_specs": [spec or fours], "out_specs": fours, "input_output_aliases": {0: 0}}
    return pl.pallas_call(kernel, X, grid=3, interpret=mode, **options)


@MODES
@pytest.mark.parametrize("kernel", [reads_only, reads_then_writes, writes_in_a_branch_not_taken])
@pytest.mark.parametrize("spec", [None, pl.BlockSpec((pl.Element(6),), lambda i: 3 * i)])
def test_an_aliased_pair(kernel, spec, mode):
    assert_array_equal(aliased(kernel, spec, mode)(X), aliased(kernel, spec, True)(X))


def test_an_aliased_pair_under_vmap():
    whole, xs = pl.BlockSpec(memory_space=pl.ANY), np.stack([X, -X])

    def kernel(x_ref, o_ref):
        o_ref[...] += 100
        pltpu.sync_copy(x_ref.at[2:6], o_ref)

    eager, plain = (jax.vmap(aliased(kernel, whole, mode))(xs) for mode in ("eager", True))
    assert_array_equal(eager, plain)


def test_an_aliased_pair_in_a_kernel_that_has_no_trace():
    def untraceable(kernel):
        return aliased(lambda x, o: (float(x[0]), kernel(x, o))[1], None, "eager")

    assert_array_equal(untraceable(reads_only)(X), 2 * X + 100)
    with pytest.raises(pl.UnsupportedOpError, match="(?s)one memory.*x_ref.2:4. ="):
        untraceable(reads_then_writes)(X)


def test_loops_and_branches_give_arrays():
    def kernel(o_ref):
        o_ref[0] = jnp.where(~lax.cond(True, lambda: True, lambda: False), 1.0, 2.0)
        o_ref[1] = lax.switch(0, [lambda x: jnp.where(~x, 1.0, 2.0)], True)
        _, flags = lax.scan(lambda c, _: (True, jnp.where(~c, 1.0, 2.0)), False, length=2)
        o_ref[2:4] = flags
        o_ref[4] = lax.scan(lambda c, x: (c + x + o_ref[0], x), 7.0, jnp.zeros(0))[0]

    assert_array_equal(pl.pallas_call(kernel, X[:5], interpret="eager")(), [2, 2, 1, 2, 7])


def test_a_jitted_helper_gets_arrays_for_numbers():
    @jax.jit
    def pick(flag):
        return lax.fori_loop(0, 1, lambda _, x: x, jnp.where(~flag, 1.0, 2.0))

    def kernel(o_ref):
        o_ref[0] = pick(True)
        o_ref[1] = lax.cond(o_ref[0] > 0, lambda: pick(True), lambda: 0.0)
        o_ref[2] = lax.switch(0, [lambda: pick(True)])
        o_ref[3] = lax.fori_loop(0, 2, lambda _, x: pick(True), 0.0)
        o_ref[4] = lax.while_loop(lambda x: x < pick(True), lambda x: x + pick(True), 1.5)

    for mode in ("eager", True):
        assert_array_equal(pl.pallas_call(kernel, X[:5], interpret=mode)(), [2, 2, 2, 2, 3.5])


def two_views_of_one_ref(x_ref, o_ref):
    @jax.jit
    def swap_halves(low_ref, high_ref):
        low_ref[...], high_ref[...] = x_ref[2:], x_ref[:2]

    swap_halves(o_ref.at[:2], o_ref.at[2:])


def a_number_comes_back(x_ref, o_ref):
    x, flag = jax.jit(lambda flag: (x_ref[...], flag))(True)
    o_ref[...] = jnp.where(~flag, x, -x)


def a_loop_returns_a_number(x_ref, o_ref):
    def once():
        start = x_ref[...], False
        return lax.while_loop(lambda c: ~c[1], lambda c: (c[0] + x_ref[...], True), start)[0]

    o_ref[...] = jax.jit(once)()


def a_scan_stacks_weak_numbers(x_ref, o_ref):
    def scan():
        return lax.scan(lambda c, _: (c + x_ref[1], (c, 100)), 0.0, length=4, reverse=True)[1]

    totals, hundreds = jax.jit(scan)()
    o_ref[...] = totals + hundreds * jnp.int8(3)


def a_donated_argument(x_ref, o_ref):
    x = x_ref[...] + 1
    o_ref[...] = jax.jit(jnp.negative, donate_argnums=0)(x) * x


def a_choice_by_platform(x_ref, o_ref):
    o_ref[...] = lax.platform_dependent(x_ref[...], cpu=jnp.zeros_like, default=jnp.negative)


def a_solve_that_asks_for_the_grid(x_ref, o_ref):
    def halve(_, x):
        return x / (2 + pl.program_id(0))

    o_ref[...] = lax.custom_linear_solve(lambda x: 2 * x, x_ref[...], halve)


@pytest.mark.parametrize("mode", ["eager", True])
@pytest.mark.parametrize(
    ("kernel", "expected"),
    [
        (two_views_of_one_ref, [2, 3, 0, 1]),
        (a_number_comes_back, [0, -1, -2, -3]),
        (a_loop_returns_a_number, [0, 2, 4, 6]),
        (a_scan_stacks_weak_numbers, [47, 46, 45, 44]),
        (a_donated_argument, [-1, -4, -9, -16]),
        (a_choice_by_platform, [0, -1, -2, -3]),
        (a_solve_that_asks_for_the_grid, [0, 0.5, 1, 1.5]),
    ],
)
def test_what_jax_traces_inside_a_step(kernel, expected, mode):
    call = pl.pallas_call(kernel, X[:4], grid=1, interpret=mode)
    assert_array_equal(call(X[:4]), expected)


def test_a_ref_of_an_earlier_step_is_refused():
    refs = []
    fill = jax.jit(lambda x: refs[-1].set(x))

    def kernel(o_ref):
        refs.append(o_ref)
        fill(X)

    with pytest.raises(pl.UnsupportedOpError, match="earlier step"):
        pl.pallas_call(kernel, X, grid=2, interpret="eager")()


def test_a_body_runs_once_for_each_trip_and_a_helper_can_be_stepped_into():
    seen = []
    helper = jax.jit(lambda i: seen.append(int(i)))

    def kernel(n_ref, o_ref):
        lax.fori_loop(0, n_ref[2], lambda i, _: helper(i), None)
        lax.fori_loop(0, n_ref[0], lambda i, _: seen.append(i), None)
        o_ref[...] = n_ref[...]

    counts = np.arange(3, dtype=np.int32)
    with jax.disable_jit():
        pl.pallas_call(kernel, counts, interpret="eager")(counts).block_until_ready()
    assert seen == [0, 1]


def test_other_threads_see_no_change(capsys):
    before, seen = (lax.scan, lax.while_loop, sys.stdout, sys.breakpointhook), []

    def elsewhere():
        print("elsewhere")
        with jax.disable_jit():
            lax.fori_loop(0, 1, lambda i, _: seen.append(type(i)), None)
        seen.append((lax.scan, lax.while_loop) == before[:2])

    def kernel(o_ref):
        o_ref[...] = X + int(pl.program_id(0))
        print("here")
        thread = threading.Thread(target=elsewhere)
        thread.start()
        thread.join()

    pl.pallas_call(kernel, X, grid=2, interpret=pl.Eager(at=1))()
    assert capsys.readouterr().out.split() == ["elsewhere", "here", "elsewhere"]
    assert seen == [int, True] * 2
    assert (lax.scan, lax.while_loop, sys.stdout, sys.breakpointhook) == before


@pytest.mark.parametrize("mode", ["eager", pl.Eager(at=(0, 1))], ids=["all", "one"])
def test_sparse_cores(mode):
    mesh = plsc.VectorSubcoreMesh(
        core_axis_name="core", subcore_axis_name="subcore", num_cores=2, num_subcores=2
    )
    table, rows = np.arange(50 * 128.0, dtype=np.float32).reshape(50, 128), np.arange(16) * 3

    def gather(meet):
        def body(table_ref, rows_ref, out_ref, my_rows, block):
            mine = pl.ds(4 * lax.axis_index(("core", "subcore")), 4)
            pltpu.sync_copy(rows_ref.at[mine], my_rows)
            pltpu.sync_copy(table_ref.at[my_rows], block)
            meet()
            pltpu.sync_copy(block, out_ref.at[mine])

        scratch = [pltpu.VMEM((4,), jnp.int32), pltpu.VMEM((4, 128), table.dtype)]
        with pl.force_interpret(mode):
            return pl.kernel(body, table[:16], mesh=mesh, scratch_types=scratch)(table, rows)

    assert_array_equal(gather(lambda: None), table[rows])
    with pytest.raises(pl.UnsupportedOpError, match=r"(?s)subcore_barrier.*meet\(\)"):
        gather(plsc.subcore_barrier)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("count", [3, pytest.param(300, marks=pytest.mark.exhaustive)])
def test_generated_programs(count):
    for case in map(program, range(count)):
        compare(case, expected_of(case), "eager")


def test_one_point_of_cores_that_signal_each_other_is_refused():
    def body(o_ref, sem):
        pl.semaphore_signal(sem, 1, core_index=1 - lax.axis_index("c"))
        pl.semaphore_wait(sem, 1)

    mesh = pltpu.TensorCoreMesh(axis_name="c", num_cores=2)
    options = {"scratch_types": [pltpu.SemaphoreType.REGULAR], "interpret": pl.Eager(at=1)}
    with pytest.raises(pl.UnsupportedOpError, match="another core"):
        pl.kernel(body, X, mesh=mesh, **options)()


def test_a_function_that_a_kernel_closes_over_is_that_very_function():
    def f(x, scale, activation=jax.nn.gelu):
        def kernel(x_ref, o_ref):
            o_ref[...] = x_ref[...] * scale + (activation is jax.nn.gelu)

        return pl.pallas_call(kernel, x, interpret="eager")(x)

    assert_array_equal(jax.jit(f)(X, 2.0), 2 * X + 1)


def test_what_is_edited_after_the_call_is_seen_as_it_was():
    class Settings:
        pass

    factors, terms, settings, steps, log = [0], {}, Settings(), [0], []

    def f(x):
        for n in (2, 3):
            factors[0] = terms["n"] = settings.n = n
            log.append(n)

            def kernel(x_ref, o_ref):
                steps[0] += 1
                o_ref[...] = x_ref[...] * factors[0] + terms["n"] * settings.n + sum(log[:2])
                log.append("step")

            x = pl.pallas_call(kernel, x, grid=2, interpret="eager")(x)
        return x

    assert_array_equal(jax.jit(f)(X), (X * 2 + 6) * 3 + 14)
    assert steps == [4] and log == [2, 3, *["step"] * 4]
