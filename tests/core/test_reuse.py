"""A call that is rebuilt is compiled once, and never gives the result of another kernel."""

import collections
import concurrent.futures
import dataclasses
import gc
import random
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from numpy.testing import assert_allclose, assert_array_equal

import minipallas as pl
from minipallas import tpu as pltpu
from minipallas import triton as plt
from minipallas.core.caching import reuse
from minipallas.core.caching.fingerprint import CONSTANT_BYTES_LIMIT, fingerprint
from minipallas.core.calls.launch import OBSERVERS, Observer
from tests.helpers import copy_kernel, elementwise, every_mode, f32, ramp, sampled

X = ramp(8, 128)
OFFSET = 0.0


@pytest.fixture(autouse=True)
def compiled(monkeypatch):
    """The names of the kernels that are compiled during a test, which starts with no programs."""
    names = []

    class Counter(Observer):
        def lowering(self, launch, refusal):
            names.append(launch.name)
            return False

    monkeypatch.setattr(reuse, "_programs", collections.OrderedDict())
    OBSERVERS.append(Counter())
    yield names
    OBSERVERS.pop()


def with_slope(slope):
    identity = jax.custom_jvp(lambda x: x)
    identity.defjvp(lambda primals, tangents: (primals[0], tangents[0] * slope[0]))
    return identity


def with_cotangent(slope):
    identity = jax.custom_vjp(lambda x: x)
    identity.defvjp(lambda x: (x, None), lambda _, g: (g * slope[0],))
    return identity


REUSED = {
    "relu": jax.nn.relu,
    "softmax": jax.nn.softmax,
    "custom_jvp": lambda x: with_slope([2])(x),
    "custom_vjp": lambda x: with_cotangent([2])(x),
    "remat": lambda x: jax.checkpoint(jnp.sin)(x),
    "array": lambda x: x * np.arange(128) + jnp.asarray(X),
    "dot": lambda x: jnp.dot(x, x.T, precision="highest"),
    "loop": lambda x: lax.fori_loop(0, 3, lambda i, c: lax.cond(i > 0, jnp.abs, jnp.sign, c), x),
    "scan": lambda x: lax.scan(lambda c, row: (c + row, c), x[0], x)[1],
    "gather": lambda x: jnp.sort(x)[np.array([1, 0])].at[0].add(1),
    "keys": lambda x: x + jax.random.uniform(jax.random.key(0), x.shape),
}


@pytest.mark.quick
@pytest.mark.parametrize("fn", REUSED.values(), ids=REUSED)
def test_an_equal_kernel_is_compiled_once(fn, compiled):
    assert_allclose(elementwise(fn)(X), fn(jnp.asarray(X)), rtol=1e-5, atol=1e-6)
    assert_allclose(elementwise(fn)(X + 1), fn(jnp.asarray(X + 1)), rtol=1e-5, atol=1e-6)
    assert len(compiled) == 1


@every_mode
def test_so_is_one_with_blocks_scratch_and_parameters(mode, compiled):
    def kernel(x_ref, o_ref, scratch):
        scratch[:4] = x_ref[pl.ds(4, 4)]
        scratch[4:] = x_ref[:4]
        o_ref[...] = scratch[...]

    x = ramp(16, 128)
    for _ in range(2):
        rows = pl.BlockSpec((8, 128), lambda i: (i, 0))
        params = pltpu.CompilerParams(dimension_semantics=["parallel"])
        call = pl.pallas_call(
            kernel,
            x,
            grid_spec=pl.GridSpec(2, [rows], rows, [f32(8, 128)]),
            compiler_params=plt.CompilerParams(num_warps=2) if mode == "triton" else params,
            metadata={"a": "b"},
            interpret=mode,
        )
        assert_array_equal(call(call(x)), x)
    assert len(compiled) == 1


