"""Each op has plain JAX's value in native code, for edge values and for rows with tails."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import minipallas as pl
from minipallas.core.dtypes import COMMON_DTYPES
from minipallas.cpu.native import machines
from minipallas.cpu.native.compiler import compile_ir
from minipallas.cpu.native.target import native_target
from minipallas.lowering.pipeline import Pipeline
from minipallas.lowering.table import TABLE
from minipallas.tools.check.verdicts import launches_of
from minipallas.tools.workbench import probes
from tests.differential.values import assert_same, edge_values, kind_of, strictly
from tests.helpers import sampled

native_target()  # This loads the rules.
OPS = sorted({rule.op for rule in TABLE if rule.target == "native" and probes.probes_of(rule.op)})
SHAPES = [(3, 130), (2, 3, 5), (17,), (40, 24), ()]
# Their results round, so they get values that every order of a sum gives alike.
ORDER_MATTERS = ("reduce_sum", "reduce_prod", "cumsum", "cumprod", "dot_general")
ROUNDS = (*ORDER_MATTERS, "exp", "exp2", "log", "sin", "cos", "pow", "div", "sqrt", "tanh")


def natively(fn, *args):
    call = probes.as_kernel(fn)
    (result,) = pl.check(call, *args, targets="cpu").results
    assert result.path.startswith("native code")
    return call(*args)


@pytest.mark.parametrize(
    ("op", "dtype"), sampled(list(itertools.product(OPS, map(str, COMMON_DTYPES))), 14)
)
def test_an_op(op, dtype, machine):
    dtype = jnp.dtype(dtype)
    with jax.enable_x64(dtype.itemsize == 8):
        for seed, (probe, shape) in enumerate(itertools.product(probes.probes_of(op), SHAPES)):
            if not probes.uses(probe, op, dtype, shape):
                continue
            is_rough = op in ORDER_MATTERS and kind_of(dtype) == "f"
            args = [edge_values(dtype, shape, seed + 10 * n, is_rough) for n in range(probe.arity)]
            if is_rough:
                args = [
                    np.asarray(np.clip(x.astype(np.float32), -1, 1)).astype(dtype) for x in args
                ]
            reference = probe.fn
            if is_rough and dtype.itemsize < 4 and (op, dtype.itemsize) != ("reduce_prod", 1):
                made = jax.eval_shape(probe.fn, *args).dtype
                reference = lambda *xs: probe.fn(*(x.astype(np.float32) for x in xs)).astype(made)
            try:
                expected = jax.tree.leaves(strictly(reference)(*args))
            except jax.errors.JaxRuntimeError:  # XLA lacks some ops on 4-bit integers.
                continue
            for got, want in zip(natively(probe.fn, *args), expected, strict=True):
                assert_same(got, want, op in ROUNDS, f"{probe.source} of the shape {shape}")


@pytest.mark.parametrize("source", ["float32", "float64", "int32", "uint64", "bfloat16", "float16"])
def test_conversions(source, machine):
    with jax.enable_x64():
        x = edge_values(jnp.dtype(source), (300,))

        def fn(x):
            return [x.astype(dtype) for dtype in COMMON_DTYPES]

        for got, want in zip(natively(fn, x), strictly(fn)(x)):
            assert_same(got, want, message=f"to {want.dtype}")


@pytest.mark.parametrize(
    ("name", "low", "high"),
    [
        *[("exp", -87, 88.7), ("exp", -1, 1), ("exp2", -126, 127.99)],
        *[("log", 0.5, 2), ("log", 1e-37, 1e-30), ("log", 1, 3e38)],
        *[(name, -limit, limit) for name in ("sin", "cos") for limit in (7, 1e4, 1.6e7, 1e30)],
        *[("tanh", -10, 10), ("tanh", -0.01, 0.01)],
    ],
)
def test_functions_are_accurate_to_the_last_bits(name, low, high, machine):
    x = np.random.default_rng(0).uniform(low, high, 200_000).astype(np.float32)
    (got,) = natively(getattr(lax, name), x)
    exact = getattr(np, name)(x.astype(np.float64))
    error = abs(np.asarray(got) - exact) / np.spacing(abs(exact).astype(np.float32))
    assert error.max() < (6 if name == "tanh" else 2)


def test_functions_saturate(machine):
    x = np.float32([-np.inf, -1e30, -104, -11, 11, 89, 1e30, np.inf, np.nan] * 4)
    for fn in (lax.tanh, lambda x: lax.exp(x * 10), lambda x: lax.exp2(x * 20)):
        np.testing.assert_array_equal(natively(fn, x)[0], fn(x))


def test_random_bits(machine):
    def fn(seed):
        return jax.random.bits(jax.random.key(seed), (5, 70))

    np.testing.assert_array_equal(natively(fn, np.int32(7))[0], fn(7))


MOVES = [
    "x.reshape(-1, 8)[::3].T",
    "jnp.tile(x[:, :16], (2, 3)) + 1",
    "jnp.transpose(x.reshape(4, 10, 24), (2, 0, 1)) * 2",
    "(x + 1).T.reshape(-1)[5:]",
    "lax.pad(x, x[0, 0], ((2, -3, 1), (-1, 4, 2)))",
    "jnp.concatenate([x[:3].T, x.T[::-1], x[:1].T], 1)",
    "x - x.max(0) - x.sum(1, keepdims=True) + x.reshape(5, 8, 24).min((0, 2))[0]",
    "lax.fori_loop(0, 5, lambda i, c: (c[1].at[i].set(c[0][0]), c[0][::-1] + c[1]), (x, x))",
    "lax.while_loop(lambda c: c.at[0, 0].set(9).sum() < 900, lambda c: c + 1, abs(x) // 7)",
    "lax.switch(x[0, 0].astype(int) % 3, [jnp.negative, jnp.flip, lambda x: x], x)",
    "jnp.take_along_axis(x, abs(x).astype(int), 1) + x[abs(x[:, 0]).astype(int)]",
]


@pytest.mark.parametrize(
    ("source", "dtype"),
    [*((x, "float32") for x in MOVES), *sampled([(x, "int16") for x in MOVES], 4)],
)
def test_fused_chains(source, dtype, machine):
    x, fn = (
        np.random.default_rng(1).integers(-7, 8, (40, 24)).astype(dtype),
        probes.Probe.of(source).fn,
    )
    for got, want in zip(natively(fn, x), jax.tree.leaves(jax.jit(fn)(x)), strict=True):
        assert_same(got, want)


@pytest.mark.parametrize("seed", range(24))
def test_generated_dots(seed, machine):
    rng = np.random.default_rng(seed)
    dtype, result = [
        *[("float32", None), ("bfloat16", "float32"), ("bfloat16", None), ("int8", "int32")],
        *[("float16", "float32"), ("float64", None), ("int32", None), ("uint8", "int32")],
    ][seed % 8]
    b, m, n = rng.choice([1, 3]), rng.choice([1, 7, 40]), rng.choice([1, 5, 64, 83])
    k = rng.choice([1, 6, 33, 64, 1100])
    orders = ["".join(rng.permutation(list(axes))) for axes in ("bmk", "bkn")]
    sizes = dict(b=b, m=m, k=k, n=n)
    lhs, rhs = (rng.integers(-3, 4, [sizes[a] for a in x]).astype(jnp.dtype(dtype)) for x in orders)
    spec, scale = f"{orders[0]},{orders[1]}->bmn", int(rng.integers(1, 3))

    def fn(lhs, rhs):
        return jnp.einsum(
            spec, lhs, rhs if scale == 1 else rhs + rhs, preferred_element_type=result
        )

    with jax.enable_x64(dtype == "float64"):
        (got,) = natively(fn, lhs, rhs)
    exact = np.einsum(
        spec, lhs.astype(np.int64), (rhs + rhs if scale > 1 else rhs).astype(np.int64)
    )
    np.testing.assert_array_equal(got, exact.astype(got.dtype))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int8"])
def test_code_for_neon_compiles(dtype):
    def fn(x):
        scores = jnp.dot(x, x.T, preferred_element_type=np.int32 if dtype == "int8" else np.float32)
        return jax.nn.softmax(jnp.sin(scores.astype(np.float32)))[:, ::2].cumsum(1)

    (launch,) = launches_of(probes.as_kernel(fn), [jax.ShapeDtypeStruct((37, 50), dtype)])
    target = native_target(machines.NEON)
    image = compile_ir(target.emit(Pipeline(launch, target).run()), machines.NEON)
    assert int.from_bytes(image[18:20], "little") == 183  # The ELF header's number for AArch64.
