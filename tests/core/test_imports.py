"""The files of `core` import each other in one direction."""

import ast
import graphlib

from tests.helpers import ROOT


def siblings_imported(path):
    """At any depth, so also inside functions and under `TYPE_CHECKING`."""
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom) and node.level:
            assert node.level == 1, f"{path.name} imports from outside core"
            yield from [node.module] if node.module else (alias.name for alias in node.names)


def test_imports_form_no_circle():
    paths = (ROOT / "minipallas" / "core").glob("*.py")
    graph = {path.stem: set(siblings_imported(path)) for path in paths}
    assert "compat" in graph["call"]
    graphlib.TopologicalSorter(graph).prepare()
