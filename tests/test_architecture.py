"""The rules that keep the package in shape, and what it needs around it."""

import ast
import shutil

import pytest

from tests.helpers import ROOT, python, run_source

PACKAGE = ROOT / "minipallas"
LEVELS = {"core": 0, "lowering": 1, "cpu": 2, "mosaic": 2, "triton": 2, "tools": 3}
SMOKE_TEST = """
    import numpy as np
    from {parent}minipallas import tpu, triton
    import {parent}minipallas as pl
    def kernel(x_ref, o_ref):
        o_ref[...] = x_ref[...] + 1
    x = np.zeros((8, 128), np.float32)
    for mode in (True, "checked", "mosaic", "triton"):
        assert (pl.pallas_call(kernel, x, interpret=mode)(x) == 1).all()
    assert pl.check(pl.pallas_call(kernel, x), x)
    print(pl.__file__)
"""


def imports():
    """(file, imported name) for every import in the package, with relative ones spelt out."""
    for path in sorted(PACKAGE.rglob("*.py")):
        file = path.relative_to(PACKAGE)
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                yield from ((file, alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                base = ["<own>", *file.parts][: -node.level] if node.level else []
                for alias in node.names:
                    yield file, ".".join([*base, *filter(None, [node.module]), alias.name])


def test_imports_point_one_way():
    for file, name in imports():
        own, (root, other, *_) = file.parts[0], [*name.split("."), ""]
        assert root != "minipallas", f"{file} has an absolute import"
        if root == "<own>" and own in LEVELS and other in LEVELS and other != own:
            assert LEVELS[other] < LEVELS[own], f"{file} imports {name}"


def test_one_file_touches_jaxs_private_modules():
    assert {str(file) for file, name in imports() if name.startswith("jax._src")} == {
        "core/compat.py"
    }
    assert not [x for x in imports() if x[1].startswith(("jax.extend", "jax.experimental.pallas"))]


@pytest.mark.quick
def test_running_and_lowering_load_no_upstream_pallas():
    source = (
        SMOKE_TEST.format(parent="")
        + """
    import sys, jax
    from tests.helpers import lowered_text
    for platform in ("cpu", "tpu", "cuda", "rocm"):
        lowered_text(jax.vmap(pl.pallas_call(kernel, x)), x[None], platform=platform)
    print([name for name in sys.modules if name.startswith("jax") and "pallas" in name])
    """
    )
    assert run_source(source).endswith("\n[]\n")


def test_importing_starts_no_backend():
    source = """
        import minipallas, minipallas.tpu, minipallas.triton, minipallas.tools.cli
        from jax._src import xla_bridge
        print(xla_bridge.backends_are_initialized())
    """
    assert run_source(source) == "False\n"


def test_a_copy_under_another_package_works(tmp_path):
    shutil.copytree(PACKAGE, tmp_path / "vendor" / "minipallas")
    out = run_source(SMOKE_TEST.format(parent="vendor."), cwd=tmp_path, path=tmp_path)
    assert out.startswith(str(tmp_path))


def test_a_built_wheel_works(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(PACKAGE, source / "minipallas", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    build = f"from setuptools import build_meta; build_meta.build_wheel({str(tmp_path)!r})"
    python("-c", build, cwd=source, path=source)
    shutil.unpack_archive(next(tmp_path.glob("*-py3-none-any.whl")), site, "zip")
    assert (site / "minipallas" / "py.typed").exists()
    assert run_source(SMOKE_TEST.format(parent=""), cwd=tmp_path, path=site).startswith(str(site))
