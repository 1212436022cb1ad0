"""A kernel whose blocks overhang has the derivatives of plain JAX on the arrays themselves.

Padding is filled with zeros, so each function here is singular at 0, or has a rule that gives
something for a cotangent of 0.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import minipallas as pl
from minipallas import tpu as pltpu
from minipallas import triton as plt
from minipallas.tools.check import launches_of
from tests.helpers import f32, sampled
from tests.transforms.reverse.programs import normal

ROWS, WIDTH = 20, 128
X, W = 1 + abs(normal(ROWS, WIDTH)), 1 + abs(normal(1, WIDTH)) / 2
BLOCK, WHOLE = pl.BlockSpec((8, WIDTH), lambda i: (i, 0)), pl.BlockSpec()


def with_rule(function, backward):
    """`backward` takes the cotangent, and then the function's arguments."""
    custom = jax.custom_vjp(function)
    custom.defvjp(lambda *xs: (function(*xs), xs), lambda xs, g: backward(g, *xs))
    return custom


def slope_in_a_loop(a):
    return lax.fori_loop(0, 2, lambda _, total: total + lax.rsqrt(a) / 4, jnp.zeros_like(a))


penalised = with_rule(lambda a: a, lambda g, a: (g + 0.1 * jnp.cos(a),))
root = with_rule(lambda a: jnp.sqrt(a), lambda g, a: (slope_in_a_loop(a) * g,))
scaled_log = with_rule(
    lambda x, w: jnp.log(x) * w,
    lambda g, x, w: (g * w / x, (g * jnp.log(x) + jnp.cos(x)).sum(0, keepdims=True)),
)
ignoring = with_rule(lambda a: a, lambda g, a: (jnp.ones_like(g),))


@jax.custom_jvp
def normalised(x, w):
    return x * lax.rsqrt((x * x).sum(1, keepdims=True)) * w


normalised.defjvp(lambda xs, ts: jax.jvp(normalised.fun, xs, ts))


def halves_swapped(x):
    return jnp.concatenate([x[:, 64:], x[:, :64]], 1)


# Each takes rows, the shared operand, and the number of each row.
FUNCTIONS = {
    "product": lambda x, w, _: jnp.log(x * w) * w,
    "dot": lambda x, w, _: jnp.dot(jnp.log(x), jnp.sin(w.T * w), precision="highest") / 50,
    "loop": lambda x, w, _: lax.fori_loop(0, 3, lambda _, s: jnp.sqrt(s * w) + s, x),
    "branch": lambda x, w, _: lax.cond(w[0, 0] > 0, lambda: jnp.log(x) * w, lambda: x),
    "slices": lambda x, w, _: halves_swapped(jnp.log(x) * w),
    "position": lambda x, w, row: x + w * lax.rsqrt((ROWS - row).astype(x.dtype)),
    "loop in a rule": lambda x, w, _: root(x * w),
    "penalty": lambda x, w, _: penalised(x + w),
    "penalty before the padding": lambda x, w, _: penalised(jnp.broadcast_to(w, x.shape)) * x,
    "sum in a rule": lambda x, w, _: scaled_log(x, w),
    "rule without a cotangent": lambda x, w, _: ignoring(x * w + w),
    "forward rule": lambda x, w, _: normalised(x, w),
}


def row_numbers(count, first=0):
    return first + lax.broadcasted_iota(np.int32, (count, WIDTH), 0)


def in_blocks(function, x, w, mode):
    def kernel(x_ref, w_ref, o_ref):
        o_ref[...] = function(x_ref[...], w_ref[...], row_numbers(8, 8 * pl.program_id(0)))

    return pl.pallas_call(
        kernel, x, grid=(3,), in_specs=[BLOCK, WHOLE], out_specs=BLOCK, interpret=mode
    )(x, w)


def through_scratch(function, x, w, mode):
    def kernel(x_ref, w_ref, o_ref, kept_ref):
        first = pl.program_id(0)

        @pl.when(pl.program_id(1) == 0)
        def _():
            kept_ref[...] = function(x_ref[...], w_ref[...], row_numbers(8, 8 * first))

        o_ref[...] = kept_ref[...]

    block = pl.BlockSpec((8, WIDTH), lambda i, k: (i, 0))
    scratch = [pltpu.VMEM((8, WIDTH), np.float32)]
    return pl.pallas_call(
        kernel,
        x,
        grid=(3, 2),
        in_specs=[block, WHOLE],
        out_specs=block,
        scratch_shapes=scratch,
        interpret=mode,
    )(x, w)


def with_masks(function, x, w, mode, other=None):
    def kernel(x_ref, w_ref, o_ref):
        first = 8 * pl.program_id(0)
        rows, part = row_numbers(8, first), (pl.ds(first, 8), slice(None))
        x = plt.load(x_ref.at[part], mask=rows < ROWS, other=other)
        plt.store(o_ref.at[part], function(x, w_ref[...], rows), mask=rows < ROWS)

    return pl.pallas_call(kernel, x, grid=(3,), interpret=mode)(x, w)