@pytest.mark.quick
def test_a_kept_callable_follows_its_arguments_and_settings(compiled):
    traces = []

    def kernel(x_ref, o_ref):
        traces.append(x_ref.shape)
        o_ref[0] = x_ref[...].sum().astype(jnp.float32)

    call = pl.pallas_call(kernel, f32(1))
    for _ in range(2):
        assert (call(np.ones(2, "f")), call(np.ones(3, "f")), call(np.ones(4, "i"))) == (2, 3, 4)
        with pl.force_interpret("checked"):
            assert call(np.ones(2, "f")) == 2
    assert len(traces) == len(compiled) == 4
    jax.clear_caches()
    call(np.ones(2, "f"))
    assert len(traces) == len(compiled) == 5


def test_state_that_only_running_the_kernel_reveals(monkeypatch):
    @dataclasses.dataclass(frozen=True)
    class Settings:
        def offset(self):
            return OFFSET

    settings = Settings()
    for offset in (1.0, 2.0):
        monkeypatch.setitem(globals(), "OFFSET", offset)
        assert_array_equal(elementwise(lambda x: x + settings.offset())(X), X + offset)


CONSTANTS = [
    *(0.0, -0.0, 1, True, 1.0, 1.001, np.float32(1.001), np.float16(1.001), np.nan, -np.nan),
    *(np.float32([0, 1]), np.float32([-0.0, 1]), np.float32([[0], [1]]), np.int32([0, 1])),
    jnp.float32([0, 2]),
]
STEPS = [
    lambda x, c: x * c,
    lambda x, c: c - x,
    lambda x, c: x - c,
    lambda x, c: jnp.copysign(x, jnp.float32(c)),
    lambda x, c: jax.jit(lambda y: y * c)(x),
    lambda x, c: lax.switch(1, [lambda: x * c + 1, lambda: x * c]),
]


@pytest.mark.quick
@pytest.mark.parametrize(("seed",), sampled([(seed,) for seed in range(3)], 1))
def test_kernels_that_differ_in_one_choice(seed, compiled):
    """A random walk through kernels: each gives the bits that it gives with no reuse."""
    rng, x = random.Random(seed), jnp.arange(1, 9, dtype=jnp.bfloat16).reshape(4, 2)
    options = {"constant": len(CONSTANTS), "step": len(STEPS), "flip": 2, "row": 2}
    choice = {name: rng.randrange(count) for name, count in options.items()}

    def build(constant, step, flip, row):
        def kernel(x_ref, o_ref):
            o_ref[...] = STEPS[step](x_ref[...], CONSTANTS[constant]).astype(jnp.float32)
            o_ref[row, 0] = 7.0

        source = pl.BlockSpec((2, 2), lambda i: (i ^ flip, 0))
        rows = pl.BlockSpec((2, 2), lambda i: (i, 0))
        return pl.pallas_call(kernel, f32(4, 2), grid=2, in_specs=[source], out_specs=rows)

    seen = {}
    for _ in range(16):
        (name,) = rng.choices(list(options), list(options.values()))
        choice = {**choice, name: rng.randrange(options[name])}
        expected = np.asarray(jax.jit(build(**choice))(x)).tobytes()
        assert np.asarray(build(**choice)(x)).tobytes() == expected, choice
        seen[tuple(choice.values())] = expected
    compiled.clear()
    for values, expected in seen.items():
        assert np.asarray(build(*values)(x)).tobytes() == expected
    assert not compiled


def fingerprint_of(kernel=copy_kernel, **options):
    return fingerprint(pl.pallas_call(kernel, X, **options).trace(X).jaxpr)


