"""The sums of backward kernels are spread over many programs, and keep their values."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import minipallas as pl
from minipallas import triton as plt
from minipallas.cpu.native import schedule as native
from minipallas.lowering.analysis.counts import Counts
from minipallas.lowering.analysis.traffic import count_programs
from minipallas.lowering.ir import Trait
from minipallas.lowering.pipeline import Pipeline
from minipallas.tools.check.verdicts import launches_of
from minipallas.triton import sums
from tests.helpers import f32, sampled
from tests.transforms.reverse.cases import CASES, ROWS
from tests.transforms.reverse.generator import Generator
from tests.transforms.reverse.programs import Program, assert_close, gradient, normal
from tests.transforms.reverse.test_generated import QUICKLY, seeds


@pytest.fixture
def eager_cuts(monkeypatch):
    """Parts cost nothing, so that small kernels get them."""
    free = dict(part_time=1e-3, setup_time=0)
    monkeypatch.setattr(sums, "MACHINE", sums.MACHINE._replace(**free))
    monkeypatch.setattr(native, "CORES", native.CORES._replace(**free, most_share=8))


def gain(rows):
    def kernel(k, x, gain, o):
        o[...] = jnp.sin(x[...] * gain[...]) * (k.id(0) + 1) / k.size(0)

    x = normal(rows, 128)
    return Program(
        kernel, [x, normal(1, 128)], [x], (-(-rows // 8),), [ROWS, pl.BlockSpec()], [ROWS]
    )


def stencil(steps):
    def kernel(k, x, o):
        o[...] = x[:8, :128] * x[2:, 2:]

    halo = pl.BlockSpec((pl.Element(10), pl.Element(130)), lambda i, j: (8 * i, 128 * j))
    x, tile = normal(8 * steps + 2, 128 * steps + 2), pl.BlockSpec((8, 128), lambda i, j: (i, j))
    return Program(kernel, [x], [f32(8 * steps, 128 * steps)], (steps, steps), [halo], [tile])


def chosen_blocks(steps):
    def kernel(k, table, x, y, o):
        o[...] = jnp.sin(x[...]) * y[...]

    table = np.random.default_rng(0).integers(0, steps // 2, steps, np.int32)
    chosen, y = pl.BlockSpec((8, 128), lambda i, table: (table[i], 0)), normal(8 * steps, 128)
    args = [normal(4 * steps, 128), y]
    return Program(kernel, args, [y], (steps,), [chosen, ROWS], [ROWS], tables=[table])


def gathered_rows(steps, rows=None):
    def kernel(k, at, x, o):
        o[...] = jnp.sin(k.load(x.at[at[...]], mask=(at[...] != 1)[:, None], other=0))

    at = np.random.default_rng(0).integers(0, rows or 2 * steps, 8 * steps, np.int32)
    args, spec = [at, normal(rows or 2 * steps, 128)], pl.BlockSpec((8,), lambda i: i)
    return Program(kernel, args, [f32(8 * steps, 128)], (steps,), [spec, pl.BlockSpec()], [ROWS])


def gathered_from_few_rows(steps):
    return gathered_rows(steps, rows=2)


def grouped(steps):
    def kernel(k, x, shared, o):
        o[...] = x[...] * shared[...]

    group, x = pl.BlockSpec((8, 128), lambda i: (i // 2, 0)), normal(8 * steps, 128)
    return Program(kernel, [x, normal(4 * steps, 128)], [x], (steps,), [ROWS, group], [ROWS])


# With a size at which each is run, and one at which it has to fill a GPU.
KINDS = {
    gain: (83, 8 * 4099),
    stencil: (3, 64),
    chosen_blocks: (10, 4096),
    gathered_rows: (6, 4096),
    gathered_from_few_rows: (6, 4096),
    grouped: (6, 512),
}


def compare(program, mode, any_order=False):
    call = pl.with_backward(functools.partial(program.call, mode=mode), any_order=any_order)
    run = lambda f: jax.jit(gradient(f), compiler_options=QUICKLY)(*program.floats)
    with pl.force_cpu_path("native"):
        assert_close(run(call), run(program.loop), 1e-3)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("mode", "any_order"), [(True, False), ("triton", False), ("triton", True)]
)
def test_values(kind, mode, any_order, eager_cuts):
    compare(kind(KINDS[kind][0]), mode, any_order)


@pytest.mark.parametrize("mode", [True, "triton"])
@pytest.mark.parametrize("at", [0, 4])
def test_a_sum_that_has_no_parts_along_an_axis_that_is_cut(mode, at, eager_cuts):
    def kernel(k, x, gain, bias, o):
        o[...] = jnp.sin(x[...] * gain[...])
        k.when(k.id(1) == at)(lambda: o.__setitem__(..., jnp.cos(x[...] + bias[...])))

    tile, x = pl.BlockSpec((8, 128), lambda i, j: (i, j)), normal(24, 640)
    args, specs = [x, normal(8, 128), normal(8, 128, seed=1)], [tile, *[pl.BlockSpec()] * 2]
    compare(Program(kernel, args, [x], (3, 5), specs, [tile]), mode)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("any_order", [False, True])
def test_a_gpu_is_filled_and_uses_atomics_only_if_it_may(kind, any_order):
    program, atomics = kind(KINDS[kind][1]), False
    call = pl.with_backward(functools.partial(program.call, mode=False), any_order=any_order)
    for launch in launches_of(gradient(call), program.floats):
        kernel = Pipeline(launch, pl.get_target("sm90")).run()
        assert count_programs(kernel, Counts(kernel)) >= 64
        atomics |= any(op.has(Trait.UPDATE) for op in kernel.body.walk())
    assert atomics == (any_order and kind not in (gain, grouped))


@pytest.mark.parametrize(
    ("name", "mode"),
    sampled([(x, mode) for x in CASES for mode in (True, "triton") if mode not in CASES[x][1]], 6),
)
def test_cases(name, mode, eager_cuts):
    compare(CASES[name][0](), mode)


@pytest.mark.parametrize("seed", seeds(3000, 2, 200))
def test_generated(seed, eager_cuts):
    program = Generator(seed).program()
    on_a_gpu = seed % 2 and pl.check(program.call, *program.floats, targets="triton")
    compare(program, "triton" if on_a_gpu else True, any_order=seed % 4 == 3)


def test_a_users_own_sum_keeps_its_order(eager_cuts):
    def kernel(x_ref, _, o_ref):
        o_ref[...] += x_ref[...]

    options = dict(in_specs=[ROWS, pl.BlockSpec()], input_output_aliases={1: 0})
    call = pl.pallas_call(
        kernel, f32(8, 128), grid=(64,), compiler_params=plt.CompilerParams(), **options
    )
    x = np.ones((512, 128), np.float32)
    with pl.force_cpu_path("native"):
        np.testing.assert_array_equal(call(x, x[:8] * 2**24), 2**24)


def test_a_users_own_atomics_stay_atomics_when_their_call_is_sharded():
    def kernel(bins_ref, x_ref, _, o_ref):
        plt.atomic_add(o_ref, (bins_ref[...],), x_ref[...])

    mesh = jax.make_mesh((2,), ("x",), (jax.sharding.AxisType.Auto,), devices=jax.devices()[:2])
    specs = [pl.BlockSpec((128,), lambda i: i)] * 2 + [pl.BlockSpec()]
    call = pl.pallas_call(kernel, f32(16), grid=8, in_specs=specs, input_output_aliases={2: 0})
    arrays = np.zeros(1024, np.int32), np.ones(1024, np.float32)
    args = *jax.device_put(arrays, jax.NamedSharding(mesh, jax.P("x"))), np.zeros(16, np.float32)
    (share,) = (x for x in launches_of(call, args) if x.grid[0].size != 8)
    lowered = Pipeline(share, pl.get_target("sm90")).run()
    assert any(op.has(Trait.UPDATE) for op in lowered.body.walk())
