"""Odd values of every parameter: each target gives plain JAX's result, or a listed refusal."""

import inspect
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import minipallas as pl
from minipallas import tpu as pltpu
from minipallas.tools.workbench.probes import as_kernel
from tests.helpers import sampled

MODES = [True, "mosaic", "triton"]
Preset = lax.DotAlgorithmPreset

_rng = np.random.default_rng(0)
NAMES = {
    "x": (_rng.permutation(96).reshape(8, 12) / 4 - 11.5).astype(np.float32),
    "y": _rng.uniform(-6, 6, (8, 12)).astype(np.float32),
    "n": _rng.integers(-100, 100, (8, 12)).astype(np.int32),
    "big": _rng.integers(-(2**31), 2**31, (8, 12)).astype(np.int32),
    "i": np.array([3, -1, 11, 0, 3, -20, 7, 8], np.int32),
    "wide": _rng.permutation(2048).reshape(2, 1024).astype(np.float32),
}
SCOPE = {
    **{"jax": jax, "jnp": jnp, "lax": lax, "np": np, "pltpu": pltpu, "Preset": Preset},
    **{"f32": jnp.float32, "bf16": jnp.bfloat16, "f16": jnp.float16},
    **{"i32": jnp.int32, "i16": jnp.int16, "i8": jnp.int8, "u8": jnp.uint8},
}


def helper(fn):
    SCOPE[fn.__name__] = fn
    return fn


@helper
def scan(rows, **options):
    return lax.scan(lambda c, row: (c * 3 + row, (c - row, row)), rows[0], rows, **options)


@helper
def counting_scan(rows, **options):
    return lax.scan(lambda k, row: (k + 1, row * k), jnp.int32(5), rows, **options)


@helper
def scan_over_a_ref(rows, **options):
    def step(total, row_ref):
        row_ref[...] += total
        return row_ref[...], None

    ref = jax.new_ref(rows)
    return lax.scan(step, rows[0], ref, **options)[0], ref[...]


@helper
def updated_ref(x, **options):
    ref = jax.new_ref(x, **options)
    ref[2] += x[3]
    return jax.freeze(ref)


@helper
def windows(x, starts, **options):
    numbers = lax.GatherDimensionNumbers((0, 2), (), (1,))
    return lax.gather(x, starts[:, None], numbers, (3, 5), **options)


@helper
def key(n):
    return jax.random.fold_in(jax.random.key(7), n[0, 0])


