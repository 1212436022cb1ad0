"""Lays out Python for JAX's source: ruff formats it, with two spaces a level and 80 columns."""

from __future__ import annotations

import ast
import importlib.util
import re
import subprocess
import sys
import textwrap

from ...core.subprocesses import summary
from ..text import tool_error

WIDTH = 80
_RUFF = ["format", "--isolated", f"--line-length={WIDTH}", "--config=indent-width=2", "-"]
# Ruff leaves the lines of comments and docstrings as long as they are.
_DOCSTRING = re.compile(r'(?ms)(?<=:\n)( +)"""(.*?)"""$')
_COMMENT = re.compile(r"(?m)^( *# )(.*)$")


def verbatim(text: str) -> ast.expr:
    """A node that is printed as `text`, which may be a comment."""
    return ast.Name(text)


def require_ruff() -> None:
    if importlib.util.find_spec("ruff") is None:
        remedy = 'Install the extra stage: pip install ".[stage]" in a checkout of minipallas.'
        raise tool_error("ruff", "is not installed, and it formats the patch", remedy)


def lay_out(tree: ast.Module | str) -> str:
    source = tree if isinstance(tree, str) else ast.unparse(ast.fix_missing_locations(tree))
    command = [sys.executable, "-m", "ruff", *_RUFF]
    done = subprocess.run(command, input=source, capture_output=True, encoding="utf-8")
    if done.returncode:
        problem = f"did not format the patch ({summary(done.stderr)})"
        raise tool_error("ruff", problem, "Install a newer ruff.")
    text = _DOCSTRING.sub(_docstring, done.stdout)
    return _COMMENT.sub(lambda comment: _wrapped(comment[2], comment[1]), text)


def _wrapped(text: str, indent: str) -> str:
    options = {"break_long_words": False, "break_on_hyphens": False}
    return textwrap.TextWrapper(WIDTH, indent, indent, **options).fill(text)  # type: ignore[arg-type]


def _docstring(match: re.Match[str]) -> str:
    indent = match[1]
    if max(map(len, match[0].splitlines())) <= WIDTH:
        return match[0]
    paragraphs = (" ".join(text.split()) for text in f'"""{match[2]}'.split("\n\n"))
    return "\n\n".join(_wrapped(text, indent) for text in paragraphs) + f'\n{indent}"""'
