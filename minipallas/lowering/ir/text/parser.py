"""Reads the text of a kernel, so that a pass can be tested on a few lines of IR.

The text holds the grid, the buffers and the ops. A parsed kernel therefore has no locations, JAX
primitives, rules, integer facts, mesh or compiler parameters. No part of the text is ever run.
"""

from __future__ import annotations

import ast
import dataclasses
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
from jax import lax

from ....core.language.grid import GridAxis
from ....core.language.specs import Blocked, Element, Squeezed
from ..definition import Trait
from ..indexing import Dim, Gather, Index, Point, Range
from ..kernel import Buffer, Kernel, Ordering
from ..nodes import ArrayType, Op, RefType, Region, Type, Value
from ..ops import ConstantOp, ForeignOp
from ..ops.requirements import Fault
from .printer import NAME

_VALUE = rf"%(\d+|{NAME})(#\d+)?"
_ARRAY = r"(\w+)\[([\d?,]*)\]"
_BUFFER = (
    r"(prefetch|input|output|scratch) (%.*?>)"
    r"(?: aliases input (\d+))?(?:, block \((.*)\) of (\S+) at)?"
)
_STRING = r"'(?:[^'\\]|\\.)*'|\"(?:[^\"\\]|\\.)*\""
# The classes that a parameter may name.
_CLASSES = {
    kind.__name__: kind
    for kind in (
        *(Blocked, Element, Squeezed),
        *(lax.ConvDimensionNumbers, lax.GatherDimensionNumbers, lax.ScatterDimensionNumbers),
        *(lax.AccuracyMode, lax.GatherScatterMode, lax.RoundingMethod),
        *(lax.DotAlgorithmPreset, lax.Precision),
    )
}
# The printer leaves out a parameter that is False or None. These are the ones that are False.
_FLAGS = r"has_\w+|is_\w+|add|decrement|enabled|masked|reverse|writes"
# Parameters that hold code or other objects, of which only the text is kept.
_OPAQUE = ("fn", "jaxpr", "update_jaxpr", "results")


class ParseError(ValueError):
    """The text is not that of a kernel. The message names the line."""


@dataclasses.dataclass(frozen=True)
class _Line:
    number: int
    indent: int
    text: str


class _Opaque:
    """A parameter that cannot be made from its text. It prints as that text."""

    def __init__(self, text: str) -> None:
        self._text = text

    def __str__(self) -> str:
        return self._text


def parse_kernel(text: str) -> Kernel:
    """The inverse of `kernel_text(kernel, in_full=True)`. Each op must meet its type rule."""
    parser = _Parser(text)
    try:
        return parser.kernel()
    except (Fault, AttributeError, LookupError, OverflowError, TypeError, ValueError) as fault:
        # A type rule, NumPy or a constructor raises one of these for a parameter of the wrong kind.
        line = parser.line
        raise ParseError(f"line {line.number}: {fault}\n  {line.text}") from None