# Each gives exactly what plain JAX does.
EXACT = """
    lax.mul(x, y, out_dtype=i32)
    lax.mul(x, y, out_dtype=i8)
    lax.mul(x, y, out_dtype=f16)
    lax.mul(big, n, out_dtype=f32)
    lax.mul(big, n, out_dtype=bf16)
    lax.mul(big, n, out_dtype=i16)
    lax.mul(n.astype(i8), n.astype(i8), out_dtype=i32)
    lax.mul(x, 1.5, out_dtype=i32)
    lax.integer_pow(n, 0), lax.integer_pow(big, 5), lax.integer_pow(n.astype(i8), 3)
    lax.round(x), lax.round(x, lax.RoundingMethod.TO_NEAREST_EVEN)
    lax.round(x.astype(bf16)), lax.round(x.astype(f16), lax.RoundingMethod.TO_NEAREST_EVEN)
    (x * 30).astype(i8), (x * 30).astype(u8), big.astype(i16), x.astype(bool), big.astype(bf16)
    lax.reduce_precision(y, 2, 1), lax.reduce_precision(y, 8, 0), lax.reduce_precision(y, 11, 52)
    lax.reduce_precision(y.astype(bf16), 3, 2), lax.reduce_precision(y.astype(f16), 2, 12)
    lax.bitcast_convert_type(big, i16), lax.bitcast_convert_type(y, i32)
    lax.broadcasted_iota(i8, (2, 300), 1), lax.broadcasted_iota(f16, (3, 4, 5), 1), n
    lax.broadcasted_iota(bf16, (2, 300), 1), lax.broadcasted_iota(u8, (300,), 0), n
    lax.broadcast_in_dim(x, (8, 3, 12), (0, 2)), lax.broadcast_in_dim(x[:1], (8, 12, 2), (0, 1))
    lax.reshape(x, (8, 12), (1, 0)), lax.reshape(x, (96,), (1, 0)), lax.reshape(x, (4, 24), (0, 1))
    lax.reshape(n.astype(i8), (6, 16), (1, 0)), lax.reshape(x > 0, (6, 16), (1, 0))
    lax.reshape(x.astype(f16), (12, 8), (1, 0))
    lax.squeeze(x[:, None, :, None], (-1, 1))
    lax.transpose(x.reshape(2, 4, 12), (2, 0, 1)), lax.rev(x, (1, 0)), lax.rev(x, ())
    lax.slice(x, (1, 2), (8, 11), (3, 4)), lax.slice(n.astype(i8), (0, 0), (8, 12), (1, 5))
    lax.pad(x, 0.5, ((-2, 3, 1), (2, -5, 2))), lax.pad(n, 7, ((-9, 11, 0), (14, -13, 0)))
    lax.pad(n[:0], 7, ((2, 1, 3), (0, 0, 0))), lax.pad(n.astype(i8), i8(7), ((0, 0, 2), (-1, 0, 0)))
    jnp.stack([x, y], -1), jnp.unstack(x[:, :2], axis=1), lax.split(x, (5, 1, 6), 1)
    jnp.tile(x, (2, 1, 3)), jnp.concatenate([x, y[:, :0], y[:, :3]], -1)
    lax.dynamic_slice(x, (i[2], i[5]), (3, 5)), lax.dynamic_slice(x, (20, -1), (3, 5))
    lax.dynamic_slice(x, (i[1], i[0]), (3, 5), allow_negative_indices=False)
    lax.dynamic_update_slice(x, y[:2, :7], (i[2], i[1]))
    pltpu.roll(x, 29, 1), pltpu.roll(x, -3, 0), pltpu.roll(x, i[5], -1)
    pltpu.roll(x, 2, 1, stride=17, stride_axis=0), pltpu.roll(x, i[0], 0, stride=3, stride_axis=1)
    pltpu.roll(wide[:, :512].reshape(8, 128), 5, 1, stride=2, stride_axis=0)
    x.at[i].get(mode="clip"), x.at[i].get(mode="fill"), x.at[i].get(mode="fill", fill_value=-0.5)
    n.at[:, i].get(mode="fill"), (n > 0).at[i].get(mode="fill", fill_value=False)
    n.astype(i8).at[i].get(mode="fill", fill_value=-7), x.at[i % 8].get(mode="promise_in_bounds")
    x.at[i].get(mode="fill", wrap_negative_indices=False)
    x.at[jnp.arange(8) + i[3]].get(indices_are_sorted=True, unique_indices=True)
    windows(x, i, mode="clip"), windows(x, i.astype(u8), mode="fill", fill_value=9)
    n.at[i].add(big, mode="clip"), n.at[i].add(big, mode="drop"), n.at[i].subtract(big)
    n.at[i].mul(big), n.at[i].min(big, mode="clip"), x.at[i].max(y, wrap_negative_indices=False)
    x.at[i[:4]].set(y[:4], mode="drop"), x.at[i[2]].set(y[0], mode="clip"), x.at[i[2]].set(y[0])
    n.astype(i8).at[i].add(big.astype(i8)), (n > 0).at[i].max(big > 0)
    x.at[i].apply(jnp.negative)
    lax.reduce_sum(n, (1, 0)), lax.reduce_max(x, ()), lax.reduce_prod(n, (0,))
    lax.argmax(n // 50, 0, jnp.uint32), lax.argmin(n.astype(i8) // 50, 1, i8), lax.argmax(x, 1, i16)
    lax.reduce(n, 200, lax.max, (0,)), lax.reduce(big, 0, lambda a, b: a ^ b ^ 0, (1, 0))
    lax.reduce(n.astype(i8), i8(0), lambda a, b: a + b + a * b * i8(2), (1,))
    lax.reduce(x.astype(bf16), bf16(0), lambda a, b: jnp.maximum(jnp.maximum(a, b), bf16(1)), (1,))
    lax.reduce((x, n), (-np.inf, 0), lambda a, b: (lax.max(a[0], b[0]), a[1] + b[1]), (0,))
    lax.cumsum(n, 0, reverse=True), lax.cumprod(n, 1, reverse=True), lax.cumsum(n.astype(i8), 1)
    lax.cummax(x, 1, reverse=True), lax.cummin(x.astype(bf16), 0, reverse=True)
    lax.sort((n // 50, n % 3, x), 0, num_keys=2), lax.sort(x, is_stable=False)
    lax.top_k(n // 20, 5), lax.top_k(x, 3, axis=0)
    lax.approx_max_k(x, 3, 0, recall_target=0.5), lax.approx_min_k(x, 2)
    lax.approx_max_k(x, 12, aggregate_to_topk=False)
    lax.approx_min_k(x, 3, aggregate_to_topk=False)
    lax.approx_max_k(wide, 1, aggregate_to_topk=False)
    lax.approx_max_k(wide, 2, reduction_input_size_override=4096)
    lax.dot_general(n, big, (((0,), (0,)), ((), ())))
    lax.dot_general(n, big, (((), ()), ((0,), (0,))))
    lax.dot(n.astype(i8), big.T)
    lax.dot(big, n.T.astype(u8))
    lax.dot(n.astype(i8), n.T.astype(i8))
    lax.dot(n.astype(u8), n.T.astype(i8), preferred_element_type=i32)
    lax.dot(n.astype(i8), n.T.astype(i8), preferred_element_type=f32)
    lax.dot(x, n.T, preferred_element_type=i32)
    lax.dot(x, x.T, preferred_element_type=i32)
    lax.dot(x > 0, y.T > 4)
    lax.dot(x * 16, x.T * 16, precision=Preset.F16_F16_F16, preferred_element_type=f32) == np.inf
    scan(n, reverse=True), scan(n, unroll=3), scan(n, unroll=True), scan(n, unroll=False)
    scan(n, reverse=True, unroll=5), scan(n, unroll=20)
    counting_scan(n, reverse=True), counting_scan(n, reverse=True, unroll=3)
    lax.scan(lambda c, _: (c + 1, c), n, None, length=0)[0]
    scan_over_a_ref(n), scan_over_a_ref(n, reverse=True, unroll=3)
    lax.fori_loop(2, 9, lambda k, c: c * 2 + k, n, unroll=4)
    lax.while_loop(lambda c: c.sum() < big[0, 0] % 9000, lambda c: c + i[0], n)
    [lax.switch(k, [lambda: n, lambda: -n, lambda: big]) for k in (i[1], i[2], i[0] - 2)]
    lax.platform_dependent(n, cpu=jnp.negative, default=lambda n: 0 - n)
    jax.jit(lambda a, b: a + 1, keep_unused=True, inline=True)(n, x)
    jax.checkpoint(jnp.negative, prevent_cse=False, policy=lambda *_, **__: True)(n)
    updated_ref(n)
    lax.optimization_barrier((n, x)), lax.stop_gradient(x), jnp.copy(n), jax.device_put(n)
    jax.random.bits(key(n), (3, 5), u8), jax.random.bits(key(n), (3, 5), jnp.uint16)
    jax.random.key_data(jax.random.split(key(n), (2, 3)))
"""
# Each differs by at most the rounding of float32.
CLOSE = """
    lax.integer_pow(y, -3), lax.pow(y, n % 4)
    lax.exp(y, accuracy=lax.AccuracyMode.DEFAULT)
    lax.logistic(y, accuracy=lax.AccuracyMode.DEFAULT)
    lax.exp(y, accuracy=lax.AccuracyMode.HIGHEST)
    lax.cumlogsumexp(y, 1, reverse=True)
    lax.dot(x, y.T, precision="highest"), lax.dot(x, y.T, precision=("default", "highest"))
    lax.dot(x, y.T, precision=Preset.F32_F32_F32)
    lax.dot(x, y.T, precision=Preset.BF16_BF16_F32_X6)
    lax.dot(big, n.T, preferred_element_type=f32) / 2.0**37
    lax.dot(x.astype(bf16), y.T.astype(bf16), preferred_element_type=f32)
    lax.dot(x.astype(f16), n.T.astype(i8), preferred_element_type=f32)
"""
CASES = [(line.strip(), 0) for line in EXACT.strip().splitlines()]
CASES += [(line.strip(), 2e-5) for line in CLOSE.strip().splitlines()]
if "is_stable" in inspect.signature(lax.top_k).parameters:
    CASES.append(("lax.top_k(x, 3, is_stable=False)", 0))
