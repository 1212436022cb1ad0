"""Runs a user's code as it is: a script, a module, a file of tests or a notebook."""

from __future__ import annotations

import ast
import asyncio
import contextlib
import importlib.util
import inspect
import linecache
import os
import runpy
import sys
import traceback
import types
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from ...core.errors import ToolError
from ...core.location import is_user_file
from ..text import tool_error
from . import notebooks

_SKIPPED_FOLDERS = {"__pycache__", "node_modules", "site-packages"}


def source_files(paths: Iterable[Path], suffixes: tuple[str, ...]) -> Iterator[Path]:
    """The files given, and those in the folders given, outside virtual environments."""
    for path in paths:
        if not path.is_dir():
            yield path
        for folder, folders, files in os.walk(path):
            folders[:] = sorted(
                name
                for name in folders
                if not name.startswith(".")
                and name not in _SKIPPED_FOLDERS
                and not Path(folder, name, "pyvenv.cfg").exists()
            )
            yield from (Path(folder, x) for x in sorted(files) if x.endswith(suffixes))


def read_file(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise tool_error(path, f"cannot be read ({error.strerror})") from None


def parse_python(path: Path) -> ast.Module:
    """Raises a direct error unless `path` is a file that Python can parse."""
    try:
        compile(source := read_file(path), str(path), "exec", dont_inherit=True)
    except (SyntaxError, ValueError) as error:
        raise tool_error(path, f"is not valid Python ({error})") from None
    return ast.parse(source)


def failed(path: Path | str, failure: Exception) -> ToolError:
    """Shows the traceback of the user's own exception, from their file on."""
    frames = failure.__traceback__
    while frames is not None and not is_user_file(frames.tb_frame.f_code.co_filename):
        frames = frames.tb_next
    traceback.print_exception(type(failure), failure, frames)
    return tool_error(path, f"raised {type(failure).__name__}, as shown above")


@contextlib.contextmanager
def as_program(path: Path, arguments: Sequence[str] = ()) -> Iterator[None]:
    """Sets `sys.argv` and `sys.path` as `python path` would."""
    saved = sys.argv, list(sys.path)
    sys.argv = [str(path), *arguments]
    sys.path.insert(0, str(path.resolve().parent))
    try:
        yield
    finally:
        sys.argv, sys.path[:] = saved


def run_file(path: Path, name: str = "__main__") -> dict[str, Any]:
    """Runs a file by its absolute path, so that its lines are found if it changes directory."""
    return runpy.run_path(str(path.absolute()), run_name=name)


class Program:
    """Python to run in this process. `name` is what the user called it.

    Attributes:
        failed_tests: the names of the tests that have failed, if it has run some.
    """

    def __init__(self, name: Path, arguments: Sequence[str]) -> None:
        self.name, self.arguments = name, arguments
        self.failed_tests: list[str] = []

    def scope(self) -> contextlib.AbstractContextManager[None]:
        """The context in which the program runs."""
        return as_program(self.name, self.arguments)

    def run(self, as_main: bool) -> dict[str, Any]:
        """Runs the program, and returns its globals."""
        with self.scope():
            return run_file(self.name, "__main__" if as_main else self.name.stem)

    def tests(self) -> Program | None:
        """The program that runs this one's tests, if it has some."""
        kinds = ast.FunctionDef, ast.AsyncFunctionDef
        body = parse_python(self.name).body
        members = [
            *body,
            *(x for node in body if isinstance(node, ast.ClassDef) for x in node.body),
        ]
        has_tests = any(isinstance(x, kinds) and x.name.startswith("test") for x in members)
        return _Tests(self.name, self.arguments) if has_tests else None


class _Module(Program):
    def __init__(self, name: Path, arguments: Sequence[str], module: str, root: Path) -> None:
        super().__init__(name, arguments)
        self._module, self._root = module, root

    def scope(self) -> contextlib.AbstractContextManager[None]:
        return as_program(self._root / self.name.name, self.arguments)

    def run(self, as_main: bool) -> dict[str, Any]:
        with self.scope():
            try:
                found = importlib.util.find_spec(self._module)
            except ModuleNotFoundError as error:
                if not f"{self._module}.".startswith(f"{error.name}."):
                    raise
                found = None
            if found is None:
                raise tool_error(self.name, "is no module here, or in an installed package")
            if not as_main:
                return vars(importlib.import_module(self._module))
            sys.modules.pop(self._module, None)  # Its package may have imported it.
            return runpy.run_module(self._module, run_name="__main__", alter_sys=True)

    def tests(self) -> Program | None:
        return super().tests() if self.name.is_file() else None


class _Tests(Program):
    def run(self, as_main: bool) -> dict[str, Any]:
        """Runs pytest. A test that fails may have called some kernels, so that is only noted."""
        if importlib.util.find_spec("pytest") is None:
            raise tool_error(self.name, "has tests, and pytest is not installed")
        import pytest

        options = ["-q", "--tb=line", "-p", "no:cacheprovider", "-o", "addopts="]
        with as_program(self.name):
            status = pytest.main([str(self.name), *options, *self.arguments], plugins=[self])
        if status not in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED):
            raise tool_error(self.name, "pytest could not run its tests, as shown above")
        return {}

    def pytest_runtest_logreport(self, report: Any) -> None:
        if report.failed:
            self.failed_tests.append(report.nodeid.rpartition("::")[2])


class _Notebook(Program):
    def run(self, as_main: bool) -> dict[str, Any]:
        module = types.ModuleType("__main__")
        module.display = print  # type: ignore[attr-defined]
        cells = notebooks.Notebook.parse(read_file(self.name), self.name).cells
        with self.scope():
            for number, source in cells.items():
                file = f"{self.name.absolute()}[cell {number}]"
                linecache.cache[file] = len(source), None, source.splitlines(True), file
                if inspect.iscoroutine(awaited := eval(_compile_cell(source, file), vars(module))):
                    asyncio.run(awaited)
        return vars(module)

    def tests(self) -> None:
        return None


def _compile_cell(source: str, file: str) -> types.CodeType:
    """Compiles a cell, first as plain Python: a continued line such as `% n` looks like a magic."""
    for text in (source, notebooks.as_program(source)):
        try:
            return compile(text, file, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)
        except SyntaxError as error:
            problem = f"is not valid Python ({error.msg}, line {error.lineno})"
    raise tool_error(file, problem)


def module_program(module: str, arguments: Sequence[str]) -> Program:
    if not all(part.isidentifier() for part in module.split(".")):
        raise tool_error(module, "is not the name of a module", "Write it as package.module.")
    return _Module(Path(module), arguments, module, Path.cwd())


def file_program(path: Path, arguments: Sequence[str]) -> Program:
    """The program in a file. If it imports from its own package, it runs as a module of that."""
    if path.suffix.lower() == ".ipynb":
        return _Notebook(path, arguments)
    tree, root, names = parse_python(path), path.resolve().parent, [path.stem]
    while (root / "__init__.py").exists():
        root, names = root.parent, [root.name, *names]
    if len(names) > 1 and any(_imports_from(node, names[0]) for node in ast.walk(tree)):
        return _Module(path, arguments, ".".join(names).removesuffix(".__init__"), root)
    return Program(path, arguments)


def _imports_from(node: ast.AST, package: str) -> bool:
    if isinstance(node, ast.ImportFrom):
        return bool(node.level) or (node.module or "").partition(".")[0] == package
    return isinstance(node, ast.Import) and any(x.name.split(".")[0] == package for x in node.names)