class _Parser:
    """Indentation marks the regions. `line` is the one that an error is about."""

    def __init__(self, text: str) -> None:
        lines = [
            _Line(number, len(line) - len(line.lstrip()), line.strip())
            for number, line in enumerate(text.split("\n"), 1)
        ]
        self._pending = [_Line(len(lines), -1, ""), *(x for x in reversed(lines) if x.text)]
        self._scope: dict[str, Value] = {}
        self._scratch: set[Value] = set()
        self.line = lines[0]

    def _next(self) -> str:
        self.line = self._pending.pop()
        return self.line.text

    def kernel(self) -> Kernel:
        name, grid = _groups(r"kernel (.+) grid\((.*)\)", self._next(), "`kernel NAME grid(...)`")
        axes = [_groups(r"(\d+|\?)( ordered)?", x, "an axis's size") for x in _items(grid)]
        buffers = []
        while self._next() != "body":
            buffers.append(self._buffer())
        self._scratch = {buffer.ref for buffer in buffers if buffer.role == "scratch"}
        body = self._region("")
        if self._next():
            raise Fault("this line is outside the body")
        ordering = Ordering("its text says so", is_avoidable=False)
        return Kernel(
            name,
            tuple(GridAxis(_size(size)) for size, _ in axes),
            tuple(buffers),
            body,
            ordered_axes={axis: ordering for axis, (_, word) in enumerate(axes) if word},
        )

    def _buffer(self) -> Buffer:
        role, typed, alias, sizes, whole = _groups(_BUFFER, self.line.text, "a buffer or `body`")
        (ref,) = self._define(typed)
        array = ArrayType(*_shape_and_dtype(whole)) if whole else ArrayType(ref.shape, ref.dtype)
        if whole:
            block = tuple(map(_block_dim, _items(sizes)))
            index_map = self._region("")
        else:
            block, zero = tuple(map(Blocked, ref.shape)), Value(ArrayType((), np.dtype(np.int32)))
            zero.producer = Op.make("constant", (), (zero,), {"value": np.zeros((), np.int32)})
            index_map = Region((), [zero.producer] if block else [], (zero,) * len(block))
        return Buffer(role, ref, role, array, block, index_map, int(alias) if alias else None)

    def _region(self, arguments: str) -> Region:
        """Reads the lines that are indented under the current one."""
        outer, indent = dict(self._scope), self.line.indent
        region = Region(self._define(arguments), [], ())
        while self._pending[-1].indent > indent and not region.results:
            if (text := self._next()).startswith("yield "):
                region.results = self._use(text.removeprefix("yield "))
            else:
                region.ops.append(self._op())
        if self._pending[-1].indent > indent:
            self._next()
            raise Fault("this line follows the `yield` of its region")
        self._scope = outer
        return region

    def _op(self) -> Op:
        line = self.line
        pattern = r"(?:(%.*?) = )?([\w.-]+)\((.*?)\)((?: \w+=.*)?)"
        results, name, uses, params = _groups(pattern, line.text, "an op, as in `%y: T = f(%x)`")
        operands, regions = self._use(uses), []
        while self._pending[-1].indent > line.indent:
            regions.append(self._region(*_groups(r"region\((.*)\)", self._next(), "`region(...)`")))
        self.line = line
        op = Op.make(name, operands, self._define(results, name == "alloc"), {}, tuple(regions))
        _set_parameters(op, params)
        for result in op.results:
            result.producer = op
        op.effectful = (
            op.has(Trait.EFFECT)
            or bool(op.params.get("volatile"))
            or any(inner.effectful for region in regions for inner in region.ops)
            or (isinstance(op, ForeignOp) and bool(op.writes or not op.results))
        )
        op.definition.check(op)
        return op

    def _define(self, text: str, may_be_scratch: bool = False) -> tuple[Value, ...]:
        """A target may list what the body allocates among the scratch buffers too."""
        values = []
        for item in _items(text):
            name, copy, type_ = _groups(rf"{_VALUE}: (.+)", item, "`%name: TYPE`")
            value = Value(_type(type_), name="" if name.isdigit() else name)
            known = self._scope.setdefault(f"%{name}{copy}", value)
            if known is not value and not (may_be_scratch and known in self._scratch):
                raise Fault(f"%{name}{copy} is defined already")
            values.append(known)
        return tuple(values)

    def _use(self, text: str) -> tuple[Value, ...]:
        names = _items(text)
        if unknown := [name for name in names if name not in self._scope]:
            raise Fault(f"{unknown[0]} is not defined here")
        return tuple(self._scope[name] for name in names)


def _groups(pattern: str, text: str, expected: str) -> tuple[Any, ...]:
    if (match := re.fullmatch(pattern, text)) is None:
        raise Fault(f"expected {expected}, but found {repr(text) if text else 'nothing'}")
    return match.groups("")


def _split(text: str, separator: str) -> Iterator[str]:
    """Cuts `text` at each match of `separator` that is outside brackets and strings."""
    depth = start = 0
    for token in re.finditer(rf"{_STRING}|(ref<|[(\[{{])|([)\]}}]|(?<=\])>)|({separator})", text):
        opens, closes, separates = token.groups()
        depth += bool(opens) - bool(closes)
        if separates and not depth:
            yield text[start : token.start()]
            start = token.end()
    yield text[start:]


