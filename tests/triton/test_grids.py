"""Grids of any rank and size, and the kernels that need a grid to run in order."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from numpy.testing import assert_array_equal

import minipallas as pl
from minipallas import tpu as pltpu
from minipallas import triton as plt
from minipallas.core import errors
from tests.helpers import like
from tests.triton.harness import lower_for, on_values, payload_for


def numbering(grid, **options):
    def kernel(out):
        out[...] = sum(pl.program_id(axis) * 10**axis for axis in range(len(grid)))

    spec = pl.BlockSpec((None,) * len(grid), lambda *ids: ids)
    shape = jax.ShapeDtypeStruct(grid, np.int32)
    return pl.pallas_call(kernel, shape, grid=grid, out_specs=spec, **options)


def test_five_axes(run):
    grid = (2, 3, 1, 4, 5)
    expected = sum(ids * 10**axis for axis, ids in enumerate(np.indices(grid)))
    assert_array_equal(run(lambda interpret: numbering(grid, interpret=interpret)), expected)


@pytest.mark.parametrize(
    ("grid", "launched"),
    [
        ((2, 3, 4), (2, 3, 4)),
        ((2, 3, 4, 5), (6, 4, 5)),
        ((2, 65535), (2, 65535, 1)),
        ((2, 65536), (131072, 1, 1)),
        ((3, 5, 70000), (210000, 5, 1)),
    ],
)
def test_launches_are_within_cudas_limits(grid, launched):
    assert payload_for("sm90", numbering(grid)).grid == launched


def test_a_grid_too_large_to_fold_is_refused():
    with pytest.raises(errors.UnsupportedKernelError, match="4900000000 programs"):
        lower_for("sm90", numbering((70000, 70000)))


def test_named_axes_under_vmap(run):
    def kernel(x, out):
        out[...] = x[...] * lax.axis_size("rows") + lax.axis_index("rows")

    def build(interpret):
        spec = pl.BlockSpec((None, 5), lambda i: (i, 0))
        options = dict(grid=(("rows", 3),), in_specs=[spec], out_specs=spec, interpret=interpret)
        return jax.vmap(pl.pallas_call(kernel, like(x[:, 0]), **options), 1, 1)

    x = np.arange(30, dtype=np.int32).reshape(3, 2, 5)
    assert_array_equal(run(build, x), x * 3 + np.arange(3)[:, None, None])


def test_a_dynamic_grid_with_scalar_prefetch(run):
    def kernel(order, x, _, out):
        out[...] = x[...] + pl.num_programs(1)

    def build(interpret):
        def call(count, order, x):
            spec = pltpu.PrefetchScalarGridSpec(
                num_scalar_prefetch=1,
                grid=(2, count),
                in_specs=[pl.BlockSpec((1, 3), lambda j, i, order: (order[i], j)), pl.BlockSpec()],
                out_specs=pl.BlockSpec((1, 3), lambda j, i, order: (i, j)),
            )
            options = dict(grid_spec=spec, input_output_aliases={2: 0}, interpret=interpret)
            return pl.pallas_call(kernel, like(x), **options)(order, x, jnp.zeros_like(x))

        return call

    x, order = np.arange(24, dtype=np.int32).reshape(4, 6), np.array([2, 0, 3, 1], np.int32)
    assert_array_equal(run(build, np.int32(3), order, x), [*(x[order[:3]] + 3), [0] * 6])


def test_compiler_params_reach_the_call():
    call = numbering((2,), compiler_params=plt.CompilerParams(num_warps=8, num_stages=2))
    payload = payload_for("sm90", call)
    assert (payload.num_warps, payload.num_stages) == (8, 2)
    assert payload_for("rocm", numbering((2,))).num_stages == 1
    with pytest.raises(errors.ArgumentError, match="num_warps must be a power of two"):
        plt.CompilerParams(num_warps=3)


def test_a_very_large_value_gets_more_warps():
    x = np.ones((512, 512), np.float32)
    assert payload_for("sm90", on_values(jnp.exp), x).num_warps == 32
    assert payload_for("sm90", on_values(jnp.exp), x[:64]).num_warps == 4


@pytest.mark.parametrize("params, warps", [(pltpu.CompilerParams(), 32), (None, 8)])
def test_a_long_ported_kernel_gets_more_warps(params, warps):
    def kernel(x_ref, o_ref):
        x = x_ref[...]
        for _ in range(50):
            x = x * x + 1
        o_ref[...] = x

    x = np.ones((256, 256), np.float32)
    call = pl.pallas_call(kernel, x, compiler_params=params)
    assert payload_for("sm90", call, x).num_warps == warps


X = np.arange(64, dtype=np.float32).reshape(4, 16)


def over_rows(kernel, out_index=lambda i: (0, 0), **options):
    """Four programs, each with one row of `X`, and by default all with the same output block."""
    in_spec, out_spec = pl.BlockSpec((1, 16), lambda i: (i, 0)), pl.BlockSpec((1, 16), out_index)
    shape = like(X[: out_index(3)[0] + 1])
    return pl.pallas_call(
        kernel, shape, grid=(4,), in_specs=[in_spec], out_specs=out_spec, **options
    )


def accumulates(x, out):
    @pl.when(pl.program_id(0) == 0)
    def _():
        out[...] = jnp.zeros(out.shape)

    out[...] += x[...]


def accumulates_after_the_first_step(x, out):
    pl.when(pl.program_id(0) == 0)(lambda: out.set(x[...]))
    pl.when(pl.program_id(0) > 0)(lambda: out.set(out[...] + x[...]))


def overwrites(x, out):
    out[...] = x[...]


@pytest.mark.parametrize(
    ("kernel", "expected"),
    [(accumulates, X.sum(0)), (accumulates_after_the_first_step, X.sum(0)), (overwrites, X[3])],
)
def test_an_output_carried_across_steps(run, kernel, expected):
    result = run(lambda interpret: over_rows(kernel, interpret=interpret), X)
    assert_array_equal(result[0], expected)


def test_a_block_shared_by_some_steps(run):
    def kernel(x, out):
        out[...] = jnp.where(pl.program_id(0) % 2 == 0, 0, out[...]) + x[...]

    result = run(lambda interpret: over_rows(kernel, lambda i: (i // 2, 0), interpret=interpret), X)
    assert_array_equal(result, X[::2] + X[1::2])


def test_scratch_carried_across_steps(run):
    def kernel(x, out, total):
        accumulates(x, total)
        pl.when(pl.program_id(0) == 3)(lambda: out.set(total[...]))

    options = {"scratch_shapes": [like(X[:1])], "compiler_params": plt.CompilerParams()}
    result = run(lambda interpret: over_rows(kernel, interpret=interpret, **options), X)
    assert_array_equal(result[0], X.sum(0))


def test_one_program_may_write_a_shared_block(run):
    def kernel(x, out):
        pl.when(pl.program_id(0) > 2)(lambda: out.set(x[...]))

    assert_array_equal(run(lambda interpret: over_rows(kernel, interpret=interpret), X), X[3:])


def test_programs_may_all_make_the_same_stores_over_each_other(run):
    def kernel(x, out):
        out[...] = x[...]
        out[3:9] = jnp.zeros(6, out.dtype)

    x = np.arange(1, 65, dtype=np.int32)
    result = run(lambda interpret: pl.pallas_call(kernel, x, grid=4, interpret=interpret), x)
    assert_array_equal(result, np.where((x > 3) & (x <= 9), 0, x))


@pytest.mark.parametrize("mode", ["triton", pytest.param("ptx", marks=pytest.mark.compilers)])
def test_programs_race_if_their_last_stores_differ(mode):
    def kernel(rows, out):
        row = rows[pl.program_id(0)]
        out[row] = jnp.zeros(64, out.dtype)
        out[row, 3:9] = jnp.full(6, pl.program_id(0))

    shape, params = jax.ShapeDtypeStruct((1, 64), np.int32), plt.CompilerParams()
    call = pl.pallas_call(kernel, shape, grid=2, compiler_params=params, interpret=mode)
    with pytest.raises((pl.RaceError, pl.UndefinedBehaviorError), match="race"):
        call(np.zeros(2, np.int32))
