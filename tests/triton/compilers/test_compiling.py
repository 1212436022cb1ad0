"""What holds for both compilers, and what their subprocesses and the cache must survive."""

import dataclasses
import os
import re
import signal

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jaxlib.mlir import ir

import minipallas as pl
from minipallas import triton as plt
from minipallas.triton import tuning
from minipallas.triton.compilers import Request, cache, compiler_for, package
from minipallas.triton.shared_memory import SharedMemory
from tests.helpers import copy_kernel, f32, like, python
from tests.triton.harness import call_for, lower_for, on_values, targeting

X = np.arange(8, dtype=np.float32)


def request_for(chip, fn, *args):
    return Request(call_for(chip, fn, *args), pl.get_target(chip))


def compiled(request):
    return compiler_for(request.gpu).compile(request)


def copying(name):
    """A kernel with a name of its own has no earlier answer to reuse."""
    return request_for("sm90", pl.pallas_call(copy_kernel, X, name=name), X)


def test_the_subprocess_is_started_again_after_a_time_limit_or_a_crash(
    server, empty_cache, monkeypatch
):
    server.stop()
    with pytest.raises(pl.CompilerError, match="no answer in 0 s"):
        compiled(dataclasses.replace(copying("late"), timeout=0))
    with monkeypatch.context() as patch:
        abort = "import os; print('LLVM ERROR: out of luck', flush=True); os.abort()"
        patch.setattr(server, "_arguments", ["-c", abort])
        with pytest.raises(pl.CompilerError, match=r"crashed \(SIGABRT\): LLVM ERROR: out of luck"):
            compiled(copying("late"))
    # The new one is not put off by what the user has set for other programs.
    monkeypatch.setenv("XLA_FLAGS", "--xla_dump_hlo_module_re=other --xla_dump_hlo_as_proto")
    monkeypatch.setenv("TRITON_OVERRIDE_ARCH", "sm80")
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    assert ".target sm_90a" in compiled(copying("late")).assembly
    server.process.child.send_signal(signal.SIGKILL)
    server.process.child.wait()
    assert ".entry later(" in compiled(copying("later")).assembly


@pytest.mark.quick
def test_a_tf32_dot_rounds_its_operands(server):
    """A tensor core alone would truncate them, and so give 16."""
    x = np.full((16, 16), 1 + 3 * 2.0**-12, np.float32)
    product = on_values(jnp.dot, interpret="ptx")(x, np.ones_like(x))
    np.testing.assert_array_equal(product, 16 * (1 + 2.0**-10))


@pytest.mark.quick
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_a_float_is_negated_with_its_sign_of_zero(server, dtype):
    x = np.array([0.0, -0.0, 1.5, -np.inf], dtype)
    assert np.asarray(on_values(jnp.negative, interpret="ptx")(x)).tobytes() == (-x).tobytes()


def test_an_unknown_op_of_a_users_rule_is_named_at_its_line(server):
    def emit(context, op, x):
        return ir.Operation.create("tt.nonesuch", [x.type], [x]).result

    def kernel(x_ref, o_ref):
        o_ref[...] = jnp.exp(x_ref[...])

    with pl.lowering.override(pl.lowering.native("exp", emit, "triton", "float32")):
        request = request_for("sm90", pl.pallas_call(kernel, X), X)
    with pytest.raises(pl.CompilerError, match=r"tt\.nonesuch") as caught:
        compiled(request)
    assert "jnp.exp" in caught.value.location.text


def test_subnormal_numbers_are_kept(server):
    def kernel(x_ref, o_ref):
        o_ref[...] = jnp.floor(x_ref[...])

    ptx = compiled(request_for("sm90", pl.pallas_call(kernel, X), X)).assembly
    assert "cvt.rmi.f32" in ptx and ".ftz" not in ptx


