"""Rules that see several ops: where they apply, where they must not, and how they fail."""

import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jaxlib.mlir.dialects import math
from numpy.testing import assert_allclose

import minipallas as pl
from minipallas import lowering
from tests.helpers import elementwise, every_mode, f32, stages_of

X, Y = np.random.default_rng(0).uniform(1, 2, (2, 8, 128)).astype(np.float32)
SQUARE = np.random.default_rng(1).uniform(1, 2, (128, 128)).astype(np.float32)


def marked(pattern, **options):
    """A rule whose work shows: it gives 7."""
    count = pattern.__code__.co_argcount
    seven = np.float32(7)
    replacement = [lambda a: seven, lambda a, b: seven, lambda a, b, c: seven][count - 1]
    return lowering.rewrite(pattern, replacement, **options)


def run(rule, fn, *args, mode=True):
    with lowering.override(rule):
        return elementwise(fn, interpret=mode)(*args)


@every_mode
def test_a_rewrite_sees_through_a_broadcast(mode):
    shapes = []

    def replacement(a, b):
        shapes.append((a.shape, b.shape))
        return 3 * a * lax.rsqrt(b)

    norm = lambda x: x / jnp.sqrt(jnp.mean(x * x, 1, keepdims=True))
    result = run(lowering.rewrite(lambda a, b: a / jnp.sqrt(b), replacement), norm, X, mode=mode)
    assert_allclose(result, 3 * norm(X), rtol=1e-5)
    assert set(shapes) == {((8, 128), (8, 1))}


