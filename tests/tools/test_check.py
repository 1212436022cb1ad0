"""`minipallas.check`, and the commands `check` and `matrix`."""

import json
import sys
import textwrap

import jax
import jax.numpy as jnp
import pytest

import minipallas as pl
from minipallas import tpu as pltpu
from minipallas.mosaic import libtpu
from minipallas.tools.check import compilers
from tests.helpers import (
    ROOT,
    copy_kernel,
    elementwise,
    f32,
    python,
    require_compilers,
    through_a_view,
    windows,
)

SCRIPT = """
    import sys
    import jax, jax.numpy as jnp
    from jax.experimental import pallas as pl

    def good(x_ref, o_ref):
        o_ref[...] = x_ref[...] + 1

    def bad(x_ref, o_ref):
        o_ref[...] = jnp.fft.fft(x_ref[...]).real

    def launch(kernel):
        x = jnp.ones((8, 128))
        return pl.pallas_call(kernel, x, interpret=True)(x)

    def only_good():
        launch(good)

    if __name__ == "__main__":
        print("chatter", sys.argv[1:])
        for kernel in (good, bad, good):
            launch(kernel)
"""


@pytest.mark.quick
def test_every_problem_is_reported_at_once_for_each_target():
    def kernel(x_ref, o_ref):
        first = jnp.fft.fft(through_a_view(x_ref)).real
        o_ref[...] = first + jax.lax.igamma(x_ref[...], first).astype(jnp.complex64).imag

    spec = windows((3, 128), lambda i: (i, 0))
    call = pl.pallas_call(kernel, f32(9, 128), grid=3, in_specs=[spec], out_specs=spec)
    report = pl.check(call, f32(9, 128))
    assert not report and report["cpu"] and not report["triton"]
    assert {type(problem) for problem in report["tpu"].problems} >= {
        pl.TilingError,
        pl.UnsupportedDtypeError,
    }
    lines = {problem.location.line for problem in report["triton"].problems}
    assert lines == {kernel.__code__.co_firstlineno + 1, kernel.__code__.co_firstlineno + 2}
    assert json.loads(json.dumps(report.to_json()))["ok"] is False


def test_kernels_are_found_under_transformations_and_traced_for_each_chip():
    seen = []

    def fn(x, *, scale):
        seen.append(pltpu.get_tpu_info().generation)
        return jax.lax.map(jax.vmap(elementwise(lambda x: x * scale)), x)

    report = pl.check(fn, f32(2, 3, 8, 128), targets="v4,v6e", scale=2)
    assert [(result.chip, result.ok) for result in report.results] == [
        ("TPU v4", True),
        ("TPU v6e", True),
    ]
    assert seen == [4, 6]


def test_bad_input_is_a_problem_in_the_report():
    report = pl.check(pl.pallas_call(lambda x_ref: None, f32(8)), f32(8))
    assert [type(problem) for problem in report.problems] == [pl.KernelSignatureError]
    with pytest.raises(pl.ToolError, match="calls no kernel"):
        pl.check(jnp.sin, f32(8))
    with pytest.raises(pl.ArgumentError, match="names no target"):
        pl.check(jnp.sin, f32(8), targets="v9")


class TestCompiling:
    @staticmethod
    def problem(**options):
        call = pl.pallas_call(copy_kernel, f32(8, 128))
        (problem,) = pl.check(call, f32(8, 128), targets="tpu", compile=True, **options).problems
        assert isinstance(problem, pl.CompilerError)
        return str(problem)

    def test_without_the_compilers(self, monkeypatch):
        monkeypatch.setattr(compilers, "is_installed", lambda target: False)
        assert "[tpu-compiler]" in self.problem()

    def test_a_hang(self, monkeypatch):
        monkeypatch.setattr(compilers, "is_installed", lambda target: True)
        assert "gave no answer in 0.05 s" in self.problem(timeout=0.05)

    def test_a_crash(self, monkeypatch):
        crash = ["-c", "import os; print('F0101 Check failed: x', flush=True); os.abort()"]
        run = libtpu.run_python
        monkeypatch.setattr(compilers, "is_installed", lambda target: True)
        monkeypatch.setattr(libtpu, "run_python", lambda _, *rest: run(crash, *rest))
        assert "crashed (SIGABRT): F0101 Check failed" in self.problem()

    def test_the_subprocess_is_kept_from_cloud_metadata(self, monkeypatch):
        monkeypatch.delenv("TPU_SKIP_MDS_QUERY")
        source = "import os; print(os.environ['TPU_SKIP_MDS_QUERY'], os.environ['JAX_PLATFORMS'])"
        assert libtpu.run_python(["-c", source], 60) == (0, "1 cpu\n")

    @pytest.mark.compilers
    @pytest.mark.parametrize("name", ["add", "matmul", "softmax", "flash_attention"])
    def test_the_examples_run_and_compile(self, command, name):
        require_compilers("tpu", "triton")
        status, out, _ = command("check", ROOT / "examples" / f"{name}.py", "--compile", "--json")
        compiled = {result["target"]: result["compiled"] for result in json.loads(out)["results"]}
        assert (status, compiled) == (0, {"cpu": None, "tpu": True, "triton": True})


