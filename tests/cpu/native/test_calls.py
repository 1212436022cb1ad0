"""Which path a call takes, and native calls among JAX's other features."""

import concurrent.futures
import gc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import minipallas as pl
from minipallas import tpu as pltpu
from minipallas.cpu import paths
from minipallas.cpu.native import handler, machines, runtime
from minipallas.lowering import expand, override, reject
from tests.helpers import lowered_text, python, ramp, run_source

ROWS = pl.BlockSpec((8, 1024), lambda i: (i, 0))
LARGE = ramp(1024, 1024) % 13


def rowwise(fn, **options):
    def call(x):
        def kernel(x_ref, out_ref):
            out_ref[...] = fn(x_ref[...])

        specs = dict(grid=(len(x) // 8,), in_specs=[ROWS], out_specs=ROWS)
        return pl.pallas_call(kernel, x, **{**specs, **options})(x)

    return call


def path_of(call, x=LARGE):
    (result,) = pl.check(call, x, targets="cpu").results
    assert (handler.CUSTOM_CALL_TARGET in lowered_text(call, x, platform="cpu")) == (
        result.path.startswith("native code")
    )
    return result.path


@pytest.mark.quick
def test_check_says_which_path_and_why():
    double = rowwise(lambda x: x * 2)
    assert "ok (threads share axis 0; native code for " in str(pl.check(double, LARGE))
    assert path_of(double).startswith("native code")
    assert path_of(double, LARGE[:16]).endswith("through XLA, as the call is small")
    assert path_of(rowwise(jnp.sin, interpret="checked")).endswith("for checked mode")
    assert "has no complex64" in path_of(rowwise(lambda x: abs(lax.complex(x, x))))
    assert path_of(rowwise(jnp.sort)).endswith("whose sort is faster")
    whole = lambda x: pl.pallas_call(lambda x, out: out.set(x[...] @ x[...]), x)(x)
    assert path_of(whole).endswith("which shares large ops among threads")
    with override(expand("mul", lax.add, "cpu")):
        assert path_of(double).endswith("for your rules")
        np.testing.assert_array_equal(double(LARGE), LARGE + 2)


def test_steps_that_hand_scratch_on_are_native_at_a_smaller_size():
    def kernel(x_ref, out_ref, total_ref):
        before = jnp.where(pl.program_id(0) == 0, 0, total_ref[...])
        out_ref[...] = total_ref[...] = before + x_ref[...]

    def running_total(x):
        specs = dict(grid=len(x) // 8, in_specs=[ROWS], out_specs=ROWS)
        return pl.pallas_call(kernel, x, scratch_shapes=[pltpu.VMEM((8, 1024), x.dtype)], **specs)(
            x
        )

    assert path_of(running_total, LARGE[:128]).startswith("native code")
    assert path_of(running_total, LARGE[:16]).endswith("as the call is small")
    assert path_of(rowwise(jnp.negative), LARGE[:128]).endswith("as the call is small")


@pytest.mark.parametrize(
    ("triple", "is_default"), [("aarch64-unknown-linux-gnu", True), ("arm64-apple-darwin24", False)]
)
def test_neon_is_the_default_on_linux_only(triple, is_default, monkeypatch):
    monkeypatch.setattr(paths, "host", lambda: machines.Machine(triple, "generic", "+neon"))
    assert path_of(rowwise(jnp.negative)).startswith("native code") == is_default
    with pl.force_cpu_path("native"):
        assert path_of(rowwise(jnp.negative)).startswith("native code")


def test_a_switch_forces_either_path(monkeypatch):
    with pl.force_cpu_path("xla"):
        assert path_of(rowwise(jnp.sin)).endswith("through XLA, as asked")
    monkeypatch.setenv("MINIPALLAS_CPU_PATH", "native")
    assert path_of(rowwise(jnp.sin), LARGE[:8]).startswith("native code")
    monkeypatch.setenv("MINIPALLAS_CPU_PATH", "fast")
    with pytest.raises(pl.ArgumentError, match='not "native" or "xla"'):
        rowwise(jnp.sin)(LARGE)


def test_a_rule_for_every_target_applies():
    with override(expand("sin", lambda x: x + 1)):
        assert path_of(rowwise(jnp.sin)).startswith("native code")
        np.testing.assert_array_equal(rowwise(jnp.sin)(LARGE), LARGE + 1)


@pytest.mark.parametrize("rows", [8, 1024])
def test_a_rule_for_native_code_holds_at_every_size(rows):
    x = LARGE[:rows]
    with override(expand("sin", lambda x: x + 1, "native")):
        np.testing.assert_array_equal(rowwise(jnp.sin)(x), x + 1)
        with pytest.warns(RuntimeWarning, match="by your rules for it, .* complex64"):
            path_of(rowwise(lambda x: abs(lax.complex(x, x))), x)


def test_verify_runs_a_rule_for_native_code_there(tmp_path):
    rules = 'RULES = [expand("neg", lambda x: x, "native", "int32")]'
    (tmp_path / "rules.py").write_text(f"from minipallas.lowering import expand\n{rules}")
    done = python("-m", "minipallas", "verify", "--rules", "rules.py", cwd=tmp_path, check=False)
    assert done.stdout.startswith("FAIL  expand_neg") and "Warning" not in done.stderr


@pytest.mark.filterwarnings("error")
def test_rules_that_choose_xla_bring_no_warning():
    with override(reject("sin", target="native")):
        assert path_of(rowwise(jnp.cos), LARGE[:8]).endswith("as the call is small")
        assert path_of(rowwise(jnp.sin)).startswith("through XLA")
    with override(expand("sin", jnp.cos, "native"), expand("sin", jnp.tan, "cpu")):
        assert path_of(rowwise(jnp.sin)).endswith("for your rules")


@pytest.mark.parametrize(
    ("rules", "mode", "run", "reason"),
    [
        ([reject("neg", "of a whim", target="native")], True, jax.jit, "of a whim"),
        ([expand("sin", jnp.cos, "cpu")], True, jax.jit, "for your rules"),
        ([], "checked", jax.jit, "for checked mode"),
        ([], True, lambda f: lambda x: jax.export.export(jax.jit(f))(x).call(x), "portable"),
    ],
)
def test_forced_native_code_says_why_it_falls_back(rules, mode, run, reason):
    x, call = LARGE[:8], run(rowwise(jnp.negative, interpret=mode))
    with pl.force_cpu_path("native"), override(*rules):
        with pytest.raises(RuntimeWarning, match=reason):  # The project's filter raises it.
            call(x)
        with pytest.warns(RuntimeWarning, match=f"Native code was asked for.*{reason}") as caught:
            np.testing.assert_array_equal(call(x), -x)
    assert caught[0].filename == __file__


def test_forced_native_code_says_that_cores_which_cooperate_are_simulated():
    def kernel(out_ref, sem):
        pl.semaphore_signal(sem, core_index=1 - pl.program_id(0))
        pl.semaphore_wait(sem)
        out_ref[...] = jnp.ones_like(out_ref)

    options = dict(grid=2, out_specs=ROWS, scratch_shapes=[pltpu.SemaphoreType.REGULAR])
    params = pltpu.CompilerParams(dimension_semantics=["parallel"])
    call = pl.pallas_call(kernel, LARGE[:16], compiler_params=params, **options)
    with pl.force_cpu_path("native"), pytest.warns(RuntimeWarning, match="cores signal each other"):
        jax.jit(call).lower()


def test_an_export_is_portable():
    exported = jax.export.export(jax.jit(rowwise(jnp.negative)))(LARGE)
    assert handler.CUSTOM_CALL_TARGET not in exported.mlir_module()


@pytest.mark.quick
def test_donation_and_sharding():
    negate = rowwise(jnp.negative, input_output_aliases={0: 0})
    x = jnp.array(LARGE)
    np.testing.assert_array_equal(jax.jit(negate)(x), -LARGE)
    np.testing.assert_array_equal(x, LARGE)
    address = x.unsafe_buffer_pointer()
    assert jax.jit(negate, donate_argnums=0)(x).unsafe_buffer_pointer() == address

    mesh = jax.sharding.Mesh(jax.devices("cpu"), "x")
    sharded = jax.device_put(np.tile(LARGE, (4, 1)), jax.NamedSharding(mesh, jax.P("x")))
    assert handler.CUSTOM_CALL_TARGET in lowered_text(negate, sharded, platform="cpu")
    np.testing.assert_array_equal(negate(sharded), -sharded)
    with pl.force_cpu_path("native"):  # Sharing the call out must not count as a fallback.
        np.testing.assert_array_equal(negate(sharded), -sharded)


def test_calls_from_many_threads():
    call = jax.jit(rowwise(lambda x: x - x.max(1, keepdims=True)))
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        results = pool.map(lambda n: np.asarray(call(LARGE * n)), range(32))
    for n, result in enumerate(results):
        np.testing.assert_array_equal(result, (LARGE - 12) * n)


def test_code_that_no_executable_uses_is_freed(monkeypatch):
    monkeypatch.setattr(runtime, "KEPT_UNUSED", 2)
    jax.clear_caches()
    with pl.force_cpu_path("native"):
        kept = jax.jit(rowwise(lambda x: x * 3)).lower(LARGE[:8]).compile()
        before = runtime.loaded_programs()
        for n in range(10):
            jax.block_until_ready(jax.jit(rowwise(lambda x: x + n))(LARGE[:8]))
            jax.clear_caches()
            gc.collect()
    assert runtime.loaded_programs() <= before + 3
    np.testing.assert_array_equal(kept(LARGE[:8]), 3 * LARGE[:8])


def test_a_wait_that_never_ends(machine):
    def kernel(out_ref, sems):
        out_ref[...] = jnp.zeros(4)
        pl.semaphore_signal(sems.at[1], 2)
        pl.semaphore_wait(sems.at[1], 1 + pl.program_id(0))

    call = pl.pallas_call(
        kernel, ramp(4), grid=9, scratch_shapes=[pltpu.SemaphoreType.REGULAR((2,))]
    )
    with pytest.raises(
        pl.SemaphoreError, match=r"sems\[1\].* has 2 of the 4 .* grid point \(3,\)"
    ) as fault:
        call()
    assert "semaphore_wait" in fault.value.location.text


@pytest.mark.parametrize("aliases", [{}, {0: 0}])
def test_padding_that_the_kernel_computes_with_is_kept(aliases, machine):
    def kernel(_, x_ref, peak_ref, out_ref):
        peak_ref[...] = x_ref[...].max(1, keepdims=True) + jnp.zeros((8, 128))
        out_ref[...] = x_ref[...] - peak_ref[...]

    x, rows = ramp(20, 128) % 13, pl.BlockSpec((8, 128), lambda i: (i, 0))
    options = dict(in_specs=[rows] * 2, out_specs=[rows] * 2, input_output_aliases=aliases)
    peak, out = pl.pallas_call(kernel, [x[:, :1], x], grid=3, **options)(x[:, :1], x)
    np.testing.assert_array_equal(peak, np.full((20, 1), 12))
    np.testing.assert_array_equal(out, x - 12)


SCRIPT = """
    import pickle, sys, jax, numpy as np, minipallas as pl
    from jax.experimental import serialize_executable as stored
    jax.config.update("jax_compilation_cache_dir", "cache")
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    jax.monitoring.register_event_listener(lambda x, **_: x.endswith("cache_hits") and print("hit"))
    x = np.ones((8, 128), np.float32)
    if {traces}:
        with pl.force_cpu_path("native"):
            call = pl.pallas_call(lambda x, out: out.set(x[...] * 3), x).lower(x).compile()
        pickle.dump(stored.serialize(call), open("call", "wb"))
    else:
        parts = pickle.load(open("call", "rb"))
        call = stored.deserialize_and_load(*parts, execution_devices=jax.devices()[:1])
    print(np.asarray(call(x)).sum())
"""


@pytest.mark.quick
def test_executables_from_the_cache_and_from_a_file(tmp_path):
    assert run_source(SCRIPT.format(traces=True), cwd=tmp_path) == "3072.0\n"
    assert run_source(SCRIPT.format(traces=False), cwd=tmp_path) == "3072.0\n"
    assert run_source(SCRIPT.format(traces=True), cwd=tmp_path) == "hit\n3072.0\n"
    (tmp_path / "llvmlite.py").write_text("__version__ = '0.44.0'")
    with pytest.raises(AssertionError, match="cannot load a native kernel: llvmlite 0.44.0"):
        run_source(SCRIPT.format(traces=False), cwd=tmp_path)


def test_without_llvmlite():
    source = """
        import sys; sys.modules["llvmlite"] = None
        from tests.cpu.native.test_calls import LARGE, jnp, path_of, rowwise
        print(path_of(rowwise(jnp.negative)), (rowwise(jnp.negative)(LARGE) == -LARGE).all())
    """
    assert run_source(source).endswith('the extra "native" is not installed True\n')


@pytest.mark.parametrize("end", [16, pytest.param(600, marks=pytest.mark.exhaustive)])
def test_hostile_indices_stay_between_guard_pages(end):
    ran = python("-m", "tests.cpu.native.hostile", "0", str(end)).stdout.split()
    assert len(ran) > 0.6 * end