@pytest.mark.parametrize(
    ("pattern", "kernel", "matches"),
    [
        (lambda a, b: a * jnp.exp(b), lambda x, y: jnp.exp(y) * x, True),
        (lambda a, b: a - jnp.exp(b), lambda x, y: jnp.exp(y) - x, False),
        (lambda a: a * jnp.exp(a), lambda x, y: x * jnp.exp(x), True),
        (lambda a: a * jnp.exp(a), lambda x, y: x * jnp.exp(y), False),
        (lambda a: jnp.exp(a) - 1, lambda x, y: jnp.exp(x) - 1, True),
        (lambda a: jnp.exp(a) - 1, lambda x, y: jnp.exp(x) - 2, False),
        (lambda a: a + 0.0, lambda x, y: x + -0.0, False),
        (lambda a: a**2, lambda x, y: x**3, False),
        (lambda a, b: a / jnp.sqrt(b), lambda x, y: x / jnp.sqrt(y.sum(0))[None], True),
        (lambda a, b: a / jnp.sqrt(b), lambda x, y: x / jnp.sqrt(y[0, 0]), True),
        (lambda a: a - a.mean(1, keepdims=True), lambda x, y: x - x.mean(1, keepdims=True), True),
        (lambda a: a - a.max(1, keepdims=True), lambda x, y: x - x.max(0, keepdims=True), False),
        (lambda a: a - a.max(1, keepdims=True), lambda x, y: x - x.max(1)[None], False),
        (lambda a: a * a, lambda x, y: (lambda v: v[:, None] * v[None])(x.sum(0)), False),
        (lambda a, b, c: a @ b + c, lambda x, y: x + x @ y, True),
        (lambda a, b, c: a @ b + c, lambda x, y: x + jnp.dot(x, y, precision="highest"), False),
        (lambda a: a.sum(-1, keepdims=True), lambda x, y: x.sum(-1, keepdims=True), True),
        (lambda m, a, b: jnp.where(m, a, b), lambda x, y: jnp.where(x > y, x, y), True),
        (lambda a, b: (a + b).sum(-1), lambda x, y: (x + y).sum(-1), True),
        (lambda a, b: (a + b).sum(-1), lambda x, y: (x + y[:, :1]).sum(-1), False),
        (lambda a, b: a.sum(-1) + b, lambda x, y: x.sum(-1) + y[0, 0], True),
        (lambda a, b: jnp.where(a > b, a, b), lambda x, y: jnp.where(x > y, x, y), True),
        (
            lambda a: jnp.sin(jnp.cos(a)),
            lambda x, y: lax.fori_loop(0, 2, lambda _, z: jnp.sin(jnp.cos(z)), x),
            True,
        ),
    ],
)
def test_what_matches(pattern, kernel, matches):
    result = run(marked(pattern), kernel, SQUARE, SQUARE.T)
    assert_allclose(result, 7 if matches else kernel(SQUARE, SQUARE.T), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("seed", range(6))
def test_true_rewrites_change_no_value(seed):
    rng = random.Random(seed)
    rules = [
        lowering.rewrite(lambda a, b: a / jnp.sqrt(b), lambda a, b: a * lax.rsqrt(b)),
        lowering.rewrite(lambda a: a * a, lambda a: a**2),
        lowering.rewrite(lambda a, b: a / b + a, lambda a, b: a * (1 + b**-1)),
    ]
    steps = [lambda a, b: a / jnp.sqrt(b), lambda a, b: a * b, lambda a, b: a / b + a]
    steps += [lambda a, b: jnp.broadcast_to(a, (16, 16)).mean(0), lambda a, b: a.T]
    steps += [lambda a, b: jnp.broadcast_to(a, (16, 16)).mean(1, keepdims=True)]
    plan = [(rng.choice(steps), rng.randrange(n), rng.randrange(n)) for n in range(1, 40)]

    def fn(x):
        values = [x]
        for step, a, b in plan:
            values.append(jnp.clip(step(values[a], values[b]), 0.25, 4))
        return sum(values)

    with lowering.override(*rules):
        assert_allclose(elementwise(fn)(SQUARE[:16, :16]), jax.jit(fn)(SQUARE[:16, :16]), rtol=1e-4)


def test_dtypes_targets_and_examples_choose_where_it_applies():
    fn, pattern = lambda x: jnp.sin(jnp.cos(x)), lambda a: jnp.sin(jnp.cos(a))
    assert run(marked(pattern, dtypes="bfloat16"), fn, X).max() < 1
    assert run(marked(pattern, target="tpu"), fn, X, mode="triton").max() < 1
    assert run(marked(pattern, target="tpu"), fn, X, mode="mosaic").min() == 7
    choice = marked(lambda c, a, b: lax.select(c, a, b), like=[X > 0, X, X])
    assert run(choice, lambda x, y: jnp.where(x > y, x, y), X, Y).min() == 7


@pytest.mark.parametrize("factor", [lambda y: y[0, 0], lambda y: y[:1], lambda y: y])
def test_inside_a_dot_an_argument_is_broadcast_as_its_example_is(factor):
    like = [SQUARE, np.float32(1), SQUARE]
    rule = lowering.rewrite(lambda a, s, b: (a * s) @ b, lambda a, s, b: -(a @ b) * s, like=like)
    fn = lambda x, y: (x * factor(y)) @ y
    sign = 1 if factor(SQUARE).ndim else -1
    assert_allclose(run(rule, fn, SQUARE, SQUARE.T), sign * fn(SQUARE, SQUARE.T), rtol=1e-4)


def halved_twice(a):
    return lax.fori_loop(0, 2, lambda _, z: z * 0.5, 4 * a)


@pytest.mark.parametrize(("width", "applies"), [(128, True), (1, False)])
@pytest.mark.parametrize(
    ("second", "total"),
    [
        (lambda b: b, lambda x: x.sum(-1)),
        (lambda b: jnp.cumsum(b, 0), lambda x: x.sum(-1)),
        (lambda b: b, lambda x: halved_twice(x).sum(-1)),
        (lambda b: b, lambda x: lax.fori_loop(0, 2, lambda *_: x.sum(-1), x[:, 0])),
    ],
)
def test_a_replacement_may_not_broadcast_into_a_sum(second, total, width, applies):
    pattern = lambda a, b: a.sum(-1) + second(b).sum(-1)
    rule = lowering.rewrite(pattern, lambda a, b: -total(a + second(b)))
    expected = pattern(X, Y[:, :width])
    assert_allclose(run(rule, pattern, X, Y[:, :width]), -expected if applies else expected, 1e-5)


def test_a_replacement_that_needs_its_examples_broadcast_applies_only_with_it():
    pattern = lambda a, b: a.sum(-1) + b.sum(-1)
    rule = lowering.rewrite(pattern, lambda a, b: -(a + b / 128).sum(-1), like=[X, Y[:, :1]])
    assert_allclose(run(rule, pattern, X, Y[:, :1]), -pattern(X, Y[:, :1]), rtol=1e-5)
    assert_allclose(run(rule, pattern, X, Y), pattern(X, Y), rtol=1e-5)


def test_a_replacement_may_broadcast_into_an_elementwise_loop():
    rule = lowering.rewrite(lambda a, b: a / b, lambda a, b: halved_twice(a * b))
    assert_allclose(run(rule, lambda x, y: x / y, X, Y[:, :1]), X * Y[:, :1], rtol=1e-5)


def test_what_was_known_of_a_changed_integer_is_forgotten():
    def kernel(x_ref, n_ref, o_ref):
        o_ref[...] = jnp.where(jnp.minimum(n_ref[...] & 3, 100) > 2, 1.0, 0) + x_ref[...]

    with lowering.override(lowering.rewrite(lambda a: a & 3, lambda a: a & 255)):
        call = pl.pallas_call(kernel, X)
        kernel_ir = stages_of(call, X, np.full(X.shape, 8, np.int32))["rewrite"]
    bounds = [op.result.facts.bounds for op in kernel_ir.body.walk() if op.name == "and"]
    assert bounds == [(0, 255)]


@pytest.mark.parametrize(
    "rules",
    [
        [(lambda a, b: a * b, lambda a, b: b * a)],
        [(jnp.exp, lambda a: jnp.exp(a / 2) * jnp.exp(a / 2 + 0))],
        [
            (lambda a: jnp.exp(a), lambda a: jnp.sin(a)),
            (lambda a: jnp.sin(a), lambda a: jnp.exp(a)),
        ],
    ],
)
@pytest.mark.parametrize("limit", [16, 200])
def test_a_cycle_is_an_error(rules, limit):
    made = [lowering.rewrite(*pair) for pair in rules]
    with lowering.override(*made, depth_limit=limit), pytest.raises(pl.RuleCycleError) as caught:
        elementwise(lambda x, y: jnp.exp(x) * y)(X, Y)
    assert "test_rewrites.py" in str(caught.value)


@pytest.mark.parametrize(
    ("pattern", "replacement", "words"),
    [
        (lambda a: jnp.exp(a), lambda a: a.astype(np.int32), "returned int32"),
        (lambda a: jnp.exp(a), lambda a: a[:3], r"returned float32\[3,128\]"),
        (lambda a: jnp.exp(a), lambda a: 1 / 0, "ZeroDivisionError"),
        (lambda a: a, lambda a: a, "has to compute"),
        (lambda a, b: jnp.exp(a), lambda a, b: b, "all of its arguments"),
        (lambda a: a[0, 0, 0], lambda a: a, "`like`"),
    ],
)
def test_a_faulty_rewrite(pattern, replacement, words):
    with pytest.raises(pl.RuleResultError, match=words):
        run(lowering.rewrite(pattern, replacement), jnp.exp, X)


def test_the_functions_must_agree():
    with pytest.raises(pl.ArgumentError, match="takes 1 arrays, the replacement takes 2"):
        lowering.rewrite(lambda a: -a, lambda a, b: a)


def lone_divisions(graph):
    for op in graph.ops:
        if op.name == "div" and len(graph.users(op.operands[1])) == 1:
            graph.replace(op, lambda a, b: 2 * a / b, *op.operands)


@every_mode
def test_a_pass_runs_once(mode):
    result = run(
        lowering.ir_pass(lone_divisions), lambda x, y: 1 / x + x / (y + 1), X, Y, mode=mode
    )
    assert_allclose(result, 1 / X + 2 * X / (Y + 1), rtol=1e-5)


def uses_a_later_value(graph):
    exp, sin = (op for op in graph.ops if op.name in ("exp", "sin"))
    graph.replace(exp, lambda a: a, sin.results[0])


@pytest.mark.parametrize(
    ("fn", "words"),
    [
        (uses_a_later_value, "does not exist where"),
        (lambda graph: graph.replace(graph.ops[-1], lambda: ()), "the place of 'store'"),
        (lambda graph: graph.opps, "AttributeError"),
    ],
)
def test_a_faulty_pass(fn, words):
    with pytest.raises(pl.RuleResultError, match=words):
        run(lowering.ir_pass(fn), lambda x: jnp.sin(jnp.exp(x)), X)


@pytest.mark.parametrize(
    "statement",
    [
        "op.name = 'cumprod'",
        "del op.location",
        "op.params['reverse'] = True",
        "op.params.update(reverse=True)",
        "op.params = {}",
        "op.operands[0] = op.results[0]",
        "op.operands[0].producer.operands = ()",
        "op.results[0].type = None",
        "graph.users(op.results[0])[0].params['masked'] = True",
        "loop.regions[0].ops.clear()",
        "table.params['value'][0] = 5",
    ],
)
def test_a_pass_cannot_change_an_op_in_place(statement):
    def meddle(graph):
        by_name = {op.name: op for op in graph.ops}
        table = next(op for op in graph.ops if op.name == "constant" and op.results[0].shape)
        names = dict(graph=graph, op=by_name["cumsum"], loop=by_name["for"], table=table)
        exec(statement, names)

    with pytest.raises(
        pl.RuleResultError, match=r"read-only\. To change an op, call graph.replace"
    ):
        run(lowering.ir_pass(meddle), lambda x: jnp.cumsum(halved_twice(x) + Y[0], 1), X)


def test_a_guard_cannot_change_an_op_in_place():
    def meddle(op, target):
        op.params["reverse"] = True

    with pytest.raises(
        pl.RuleResultError, match="a guard that raised.*does not support item assignment"
    ):
        run(lowering.expand("cumsum", lambda x: x, guard=meddle), lambda x: jnp.cumsum(x, 1), X)


def test_a_pass_can_compare_ops_and_pass_on_their_parameters():
    def reverse_sums(graph):
        (op,) = (op for op in graph.ops if op.name == "cumsum")
        assert op.results[0].producer is op and graph.users(op.operands[0]) == [op]
        graph.replace(op, lambda x: lax.cumsum(x, **op.params | {"reverse": True}), *op.operands)

    result = run(lowering.ir_pass(reverse_sums), lambda x: jnp.cumsum(x, 1), X)
    assert_allclose(result, lax.cumsum(X, 1, reverse=True), rtol=1e-5)


@pytest.mark.parametrize(("target", "mode"), [("tpu", "mosaic"), ("triton", "triton")])
def test_a_simulator_learns_an_op(target, mode, monkeypatch):
    monkeypatch.setattr("minipallas.lowering.simulated.MEANINGS", meanings := {})
    for module in ("interpreter", "taught"):
        monkeypatch.setattr(f"minipallas.lowering.simulation.{module}.MEANINGS", meanings)
    rule = lowering.native("is_finite", lambda context, op, x: math.isnormal(x), target)
    call = pl.pallas_call(
        lambda x, o: o.set(jnp.isfinite(x[...]) * 1.0), f32(8, 128), interpret=mode
    )
    with lowering.override(rule):
        with pytest.raises(pl.SimulatorGapError, match="lowering.simulate"):
            call(X)
        lowering.simulate("math.isnormal", lambda x: x > 1.5)
        assert_allclose(call(X), X > 1.5)
