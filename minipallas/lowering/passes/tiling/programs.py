"""Shares a step among more programs, along dimensions that nothing in the kernel mixes.

A *dimension* is a class of axes, of values and of written memories, that ops tie together by
following one with another. Two classes of one size may also be taken as one. It can be split if:

- every op is free along it, so that one position of it never depends on another;
- no array has it twice;
- every access to a written memory takes all of that memory's axis, and every block of that memory
  has the same size there, so that an element's position in the dimension never changes;
- every write to memory other than scratch has it, and the kernel has no other effect.

Then a program that keeps to some positions reads and writes only elements of those positions, and
what it computes for them is what the whole step did. Scratch that lacks the dimension holds values
that lack it, which each program computes for itself.
"""

from __future__ import annotations

import collections
import dataclasses
import math
from collections.abc import Hashable, Sequence

import numpy as np
from jax import lax

from ....core.language.grid import GridAxis
from ....core.language.specs import BlockDim, Blocked, Element
from ...analysis.variation import memory_of
from ...importer.kernel import whole_buffer
from ...ir import (
    AccessOp,
    AllocOp,
    Buffer,
    DotOp,
    Kernel,
    LoopOp,
    Op,
    Tiling,
    Type,
    Value,
)
from ...ir.indexing import Range
from .budget import Budget, halved
from .windows import Axes, Box, Cutter, Window

# An axis of a value or of an op's domain, or else `_MIXED`. One of each class stands for it.
_Dimension = Hashable
_MIXED = "mixed"


def split_into_programs(kernel: Kernel, budget: Budget) -> Kernel:
    """Adds an axis to the grid for each dimension that it splits. `ordered_axes` must be known."""
    dimensions = _Dimensions(kernel)
    sizes = _chosen_sizes(kernel, dimensions, budget)
    return _Splitter(kernel, dimensions, sizes).run() if sizes else kernel