@pytest.mark.quick
def test_the_command_finds_the_kernels_of_a_plain_script(command, write):
    status, out, err = command("check", write("script.py", SCRIPT), "--", "--flag")
    rows = [line.split() for line in out.split("\n\n")[0].splitlines()[1:]]
    assert status == 1
    assert [(row[0], "refused:" in row) for row in rows] == [
        *[("good", False)] * 3,
        *[("bad", False), ("bad", True), ("bad", True)],
    ]
    assert "script.py:9, in bad" in out
    assert "chatter ['--flag']" in err and "chatter" not in out


@pytest.mark.quick
def test_a_script_may_set_the_number_of_devices(tmp_path):
    source = """
        import jax
        jax.config.update("jax_num_cpu_devices", 3)
        import minipallas as pl
        x = jax.numpy.ones((8, 128))
        with pl.force_cpu_path("native"):
            assert pl.pallas_call(lambda x_ref, o_ref: o_ref.set(x_ref[...]), x)(x).min() == 1
        assert jax.device_count() == 3
    """
    (tmp_path / "script.py").write_text(textwrap.dedent(source))
    assert python("-m", "minipallas", "check", tmp_path / "script.py").stdout.count(" ok") == 3


@pytest.mark.parametrize("function", ["only_good", "good"])
def test_a_function_picks_kernels(command, write, function):
    status, out, _ = command("check", f"{write('script.py', SCRIPT)}:{function}", "--json")
    assert (status, {result["kernel"] for result in json.loads(out)["results"]}) == (0, {"good"})


def test_an_error_that_stops_the_script_is_reported(command, write):
    script = write("script.py", SCRIPT.replace("good(x_ref, o_ref)", "good(x_ref)"))
    status, out, _ = command("check", script)
    assert status == 1 and "KernelSignatureError" in out


@pytest.mark.parametrize(
    ("source", "words"),
    [
        (None, "cannot be read"),
        ("def f(:", "is not valid Python"),
        ("x = 1", "no kernel was called"),
        ("raise KeyError('mine')", "raised KeyError"),
        ("import sys; sys.exit(3)", "exited with 3"),
    ],
)
def test_a_script_that_cannot_be_checked(command, write, source, words):
    status, out, err = command("check", write("s.py", source) if source else "missing.py")
    assert (status, out) == (2, "")
    assert words in err and "minipallas/tools" not in err


def test_matrix(command):
    status, out, _ = command("matrix", "--json", "-t", "v5e", "-t", "rocm")
    matrices = json.loads(out)
    assert status == 0 and matrices["rocm"]["compiled"]
    assert "int64" not in matrices["v5e"]["dtypes"]
    assert set(matrices["v5e"]["native"]) == set(pl.get_target("v5e").matrix.rows)
    assert "TPU v5e" in command("matrix")[1]


def test_the_cpus_path_is_reported_as_a_call_would_take_it():
    with pl.force_cpu_path("native"):
        [result] = pl.check(elementwise(jnp.sin), f32(8, 128), targets="cpu").results
    assert "rules" not in result.path


def test_a_test_that_fails_leaves_its_file_not_checked(command, write):
    tests = "    def test_good(): launch(good)\n    def test_broken(): launch(nothing)\n"
    source = SCRIPT.partition("    if __name__")[0] + tests
    status, out, _ = command("check", write("test_unchecked_kernels.py", source), "-t", "tpu")
    assert status == 2 and "not checked: test_broken failed" in out


@pytest.mark.parametrize(("target", "status"), [("tpu", 1), ("triton", 0)])
def test_the_command_takes_each_targets_own_branch(command, write, target, status):
    branches = "tpu=lambda: launch(bad), default=lambda: launch(good)"
    choice = f"    jax.jit(lambda: jax.lax.platform_dependent({branches}))()"
    script = write("script.py", SCRIPT.partition("    if __name__")[0] + choice)
    assert command("check", script, "-t", target)[0] == status


