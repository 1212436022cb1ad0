"""`minipallas migrate`."""

import os
import subprocess

import pytest

REWRITES = {
    "from jax.experimental import pallas as pl": "import minipallas as pl",
    "from jax.experimental import pallas": "import minipallas as pallas",
    "from jax import pallas as pl  # é": "import minipallas as pl  # é",
    "from jax import pallas": "import minipallas as pallas",
    "from jax import lax, pallas as pl": "import minipallas as pl\nfrom jax import lax",
    "import jax.pallas as pl": "import minipallas as pl",
    "import jax.pallas.triton as plt": "import minipallas.triton as plt",
    "from jax.pallas import tpu, triton as plt": "from minipallas import tpu, triton as plt",
    "from jax.pallas.tpu import VMEM": "from minipallas.tpu import VMEM",
    "import jax.pallas.tpu\njax.pallas.tpu.roll": "import jax, minipallas.tpu\nminipallas.tpu.roll",
    "import jax.experimental.pallas as pl": "import minipallas as pl",
    "import os, jax.experimental.pallas.tpu as pltpu": "import os, minipallas.tpu as pltpu",
    "from jax.experimental.pallas import tpu, triton": "from minipallas import tpu, triton",
    "from jax.experimental.pallas.tpu import (\n  VMEM,  # why\n)": (
        "from minipallas.tpu import (\n  VMEM,  # why\n)"
    ),
    "if 1:\n\tfrom jax.experimental import checkify, pallas as pl": (
        "if 1:\n\timport minipallas as pl\n\tfrom jax.experimental import checkify"
    ),
    "é = 'é'; from jax.experimental import pallas as pl, io_callback": (
        "é = 'é'; import minipallas as pl; from jax.experimental import io_callback"
    ),
    "from jax.experimental.pallas import fuser, tpu": (
        "from minipallas import tpu\nfrom jax.experimental.pallas import fuser"
    ),
    "import jax.experimental.pallas\njax.experimental.pallas.cdiv(jax.x, 2)": (
        "import jax, minipallas\nminipallas.cdiv(jax.x, 2)"
    ),
    "def f():\n import jax.pallas\n return lambda: jax.pallas.when": (
        "def f():\n import jax, minipallas\n return lambda: minipallas.when"
    ),
    "'from jax.experimental import pallas'  # import jax.experimental.pallas": None,
    "from jax.experimental.pallas.ops.tpu import flash_attention": None,
    "from .jax.experimental import pallas": None,
}
OLD, NEW = "from jax.experimental import pallas as pl", "import minipallas as pl"


@pytest.mark.parametrize(("before", "after"), REWRITES.items())
def test_imports(command, tmp_path, before, after):
    path = tmp_path / "a.py"
    path.write_text(before + "\n", encoding="utf-8")
    for _ in range(2):
        assert command("migrate", path)[0] == 0
        assert path.read_text(encoding="utf-8") == (after or before) + "\n"


@pytest.mark.quick
@pytest.mark.parametrize(
    ("template", "encoding"),
    [
        ("# é\r\n{}\r\nx = 'ü'\r\n", "utf-8"),
        ("{}\r\n\nx = 1\r# mixed, with no end", "utf-8-sig"),
        ("# -*- coding: latin-1 -*-\n# é\x85\x0c\n{}  \n", "latin-1"),
        ("# coding: shift_jis\ns = '表'; {}\n", "shift_jis"),
    ],
)
def test_every_other_byte_is_kept(command, tmp_path, template, encoding):
    path = tmp_path / "a.py"
    path.write_bytes(template.format(OLD).encode(encoding))
    path.chmod(0o751)
    (tmp_path / "link.py").symlink_to(path)
    command("migrate", tmp_path / "link.py")
    assert path.read_bytes() == template.format(NEW).encode(encoding)
    assert path.stat().st_mode & 0o777 == 0o751
    assert sorted(os.listdir(tmp_path)) == ["a.py", "link.py"]
    assert (tmp_path / "link.py").is_symlink()


def test_check_and_diff_write_nothing(command, write, tmp_path):
    path = tmp_path / write("a.py", OLD)
    assert command("migrate", "--check", ".")[0] == 1
    status, patch, _ = command("migrate", "--diff", "a.py")
    assert (status, path.read_text()) == (0, OLD)
    subprocess.run(["git", "apply", "-p0"], input=patch, text=True, check=True, timeout=60)
    assert path.read_text() == NEW
    assert command("migrate", "--check", ".")[0] == 0


def test_each_use_of_a_missing_name_is_listed(command, write):
    source = (
        f"{OLD}\nfrom jax.experimental.pallas import fuser\npl.load\npl.nonesuch(pl.get_global)"
    )
    lines = command("migrate", write("a.py", source))[1].splitlines()
    assert [line.split()[:2] for line in lines[1:-1]] == [
        ["a.py:2:", "jax.experimental.pallas.fuser"],
        ["a.py:4:", "jax.experimental.pallas.get_global"],
        ["a.py:4:", "jax.experimental.pallas.nonesuch"],
    ]


