"""Parses the text of a PTX module. It knows no instruction."""

from __future__ import annotations

import ast
import dataclasses
import os
import re
from collections.abc import Iterator

from ...core.errors import SimulatorGapError
from ...core.location import Location

_STRING = r'"(?:[^"\\\n]|\\.)*"'
_FILE = re.compile(rf"\.file\s+(\d+)\s+({_STRING})")
_COMMENT = re.compile(rf"({_STRING})|//[^\n]*|/\*.*?\*/", re.DOTALL)
_INLINE_ASSEMBLY = re.compile(r"// begin inline asm.*?// end inline asm", re.DOTALL)
_PIECE = re.compile(
    r"""\s*(?:
        (?P<brace>[{}])
      | (?P<label>[\w$%]+)\s*:(?!:)
      | (?P<line>\.(?:version|target|address_size|file|loc)\b[^\n]*)
      | (?P<section>\.section[^}]*})
      | (?:\.(?:visible|extern|weak)\s+)*\.(?P<kind>entry|func)\b(?P<header>[^{;]*);?
      | (?P<statement>[^;]*);
    )""",
    re.VERBOSE,
)
_HEADER = re.compile(r"\s*(?:\((.*?)\))?\s*([\w$]+)\s*(?:\((.*?)\))?", re.DOTALL)
_VARIABLE = re.compile(r"([\w$%]+)\s*(?:<(\d+)>|\[(\d*)\])?\s*(?:=\s*(\{.*\}|[^,]+))?", re.DOTALL)
_INSTRUCTION = re.compile(r"(?:@(!?\s*[\w$%]+)\s+)?([\w.:]+)(.*)", re.DOTALL)
_OPERAND = re.compile(r"\{[^}]*\}|\[[^\]]*\]|\([^)]*\)|[^,]+")
_SPACES = ("reg", "param", "local", "shared", "global", "const")
_TYPE = re.compile(r"pred|[bsuf]\d+(x2)?")


def gap(what: str, location: Location | None = None) -> SimulatorGapError:
    remedy = 'Check values with interpret="triton" or interpret=True.'
    return SimulatorGapError(target="PTX", op=what, location=location, remedy=remedy)


@dataclasses.dataclass(frozen=True)
class Variable:
    """Registers, or memory of `length` elements.

    Attributes:
        family: for `%r<8>`, how many registers there are.
        length: None where the launch decides it.
    """

    space: str
    type: str
    name: str
    family: int | None
    length: int | None
    initial: tuple[str, ...]


@dataclasses.dataclass(frozen=True)
class Label:
    name: str


@dataclasses.dataclass(frozen=True)
class Statement:
    """An instruction. `line` counts in the PTX, and `location` is in the source, if it says."""

    guard: str | None
    opcode: str
    operands: tuple[str, ...]
    line: int
    location: Location | None

    def __str__(self) -> str:
        return f"{self.opcode} (PTX line {self.line})"


@dataclasses.dataclass
class Scope:
    items: list[Variable | Label | Statement | Scope] = dataclasses.field(default_factory=list)


@dataclasses.dataclass(frozen=True)
class Function:
    name: str
    results: list[Variable]
    parameters: list[Variable]
    body: Scope


@dataclasses.dataclass(frozen=True)
class Module:
    """`functions` are those with a body. `variables` are the module's own."""

    entry: Function
    functions: dict[str, Function]
    variables: list[Variable]


def parse(ptx: str) -> Module:
    # LLVM counts the lines of inline assembly as if they stood in the source, after their op's.
    text = _INLINE_ASSEMBLY.sub(lambda found: re.sub(r"\.loc\s.*", "", found[0]), ptx)
    text = _COMMENT.sub(lambda found: found[1] or "\n" * found[0].count("\n"), text)
    files = {number: _unescaped(name) for number, name in _FILE.findall(text)}
    scopes, functions, entries = [Scope()], dict[str, Function](), list[Function]()
    next_scope, location, line, counted = Scope(), None, 1, 0
    for piece in _PIECE.finditer(text):
        start = piece.start(piece.lastgroup or 0)
        line, counted = line + text.count("\n", counted, start), start
        if piece["brace"] == "{":
            scopes[-1].items.append(next_scope)
            scopes.append(next_scope)
            next_scope = Scope()
        elif piece["brace"]:
            scopes.pop()
        elif piece["label"]:
            scopes[-1].items.append(Label(piece["label"]))
        elif found := re.match(r"\.loc\s+(\d+)\s+(\d+)", piece["line"] or ""):
            location = Location(files[found[1]], int(found[2]), "") if int(found[2]) else None
        elif piece["kind"] and not piece[0].endswith(";"):
            function = _function(piece["header"], next_scope)
            functions[function.name] = function
            if piece["kind"] == "entry":
                entries.append(function)
        elif statement := (piece["statement"] or "").strip():
            scopes[-1].items += _items(statement, line, location)
    if len(entries) != 1:
        raise gap(f"a module of {len(entries)} kernels")
    variables = [item for item in scopes[0].items if isinstance(item, Variable)]
    return Module(entries[0], functions, variables)


def _unescaped(string: str) -> str:
    """LLVM writes a string as C does, with each byte beyond ASCII in octal."""
    return os.fsdecode(ast.literal_eval(f"b{string}"))


def members(operand: str) -> list[str]:
    """The members of a vector or a list. Any other operand is its own only member."""
    return [member for member in operand.strip("{}()").split(",") if member]


def _function(header: str, body: Scope) -> Function:
    found = _HEADER.match(header)
    assert found is not None
    results, parameters = (
        [variable for text in (group or "").split(",") for variable in _variables(text)]
        for group in (found[1], found[3])
    )
    return Function(found[2], results, parameters, body)


def _items(text: str, line: int, location: Location | None) -> Iterator[Variable | Statement]:
    if text.startswith(".pragma"):
        return
    if text.startswith(".") and not text.startswith(".branchtargets"):
        yield from _variables(text)
        return
    found = _INSTRUCTION.match(text)
    if found is None:
        raise gap(f"the statement on PTX line {line}", location)
    guard, opcode, rest = found.groups()
    operands = tuple(_OPERAND.findall("".join(rest.split())))
    yield Statement(guard and "".join(guard.split()), opcode, operands, line, location)


def _variables(declaration: str) -> Iterator[Variable]:
    if not declaration.strip():
        return
    prefix = re.match(r"(\s*\.align\s+\d+|\s*\.[\w:]+)*", declaration)
    assert prefix is not None
    words = re.findall(r"\.(\w+)", prefix[0])
    space = next((word for word in words if word in _SPACES), None)
    type_ = next((word for word in words if _TYPE.fullmatch(word)), None)
    if space is None or type_ is None or not {"v2", "v4"}.isdisjoint(words):
        raise gap(f"the declaration {' '.join(prefix[0].split())}")
    for found in _VARIABLE.finditer(declaration, prefix.end()):
        name, family, length, initial = found.groups()
        yield Variable(
            space,
            type_,
            name,
            family=None if family is None else int(family),
            length=None if length == "" else int(length or 1),
            initial=tuple(members("".join((initial or "").split()))),
        )
