"""Removes all that does not lead to some given memories: ops, carries and other memories."""

from __future__ import annotations

import collections
from collections.abc import Iterable, Mapping, Sequence

from ...lowering.builder import has_effect
from ...lowering.ir import LoadOp, LoopOp, Op, Region, StoreOp, Value, WhileOp
from .sweeps import memory_used


def prune(
    regions: Sequence[Region], wanted: Iterable[Value], same: Mapping[Value, Value]
) -> set[Value]:
    """Changes the regions in place, and returns the refs that they still use.

    `same` takes each ref that shares an array to one ref that stands for the array.
    """
    liveness = _Liveness(regions, same)
    liveness.mark(map(liveness.memory, wanted))
    for region in regions:
        liveness.remove_the_rest(region)
    return {memory for region in regions for op in region.walk() if (memory := memory_used(op))}


class _Liveness:
    def __init__(self, regions: Sequence[Region], same: Mapping[Value, Value]) -> None:
        self._same = same
        self._needs: dict[object, list[object]] = collections.defaultdict(list)
        self._live: set[object] = set()
        for region in regions:
            self._note(region, None)

    def memory(self, ref: Value) -> object:
        """Stands for the contents of a ref, where the ref stands for its address."""
        return "contents", self._same.get(ref, ref)

    def _note(self, region: Region, parent: Op | None) -> None:
        needs = self._needs
        for op in region.ops:
            needs[op] += [
                parent,
                *(op.definition.selectors(op.operands) if op.regions else op.operands),
            ]
            for result in op.results:
                needs[result].append(op)
            if (memory := memory_used(op)) is not None:
                if not isinstance(op, StoreOp):
                    needs[op].append(self.memory(memory))
                if not isinstance(op, LoadOp):
                    needs[self.memory(memory)].append(op)
            for inner in op.regions:
                self._note(inner, op)
            if isinstance(op, LoopOp):
                self._note_loop(op)
            else:
                for result, *cases in zip(op.results, *(inner.results for inner in op.regions)):
                    needs[result] += cases

    def _note_loop(self, loop: LoopOp) -> None:
        """A carry is kept or removed as a whole, and its result stands for it."""
        if isinstance(loop, WhileOp):
            self._needs[loop] += loop.condition.results
        for result, *ends in zip(loop.results, loop.data, loop.body.results):
            self._needs[result] += ends
        for region in loop.regions:
            for arg, result in zip(region.args[::-1], loop.results[::-1]):
                self._needs[arg].append(result)

    def mark(self, starts: Iterable[object]) -> None:
        pending = list(starts)
        while pending:
            if (node := pending.pop()) not in self._live:
                self._live.add(node)
                pending += self._needs.get(node, ())

    def remove_the_rest(self, region: Region) -> None:
        region.ops[:] = [op for op in region.ops if op in self._live]
        for op in (op for op in region.ops if op.regions):
            kept = [result in self._live for result in op.results]
            op.results = _ending_in(op.results, kept)
            if isinstance(op, LoopOp):
                op.operands = _ending_in(op.operands, kept)
            for inner in op.regions:
                if isinstance(op, LoopOp):
                    inner.args = _ending_in(inner.args, kept)
                if not isinstance(op, WhileOp) or inner is op.body:
                    inner.results = _ending_in(inner.results, kept)
                self.remove_the_rest(inner)
            op.effectful = has_effect(op)


def _ending_in(values: Sequence[Value], kept: Sequence[bool]) -> tuple[Value, ...]:
    """`kept` says which of the last values stay."""
    first = len(values) - len(kept)
    return (*values[:first], *(value for value, stays in zip(values[first:], kept) if stays))