def test_every_constant_option_and_setting_counts():
    def times(constant):
        def kernel(x_ref, o_ref):
            o_ref[:2, :2] = x_ref[:2, :2] * constant

        return {"kernel": kernel}

    cases = [
        *map(times, (0.0, -0.0, np.nan, -np.nan, *CONSTANTS[-5:])),
        {},
        {"name": "other"},
        {"grid": 1},
        {"grid": (("i", 1),)},
        {"interpret": "checked"},
        {"interpret": pltpu.InterpretParams()},
        {"interpret": pltpu.InterpretParams(detect_races=True)},
        {"input_output_aliases": {0: 0}},
        {"in_specs": [pl.BlockSpec(memory_space=pltpu.SMEM)]},
        {"compiler_params": plt.CompilerParams(num_warps=2)},
        {"compiler_params": plt.CompilerParams(num_warps=4)},
        {"cost_estimate": pl.CostEstimate(1, 2, 3)},
        {"metadata": {"a": "b"}},
        {"debug": True},
    ]
    found = [fingerprint_of(**case) for case in cases]
    assert found == [fingerprint_of(**case) for case in cases]
    for scope in (pl.lowering.override(pl.lowering.reject("sin")), jax.enable_x64()):
        with scope:
            found.append(fingerprint_of())
    assert None not in found
    assert len(set(found)) == len(found)


def test_an_error_names_the_line_of_its_own_kernel():
    def run(first):
        def kernel(x_ref, o_ref):
            if first:
                pl.debug_check(x_ref[0, 0] > 0, "positive")
            else:
                pl.debug_check(x_ref[0, 0] > 0, "positive")
            o_ref[...] = x_ref[...]

        with pytest.raises(pl.FailedCheckError) as caught:
            pl.pallas_call(kernel, X, interpret="checked")(X)
        return caught.value.location.line

    assert run(True) + 2 == run(False)


def test_each_kernel_calls_its_own_callback():
    heard = [], []
    for own in heard:
        fn = lambda x: (jax.debug.callback(own.append, x[0, 1]), x)[1]
        elementwise(fn)(X)
    jax.effects_barrier()
    assert heard == ([1], [1])


def test_each_kernel_has_its_own_derivative():
    for slope in (2, 3):
        identity = with_slope([slope])

        def kernel(x_ref, o_ref):
            o_ref[...] = identity(x_ref[...])

        call = pl.pallas_call(kernel, X)
        assert_array_equal(call(X), X)
        assert_array_equal(jax.jvp(call, (X,), (X,))[1], slope * X)


def test_a_captured_ref_is_never_shared():
    for start in (1.0, 2.0):
        state = jax.new_ref(jnp.full(4, start))

        def kernel(o_ref):
            state[...] += 1
            o_ref[...] = state[...]

        assert_array_equal(pl.pallas_call(kernel, f32(4))(), start + 1)
        assert_array_equal(state[...], start + 1)


@pytest.mark.parametrize("nested", [False, True])
def test_a_program_outlives_changes_to_the_arrays_that_it_was_traced_with(nested):
    def run(host, device):
        fn = lambda x: x * host + device
        return elementwise(jax.jit(fn) if nested else fn)(X)

    host, device = ramp(128), jnp.arange(128.0)
    expected = np.asarray(run(host, device))
    host[:] = 0
    device.delete()
    jax.clear_caches()
    assert_array_equal(run(ramp(128), jnp.arange(128.0)), expected)


@pytest.mark.quick
@pytest.mark.parametrize(
    "use",
    [
        lambda x, large: x + jnp.sum(large * x[0, 0]),
        lambda x, large: x + large[:128],
        lambda x, large: with_slope(large)(x),
        lambda x, large: with_cotangent(large)(x),
    ],
    ids=["constant", "view", "custom_jvp", "custom_vjp"],
)
def test_a_large_array_is_not_kept_alive(use):
    def run():
        large = ramp(CONSTANT_BYTES_LIMIT).copy()
        elementwise(lambda x: use(x, large))(X)
        return weakref.ref(large)

    alive = run()
    gc.collect()
    assert alive() is None


def test_threads_share_a_bounded_cache(monkeypatch):
    monkeypatch.setattr(reuse, "CAPACITY", 3)
    offsets = [*range(5)] * 4
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda n: elementwise(lambda x: x + n)(X), offsets))
    assert_array_equal(results, [X + n for n in offsets])
    assert len(reuse._programs) == 3
