"""Shrinks blocks that overhang their arrays, where a kernel treats each of their rows alike.

Padding an array to whole blocks, and cutting the result down again, copies both. But if no op
mixes the rows of a block or asks where they are, any block size gives the same values, and one
that divides the array needs no copy.
"""

from __future__ import annotations

import collections
import dataclasses
import math
from collections.abc import Iterable, Sequence
from typing import Any

from ...core.language.helpers import cdiv
from ...core.language.specs import Blocked
from ...lowering.analysis.index_maps import axes_used
from ...lowering.ir import (
    Buffer,
    ChoiceOp,
    ForOp,
    IndexedOp,
    Kernel,
    LoadOp,
    Op,
    ProgramIdOp,
    StoreOp,
    Value,
)
from ...lowering.ir.indexing import Access, Index, Range
from ...lowering.rewriter import Rewriter

Dimension = tuple[Value, int]


class _Links:
    """Which dimensions of which values must have one size, and which sizes may not change."""

    def __init__(self, kernel: Kernel) -> None:
        self._neighbours: dict[Dimension, list[Dimension]] = collections.defaultdict(list)
        self.fixed: set[Dimension] = set()
        for op in kernel.body.walk():
            self._add(op)

    def reachable(self, start: Iterable[Dimension]) -> set[Dimension]:
        found, pending = set(), list(start)
        while pending:
            if (dimension := pending.pop()) not in found:
                found.add(dimension)
                pending += self._neighbours[dimension]
        return found

    def _link(self, a: Value, b: Value, pairs: Iterable[tuple[int, int]]) -> None:
        """Links these dimensions of `a` to those of `b`, and fixes the rest of `a`'s."""
        linked = {i: j for i, j in pairs if a.shape[i] == b.shape[j]}
        self.fixed.update((a, i) for i in range(a.ndim) if i not in linked)
        for i, j in linked.items():
            self._neighbours[a, i].append((b, j))
            self._neighbours[b, j].append((a, i))

    def _alike(self, *values: Value) -> None:
        for value in values[1:]:
            self._link(value, values[0], ((i, i) for i in range(value.ndim)))

    def _fix(self, *values: Value) -> None:
        self.fixed.update((value, i) for value in values for i in range(value.ndim))

    def _add(self, op: Op) -> None:
        if isinstance(op, LoadOp | StoreOp) and not op.static_index.has_arrays:
            self._access(op.access, op.results)
        elif isinstance(op, ForOp):
            for carried in zip(op.results, op.carry, op.carry_in(op.body), op.body.results):
                self._alike(*carried)
        elif isinstance(op, ChoiceOp):
            for results in zip(op.results, *(region.results for region in op.regions)):
                self._alike(*results)
        elif op.regions or not op.results or op.effectful:
            inner = [x for region in op.regions for x in (*region.args, *region.results)]
            self._fix(*op.operands, *op.results, *inner)
        else:
            self._follow(op)

    def _follow(self, op: Op) -> None:
        """An axis may have any size if the op treats each position along it alone."""
        follows, free = op.dimensions
        for operand, places in zip(op.operands, follows):
            pairs = [(i, j) for i, j in enumerate(places) if j is not None]
            free |= {j for _, j in pairs}
            for result in op.results:
                self._link(operand, result, pairs)
        self.fixed.update((x, i) for x in op.results for i in range(x.ndim) if i not in free)

    def _access(self, access: Access, results: Sequence[Value]) -> None:
        optional = [x for x in (access.mask, access.other) if x is not None]
        values = [*results, *access.values, *optional]
        self._alike(*values)
        value, index = values[0], access.index
        pairs = [
            (position, index.result_axis(position))
            for position, dim in enumerate(index.dims)
            if Index((dim,)).is_whole(access.ref.shape[position : position + 1])
        ]
        self._link(access.ref, value, pairs)
        self._link(value, access.ref, ((j, i) for i, j in pairs))


def _cut_dimension(buffer: Buffer, axis: int) -> int | None:
    """The dimension whose block index is the index of `axis`, if nothing else uses that index."""
    ops = list(buffer.index_map.walk())
    own = {op.result for op in ops if isinstance(op, ProgramIdOp) and op.axis == axis}
    found = [i for i, index in enumerate(buffer.index_map.results) if index in own]
    used = any(x in own for op in ops for x in op.operands)
    used |= any(x in own for op in ops for region in op.regions for x in region.results)
    plain = len(found) == 1 and not used and isinstance(buffer.block[found[0]], Blocked)
    return found[0] if plain else None


def without_overhang(kernel: Kernel, independent: Sequence[int]) -> Kernel:
    """`kernel` with smaller blocks along those `independent` axes where that is safe and helps."""
    for axis in set(independent) - axes_used(kernel.body):
        moving = [buffer for buffer in kernel.buffers if axis in axes_used(buffer.index_map)]
        cuts = {b: dim for b in moving if (dim := _cut_dimension(b, axis)) is not None}
        sizes = {(b.array.shape[dim], b.block_shape[dim]) for b, dim in cuts.items()}
        if len(cuts) < len(moving) or len(sizes) != 1:
            continue
        ((length, block),) = sizes
        if not length % block or kernel.grid[axis].size != cdiv(length, block):
            continue
        starts = {(b.ref, b.visible_dims.index(dim)) for b, dim in cuts.items()}
        links = _Links(kernel)
        rows = dict(linked := links.reachable(starts))
        shared = {b.ref for b in kernel.buffers if b not in cuts and b.role != "scratch"}
        if len(rows) == len(linked) and linked.isdisjoint(links.fixed) and shared.isdisjoint(rows):
            kernel = _Resizer(kernel, axis, rows, length, math.gcd(length, block)).run()
    return kernel


def _with_size(shape: Sequence[Any], position: int, size: Any) -> tuple[Any, ...]:
    return (*shape[:position], size, *shape[position + 1 :])


class _Resizer(Rewriter):
    """Gives the dimension `rows[value]` of each value a new size."""

    def __init__(self, kernel: Kernel, axis: int, rows: dict[Value, int], length: int, size: int):
        longer = dataclasses.replace(kernel.grid[axis], size=length // size)
        super().__init__(kernel.replace(grid=_with_size(kernel.grid, axis, longer)))
        self._rows, self._size = rows, size

    def like(self, value: Value) -> Value:
        new = super().like(value)
        if value in self._rows:
            shape = _with_size(value.shape, self._rows[value], self._size)
            new.type = dataclasses.replace(value.type, shape=shape)
        return new

    def rewrite_buffer(self, buffer: Buffer) -> Buffer:
        buffer = super().rewrite_buffer(buffer)
        if buffer.ref not in self._rows:
            return buffer
        ref = self.mapping[buffer.ref] = self.like(buffer.ref)
        dimension = buffer.visible_dims[self._rows[buffer.ref]]
        block = _with_size(buffer.block, dimension, Blocked(self._size))
        shape = ref.shape if buffer.role == "scratch" else buffer.array.shape
        array = dataclasses.replace(buffer.array, shape=shape)
        return dataclasses.replace(buffer, ref=ref, block=block, array=array)

    def rewrite_op(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        if isinstance(op, ProgramIdOp):
            return [self.grid_query(op.name, op.axis)]
        params = dict(op.params)
        if shape_param := op.definition.shape_param:
            params[shape_param] = self.like(op.result).shape
        elif isinstance(op, IndexedOp) and op.ref in self._rows:
            dims = _with_size(op.static_index.dims, self._rows[op.ref], Range(0, self._size))
            params["index"] = Index(dims)
        return self.copy(op, operands, params=params)
