"""The importer and the legaliser: a kernel goes in, and its IR is read."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import minipallas as pl
from minipallas.lowering.ir import ConstantOp
from minipallas.lowering.ir.text import kernel_text
from tests.helpers import elementwise, f32, lowered_text, stages_of

pytestmark = pytest.mark.quick
X = f32(8, 128)


def names(fn, stage="import"):
    return [
        op.name
        for op in stages_of(elementwise(fn), X)[stage].body.walk()
        if not isinstance(op, ConstantOp)
    ]


def test_calls_are_inlined_and_dead_code_dropped():
    def fn(x):
        jnp.cos(x)
        return jax.checkpoint(jax.jit(jax.nn.relu))(x)

    assert names(fn) == ["load", "broadcast_in_dim", "max", "store"]


def test_broadcasts_are_explicit():
    assert names(lambda x: x * 2) == ["load", "broadcast_in_dim", "mul", "store"]


@pytest.mark.parametrize(
    "loop",
    [
        lambda x: lax.fori_loop(0, 5, lambda i, x: jnp.sin(x), x),
        lambda x: lax.scan(lambda x, _: (jnp.sin(x), None), x, length=5)[0],
        lambda x: lax.while_loop(lambda c: c[0] < 5, lambda c: (c[0] + 1, jnp.sin(c[1])), (0, x))[
            1
        ],
    ],
    ids=["fori_loop", "scan", "while_loop"],
)
def test_every_loop_that_counts_is_a_for(loop):
    assert names(loop) == ["load", "for", "sin", "store"]


def test_views_and_negative_indices_become_one_index():
    def kernel(x_ref, o_ref):
        o_ref[...] = x_ref.at[1:].at[:, ::2][-1, 2:]

    text = kernel_text(stages_of(pl.pallas_call(kernel, f32(6, 128)), f32(4, 16, 128))["import"])
    assert "[3, 4:+6*2, 0:+128]" in text and "ref_index" not in text


def test_x64_leaves_no_trace_in_a_float32_kernel():
    fn = lambda x: lax.fori_loop(0, 3, lambda i, x: jnp.where(i > 1, x * 0.5, 1.0 + i), x)
    with jax.enable_x64():
        kernel = stages_of(elementwise(fn), X)["legalise"]
    assert {x.dtype.itemsize for op in kernel.walk() for x in op.results} == {1, 4}


def test_only_native_ops_remain_and_each_knows_its_origin():
    kernel = stages_of(elementwise(lambda x: jnp.cumsum(x, 1)), X)["legalise"]
    assert all(op.rule.kind == "native" for op in kernel.walk())
    origins = {op.origin.chain()[0].op.name for op in kernel.body.walk() if op.origin}
    assert origins == {"cumsum"}


@pytest.mark.parametrize(("target", "platform"), [("tpu", "tpu"), ("triton", "cuda")])
def test_check_and_lowering_give_the_same_error(target, platform):
    call = elementwise(lambda x: jnp.fft.fft(x).real)
    with pytest.raises(pl.MinipallasError) as caught:
        lowered_text(call, X, platform=platform)
    assert str(pl.check(call, X, targets=target).problems[0]) == str(caught.value)


@pytest.mark.parametrize("platform", ["cpu", "tpu", "cuda"])
def test_a_long_kernel_needs_no_deep_recursion(platform):
    def fn(x):
        index = pl.program_id(0)
        for _ in range(1500):
            index = index + 1
        return x + index.astype(np.float32)

    def kernel(x_ref, o_ref):
        o_ref[pl.program_id(0)] = fn(x_ref[...])

    with pl.force_cpu_path("xla"):
        text = lowered_text(pl.pallas_call(kernel, f32(2, 8, 128), grid=2), X, platform=platform)
    assert ("custom_call" in text) == (platform != "cpu")
