"""A call with sharded operands shares its grid among the devices."""

import contextlib
import re
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from jax.sharding import AxisType, NamedSharding

import minipallas as pl
from minipallas import tpu as pltpu
from tests.helpers import lowered_text
from tests.transforms.sharding.harness import (
    COLLECTIVES,
    ROWS,
    put,
    run_with_only_sums,
    run_without_collectives,
    whole,
)

pytestmark = pytest.mark.filterwarnings("error:.*gathers an operand")


def numbered_rows(x, interpret=True):
    def kernel(x_ref, out_ref):
        out_ref[...] = x_ref[...] + (pl.program_id(0) * pl.num_programs(0)).astype(x.dtype)

    shape = jax.ShapeDtypeStruct(x.shape, x.dtype)
    options = dict(grid=(x.shape[0] // 8,), in_specs=[ROWS], out_specs=ROWS, interpret=interpret)
    return pl.pallas_call(kernel, shape, **options)(x)


def with_row_numbers(x):
    return x + (np.arange(len(x)) // 8 * (len(x) // 8))[:, None]


def matmul(a, b, interpret=True):
    def kernel(a_ref, b_ref, out_ref):
        @pl.when(pl.program_id(2) == 0)
        def _():
            out_ref[...] = jnp.zeros_like(out_ref)

        out_ref[...] += a_ref[...] @ b_ref[...]

    return pl.pallas_call(
        kernel,
        jax.ShapeDtypeStruct((a.shape[0], b.shape[1]), a.dtype),
        grid=(a.shape[0] // 8, b.shape[1] // 128, a.shape[1] // 128),
        in_specs=[
            pl.BlockSpec((8, 128), lambda i, j, k: (i, k)),
            pl.BlockSpec((128, 128), lambda i, j, k: (k, j)),
        ],
        out_specs=pl.BlockSpec((8, 128), lambda i, j, k: (i, j)),
        interpret=interpret,
    )(a, b)


@pytest.mark.quick
@pytest.mark.parametrize("interpret", [True, "checked", "mosaic", "triton"])
def test_each_device_counts_its_steps_in_the_whole_grid(mesh, interpret):
    x = whole(64, 128)
    sharded = put(mesh, x, ("x", "y"))
    got = run_without_collectives(lambda x: numbered_rows(x, interpret), sharded)
    np.testing.assert_array_equal(got, with_row_numbers(x))
    assert got.sharding.is_equivalent_to(sharded.sharding, 2)


def test_an_eager_call(mesh):
    x = whole(64, 128)
    for spec in ("x", "y", ("y", "x"), None):
        got = numbered_rows(put(mesh, x, spec))
        np.testing.assert_array_equal(got, with_row_numbers(x))
        assert got.sharding.is_equivalent_to(NamedSharding(mesh, P(spec)), 2)


@pytest.mark.parametrize("platform", ["tpu", "cuda"])
def test_a_chip_gets_one_shard(mesh, platform):
    text = lowered_text(
        lambda x: numbered_rows(x, False), put(mesh, whole(64, 128), "x"), platform=platform
    )
    (call,) = [line for line in text.splitlines() if "stablehlo.custom_call" in line]
    assert call.endswith("-> tensor<32x128xf32>")


def test_replicated_operands_need_no_shard_map_on_a_tpu(mesh):
    text = lowered_text(
        lambda x: numbered_rows(x, False), put(mesh, whole(64, 128)), platform="tpu"
    )
    assert "tpu_custom_call" in text


def test_two_axes_of_the_grid(mesh):
    a, b = whole(32, 256), whole(256, 256, seed=1)
    got = run_without_collectives(matmul, put(mesh, a, "x"), put(mesh, b, None, "y"))
    np.testing.assert_array_equal(got, a @ b)


def test_shardings_are_followed_through_loops_and_other_calls(mesh):
    def fn(x):
        step = jax.jit(lambda x, _: (numbered_rows(numbered_rows(x.T) * 2).T, None))
        return jax.lax.scan(step, x, length=2)[0]

    x = want = whole(128, 32)
    for _ in range(2):
        want = with_row_numbers(with_row_numbers(want.T) * 2).T
    np.testing.assert_array_equal(run_without_collectives(fn, put(mesh, x, None, "x")), want)


@pytest.mark.parametrize("groups, spec", [(4, ("x", "y")), (2, "x"), (2, None)])
def test_heads_that_share_their_keys(mesh, groups, spec):
    def fn(q, k):
        def kernel(q_ref, k_ref, out_ref):
            out_ref[...] = q_ref[...] * k_ref[...]

        own = pl.BlockSpec((None, 8, 128), lambda h: (h, 0, 0))
        shared = pl.BlockSpec((None, 8, 128), lambda h: (h // (8 // groups), 0, 0))
        return pl.pallas_call(kernel, q, grid=8, in_specs=[own, shared], out_specs=own)(q, k)

    q, k = whole(8, 8, 128), whole(groups, 8, 128, seed=1)
    got = run_without_collectives(fn, put(mesh, q, spec or ("x", "y")), put(mesh, k, spec))
    np.testing.assert_array_equal(got, q * np.repeat(k, 8 // groups, axis=0))


@pytest.mark.parametrize("interpret", [True, "mosaic"])
def test_prefetch_aliases_and_closures_keep_their_places(mesh, interpret):
    def fn(order, table, x, scale):
        def kernel(order_ref, table_ref, x_ref, out_ref):
            out_ref[...] = x_ref[...] + table_ref[...] * scale

        rows = pl.BlockSpec((8, 128), lambda i, order: (i, 0))
        chosen = pl.BlockSpec((8, 128), lambda i, order: (order[i], 0))
        spec = pltpu.PrefetchScalarGridSpec(1, grid=(4,), in_specs=[chosen, rows], out_specs=rows)
        return pl.pallas_call(
            kernel, x, grid_spec=spec, input_output_aliases={2: 0}, interpret=interpret
        )(order, table, x)

    order, table, x = np.int32([2, 0, 1, 2]), whole(24, 128), whole(32, 128, seed=1)
    got = run_without_collectives(fn, order, table, put(mesh, x, "y"), np.float32(3))
    np.testing.assert_array_equal(got, x + 3 * table.reshape(3, 8, 128)[order].reshape(32, 128))


def test_vmap_and_jvp(mesh):
    x = whole(4, 16, 128)
    got = run_without_collectives(jax.vmap(numbered_rows), put(mesh, x, "x", "y"))
    np.testing.assert_array_equal(got, [with_row_numbers(each) for each in x])

    rows = put(mesh, x[0], "x")
    primal, tangent = run_without_collectives(lambda x: jax.jvp(numbered_rows, (x,), (x,)), rows)
    np.testing.assert_array_equal(primal, with_row_numbers(x[0]))
    np.testing.assert_array_equal(tangent, x[0])


def test_inside_a_shard_map_of_some_axes(mesh):
    fn = jax.shard_map(
        lambda x: numbered_rows(x[0])[None],
        mesh=mesh,
        in_specs=P("x"),
        out_specs=P("x"),
        axis_names={"x"},
        check_vma=False,
    )
    x = whole(2, 32, 128)
    sharded = put(mesh, x, "x", "y")
    np.testing.assert_array_equal(jax.jit(fn)(sharded), [*map(with_row_numbers, x)])
    # With explicit axes jax 0.10.2 gathers for any such shard_map, so look at the call alone.
    text = lowered_text(fn, sharded, platform="cpu")
    assert re.search(r'manual_axes={"y"} \(%\w+: tensor<16x128xf32>\)', text)


def test_an_export_keeps_the_shares(mesh):
    x = put(mesh, whole(64, 128), "x")
    exported = jax.export.export(jax.jit(numbered_rows))(x)
    np.testing.assert_array_equal(run_without_collectives(exported.call, x), with_row_numbers(x))


def test_a_sum_over_the_sharded_dimension(mesh):
    a, b = whole(16, 256), whole(256, 128, seed=1)
    args = put(mesh, a, "y", "x"), put(mesh, b, "x")
    got = run_with_only_sums(matmul, *args)
    np.testing.assert_array_equal(got, a @ b)
    assert got.sharding.is_equivalent_to(NamedSharding(mesh, P("y")), 2)
    report = pl.check(matmul, *args, targets="cpu,tpu")
    assert report.ok and "Warning" not in str(report)


def test_every_target_gathers_and_says_so(mesh):
    x = whole(64, 128)
    sharded = put(mesh, x, "y", "x")
    reason = r"dimension 1 of x_ref \(args\[0\]\) is sharded over 'x', but no axis of the grid"
    with pytest.warns(RuntimeWarning, match=reason + r".*in_specs=\(P\('y', 'x'\),\)"):
        np.testing.assert_array_equal(jax.jit(numbered_rows)(sharded), with_row_numbers(x))
    with pytest.warns(RuntimeWarning, match=reason):
        text = lowered_text(lambda x: numbered_rows(x, False), sharded, platform="tpu")
    assert re.search(r"tpu_custom_call.*-> tensor<32x128xf32>", text)
    report = pl.check(numbered_rows, sharded, targets="cpu,tpu")
    assert report.ok and all(re.search(reason, x.warning) for x in report.results)


@pytest.mark.parametrize("mesh", ["auto"], indirect=True)
@pytest.mark.parametrize("wrap", [jax.jit, lambda call: call])
def test_one_callable_on_two_shardings_is_right_and_not_silent(mesh, wrap):
    def kernel(x_ref, out_ref):
        out_ref[...] = 2 * x_ref[...]

    x, tile = whole(16, 256), pl.BlockSpec((8, 128), lambda i, j: (i, j))
    call = wrap(pl.pallas_call(kernel, x, grid=(2, 2), in_specs=[tile], out_specs=tile))
    args = put(mesh, x, "x"), put(mesh, x, None, "x")
    with pytest.warns(RuntimeWarning, match="sharded in another way"):
        got = jax.jit(lambda *arrays: [*map(call, arrays)])(*args)
    np.testing.assert_array_equal(got, [2 * x] * 2)


def test_a_running_total_is_not_shared(mesh):
    def kernel(x_ref, out_ref, total_ref):
        @pl.when(pl.program_id(0) == 0)
        def _():
            total_ref[...] = jnp.zeros_like(total_ref)

        total_ref[...] += x_ref[...]
        out_ref[...] = total_ref[...]

    x, scratch = whole(32, 128), [pltpu.VMEM((8, 128), np.float32)]
    call = pl.pallas_call(
        kernel, x, grid=4, in_specs=[ROWS], out_specs=ROWS, scratch_shapes=scratch
    )
    with pytest.warns(RuntimeWarning, match="its steps depend on each other"):
        got = call(put(mesh, x, "x"))
    np.testing.assert_array_equal(got, x.reshape(4, 8, 128).cumsum(0).reshape(32, 128))


INDICES = [
    lambda i, j: i,
    lambda i, j: j,
    lambda i, j: i // 2,
    lambda i, j: j // 2,
    lambda i, j: i % 2,
    lambda i, j: 3 - i,
    lambda i, j: (i + j) % 4,
    lambda i, j: 0,
]
SPECS = [(), ("x",), (None, "y"), ("x", "y"), ("y", "x"), (("x", "y"),), (None, ("y", "x"))]


@pytest.mark.parametrize("seed", range(10))
def test_generated_calls_agree_with_a_loop(mesh, seed):
    rng = np.random.default_rng([seed, len(mesh.auto_axes)])
    maps = [
        [INDICES[k] for k in rng.choice(len(INDICES), 2, p=[0.25, 0.25, 0.15, 0.15, *[0.05] * 4])]
        for _ in range(3)
    ]
    if rng.random() < 0.6:
        maps[2] = INDICES[:2]
    points = list(np.ndindex(4, 4))
    shapes = [[4 * (1 + max(f(*point) for point in points)) for f in each] for each in maps]
    a, b, start = (whole(*shape, seed=seed + k) for k, shape in enumerate(shapes))
    weight = int(rng.integers(2))

    def kernel(a_ref, b_ref, start_ref, out_ref):
        out_ref[...] = 2 * start_ref[...] + a_ref[...] * b_ref[...] + weight * pl.program_id(0)

    want = start.copy()
    for point in points:
        at = [tuple(slice(4 * f(*point), 4 * f(*point) + 4) for f in each) for each in maps]
        want[at[2]] = 2 * want[at[2]] + a[at[0]] * b[at[1]] + weight * point[0]

    specs = [
        pl.BlockSpec((4, 4), lambda i, j, each=each: tuple(f(i, j) for f in each)) for each in maps
    ]
    call = pl.pallas_call(
        kernel, start, grid=(4, 4), in_specs=specs, out_specs=specs[2], input_output_aliases={2: 0}
    )
    with warnings.catch_warnings(action="ignore"):
        got = call(*(put(mesh, x, *SPECS[rng.integers(len(SPECS))]) for x in (a, b, start)))
    np.testing.assert_array_equal(got, want)


def test_a_call_with_no_inputs(mesh):
    def kernel(out_ref):
        out_ref[...] = jnp.full(out_ref.shape, 8 * pl.program_id(0), np.float32)

    x = whole(64, 128)
    call = pl.pallas_call(kernel, x, grid=8, out_specs=ROWS)
    got = run_without_collectives(lambda x: x + call(), put(mesh, x, "x"))
    np.testing.assert_array_equal(got, with_row_numbers(x))


def test_a_call_with_no_outputs(mesh, capfd):
    call = pl.pallas_call(lambda x_ref: pl.debug_print("saw {}", x_ref[0]), ())
    call(put(mesh, np.int32([7])))
    jax.effects_barrier()
    assert "saw 7" in capfd.readouterr().out


@pytest.mark.parametrize("interpret", [True, "checked", "mosaic"])
@pytest.mark.parametrize("rows", [None, "y"])
def test_vmap_of_a_prefetched_operand(mesh, interpret, rows):
    def fn(scale, x):
        def kernel(scale_ref, x_ref, out_ref):
            out_ref[...] = x_ref[...] * scale_ref[0]

        block = pl.BlockSpec((8, 128), lambda i, _: (i, 0))
        spec = pltpu.PrefetchScalarGridSpec(1, grid=(2,), in_specs=[block], out_specs=block)
        like = jax.ShapeDtypeStruct(x.shape, x.dtype)
        return pl.pallas_call(kernel, like, grid_spec=spec, interpret=interpret)(scale, x)

    scale, x = whole(4, 1, seed=1), whole(16, 4, 128)
    args = put(mesh, scale, "x"), put(mesh, x, rows, "x")
    want = x.swapaxes(0, 1) * scale[..., None]
    np.testing.assert_array_equal(jax.jit(jax.vmap(fn, (0, 1)))(*args), want)
    if interpret is True and rows is None:
        np.testing.assert_array_equal(run_without_collectives(jax.vmap(fn, (0, 1)), *args), want)


@pytest.mark.parametrize("mesh", ["auto"], indirect=True)
@pytest.mark.parametrize("interpret", [True, "checked", "mosaic", "triton"])
def test_vmap_of_a_table_that_chooses_blocks(mesh, interpret):
    def fn(order, x):
        def kernel(order_ref, x_ref, out_ref):
            out_ref[...] = x_ref[...] * order_ref[1]

        chosen = pl.BlockSpec((8, 128), lambda i, order: (order[i], 0))
        rows = pl.BlockSpec((8, 128), lambda i, _: (i, 0))
        spec = pltpu.PrefetchScalarGridSpec(1, grid=(2,), in_specs=[chosen], out_specs=rows)
        return pl.pallas_call(kernel, x, grid_spec=spec, interpret=interpret)(order, x)

    def with_gradient(order, x):
        result, pull_back = jax.vjp(lambda x: jax.vmap(fn, (1, 0))(order, x), x)
        return result, *pull_back(x)

    order, x = np.int32([[0, 1, 1, 0], [1, 0, 1, 1]]), whole(4, 16, 128)
    args = put(mesh, order, None, "x"), put(mesh, x, "x")
    with pytest.warns(
        RuntimeWarning, match="backward gathers an operand: dimension 1 of order_ref"
    ):
        got = jax.jit(with_gradient)(*args)
    blocks, want = x.reshape(4, 2, 8, 128), np.zeros((2, 4, 2, 8, 128), np.float32)
    for member, step in np.ndindex(4, 2):
        scale, chosen = order[1, member], order[step, member]
        want[0, member, step] = scale * blocks[member, chosen]
        want[1, member, chosen] += scale * blocks[member, step]
    np.testing.assert_array_equal(got, want.reshape(2, *x.shape))
    if interpret is True:
        run_without_collectives(jax.vmap(fn, (1, 0)), *args)


@pytest.mark.parametrize("mesh", ["auto"], indirect=True)
def test_vmap_of_a_grid_size_says_that_it_gathers(mesh):
    def kernel(x_ref, out_ref):
        out_ref[...] = 2 * x_ref[...]

    def fn(count, x):
        options = dict(in_specs=[ROWS], out_specs=ROWS, input_output_aliases={0: 0})
        return pl.pallas_call(kernel, x, grid=(count,), **options)(x)

    x = whole(2, 16, 128)
    with pytest.warns(RuntimeWarning, match="is a loop of calls"):
        got = jax.jit(jax.vmap(fn))(put(mesh, np.int32([2, 1]), "x"), put(mesh, x, "x"))
    np.testing.assert_array_equal(got, [2 * x[0], np.vstack([2 * x[1, :8], x[1, 8:]])])


def ones(out_shape):
    def kernel(out_ref):
        out_ref[...] = jnp.ones_like(out_ref)

    return pl.pallas_call(kernel, out_shape, grid=(8,), out_specs=ROWS)()


@pytest.mark.quick
@pytest.mark.parametrize("spec", [P("x"), P(("x", "y")), P("y", "x")])
def test_the_sharding_of_out_shape(mesh, spec):
    wanted = NamedSharding(mesh, spec)
    shape = jax.ShapeDtypeStruct((64, 128), np.float32, sharding=wanted)
    with jax.set_mesh(mesh):
        got = run_without_collectives(lambda: ones(shape))
        text = lowered_text(lambda: ones(shape), platform="tpu")
    np.testing.assert_array_equal(got, np.ones((64, 128)))
    assert got.sharding.is_equivalent_to(wanted, 2)
    assert f"-> tensor<{wanted.shard_shape((64, 128))[0]}x128xf32>" in text


@pytest.mark.quick
@pytest.mark.parametrize("mesh", ["explicit"], indirect=True)
def test_reduced_and_unreduced_operands(mesh):
    x = whole(64, 128)
    reduced = jax.device_put(x, P("x", None, reduced={"y"}))
    got = run_without_collectives(numbered_rows, reduced)
    np.testing.assert_array_equal(got, with_row_numbers(x))
    slope = jax.jit(jax.grad(lambda x: (numbered_rows(x) * 3).sum()))(reduced)
    assert slope.sharding.spec.unreduced == {"y"}
    np.testing.assert_array_equal(jax.sharding.reshard(slope, P()), np.full(x.shape, 3))
    with pytest.warns(RuntimeWarning, match=r"x_ref \(args\[0\]\) is unreduced along 'y'"):
        np.testing.assert_array_equal(numbered_rows(slope), with_row_numbers(0 * x + 3))


def test_a_symbolic_dimension_is_not_shared():
    mesh = jax.make_mesh((2,), ("x",), (AxisType.Explicit,), devices=jax.devices("cpu")[:2])
    shape = jax.export.symbolic_shape("16 * m, 128")
    x = jax.ShapeDtypeStruct(shape, np.float32, sharding=NamedSharding(mesh, P("x")))
    with pytest.warns(RuntimeWarning, match="its size is symbolic"):
        jax.export.export(jax.jit(lambda x: numbered_rows(x, False)), platforms=["tpu"])(x)


def test_check_sees_shardings_that_the_function_makes(mesh):
    x = whole(64, 128)
    columns = NamedSharding(mesh, P(None, "x"))
    if "x" in mesh.explicit_axes:
        functions = [lambda x: numbered_rows(jax.sharding.reshard(x, columns.spec))]
        if not mesh.auto_axes:
            held = jax.device_put(x, columns)
            functions.append(lambda _: numbered_rows(held))
    else:
        functions = [
            lambda x: numbered_rows(jax.lax.with_sharding_constraint(x, columns)),
            jax.jit(numbered_rows, in_shardings=columns),
        ]
    for fn in functions:
        (result,) = pl.check(fn, x, targets="tpu").results
        assert "dimension 1 of x_ref" in result.warning


def test_check_describes_the_chip_and_sees_its_branch(mesh):
    def fn(x):
        assert pltpu.get_tpu_info().generation == 6
        return jax.lax.platform_dependent(x, tpu=numbered_rows, default=lambda x: x)

    assert pl.check(fn, put(mesh, whole(64, 128)), targets="v6e").ok


def test_checked_mode_inside_a_shard_map_of_some_axes(mesh):
    options = dict(mesh=mesh, in_specs=P("x"), out_specs=P("x"), axis_names={"x"}, check_vma=False)
    fn = jax.shard_map(lambda x: numbered_rows(x[0], "checked")[None], **options)
    x = whole(2, 32, 128)
    np.testing.assert_array_equal(jax.jit(fn)(put(mesh, x, "x")), [*map(with_row_numbers, x)])


@pytest.mark.quick
def test_donated_operands_of_a_program_whose_shardings_are_all_given():
    mesh = jax.make_mesh((4,), ("x",), (AxisType.Auto,), devices=jax.devices("cpu"))
    rows, x = NamedSharding(mesh, P("x")), whole(64, 128)
    fn = jax.jit(numbered_rows, in_shardings=rows, out_shardings=rows, donate_argnums=0)
    given = put(mesh, x, "x")
    assert not COLLECTIVES.search(fn.lower(given).compile().as_text())
    np.testing.assert_array_equal(fn(given), with_row_numbers(x))
    assert given.is_deleted()


@pytest.mark.parametrize("mesh", ["auto", "mixed"], indirect=True)
def test_a_call_after_one_that_is_inside_a_shard_map(mesh):
    """The first call starts the trial lowering, from inside the `shard_map`'s scopes."""

    def fn(x, y):
        inner = jax.shard_map(
            numbered_rows,
            mesh=mesh,
            in_specs=P("x"),
            out_specs=P("x"),
            axis_names={"x"},
            check_vma=False,
        )
        return inner(x), numbered_rows(jnp.cumsum(y, axis=1))

    x = whole(64, 128)
    first, second = run_without_collectives(fn, put(mesh, x, ("x", "y")), put(mesh, x, "x"))
    np.testing.assert_array_equal(first, np.vstack([with_row_numbers(h) for h in np.split(x, 2)]))
    np.testing.assert_array_equal(second, with_row_numbers(np.cumsum(x, axis=1)))


@pytest.mark.quick
@pytest.mark.parametrize("interpret", [True, "checked", "mosaic", "triton"])
@pytest.mark.parametrize("is_set", [False, True])
def test_a_mesh_of_one_device(interpret, is_set):
    mesh, x = jax.make_mesh((1,), ("x",), (AxisType.Explicit,)), whole(32, 128)
    with jax.set_mesh(mesh) if is_set else contextlib.nullcontext():
        result = numbered_rows(put(mesh, x, "x"), interpret)
        slope = jax.vjp(numbered_rows, put(mesh, x, "x"))[1](result)[0]
    assert result.sharding.is_equivalent_to(NamedSharding(mesh, P("x")), 2)
    np.testing.assert_array_equal(result, numbered_rows(x))
    np.testing.assert_array_equal(slope, result)


@pytest.mark.quick
def test_a_call_in_a_program_that_has_a_symbolic_shape():
    mesh = jax.make_mesh((2,), ("x",), (AxisType.Auto,), devices=jax.devices("cpu")[:2])
    w, x = put(mesh, whole(32, 128), "x"), put(mesh, whole(3, 32))
    any_rows = jax.ShapeDtypeStruct(
        jax.export.symbolic_shape("n, 32"), x.dtype, sharding=x.sharding
    )
    exported = jax.export.export(jax.jit(lambda w, x: x @ numbered_rows(w)))(w, any_rows)
    np.testing.assert_array_equal(exported.call(w, x), whole(3, 32) @ numbered_rows(whole(32, 128)))
