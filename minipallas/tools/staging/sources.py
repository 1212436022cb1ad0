"""Finds the definition of a live function or class, with its comments."""

from __future__ import annotations

import ast
import inspect
import io
import linecache
import tokenize
from types import CodeType
from typing import Any

from .layout import verbatim

Definition = ast.FunctionDef | ast.ClassDef


def definition_of(thing: Any) -> Definition | None:
    """A fresh tree for a plain function or a class. A lambda becomes a `def`."""
    try:
        file = inspect.getfile(thing)
        source = "".join(linecache.getlines(file))
        nodes = list(ast.walk(ast.parse(source)))
    except (OSError, SyntaxError, TypeError):
        return None
    if inspect.isclass(thing):
        named = (x for x in nodes if isinstance(x, ast.ClassDef) and x.name == thing.__name__)
        node: Any = next(named, None)
    else:
        node = _function(nodes, thing.__code__)
    if node is not None:
        _keep_comments(node, source)
        _keep_spelling_of_numbers(node, source)
    return node


def _function(nodes: list[ast.AST], code: CodeType) -> ast.FunctionDef | None:
    line = code.co_firstlineno
    for node in (x for x in nodes if isinstance(x, ast.FunctionDef) and x.name == code.co_name):
        if min([node.lineno, *(x.lineno for x in node.decorator_list)]) == line:
            return node
    lambdas = [x for x in nodes if isinstance(x, ast.Lambda) and x.lineno == line]
    if code.co_name != "<lambda>" or not lambdas:
        return None
    # Of nested lambdas the innermost is walked last, and so wins a tie.
    chosen = max(reversed(lambdas), key=lambda x: _instructions_within(x.body, code))
    function: Any = ast.parse("def _(): pass").body[0]
    function.args, function.body = chosen.args, [ast.copy_location(ast.Return(chosen.body), chosen)]
    return ast.copy_location(function, chosen)


def _instructions_within(node: Any, code: CodeType) -> int:
    start, end = (node.lineno, node.col_offset), (node.end_lineno, node.end_col_offset)
    return sum(
        start <= (line, column) and (end_line, end_column) <= end
        for line, end_line, column, end_column in code.co_positions()
        if line and column
    )


def _keep_comments(definition: Any, source: str) -> None:
    """Each comment goes above the statement that it is beside, or else the next one."""
    places = [
        (statement, block)
        for node in ast.walk(definition)
        for field in ("body", "orelse", "finalbody")
        if isinstance(block := getattr(node, field, None), list)
        for statement in block
        if not (isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant))
    ]
    places.sort(key=lambda place: place[0].lineno)
    for token in tokenize.generate_tokens(io.StringIO(source).readline):
        line = token.start[0]
        is_for_a_tool = token.string.startswith(("# type:", "# noqa"))
        if token.type == tokenize.COMMENT and line >= definition.lineno and not is_for_a_tool:
            for statement, block in (x for x in places if _last_own_line(x[0]) >= line):
                block.insert(block.index(statement), ast.Expr(verbatim(token.string)))
                break


def _last_own_line(statement: Any) -> int:
    return statement.lineno if hasattr(statement, "body") else statement.end_lineno


def _keep_spelling_of_numbers(definition: Definition, source: str) -> None:
    class Speller(ast.NodeTransformer):
        def visit_Constant(self, node: ast.Constant) -> ast.expr:
            is_number = type(node.value) in (int, float)
            text = ast.get_source_segment(source, node) if is_number else None
            return verbatim(text) if text and text.lower().startswith(("0x", "0b")) else node

    Speller().visit(definition)
