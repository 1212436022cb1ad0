"""Places in the user's source, for errors and for the locations in emitted IR."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import linecache
import os
import sys
import sysconfig
import warnings
from collections.abc import Callable, Mapping, Sequence
from types import FrameType
from typing import Any

import jax
import numpy as np


def _folder(module_file: str) -> str:
    return os.path.dirname(module_file) + os.sep


_LIBRARIES = (_folder(os.path.dirname(__file__)), _folder(jax.__file__), _folder(np.__file__))
# Kernels that ship inside JAX are user code as far as minipallas is concerned.
_SHIPPED_KERNELS = tuple(
    os.path.join(_folder(jax.__file__), *parts, "ops", "")
    for parts in (("experimental", "pallas"), ("pallas",))
)
_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep


@dataclasses.dataclass(frozen=True, slots=True)
class Location:
    """One line of source, and the `jax.named_scope`s inside the kernel in which it ran."""

    file: str
    line: int
    function: str = ""
    scopes: tuple[str, ...] = dataclasses.field(default=(), compare=False, repr=False)

    @property
    def text(self) -> str:
        """The source of the line, or "" if the file cannot be read."""
        return linecache.getline(self.file, self.line).strip()

    @property
    def short_file(self) -> str:
        """The path from the installed packages or the working directory, if it is under one."""
        if f"site-packages{os.sep}" in self.file:
            return self.file.rpartition(f"site-packages{os.sep}")[2]
        try:
            return self.file.removeprefix(os.getcwd() + os.sep)
        except OSError:
            return self.file

    @property
    def file_and_line(self) -> str:
        return f"{self.short_file}:{self.line}"

    def __str__(self) -> str:
        return f"{self.file_and_line}, in {self.function}" if self.function else self.file_and_line


@functools.lru_cache(maxsize=4096)
def is_user_file(file: str) -> bool:
    """Whether `file` is outside minipallas, JAX, NumPy and the standard library."""
    if file.startswith(_SHIPPED_KERNELS):
        return True
    if file.startswith(_LIBRARIES) or file.startswith("<frozen"):
        return False
    return not file.startswith(_STANDARD_LIBRARY) or "-packages" in file


def caller() -> Location | None:
    """The innermost line of user code on the Python stack."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code is not without_caller.__code__:
        # A dataclass's generated constructor has no file of its own.
        is_generated = (frame.f_code.co_filename, frame.f_code.co_name) == ("<string>", "__init__")
        if is_user_file(frame.f_code.co_filename) and not is_generated:
            return Location(frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name)
        frame = frame.f_back
    return None


def without_caller(fn: Callable[..., Any], *args: Any) -> Any:
    """Calls `fn` while a program runs, when the lines on the stack say nothing of a fault."""
    return fn(*args)


def definition(fn: Callable[..., Any]) -> Location | None:
    """Where `fn` is defined, looking through decorators and `functools.partial`."""
    fn = inspect.unwrap(fn)
    while isinstance(fn, functools.partial):
        fn = inspect.unwrap(fn.func)
    code = getattr(fn, "__code__", None)
    return Location(code.co_filename, code.co_firstlineno, code.co_name) if code else None


def kernel_name(kernel: Any) -> str:
    while isinstance(kernel, functools.partial):
        kernel = kernel.func
    return getattr(kernel, "__name__", type(kernel).__name__).strip("<>")


def paths(root: str, tree: Any) -> list[str]:
    """A name for each leaf of `tree`, such as "args[0]['q']"."""
    return [root + jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(tree)]


def leaf_names(fn: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[str]:
    """What `fn` calls each leaf of `(args, kwargs)`."""
    try:
        parameters = list(inspect.signature(fn).parameters.values())
    except (TypeError, ValueError):
        parameters = []
    titles = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    rest = next((p.name for p in parameters if p.kind is p.VAR_POSITIONAL), "refs")
    titles += [f"{rest}[{position}]" for position in range(len(args))]
    named = [*zip(titles, args), *sorted(kwargs.items())]
    return [name for title, tree in named for name in paths(title, tree)]


def warn(text: str, location: Location | None) -> None:
    """Gives a `RuntimeWarning` at a line of the user's."""
    file, line = (location.file, location.line) if location else ("", 0)
    warnings.warn_explicit(text, RuntimeWarning, file, line)