def test_a_use_with_no_import_of_its_own_is_listed(command, write):
    source = "import jax\nfrom jax import experimental as e\njax.pallas.when\ne.pallas.tpu.VMEM"
    lines = command("migrate", write("a.py", source))[1].splitlines()
    assert [line.split()[:2] for line in lines if "still upstream's" in line] == [
        ["a.py:3:", "jax.pallas"],
        ["a.py:4:", "jax.experimental.pallas"],
    ]


def test_a_file_that_does_not_parse_is_named_and_left_alone(command, write, tmp_path):
    write("broken.py", OLD + "\ndef f(:")
    write("good.py", OLD)
    (tmp_path / "env").mkdir()
    write("env/pyvenv.cfg", "")
    write("env/library.py", OLD)
    status, _, err = command("migrate", ".", "missing.py")
    assert status == 2 and "broken.py: does not parse" in err and "missing.py" in err
    changed = [path.name for path in tmp_path.rglob("*.py") if NEW in path.read_text()]
    assert changed == ["good.py"]


@pytest.mark.quick
@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("import jax.pallas\n(jax  # why\n.pallas.when)\njax.pallas.when", "jax.pallas on line 2"),
        ("import jax.pallas\n(jax).pallas.when", "a comment or a bracket"),
        ("def f(): import jax.pallas\ndef g(): jax.pallas.when", "line 2 is outside the scope"),
        ("def f(x=jax.pallas.when): import jax.pallas", "outside the scope"),
        ("class A:\n import jax.pallas\n def f(_): jax.pallas.when", "outside the scope"),
        ("import jax.pallas\ndef f(minipallas): jax.pallas.when", "called minipallas"),
        ("minipallas = 1\nimport jax.pallas", "called minipallas"),
    ],
)
def test_a_file_that_a_rewrite_would_break_is_left_alone(command, tmp_path, source, cause):
    (path := tmp_path / "a.py").write_text(source)
    status, _, err = command("migrate", path)
    assert (status, path.read_text()) == (2, source) and cause in err


def test_a_failed_write_leaves_the_file_whole(command, write, tmp_path, monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    write("a.py", OLD)
    monkeypatch.setattr(os, "fsync", full)
    status, _, err = command("migrate", "a.py")
    assert status == 2 and "No space left" in err
    assert [path.read_text() for path in tmp_path.iterdir()] == [OLD]


def book(*lines):
    return (
        b'{"nbformat": 4, "cells": [{"cell_type": "code", "source": [' + b"".join(lines) + b"]}]}"
    )


@pytest.mark.parametrize("head", [b"", b'"%%writefile kernels.py\\n",\n'])
def test_a_cell_keeps_every_other_byte(command, tmp_path, head):
    rest = b',\r\n  "a = 1\\n" ,\n"b = \\u0032"'
    (path := tmp_path / "book.ipynb").write_bytes(book(head, b'"import jax.pallas as pl\\n"', rest))
    assert command("migrate", path)[0] == 0
    assert path.read_bytes() == book(head, b'"import minipallas as pl\\n"', rest)


def test_what_names_upstream_in_a_string_or_a_shell_cell_is_told_of(command, write, tmp_path):
    source = "import importlib\nimportlib.import_module('jax.experimental.pallas.tpu')"
    (tmp_path / "book.ipynb").write_bytes(book(b"\"%%bash\\npython -c 'import jax.pallas'\""))
    out = command("migrate", write("old.py", source), "book.ipynb")[1]
    assert "old.py:2: jax.experimental.pallas.tpu is in a string" in out
    assert "book.ipynb:cell 1: %%bash names upstream" in out


@pytest.mark.parametrize(
    "line",
    [
        "from jax.experimental.pallas import tpu_sc as plsc",
        "import jax.pallas.mosaic_gpu as plgpu",
        "from jax._src.pallas.mosaic import sc_core",
        "pl.mosaic_gpu.kernel",
        'importlib.import_module("jax.experimental.pallas.mosaic_gpu")',
    ],
)
def test_what_shares_code_with_a_kernel_of_upstreams_stays(command, write, tmp_path, line):
    (tmp_path / "lib" / "util").mkdir(parents=True)
    staying = {
        "lib/foreign.py": f"{OLD}\n{line}\nfrom .util import row_of",
        "lib/util/rows.py": OLD,
        "lib/also_rows.py": f"{OLD}\nimport lib.util.rows",
    }
    others = {"lib/util/__init__.py": "from .rows import row_of", "lib/api.py": "from . import *"}
    for name, source in {**staying, **others, "lib/apart.py": OLD}.items():
        write(name, source)
    status, out, _ = command("migrate", ".")
    assert status == 0 and "1 file rewritten, 3 files for minipallas.install()" in out
    assert all((tmp_path / name).read_text() == source for name, source in staying.items())
    assert (tmp_path / "lib/apart.py").read_text() != OLD