def behind_a_computed_mask(function, x, w, mode):
    """The padding is dropped by a mask that goes through scratch, so it is not known in advance."""

    def kernel(x_ref, w_ref, o_ref, kept_ref, rows_ref):
        rows_ref[...] = row_numbers(8, 8 * pl.program_id(0))
        rows = rows_ref[...]
        kept_ref[...] = function(x_ref[...], w_ref[...], jnp.minimum(rows, ROWS - 1))
        o_ref[...] = jnp.where(rows < ROWS, kept_ref[...], 0)

    scratch = [pltpu.VMEM((8, WIDTH), dtype) for dtype in (np.float32, np.int32)]
    return pl.pallas_call(
        kernel,
        f32(24, WIDTH),
        grid=(3,),
        in_specs=[BLOCK, WHOLE],
        out_specs=BLOCK,
        scratch_shapes=scratch,
        interpret=mode,
    )(x, w)[:ROWS]


CALLS = {
    "blocks": in_blocks,
    "scratch": through_scratch,
    "masks": with_masks,
    "masks with other": functools.partial(with_masks, other=0.0),
    "computed mask": behind_a_computed_mask,
}
# In the pair that is left out the rule takes no undefined value, so it acts as in plain JAX.
PAIRS = [
    (call, name)
    for call in CALLS
    for name in FUNCTIONS
    if (call, name) != ("computed mask", "penalty before the padding")
]


def gradient(function):
    return jax.grad(lambda x, w: jnp.sin(function(x, w)).sum(), (0, 1))


def forward_over_reverse(function):
    return lambda x, w: jax.jvp(gradient(function), (x, w), (w * x, w))[1]


def reverse_over_reverse(function):
    return jax.grad(
        lambda x, w: sum(jnp.sin(g / 20).sum() for g in gradient(function)(x, w)), (0, 1)
    )


def assert_same(derivative, call, plain, *args):
    found, wanted = (jax.jit(derivative(function))(*args) for function in (call, plain))
    for got, want in zip(found, wanted, strict=True):
        scale = np.abs(np.nan_to_num(want, posinf=0, neginf=0)).max()
        np.testing.assert_allclose(got, want, rtol=1e-3, atol=1e-4 * scale)


def check(derivative, call, name, mode=True, x=X):
    function = FUNCTIONS[name]
    kernel = functools.partial(CALLS[call], function, mode=mode)
    assert_same(derivative, kernel, lambda x, w: function(x, w, row_numbers(ROWS)), x, W)


@pytest.mark.parametrize(("call", "name"), sampled(PAIRS, 16))
def test_gradient(call, name):
    check(gradient, call, name)


@pytest.mark.parametrize(("call", "name"), sampled(PAIRS, 3))
@pytest.mark.parametrize("derivative", [forward_over_reverse, reverse_over_reverse])
def test_second_derivative(derivative, call, name):
    check(derivative, call, name)


@pytest.mark.parametrize(("call", "name"), sampled([x for x in PAIRS if "masks" not in x[0]], 2))
@pytest.mark.parametrize("mode", ["mosaic", "triton", "checked"])
def test_gradient_in_another_mode(mode, call, name):
    check(gradient, call, name, mode)


@pytest.mark.parametrize("call", CALLS)
def test_a_real_element_keeps_its_nan(call):
    def function(x, w, _):
        return jnp.sqrt(x) * x * w + jnp.where(x > 0, jnp.sqrt(x), 0)

    x = X.copy()
    x[[0, 19], 3] = 0
    kernel = functools.partial(CALLS[call], function, mode=True)
    assert np.isnan(gradient(kernel)(x, W)[0]).sum() == 2
    assert_same(gradient, kernel, lambda x, w: function(x, w, None), x, W)


@pytest.mark.parametrize(
    "function",
    [
        lambda a, b: jnp.linalg.solve(a, jnp.broadcast_to(b, a.shape)),
        lambda a, b: jnp.linalg.inv(a * b),
        lambda a, b: jnp.linalg.cholesky(a * b[0, 0]) @ b,
        lambda a, b: jnp.linalg.slogdet(a * b)[1][:, None, None] * a,
        lambda a, b: jnp.cumprod(jnp.sort(b / a), 2) / 1e3,
    ],
    ids=["solve", "inv", "cholesky", "slogdet", "sort"],
)
def test_a_batch_of_matrices(function):
    def kernel(a_ref, b_ref, o_ref):
        o_ref[...] = function(a_ref[...], b_ref[...])

    a, block = abs(normal(5, 4, 4)), pl.BlockSpec((2, 4, 4), lambda i: (i, 0, 0))
    a, b = a @ a.mT / 4 + np.eye(4, dtype=np.float32), 1 + np.eye(4, dtype=np.float32)
    call = pl.pallas_call(kernel, a, grid=(3,), in_specs=[block, WHOLE], out_specs=block)
    assert_same(gradient, call, function, a, b)


