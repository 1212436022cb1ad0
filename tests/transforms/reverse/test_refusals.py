"""What reverse mode cannot do is a direct error at the user's line, whose remedy works."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import minipallas as pl
from minipallas import tpu as pltpu
from minipallas import triton as plt
from tests.helpers import elementwise, f32
from tests.transforms.reverse.programs import assert_close, gradient, normal

X = normal(8, 128)


def unknown_length(x_ref, o_ref, _):
    def double(y):
        o_ref[...] = y
        return y * 2

    lax.while_loop(lambda y: y.max() < 100, double, x_ref[...])  # here


def atomic_maximum(x_ref, o_ref, _):
    o_ref[...] = jnp.zeros_like(o_ref)
    plt.atomic_max(o_ref, None, x_ref[...])  # here


def old_value_of_an_atomic(x_ref, o_ref, scratch):
    scratch[...] = x_ref[...]
    o_ref[...] = plt.atomic_add(scratch, None, x_ref[...])  # here


def bitcast_view(x_ref, o_ref, _):
    o_ref[...] = x_ref.bitcast(jnp.bfloat16)[:8].astype(np.float32)  # here


def op_without_a_rule(x_ref, o_ref, _):
    o_ref[...] = lax.zeta(x_ref[...], x_ref[...])  # here


def as_call(kernel):
    return pl.pallas_call(kernel, f32(8, 128), scratch_shapes=[pltpu.VMEM((8, 128), jnp.float32)])


@pytest.mark.parametrize("around", [lambda f: f, jax.checkpoint], ids=["", "remat"])
@pytest.mark.parametrize(
    ("kernel", "reason"),
    [
        (unknown_length, "while_loop"),
        (atomic_maximum, "atomic_max"),
        (old_value_of_an_atomic, "what atomic_add returns"),
        (bitcast_view, "ref_bitcast"),
        (op_without_a_rule, "zeta float32"),
    ],
)
def test_refusal(kernel, reason, around):
    with pytest.raises(pl.TransformationError, match=reason) as caught:
        jax.jit(gradient(around(as_call(kernel)))).trace(X)
    assert caught.value.location.text.endswith("# here")


def test_what_no_cotangent_passes_through_is_no_obstacle():
    def kernel(x_ref, o_ref, peak_ref):
        peak_ref[...] = jnp.zeros_like(peak_ref)
        plt.atomic_max(peak_ref, None, x_ref[...])
        scale = lax.while_loop(lambda y: y < 100, lambda y: y * 3, jnp.float32(2))
        o_ref[...] = x_ref[...] * scale

    call = pl.pallas_call(kernel, [f32(8, 128)] * 2)
    assert_close(jax.grad(lambda x: call(x)[0].sum())(X), np.full_like(X, 162))


@pytest.mark.quick
@pytest.mark.parametrize("around", [lambda f: f, jax.checkpoint], ids=["", "remat"])
def test_remote_dma(around):
    def kernel(x_ref, o_ref, send, receive):
        other = {"x": 1 - lax.axis_index("x")}
        pltpu.async_remote_copy(x_ref, o_ref, send, receive, device_id=other).wait()  # here

    call = pl.pallas_call(kernel, f32(4, 128), scratch_shapes=[pltpu.SemaphoreType.DMA] * 2)
    mesh = jax.make_mesh((2,), ("x",), (jax.sharding.AxisType.Auto,), devices=jax.devices()[:2])
    mapped = jax.shard_map(around(call), mesh=mesh, in_specs=jax.P("x"), out_specs=jax.P("x"))
    with pytest.raises(pl.TransformationError, match="custom_vjp") as caught:
        jax.jit(gradient(mapped)).trace(X)
    assert caught.value.location.text.endswith("# here")


def test_a_call_that_is_not_linear_has_no_transpose():
    with pytest.raises(pl.TransformationError, match="linear in"):
        jax.linear_transpose(elementwise(jnp.sin), X)(X)


straight_through = jax.custom_jvp(lambda x: jnp.round(x))
straight_through.defjvps(lambda tangent, *_: tangent)


@pytest.mark.parametrize(
    "step",
    [
        jnp.floor,
        jnp.sign,
        lax.round,
        lax.stop_gradient,
        lambda x: lax.rem(x, 2.0),
        lambda x: (x > 0).astype(x.dtype),
        lambda x: x.astype(np.int32).astype(x.dtype),
        lambda x: jnp.argmax(x, 1, keepdims=True).astype(x.dtype),
        lambda x: lax.sort((x, lax.broadcasted_iota(x.dtype, x.shape, 1)), num_keys=1)[1],
        lambda x: straight_through(x),
    ],
)
def test_a_call_that_jumps_has_no_transpose_though_its_slope_is_constant(step):
    def kernel(x_ref, o_ref, scratch):
        scratch[...] = 2 * x_ref[...]
        o_ref[...] = x_ref[...] + step(scratch[...])

    with pytest.raises(pl.TransformationError, match="linear in") as caught:
        jax.linear_transpose(as_call(kernel), X)(X)
    assert caught.value.location.text.startswith(("lambda", "o_ref"))


def under_a_condition(x_ref, o_ref):
    o_ref[...] = x_ref[...]
    pl.when(x_ref[0, 0] > 0)(lambda: o_ref.set(jnp.zeros_like(X)))


def as_an_index(x_ref, o_ref):
    o_ref[...] = x_ref[...]
    o_ref.at[(x_ref[0, 0] > 0).astype(np.int32)][...] = jnp.zeros_like(X[0])


def as_bits(x_ref, o_ref):
    o_ref[...] = x_ref[...] + x_ref.bitcast(np.int32)[...].astype(X.dtype)


@pytest.mark.parametrize("kernel", [under_a_condition, as_an_index, as_bits])
def test_a_jump_counts_however_it_reaches_the_result(kernel):
    with pytest.raises(pl.TransformationError, match="linear in"):
        jax.linear_transpose(pl.pallas_call(kernel, X), X)(X)


def test_a_call_may_jump_where_the_transposed_result_does_not_follow():
    def kernel(x_ref, o_ref, signs_ref):
        pl.debug_check(jnp.isfinite(x_ref[...]).all(), "it is finite")
        o_ref[...] = 2 * x_ref[...]
        signs_ref[...] = jnp.sign(x_ref[...])

    call = pl.pallas_call(kernel, [X, X])
    assert_close(jax.linear_transpose(lambda x: call(x)[0], X)(X)[0], 2 * X)


def test_a_call_may_jump_in_an_operand_that_is_not_transposed():
    call = pl.pallas_call(lambda x, y, o: o.set(x[...] * jnp.floor(y[...])), X)
    assert_close(jax.linear_transpose(lambda x: call(x, 3 * X), X)(X)[0], X * np.floor(3 * X))


def test_a_targets_refusal_of_a_backward_op_has_the_forward_line():
    def kernel(x_ref, o_ref):
        o_ref[...] = lax.lgamma(x_ref[...])  # here

    rule = pl.lowering.reject("digamma", "this test says so", "Do without.")
    with pl.lowering.override(rule), pytest.raises(pl.UnsupportedOpError) as caught:
        gradient(pl.pallas_call(kernel, X, interpret="mosaic"))(X)
    assert caught.value.location.text.endswith("# here")


@pytest.mark.parametrize(
    "look_up",
    [
        lambda i, table: plt.load(table.at[i], mask=i < 2, other=0),
        lambda i, table: jnp.where(i < 2, table[i], 0),
    ],
    ids=["mask", "where"],
)
def test_a_table_that_may_be_read_past_its_end_does_not_bound_a_tape(look_up):
    def kernel(_, x_ref, o_ref):
        pl.when(pl.program_id(0) == 0)(lambda: o_ref.set(jnp.zeros_like(o_ref)))
        o_ref[...] = jnp.sin(o_ref[...] + x_ref[...])

    def loss(x, steps):
        chosen = pl.BlockSpec((8, 128), lambda i, table: (look_up(i, table), 0))
        spec = pltpu.PrefetchScalarGridSpec(1, (steps,), [chosen], pl.BlockSpec())
        return pl.pallas_call(kernel, x[:8], grid_spec=spec)(np.int32([1, 0]), x).sum()

    with pytest.raises(pl.TransformationError, match="dynamic axis"):
        jax.jit(jax.grad(loss))(jnp.ones((16, 128)), 8)