if hasattr(lax, "polynomial"):
    CASES.append(("lax.polynomial(x, [1.0, y, 0.5], unroll=2)", 2e-5))
if "reduction_order" in inspect.signature(lax.reduce_sum).parameters:
    CASES += [
        ("lax.reduce_sum(y, (1,), reduction_order='unordered')", 2e-5),
        ("lax.dot(x, y.T, precision='highest', reduction_order='unordered')", 2e-5),
        ("lax.reduce_sum(big, (1,), reduction_order='linear')", 0),
        ("lax.reduce_max(y, (1,), reduction_order='linear')", 0),
        ("lax.reduce_sum(y, (1,), reduction_order='linear')", 0),
        ("lax.dot(x, y.T, reduction_order='linear')", 2e-5),
    ]

# What both chips refuse, and the words of the refusal.
REFUSED = {
    "x.at[i].apply(jnp.negative)": "it applies a function",
    "lax.exp(y, accuracy=lax.AccuracyMode.HIGHEST)": "cannot honour accuracy",
    "lax.reduce_sum(y, (1,), reduction_order='linear')": "cannot honour reduction_order",
    "lax.dot(x, y.T, reduction_order='linear')": "cannot honour reduction_order",
}

RUNS = [(*case, mode) for case in CASES for mode in MODES]
REFUSED_RUNS = [run for run in RUNS if run[0] in REFUSED]