class _Dimensions:
    """`splittable` has the size of each dimension that can be split."""

    def __init__(self, kernel: Kernel) -> None:
        self._parents: dict[_Dimension, _Dimension] = {}
        self._memory = memory_of(kernel)
        self._written = {self._memory.get(ref, ref) for ref in kernel.body.refs_written()}
        ops = list(kernel.body.walk())
        self.arrays = [x for op in ops for x in op.results if not x.is_ref]
        for buffer in kernel.buffers:
            self._tie_buffer(
                buffer, buffer if buffer.alias is None else kernel.buffers[buffer.alias]
            )
        for op in ops:
            self._tie_control_flow(op) if op.regions else self._tie_op(Axes.of(op))
        for value in self.arrays:
            for dimension, count in collections.Counter(self.of(value)).items():
                if count > 1:
                    self._tie(dimension, _MIXED)
        private = {x.ref for x in kernel.with_role("scratch")}
        private |= {op.result for op in ops if isinstance(op, AllocOp)}
        # A dot that lacked the dimension would be right, but every program would repeat it.
        required = [op.result for op in ops if isinstance(op, DotOp)]
        for op in (op for op in ops if op.effectful and not op.regions):
            if not isinstance(op, AccessOp) or not op.writes:
                required.clear()
                break
            if op.ref.root not in private:
                required.append(op.ref)
        self.splittable = self._common(required) if required else {}

    def of(self, value: Value) -> list[_Dimension]:
        return [self._find((value, axis)) for axis in range(value.ndim)]

    def of_domain(self, axes: Axes) -> list[_Dimension]:
        return [self._find((axes.op, axis)) for axis in range(len(axes.domain))]

    def _common(self, values: list[Value]) -> dict[_Dimension, int]:
        """The unmixed dimensions that every value has.

        If a value lacks one, a dimension of its own that has the same size is merged with it,
        provided that no array has both.
        """

        def unmixed(value: Value) -> dict[_Dimension, int]:
            pairs = zip(self.of(value), value.shape)
            return {d: n for d, n in pairs if n > 1 and d != self._find(_MIXED)}

        common = unmixed(values[0])
        for value in values[1:]:
            for dimension, size in list(common.items()):
                if dimension in (own := unmixed(value)):
                    continue
                taken = {d for x in self.arrays if dimension in self.of(x) for d in self.of(x)}
                alike = [d for d, n in own.items() if n == size and d not in (*taken, *common)]
                if alike:
                    self._tie(alike[0], dimension)
                else:
                    del common[dimension]
        return common

    def _find(self, axis: _Dimension) -> _Dimension:
        while (parent := self._parents.get(axis, axis)) != axis:
            self._parents[axis] = grandparent = self._parents.get(parent, parent)
            axis = grandparent
        return axis

    def _tie(self, first: _Dimension, second: _Dimension) -> None:
        """What stands for the class of `second` comes to stand for both."""
        self._parents[self._find(first)] = self._find(second)

    def _tie_buffer(self, buffer: Buffer, source: Buffer) -> None:
        """`source` is the input that `buffer` aliases, or else the buffer itself."""
        for position, block in enumerate(buffer.block):
            axes = [
                (x.ref, x.visible_dims.index(position))
                for x in (buffer, source)
                if position in x.visible_dims
            ]
            is_fixed = isinstance(block, Blocked) and block == source.block[position]
            for axis in axes:
                self._tie(axis, axes[0] if is_fixed and buffer.role != "prefetch" else _MIXED)

    def _tie_control_flow(self, op: Op) -> None:
        if isinstance(op, LoopOp):
            others = [op.carry, op.body.results, *map(op.carry_in, op.regions)]
        else:
            others = [region.results for region in op.regions]
        for result, *values in zip(op.results, *others):
            for value in values:
                for axis in range(result.ndim):
                    self._tie((result, axis), (value, axis))

    def _tie_op(self, axes: Axes) -> None:
        op = axes.op
        for operand, follows in zip(op.operands, axes.follows):
            if isinstance(op, AccessOp) and operand is op.ref:
                follows = self._followed_by_ref(op)
            for axis, target in enumerate(follows):
                self._tie((operand, axis), (op, target) if target in axes.free else _MIXED)
        for result in op.results if not isinstance(op, AllocOp) else ():
            for axis in range(result.ndim):
                self._tie((result, axis), (op, axis) if axis in axes.free else _MIXED)

    def _followed_by_ref(self, op: AccessOp) -> tuple[int | None, ...]:
        """What nothing writes is tied to nothing, since any program may read any of it."""
        if self._memory.get(op.ref.root, op.ref.root) not in self._written:
            return ()
        index = op.static_index
        follows = tuple(
            index.result_axis(position) if dim == Range(0, size) else None
            for position, (dim, size) in enumerate(zip(index.dims, op.ref.shape))
        )
        for axis in set(range(len(index.shape))).difference(follows):
            self._tie((op, axis), _MIXED)
        return follows


