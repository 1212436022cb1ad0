"""`migrate`: points a source file's Pallas imports at minipallas, and changes no other byte."""

from __future__ import annotations

import ast
import contextlib
import dataclasses
import difflib
import importlib
import io
import os
import re
import shutil
import tempfile
import tokenize
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ...core.language.deprecation import Unimplemented
from ..running import notebooks
from ..running.programs import read_file
from ..text import tool_error
from .upstream import PUBLIC_SUFFIXES, ROOTS

_PACKAGE = __name__.partition(".tools.")[0]
_NEW_NAMES = {root + suffix: "minipallas" + suffix for root in ROOTS for suffix in PUBLIC_SUFFIXES}
_STAYS = {
    "ops": "stays JAX's own; call minipallas.install() first to run its kernels on minipallas",
    "mosaic_gpu": "is Mosaic GPU, which works beside minipallas only under minipallas.install()",
    "fuser": "is the fuser, which minipallas does not implement",
}
_WRITES_PYTHON = re.compile(r"%%(writefile|file) .*\.pyi?['\"]?|%%python3?")
_UPSTREAM = re.compile(r"jax\.(experimental\.)?pallas|from jax(\.experimental)? import .*pallas")
_FUNCTIONS = ast.FunctionDef, ast.AsyncFunctionDef


class _UnsafeEditError(Exception):
    """Says why a rewrite might break the file."""


@dataclasses.dataclass(frozen=True)
class Migration:
    """What becomes of one file.

    Attributes:
        gaps: (place in the file, name, why it is a gap) for each use of what minipallas lacks.
        names: the dotted names that it takes from other modules. Relative ones start with dots.
    """

    path: Path
    before: bytes
    after: bytes
    gaps: list[tuple[str, ...]]
    names: set[str]

    @property
    def changes(self) -> bool:
        return self.before != self.after

    def diff(self) -> bytes:
        name = os.fsencode(self.path)
        old, new = (data.splitlines(keepends=True) for data in (self.before, self.after))
        lines = difflib.diff_bytes(difflib.unified_diff, old, new, name, name)
        marker = b"\n\\ No newline at end of file\n"
        return b"".join(line if line.endswith((b"\n", b"\r")) else line + marker for line in lines)

    def write(self) -> None:
        """Replaces the file in one step, so that a failure leaves it as it was."""
        target = self.path.resolve()
        temporary = None
        try:
            handle, temporary = tempfile.mkstemp(prefix=f".{target.name}.", dir=target.parent)
            with os.fdopen(handle, "wb") as file:
                file.write(self.after)
                file.flush()
                os.fsync(handle)
            shutil.copymode(target, temporary)
            os.replace(temporary, target)
        except OSError as error:
            if temporary is not None:
                Path(temporary).unlink(missing_ok=True)
            raise tool_error(self.path, f"cannot be written ({error.strerror})") from None


def migrate(path: Path) -> Migration:
    rewrite = _migrate_notebook if path.suffix.lower() == ".ipynb" else _migrate_source
    try:
        return rewrite(path, read_file(path))
    except _UnsafeEditError as why:
        remedy = "Change that by hand, and migrate the file again."
        raise tool_error(path, f"is left alone, since {why}", remedy) from None


def _migrate_source(path: Path, before: bytes) -> Migration:
    try:
        head = re.sub(rb"\r\n?", b"\n", before)
        encoding, _ = tokenize.detect_encoding(io.BytesIO(head).readline)
        text = before.decode(encoding)
        editor = _Editor(text, _parsed(text))
    except (SyntaxError, ValueError, RecursionError) as error:
        raise tool_error(path, f"does not parse, and is left alone ({error})") from None
    if editor.edits and text.encode(encoding) != before:
        raise tool_error(path, f"is left alone, since {encoding} would not give back its bytes")
    after = editor.edited().encode(encoding) if editor.edits else before
    gaps = [(str(line), *gap) for line, *gap in sorted(set(editor.gaps))]
    return Migration(path, before, after, gaps, editor.names)


