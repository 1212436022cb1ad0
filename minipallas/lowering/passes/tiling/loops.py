"""Computes large values a tile at a time, in the loops that `plan.py` chooses.

The tiles of a nest cover its shape exactly once, so a width of 576 is computed as 576. Each op is
cut along its free axes only, which gives that part of its results. A reduction or a dot is also cut
along the axes that it combines, and floats are then combined in 32 bits or more.
"""

from __future__ import annotations

import collections
from collections.abc import Sequence

import numpy as np
from jax import lax

from ....core.dtypes import is_float
from ...expansions.dots import accumulator_dtype
from ...expansions.reductions import identity
from ...ir import ArrayType, DotOp, Kernel, Op, ReductionOp, Region, Tiling, Value
from .budget import Budget, depths_of
from .carries import new_scratch
from .plan import Nest, Plan, dot_boxes, is_accumulated
from .windows import Box, Cutter, access_to, sizes_of, whole


def tile_large_values(kernel: Kernel, budget: Budget) -> Kernel:
    tiler = _Tiler(kernel, Plan(kernel, budget))
    return tiler.run().replace(tiling=(*kernel.tiling, *tiler.notes))


def _text(shape: Sequence[int]) -> str:
    return "x".join(map(str, shape))


class _Tiler(Cutter):
    def __init__(self, kernel: Kernel, plan: Plan) -> None:
        super().__init__(kernel)
        self._plan, self._budget = plan, plan.budget
        self._homes: dict[Value, Value] = {}  # The ref of each value that is in memory.
        self._parts: dict[tuple[Value, Box], Value] = {}  # Those that the current tile has.
        self.notes: dict[Tiling, None] = {}

    def run(self) -> Kernel:
        return self.kernel.replace(body=self.rewrite_region(self.kernel.body))

    def rewrite_region(self, region: Region, args: Sequence[Value] | None = None) -> Region:
        args = [self.like(arg) for arg in region.args]
        self.mapping.update(zip(region.args, args))
        with self.region(args) as new:
            self._store_whole(region.args)
            for op in region.ops:
                if nest := self._plan.nests.get(op):
                    for early in nest.early:
                        self._parts = {}
                        self._whole(early)
                    if nest.tile == nest.shape and not is_accumulated(op, self._budget):
                        self._start_tile(nest, nest.box)
                        self._whole(op)
                    else:
                        self._nest(nest)
            new.results = tuple(self.lookup(region.results))
        return new

    def _at(self, op: Op) -> None:
        self.location, self.origin = op.location, op.origin

    def _note(self, op: Op, text: str) -> None:
        self.notes[Tiling(text, op.location)] = None

    def _whole(self, op: Op) -> None:
        self.mapping.update(zip(op.results, self._compute(op, whole(self._plan.axes(op).domain))))
        self._store_whole(op.results)

    def _store_whole(self, values: Sequence[Value]) -> None:
        for value in (x for x in values if x in self._plan.stored):
            self._homes[value] = new_scratch(self, value)
            self.store(access_to(self._homes[value], whole(value.shape)), self.mapping[value])

    # Nests

    def _nest(self, nest: Nest) -> None:
        for op in nest.members:
            self._at(op)
            if nest.tile != nest.shape:
                self._note(op, f"{_text(nest.shape)} in tiles of {_text(nest.tile)}")
            if is_accumulated(op, self._budget):
                self._start_reduction(op, nest)
            else:
                self._homes.update((x, new_scratch(self, x)) for x in op.results)

        def each_tile(box: Box, _: list[Value]) -> None:
            self._start_tile(nest, box)
            for op in nest.members:
                if is_accumulated(op, self._budget):
                    self._accumulate(op, box)
                    continue
                boxes = self._plan.axes(op).of_results(box)
                for value, own, part in zip(op.results, boxes, self._compute(op, box)):
                    self._parts[value, own] = part
                    self.store(access_to(self._homes[value], own), part)

        self.for_tiles(nest.shape, nest.tile, each_tile)
        for value in (x for op in nest.members for x in op.results):  # Dropped if it is not used.
            self.mapping[value] = self._load(value, whole(value.shape))

    def _start_tile(self, nest: Nest, box: Box) -> None:
        """Computes the dots first, while little else is in registers. Some may share one loop."""
        self._parts, windows = {}, dict(zip(nest.box, box))
        groups = collections.defaultdict(list)
        for dot, part in nest.dots.items():
            own = tuple(x if x.start == 0 else windows[x] for x in part)
            slab = self._budget.slab(dot, sizes_of(part))
            if slab != depths_of(dot):
                groups[dot.lhs, dot.contracting.lhs, own, tuple(slab)].append(dot)
        for (_, _, own, depths), dots in groups.items():
            self._parts.update(
                zip(((x.result, own) for x in dots), self._in_slabs(dots, own, depths))
            )

    # Parts of values

    def _part(self, value: Value, box: Box) -> Value:
        if value.is_ref or (box == whole(value.shape) and value in self.mapping):
            return self.mapping.get(value, value)
        if (value, box) not in self._parts:
            if value in self._homes:
                part = self._load(value, box)
            else:
                assert value.producer is not None
                (part,) = self._compute(value.producer, box)
            self._parts[value, box] = part
        return self._parts[value, box]

    def _load(self, value: Value, box: Box) -> Value:
        return self.convert(self.load(access_to(self._homes[value], box)), value.dtype)

    def _compute(self, op: Op, box: Box) -> Sequence[Value]:
        axes = self._plan.axes(op)
        if isinstance(op, DotOp) and op.rule is None:
            slab = self._budget.slab(op, sizes_of(box))
            if slab != depths_of(op):
                return self._in_slabs([op], box, slab)
        operands = list(map(self._part, op.operands, axes.of_operands(box)))
        self._at(op)
        results = self.cut(axes, operands, box)
        self._at(op)
        return results

    def _in_slabs(self, dots: list[DotOp], box: Box, slab: Sequence[int]) -> list[Value]:
        """The same part of several dots, whose summed axes have the same sizes."""
        outer, depths, zeros = self._parts, depths_of(dots[0]), []
        for dot in dots:
            self._at(dot)
            self._note(dot, f"a sum over {_text(depths)} in parts of {_text(slab)}")
            dtype = accumulator_dtype(dot.lhs.dtype, dot.rhs.dtype, dot.result.dtype)
            zeros.append(self.full(sizes_of(box), 0, dtype))

        def plus_slab(dot: DotOp, summed: Box, total: Value) -> Value:
            operands = list(map(self._part, dot.operands, dot_boxes(dot, box, summed)))
            self._at(dot)
            params = {**dot.params, "preferred_element_type": total.dtype}
            product = self.add(dot.name, operands, [total.type], params, primitive=dot.primitive)
            return self.apply(lax.add, total, *product)

        def each_slab(summed: Box, totals: list[Value]) -> list[Value]:
            self._parts = dict(outer)
            return [plus_slab(dot, summed, total) for dot, total in zip(dots, totals)]

        totals = self.for_tiles(depths, slab, each_slab, zeros)
        self._parts = outer
        return [self.convert(total, dot.result.dtype) for dot, total in zip(dots, totals)]

    # Reductions. `promotion` later turns a total that is always used whole into a loop's carry.

    def _start_reduction(self, op: Op, nest: Nest) -> None:
        assert isinstance(op, ReductionOp) and op.combiner
        dtype, combiner = op.result.dtype, op.combiner
        if is_float(dtype) and dtype.itemsize < 4:
            dtype = np.dtype(np.float32)
        total = self._homes[op.result] = new_scratch(self, op.result, dtype)

        def clear(box: Box, _: list[Value]) -> None:
            self.store(access_to(total, box), self.constant(identity(combiner, dtype), dtype))

        tile = [size for axis, size in enumerate(nest.tile) if axis not in op.axes]
        self.for_tiles(total.shape, tile, clear)

    def _accumulate(self, op: Op, box: Box) -> None:
        assert isinstance(op, ReductionOp) and op.combiner
        total, part = self._homes[op.result], self._part(op.operand, box)
        self._at(op)
        kept = tuple(window for axis, window in enumerate(box) if axis not in op.axes)
        types, access = [ArrayType(sizes_of(kept), total.dtype)], access_to(total, kept)
        part = self.convert(part, total.dtype)
        (own,) = self.add(op.name, [part], types, op.params, primitive=op.primitive)
        combine = getattr(lax, op.combiner, None) or getattr(lax, f"bitwise_{op.combiner}")
        self.store(access, self.apply(combine, self.load(access), own))