@pytest.mark.quick
def test_cache_hints_reach_the_ptx(server):
    def kernel(x_ref, y_ref, o_ref):
        x = plt.load(x_ref, cache_modifier=".cg") + plt.load(y_ref, eviction_policy="evict_last")
        plt.store(o_ref, x, eviction_policy="evict_first")

    ptx = compiled(request_for("sm90", pl.pallas_call(kernel, X), X, X)).assembly
    for pattern in (r"ld\.global\S*\.cg", r"ld\.global\S*evict_last", r"st\.global\S*evict_first"):
        assert re.search(pattern, ptx), pattern


def test_a_users_text_stays_text(server, tmp_path):
    script = tmp_path / 'a "größe" \\ 100%.py'
    source = r"""
import numpy as np, minipallas as pl
def größe(x_ref, start_ref, o_ref):
    pl.debug_print('5%d %s "sûr" {}', x_ref[1])
    o_ref[...] = x_ref[pl.ds(start_ref[0], 4)]
x = np.arange(4, dtype=np.float32)
for mode in "triton", "ptx":
    print(mode, pl.pallas_call(größe, x, interpret=mode, name="vprintf")(x, np.int32([0])))
try:
    pl.pallas_call(größe, x, interpret="ptx")(x, np.int32([1]))
except pl.UndefinedBehaviorError as error:
    print(error.location.file, error.location.line)
"""
    script.write_text(source, "utf-8")
    printed = 'pid (0, 0, 0) idx () 5%d %s "sûr" 1.000000'
    results = {f"{mode} [0. 1. 2. 3.]" for mode in ("triton", "ptx")}
    lines = python(script, PYTHONUTF8="1").stdout.splitlines()
    line = 5 if server is package.SERVER else 10  # XLA's PTX has no lines, so it is the call's.
    assert set(lines) == {printed, *results, f"{script} {line}"}


def test_faulty_assembly_is_a_direct_error(server):
    def kernel(x_ref, o_ref):
        options = dict(constraints="=f,f", pack=1, result_shape_dtypes=[like(X)])
        [o_ref[...]] = plt.elementwise_inline_asm("wish.f32 $0, $1;", args=[x_ref[...]], **options)

    with pytest.raises(pl.CompilerError, match="could not assemble.*wish") as caught:
        pl.pallas_call(kernel, X, interpret="ptx")(X)
    assert "inline assembly" in caught.value.remedy and caught.value.location.file == __file__