def _parsed(text: str) -> ast.Module:
    with warnings.catch_warnings(action="ignore"):
        return ast.parse(text)


def _migrate_notebook(path: Path, before: bytes) -> Migration:
    notebook = notebooks.Notebook.parse(before, path)
    changed, gaps, editor = dict[int, str](), list[tuple[str, ...]](), None
    names = set[str]()
    for number, source in notebook.cells.items():
        if (tree := _parsed_cell(source)) is not None:
            editor = _Editor(source, tree, editor)
            names |= editor.names
            changed |= {number: editor.edited()} if editor.edits else {}
            gaps += [(f"cell {number}:{line}", *gap) for line, *gap in sorted(set(editor.gaps))]
        elif "pallas" in source:
            raise tool_error(path, f"is left alone, since its cell {number} does not parse")
    for number, source in notebook.others.items():
        magic, _, body = source.lstrip().partition("\n")
        if _WRITES_PYTHON.fullmatch(magic.strip()) and (tree := _parsed_cell(body)) is not None:
            own, head = _Editor(body, tree), source.removesuffix(body)
            changed |= {number: head + own.edited()} if own.edits else {}
            first = head.count("\n")
            names |= own.names
            gaps += [
                (f"cell {number}:{first + line}", *gap) for line, *gap in sorted(set(own.gaps))
            ]
        elif _UPSTREAM.search(body):
            reason = "names upstream Pallas, but is not taken for Python; change it by hand"
            gaps.append((f"cell {number}", magic.split()[0], reason))
    mark = before[: len(before) - len(notebook.text.encode())]  # Of the byte order, if it has one.
    return Migration(path, before, mark + notebook.with_cells(changed).encode(), gaps, names)


def _parsed_cell(source: str) -> ast.Module | None:
    for text in (source, notebooks.as_python(source)):
        with contextlib.suppress(SyntaxError, ValueError, RecursionError):
            return _parsed(text)
    return None


def _dotted(node: ast.AST) -> str | None:
    names = []
    while isinstance(node, ast.Attribute):
        names.append(node.attr)
        node = node.value
    return ".".join([node.id, *reversed(names)]) if isinstance(node, ast.Name) else None


def _is_by_path(node: ast.AST) -> bool:
    """Whether `node` imports Pallas under no name, so that its uses spell out the whole path."""
    return isinstance(node, ast.Import) and any(
        alias.name in _NEW_NAMES and not alias.asname for alias in node.names
    )


def _imports_by_path(scope: ast.AST) -> Iterator[ast.AST]:
    """Those that bind a name in `scope` itself."""
    for node in ast.iter_child_nodes(scope):
        if _is_by_path(node):
            yield node
        elif not isinstance(node, (*_FUNCTIONS, ast.ClassDef, ast.expr)):
            yield from _imports_by_path(node)


def _takes_our_name(node: ast.AST) -> bool:
    """Whether `node` binds the name `minipallas` to something other than the package."""
    if isinstance(node, ast.Name):
        return node.id == "minipallas" and not isinstance(node.ctx, ast.Load)
    if isinstance(node, ast.ImportFrom):
        return any((x.asname or x.name) == "minipallas" for x in node.names)
    if isinstance(node, ast.alias):
        return node.asname == "minipallas" != node.name
    names = (getattr(node, field, None) for field in ("arg", "name", "rest"))
    return not isinstance(node, ast.keyword) and "minipallas" in names


def _gap(name: str) -> str | None:
    """Why a dotted name of upstream's, or of minipallas, will not work; None if it will."""
    if name == "jax._src.pallas" or name.startswith("jax._src.pallas."):
        return "is private to upstream Pallas"
    new_names = {**_NEW_NAMES, **{new: new for new in _NEW_NAMES.values()}}
    module, _, member = name.rpartition(".")
    if module not in new_names or name in new_names or member == "*":
        return None
    if new_names[module] == "minipallas" and member in _STAYS:
        return _STAYS[member]
    with warnings.catch_warnings(action="ignore"):
        ours = importlib.import_module(_PACKAGE + new_names[module].removeprefix("minipallas"))
        missing = isinstance(getattr(ours, member, Unimplemented(member)), Unimplemented)
    return "is not in minipallas" if missing else None


