"""Eager mode runs the kernel's own Python, and gives the values that the other modes give."""

import dataclasses
import functools
import io
import pdb
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import checkify
from numpy.testing import assert_allclose, assert_array_equal

import minipallas as pl
from minipallas import tpu as pltpu
from minipallas import triton as plt
from tests.semantics.memory_cases import CASES

X = np.arange(24 * 128, dtype=np.float32).reshape(24, 128)
ROWS = pl.BlockSpec((8, 128), lambda i: (i, 0))
quick = functools.partial(pytest.param, marks=pytest.mark.quick)
ANY = pl.BlockSpec(memory_space=pl.ANY)


def by_rows(kernel, interpret="eager", **options):
    return pl.pallas_call(
        kernel, X, grid=3, in_specs=[ROWS], out_specs=ROWS, interpret=interpret, **options
    )


def running_total(look, interpret="eager"):
    def kernel(x_ref, o_ref, total_ref):
        @pl.when(pl.program_id(0) == 0)
        def _():
            total_ref[...] = jnp.zeros_like(total_ref)

        total_ref[...] += x_ref[...]
        look(total_ref[0, 0])
        o_ref[...] = total_ref[...]

    return by_rows(kernel, interpret, scratch_shapes=[pltpu.VMEM((8, 128), jnp.float32)])


TOTALS = X.reshape(3, 8, 128).cumsum(0).reshape(X.shape)


@pytest.mark.quick
@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["plain", "jit"])
def test_python_sees_values_at_every_call_and_never_a_tracer(wrap):
    seen = []
    call = wrap(running_total(lambda total: seen.append(float(total))))
    for _ in range(2):
        assert_array_equal(call(X), TOTALS)
    assert seen == [0, 1024, 3072] * 2


@pytest.mark.quick
def test_loops_branches_and_scopes_are_pythons():
    seen = []

    def kernel(o_ref):
        def body(i, total):
            seen.append(("for", int(i)))
            return lax.cond(i == 1, lambda: seen.append("taken") or total + 10, lambda: total)

        def scoped(ref):
            ref[0] = lax.fori_loop(0, 2, body, 0)
            count = lax.while_loop(lambda n: n < 12, lambda n: seen.append(int(n)) or n + 1, ref[0])
            o_ref[0] = lax.switch(count - 11, [lambda: -1, jax.jit(lambda: int(count))])

        pl.run_scoped(scoped, pltpu.SMEM((1,), jnp.int32))

    assert pl.pallas_call(kernel, np.zeros(1, np.int32), interpret="eager")() == 12
    assert seen == [("for", 0), ("for", 1), "taken", 10, 11]


@pytest.mark.quick
def test_pdb_shows_variables_and_refs(monkeypatch):
    said, commands = io.StringIO(), io.StringIO("p float(half[0, 1])\np x_ref\np x_ref[0, 2]\nc\n")
    debugger = pdb.Pdb(stdin=commands, stdout=said, nosigint=True, readrc=False)
    monkeypatch.setattr(sys, "breakpointhook", lambda: debugger.set_trace(sys._getframe(1)))

    def kernel(x_ref, o_ref):
        half = x_ref[...] / 2
        breakpoint()
        o_ref[...] = half

    assert_array_equal(jax.jit(by_rows(kernel, pl.Eager(at=1)))(X), X / 2)
    for text in ("512.5", "x_ref, a ref of float32[8,128]:\n[[1024. 1025.", "1026."):
        assert text in said.getvalue()


@pytest.mark.parametrize("text", [str, "{:.0f}.0".format], ids=["traceable", "untraceable"])
def test_one_grid_point_alone_prints(text, capsys):
    call = running_total(lambda total: print(text(total)), pl.Eager(at=(1,)))
    assert_array_equal(call(X), TOTALS)
    assert capsys.readouterr().out == "1024.0\n"


def test_the_other_points_are_compiled():
    seen = []
    running_total(seen.append, pl.Eager(at=2))(X)
    assert [isinstance(x, jax.core.Tracer) for x in seen] == [True, False]


@pytest.mark.parametrize("at", [3, (0, 0), (), -1, "1", 0.5])
def test_a_point_must_be_in_the_grid(at):
    with pytest.raises(pl.ArgumentError, match="Eager: at is"):
        running_total(print, pl.Eager(at=at))(X)


@pytest.mark.quick
def test_an_exception_comes_out_as_itself_with_its_frames():
    def look(total):
        assert total < 1000, "too large"

    with pytest.raises(AssertionError, match="too large") as caught:
        running_total(look)(X)
    assert "was at grid point (1,)" in caught.value.__notes__[0]
    assert [entry.name for entry in caught.traceback][-2:] == ["kernel", "look"]
    with pytest.raises(Exception, match="(?s)in look.*too large"):
        jax.block_until_ready(jax.jit(running_total(look))(X))


@pytest.mark.parametrize("name", [name for name in CASES if "alias" in name or "input" in name])
def test_aliases_and_written_inputs_mean_what_they_do_elsewhere(name):
    case = CASES[name]
    jax.tree.map(assert_array_equal, case.call(interpret="eager")(*case.args), case.expected)