def _items(text: str) -> list[str]:
    return [item.strip() for item in _split(text, ",")] if text else []


def _size(text: str) -> Any:
    return None if text in ("?", "_") else int(text)


def _shape_and_dtype(text: str) -> tuple[tuple[Any, ...], np.dtype]:
    dtype, sizes = _groups(_ARRAY, text, "a type, such as float32[8,128]")
    return tuple(map(_size, _items(sizes))), np.dtype(dtype)


def _type(text: str) -> Type:
    if ref := re.fullmatch(r"ref<(\w+), (.*)>", text):
        return RefType(*_shape_and_dtype(ref[2]), ref[1])
    return ArrayType(*_shape_and_dtype(text.removeprefix("weak ")), text.startswith("weak "))


def _block_dim(text: str) -> Any:
    return Squeezed() if text == "_" else Blocked(int(text)) if text.isdigit() else _literal(text)


def _set_parameters(op: Any, text: str) -> None:
    definition, params = op.definition, op.params
    _, *pairs = _split(text, r" (?=\w+=)")
    for key, _, value in (pair.partition("=") for pair in pairs):
        is_known = key in definition.params or key in definition.notes or key in definition.fixed
        if not is_known and not isinstance(op, ForeignOp):
            raise Fault(f"{op.name} has no parameter {key}")
        if value.endswith(("...", "[...]")):
            raise Fault(f"{key} is abridged, so print the kernel with in_full=True")
        if isinstance(op, ConstantOp):
            params[key] = _array(value, op.result)
        elif key == "index" and "masked" in definition.params:
            params[key] = _index(value)
        else:
            try:
                params[key] = _literal(value)
            except Fault:
                if key in definition.params and key not in _OPAQUE:
                    raise
                params[key] = _Opaque(value)
    for key in sorted({*definition.params, *definition.fixed} - params.keys()):
        params[key] = False if re.fullmatch(_FLAGS, key) or definition.fixed.get(key) else None
    if isinstance(index := params.get("index"), Index) and index.has_arrays:
        indices = next(dim.indices for dim in op.access.index.dims if isinstance(dim, Gather))
        params["index"] = dataclasses.replace(index, array_shape=indices.shape)


def _array(text: str, result: Value) -> np.ndarray:
    def number(item: str) -> Any:
        if item in ("True", "False"):
            return item == "True"
        if result.dtype.kind == "c":
            return complex(item)
        return int(item) if "int" in result.dtype.name else float(item)

    items = _items(text.removeprefix("[").removesuffix("]"))
    return np.array(list(map(number, items)), result.dtype).reshape(result.shape)


def _index(text: str) -> Index:
    def dim(item: str) -> Dim:
        if item == "[_]":
            return Gather(None)
        pattern = r"(_|-?\d+)(?::\+(_|\d+)(?:\*(\d+))?)?"
        start, size, stride = _groups(pattern, item, "an index, such as 3, _:+8*2 or [_]")
        return Range(_size(start), _size(size), int(stride or 1)) if size else Point(_size(start))

    dims, position = _groups(r"\[(.*)\](?:@(\d+))?", text, "an index in brackets")
    return Index(tuple(map(dim, _items(dims))), (), int(position or 0))


def _literal(text: str) -> Any:
    """A number, a string, a dtype, an instance of one of `_CLASSES`, or a tuple of those."""

    def convert(node: ast.expr) -> Any:
        match node:
            case ast.Tuple(items):
                return tuple(map(convert, items))
            case ast.Name(name):
                return float(name) if name in ("inf", "nan") else np.dtype(name)
            case ast.UnaryOp(ast.USub(), operand):
                return -convert(operand)
            case ast.Attribute(ast.Name(kind), member):
                return _CLASSES[kind][member]  # type: ignore[index]
            case ast.Call(ast.Name(kind), [], fields):
                return _CLASSES[kind](**{str(x.arg): convert(x.value) for x in fields})
            case ast.Constant(value):
                return value
        raise TypeError

    try:
        return convert(ast.parse(text, mode="eval").body)
    except (KeyError, SyntaxError, TypeError):
        raise Fault(f"cannot read the value {text!r}") from None
