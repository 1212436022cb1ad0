"""Prints a kernel, one op to a line."""

from __future__ import annotations

import collections
import dataclasses
import enum
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ....core.language.specs import Blocked, Squeezed
from ..indexing import Index
from ..kernel import Buffer, Kernel
from ..nodes import ArrayType, Op, Region, Value

# The name of a value, such as `x_ref` or `refs[0].keys`.
NAME = r"[^\W\d]\w*(?:\[[^\[\]]*\]|\.\w+)*"
_LONGEST_PARAMETER = 80
_MOST_ELEMENTS = 8


def kernel_text(kernel: Kernel, in_full: bool = False) -> str:
    """The text of a kernel. Unless it is `in_full`, long parameters and weak types are left out."""
    return "\n".join(_Printer(in_full).kernel(kernel))


class _Printer:
    def __init__(self, in_full: bool) -> None:
        self._in_full = in_full
        self._names: dict[Value, str] = {}
        self._namesakes = collections.Counter[str]()

    def _name(self, value: Value) -> str:
        """A value without a name gets a number. The second that is called `x` is `x#2`."""
        if value not in self._names:
            name = value.name if re.fullmatch(NAME, value.name) else str(self._namesakes.total())
            self._namesakes[name] += 1
            count = self._namesakes[name]
            self._names[value] = f"%{name}#{count}" if count > 1 else f"%{name}"
        return self._names[value]

    def _uses(self, values: Sequence[Value]) -> str:
        return ", ".join(map(self._name, values))

    def _definitions(self, values: Sequence[Value]) -> str:
        def weak(value: Value) -> str:
            is_weak = isinstance(value.type, ArrayType) and value.type.weak
            return "weak " if is_weak and self._in_full else ""

        return ", ".join(f"{self._name(x)}: {weak(x)}{x.type}" for x in values)

    def kernel(self, kernel: Kernel) -> Iterator[str]:
        axes = (
            f"{'?' if size is None else size}{' ordered' if axis in kernel.ordered_axes else ''}"
            for axis, size in enumerate(kernel.sizes)
        )
        yield f"kernel {kernel.name} grid({', '.join(axes)})"
        for buffer in kernel.buffers:
            yield from self._buffer(buffer)
        yield "  body"
        yield from self._region(kernel.body, "    ")

    def _buffer(self, buffer: Buffer) -> Iterator[str]:
        line = f"  {buffer.role} {self._definitions([buffer.ref])}"
        if buffer.alias is not None:
            line += f" aliases input {buffer.alias}"
        if buffer.is_whole and buffer.ref.shape == buffer.array.shape:
            yield line
            return
        block = ", ".join(
            "_" if isinstance(d, Squeezed) else str(d.block_size if isinstance(d, Blocked) else d)
            for d in buffer.block
        )
        yield f"{line}, block ({block}) of {buffer.array} at"
        yield from self._region(buffer.index_map, "    ")
        for op in buffer.index_map.walk():  # Another buffer may have the same index map.
            for result in op.results:
                del self._names[result]

    def _region(self, region: Region, indent: str) -> Iterator[str]:
        for op in region.ops:
            yield indent + self._op(op)
            for inner in op.regions:
                yield f"{indent}  region({self._definitions(inner.args)})"
                yield from self._region(inner, indent + "    ")
        if region.results:
            yield f"{indent}yield {self._uses(region.results)}"

    def _op(self, op: Op) -> str:
        results = f"{self._definitions(op.results)} = " if op.results else ""
        shown = {k: v for k, v in op.params.items() if v is not None and v is not False}
        params = "".join(f" {key}={self._parameter(value)}" for key, value in shown.items())
        return f"{results}{op.name}({self._uses(op.operands)}){params}"

    def _parameter(self, value: Any) -> str:
        if isinstance(value, np.ndarray) and value.ndim:
            is_shown = self._in_full or value.size <= _MOST_ELEMENTS
            return f"[{', '.join(map(str, value.flat)) if is_shown else '...'}]"
        if isinstance(value, Index):
            is_moved = value.has_arrays and value.array_position
            return f"{value}@{value.array_position}" if is_moved else str(value)
        text = _literal(value)
        is_shown = self._in_full or len(text) <= _LONGEST_PARAMETER
        return text if is_shown else text[:_LONGEST_PARAMETER] + "..."


def _literal(value: Any) -> str:
    """Python's notation for a parameter, on one line, with plain numbers and names of dtypes."""
    if isinstance(value, enum.Enum):
        return f"{type(value).__name__}.{value.name}"
    if isinstance(value, str):
        return repr(value)
    if dataclasses.is_dataclass(value) or hasattr(value, "_fields"):
        names = getattr(value, "_fields", None) or [x.name for x in dataclasses.fields(value)]
        fields = ", ".join(f"{name}={_literal(getattr(value, name))}" for name in names)
        return f"{type(value).__name__}({fields})"
    if isinstance(value, tuple | list):
        return f"({', '.join(map(_literal, value))}{',' if len(value) == 1 else ''})"
    return " ".join(str(value).split())
