"""Kernels that keep state in scratch have the gradient of a plain loop, in stages or with a replay.

The kernels are online softmaxes in many spellings. Some have a *flaw*, after which the running
maximum does matter to the result, so that it must not be taken for a constant.
"""

import functools
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import minipallas as pl
from minipallas import tpu as pltpu
from minipallas.tools.check.verdicts import launches_of
from tests.helpers import f32
from tests.transforms.reverse.programs import Program, assert_close, gradient, normal
from tests.transforms.reverse.test_generated import QUICKLY, seeds, tangent

ROWS, WIDTH, STEPS = 8, 128, 3
ENDINGS = {
    "average": lambda acc, total, top, scale: acc / total,
    "guarded": lambda acc, total, top, scale: acc / jnp.where(total == 0, 1, total),
    "reciprocal": lambda acc, total, top, scale: jnp.tanh(acc * (1 / total)),
    "logarithm": lambda acc, total, top, scale: acc / total + (top * scale + jnp.log(total)),
    "unshifted": lambda acc, total, top, scale: acc * jnp.exp(top * scale) / 100,
}
FLAWED_ENDINGS = {
    "uses the maximum": lambda acc, total, top, scale: acc / total + top,
    "adds to the sum": lambda acc, total, top, scale: acc / (total + 1),
    "divides twice": lambda acc, total, top, scale: acc / total / total,
    "wrong sign": lambda acc, total, top, scale: acc / total + (jnp.log(total) - top * scale),
}
FLAWS = [
    *FLAWED_ENDINGS,
    "no decay",
    "tests the old sum",
    "halved decay",
    "squared decay",
    "old maximum",
    "first sum is 1",
    "term without the maximum",
]


