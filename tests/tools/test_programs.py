"""`check` on code as it is: packages, tests, notebooks, folders, and code that asks for a chip."""

import json
import os
import signal
import subprocess
import sys
import textwrap

import pytest

from tests.helpers import ROOT, python

LIBRARY = """
    import jax, jax.numpy as jnp
    from jax.experimental import pallas as pl

    def double(x, rows=8):
        def doubling(x_ref, o_ref):
            o_ref[...] = x_ref.reshape(1, rows, 128)[0] * 2

        spec = pl.BlockSpec((pl.Element(rows), pl.Element(128)), lambda i: (rows * i, 0))
        grid = len(x) // rows
        return pl.pallas_call(doubling, x, grid=grid, in_specs=[spec], out_specs=spec)(x)
"""
CALL = "\n    double(jnp.ones((16, 128)))\n"
TESTS = """
    import jax.numpy as jnp, pytest
    from library import double

    @pytest.mark.parametrize("rows", [8, 4])
    def test_double(rows):
        assert double(jnp.ones((16, 128)), rows).min() == 2
"""


def notebook(*sources, indent=1):
    cells = [{"cell_type": "markdown", "source": ["from jax.experimental import pallas\n", "é"]}]
    cells += [{"cell_type": "code", "source": textwrap.dedent(x).splitlines(True)} for x in sources]
    return json.dumps({"cells": cells, "nbformat": 4}, indent=indent, ensure_ascii=False)


def verdicts(command, *words):
    status, out, said = command("check", *words, "--json")
    assert out, said
    return status, [(x["chip"], x["ok"]) for x in json.loads(out)["results"]], said


@pytest.mark.parametrize(
    "words",
    [
        ["pack/ops.py"],
        ["-m", "pack.ops"],
        ["-m", "pack.base:double", "--args", "bf16[16, 128]", "rows=16"],
    ],
)
def test_a_package(command, write, tmp_path, words):
    (tmp_path / "pack").mkdir()
    write("pack/__init__.py", ""), write("pack/base.py", LIBRARY)
    write("pack/ops.py", "\n    from .base import double, jnp" + CALL)
    assert verdicts(command, *words, "-t", "tpu")[:2] == (0, [("TPU v5e", True)])


def test_a_folder_with_tests_a_notebook_and_a_broken_script(write, tmp_path):
    write("library.py", LIBRARY), write("test_it.py", TESTS)
    write("broken.py", "import no_such_pallas"), write("deploy.py", "open('deployed', 'w')")
    setup = "!pip install \\\n  x\npip install y\nimport asyncio\nawait asyncio.sleep(0)"
    calls = "for n in [32]:\n    t = %timeit -o -n 1 double(jnp.ones((n, 128)))\ndouble?"
    write("book.ipynb", notebook(LIBRARY, "%%bash\nls", setup, calls))
    done = python("-m", "minipallas", "check", ".", "-t", "tpu", cwd=tmp_path, check=False)
    assert done.returncode == 2 and "broken.py: raised ModuleNotFoundError" in done.stderr
    assert done.stdout.count(" ok") == 2 and done.stdout.count("TilingError") == 1
    assert "book.ipynb[cell 2]:" in done.stdout and not (tmp_path / "deployed").exists()
    assert "deploy.py is not run" in done.stderr


@pytest.mark.parametrize("folder", [".", "src"])
def test_tests_run_after_a_call_at_import_and_with_pytests_path(write, tmp_path, folder):
    (tmp_path / "src").mkdir()
    write(f"{folder}/library.py", LIBRARY), write("test_it.py", TESTS + CALL)
    write("pytest.ini", "[pytest]\npythonpath = src")
    done = python("-m", "minipallas", "check", "test_it.py", "-t", "tpu", cwd=tmp_path, check=False)
    assert done.returncode == 1 and "TilingError" in done.stdout, done.stderr


def test_each_target_is_the_backend_of_its_own_run(command, write):
    write("chooser.py", "import jax\nROWS = {'tpu': 4}.get(jax.default_backend(), 8)")
    script = LIBRARY + "\n    import chooser\n    double(jnp.ones((16, 128)), chooser.ROWS)"
    status, found, _ = verdicts(command, write("k.py", script))
    assert (status, [ok for _, ok in found]) == (1, [True, False, True])


