"""Steps that are too large for a GPU are tiled, and keep their values."""

import functools
import random
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from numpy.testing import assert_allclose, assert_array_equal

import minipallas as pl
from minipallas import tpu as pltpu
from minipallas import triton as plt
from minipallas.lowering.passes.tiling.budget import Budget
from minipallas.tools.check.verdicts import launches_of
from minipallas.tools.workbench.explain import Explanation
from minipallas.triton import fitting
from tests.helpers import f32, sampled, stages_of
from tests.triton.harness import Runner, compile_for, on_values
from tests.triton.tiled_programs import Program

dot = functools.partial(jnp.dot, preferred_element_type=np.float32)


def bf16(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.bfloat16)


def tile_everything(monkeypatch, seed=0):
    """Lowers the limits, so that small kernels are tiled."""
    choose = random.Random(seed).choice
    elements = choose([32, 64, 128])
    budget = Budget(
        elements,
        product_elements=elements * choose([1, 2]),
        side=choose([8, 16]),
        slab_bytes=choose([128, 1024]),
        least=choose([2, 4]),
        program_side=choose([4, 8, 64]),
        programs=choose([1, 4]),
    )
    monkeypatch.setattr(fitting, "best_attempt", lambda kernel, gpu, lower: lower(budget))


@pytest.mark.parametrize("seed", [3, 5, 14, *sampled([(seed,) for seed in range(20, 400)], 5)])
def test_generated_programs(monkeypatch, seed):
    tile_everything(monkeypatch, seed)
    program = Program(seed)
    actual = program.call(interpret="triton")(*program.arguments())
    for each, expected in zip(actual, program.expected(), strict=True):
        assert_array_equal(each, expected)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: (jnp.sort(x, 1), *lax.top_k(x[0], 3)),
        lambda x: jnp.concatenate(jnp.split(x, [3, 7], 2)[::-1], 2)[:, 1:-2],
        lambda x: jnp.einsum("abc,abd->cd", x, x) + jnp.einsum("abc,abd->acd", x, x),
        lambda x: jnp.take_along_axis(x, x % 9, 2).reshape(3, -1).T,
        lambda x: [
            getattr(lax, f"reduce_{name}")(x | 1, (0, 2)) for name in ("prod", "and", "xor")
        ],
        lambda x: x.astype(jnp.bfloat16).max(1) + lax.broadcasted_iota(jnp.bfloat16, (3, 21), 1),
    ],
)
def test_ops_that_need_whole_axes(monkeypatch, fn):
    tile_everything(monkeypatch)
    x = np.random.default_rng(0).integers(0, 99, (3, 10, 21), np.int32)
    Runner("simulated").check(fn, x)


def test_a_load_is_not_put_off_past_a_lock(monkeypatch):
    def kernel(x_ref, lock_ref, o_ref, _):
        x = x_ref[...]
        plt.atomic_xchg(lock_ref, (), 0)
        o_ref[...] = x
        x_ref[...] = jnp.zeros_like(x)

    tile_everything(monkeypatch)
    shapes = f32(16, 16), jax.ShapeDtypeStruct((), np.int32)
    call = pl.pallas_call(kernel, shapes, input_output_aliases={1: 1})
    ops = list(stages_of(call, *shapes, target="sm90")["tile"].body.walk())
    uses = [op.name for op in ops if op.name == "atomic" or "x_ref" in [x.name for x in op.reads]]
    assert uses == ["load", "atomic"]


