"""Tells where a script may have missed a call: by acting on made-up zeros, or hiding an error."""

from __future__ import annotations

import ast
import builtins
import contextlib
import functools
import inspect
import linecache
import re
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from types import FrameType, ModuleType
from typing import Any
from unittest import mock

import jax

from ...core import compat
from ...core.location import is_user_file

_PACKAGE = __name__.partition(".tools.")[0]
# The methods by which Python or NumPy gets an array's value, other than as text.
_READS = (
    *(f"__{name}__" for name in "bool int index float complex array buffer dlpack".split()),
    "item",
    "tolist",
)
_COMPILERS = f"{_PACKAGE}.", "jax._src.interpreters."
_RUNNERS = f"{_PACKAGE}.", "_pytest."
_PLAIN_MODULES = "numpy", "numpy.linalg", "numpy.testing", "jax.numpy", "math", "sys", "time"
_PLAIN_BUILTINS = "print bool int float complex str repr abs round min max len".split()
_LOOPS = ast.For, ast.While, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp


@contextlib.contextmanager
def watching_reads(is_wanted: Callable[[], bool], tell: Callable[[str], None]) -> Iterator[None]:
    """While `is_wanted`, tells where each read of an array is that may decide what is called."""

    def watched(real: Any) -> Any:
        def read(*args: Any, **kwargs: Any) -> Any:
            if is_wanted() and (frames := _readers(sys._getframe(1))) and _may_steer(frames):
                tell(f"{Path(frames[0].f_code.co_filename).name}:{frames[0].f_lineno}")
            return real(*args, **kwargs)

        return read

    with contextlib.ExitStack() as patches:
        for name in _READS:
            if real := getattr(compat.ArrayImpl, name, None):
                patches.enter_context(mock.patch.object(compat.ArrayImpl, name, watched(real)))
        yield


def is_hidden(error: Exception) -> bool:
    """Whether an error was caught by other than a tool of ours, or a test that expects it."""
    if (catcher := error.__traceback__) is None:
        return True
    blocks = (x for x in _around(catcher.tb_frame, catcher.tb_lineno) if isinstance(x, ast.With))
    return not _module(catcher.tb_frame).startswith(f"{_PACKAGE}.tools.") and not any(
        re.search(r"(\braises|Raises\w*)\(", ast.unparse(item)) for x in blocks for item in x.items
    )


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _readers(frame: FrameType | None) -> list[FrameType]:
    """The user's frames from the innermost on, or none if a compiler reads the value."""
    found: list[FrameType] = []
    while frame and not _module(frame).startswith(_RUNNERS if found else _COMPILERS):
        found += [frame] if is_user_file(frame.f_code.co_filename) else []
        frame = frame.f_back
    return found


def _may_steer(frames: list[FrameType]) -> bool:
    """It cannot if the value is only printed or asserted, or if no kernel can be called later."""
    around = _around(frames[0], frames[0].f_lineno)
    on_line = [*around[-1:], *(x for x in around if x.lineno == frames[0].f_lineno)]
    is_caught = any(isinstance(x, ast.Try | ast.TryStar) for x in around)
    is_report = around and not is_caught and all(_only_reports(x, frames[0]) for x in on_line)
    return not is_report and (not _is_the_end(frames[-1]) or any(map(_may_call_later, frames)))


def _is_the_end(frame: FrameType) -> bool:
    """Whether no code takes up a frame's work, as it does that of a cell, a fixture or a thread."""
    if frame.f_code.co_name == "<module>":
        return _module(frame) == "__main__" and frame.f_code.co_filename.endswith(".py")
    is_named = frame.f_back is not None and _module(frame.f_back).startswith(f"{_PACKAGE}.tools.")
    return is_named or frame.f_code.co_name.startswith("test")


def _only_reports(statement: ast.AST, frame: FrameType) -> bool:
    if isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Call):
        if not re.fullmatch(r"print|.*\.assert\w+", ast.unparse(statement.value.func)):
            return False
    elif not isinstance(statement, ast.Assert):
        return False
    choices = (x for x in ast.walk(statement) if isinstance(x, (ast.IfExp, ast.BoolOp, *_LOOPS)))
    return not any(_may_launch(x, frame) for choice in choices for x in ast.walk(choice))


def _may_call_later(frame: FrameType) -> bool:
    """Whether what is left of a frame's code may call a kernel. With no source, it may."""
    around, at = _around(frame, frame.f_lineno), inspect.getframeinfo(frame, 0).positions
    if not around or at is None or at.col_offset is None:
        return True
    functions = [x for x in around if getattr(x, "name", None) == frame.f_code.co_name]
    scope = functions[-1] if functions else _tree(frame)
    start, end = (at.lineno, at.col_offset), (at.end_lineno, at.end_col_offset)
    over = set[ast.AST]()
    for node in ast.walk(scope):
        if isinstance(node, ast.Call) and (_span(node) == (start, end) or _span(node)[1] <= start):
            over.update(ast.walk(node))
    for node in ast.walk(scope):
        if isinstance(node, (*_LOOPS, ast.IfExp)) and _span(node)[0] <= start < _span(node)[1]:
            over.difference_update(ast.walk(node))
    return any(_may_launch(node, frame) for node in ast.walk(scope) if node not in over)


def _may_launch(node: ast.AST, frame: FrameType) -> bool:
    """Whether `node` is a call, other than of a few builtins and modules, or an array's method."""
    if not isinstance(node, ast.Call):
        return False
    root, *path = ast.unparse(node.func).split(".")
    value = {**vars(builtins), **frame.f_globals, **frame.f_locals}.get(root)
    if isinstance(value, ModuleType):
        return ".".join([value.__name__, *path[:-1]]) not in _PLAIN_MODULES
    if isinstance(node.func, ast.Attribute):
        return not hasattr(jax.Array, node.func.attr)
    return root not in _PLAIN_BUILTINS or value is not getattr(builtins, root)


def _span(node: Any) -> tuple[Any, Any]:
    return (node.lineno, node.col_offset), (node.end_lineno, node.end_col_offset)


def _around(frame: FrameType, line: int) -> list[ast.stmt]:
    """The statements that hold a line, from the outermost on."""
    statements = (x for x in ast.walk(_tree(frame)) if isinstance(x, ast.stmt))
    return [x for x in statements if x.lineno <= line <= (x.end_lineno or 0)]


def _tree(frame: FrameType) -> ast.Module:
    return _parsed("".join(linecache.getlines(frame.f_code.co_filename)))


@functools.lru_cache(32)
def _parsed(source: str) -> ast.Module:
    try:
        return ast.parse(source)
    except (SyntaxError, ValueError):
        return ast.Module([], [])
