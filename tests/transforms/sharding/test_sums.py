"""A sum over a sharded dimension is made on each device, and the devices add up their parts."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from jax.sharding import AxisType, NamedSharding

import minipallas as pl
from minipallas import tpu as pltpu
from minipallas import triton as plt
from tests.helpers import every_mode, f32, lowered_text
from tests.transforms.sharding.harness import (
    ROWS,
    put,
    run_with_only_sums,
    run_without_collectives,
    whole,
)

pytestmark = pytest.mark.filterwarnings("error:.*gathers an operand")
WHOLE = pl.BlockSpec((8, 128), lambda *_: (0, 0))
TOTAL = pltpu.VMEM((8, 128), np.float32)
automatic = pytest.mark.parametrize("mesh", ["auto"], indirect=True)
explicit = pytest.mark.parametrize("mesh", ["explicit"], indirect=True)


def four_in_a_row(kind=AxisType.Auto):
    return jax.make_mesh((4,), ("x",), (kind,), devices=jax.devices("cpu"))


def at_step(index):
    return pl.when(pl.program_id(0) == index)


def cleared(x_ref, start_ref, out_ref, _):
    at_step(0)(lambda: out_ref.set(start_ref[...]))
    out_ref[...] += x_ref[...]


def selected(x_ref, start_ref, out_ref, _):
    out_ref[...] = jnp.where(pl.program_id(0) == 0, start_ref[...], out_ref[...]) + x_ref[...]


def first_term_stored(x_ref, start_ref, out_ref, _):
    at_step(0)(lambda: out_ref.set(start_ref[...] + x_ref[...]))
    pl.when(pl.program_id(0) > 0)(lambda: out_ref.set(x_ref[...] + out_ref[...]))


def stored_at_every_step(x_ref, start_ref, out_ref, total_ref):
    at_step(0)(lambda: total_ref.set(start_ref[...]))
    total_ref[...] += x_ref[...]
    out_ref[...] = total_ref[...]


def kept_as_a_value(x_ref, start_ref, out_ref, total_ref):
    at_step(0)(lambda: total_ref.set(start_ref[...]))
    total_ref[...] = total = total_ref[...] + x_ref[...]
    at_step(7)(lambda: out_ref.set(total))


def in_a_loop_and_a_scope(x_ref, start_ref, out_ref, _):
    def add(term_ref):
        term_ref[...] = x_ref[...] / 2
        pl.loop(0, 2)(lambda _: out_ref.set(out_ref[...] + term_ref[...]))

    at_step(0)(lambda: out_ref.set(start_ref[...]))
    pl.run_scoped(add, TOTAL)


def through_the_alias(x_ref, start_ref, out_ref, _):
    out_ref[...] = start_ref[...] + x_ref[...]


def updated(x_ref, _, out_ref, __):
    jax.ref.addupdate(out_ref, ..., x_ref[...])


def atomic(x_ref, _, out_ref, __):
    plt.atomic_add(out_ref, (...,), x_ref[...])


FRESH = [cleared, selected, first_term_stored, stored_at_every_step, kept_as_a_value]
ALIASED = [through_the_alias, updated, atomic]


def sum_of_blocks(kernel, interpret=True, out_shape=f32(8, 128)):  # noqa: B008
    return pl.pallas_call(
        kernel,
        out_shape,
        grid=(8,),
        in_specs=[ROWS, WHOLE],
        out_specs=WHOLE,
        scratch_shapes=[TOTAL],
        input_output_aliases={1: 0} if kernel in ALIASED else {},
        interpret=interpret,
    )


@automatic
@pytest.mark.parametrize("kernel", [*FRESH, in_a_loop_and_a_scope, *ALIASED])
def test_each_way_to_write_a_sum(mesh, kernel):
    x, start = whole(64, 128), whole(8, 128, seed=1)
    args = put(mesh, x, ("x", "y")), start
    want = start + x.reshape(8, 8, 128).sum(0)
    np.testing.assert_array_equal(run_with_only_sums(sum_of_blocks(kernel), *args), want)
    np.testing.assert_array_equal(sum_of_blocks(kernel, "mosaic")(*args), want)


def decaying(x_ref, start_ref, out_ref, _):
    at_step(0)(lambda: out_ref.set(start_ref[...]))
    out_ref[...] = 2 * out_ref[...] + x_ref[...]


def negated(x_ref, start_ref, out_ref, _):
    at_step(0)(lambda: out_ref.set(start_ref[...]))
    out_ref[...] = x_ref[...] - out_ref[...]


def started_again(x_ref, start_ref, out_ref, _):
    pl.when(pl.program_id(0) % 4 == 0)(lambda: out_ref.set(start_ref[...]))
    out_ref[...] += x_ref[...]


def with_a_stale_total(x_ref, start_ref, out_ref, _):
    at_step(0)(lambda: out_ref.set(start_ref[...]))
    old = out_ref[...]
    out_ref[...] += 1
    out_ref[...] = old + x_ref[...]


def stored_too_early(x_ref, start_ref, out_ref, total_ref):
    at_step(0)(lambda: total_ref.set(start_ref[...]))
    at_step(7)(lambda: out_ref.set(total_ref[...]))
    total_ref[...] += x_ref[...]


def summed_as_bits(x_ref, start_ref, out_ref, _):
    at_step(0)(lambda: out_ref.set(start_ref[...] + 8))
    out_ref.bitcast(np.int32)[...] += x_ref[...].astype(np.int32) << 16


@automatic
@pytest.mark.parametrize(
    "kernel",
    [decaying, negated, started_again, with_a_stale_total, stored_too_early, summed_as_bits],
)
def test_what_only_looks_like_a_sum_is_gathered(mesh, kernel):
    x, start = whole(64, 128), whole(8, 128, seed=1)
    with pytest.warns(RuntimeWarning, match="which is not seen to be a sum"):
        got = sum_of_blocks(kernel)(put(mesh, x, "x"), start)
    np.testing.assert_array_equal(got, sum_of_blocks(kernel)(x, start))


def mlp(x, up, down, interpret=True):
    """Keeps 2x in scratch, and ends with something that is not linear, in a narrower dtype."""

    def kernel(x_ref, up_ref, down_ref, out_ref, doubled_ref, total_ref):
        @pl.when(pl.program_id(1) == 0)
        def _():
            doubled_ref[...], total_ref[...] = 2 * x_ref[...], x_ref[...]

        hidden = jnp.maximum(doubled_ref[...] @ up_ref[...], 0)
        total_ref[...] += hidden @ down_ref[...]

        @pl.when(pl.program_id(1) == pl.num_programs(1) - 1)
        def _():
            out_ref[...] = jnp.abs(total_ref[...] - doubled_ref[...]).astype(out_ref.dtype)

    rows = pl.BlockSpec((16, 128), lambda i, j: (i, 0))
    return pl.pallas_call(
        kernel,
        jax.ShapeDtypeStruct(x.shape, jnp.bfloat16),
        grid=(len(x) // 16, len(down) // 128),
        in_specs=[
            rows,
            pl.BlockSpec((128, 128), lambda i, j: (0, j)),
            pl.BlockSpec((128, 128), lambda i, j: (j, 0)),
        ],
        out_specs=rows,
        scratch_shapes=[pltpu.VMEM((16, 128), np.float32)] * 2,
        compiler_params=pltpu.CompilerParams(dimension_semantics=("parallel", "arbitrary")),
        interpret=interpret,
    )(x, up, down)


def mlp_operands(mesh):
    arrays = [np.sign(whole(*x, seed=n)) for n, x in enumerate([(64, 128), (128, 512), (512, 128)])]
    return arrays, [put(mesh, x, *y) for x, y in zip(arrays, [("y",), (None, "x"), ("x",)])]


@pytest.mark.quick
@explicit
@every_mode
def test_a_tensor_parallel_mlp(mesh, mode):
    (x, up, down), args = mlp_operands(mesh)
    want = np.abs(np.maximum(2 * x @ up, 0) @ down - x).astype(jnp.bfloat16)
    run = run_with_only_sums if mode is True else lambda fn, *args: fn(*args)
    np.testing.assert_array_equal(run(lambda *args: mlp(*args, mode), *args), want)


@automatic
def test_the_parts_keep_their_parallel_axes_on_a_gpu(mesh):
    report = pl.check(mlp, *mlp_operands(mesh)[1], targets="tpu,triton")
    assert report.ok and [x.kernel for x in report["tpu"].results] == ["kernel", "kernel_finish"]
    assert "axis 0" not in str(report["triton"].results[0].schedule).partition("order")[2]


@automatic
def test_scratch_that_is_filled_once_does_not_stop_an_axis_from_being_shared(mesh):
    def kernel(x_ref, gain_ref, out_ref, squared_ref):
        at_step(0)(lambda: squared_ref.set(gain_ref[...] ** 2))
        out_ref[...] = x_ref[...] * squared_ref[...]

    x, gain = whole(32, 128), whole(8, 128, seed=1)
    options = dict(grid=4, in_specs=[ROWS, WHOLE], out_specs=ROWS, scratch_shapes=[TOTAL])
    got = run_without_collectives(pl.pallas_call(kernel, x, **options), put(mesh, x, "x"), gain)
    np.testing.assert_array_equal(got, x * np.tile(gain**2, (4, 1)))


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("groups", [4, 2])
@pytest.mark.parametrize("is_flat", [True, False])
def test_a_sum_for_each_group(kind, groups, is_flat):
    """With two groups, a part of the mesh's one axis goes through each."""
    size = 8 // groups

    def kernel(x_ref, out_ref):
        is_first = pl.program_id(0) % size == 0 if is_flat else pl.program_id(1) == 0
        pl.when(is_first)(lambda: out_ref.set(jnp.ones_like(out_ref)))
        out_ref[...] += x_ref[...]

    call = pl.pallas_call(
        kernel,
        f32(8 * groups, 128),
        grid=(8,) if is_flat else (groups, size),
        in_specs=[ROWS if is_flat else pl.BlockSpec((8, 128), lambda g, i: (g * size + i, 0))],
        out_specs=pl.BlockSpec((8, 128), lambda i, *_: (i // size if is_flat else i, 0)),
    )
    x = whole(64, 128)
    sharded, want = put(four_in_a_row(kind), x, "x"), 1 + x.reshape(groups, size, 8, 128).sum(1)
    got = run_without_collectives(call, sharded) if groups == 4 else call(sharded)
    np.testing.assert_array_equal(got, want.reshape(-1, 128))
    if kind is AxisType.Auto:
        total = run_with_only_sums(lambda x: call(x).reshape(want.shape).sum(0), sharded)
        np.testing.assert_array_equal(total, want.sum(0))


@automatic
def test_a_scalar_sum_of_integers_wraps_around(mesh):
    def kernel(x_ref, out_ref):
        at_step(0)(lambda: out_ref.at[0].set(7))
        out_ref[0] += x_ref[...].sum()

    x = whole(32, 128).astype(np.int32) << 27
    scalar = pl.BlockSpec(memory_space=pltpu.SMEM)
    options = dict(grid=4, in_specs=[ROWS], out_specs=scalar, interpret="mosaic")
    got = pl.pallas_call(kernel, x[0, :1], **options)(put(mesh, x, "x"))
    np.testing.assert_array_equal(got, [x.sum(dtype=np.int32) + 7])


@automatic
def test_with_vmap_and_64_bits(mesh):
    x, start = whole(2, 64, 128), whole(8, 128, seed=1)
    with jax.enable_x64(True):
        call = jax.vmap(sum_of_blocks(kept_as_a_value), (0, None))
        got = run_with_only_sums(call, put(mesh, x, "y", "x"), start)
    np.testing.assert_array_equal(got, start + x.reshape(2, 8, 8, 128).sum(1))


@pytest.mark.quick
@explicit
@pytest.mark.parametrize("kernel", [cleared, kept_as_a_value])
def test_an_unreduced_result(mesh, kernel):
    x, start = whole(64, 128), whole(8, 128, seed=1)
    parts = NamedSharding(mesh, P(None, None, unreduced={"x"}))
    call = sum_of_blocks(kernel, out_shape=jax.ShapeDtypeStruct((8, 128), x.dtype, sharding=parts))
    run = run_without_collectives if kernel is cleared else run_with_only_sums
    got = run(call, put(mesh, x, "x"), start)
    assert got.sharding.spec.unreduced == {"x"}
    want = start + x.reshape(8, 8, 128).sum(0)
    np.testing.assert_array_equal(jax.sharding.reshard(got, P()), want)

    def total(x):
        return jax.sharding.reshard(call(x, start), P())

    sharded = put(mesh, x, "x")
    slope = jax.jit(lambda x: jax.jvp(total, (x,), (x,))[1])(sharded)
    np.testing.assert_array_equal(slope, want - start)
    np.testing.assert_array_equal(jax.jit(jax.grad(lambda x: total(x).sum()))(sharded), 0 * x + 1)


def layer(x, w):
    def kernel(x_ref, w_ref, out_ref):
        out_ref[...] = (x_ref[...] @ w_ref[...]) ** 2

    return pl.pallas_call(
        kernel, f32(*x.shape), grid=8, in_specs=[ROWS, pl.BlockSpec()], out_specs=ROWS
    )(x, w)


@pytest.mark.quick
def test_the_gradient_of_weights_with_a_sharded_batch(mesh):
    x, w = np.sign(whole(64, 128)), np.sign(whole(128, 128, seed=1))
    gradient, args = jax.grad(lambda w, x: layer(x, w).sum()), (put(mesh, w), put(mesh, x, "x"))
    np.testing.assert_array_equal(run_with_only_sums(gradient, *args), 2 * x.T @ x @ w)
    assert "tpu_custom_call" in lowered_text(gradient, *args, platform="tpu")


@automatic
def test_sharded_weights_are_gathered_and_the_batch_stays(mesh):
    x, w = np.sign(whole(64, 128)), np.sign(whole(128, 128, seed=1))
    gradient = jax.jit(jax.grad(lambda w, x: layer(x, w).sum()))
    with pytest.warns(RuntimeWarning, match="gathers an operand") as said:
        np.testing.assert_array_equal(
            gradient(put(mesh, w, "x"), put(mesh, x, "x")), 2 * x.T @ x @ w
        )
    assert all("dimension 0 of w_ref" in str(each.message) for each in said)