def test_an_index_from_padding_gives_a_table_nothing():
    def kernel(ids_ref, x_ref, table_ref, o_ref):
        o_ref[...] = table_ref[ids_ref[...], :] * jnp.log(x_ref[...])

    ids, specs = (
        np.arange(ROWS, dtype=np.int32) % 3,
        [pl.BlockSpec((8,), lambda i: (i,)), BLOCK, WHOLE],
    )
    call = pl.pallas_call(kernel, X, grid=(3,), in_specs=specs, out_specs=BLOCK)
    assert_same(gradient, functools.partial(call, ids), lambda x, t: t[ids] * jnp.log(x), X, X[:3])


@pytest.mark.parametrize("source", ["scratch", "output", "empty"])
def test_memory_that_nothing_has_written(source):
    def kernel(x_ref, w_ref, o_ref, kept_ref):
        ref = o_ref if source == "output" else kept_ref
        old = pl.empty((8, WIDTH), np.float32) if source == "empty" else ref[...]
        is_new = (pl.program_id(0) == 0) | (source == "empty")
        ref[...] = jnp.where(is_new, x_ref[...], jnp.log(old) * w_ref[...] + 2)
        o_ref[...] = ref[...]

    def plain(x, w):
        return x if source == "empty" else jnp.log(jnp.log(x) * w + 2) * w + 2

    call = pl.pallas_call(
        kernel, X[:8], grid=(3,), scratch_shapes=[pltpu.VMEM((8, WIDTH), np.float32)]
    )
    assert_same(gradient, call, plain, X[:8], W)


def test_columns_that_are_masked_twice():
    def function(x, w, is_real):
        return jnp.where(is_real, w[0, 0] * jnp.log(jnp.where(is_real, x, 0)), 0).sum(
            1, keepdims=True
        )

    def kernel(x_ref, w_ref, o_ref):
        is_real = lax.broadcasted_iota(np.int32, (8, WIDTH), 1) < 100
        o_ref[...] = function(x_ref[...], w_ref[...], is_real) / 100

    out = pl.BlockSpec((8, 1), lambda i: (i, 0))
    call = pl.pallas_call(kernel, f32(ROWS, 1), grid=(3,), in_specs=[BLOCK, WHOLE], out_specs=out)
    assert_same(gradient, call, lambda x, w: function(x, w, True) / 100, X[:, :100], W)


def test_rows_of_padding_need_no_shadow():
    def backward(call):
        kernel = functools.partial(call, FUNCTIONS["loop"], mode=True)
        return launches_of(gradient(kernel), [X, W], {})[-1]

    for call in (in_blocks, through_scratch, with_masks):
        assert "lenient_gate" not in backward(call).primitive_names
    assert "lenient_gate" in backward(behind_a_computed_mask).primitive_names


def test_a_square_mask_that_is_transposed():
    def kernel(x_ref, mask_ref, _, o_ref):
        plt.store(o_ref, jnp.sin(x_ref[...]).T, mask=mask_ref[...] > 0)

    x, mask = X[:8, :8], np.tril(np.ones((8, 8), np.int32))
    call = pl.pallas_call(kernel, x, input_output_aliases={2: 0})
    assert_same(
        gradient, lambda x, y: call(x, mask, y), lambda x, y: jnp.where(mask, jnp.sin(x).T, y), x, x
    )


@pytest.mark.parametrize("how", ["mask", "smaller result"])
def test_a_rule_sees_real_data_that_is_left_out_of_the_result(how):
    clipped = with_rule(
        lambda a: a, lambda g, a: (g / jnp.linalg.norm(a, axis=1, keepdims=True) + a / 9,)
    )

    def kernel(x_ref, w_ref, o_ref):
        is_kept = lax.broadcasted_iota(np.int32, (8, WIDTH), 1) < 64
        plt.store(o_ref, clipped(x_ref[...] * w_ref[...]), mask=is_kept if how == "mask" else None)

    shape = f32(ROWS, WIDTH if how == "mask" else 64)
    call = pl.pallas_call(kernel, shape, grid=(3,), in_specs=[BLOCK, WHOLE], out_specs=BLOCK)
    assert_same(
        gradient, lambda x, w: call(x, w)[:, :64], lambda x, w: clipped(x * w)[:, :64], X, W
    )


def test_a_real_infinity_stays_beside_what_may_be_undefined():
    def function(x, bias):
        y = lax.reduce_window(x, 0.0, lax.add, (2, 1), (1, 1), [(1, 0), (0, 0)])
        return jax.nn.softmax(jnp.minimum(y, jnp.inf) + bias) * 50

    def kernel(x_ref, bias_ref, o_ref):
        o_ref[...] = function(x_ref[...], bias_ref[...])

    call = pl.pallas_call(kernel, X, grid=(3,), in_specs=[BLOCK, WHOLE], out_specs=BLOCK)
    plain = lambda x, bias: jnp.concatenate([function(x[n : n + 8], bias) for n in (0, 8, 16)])
    bias = np.where(np.arange(WIDTH) % 2, W, -np.inf).astype(np.float32)
    assert_same(lambda f: jax.grad(lambda *xs: (f(*xs) * X).sum(), (0, 1)), call, plain, X, bias)
