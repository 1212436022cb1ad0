"""The gradients of loops are right, and their work and memory grow linearly."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import minipallas as pl
from minipallas import tpu as pltpu
from minipallas.lowering.cost import effort_of
from minipallas.lowering.pipeline import Pipeline
from minipallas.tools.check.verdicts import launches_of
from minipallas.transforms.reverse import checkpoints
from tests.helpers import f32
from tests.transforms.reverse.cases import ANYWHERE, ROWS, SCALARS, STATE
from tests.transforms.reverse.programs import assert_close, gradient, normal

MODES = [True, "mosaic", "triton"]


def as_kernel(function, mode=True):
    def kernel(x_ref, o_ref):
        o_ref[...] = function(x_ref[...])

    return lambda x: pl.pallas_call(kernel, jax.eval_shape(function, x), interpret=mode)(x)


def rows_scanned(x):
    step = lambda state, row: (jnp.tanh(state + row),) * 2
    return lax.scan(step, jnp.zeros(x.shape[1:]), x, reverse=True, unroll=2)[1]


def scalars_scanned(x):
    return rows_scanned(x[:, 0])


def updated_in_place(x):
    def step(i, y):
        before = lax.dynamic_slice_in_dim(y, 2 * i - 3, 2, allow_negative_indices=False)
        return lax.dynamic_update_slice_in_dim(y, jnp.sin(before), 2 * i, 0)

    return lax.fori_loop(0, len(x) // 2 + 1, step, x)


def read_after_its_update(x):
    def step(i, y):
        new = lax.dynamic_update_slice_in_dim(y, jnp.sin(x[i])[None], i, 0)
        return lax.dynamic_update_slice_in_dim(new, (y[i] * new[i])[None], i - 1, 0)

    return lax.fori_loop(1, len(x), step, x)


def looked_up_by_bytes(x):
    table = jnp.tile(x, (9, 1))
    look_up = lambda _, row: (None, lax.dynamic_slice_in_dim(table, row, 1))
    return lax.scan(look_up, None, jnp.arange(3, dtype=np.uint8) * 100)[1]


SCANS = [rows_scanned, scalars_scanned, updated_in_place]


@pytest.mark.parametrize(
    ("function", "mode"),
    [
        *((x, True) for x in [*SCANS, read_after_its_update, looked_up_by_bytes]),
        *((rows_scanned, x) for x in MODES[1:]),
    ],
)
def test_windows_of_values(function, mode):
    x = normal(33, 128)
    assert_close(*(jax.jit(gradient(f))(x) for f in (as_kernel(function, mode), function)))


def own_rows_of_scratch(x):
    def kernel(x_ref, o_ref, scratch):
        own = pl.ds(8 * pl.program_id(0), 8)
        scratch[own] = jnp.sin(x_ref[...])
        o_ref[...] = scratch[own] * x_ref[...]

    options = dict(in_specs=[ROWS], out_specs=ROWS, scratch_shapes=[pltpu.VMEM(x.shape, x.dtype)])
    return pl.pallas_call(kernel, x, grid=(len(x) // 8,), **options)(x)


@pytest.mark.parametrize("mode", [True, "checked", "mosaic"])
def test_own_rows_of_scratch(mode):
    x = normal(32, 128)
    with pl.force_interpret(mode):
        assert_close(gradient(own_rows_of_scratch)(x), gradient(lambda x: jnp.sin(x) * x)(x))


@pytest.mark.parametrize("call", [*map(as_kernel, SCANS), own_rows_of_scratch])
def test_work_is_linear(call):
    short, long = (effort_of(launches_of(gradient(call), [f32(n, 128)])[-1]) for n in (80, 800))
    assert long < 11 * short


def step(x):
    return lambda i, y: y + jnp.sin(y * x + i) / 50


def counted(x, count, mode=True):
    def kernel(x_ref, count_ref, o_ref):
        o_ref[...] = lax.fori_loop(-3, count_ref[0], step(x_ref[...]), x_ref[...])

    return pl.pallas_call(kernel, x, in_specs=[pl.BlockSpec(), SCALARS], interpret=mode)(x, count)


@pytest.mark.parametrize(("levels", "mode"), [(0, True), (2, "mosaic"), (3, "triton"), (12, True)])
def test_a_loop_of_any_length_is_resumed_from_checkpoints(levels, mode, monkeypatch):
    monkeypatch.setattr(checkpoints, "_LONGEST_STRETCH", 2)
    monkeypatch.setattr(checkpoints, "_MOST_LEVELS", levels)
    x = normal(8, 128)
    ours = jax.jit(lambda n: gradient(functools.partial(counted, count=n, mode=mode))(x))

    @jax.jit
    def plain(count):
        guarded = lambda x: lambda i, y: jnp.where(i < count, step(x)(i, y), y)
        return gradient(lambda x: lax.fori_loop(-3, 50, guarded(x), x))(x)

    for count in range(-4, 50, 1 if mode is True else 13):
        assert_close(ours(np.int32([count])), plain(count))


def test_work_grows_little_faster_than_a_computed_length():
    def work(count):
        pulled = lambda x, n: gradient(functools.partial(counted, count=n))(x)
        return pl.estimate_cost(pulled, f32(256, 128), np.int32([count])).transcendentals

    assert work(800) < 16 * work(80)


@pytest.mark.parametrize("mode", MODES)
def test_a_loop_of_any_length_that_reads_what_it_wrote(mode):
    parents = np.int32([0, 0, 1, 1, 3])

    def kernel(count_ref, parents_ref, x_ref, o_ref, scale):
        o_ref[...], scale[...] = x_ref[...], jnp.cos(x_ref[0])

        @pl.loop(1, count_ref[0])
        def _(i):
            @pl.loop(0, parents_ref[i] + 1)
            def _(_):
                o_ref[i] *= jnp.sin(o_ref[parents_ref[i]]) * scale[...]

    def plain(x):
        rows = list(x)
        for i in range(1, 4):
            rows[i] = rows[i] * (jnp.sin(rows[parents[i]]) * jnp.cos(x[0])) ** (parents[i] + 1)
        return jnp.stack(rows)

    x, specs = normal(5, 8, 128), [SCALARS, SCALARS, pl.BlockSpec()]
    call = pl.pallas_call(kernel, x, in_specs=specs, scratch_shapes=[STATE], interpret=mode)
    ours = functools.partial(call, np.int32([4]), parents)
    assert_close(jax.jit(gradient(ours))(x), gradient(plain)(x))


@pytest.mark.parametrize("mode", MODES)
def test_a_while_loop(mode):
    x = np.abs(normal(8, 128)) + 1
    grown = lambda x: lax.while_loop(lambda y: y.min() < 20, lambda y: y * 2 + jnp.sin(x), x)
    y, count = x, 0
    while y.min() < 20:
        y, count = y * 2 + np.sin(x), count + 1
    plain = lambda x: lax.fori_loop(0, count, lambda _, y: y * 2 + jnp.sin(x), x)
    assert_close(jax.jit(gradient(as_kernel(grown, mode)))(x), gradient(plain)(x))


def test_a_load_at_the_last_step_is_taped_once():
    def kernel(x_ref, o_ref, peak):
        pl.when(pl.program_id(0) == 0)(lambda: o_ref.set(jnp.zeros_like(o_ref)))
        o_ref[...] += x_ref[...].T @ x_ref[...] / 99
        peak[...] = jnp.where(pl.program_id(0) == 0, 0, peak[...]) / 2 + x_ref[...]

        @pl.when(pl.program_id(0) == pl.num_programs(0) - 1)
        def _():
            o_ref[...] = jnp.tanh(o_ref[...]) * peak[:1]

    def plain(x):
        peak = functools.reduce(lambda a, b: a / 2 + b, x[::8])
        return jnp.tanh(x.T @ x / 99) * peak

    def call(x):
        options = dict(grid=(len(x) // 8,), in_specs=[ROWS], scratch_shapes=[STATE])
        return pl.pallas_call(kernel, f32(128, 128), **options)(x)

    x = normal(320, 128)
    assert_close(*(jax.jit(gradient(f))(x) for f in (call, plain)))
    assert max(y.aval.size for y in launches_of(gradient(call), [x])[-1].outputs) <= x.size


def pipelined(x, mode=True):
    def body(x_ref, o_ref):
        o_ref[...] = jnp.sin(x_ref[...])

    def kernel(x_ref, o_ref):
        spec = pl.BlockSpec((256, 128), lambda i: (i, 0))
        pltpu.emit_pipeline(body, grid=(len(x) // 256,), in_specs=[spec], out_specs=spec)(
            x_ref, o_ref
        )

    return pl.pallas_call(kernel, x, in_specs=[ANYWHERE], out_specs=ANYWHERE, interpret=mode)(x)


@pytest.mark.parametrize("mode", MODES[:2])
def test_the_tape_of_a_pipeline_is_in_hbm(mode):
    x, target = normal(2560, 128), pl.get_target("v5e")
    assert_close(
        jax.jit(gradient(functools.partial(pipelined, mode=mode)))(x), gradient(jnp.sin)(x)
    )
    backward = launches_of(gradient(functools.partial(pipelined, mode=False)), [f32(2**16, 128)])[
        -1
    ]
    assert target.fast_memory(Pipeline(backward, target).run())[1] < 2 << 20
