"""The IR as text."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ...core.specs import Blocked, Squeezed
from .kernel import Buffer, Kernel
from .nodes import Op, Region, Value

_LONGEST_PARAMETER = 80


def kernel_text(kernel: Kernel) -> str:
    return "\n".join(_Printer().kernel(kernel))


class _Printer:
    def __init__(self) -> None:
        self._names: dict[Value, str] = {}

    def _name(self, value: Value) -> str:
        named = value.name if value.name.isidentifier() or "[" in value.name else ""
        return self._names.setdefault(value, f"%{named or len(self._names)}")

    def _list(self, values: Sequence[Value], typed: bool = False) -> str:
        return ", ".join(f"{self._name(x)}: {x.type}" if typed else self._name(x) for x in values)

    def kernel(self, kernel: Kernel) -> Iterator[str]:
        sizes = ", ".join("?" if axis.size is None else str(axis.size) for axis in kernel.grid)
        yield f"kernel {kernel.name} grid({sizes})"
        for buffer in kernel.buffers:
            yield from self._buffer(buffer)
        yield "  body"
        yield from self._region(kernel.body, "    ")

    def _buffer(self, buffer: Buffer) -> Iterator[str]:
        line = f"  {buffer.role} {self._list([buffer.ref], typed=True)}"
        if buffer.alias is not None:
            line += f" aliases input {buffer.alias}"
        if buffer.is_whole:
            yield line
            return
        block = ", ".join(
            "_" if isinstance(d, Squeezed) else str(d.block_size if isinstance(d, Blocked) else d)
            for d in buffer.block
        )
        yield f"{line}, block ({block}) of {buffer.array} at"
        yield from self._region(buffer.index_map, "    ")

    def _region(self, region: Region, indent: str) -> Iterator[str]:
        for op in region.ops:
            yield indent + self._op(op)
            for inner in op.regions:
                yield f"{indent}  region({self._list(inner.args, typed=True)})"
                yield from self._region(inner, indent + "    ")
        if region.results:
            yield f"{indent}yield {self._list(region.results)}"

    def _op(self, op: Op) -> str:
        results = f"{self._list(op.results, typed=True)} = " if op.results else ""
        shown = {k: v for k, v in op.params.items() if v is not None and v is not False}
        params = "".join(f" {key}={_parameter(value)}" for key, value in shown.items())
        return f"{results}{op.name}({self._list(op.operands)}){params}"


def _parameter(value: Any) -> str:
    if isinstance(value, np.ndarray) and value.ndim:
        return "[...]"
    text = " ".join((repr(value) if isinstance(value, str) else str(value)).split())
    return text if len(text) <= _LONGEST_PARAMETER else text[:_LONGEST_PARAMETER] + "..."
