"""Splits a grid axis that a kernel takes apart with `//` and `%`, to make its indices linear."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Sequence

import numpy as np

from ...core.grid import GridAxis
from ...cpu.affine import Affine, Axis
from ..importer.values import grid_query
from ..index_maps import MOST_POINTS, evaluate
from ..ir import Kernel, Op, Value
from ..rewriter import Rewriter, drop_dead_code


@dataclasses.dataclass(frozen=True)
class Part:
    """The name of an axis that splitting made: `axis` is the user's, and `how` is as in "// 4"."""

    axis: str
    how: str


def axis_labels(grid: Sequence[GridAxis]) -> list[str]:
    """What the user would call each axis."""
    labels, own = [], set[str]()
    for axis in grid:
        if axis.batched:
            labels.append("vmap")
            continue
        part = axis.name if isinstance(axis.name, Part) else Part(str(len(own)), "")
        own.add(part.axis)
        labels.append(f"{part.axis} {part.how}".strip())
    return labels


def split_axis(kernel: Kernel, axis: int) -> Kernel | None:
    """The same kernel, in the same order, with several axes for `axis`, if it is divided."""
    size = kernel.grid[axis].size
    if kernel.grid[axis].batched or size is None or size > MOST_POINTS:
        return None
    if not any(map(_divides, kernel.walk())):
        return None
    point = [
        np.arange(size, dtype=np.int32) if a == axis else None for a in range(len(kernel.grid))
    ]
    tables = {
        value: table.astype(np.int64)
        for region in (kernel.body, *(buffer.index_map for buffer in kernel.buffers))
        for value, table in evaluate(region, point).items()
        if table.ndim and table.dtype.kind in "iu"
    }
    periods = {_period(table) for x, table in tables.items() if x.producer and _divides(x.producer)}
    strides = [size]
    for period in sorted(periods | {1}, reverse=True):
        if period < strides[-1] and not strides[-1] % period:
            strides.append(period)
    if len(strides) < 3:
        return None
    return drop_dead_code(_Splitter(kernel, axis, strides, tables).run())


def _divides(op: Op) -> bool:
    return op.name in ("div", "rem") and op.result.dtype.kind in "iu"


def _period(table: np.ndarray) -> int:
    """Where the sequence first changes its step, as `i // n` and `i % n` do at n."""
    steps = np.diff(table)
    return int(np.argmax(steps != steps[0])) + 1 if steps.size else 1


class _Splitter(Rewriter):
    """`strides` run from the axis's size down to 1. `tables` hold values along the old axis."""

    def __init__(
        self, kernel: Kernel, axis: int, strides: list[int], tables: dict[Value, np.ndarray]
    ) -> None:
        self._axis, self._strides, self._tables = axis, strides[1:], tables
        own, parts = axis_labels(kernel.grid)[axis], []
        for outer, stride in itertools.pairwise(strides):
            how = [f"% {outer}"] * (outer < strides[0]) + [f"// {stride}"] * (stride > 1)
            parts.append(GridAxis(outer // stride, Part(own, " ".join(how))))
        self._digits = np.indices([part.size or 0 for part in parts]).reshape(len(parts), -1)
        super().__init__(
            kernel.replace(grid=(*kernel.grid[:axis], *parts, *kernel.grid[axis + 1 :]))
        )

    def _linear(self, table: np.ndarray) -> Affine | None:
        steps = table[self._strides] - table[0]
        if (table[0] + steps @ self._digits != table).any():
            return None
        terms = {Axis(self._axis + part): int(step) for part, step in enumerate(steps) if step}
        return Affine(int(table[0]), terms)

    def rewrite_op(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        form = None
        if op.name in ("program_id", "num_programs"):
            if (axis := op.params["axis"]) != self._axis:
                added = (len(self._strides) - 1) * (axis > self._axis)
                return [grid_query(self, op.name, axis + added)]
            form = self._linear(np.arange(self._digits.shape[1]))
        elif op.results and not op.regions and op.result in self._tables:
            form = self._linear(self._tables[op.result])
        if form is None:
            return self.copy(op, operands)
        index = form.build(self, op.result.dtype)
        return [index if isinstance(index, Value) else self.constant(index, op.result.dtype)]