def test_code_that_never_asks_runs_once_and_another_run_stands_in(command, write):
    assert (
        verdicts(command, write("once.py", LIBRARY + CALL + "    print('ran')"))[2].count("ran")
        == 1
    )
    picky = LIBRARY + "\n    assert jax.default_backend() == 'cpu'" + CALL
    status, found, said = verdicts(command, write("picky.py", picky), "-t", "tpu")
    assert (status, found) == (2, [("TPU v5e", True), ("TPU v5e", False)])
    assert "Another run stands in" in said


@pytest.mark.parametrize(("steps", "flags"), [(2**31 - 1, []), (1, ["--no-run"])])
def test_a_kernel_that_is_not_executed(command, write, steps, flags):
    script = f"""
        import jax.numpy as jnp, minipallas as pl
        x = jnp.ones((8, 128))
        assert pl.pallas_call(lambda x, o: o.set(jnp.sin(x[...])), x, grid=({steps},))(x).all()
    """
    status, found, said = verdicts(command, write("k.py", script), "-t", "tpu", *flags)
    assert (status, [ok for _, ok in found]) == (2, [True, False]) and "not executed" in said


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        (["k.py:double", "--args", "float33[8]"], "cannot read 'float33[8]'"),
        (["k.py", "--args", "f32[8]"], "FILE:FUNCTION"),
        (["-m", "no.such"], "is no module"),
        (["bad.ipynb"], "is not a notebook"),
    ],
)
def test_what_cannot_be_run(command, write, words, complaint):
    write("k.py", LIBRARY), write("bad.ipynb", '{"cells": 3}')
    status, _, said = command("check", *words)
    assert status == 2 and complaint in said


def test_a_missing_compiler_is_status_2(command, write, monkeypatch):
    monkeypatch.setattr("minipallas.mosaic.libtpu.has_compiler", lambda _: False)
    assert verdicts(command, write("k.py", LIBRARY + CALL), "-t", "tpu", "--compile")[0] == 2


def test_ctrl_c_ends_a_script_that_is_stuck_in_xla(write, tmp_path):
    script = """
        import jax
        endless = jax.jit(lambda x: jax.lax.while_loop(lambda x: x > 0, lambda x: x * 1.5, x))
        endless(0.0)
        print("ready", flush=True)
        while True:
            try:
                endless(1.0).block_until_ready()
            except BaseException:
                pass
    """
    # A shell's background job ignores SIGINT, and so would a child of these tests.
    as_in_a_terminal = (
        "import runpy, signal; signal.signal(signal.SIGINT, signal.default_int_handler); "
        "runpy.run_module('minipallas', run_name='__main__')"
    )
    words = [sys.executable, "-c", as_in_a_terminal, "check", write("k.py", script)]
    environment = {**os.environ, "PYTHONPATH": str(ROOT)}
    with subprocess.Popen(words, stderr=subprocess.PIPE, env=environment) as process:
        try:
            assert b"ready\n" in process.stderr
            process.send_signal(signal.SIGINT)
            assert process.wait(60) in (130, -signal.SIGINT)
        finally:
            process.kill()


def test_the_plugin_checks_the_kernels_of_each_test(write, tmp_path):
    write("library.py", LIBRARY)
    words = (
        "-p",
        "minipallas.pytest_plugin",
        "--minipallas-check=tpu,sm80",
        write("test_it.py", TESTS),
    )
    out = python("-m", "pytest", *words, cwd=tmp_path, check=False).stdout
    assert "1 failed, 1 passed" in out and "TilingError" in out and "checked 2 calls" in out


@pytest.mark.parametrize(
    ("indent", "mark", "ending"), [(1, "", "\n"), (4, "\ufeff", "\r\n"), (None, "", "")]
)
def test_migrate_changes_only_a_notebooks_imports(command, tmp_path, indent, mark, ending):
    def text(line):
        cells = (
            f"%load_ext x\n{line}\nprint('é', 7\n  % 2)",
            "%%bash\nimport jax.pallas",
            "pl.get_global",
        )
        return (mark + notebook(*cells, indent=indent).replace("\n", ending)).encode()

    (path := tmp_path / "book.ipynb").write_bytes(text("from jax.experimental import pallas as pl"))
    status, out, _ = command("migrate", tmp_path)
    assert status == 0 and path.read_bytes() == text("import minipallas as pl")
    assert "book.ipynb:cell 4:1: jax.experimental.pallas.get_global" in out