def _chosen_sizes(kernel: Kernel, dimensions: _Dimensions, budget: Budget) -> dict[_Dimension, int]:
    """Splits the long sides of large values, and goes on until the chip is busy."""
    full = dimensions.splittable
    sizes = dict(full)
    shapes = {(*zip(dimensions.of(x), x.shape),): None for x in dimensions.arrays}
    stacked = {dimension for shape in shapes for dimension, _ in shape[:-2]}
    if not any(isinstance(op, DotOp) for op in kernel.body.walk()):
        # Then a single row will do, but its elements are best read together.
        columns = {shape[-1][0] for shape in shapes if len(shape) > 1}
        stacked |= {shape[-2][0] for shape in shapes if len(shape) > 1} - columns

    def smaller(dimension: _Dimension) -> int | None:
        """The largest power of two that divides its size, and is less."""
        size = math.gcd(sizes[dimension], halved(sizes[dimension]) or 1)
        least = 1 if dimension in stacked else budget.least
        return size if least <= size < sizes[dimension] else None

    def in_large_values() -> list[_Dimension]:
        large = (x for x in shapes if budget.is_large([sizes.get(d, n) for d, n in x]))
        found = (d for shape in large for d, _ in shape if d in sizes)
        return [d for d in found if d in stacked or sizes[d] > budget.program_side]

    def are_too_few() -> bool:
        grid = [n for axis, n in enumerate(kernel.sizes) if axis not in kernel.ordered_axes]
        programs = math.prod(budget.programs if n is None else n for n in grid)
        return programs * math.prod(full[d] // n for d, n in sizes.items()) < budget.programs

    while wanted := [d for d in in_large_values() if smaller(d)] or [
        d for d in sizes if are_too_few() and smaller(d)
    ]:
        chosen = max(wanted, key=lambda d: (d in stacked, sizes[d]))
        sizes[chosen] = smaller(chosen) or 1
    return {d: n for d, n in sizes.items() if n < full[d]}


class _Splitter(Cutter):
    """Written memory shrinks to a program's part. Accesses to any other are moved to that part."""

    def __init__(
        self, kernel: Kernel, dimensions: _Dimensions, sizes: dict[_Dimension, int]
    ) -> None:
        self._dimensions, self._sizes = dimensions, sizes
        self._counts = {d: dimensions.splittable[d] // n for d, n in sizes.items()}
        self._axes = {d: axis for axis, d in enumerate(sizes, len(kernel.grid))}
        added = (GridAxis(count, independent=True) for count in self._counts.values())
        notes = (
            Tiling(f"a size of {count * sizes[d]} among {count} programs", kernel.location)
            for d, count in self._counts.items()
        )
        super().__init__(kernel.replace(grid=(*kernel.grid, *added), tiling=tuple(notes)))

    def _shape_of(self, value: Value) -> tuple[int, ...]:
        return tuple(self._sizes.get(d, n) for d, n in zip(self._dimensions.of(value), value.shape))

    def _type_of(self, value: Value) -> Type:
        return dataclasses.replace(value.type, shape=self._shape_of(value))

    def like(self, value: Value) -> Value:
        if self._shape_of(value) == value.shape:
            return super().like(value)
        return Value(self._type_of(value), name=value.name)

    def rewrite_buffer(self, buffer: Buffer) -> Buffer:
        pairs = zip(buffer.visible_dims, self._dimensions.of(buffer.ref))
        split = {position: d for position, d in pairs if d in self._sizes}
        if not split:
            return super().rewrite_buffer(buffer)
        ref = self.mapping[buffer.ref] = self.like(buffer.ref)
        if buffer.role == "scratch":
            own = whole_buffer("scratch", ref.type, ref.name, buffer.origin)
            return dataclasses.replace(own, ref=ref, location=buffer.location)
        block = list(buffer.block)
        with self.region() as index_map:
            self.rewrite_ops(buffer.index_map.ops)
            indices = self.lookup(buffer.index_map.results)
            for n, d in split.items():
                block[n], indices[n] = self._part_of_block(d, indices[n], buffer.array.shape[n])
            index_map.results = tuple(indices)
        return dataclasses.replace(buffer, ref=ref, block=tuple(block), index_map=index_map)

    def _part_of_block(self, d: _Dimension, index: Value, length: int) -> tuple[BlockDim, Value]:
        """A part of a ragged block may lie beyond the array, which only a window is masked for."""
        size, count = self._sizes[d], self._counts[d]
        if length > np.iinfo(np.int32).max - size * count:
            index = self.convert(index, np.int64)
        own = self.convert(self.grid_query("program_id", self._axes[d]), index.dtype)
        index = self.apply(lax.add, self.apply(lax.mul, index, count), own)
        if length % (size * count):
            return Element(size), self.apply(lax.mul, index, size)
        return Blocked(size), index

    def rewrite_op(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        axes = Axes.of(op)
        if not axes.free:
            return self.copy(op, operands)
        is_local = isinstance(op, AccessOp) and operands[0].shape != op.ref.shape
        box: Box = tuple(
            Window(0 if is_local else self._start(d), self._sizes[d])
            if d in self._sizes
            else Window(0, n)
            for d, n in zip(self._dimensions.of_domain(axes), axes.domain)
        )
        return self.cut(axes, operands, box)

    def _start(self, dimension: _Dimension) -> Value:
        piece = self.grid_query("program_id", self._axes[dimension])
        return self.apply(lax.mul, piece, self._sizes[dimension])
