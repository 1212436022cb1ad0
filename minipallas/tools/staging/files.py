"""Source files of JAX as they are being patched, and the diff that results."""

from __future__ import annotations

import ast
import difflib
import itertools
import re
import symtable
import sys
from pathlib import Path

_USUAL_IMPORTS = {
    "jax.lax": ("lax", "from jax import lax"),
    "jax.numpy": ("jnp", "import jax.numpy as jnp"),
    "numpy": ("np", "import numpy as np"),
}


class SourceFile:
    """A file, by its path in JAX's repository. With no `root`, it is a new one."""

    def __init__(self, path: str, root: Path | None = None) -> None:
        self.path = path
        self.original = None if root is None else (root / path).read_bytes().decode()
        self.text = (self.original or "").replace("\r\n", "\n")
        symbols = symtable.symtable(self.text, path, "exec").get_symbols()
        self.names = {x.get_name() for x in symbols if x.is_assigned() or x.is_imported()}

    @property
    def licence(self) -> str:
        lines = self.text.splitlines(keepends=True)
        return "".join(itertools.takewhile(lambda line: line.startswith("#"), lines))

    def claim(self, wanted: str) -> str:
        """A name like `wanted` that means nothing else in this file."""
        candidates = itertools.chain([wanted], (f"{wanted}_{n}" for n in itertools.count(2)))
        name = next(x for x in candidates if x not in self.names)
        self.names.add(name)
        return name

    def append(self, code: str) -> None:
        self.text = f"{self.text.rstrip()}\n\n\n{code}" if self.text else code

    def insert(self, line: int, code: str) -> None:
        """Inserts `code` after the first `line` lines."""
        lines = re.findall(r".*\n|.+", self.text)
        self.text = "".join([*lines[:line], code, *lines[line:]])

    def module(self, module: str) -> str:
        """How this file refers to `module`, which is imported if it was not yet."""
        imports = [x for x in ast.parse(self.text).body if isinstance(x, _IMPORTS)]
        known = {path: name for statement in imports for path, name in _bindings(statement)}
        if module in known:
            return known[module]
        name, line = _USUAL_IMPORTS.get(module, (module, f"import {module}"))
        package = name.partition(".")[0]
        if package in self.names and known.get(package) != package:
            name = self.claim(f"_{name.replace('.', '_')}")
            line = f"import {module} as {name}"
        self.names.add(name.partition(".")[0])
        self.insert(_place_among(imports, module), line + "\n")
        return name

    @property
    def contents(self) -> str:
        """The new text, with the line ends of the old."""
        return self.text.replace("\n", "\r\n") if "\r\n" in (self.original or "") else self.text

    def diff(self) -> str:
        old = "/dev/null" if self.original is None else f"a/{self.path}"
        before, after = (re.findall(r".*\n|.+", x or "") for x in (self.original, self.contents))
        lines = [f"diff --git a/{self.path} b/{self.path}\n"]
        if self.original is None:
            lines.append("new file mode 100644\n")
        for line in difflib.unified_diff(before, after, old, f"b/{self.path}"):
            lines.append(line if line.endswith("\n") else f"{line}\n\\ No newline at end of file\n")
        return "".join(lines)


_IMPORTS = (ast.Import, ast.ImportFrom)


def _bindings(statement: ast.Import | ast.ImportFrom) -> list[tuple[str, str]]:
    """What an import statement imports, and under which names."""
    prefix = f"{statement.module}." if isinstance(statement, ast.ImportFrom) else ""
    return [(prefix + alias.name, alias.asname or alias.name) for alias in statement.names]


def is_standard(module: str) -> bool:
    return module.partition(".")[0] in sys.stdlib_module_names


def _place_among(imports: list[ast.Import | ast.ImportFrom], module: str) -> int:
    """The line for a new import. Imports are sorted by full name, the standard library's first."""

    def order(path: str) -> tuple[bool, str]:
        return not is_standard(path), path.lower()

    paths = {statement: _bindings(statement)[0][0] for statement in imports}
    earlier = [x for x in imports if order(paths[x]) < order(module)]
    later = [x for x in imports if x not in earlier]
    neighbour = paths[earlier[-1]] if earlier else "__future__"
    is_in_its_group = (
        is_standard(neighbour) == is_standard(module) and "__future__" not in neighbour
    )
    if earlier and (is_in_its_group or not later):
        return earlier[-1].end_lineno or 0
    return later[0].lineno - 1 if later else 0
