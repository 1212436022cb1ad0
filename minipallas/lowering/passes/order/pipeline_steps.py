"""Reads one step of an `emit_pipeline` from its marks, and proves what it can about its blocks.

A pipeline's grid point is carried round a loop, where the analyses of a call's grid do not see it.
So the proofs here are simpler: they follow an index map through sums and constant factors.
"""

from __future__ import annotations

import collections
import dataclasses
import functools
from collections.abc import Iterator, Sequence

from ....core.language.specs import Blocked
from ...ir import HintOp, Op, PipelineBlockOp, PipelineEndOp, PipelineStepOp, ScopeOp, Value

# A sum of values, each with its factor. The key None holds the constant.
_Sum = dict[Value | None, int]


@dataclasses.dataclass(frozen=True, eq=False)
class Step:
    """The ops from a `PipelineStepOp` to its `PipelineEndOp`, of which there are `length`.

    Attributes:
        index_maps: for each block's mark, the ops that compute its operands.
    """

    mark: PipelineStepOp
    index_maps: dict[PipelineBlockOp, Sequence[Op]]
    body: Sequence[Op]
    length: int

    @classmethod
    def at_start_of(cls, ops: Sequence[Op]) -> Step:
        mark, depth, start = ops[0], 0, 1
        assert isinstance(mark, PipelineStepOp)
        index_maps: dict[PipelineBlockOp, Sequence[Op]] = {}
        for position, op in enumerate(ops):
            depth += isinstance(op, PipelineStepOp) - isinstance(op, PipelineEndOp)
            if not depth:
                return cls(mark, index_maps, ops[start:position], position + 1)
            if depth == 1 and isinstance(op, PipelineBlockOp):
                index_maps[op], start = ops[start:position], position + 1
        raise AssertionError("a step of a pipeline has no end")

    @functools.cached_property
    def read(self) -> set[Value]:
        """The memories that the body reads."""
        return {view.root for op in walk(self.body) for view in op.reads}

    @functools.cached_property
    def written(self) -> set[Value]:
        return {view.root for op in walk(self.body) for view in op.writes}

    def first_use(self, root: Value) -> Op | None:
        """The op with which the body first uses `root`, if it always runs."""

        def search(ops: Sequence[Op]) -> Op | None:
            for op in ops:
                if any(x.root is root for each in walk([op]) for x in (*each.reads, *each.writes)):
                    return search(op.regions[0].ops) if isinstance(op, ScopeOp) else op
            return None

        return search(self.body)

    def tables(self, block: PipelineBlockOp) -> set[Value]:
        """The memories that a block's index map reads."""
        return {view.root for op in walk(self.index_maps[block]) for view in op.reads}

    @functools.cached_property
    def moving_axes(self) -> list[int]:
        mark = self.mark
        return [a for a, size in enumerate(mark.sizes) if size != 1 or a == mark.shared_axis]

    @functools.cached_property
    def _causes(self) -> dict[Value, frozenset[int]]:
        """The axes along which each value of the index maps may change."""
        point = self.mark.point_at(0)
        causes = {point[axis]: frozenset([axis]) for axis in self.moving_axes}
        for op in (op for ops in self.index_maps.values() for op in ops):
            inner = list(walk([op]))
            used = [x for each in inner for x in each.operands]
            used += [x for each in inner for region in each.regions for x in region.results]
            found = frozenset[int]().union(*(causes.get(x, ()) for x in used))
            if any(view.root in self.written for each in inner for view in each.reads):
                found = frozenset(self.moving_axes)
            causes.update(dict.fromkeys(op.results, found))
        return causes

    def axes_of(self, values: Sequence[Value]) -> set[int]:
        return set().union(*(self._causes.get(value, ()) for value in values))

    def told_apart(self, block: PipelineBlockOp) -> set[int]:
        """The axes along which steps are proved to have blocks with no element in common."""
        point, axes = self.mark.point_at(0), set[int]()
        for dim, index in zip(block.block or (), block.indices_and_sizes[::2]):
            terms = self._as_sum(index)
            factors = {a: abs(terms.pop(point[a], 0)) for a in self.moving_axes}
            if self.axes_of([x for x in terms if x is not None]):
                continue
            # The axes must be the digits of a number whose unit is at least a block.
            reach: int | None = 1 if isinstance(dim, Blocked) else dim.block_size
            digits = sorted((factor, axis) for axis, factor in factors.items() if factor)
            for factor, axis in digits:
                if reach is None or factor < reach:
                    break
                size = self.mark.whole_sizes[axis].constant
                reach = None if size is None else reach + factor * (int(size) - 1)
            else:
                axes.update(axis for _, axis in digits)
        return axes

    def visits_each_block_once(self, block: PipelineBlockOp) -> bool:
        """Whether it is proved that no element is in two visits, of this core or of another."""
        last = max(self.axes_of(block.indices_and_sizes), default=-1)
        outer = {a for a in self.moving_axes if a <= last or a == self.mark.shared_axis}
        return outer <= self.told_apart(block)

    def have_a_block_for_each_step(self, first: PipelineBlockOp, second: PipelineBlockOp) -> bool:
        """Whether both are proved to have one block, which no other step touches."""
        pairs = zip(first.indices_and_sizes, second.indices_and_sizes)
        return (
            first.block == second.block
            and is_the_same_view(first.array, second.array)
            and all(self._as_sum(a) == self._as_sum(b) for a, b in pairs)
            and self.told_apart(first) == set(self.moving_axes)
        )

    def _as_sum(self, value: Value) -> _Sum:
        op, total = value.producer, collections.Counter[Value | None]()
        if value.constant is not None:
            return {None: int(value.constant)}
        if op is None or value in self.mark.point_at(0):
            return {value: 1}
        parts: list[tuple[Value, int]]
        if isinstance(op, HintOp) or _only_retypes(op):
            parts = [(op.operand, 1)]
        elif op.name in ("add", "sub"):
            parts = list(zip(op.operands, (1, 1 if op.name == "add" else -1)))
        elif op.name == "mul" and any(x.constant is not None for x in op.operands):
            other, factor = sorted(op.operands, key=lambda x: x.constant is not None)
            parts = [(other, int(factor.constant))]
        else:
            return {value: 1}
        for part, scale in parts:
            total.update({x: n * scale for x, n in self._as_sum(part).items()})
        return dict(total)


def walk(ops: Sequence[Op]) -> Iterator[Op]:
    """`ops`, and the ops inside them."""
    for op in ops:
        yield op
        for region in op.regions:
            yield from region.walk()


def is_the_same_view(first: Value, second: Value) -> bool:
    """Whether two refs of one array have the same elements in the same places."""
    return len(first.views) == len(second.views) and all(
        (a.name, a.params, a.operands[1:], a.result.shape)
        == (b.name, b.params, b.operands[1:], b.result.shape)
        for a, b in zip(first.views, second.views)
    )


def _only_retypes(op: Op) -> bool:
    return op.name == "convert_element_type" and op.operand.dtype == op.result.dtype