def two_layers(x, up, down, rows=128, hidden=256):
    def kernel(x_ref, up_ref, down_ref, o_ref, total_ref):
        pl.when(pl.program_id(1) == 0)(lambda: total_ref.set(x_ref[...].astype(np.float32)))
        total_ref[...] += dot(jnp.tanh(dot(x_ref[...], up_ref[...])).astype(x.dtype), down_ref[...])
        is_last = pl.program_id(1) == pl.num_programs(1) - 1
        pl.when(is_last)(lambda: o_ref.set(total_ref[...].astype(x.dtype)))

    width = x.shape[1]
    block = pl.BlockSpec((rows, width), lambda i, j: (i, 0))
    return pl.pallas_call(
        kernel,
        jax.ShapeDtypeStruct(x.shape, x.dtype),
        grid=(pl.cdiv(len(x), rows), len(down) // hidden),
        in_specs=[
            block,
            pl.BlockSpec((width, hidden), lambda i, j: (0, j)),
            pl.BlockSpec((hidden, width), lambda i, j: (j, 0)),
        ],
        out_specs=block,
        scratch_shapes=[pltpu.VMEM((rows, width), np.float32)],
    )(x, up, down)


LAYERS = bf16(8192, 576), bf16(576, 1536), bf16(1536, 576)


def test_a_models_blocks_give_the_right_value():
    rng = np.random.default_rng(0)
    x, up, down = (rng.normal(0, 0.1, x).astype("f") for x in [(40, 576), (576, 512), (512, 576)])
    with pl.force_interpret("triton"):
        assert_allclose(two_layers(x, up, down), x + np.tanh(x @ up) @ down, atol=1e-4)


def test_the_tools_show_the_tiling_and_estimate_it():
    assert "tiled: a size of 128 among 2 programs" in str(
        pl.check(two_layers, *LAYERS, targets="sm90")
    )
    explanation = Explanation.of(launches_of(two_layers, LAYERS)[0], pl.get_target("sm90"))
    assert re.search(r"tiled: a sum over 576 in parts of 64 .*test_tiling.py:", str(explanation))
    [cost] = pl.profile(two_layers, *LAYERS, target="sm90")
    assert (cost.steps, cost.matrix_flops) == (64 * 6, 4 * 8192 * 576 * 1536)
    assert cost.padding_waste == 0 and cost.memory_bytes <= cost.memory_limit


def test_a_kernel_that_fits_is_not_tiled():
    call = on_values(dot)
    assert "tile" not in stages_of(call, bf16(256, 128), bf16(128, 256), target="sm90")
    assert "tile" in stages_of(call, bf16(512, 128), bf16(128, 256), target="sm90")


def held_weights(x, weights):
    def kernel(x_ref, weights_ref, o_ref):
        held = [weights_ref[layer] for layer in range(3)]
        pl.loop(0, 4)(lambda i: o_ref.set(functools.reduce(jnp.dot, held, x_ref[...] + i)))

    return pl.pallas_call(kernel, f32(*x.shape))(x, weights)


TOO_LARGE = {
    "a model's blocks": (two_layers, *LAYERS),
    "a wide total": (functools.partial(two_layers, rows=64, hidden=32), *LAYERS),
    "operands that a loop holds": (held_weights, f32(128, 128), f32(3, 128, 128)),
    "one huge product": (on_values(dot), bf16(2048, 2048), bf16(2048, 2048)),
}
CHIPS = ("sm75", "sm80", "sm90", "sm100", "sm120", "rocm")


@pytest.mark.compilers
@pytest.mark.parametrize(
    ("name", "chip"),
    [
        pytest.param(name, chip, marks=() if chip == "sm90" else pytest.mark.exhaustive)
        for name in TOO_LARGE
        for chip in CHIPS
    ],
)
def test_what_check_accepts_compiles(name, chip):
    compile_for(chip, *TOO_LARGE[name])


def test_what_cannot_be_tiled_to_fit_shared_memory_is_refused_by_check():
    cramped = pl.get_target("sm90").with_memory(shared=256)
    [problem] = pl.check(on_values(dot), f32(64, 64), f32(64, 64), targets=cramped).problems
    assert isinstance(problem, pl.MemoryLimitError) and "shared memory" in str(problem)


def test_a_kernel_that_would_need_too_many_loops_is_refused(monkeypatch):
    def kernel(x_ref, o_ref):
        o_ref[...] = (x_ref[...] @ x_ref[...]) @ x_ref[...]

    x = jax.ShapeDtypeStruct((512, 512), np.float32)
    assert pl.check(pl.pallas_call(kernel, x), x, targets="sm90")
    monkeypatch.setattr("minipallas.triton.fitting.MOST_LOOPS", 0)
    assert "MemoryLimitError" in str(pl.check(pl.pallas_call(kernel, x), x, targets="sm90"))