def online_softmax(seed, flaw=None):
    choose = random.Random(seed).choice
    lanes, rows, columns = choose([1, WIDTH]), choose([16, 13]), choose([384, 300])
    base, factor, parts = choose(["exp", "exp2"]), choose([1, 0.5]), choose([1, 2])
    divides, skips, in_output, prepares, in_a_loop = (choose([False, True]) for _ in range(5))
    ending = FLAWED_ENDINGS.get(flaw) or ENDINGS[choose(list(ENDINGS))]
    scale = factor * (1 if base == "exp" else np.log(2))
    exp = lambda x: getattr(jnp, base)(x * factor)

    def kernel(k, q, keys, values, o, top, total, acc, scaled):
        acc, j = o if in_output else acc, k.id(1)

        @k.when(j == 0)
        def _():
            top[...] = jnp.full(top.shape, -1e30)
            total[...] = jnp.full(total.shape, float(flaw == "first sum is 1"))
            acc[...] = jnp.zeros(acc.shape)
            if flaw == "first sum is 1":
                top[...] = jnp.zeros(top.shape)
            if prepares:
                scaled[...] = jnp.sin(q[...]) / 8

        def update(part, _):
            own = k.ds(part * WIDTH // parts, WIDTH // parts)
            s = (scaled[...] if prepares else q[...] / 8) @ keys[own].T
            first, v = j * WIDTH + part * WIDTH // parts, values[own]
            if columns % WIDTH:
                s = jnp.where(first + jax.lax.broadcasted_iota(int, s.shape, 1) < columns, s, -1e30)
                v = jnp.where(first + jax.lax.broadcasted_iota(int, v.shape, 0) < columns, v, 0)
            old = top[...]
            new = jnp.maximum(old, s.max(1, keepdims=True))
            p = exp(s - (jnp.maximum(old, -1) if flaw == "old maximum" else new)[:, :1])
            decay = exp(old - new)
            was_empty, kept = total[...] == 0, decay * total[...]
            total[...] = summed = kept + p.sum(1, keepdims=True)
            top[...] = new
            decay = {"no decay": 1, "halved decay": decay / 2, "squared decay": decay * decay}.get(
                flaw, kept / summed if divides else decay
            )
            term = (exp(s) if flaw == "term without the maximum" else p) @ v
            term = jnp.where(was_empty, 0, term) if flaw == "tests the old sum" else term
            acc[...] = acc[...] * decay + (term / summed if divides else term)

        @k.when(j <= k.id(0) + 1 if skips else True)
        def _():
            if in_a_loop:
                k.fori(0, parts, update, None)
            for part in range(0 if in_a_loop else parts):
                update(part, None)

        @k.when(j == STEPS - 1)
        def _():
            undivided = acc[...] * total[...] if divides else acc[...]
            o[...] = ending(undivided, total[...], top[...], scale)

    least = lambda a, b: (min if isinstance(a, int) else jnp.minimum)(a, b)
    own = pl.BlockSpec((ROWS, WIDTH), lambda i, j: (i, 0))
    other = pl.BlockSpec((WIDTH, WIDTH), lambda i, j: (least(j, i + 1) if skips else j, 0))
    args = [normal(rows, WIDTH), normal(columns, WIDTH), normal(columns, WIDTH, seed=1)]
    scratch = [pltpu.VMEM((ROWS, n), jnp.float32) for n in (lanes, lanes, WIDTH, WIDTH)]
    return Program(kernel, args, args[:1], (2, STEPS), [own, other, other], [own], scratch)


def compare(derivative, program, mode=True):
    fs = functools.partial(program.call, mode=mode), program.loop
    found = (jax.jit(derivative(f), compiler_options=QUICKLY)(*program.floats) for f in fs)
    assert_close(*found, 1e-3)


def replays(function, *args):
    launches = launches_of(gradient(function), args)
    names = (x for each in launches for x in (*each.scratch_names, *(y.name for y in each.outputs)))
    return any(name.startswith("the tape") for name in names)


@pytest.mark.parametrize("seed", seeds(0, 5, 120))
def test_an_online_softmax_needs_no_replay(seed):
    program = online_softmax(seed)
    compare(gradient, program, [True, "triton", "mosaic", True, "checked"][seed % 5])
    assert not replays(program.call, *program.floats)


@pytest.mark.parametrize("seed", seeds(0, 5, 100))
def test_a_maximum_that_matters_keeps_its_derivative(seed):
    compare(gradient, online_softmax(seed, FLAWS[5 * seed % len(FLAWS)]))


@pytest.mark.exhaustive
@pytest.mark.parametrize("seed", range(200, 208))
@pytest.mark.parametrize("outer", [gradient, tangent])
def test_second_derivative(outer, seed):
    compare(lambda f: outer(gradient(f)), online_softmax(seed))


def test_a_maximum_that_is_laid_along_the_wrong_axis_keeps_its_derivative():
    def kernel(k, x, o, top, total):
        @k.when(k.id(0) == 0)
        def _():
            top[...], total[...] = jnp.zeros((8, 1)), jnp.zeros((8, 1))

        old = top[...]
        top[...] = new = jnp.maximum(old, x[...].max(1, keepdims=True))
        terms = jnp.exp(x[...] - new.T).sum(1, keepdims=True)
        total[...] = total[...] * jnp.exp(old - new) + terms
        k.when(k.id(0) == 2)(lambda: o.__setitem__(..., top[...] + jnp.log(total[...])))

    spec, scratch = pl.BlockSpec((8, 8), lambda j: (0, j)), [pltpu.VMEM((8, 1), jnp.float32)] * 2
    compare(gradient, Program(kernel, [normal(8, 24)], [f32(8, 1)], (3,), [spec], None, scratch))


@pytest.mark.parametrize(
    ("mode", "normalises", "is_causal"),
    [(True, True, False), ("triton", False, True), ("mosaic", False, False)],
)
def test_an_online_softmax_in_a_loop_keeps_no_tape(mode, normalises, is_causal):
    def kernel(k, q, keys, values, o):
        rows = q[...] / (jnp.abs(q[...]).sum(1, keepdims=True) / 8 if normalises else 8)

        def step(j, carry):
            old, total, acc = carry
            s = rows @ keys[k.ds(j * 8, 8)].T
            new = jnp.maximum(old, s.max(1))
            p, decay = jnp.exp2(s - new[:, None]), jnp.exp2(old - new)
            return new, decay * total + p.sum(1), decay[:, None] * acc + p @ values[k.ds(j * 8, 8)]

        start = jnp.full(8, -jnp.inf), jnp.zeros(8), jnp.zeros((8, WIDTH))
        top, total, acc = k.fori(0, k.id(0) + 1 if is_causal else 3, step, start)
        o[...] = acc / total[:, None] + (top + jnp.log2(total))[:, None]

    own, whole = pl.BlockSpec((8, WIDTH), lambda i: (i, 0)), pl.BlockSpec()
    args = [normal(21, WIDTH), normal(24, WIDTH), normal(24, WIDTH, seed=1)]
    program = Program(kernel, args, args[:1], (3,), [own, whole, whole], [own])
    compare(gradient, program, mode)
    assert any("_sums" in x.name for x in launches_of(gradient(program.call), program.floats))


clipped = jax.custom_vjp(lambda x: x)
clipped.defvjp(lambda x: (x, None), lambda _, cotangent: (jnp.clip(cotangent, -0.1, 0.1),))


def rule_before_a_loop(k, x, w, o):
    rows = clipped(x[...])
    o[...] = k.fori(0, 3, lambda j, total: total + rows @ w[...] * (j - 0.5), x[...])


def rule_in_an_invariant(k, x, w, o):
    o[...] = clipped(x[...] - x[...].max(1, keepdims=True)) @ w[...] * (k.id(0) - 0.5)


def rule_in_two_stages(k, x, w, o, first, total):
    rows = clipped(x[...])

    @k.when(k.id(0) == 0)
    def _():
        first[...], total[...] = rows, jnp.zeros(total.shape)

    total[...] += rows + first[...] @ w[...]
    o[...] = x[...]
    k.when(k.id(0) == 2)(lambda: o.__setitem__(..., total[...]))


@pytest.mark.parametrize("kernel", [rule_before_a_loop, rule_in_an_invariant, rule_in_two_stages])
def test_a_rule_that_is_not_linear_gets_its_own_cotangent_whole(kernel):
    args, rows = [normal(8, 128), normal(128, 128)], pl.BlockSpec((8, 128), lambda i: (i, 0))
    scratch = [pltpu.VMEM((8, 128), jnp.float32)] * 2 * (kernel is rule_in_two_stages)
    compare(gradient, Program(kernel, args, [f32(24, 128)], (3,), None, [rows], scratch))


def logsumexp(x):
    def kernel(x_ref, o_ref, top, total):
        @pl.when(pl.program_id(1) == 0)
        def _():
            top[...], total[...] = jnp.full((8, 1), -jnp.inf), jnp.zeros((8, 1))

        old = top[...]
        top[...] = new = jnp.maximum(old, x_ref[...].max(1, keepdims=True))
        terms = jnp.exp(x_ref[...] - new).sum(1, keepdims=True)
        total[...] = total[...] * jnp.exp(old - new) + terms
        pl.when(pl.program_id(1) == 2)(lambda: o_ref.set(top[...] + jnp.log(total[...])))

    return pl.pallas_call(
        kernel,
        f32(len(x), 1),
        grid=(pl.cdiv(len(x), 8), 3),
        in_specs=[pl.BlockSpec((8, 128), lambda i, j: (i, j))],
        out_specs=pl.BlockSpec((8, 1), lambda i, j: (i, 0)),
        scratch_shapes=[pltpu.VMEM((8, 1), jnp.float32)] * 2,
    )(x)


def plain_logsumexp(x):
    return jax.nn.logsumexp(x, 1, keepdims=True)


def in_shards(f):
    mesh = jax.make_mesh((2,), ("x",), (jax.sharding.AxisType.Auto,), devices=jax.devices()[:2])
    return jax.shard_map(f, mesh=mesh, in_specs=jax.P("x"), out_specs=jax.P("x"))


@pytest.mark.quick
@pytest.mark.parametrize(
    "around",
    [
        jax.checkpoint,
        in_shards,
        lambda f: lambda x: jax.vmap(jax.vmap(f))(x.reshape(2, 3, 4, -1)),
        lambda f: lambda x: jax.lax.map(f, x.reshape(2, 12, -1)),
        lambda f: lambda x: jax.vmap(gradient(f))(x.reshape(2, 12, -1)),
        tangent,
    ],
    ids=["remat", "shard_map", "vmap", "scan", "vmap of grad", "jvp"],
)
def test_kept_totals_go_through(around):
    x = normal(24, 384) * 30
    assert_close(*(jax.jit(gradient(around(f)))(x) for f in (logsumexp, plain_logsumexp)), 1e-3)


def test_the_forward_call_keeps_the_totals_unless_it_is_checkpointed():
    def calls(function):
        text = jax.jit(gradient(function)).trace(f32(16, 384)).lower(lowering_platforms=("tpu",))
        return text.as_text().count("stablehlo.custom_call")

    def kept(function):
        residuals = jax.tree.leaves(jax.vjp(function, normal(16, 384))[1])
        return sorted(x.size for x in residuals)

    assert calls(logsumexp) == 3
    assert kept(logsumexp) == [16, 16, 16 * 384]
    assert kept(jax.checkpoint(logsumexp)) == [16 * 384]


def test_a_total_beside_a_copy_of_computed_size():
    def kernel(size_ref, x_ref, o_ref, semaphore, rows, total):
        part = pl.ds(0, size_ref[0])
        rows[...] = jnp.zeros_like(rows)
        pltpu.async_copy(x_ref.at[part], rows.at[part], semaphore).wait()
        pl.when(pl.program_id(0) == 0)(lambda: total.set(jnp.zeros_like(total)))
        total[...] += rows[...]
        pl.when(pl.program_id(0) == 1)(lambda: o_ref.set(jnp.sin(total[...])))

    x, tile = normal(8, 128), pltpu.VMEM((8, 128), jnp.float32)
    specs = [pl.BlockSpec(memory_space=space) for space in (pltpu.SMEM, pl.ANY)]
    options = dict(in_specs=specs, scratch_shapes=[pltpu.SemaphoreType.DMA, tile, tile])
    call = functools.partial(pl.pallas_call(kernel, x, grid=(2,), **options), np.int32([5]))
    assert_close(gradient(call)(x), gradient(lambda x: jnp.sin(2 * x).at[5:].set(0))(x))


@pytest.mark.parametrize("mode", [True, "mosaic", "triton"])
@pytest.mark.parametrize("ending", [lambda x: x, lambda x: x * x])
def test_a_total_that_is_rounded_has_a_cotangent_of_as_few_bits(mode, ending):
    def kernel(x_ref, o_ref, total):
        pl.when(pl.program_id(0) == 0)(lambda: total.set(jnp.zeros_like(total)))
        total[...] += x_ref[...] ** 2
        pl.when(pl.program_id(0) == 1)(lambda: o_ref.set(ending(total[...].astype(jnp.bfloat16))))

    call = pl.pallas_call(
        kernel,
        jax.ShapeDtypeStruct((16, 128), jnp.bfloat16),
        grid=(2,),
        in_specs=[pl.BlockSpec((16, 128), lambda i: (i, 0))],
        scratch_shapes=[pltpu.VMEM((16, 128), jnp.float32)],
        interpret=mode,
    )
    x, plain = normal(32, 128), lambda x: ending((x[:16] ** 2 + x[16:] ** 2).astype(jnp.bfloat16))
    assert_close(gradient(call)(x), gradient(plain)(x), 1e-2)
    assert launches_of(gradient(call), [x])[-1].inputs[-1].aval.dtype == jnp.bfloat16


def test_a_nan_stays_in_its_row():
    x = normal(12, 384)
    x[3, 200] = np.nan
    got, wanted = (gradient(f)(x)[0] for f in (logsumexp, plain_logsumexp))
    np.testing.assert_allclose(got, wanted, atol=1e-6)


@pytest.mark.parametrize(("platform", "count"), [("cpu", 1), ("tpu", 2), ("cuda", 2)])
def test_only_the_cpu_gets_one_kernel_for_cotangents_that_share_a_dot(platform, count):
    def kernel(a_ref, b_ref, o_ref):
        o_ref[...] = jnp.tanh(a_ref[...] @ b_ref[...])

    maps = [lambda i, j: (i, 0), lambda i, j: (0, j), lambda i, j: (i, j)]
    a, b, o = (pl.BlockSpec((128, 128), each) for each in maps)
    call = pl.pallas_call(kernel, f32(256, 256), grid=(2, 2), in_specs=[a, b], out_specs=o)
    target = {"cpu": "cpu", "tpu": "v5e", "cuda": "sm90"}[platform]
    profiles = pl.profile(gradient(call), f32(256, 128), f32(128, 256), target=target)
    assert [x.kernel for x in profiles] == ["kernel_backward"] * count


def test_no_array_is_copied_to_pad_it():
    text = jax.jit(gradient(logsumexp)).trace(f32(12, 384)).lower(lowering_platforms=("tpu",))
    assert "stablehlo.pad" not in text.as_text()
