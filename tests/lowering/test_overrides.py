"""Users' rules: where they apply, for how long, and how their faults are reported."""

import concurrent.futures
import functools
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jaxlib.mlir.dialects import arith
from numpy.testing import assert_allclose, assert_array_equal

import minipallas as pl
from minipallas.core import compat
from minipallas.lowering import expand, native, override, reject, widen
from tests.helpers import elementwise, every_mode, lowered_text, ramp

X = ramp(8, 128) / 1024


def constant_rule(value, **options):
    return expand(lax.sin_p, lambda x: jnp.full_like(x, value), **options)


def sin_from_cos(x):
    return lax.cos(x - np.float32(np.pi / 2))


def cos_from_sin(x):
    return lax.sin(x + np.float32(np.pi / 2))


@pytest.mark.quick
@every_mode
def test_rules_nest_and_end_even_for_a_compiled_function(mode):
    sin = jax.jit(elementwise(jnp.sin, interpret=mode))
    assert_allclose(sin(X), np.sin(X), atol=1e-6)
    with override(constant_rule(1)):
        assert_array_equal(sin(X), 1)
        with override(constant_rule(2)):
            assert_array_equal(sin(X), 2)
        assert_array_equal(sin(X), 1)
    assert_allclose(sin(X), np.sin(X), atol=1e-6)


def test_each_thread_has_its_own_rules():
    sin, barrier = jax.jit(elementwise(jnp.sin)), threading.Barrier(3)

    def run(value):
        with override(*[constant_rule(value)] * bool(value)):
            barrier.wait(60)
            return float(sin(X)[0, 0])

    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        assert list(pool.map(run, range(3))) == [0, 1, 2]


def test_a_rule_keeps_to_its_target_dtypes_and_guard():
    def corner(mode, x=X):
        return float(elementwise(jnp.sin, interpret=mode)(x)[0, 0])

    with override(constant_rule(1, target="triton", dtypes=[jnp.float32])):
        assert [corner(mode) for mode in (True, "mosaic", "triton")] == [0, 0, 1]
        assert corner("triton", X.astype(np.float16)) == 1  # It is widened to float32.
    with override(constant_rule(1, dtypes="bfloat16")):
        assert (corner(True), corner(True, X.astype(jnp.bfloat16))) == (0, 1)
    with override(constant_rule(1, guard=lambda op, _: None if op.result.size > 8 else "small")):
        assert (corner(True), corner(True, X[:1, :8])) == (1, 0)


@every_mode
def test_a_users_primitive_with_parameters(mode):
    scale_p = compat.Primitive("scale")
    scale_p.def_abstract_eval(lambda x, *, factor, unused: x)
    call = elementwise(functools.partial(scale_p.bind, factor=3, unused=()), interpret=mode)
    with pytest.raises(pl.UnsupportedOpError, match=r"(?s)scale float32.*lowering.expand"):
        call(X)
    with override(expand(scale_p, lambda x, *, factor: x * factor)):
        assert_array_equal(call(X), X * 3)


@pytest.mark.parametrize("target", ["mosaic", "triton"])
def test_a_native_rule_emits_mlir(target):
    rule = native("add", lambda context, op, x, y: arith.subf(x, y), target, "float32")
    with override(rule):
        assert_array_equal(elementwise(jnp.add, interpret=target)(X, 3 * X), -2 * X)


def test_widen_keeps_the_wrap_around():
    x = np.int8([100, -100, 7])
    with override(widen("mul", dtypes="int8", to=jnp.int16)):
        call = elementwise(lambda x: x * x)
        assert "xi16" in lowered_text(call, x, platform="cpu")
        assert_array_equal(call(x), x * x)


def test_reject():
    with (
        override(reject(lax.sin_p, "it is too slow", "Use a table.", target="tpu")),
        pytest.raises(pl.UnsupportedOpError, match=r"(?s)sin float32: it is too slow.*Use a table"),
    ):
        lowered_text(elementwise(jnp.sin), X, platform="tpu")


