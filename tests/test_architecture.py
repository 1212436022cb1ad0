"""The rules that keep the package in shape, and what it needs around it."""

import ast
import graphlib
import inspect
import re
import shutil
import textwrap

import pytest

from minipallas.lowering.ir import DEFINITIONS
from minipallas.lowering.table import TABLE, Native
from minipallas.tools.check.targets import named_targets
from tests.helpers import ROOT, python, run_source

PACKAGE = ROOT / "minipallas"
LEVELS = {"core": 0, "lowering": 1, "cpu": 2, "mosaic": 2, "triton": 2, "transforms": 2, "tools": 3}
# Inside `lowering`, none of these imports a later one, even by way of another file.
LOWERING_ORDER = ["ir", "analysis", "builder", "importer", "rewriter", "passes"]
BACKEND_WORDS = {"cpu", "mosaic", "tpu", "libtpu", "triton", "gpu", "cuda", "rocm"}
# A type of the language, a key of `diff`'s JSON, and upstream's backends that we do not have.
NO_BACKENDS = re.compile(r"TpuMemorySpace|ulps_from_cpu|mosaic[._]gpu|tpu_sc")
MAY_NAME_A_BACKEND = {
    "core/compat.py": "JAX's private names",
    "core/language/lookalike.py": "upstream's modules",
    "core/language/memory.py": "the names of upstream's backends",
    "core/calls/meshes.py": "upstream's default platform for `lower_as_mlir`",
    "tools/install/handover.py": "the platforms of upstream's backends",
    "tools/install/staying.py": "upstream's modules",
    "tools/install/internals.py": "upstream's private modules",
    "tools/install/removed.py": "the modules that upstream has dropped",
    "tools/install/upstream.py": "upstream's public modules",
    "tools/staging/backends.py": "how upstream spells a rule",
    "tools/staging/library.py": "upstream's table of a GPU's library functions",
    "tools/workbench/upstream.py": "what upstream can lower, and with which compiler",
    "tools/workbench/upstream_ir.py": "upstream's bytecode",
    "tools/workbench/upstream_worker.py": "upstream's modules, in its own process",
}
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


def test_the_tools_import_a_backend_only_to_work_with_upstreams_kernels():
    backends = ("<own>.cpu.", "<own>.mosaic.", "<own>.triton.")
    files = (file for file, name in imports() if name.startswith(backends))
    assert {str(file) for file in files if file.parts[0] == "tools"} == {"tools/staging/library.py"}


def import_graph():
    """For each module, the modules whose names it uses, in any function and under any condition."""
    graph = {module_name(path.relative_to(PACKAGE)): set() for path in PACKAGE.rglob("*.py")}
    for file, name in imports():
        if name.startswith("<own>"):
            graph[module_name(file)].add(name if name in graph else name.rpartition(".")[0])
    return graph


def module_name(file):
    return ".".join(["<own>", *file.with_suffix("").parts]).removesuffix(".__init__")


def test_imports_form_no_circle():
    graph = import_graph()
    assert "<own>.core.compat" in graph["<own>.core.calls.call"]
    assert "<own>.mosaic.target" in graph["<own>.mosaic.backend"]  # That is inside a function.
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(graph)


def test_lowering_is_in_layers():
    def layer(module):
        _, package, part, *_ = [*module.split("."), "", ""]
        is_listed = package == "lowering" and part in LOWERING_ORDER
        return LOWERING_ORDER.index(part) if is_listed else -1

    graph, reached = import_graph(), {}
    for module in graphlib.TopologicalSorter(graph).static_order():
        reached[module] = graph[module].union(*(reached[other] for other in graph[module]))
        if layer(module) >= 0:
            assert not [x for x in reached[module] if layer(x) > layer(module)], module


def backends_named(path, in_messages):
    """The backends in a file's names and strings. Comments and docstrings may give examples."""
    tree = ast.parse(path.read_text(encoding="utf-8"))
    prose = {node.value for node in ast.walk(tree) if isinstance(node, ast.Expr)}
    words = set()
    for node in ast.walk(tree):
        if not (isinstance(node, ast.Constant) and node in prose):
            for text in (value for _, value in ast.iter_fields(node) if isinstance(value, str)):
                if in_messages or " " not in text:
                    text = NO_BACKENDS.sub("", text)
                    words.update(map(str.lower, re.findall(r"[A-Z]?[a-z]+|[A-Z]+", text)))
    return words & BACKEND_WORDS


def files_that_name_a_backend(folder, in_messages):
    paths = (PACKAGE / folder).rglob("*.py")
    return {str(x.relative_to(PACKAGE)) for x in paths if backends_named(x, in_messages)}


def test_lowering_names_no_backend():
    assert not files_that_name_a_backend("lowering", in_messages=True)


def test_core_and_the_tools_name_a_backend_only_for_jaxs_sake():
    """Help and advice may give a backend as an example."""
    named = [files_that_name_a_backend(x, in_messages=False) for x in ("core", "tools")]
    assert set.union(*named) == MAY_NAME_A_BACKEND.keys()


def test_an_ops_name_is_compared_only_with_names_that_exist():
    names = set()
    for path in (x for x in PACKAGE.rglob("*.py") if "simulat" not in x.parent.name):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Compare) and ast.unparse(node.left) == "op.name":
                other = node.comparators[0]
                parts = getattr(other, "elts", [other])
                names.update(x.value for x in parts if isinstance(x, ast.Constant))
    assert len(names) > 20
    assert not [x for x in names - DEFINITIONS.keys() if "." not in x]  # MLIR's have a dot.


def test_no_native_rule_only_raises():
    """A refusal is a `reject` rule, which `check` can see without emitting anything."""
    named_targets()  # This loads every backend's rules.
    emitters = {rule.action.emit for rule in TABLE if isinstance(rule.action, Native)}
    assert len(emitters) > 100
    for emit in emitters:
        (function,) = ast.parse(textwrap.dedent(inspect.getsource(emit))).body
        assert not any(isinstance(x, ast.Raise) for x in function.body), function.name


def test_one_file_touches_jaxs_private_modules():
    assert {str(file) for file, name in imports() if name.startswith("jax._src")} == {
        "core/compat.py"
    }
    assert not [x for x in imports() if x[1].startswith(("jax.extend", "jax.experimental.pallas"))]


def test_only_a_subprocess_imports_the_triton_package_or_jaxlibs_bindings():
    assert {str(file) for file, name in imports() if name.startswith("triton")} == {
        "triton/compilers/package_server.py"
    }
    sources = {path.name: path.read_text("utf-8") for path in PACKAGE.rglob("*.py")}
    assert [name for name, text in sources.items() if "jaxlib.triton." in text] == [
        "upstream_ir.py"
    ]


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
