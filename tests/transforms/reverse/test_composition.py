"""Reverse mode with JAX's other transformations, with custom rules, and with itself."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import minipallas as pl
from minipallas import tpu as pltpu
from minipallas import triton as plt
from minipallas.tools.check.verdicts import launches_of
from tests.helpers import elementwise, f32, lowered_text
from tests.transforms.reverse.cases import CASES, ROWS
from tests.transforms.reverse.programs import assert_close, gradient, normal

SHARED = pl.BlockSpec((1, 128), lambda i: (0, 0))


def plain(x, gain):
    return jnp.sin(x * gain) / jnp.sqrt(jnp.sum(x * x, -1, keepdims=True))


def scaled(x, gain, mode=True):
    """Its last block is part padding, where it divides by anything."""

    def kernel(x_ref, gain_ref, o_ref):
        o_ref[...] = plain(x_ref[...], gain_ref[...])

    options = {"in_specs": [ROWS, SHARED], "out_specs": ROWS, "interpret": mode}
    return pl.pallas_call(kernel, f32(*x.shape), grid=(pl.cdiv(len(x), 8),), **options)(x, gain)


X, GAIN = normal(12, 128), normal(1, 128)


def stacked(x):
    return jnp.stack([x, x[::-1] / 2, 1 - x])


def scanned(f):
    return lambda x, g: lax.scan(lambda x, g: (f(x, g) + x,) * 2, x, stacked(g))[1]


def tangent_of(f):
    return lambda *xs: jax.jvp(f, xs, tuple(map(jnp.cos, xs)))[1]


def transposed(f):
    return lambda *xs: jax.linear_transpose(jax.linearize(f, *xs)[1], *xs)(jnp.cos(xs[0]))


AROUND = {
    "remat": jax.checkpoint,
    "scan": scanned,
    "scan of remat": lambda f: scanned(jax.checkpoint(f)),
    "cond": lambda f: lambda x, g: lax.cond(x[0, 0] != 0, f, lambda x, g: x, x, g),
    "vmap": lambda f: lambda x, g: jax.vmap(f)(stacked(x), stacked(g)),
    "vmap of one operand": lambda f: (
        lambda x, g: jax.vmap(f, (2, None))(stacked(x).transpose(1, 2, 0), g)
    ),
    "vmap of grad": lambda f: lambda x, g: jax.vmap(gradient(f), (0, None))(stacked(x), g),
    "jvp": tangent_of,
    "vmap of jvp": lambda f: lambda x, g: jax.vmap(tangent_of(f), (0, None))(stacked(x), g),
    "grad": gradient,
    "jvp of grad": lambda f: tangent_of(gradient(f)),
    "transposition": transposed,
}


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(x, marks=pytest.mark.quick if x in ("scan of remat", "grad") else ())
        for x in AROUND
    ],
)
def test_the_gradient_of(name):
    assert_close(*(jax.jit(gradient(AROUND[name](f)))(X, GAIN) for f in (scaled, plain)))


@pytest.mark.parametrize("mode", ["mosaic", "triton", "checked"])
def test_nothing_undefined_reaches_a_second_derivative(mode):
    fs = (functools.partial(scaled, mode=mode), plain)
    assert_close(*(jax.jit(gradient(gradient(f)))(X, GAIN) for f in fs))


def test_a_pullback_is_transposed():
    pull_back = jax.vjp(scaled, X, GAIN)[1]
    assert_close(
        jax.linear_transpose(pull_back, X)((X, GAIN))[0], jax.jvp(plain, *[(X, GAIN)] * 2)[1]
    )


def test_eagerly_and_with_vjp():
    cotangent = normal(12, 128, seed=1)
    assert_close(*(jax.vjp(f, X, GAIN)[1](cotangent) for f in (scaled, plain)))


@pytest.mark.parametrize("mode", ["mosaic", "triton"])
def test_vmap_on_a_chip(mode):
    fs = (functools.partial(scaled, mode=mode), plain)
    assert_close(*(jax.jit(gradient(AROUND["vmap of one operand"](f)))(X, GAIN) for f in fs))


def test_the_hessian_where_the_cotangent_is_zero():
    def curvature(f):
        loss = lambda gain: jnp.sum((f(X, gain) - lax.stop_gradient(f(X, GAIN))) ** 2)
        forward = jax.jvp(jax.grad(loss), (GAIN,), (GAIN,))[1]
        return forward, jax.grad(lambda gain: jnp.sum(jax.grad(loss)(gain) * GAIN))(GAIN)

    assert_close(*(jax.jit(curvature, static_argnums=0)(f) for f in (scaled, plain)))


@pytest.mark.parametrize(
    "name",
    [
        "state_with_padding",
        pytest.param("loop_with_bounds_from_the_grid", marks=pytest.mark.exhaustive),
        pytest.param("sums_in_scratch", marks=pytest.mark.exhaustive),
    ],
)
def test_the_second_derivative_of(name):
    program = CASES[name][0]()
    fs = (program.call, program.loop)
    assert_close(*(jax.jit(gradient(gradient(f)))(*program.floats) for f in fs), 1e-3)


@pytest.mark.quick
@pytest.mark.parametrize("check_vma", [True, False])
def test_shard_map_sums_over_the_devices_that_share_an_operand(check_vma):
    mesh = jax.make_mesh((2,), ("x",), (jax.sharding.AxisType.Auto,), devices=jax.devices()[:2])

    def kernel(x_ref, gain_ref, o_ref):
        o_ref[...] = x_ref[...] ** 2 * gain_ref[...] * (lax.axis_index("x") + 1)

    specs = {"in_specs": (jax.P("x"), jax.P()), "out_specs": jax.P("x")}
    call = lambda x, gain: pl.pallas_call(kernel, f32(6, 128))(x, gain)
    mapped = jax.shard_map(call, mesh=mesh, check_vma=check_vma, **specs)
    whole = lambda x, gain: x**2 * gain * (np.arange(12)[:, None] // 6 + 1)
    assert_close(*(jax.jit(gradient(f))(X, GAIN) for f in (mapped, whole)))


@pytest.mark.filterwarnings("ignore:.*gathers an operand")
@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_sharded_operands(kind):
    x = normal(32, 128)
    wanted = gradient(plain)(x, GAIN)
    with jax.set_mesh(jax.make_mesh((2,), ("x",), (kind,), devices=jax.devices()[:2])):
        assert_close(jax.jit(gradient(scaled))(jax.device_put(x, jax.P("x")), GAIN), wanted)


@jax.custom_vjp
def clipped(x):
    return x * 2


clipped.defvjp(lambda x: (x * 2, x), lambda x, g: (jnp.clip(g * x, -0.5, 0.5),))


@jax.custom_jvp
def rounded(x):
    return jnp.round(x)


rounded.defjvp(lambda xs, dxs: (rounded(*xs), dxs[0] * jnp.cos(xs[0])))


@pytest.mark.quick
@pytest.mark.parametrize(
    "around", [lambda f: f, jax.checkpoint, jax.vmap], ids=["", "remat", "vmap"]
)
def test_custom_rules_in_the_kernel(around):
    fn = lambda x: clipped(x) * rounded(x) + jax.nn.relu(x) * lax.stop_gradient(x)
    assert_close(*(jax.jit(gradient(around(f)))(stacked(X)) for f in (elementwise(fn), fn)))


def test_a_custom_rule_sees_the_grid_that_it_was_written_for():
    @jax.custom_vjp
    def numbered(x):
        return x * (pl.program_id(0) + 1)

    numbered.defvjp(lambda x: (numbered(x), None), lambda _, g: (g * (pl.program_id(0) + 5),))

    def kernel(x_ref, o_ref):
        o_ref[...] = numbered(x_ref[...]) ** 2

    specs = pl.BlockSpec((8, 128), lambda i, j: (j, 0)), pl.BlockSpec((8, 128), lambda i, j: (j, i))
    call = pl.pallas_call(kernel, f32(16, 384), grid=(3, 2), in_specs=specs[:1], out_specs=specs[1])
    x = normal(16, 128)
    factor = sum(2 * (i + 1) * (i + 5) for i in range(3))
    assert_close(jax.grad(lambda x: call(x).sum())(x), factor * x)


@pytest.mark.quick
def test_a_kernel_in_a_custom_jvp_rule_is_transposed():
    product = elementwise(lambda a, b: a * b)
    square = jax.custom_jvp(lambda x: product(x, x))
    square.defjvp(lambda xs, dxs: (square(*xs), product(2 * xs[0], dxs[0])))
    assert_close(gradient(square)(X), gradient(jnp.square)(X))


def test_linear_transpose():
    program = CASES["sum_in_the_output"][0]()
    (a, b), cotangent = program.floats, (normal(16, 256),)
    transpose = jax.linear_transpose(lambda a: program.call(a, b), a)
    assert_close(transpose(cotangent), cotangent[0] @ b.T)


def test_what_a_kernel_closes_over():
    def call(x, gain):
        def kernel(x_ref, o_ref):
            o_ref[...] = plain(x_ref[...], gain * GAIN)

        return pl.pallas_call(kernel, f32(12, 128))(x)

    assert_close(gradient(call)(X, GAIN), gradient(lambda x, g: plain(x, g * GAIN))(X, GAIN))


def test_a_ref_that_the_kernel_updates():
    def call(x):
        ref = jax.new_ref(jnp.sin(x))

        def kernel(x_ref):
            ref[:8] *= x_ref[4:]

        pl.pallas_call(kernel, ())(x)
        return ref[...]

    assert_close(gradient(call)(X), gradient(lambda x: jnp.sin(x).at[:8].multiply(x[4:]))(X))


@pytest.mark.parametrize("mode", [True, "mosaic", "triton"])
def test_the_chips_own_ops(mode):
    def call(x, shift):
        def kernel(x_ref, shift_ref, o_ref):
            x = x_ref[...]
            skewed = pltpu.roll(x, 3, 1, stride=2, stride_axis=0) * pltpu.roll(x, shift_ref[0], 1)
            o_ref[...] = plt.approx_tanh(skewed) * pltpu.reciprocal(x * x + 1)

        specs = [pl.BlockSpec(), pl.BlockSpec(memory_space=pltpu.SMEM)]
        return pl.pallas_call(kernel, f32(8, 128), in_specs=specs, interpret=mode)(x, shift)

    def whole(x):
        skewed = jnp.stack([jnp.roll(row, 3 + 2 * n) for n, row in enumerate(x)])
        return jnp.tanh(skewed * jnp.roll(x, 5, 1)) / (x * x + 1)

    shifted = lambda x: call(x, np.array([5], np.int32))
    assert_close(jax.jit(gradient(shifted))(X[:8]), jax.jit(gradient(whole))(X[:8]), 2e-3)


@pytest.mark.parametrize("reseeds", [True, False])
def test_the_generator_draws_again_what_it_drew(reseeds):
    def kernel(x_ref, o_ref):
        pl.when(reseeds or pl.program_id(0) == 0)(lambda: pltpu.prng_seed(pl.program_id(0) + 3))
        o_ref[...] = x_ref[...] * (pltpu.prng_random_bits((8, 128)) & 7)

    call = pl.pallas_call(kernel, f32(24, 128), grid=(3,), in_specs=[ROWS], out_specs=ROWS)
    ones = jnp.ones((24, 128))
    assert_close(jax.grad(lambda x: call(x).sum())(ones), call(ones))


@pytest.mark.parametrize(("mode", "rows"), [(True, 20), ("mosaic", 24), ("triton", 20)])
def test_a_pipeline(mode, rows):
    def body(x_ref, o_ref):
        o_ref[...] = jnp.sin(x_ref[...])

    def kernel(x_ref, o_ref):
        pltpu.emit_pipeline(body, grid=(3,), in_specs=[ROWS], out_specs=ROWS)(x_ref, o_ref)

    x, spec = normal(rows, 128), pl.BlockSpec(memory_space=pl.ANY)
    call = pl.pallas_call(kernel, x, in_specs=[spec], out_specs=spec, interpret=mode)
    assert_close(jax.jit(gradient(call))(x), gradient(jnp.sin)(x))


def test_a_derivative_prints_nothing_twice(capfd):
    def kernel(x_ref, o_ref):
        pl.debug_print("once")
        o_ref[...] = x_ref[...] ** 2

    call = pl.pallas_call(kernel, f32(12, 128))
    jax.block_until_ready((jax.jvp(call, (X,), (X,)), jax.grad(lambda x: call(x).sum())(X)))
    jax.effects_barrier()
    assert capfd.readouterr().out.count("once") == 2


def test_narrow_cotangents_are_summed_in_float32():
    def kernel(x_ref, o_ref):
        o_ref[...] = x_ref[...]

    shape = jax.ShapeDtypeStruct((8 * 1000, 128), jnp.bfloat16)
    call = pl.pallas_call(kernel, shape, grid=(1000,), out_specs=ROWS)
    x = jnp.ones((8, 128), jnp.bfloat16)
    assert_close(jax.grad(lambda x: call(x).sum())(x), x * 1000)


@pytest.mark.parametrize("dtype", [np.float64, np.complex64])
def test_other_dtypes(dtype):
    with jax.enable_x64():
        x = (X + (1j if dtype is np.complex64 else 0)).astype(dtype)
        fn = lambda x: lax.fori_loop(0, 3, lambda i, y: y * x / 3 + i, x)
        found = [jax.vjp(f, x)[1](x)[0] for f in (elementwise(fn), fn)]
        np.testing.assert_allclose(*found, rtol=1e-4 if dtype is np.complex64 else 1e-11)


def test_a_grid_without_steps_passes_an_alias_through():
    def call(x, steps):
        def kernel(x_ref, o_ref):
            o_ref[...] = x_ref[...] * 2

        return pl.pallas_call(kernel, x, grid=(steps,), input_output_aliases={0: 0})(x).sum()

    assert_close([jax.grad(call)(X, 0), jax.jit(jax.grad(call))(X, 0)], [np.ones_like(X)] * 2)


def test_sums_are_made_by_reordering_the_grid():
    program = CASES["sums_in_scratch"][0]()
    for launch in launches_of(gradient(program.call), program.floats):
        assert all(x.pipeline_mode is None for x in launch.outputs), launch.name
        assert all(x.aval.size <= 384 * 256 for x in launch.outputs), launch.name


@pytest.mark.parametrize("platform", ["tpu", "cuda"])
def test_the_backward_pass_is_kernels(platform):
    program = CASES["sum_in_the_output"][0]()
    call = functools.partial(program.call, mode=False)
    text = lowered_text(gradient(call), *program.floats, platform=platform)
    assert text.count("stablehlo.custom_call") >= 2
    assert "dot_general" not in text


def test_memory_is_linear_in_the_length_of_a_carried_axis():
    def kernel(q_ref, k_ref, o_ref):
        start = jnp.where(pl.program_id(1) == 0, q_ref[...], o_ref[...])
        o_ref[...] = jnp.sin(start * k_ref[...])

    def elements(blocks):
        x, other = f32(8 * blocks, 128), pl.BlockSpec((8, 128), lambda i, j: (j, 0))
        own = pl.BlockSpec((8, 128), lambda i, j: (i, 0))
        call = pl.pallas_call(
            kernel, x, grid=(blocks, blocks), in_specs=[own, other], out_specs=own
        )
        launches = launches_of(jax.grad(lambda q, k: call(q, k).sum()), (x, x))
        return sum(output.aval.size for launch in launches for output in launch.outputs)

    assert elements(5120) <= 11 * elements(512)
