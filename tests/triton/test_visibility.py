"""What one thread writes, another reads: also after the compiler has had its way.

The `compiled` cases run as PTX, with the race detector. Each fix is also taken away, to show that
the detector notices.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import minipallas as pl
from minipallas import triton as plt
from minipallas.triton import fitting, module, signature
from minipallas.triton.compilers.package import installed_version
from minipallas.triton.passes import barriers
from minipallas.triton.rules import control
from tests.helpers import like
from tests.triton.harness import payload_for, targeting, triton_ir, uses_xla

S = jax.ShapeDtypeStruct
prefetches = pytest.mark.skipif(
    not uses_xla() and str(installed_version()).startswith("3.6."),
    reason="with triton 3.6 these loops have no race, even without the fix",
)
marks_pointers_noalias = pytest.mark.skipif(
    jax.__version_info__ < (0, 12) or not uses_xla(), reason="only a newer XLA acts on noalias"
)


def whole(*shape, dtype=np.float32, seed=0):
    """Products of these are exact on any tensor core."""
    return np.random.default_rng(seed).integers(-2, 3, shape).astype(dtype)


def shift_through_scratch():
    def kernel(x_ref, y_ref, o_ref, s_ref):
        s_ref[:128] = x_ref[...]
        s_ref[128:] = x_ref[...]
        before = s_ref[3:131]
        s_ref[:128] = y_ref[...]
        o_ref[...] = before + s_ref[3:131]

    x = np.arange(128, dtype=np.int32)
    y = 1000 * x
    expected = np.roll(x, -3) + np.concatenate([y[3:], x[:3]])
    return kernel, (x, y), expected, dict(scratch_shapes=[S((256,), x.dtype)])


@pytest.fixture
def untiled(monkeypatch):
    """Lowers a large kernel as if one of its ops could not be tiled."""
    monkeypatch.setattr(fitting, "_overflows", lambda kernel, gpu: False)
    jax.clear_caches()
    yield
    jax.clear_caches()


def large_dot():
    def kernel(a_ref, b_ref, o_ref):
        o_ref[...] = a_ref[...] @ b_ref[...]

    a, b = whole(64, 512), whole(512, 64, seed=1)
    return kernel, (a, b), a @ b, {}


def powers(loop):
    def kernel(x_ref, o_ref, s_ref):
        s_ref[...] = x_ref[...]

        def step():
            s_ref[...] = plt.dot(s_ref[...], x_ref[...]).astype(s_ref.dtype)

        loop(step)
        o_ref[...] = s_ref[...]

    x = np.roll(np.eye(64, dtype=np.float16), 1, 0)
    return kernel, (x,), np.roll(x, 6, 0), dict(scratch_shapes=[like(x)])


def powers_in_a_for_loop():
    return powers(lambda step: lax.fori_loop(0, 6, lambda i, _: step(), None))


def powers_in_a_while_loop():
    return powers(lambda step: lax.while_loop(lambda n: n < 64, lambda n: step() or 2 * n, 1))


def powers_in_nested_loops():
    return powers(lambda step: pl.loop(0, 2)(lambda _: pl.loop(0, 3)(lambda _: step())))


def powers_over_an_ordered_axis():
    def kernel(x_ref, _, o_ref):
        step = pl.program_id(0)
        o_ref[step + 1] = plt.dot(o_ref[step], x_ref[...]).astype(o_ref.dtype)

    x = np.roll(np.eye(64, dtype=np.float16), 1, 0)
    expected = np.stack([np.roll(x, n, 0) for n in range(5)])
    return kernel, (x, np.stack([x] * 5)), expected, dict(grid=(4,), input_output_aliases={1: 0})


def one_memory_under_two_names():
    def kernel(x_ref, o_ref):
        @pl.loop(1, 8)
        def _(i):
            o_ref[i] = x_ref[i - 1] + x_ref[i]

    x = whole(8, 128, dtype=np.int32)
    options = dict(in_specs=[pl.BlockSpec(memory_space=pl.ANY)], input_output_aliases={0: 0})
    return kernel, (x,), x.cumsum(0, dtype=np.int32), options


def stale_input(rows):
    def kernel(x_ref, o_ref):
        @pl.loop(1, rows)
        def _(i):
            o_ref[i, :] = x_ref[i - 1] + x_ref[i] + x_ref[0, 5] + x_ref[1:4:2].sum(0)

    x = whole(rows, 128, dtype=np.int32)
    expected = np.concatenate([x[:1], x[:-1] + x[1:] + x[0, 5] + x[1] + x[3]])
    return kernel, (x,), expected, dict(input_output_aliases={0: 0})


def stale_input_in_registers():
    return stale_input(7)


def stale_input_in_a_copy():
    return stale_input(40)


def written_input():
    def kernel(x_ref, o_ref):
        x_ref[1:] = x_ref[:-1]
        x_ref[1:] = x_ref[:-1]
        o_ref[...] = x_ref[...]

    x = np.arange(257, dtype=np.int32)
    return kernel, (x,), np.maximum(x - 2, 0), {}


def sum_under_a_lock():
    def kernel(_, __, total_ref, lock_ref):
        lax.while_loop(lambda held: held == 1, lambda _: plt.atomic_cas(lock_ref, 0, 1), 1)
        total_ref[...] += 1
        plt.atomic_xchg(lock_ref, (), 0)

    args = np.zeros(1024, np.int32), np.int32(0)
    expected = np.full(1024, 4, np.int32), np.int32(0)
    return kernel, args, expected, dict(grid=(4,), input_output_aliases={0: 0, 1: 1})


def last_program_sums():
    def kernel(x_ref, rows_ref, _, total_ref, parts_ref, count_ref):
        step = pl.program_id(0)
        parts_ref[rows_ref[step]] = 2 * x_ref[step]

        @pl.when(plt.atomic_add(count_ref, (), 1) == 3)
        def _():
            total_ref[...] = sum(parts_ref[rows_ref[n]] for n in range(4))

    x, rows = whole(4, 512), np.arange(4, dtype=np.int32)
    options = dict(grid=(4,), input_output_aliases={2: 2})
    return kernel, (x, rows, np.int32(0)), (2 * x.sum(0), 2 * x, np.int32(4)), options


def scratch_of_a_dynamic_grid():
    def kernel(x_ref, o_ref, s_ref):
        s_ref[...] = x_ref[...]
        o_ref[...] = s_ref[::-1]

    x, row = whole(3, 256), pl.BlockSpec((None, 256), lambda i: (i, 0))
    options = dict(in_specs=[row], out_specs=row, scratch_shapes=[S((256,), x.dtype)])
    return kernel, (x,), x[:, ::-1], dict(options, grid=(jnp.int32(3),))


CASES = [
    shift_through_scratch,
    large_dot,
    powers_in_a_for_loop,
    powers_in_a_while_loop,
    powers_in_nested_loops,
    powers_over_an_ordered_axis,
    one_memory_under_two_names,
    stale_input_in_registers,
    stale_input_in_a_copy,
    written_input,
    sum_under_a_lock,
    last_program_sums,
    scratch_of_a_dynamic_grid,
]


def check(case, call):
    kernel, args, expected, options = case()
    actual = call(kernel, jax.tree.map(like, expected), *args, **options)
    jax.tree.map(functools.partial(np.testing.assert_array_equal, strict=True), actual, expected)


def as_ptx(kernel, out_shape, *args, **options):
    return pl.pallas_call(kernel, out_shape, **options, interpret="ptx")(*args)


@pytest.mark.quick
@pytest.mark.filterwarnings("ignore:.*in order")
@pytest.mark.parametrize("case", CASES)
def test_values(run, case):
    check(case, run.call)


@pytest.mark.compilers
@pytest.mark.parametrize("chip", ["sm75", "sm80", "sm120"])
@pytest.mark.parametrize("case", [large_dot, powers_in_a_for_loop, sum_under_a_lock])
def test_values_on_other_gpus(case, chip):
    with targeting(chip):
        check(case, as_ptx)


@pytest.mark.quick
@pytest.mark.compilers
class TestWithoutTheFix:
    @pytest.fixture(autouse=True)
    def _lowers_afresh(self):
        jax.clear_caches()
        yield
        jax.clear_caches()

    @prefetches
    def test_a_prefetch_overtakes_a_barrier(self, monkeypatch):
        monkeypatch.setattr(control, "keep_in_order", lambda loop: None)
        with pytest.raises(pl.RaceError, match="s_ref.*cp.async") as caught:
            check(powers_in_a_for_loop, as_ptx)
        assert caught.value.location.file == __file__

    @prefetches
    def test_a_large_dot_races(self, monkeypatch, untiled):
        monkeypatch.setattr(control, "keep_in_order", lambda loop: None)
        monkeypatch.setattr(barriers._Plan, "_any_clash", lambda *_: False)
        with pytest.raises(pl.RaceError, match="st.global.*cp.async") as caught:
            check(large_dot, as_ptx)
        assert "a_ref[...] @ b_ref[...]" in caught.value.location.text

    @marks_pointers_noalias
    def test_llvm_drops_a_store(self, monkeypatch):
        monkeypatch.setattr(module, "expose", lambda *_: None)
        with pytest.raises(AssertionError, match="Mismatched elements: 12\\d / 128"):
            check(shift_through_scratch, as_ptx)

    @marks_pointers_noalias
    def test_llvm_takes_an_alias_for_another_memory(self, monkeypatch):
        monkeypatch.setattr(signature, "shares_between_threads", lambda kernel: False)
        with pytest.raises(AssertionError, match="Mismatched elements"):
            check(one_memory_under_two_names, as_ptx)

    @pytest.mark.skipif(
        jax.__version_info__ >= (0, 11) or not uses_xla(), reason="its releases have a barrier"
    )
    def test_a_lock_is_released_early(self, monkeypatch):
        monkeypatch.setattr(barriers, "_signals", lambda kernel: set())
        with pytest.raises(pl.RaceError, match=r"program \(0, 0, 0\) writes"):
            check(sum_under_a_lock, as_ptx)

    def test_a_barrier_is_missing(self, monkeypatch):
        monkeypatch.setattr(barriers._Plan, "_clash", lambda *_: False)
        with pytest.raises(pl.RaceError, match="x_ref.*no barrier"):
            check(written_input, as_ptx)


def test_a_kernel_that_shares_nothing_keeps_its_pipelining():
    def kernel(a_ref, b_ref, _, o_ref):
        def step(k, total):
            return total + a_ref[:, pl.ds(16 * k, 16)] @ b_ref[pl.ds(16 * k, 16)]

        plt.atomic_add(o_ref, ..., lax.fori_loop(0, 4, step, jnp.zeros(o_ref.shape)))

    x = whole(64, 64)
    text = triton_ir(pl.pallas_call(kernel, x, input_output_aliases={2: 0}), x, x, x)
    assert "scf.for" in text
    assert not [word for word in ("num_stages", 'asm_string = ""', "barrier") if word in text]


def test_a_large_dot_waits_once_and_is_pipelined(untiled):
    kernel, args, expected, _ = large_dot()
    text = triton_ir(pl.pallas_call(kernel, like(expected)), *args)
    assert text.count("barrier") == 1 and text.index("barrier") < text.index("scf.for")
    assert "num_stages" not in text


@pytest.mark.parametrize("params", [None, plt.CompilerParams(num_warps=32)])
def test_rocm_launches_at_most_1024_threads(params, untiled):
    def kernel(x_ref, o_ref):
        o_ref[...] = x_ref[...]

    x = S((512, 512), jnp.float32)
    call = pl.pallas_call(kernel, x, compiler_params=params)
    assert payload_for("rocm", call, x).num_warps == 16
    assert payload_for("sm90", call, x).num_warps == 32


@pytest.mark.parametrize("spelling", ["ref", "view", "scratch", "value"])
def test_one_store_may_name_an_element_twice(run, spelling):
    def kernel(x_ref, where_ref, o_ref, s_ref):
        x, where = x_ref[...], where_ref[...]
        if spelling == "ref":
            o_ref[where] = x
        elif spelling == "view":
            plt.store(o_ref.at[where], x, mask=x >= 0)
        elif spelling == "scratch":
            s_ref[where] = x
            o_ref[...] = s_ref[...]
        else:
            o_ref[...] = jnp.zeros_like(o_ref).at[where].set(x)

    x, out = np.arange(512, dtype=np.int32), S((7,), np.int32)
    call = functools.partial(pl.pallas_call, kernel, out, scratch_shapes=[out])
    result = run(lambda interpret: call(interpret=interpret), x, x % 7)
    np.testing.assert_array_equal(np.asarray(result) % 7, np.arange(7))