def three_layers(size, **options):
    def kernel(x_ref, weights_ref, o_ref):
        first, second, third = (weights_ref[layer] for layer in range(3))

        @pl.loop(0, 4)
        def _(i):
            o_ref[...] = (x_ref[...] + i) @ first @ second @ third

    square = pl.BlockSpec((size, size), lambda i: (i, i))
    specs = [square, pl.BlockSpec((3, size, size), lambda i: (0, i, i))]
    options |= dict(grid=256 // size, in_specs=specs, out_specs=square)
    return pl.pallas_call(kernel, f32(256, 256), **options)


@pytest.fixture
def wrong_estimate(monkeypatch):
    """No kernel is tiled for lack of shared memory, so that the compiler comes to find it."""
    monkeypatch.setattr(SharedMemory, "needed", lambda self, stages: 0)


@pytest.mark.quick
@pytest.mark.usefixtures("wrong_estimate")
def test_too_much_shared_memory_is_a_direct_error_with_the_real_figure(server):
    operands = f32(256, 256), f32(3, 256, 256)
    with targeting("sm80"), pytest.raises(pl.MemoryLimitError, match="shared memory") as caught:
        jax.jit(three_layers(128, interpret="ptx")).lower(*operands)
    error = caught.value
    assert error.limit == f"{163 * 1024} bytes" and error.location.file == __file__
    assert "(64, 64) for x_ref" in error.remedy
    # With just that much, on a GPU that would otherwise be the same, it compiles.
    needed = int(error.needed.removesuffix(" bytes"))
    if server is package.SERVER:
        call = call_for("sm80", three_layers(128), *operands)
        roomy = pl.get_target("sm80").with_memory(shared=needed)
        assert compiled(Request(call, roomy)).shared_bytes == needed


@pytest.mark.usefixtures("by_the_package")
class TestThePackage:
    @pytest.mark.usefixtures("wrong_estimate")
    def test_lowering_for_the_gpu_finds_the_lack_of_shared_memory(self):
        with pytest.raises(pl.MemoryLimitError, match=r"needs \d+ bytes"):
            lower_for("sm80", three_layers(128), f32(256, 256), f32(3, 256, 256))

    def test_stages_that_do_not_fit_are_given_up(self, monkeypatch):
        def kernel(a_ref, b_ref, o_ref):
            def step(k, total):
                part = pl.ds(64 * k, 64)
                return total + plt.dot(a_ref[:, part], b_ref[part])

            o_ref[...] = lax.fori_loop(0, 16, step, jnp.zeros(o_ref.shape))

        monkeypatch.setattr(tuning, "num_stages", lambda kernel, target: 9)
        a = np.ones((64, 1024), np.float16)
        request = request_for("sm120", pl.pallas_call(kernel, f32(64, 64)), a, a.T)
        one_stage = 2 * 64 * 64 * a.itemsize
        assert compiled(request).shared_bytes == request.gpu.shared_memory // one_stage * one_stage

    def test_an_op_that_it_refuses_is_blamed_on_its_line(self):
        def kernel(x_ref, o_ref):
            o_ref[...] = plt.dot(x_ref[...], x_ref[...])  # <-

        t4, x = pl.get_target("sm75"), np.ones((32, 32), np.int8)
        wishful = t4.with_matrix(t4.matrix.adding("dot_general", "int8"))
        call = pl.pallas_call(kernel, like(x, np.int32))
        [problem] = pl.check(call, x, targets=wishful, compile=True).problems
        assert isinstance(problem, pl.CompilerError) and problem.location.text.endswith("# <-")
        assert "#ttg" not in str(problem)

    def test_a_second_process_compiles_nothing(self, empty_cache, monkeypatch):
        first = compiled(copying("kept"))
        monkeypatch.setattr(package.SERVER, "ask", None)
        assert compiled(copying("kept")) == first

    def test_what_could_change_the_code_is_in_the_key(self, empty_cache, monkeypatch):
        request = copying("keyed")
        fewer = dataclasses.replace(request.call.payload, num_warps=2)
        assert compiled(request).threads == 128
        assert (
            compiled(Request(dataclasses.replace(request.call, payload=fewer), request.gpu)).threads
            == 64
        )
        assert "sm_80" in compiled(Request(request.call, pl.get_target("sm80"))).assembly
        monkeypatch.setattr(package, "installed_version", lambda: "99.0")
        compiled(request)
        assert len(os.listdir(empty_cache)) == 4

    @pytest.mark.parametrize("damage", [lambda data: b"", lambda data: data[:99], bytes.swapcase])
    def test_a_damaged_file_is_made_again(self, empty_cache, damage):
        first = compiled(copying("damaged"))
        [file] = empty_cache.iterdir()
        file.write_bytes(damaged := damage(file.read_bytes()))
        assert compiled(copying("damaged")).assembly == first.assembly
        assert file.read_bytes() != damaged

    def test_a_cache_that_cannot_be_written_is_done_without(self, empty_cache):
        empty_cache.write_text("a file, where the folder should be")
        assert ".entry homeless(" in compiled(copying("homeless")).assembly


def test_the_cache_drops_what_was_used_longest_ago(empty_cache, monkeypatch):
    monkeypatch.setattr(cache, "MOST_FILES", 4)
    for number in range(4):
        cache.write(number, [number])
        os.utime(cache._path(number), (number, number))
    (empty_cache / "notes.txt").write_text("not ours")
    assert cache.read(0) == [0]
    cache.write(4, [4])
    assert [cache.read(number) for number in range(5)] == [[0], None, None, [3], [4]]
    assert (empty_cache / "notes.txt").exists()