@pytest.mark.quick
def test_what_a_kernel_closes_over_is_found_and_kept():
    @dataclasses.dataclass
    class Settings:
        scale: object

    def f(x, scale):
        settings, total, count = Settings(scale), jax.new_ref(jnp.zeros(1)), 0
        for offset in (1, 2):  # The kernels run when the loop has ended.

            def kernel(x_ref, o_ref, *, shift):
                nonlocal count
                count += 1
                total[0] += count
                o_ref[...] = x_ref[...] * settings.scale + shift + offset

            x = by_rows(functools.partial(kernel, shift=scale + 1))(x)
        return x, total[0]

    result, total = jax.jit(f)(X, 2.0)
    assert_array_equal(result, (X * 2 + 4) * 2 + 5)
    assert total == sum(range(1, 7))


def test_a_function_that_a_kernel_is_given_keeps_its_variables_too():
    def kernel(first, x_ref, o_ref, *, second):
        o_ref[...] = second(first(x_ref[...]))

    def f(x):
        for n in (2, 3):
            x = by_rows(functools.partial(kernel, lambda x: x + n, second=lambda x: x * n))(x)
        return x

    assert_array_equal(jax.jit(f)(X), ((X + 2) * 2 + 3) * 3)


def test_a_traced_array_that_is_hidden_from_the_search_is_named():
    def f(x, scale):
        hidden = iter([scale] * 3)
        return by_rows(lambda x_ref, o_ref: o_ref.set(x_ref[...] * next(hidden)))(x)

    with pytest.raises(Exception, match="Pass that array to the call"):
        jax.block_until_ready(jax.jit(f)(X, 2.0))


def views(x_ref, o_ref):
    o_ref[...] = x_ref[::-1]
    o_ref.reshape(8, 3, 128).at[1:3, 0][...] = x_ref[jnp.array([5, -1]), :]
    o_ref.bitcast(jnp.bfloat16)[1, :4] = jnp.ones(4, jnp.bfloat16)
    o_ref.T[7, :2] = x_ref[0, pl.ds(3, 2, 2)]