class _Editor:
    """Collects (start, end, replacement) for one file, or for a cell after `earlier` ones."""

    def __init__(self, text: str, tree: ast.AST, earlier: _Editor | None = None) -> None:
        self._text = text
        self._line_starts = [0, *(end.end() for end in re.finditer(r"\r\n?|\n", text))]
        # What each imported name stands for.
        self._meanings: dict[str, str] = earlier._meanings if earlier else {}
        self.edits: list[tuple[int, int, str]] = []
        self.gaps: list[tuple[int, str, str]] = []
        self.names: set[str] = set()
        # Whether there is an import by path anywhere, and whether there is one at the top level.
        self._by_path: bool = any(map(_is_by_path, ast.walk(tree)))
        self._is_global: bool = any(_imports_by_path(tree))
        self._is_taken: bool = any(map(_takes_our_name, ast.walk(tree)))
        if earlier is not None:
            self._by_path |= earlier._by_path
            self._is_global |= earlier._is_global
            self._is_taken |= earlier._is_taken
        if self._by_path and self._is_taken:
            raise _UnsafeEditError("it has a variable of its own called minipallas")
        self._functions = [node for node in ast.walk(tree) if isinstance(node, _FUNCTIONS)]
        for node in ast.walk(tree):
            if isinstance(node, ast.Import):
                self._import(node)
            elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
                self._import_from(node, node.module)
            elif isinstance(node, ast.ImportFrom):
                start = "." * node.level + (f"{node.module}." if node.module else "")
                self.names.update(start + alias.name for alias in node.names)
            elif isinstance(node, ast.Call):
                self._names_in_strings(node)
        attributes = [node for node in ast.walk(tree) if isinstance(node, ast.Attribute)]
        stays = {id(node.value) for node in attributes if node.attr in _STAYS}
        for node in attributes:
            self._use(node, id(node) in stays)

    def edited(self) -> str:
        text = self._text
        for start, end, replacement in sorted(self.edits, reverse=True):
            text = text[:start] + replacement + text[end:]
        if _parsed_cell(text) is None:
            raise _UnsafeEditError("it would not parse with its imports rewritten")
        return text

    def _offset(self, line: int, column: int) -> int:
        start = self._line_starts[line - 1]
        return start + len(self._text[start : start + column].encode()[:column].decode())

    def _span(self, node: Any) -> tuple[int, int]:
        return (
            self._offset(node.lineno, node.col_offset),
            self._offset(node.end_lineno, node.end_col_offset),
        )

    def _replace_path(self, node: ast.stmt | ast.expr | ast.alias, path: str, new: str) -> None:
        """Replaces the first spelling of a dotted `path` in `node`."""
        pattern = re.compile(r"[\s\\]*\.[\s\\]*".join(map(re.escape, path.split("."))))
        found = pattern.search(self._text, *self._span(node))
        if found is None:
            raise _UnsafeEditError(f"a comment or a bracket splits {path} on line {node.lineno}")
        self.edits.append((*found.span(), new))

    def _sees_import(self, use: ast.AST) -> bool:
        """Whether an import by path will have bound `minipallas` where `use` is."""
        start, _ = self._span(use)
        for function in reversed(self._functions):  # The innermost comes first.
            is_inside = self._span(function.body[0])[0] <= start < self._span(function)[1]
            if is_inside and (first := next(_imports_by_path(function), None)):
                return self._span(first)[0] < start
        return self._is_global

    def _note(self, line: int, name: str) -> None:
        self.names.add(name)
        parts = name.split(".")
        for length in range(2, len(parts) + 1):
            if reason := _gap(prefix := ".".join(parts[:length])):
                self.gaps.append((line, prefix, reason))
                return

    def _names_in_strings(self, call: ast.Call) -> None:
        """What `import_module` or `mock.patch` is given stays upstream's."""
        for node in call.args[:1]:
            name = node.value if isinstance(node, ast.Constant) else None
            if isinstance(name, str) and re.fullmatch(r"[\w.]+", name) and _UPSTREAM.match(name):
                self.names.add(name)
                reason = "is in a string, and so still upstream's; write minipallas there"
                self.gaps.append((node.lineno, name, reason))

    def _import(self, node: ast.Import) -> None:
        for alias in node.names:
            self._note(alias.lineno, alias.name)
            root = alias.name.partition(".")[0]
            self._meanings[alias.asname or root] = alias.name if alias.asname else root
            if alias.name in _NEW_NAMES:
                # `import jax.experimental.pallas` also binds `jax`, which the file may rely on.
                new = _NEW_NAMES[alias.name] if alias.asname else f"jax, {_NEW_NAMES[alias.name]}"
                self._replace_path(alias, alias.name, new)

    def _import_from(self, node: ast.ImportFrom, module: str) -> None:
        for alias in node.names:
            self._note(alias.lineno, f"{module}.{alias.name}")
            self._meanings[alias.asname or alias.name] = f"{module}.{alias.name}"
        if module in _NEW_NAMES:
            moving = [x for x in node.names if module not in ROOTS or x.name not in _STAYS]
            names = ", ".join(self._text[slice(*self._span(alias))] for alias in moving)
            statement = f"from {_NEW_NAMES[module]} import {names}"
        else:
            moving = [alias for alias in node.names if f"{module}.{alias.name}" in ROOTS]
            bindings = (f"minipallas as {alias.asname or alias.name}" for alias in moving)
            statement = f"import {', '.join(bindings)}"
        start, end = self._span(node)
        if len(moving) < len(node.names):
            self._split(node, moving, statement)
        elif module in _NEW_NAMES:
            self._replace_path(node, module, _NEW_NAMES[module])
        else:
            comments = re.findall(r"#[^\r\n]*", self._text[start:end])
            before = "".join(comment + self._separator(start) for comment in comments)
            self.edits.append((start, end, before + statement))

    def _separator(self, start: int) -> str:
        """What puts another statement before the one at `start`."""
        line_start = max(offset for offset in self._line_starts if offset <= start)
        indent = self._text[line_start:start]
        ending = re.compile(r"\r\n?|\n")
        newline = ending.search(self._text, start) or ending.search(self._text)
        return "; " if indent.strip() else (newline[0] if newline else "\n") + indent

    def _split(self, node: ast.ImportFrom, moving: list[ast.alias], statement: str) -> None:
        """Takes some names out of an import, into a statement before it."""
        if not moving:
            return
        start, _ = self._span(node)
        self.edits.append((start, start, statement + self._separator(start)))
        last_kept = max(i for i, alias in enumerate(node.names) if alias not in moving)
        parenthesised = self._text[self._span(node)[1] - 1] == ")"
        for position, alias in enumerate(node.names):
            if alias not in moving:
                continue
            first, last = self._span(alias)
            if position > last_kept and not parenthesised:
                first = self._span(node.names[position - 1])[1]
            elif comma := re.compile(r"(?:[\s\\]|#[^\r\n]*)*,[ \t]*").match(self._text, last):
                self.edits.append((last + comma[0].rindex(","), comma.end(), ""))
            self.edits.append((first, last, ""))

    def _use(self, node: ast.Attribute, stays: bool) -> None:
        written = _dotted(node)
        if written is None:
            return
        root, _, rest = written.partition(".")
        meaning = f"{self._meanings.get(root, '')}.{rest}"
        if root in self._meanings and not _gap(self._meanings[root]):
            self._note(node.lineno, meaning)
        if written in ROOTS and self._by_path and not stays:
            if not self._sees_import(node):
                use = f"{written} on line {node.lineno}"
                raise _UnsafeEditError(f"{use} is outside the scope of its import")
            self._replace_path(node, written, "minipallas")
        elif meaning in ROOTS and not stays:
            reason = "is still upstream's, as no import of it is here to rewrite; write minipallas"
            self.gaps.append((node.lineno, meaning, reason))
