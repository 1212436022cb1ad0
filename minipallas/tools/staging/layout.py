"""Lays out Python as JAX's source has it: two spaces a level, four to continue, 80 columns."""

from __future__ import annotations

import ast
import re
import textwrap

WIDTH = 80
_CONTINUATION = " " * 4
_STRING = re.compile(r"""("{3}|'{3}|"|')(?:\\.|(?!\1).)*\1""")
# Where an expression may break, the loosest binding first. Each match starts a new line.
_BREAKS = (
    r" (?=for )",
    r"(?<=,) ",
    r" (?=(?:if|else) )",
    r" (?=or )",
    r" (?=and )",
    r" (?=[<>=!]= |[<>] )",
    r" (?=[|^&] )",
    r" (?=[-+] )",
    r" (?=\S{1,2} )",
)
# What precedes the value of a statement, where brackets may be put round that value.
_LEAD = re.compile(r"(?:return|if|elif|while|for .*? in|.* (?:[-+*/|&^%@]|\*\*|//|<<|>>)?=) ")


def verbatim(text: str) -> ast.expr:
    """A node that is printed as `text`, which may be a comment."""
    return ast.Name(text)


def lay_out(tree: ast.Module | str) -> str:
    """The source of `tree`, with two blank lines between its statements. Changes the tree."""
    module = ast.parse(tree) if isinstance(tree, str) else tree
    docstrings = _take_docstrings(module)
    blocks = []
    for statement in module.body:
        lines: list[str] = []
        for line in ast.unparse(ast.fix_missing_locations(statement)).splitlines():
            text = _double_quoted(line.lstrip())
            indent = " " * ((len(line) - len(text)) // 2)
            if text in docstrings:
                lines += _docstring(docstrings[text], indent)
            elif line.lstrip().startswith("#"):
                lines += _prose(line.lstrip(" #"), indent + "# ")
            elif text or not lines[-1].endswith("):") or lines[-1].startswith("class"):
                lines += _statement(_without_tuple_brackets(text), indent)
        blocks.append("".join(f"{line}\n" for line in lines))
    return "\n\n".join(blocks)


def _double_quoted(text: str) -> str:
    def requote(match: re.Match[str]) -> str:
        plain = match[1] == "'" and '"' not in match[0] and "\\" not in match[0]
        return f'"{match[0][1:-1]}"' if plain else match[0]

    return _STRING.sub(requote, text)


def _take_docstrings(module: ast.Module) -> dict[str, str]:
    """Puts a marker in place of each, so that every statement is printed on one line."""
    found: dict[str, str] = {}
    for node in ast.walk(module):
        if isinstance(node, ast.FunctionDef | ast.ClassDef) and (text := ast.get_docstring(node)):
            marker = f"<docstring {len(found)}>"
            found[marker] = text.replace("\\", "\\\\").replace('"""', "'''")
            node.body[0] = ast.Expr(verbatim(marker))
    return found


def _prose(text: str, indent: str) -> list[str]:
    wrapper = textwrap.TextWrapper(
        WIDTH, indent, indent, break_long_words=False, break_on_hyphens=False
    )
    return wrapper.wrap(text)


def _docstring(text: str, indent: str) -> list[str]:
    single = f'{indent}"""{text}"""'
    if len(single) <= WIDTH and "\n" not in text and not text.endswith('"'):
        return [single]
    lines: list[str] = []
    for paragraph in f'"""{text}'.split("\n\n"):
        is_a_list = "\n " in paragraph
        for part in paragraph.splitlines() if is_a_list else [paragraph]:
            depth = len(part) - len(part.lstrip())
            lines += _prose(part.lstrip(), indent + " " * (depth // 2))
        lines.append("")
    return [*lines[:-1], f'{indent}"""']


def _outline(text: str) -> str:
    """`text` with an underscore for each character that is in a string or between brackets."""
    characters, depth = [], 0
    for character in _STRING.sub(lambda match: "_" * len(match[0]), text):
        depth -= character in ")]}"
        characters.append("_" if depth else character)
        depth += character in "([{"
    return "".join(characters)


def _without_tuple_brackets(text: str) -> str:
    """`a, b = (b, a)` is printed so, though nobody writes it so."""
    lead = _LEAD.match(_outline(text))
    if not lead or not re.fullmatch(r"\(_+\)", _outline(text[lead.end() :])):
        return text
    inner = text[lead.end() + 1 : -1]
    is_tuple = ", " in _outline(inner) and not re.search(r" for |:=|\byield\b", _outline(inner))
    return text[: lead.end()] + inner if is_tuple else text


def _statement(text: str, indent: str) -> list[str]:
    if len(indent + text) <= WIDTH:
        return [indent + text if text else ""]
    outline = _outline(text)
    if lead := _LEAD.match(outline):
        end = len(text) - outline.endswith(":")
        if " " in outline[lead.end() : end] or _opening(text, indent) is None:
            text = f"{text[: lead.end()]}({text[lead.end() : end]}){text[end:]}"
    return _open_brackets(text, indent)


def _opening(text: str, indent: str) -> re.Match[str] | None:
    """The last bracket that has something in it, and opens within the line's width."""
    brackets = re.finditer(r"[(\[{]_+[)\]}]", _outline(text))
    fitting = [match for match in brackets if len(indent) + match.start() < WIDTH]
    return fitting[-1] if fitting else None


def _open_brackets(text: str, indent: str) -> list[str]:
    bracket = _opening(text, indent)
    if bracket is None or len(indent + text) <= WIDTH:
        return [indent + text]
    start, end = bracket.start() + 1, bracket.end() - 1
    inner = _expression(text[start:end], indent + _CONTINUATION)
    # The outline needs balanced brackets, so the closing one is set aside while the rest breaks.
    first, *rest = _open_brackets("_" + text[end + 1 :], indent)
    return [indent + text[:start], *inner, first.replace("_", text[end], 1), *rest]


def _expression(text: str, indent: str) -> list[str]:
    """Between brackets a line may break anywhere."""
    if len(indent + text) <= WIDTH:
        return [indent + text]
    outline = _outline(text)
    for pattern in _BREAKS:
        if cuts := [match.start() for match in re.finditer(pattern, outline)]:
            parts = (text[a + 1 : b] for a, b in zip([-1, *cuts], [*cuts, len(text)]))
            return [line for part in parts for line in _expression(part, indent)]
    return _open_brackets(text, indent)
