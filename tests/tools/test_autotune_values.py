"""`autotune` tells a wrong candidate from the rounding of a right one."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import minipallas as pl
from tests.tools.test_autotune import doubled

X = np.random.default_rng(0).standard_normal((64, 128), np.float32)
tune = functools.partial(pl.autotune, file=False, progress=False)


@pytest.mark.parametrize(
    "spoil",
    [
        lambda y, wrong: jnp.where(np.arange(128) < 100, -y if wrong else y, -1e4),
        lambda y, wrong: jnp.where(np.arange(128) < 5, -y if wrong else y, y - 1e4),
        lambda y, wrong: y.at[0].multiply(500).at[-1].add(wrong * 0.5),
    ],
    ids=["beside a mask", "beside an added mask", "in a small row"],
)
def test_large_elements_hide_no_error(spoil):
    with pytest.raises(pl.ToolError, match="disagree"):
        tune(lambda x, rows: spoil(doubled(x, rows), rows == 8), {"rows": [8, 16]})(X)


def test_a_row_that_has_cancelled_is_no_disagreement():
    noisy = lambda x, rows: doubled(x, rows).at[0].set(rows * 1e-8)
    assert all(x.seconds for x in tune(noisy, {"rows": [8, 16]}).search(X))


def test_a_kernel_may_round_to_fewer_bits_than_its_operands_have():
    def rounded(x, scale):
        kernel = lambda x, o: o.set((x[...] * scale).astype(jnp.bfloat16).astype(o.dtype) / scale)
        return pl.pallas_call(kernel, x)(x)

    assert all(x.seconds for x in tune(rounded, {"scale": [3, 5]}, reference=lambda x: x).search(X))


def test_a_made_up_length_is_tried_at_its_largest():
    def up_to(x, length, most):
        return jnp.where(np.arange(128) < jnp.minimum(length, most), doubled(x, 8), 0)

    with pytest.raises(pl.ToolError, match="disagree"):
        jax.jit(tune(up_to, {"most": [127, 128]}))(X, 128)


@pytest.mark.parametrize("rows", [[24], [24, 48], [24, "many"]])
def test_no_grid_covers_the_result(rows):
    with pytest.raises(pl.ToolError, match="miss the last 16"):
        tune(doubled, {"rows": rows})(X)


def test_a_function_may_fill_in_what_its_grid_leaves():
    filled = lambda x, rows: doubled(x, rows).at[48:].set(2 * x[48:])
    assert_array_equal(tune(filled, {"rows": [24, 48]})(X), 2 * X)


def test_one_result_of_nans_does_not_stop_a_search():
    both = lambda x, rows: (doubled(x, rows), x * np.nan)
    assert_array_equal(tune(both, {"rows": [8, 16]})(X)[0], 2 * X)


def test_another_reference_judges_a_kept_result_again(tmp_path):
    for factor in (2, 3):
        reference = lambda x, rows: x * factor
        tuned = tune(doubled, {"factor": [2, 3]}, reference=reference, file=tmp_path / "kept.json")
        assert tuned.search(X, 8).best == {"factor": factor}


def test_a_weak_type_stays_weak():
    def scaled(x, scale, rows):
        return jax.lax.add(doubled(x * scale, rows), x)

    x = X.astype(jnp.bfloat16)
    assert_array_equal(jax.jit(tune(scaled, {"rows": [16, 32]}))(x, 0.5), 2 * x)


@pytest.mark.parametrize("wrap", [lambda fn: fn, jax.jit], ids=["given", "made up"])
def test_arguments_keep_their_explicit_sharding(wrap):
    def sharded(x, rows):
        specs = dict(in_specs=jax.P("x"), out_specs=jax.P("x"), check_vma=False)
        return jax.shard_map(functools.partial(doubled, rows=rows), **specs)(x)

    kinds, devices = (jax.sharding.AxisType.Explicit,), jax.devices("cpu")[:2]
    with jax.set_mesh(jax.make_mesh((2,), ("x",), kinds, devices=devices)):
        result = wrap(tune(sharded, {"rows": [8, 16]}))(jax.device_put(X, jax.P("x")))
    assert_array_equal(result, 2 * X)


@pytest.mark.parametrize("given", [X, jax.ShapeDtypeStruct(X.shape, X.dtype)], ids=["real", "type"])
def test_one_object_for_two_arguments_hides_no_mix_up(given):
    def product(a, b, rows):
        return doubled(a, rows) * (a if rows == 16 else b)

    ranking = tune(product, {"rows": [16, 8]}, reference=lambda a, b: 2 * a * b).search(
        given, given
    )
    assert [x.keywords for x in ranking if x.seconds] == [{"rows": 8}]
    with pytest.raises(pl.ToolError, match="disagree"):
        tune(product, {"rows": [16, 8]}).search(given, given)