def masks_and_atomics(x_ref, o_ref):
    lanes = jnp.arange(128)
    o_ref[...] = plt.load(x_ref.at[:, lanes + 100], mask=lanes < 28, other=-1.0)
    plt.store(o_ref.at[0], x_ref[1], mask=lanes % 2 == 0)
    o_ref[2] = plt.atomic_add(o_ref, (1, lanes // 64), x_ref[0])
    plt.atomic_cas(o_ref.at[3, 127], -1.0, 5.0)


def copies(x_ref, o_ref):
    def double_buffered(buffer, sems):
        def fetch(i):
            return pltpu.make_async_copy(
                x_ref.at[pl.ds(i * 8, 8)], buffer.at[i % 2], sems.at[i % 2]
            )

        fetch(0).start()

        @pl.loop(0, 3)
        def _(i):
            pl.when(i < 2)(lambda: fetch(i + 1).start())
            fetch(i).wait()
            o_ref[pl.ds(i * 8, 8)] = buffer[i % 2] + i

    pl.run_scoped(
        double_buffered, pltpu.VMEM((2, 8, 128), jnp.float32), pltpu.SemaphoreType.DMA((2,))
    )


def pipeline(x_ref, o_ref):
    def body(a_ref, b_ref):
        b_ref[...] = a_ref[...] + pl.program_id(0)

    pltpu.emit_pipeline(body, grid=(3,), in_specs=[ROWS], out_specs=ROWS)(x_ref, o_ref)


def transformations(x_ref, o_ref):
    def row(i):
        return lax.cond(i < 5, lambda: 1.0, lambda: 2.0) * x_ref[23 - i]

    def accumulate(ref):
        lax.fori_loop(0, 2, lambda i, _: jax.ref.addupdate(ref, ..., x_ref[...]), None)

    slope = jax.grad(lambda x: jax.nn.relu(x).sum())(x_ref[...])
    o_ref[...] = jax.vmap(row)(jnp.arange(24)) + jax.checkpoint(lambda: x_ref[0] * slope)()
    o_ref[...] = pl.run_state(accumulate)(o_ref[...])


def loop_indices(x_ref, o_ref):
    def add(i, _=None):
        pl.when(~(i == 0))(lambda: o_ref.set(o_ref[...] * 2 + i.astype(jnp.float32)))

    o_ref[...] = x_ref[...]
    pl.loop(0, 3)(add)
    lax.fori_loop(0, 3, add, None)
    lax.while_loop(lambda i: i < 2, lambda i: add(i) or i + 1, init_val=0)


def dots(x_ref, o_ref):
    ones = jnp.ones((128, 128))
    o_ref[...] = jnp.dot(x_ref[...] % 7, ones, precision=lax.DotAlgorithmPreset.TF32_TF32_F32)


def random_bits(x_ref, o_ref):
    pltpu.prng_seed(3)
    key = jax.new_ref(jax.random.key(1))
    o_ref[...] = (
        pltpu.prng_random_bits(X.shape) % 9 + jax.random.randint(key[...], (128,), 0, 9) + 0.0
    )


@pytest.mark.parametrize(
    "kernel",
    [
        views,
        masks_and_atomics,
        copies,
        pipeline,
        quick(transformations),
        quick(loop_indices),
        dots,
        random_bits,
    ],
)
def test_the_language(kernel):
    eager, plain = (pl.pallas_call(kernel, X, interpret=mode)(X) for mode in ("eager", True))
    assert np.isfinite(plain).all()
    assert_array_equal(eager, plain)


def test_a_copy_and_the_generator_go_on_between_compiled_and_eager_steps():
    def kernel(x_ref, o_ref, buffer, sem):
        step = pl.program_id(0)
        copy = lambda i: pltpu.make_async_copy(x_ref.at[pl.ds(i * 8, 8)], buffer, sem)

        @pl.when(step == 0)
        def _():
            pltpu.prng_seed(1)
            copy(0).start()

        copy(step).wait()
        o_ref[...] = buffer[...] + pltpu.prng_random_bits((8, 128)) % 5
        pl.when(step < 2)(lambda: copy(step + 1).start())

    scratch = [pltpu.VMEM((8, 128), jnp.float32), pltpu.SemaphoreType.DMA]
    call = functools.partial(pl.pallas_call, kernel, X, grid=3, in_specs=[ANY], out_specs=ROWS)
    for mode in ("eager", pl.Eager(at=1)):
        assert_array_equal(
            call(scratch_shapes=scratch, interpret=mode)(X), call(scratch_shapes=scratch)(X)
        )


def test_vmap_of_a_ref_that_has_no_blocks():
    call = pl.pallas_call(pltpu.sync_copy, X, in_specs=[ANY], out_specs=ANY, interpret="eager")
    assert_array_equal(jax.vmap(call)(np.stack([X, -X])), [X, -X])


def test_faults_have_the_users_line():
    def waits(x_ref, o_ref):
        pl.run_scoped(lambda sem: pl.semaphore_wait(sem), pltpu.SemaphoreType.REGULAR)

    def checks(x_ref, o_ref):
        pl.debug_check(x_ref[0, 0] < 1, "it is small")

    def strays(x_ref, o_ref):
        o_ref[...] = x_ref[pl.ds(pl.program_id(0) // 2, 8)]

    with pytest.raises(pl.SemaphoreError, match="(?s)can never end.*semaphore_wait"):
        by_rows(waits)(X)
    with pytest.raises(
        pl.FailedCheckError, match=r"(?s)it is small, at grid point \(1,\).*debug_check"
    ):
        by_rows(checks)(X)
    with pytest.warns(RuntimeWarning, match=r"outside x_ref.*\(2,\)") as caught:
        assert_array_equal(by_rows(strays)(X), by_rows(strays, True)(X))
    assert caught[0].filename == __file__


@pytest.mark.quick
def test_vmap_and_grad():
    seen = []

    def kernel(x_ref, o_ref):
        seen.append(x_ref[0, 0])
        o_ref[...] = x_ref[...] ** 2

    assert_array_equal(jax.vmap(by_rows(kernel))(np.stack([X, -X])), [X**2] * 2)
    assert list(map(float, seen)) == [0, 1024, 2048, 0, -1024, -2048]
    seen.clear()
    assert_allclose(jax.jit(jax.grad(lambda x: by_rows(kernel)(x).sum()))(X), 2 * X)
    jax.effects_barrier()
    assert [float(x) for x in seen if not isinstance(x, jax.core.Tracer)] == [0, 1024, 2048]
    with pytest.raises(pl.TransformationError, match="needs a trace"):
        jax.grad(lambda x: running_total(float)(x).sum())(X)


@pytest.mark.quick
def test_each_device_of_a_shard_map_runs_its_steps():
    def kernel(x_ref, o_ref):
        o_ref[...] = x_ref[...] + int(lax.axis_index("x"))

    def shard(x):
        return pl.pallas_call(kernel, jax.ShapeDtypeStruct(x.shape, x.dtype), interpret="eager")(x)

    with jax.set_mesh(jax.make_mesh((4,), ("x",), (jax.sharding.AxisType.Auto,))):
        result = jax.jit(jax.shard_map(shard, in_specs=jax.P("x"), out_specs=jax.P("x")))(X)
    assert_array_equal(result, X + np.arange(24)[:, None] // 6)


def test_the_other_tools_see_through_an_eager_call():
    def kernel(x_ref, o_ref):
        checkify.check(x_ref[0, 0] < 2000, "it is small")
        o_ref[...] = jnp.log(x_ref[...] - 1)

    assert "it is small" in checkify.checkify(by_rows(kernel))(X)[0].get()
    with pytest.raises(pl.FailedCheckError, match="it is small"):
        by_rows(kernel)(X)
    with jax.debug_nans(True), pytest.raises(pl.NonFiniteError, match="log float32 made it"):
        by_rows(kernel)(X / 2)
    assert pl.check(running_total(lambda total: None), X)


def test_it_can_be_forced():
    seen = []
    with pl.force_interpret("eager"):
        running_total(lambda total: seen.append(int(total)), False)(X)
    assert seen == [0, 1024, 3072]