@pytest.mark.parametrize("name", ["tpu", "triton"])
def test_a_derived_target_falls_back_on_shared_expansions(name):
    target = pl.get_target(name)
    without = target.with_matrix(target.matrix.removing("tanh"))
    call = elementwise(jnp.tanh, interpret=target.name)
    assert pl.check(call, X, targets=without)
    with override(without):
        assert_allclose(call(X), np.tanh(X), atol=1e-6)
    bare = target.with_matrix(target.matrix.removing("add"))
    assert "add" in str(pl.check(elementwise(jnp.add), X, X, targets=bare).problems[0])


@pytest.mark.quick
def test_a_cycle_shows_each_rule_with_its_line():
    rules = expand(lax.sin_p, sin_from_cos), expand(lax.cos_p, cos_from_sin)
    with override(*rules), pytest.raises(pl.RuleCycleError) as caught:
        elementwise(jnp.sin)(X)
    for fn in (sin_from_cos, cos_from_sin):
        place = f"tests/lowering/test_overrides.py:{fn.__code__.co_firstlineno})"
        assert any(fn.__name__ in x and x.endswith(place) for x in str(caught.value).splitlines())


@pytest.mark.parametrize(("limit", "shown"), [(None, 16), (3, 3), (1000, 1000)])
def test_a_runaway_chain_stops_at_the_depth_limit(limit, shown):
    rule = expand("integer_pow", lambda x, *, y: lax.integer_pow(x, y + 1) / x)
    with override(rule, depth_limit=limit), pytest.raises(pl.RuleDepthError) as caught:
        elementwise(lambda x: x**3)(X)
    assert caught.value.limit == shown
    assert "test_overrides.py" in caught.value.chain
    assert len(str(caught.value).splitlines()) < 20


def test_a_long_chain_ends_if_the_limit_allows():
    rule = expand("integer_pow", lambda x, *, y: x if y == 1 else x * lax.integer_pow(x, y - 1))
    with override(rule, depth_limit=40):
        assert_allclose(elementwise(lambda x: x**30)(X + 0.5), (X + 0.5) ** 30, rtol=1e-5)


@pytest.mark.parametrize(
    ("fn", "words"),
    [
        (lambda x: x[0], r"returned float32\[128\] instead of float32\[8,128\]"),
        (lambda x: x.astype(jnp.int32), r"returned int32\[8,128\]"),
        (lambda x: None, "returned nothing"),
        (lambda x, y: x, "raised TypeError"),
    ],
)
def test_a_rule_with_the_wrong_result(fn, words):
    with override(expand("sin", fn)), pytest.raises(pl.RuleResultError, match=words):
        elementwise(jnp.sin)(X)


@pytest.mark.parametrize("target", [True, "mosaic", "triton"])
@pytest.mark.parametrize(
    "emit", [lambda context, op, x, y: (), lambda context, op, x, y: 1 / 0], ids=["none", "raises"]
)
def test_a_native_rule_that_fails(target, emit):
    rule = native("add", emit, "cpu" if target is True else target)
    with override(rule), pytest.raises(pl.RuleResultError, match="test_overrides.py"):
        elementwise(jnp.add, interpret=target)(X, X)


@pytest.mark.parametrize("target", ["mosaic", "triton"])
def test_a_native_rule_with_the_wrong_type(target):
    rule = native("add", lambda context, op, x, y: arith.cmpf(1, x, y), target, "float32")
    with override(rule), pytest.raises(pl.RuleResultError, match="i1"):
        elementwise(jnp.add, interpret=target)(X, X)


@pytest.mark.parametrize(
    "make",
    [
        lambda: expand(jnp.sin, sin_from_cos),
        lambda: expand("sin", None),
        lambda: expand("sin", sin_from_cos, target="fpga"),
        lambda: expand("sin", sin_from_cos, dtypes="float33"),
        lambda: native("sin", sin_from_cos, None),
        lambda: override(sin_from_cos).__enter__(),
        lambda: override(depth_limit=-1).__enter__(),
    ],
)
def test_bad_arguments(make):
    with pytest.raises(pl.ArgumentError):
        make()