@pytest.mark.quick
def test_the_function_takes_each_targets_own_branch():
    def portable(x):
        spectrum = elementwise(lambda x: jnp.fft.fft(x).real)
        return jax.lax.platform_dependent(
            x, tpu=elementwise(jnp.sin), cuda=spectrum, default=jnp.sin
        )

    report = pl.check(portable, f32(8, 128))
    assert [(x.target, x.ok) for x in report.results] == [("tpu", True), ("triton", False)]


def test_calls_from_one_line_are_merged_only_if_they_are_the_same():
    def copy(x, buffers):
        block = pl.BlockSpec((8, 128), lambda i: (i, 0), pipeline_mode=pl.Buffered(buffers))
        return pl.pallas_call(copy_kernel, x, grid=(2,), in_specs=[block], out_specs=block)(x)

    report = pl.check(lambda x: copy(copy(copy(x, 2), 1), 2), f32(16, 128), targets="tpu")
    assert len(report.results) == 2


@pytest.mark.parametrize(
    ("steps", "index", "words"),
    [
        (2, lambda i: i, "the last 4 of"),
        (2, lambda i: i + 1, "the first 8 of"),
        (2, lambda i: 2 * i, "at most 2048 of the 2560"),
        (3, lambda i: i, None),
    ],
)
def test_a_part_that_no_step_writes_is_told_of(steps, index, words):
    block, x = pl.BlockSpec((8, 128), lambda i: (index(i), 0)), f32(20, 128)
    call = pl.pallas_call(copy_kernel, x, grid=(steps,), in_specs=[block], out_specs=block)
    [result] = pl.check(call, x, targets="tpu").results
    assert result.ok and (words in result.warning if words else result.warning is None)


def checked_with(command, write, ending, *flags):
    start = textwrap.dedent(SCRIPT.partition("    if __name__")[0])
    script = write("script.py", f"{start}import numpy as np, pytest\ny = launch(good)\n{ending}")
    return command("check", script, "-t", "tpu", *flags)[:2]


@pytest.mark.quick
@pytest.mark.parametrize(
    "ending",
    [
        "if y.max() > 0: launch(bad)",
        "for _ in range(int(y[0, 0])):\n  launch(bad)",
        "n = y[0, 0].item()\nn and launch(bad)",
        "print(launch(bad) if y.any() else 0)",
        "def is_set(): return bool(y.any())\nif is_set():\n  launch(bad)",
        "try:\n  assert y.any()\n  launch(bad)\nexcept AssertionError:\n  pass",
        pytest.param(
            "if np.asarray(y).any(): launch(bad)",
            marks=pytest.mark.skipif(sys.version_info < (3, 12), reason="Buffers have no hook."),
        ),
    ],
)
def test_a_script_that_may_act_on_zeros_is_not_checked(command, write, ending):
    status, out = checked_with(command, write, ending, "--no-run")
    assert status == 2 and "may act on zeros" in out


@pytest.mark.quick
@pytest.mark.parametrize(
    "ending",
    [
        "print(y, float(y.sum()))\nassert not y.any()\nlaunch(good)",
        "np.testing.assert_allclose(y, 0)\njax.jit(lambda: launch(good) + y)()",
        "def main():\n  gap = float(jnp.abs(launch(good) - 2).max())\n  print(gap)\nmain()",
        "if np.allclose(y, 2):\n  print('right')",
        "with pytest.raises(NameError):\n  launch(lambda x, o: nothing)",
        "pl.check(pl.pallas_call(lambda: None, y), y)",
    ],
)
def test_a_script_that_only_reports_is_ok(command, write, ending):
    assert checked_with(command, write, ending, "--no-run")[0] == 0


def test_a_value_may_steer_a_later_cell(command, write):
    start = textwrap.dedent(SCRIPT.partition("    if __name__")[0])
    sources = [start, "n = int(launch(good)[0, 0])", "if n: launch(bad)"]
    cells = [{"cell_type": "code", "source": source} for source in sources]
    book = write("book.ipynb", json.dumps({"nbformat": 4, "cells": cells}))
    status, out, _ = command("check", book, "-t", "tpu", "--no-run")
    assert status == 2 and "book.ipynb[cell 2]:1 may act on zeros" in out


@pytest.mark.quick
def test_a_branch_on_real_values_is_followed(command, write):
    assert checked_with(command, write, "if y.max() > 0: launch(bad)")[0] == 1


@pytest.mark.quick
def test_a_kernel_whose_error_the_script_catches_is_not_checked(command, write):
    ending = "def broken(x, o): nothing\ntry: launch(broken)\nexcept Exception: pass"
    status, out = checked_with(command, write, ending)
    assert status == 2 and "not checked: tracing broken raised NameError" in out