@pytest.mark.parametrize(
    ("source", "tolerance", "mode"),
    [*REFUSED_RUNS, *sampled([run for run in RUNS if run not in REFUSED_RUNS], 134)],
)
def test_a_parameter_is_honoured_or_refused(source, tolerance, mode):
    fn = eval(f"lambda {', '.join(NAMES)}: jax.tree.leaves(({source}))", SCOPE)
    call = as_kernel(fn, interpret=mode)
    if "reduction_order='linear'" in source and jax.__version_info__ >= (0, 12, 2):
        # Plain JAX refuses a fixed order. What is exact in any order still has a reference.
        plain = source.replace("'linear'", "'unordered'")
        fn = eval(f"lambda {', '.join(NAMES)}: jax.tree.leaves(({plain}))", SCOPE)
        is_refused = source in REFUSED
    else:
        is_refused = source in REFUSED and mode is not True
    if is_refused:
        with pytest.raises(pl.UnsupportedOpError, match=REFUSED[source]):
            call(*NAMES.values())
        return
    for found, wanted in zip(call(*NAMES.values()), jax.jit(fn)(*NAMES.values()), strict=True):
        assert (found.shape, found.dtype) == (wanted.shape, wanted.dtype)
        found, wanted = (np.asarray(array, np.float64) for array in (found, wanted))
        np.testing.assert_allclose(found, wanted, rtol=tolerance, atol=10 * tolerance)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    "source",
    [
        "lax.select_n(*[jnp.int64(2**32 + 1) * (n > 0) + (n == 0)] * 3)",
        "lax.mul(x * 2.0**30, y, out_dtype=jnp.int64)",
        "lax.pad(big * jnp.int64(2**20), jnp.int64(-(2**40)), ((1, -1, 1), (0, 2, 0))) >> 17",
        "jnp.stack(jnp.split(jnp.tile(big * jnp.int64(2**20), (2, 1)), 2)) >> 17",
        "(big * jnp.int64(2**20)).at[i].get(mode='fill', fill_value=2**40 + 2**17) >> 17",
    ],
)
def test_parameters_and_indices_of_64_bit_ops(source, mode):
    fn = eval(f"lambda {', '.join(NAMES)}: ({source}).astype(i32)", SCOPE)
    params = pltpu.CompilerParams(emulate_int64=True) if mode == "mosaic" else None
    with jax.enable_x64():
        (found,) = as_kernel(fn, interpret=mode, compiler_params=params)(*NAMES.values())
        np.testing.assert_array_equal(found, jax.jit(fn)(*NAMES.values()))


def printing(show, mode, dtype=np.int32, **options):
    def fn(n):
        show(n[0, 0], n[0, 1])
        return n

    jax.block_until_ready(as_kernel(fn, interpret=mode, **options)(np.array([[71, 93]], dtype)))
    jax.effects_barrier()


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("function", [pl.debug_print, jax.debug.print])
def test_numbered_fields_of_a_print(function, mode, capfd):
    printing(lambda a, b: function("<{1} {0} {1}>", a, b), mode)
    assert re.findall("71|93", capfd.readouterr().out) == ["93", "71", "93"]


@pytest.mark.parametrize("fmt", ["{{}} {:d} {}", "no fields"])
def test_a_print_of_an_emulated_integer(fmt, capfd):
    def show(a, b):
        pl.debug_print(fmt, a.astype(np.int32), b)

    with jax.enable_x64():
        printing(show, "mosaic", np.int64, compiler_params=pltpu.CompilerParams(emulate_int64=True))
    assert re.search(r"71 \(93 \+ 2\*\*32 \* 0\)", capfd.readouterr().out)


@pytest.mark.parametrize("fmt", ["{name}", "{2}", "{0[0]}"])
def test_a_field_that_is_no_value(fmt):
    with pytest.raises(pl.ArgumentError, match="none of its values"):
        printing(lambda a, b: pl.debug_print(fmt, a, b), True)


def test_upstreams_run_scoped_is_refused():
    upstream = pytest.importorskip("jax.experimental.pallas")

    def fn(x):
        return upstream.run_scoped(lambda ref: x, upstream.ANY((8, 128), np.float32))

    with pytest.raises(pl.OutOfScopeError, match="run_scoped"):
        as_kernel(fn)(NAMES["x"])
