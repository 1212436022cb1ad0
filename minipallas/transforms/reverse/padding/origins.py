"""Tells padding from real data that a kernel merely leaves out of its results.

A derivative rule of the user's sees all real data, since it may mix one element with any other.
"""

from __future__ import annotations

import collections
import functools
from collections.abc import Iterator, Mapping

from ....lowering.ir import AccessOp, LoadOp, LoopOp, Op, Region, Value
from .axes import followed_axes, inverse, whole_axes
from .conditions import Condition, Conditions
from .filling import Filled


class Origins:
    """Follows the elements of a value back to the operands that they were loaded from."""

    def __init__(self, filled: Filled, conditions: Conditions, bodies: Mapping[Op, Region]) -> None:
        kernel = filled.kernel
        self._inputs = {buffer.ref for buffer in kernel.operands}
        self._exists = {
            op: {x for mask in masks for x in conditions.of(mask) if x}
            for op, masks in filled.exists.items()
        }
        self._bounds = {condition.test for each in self._exists.values() for condition in each}
        # For an argument or a result of a region, the values that it may be.
        self._copies: dict[Value, list[Value]] = collections.defaultdict(list)
        self._stores: dict[Value, list[AccessOp]] = collections.defaultdict(list)
        for region in (kernel.body, *bodies.values()):
            for op in region.walk():
                if isinstance(op, AccessOp) and op.writes:
                    self._stores[op.ref.root].append(op)
                for copy, original in _copies(op, bodies):
                    self._copies[copy].append(original)
        self.is_padding = functools.cache(self._is_padding)

    def _is_padding(self, value: Value, condition: Condition) -> bool:
        """Whether the condition tests for an array's end, and no operand has data past that."""
        seen, pending = set(), [(value, condition)]
        while pending:
            if (node := pending.pop()) in seen:
                continue
            seen.add(node)
            op, own = node[0].producer, node[1]
            if isinstance(op, LoadOp) and op.ref.root in self._inputs:
                if own.axes and own not in self._exists.get(op, ()):
                    return False
            else:
                pending += ((x, moved) for x, moved in self._sources(*node) if moved)
        return condition.test in self._bounds

    def _sources(
        self, value: Value, condition: Condition
    ) -> Iterator[tuple[Value, Condition | None]]:
        op = value.producer
        if value in self._copies:
            yield from ((original, condition) for original in self._copies[value])
        elif isinstance(op, AccessOp):
            if in_memory := condition.moved(inverse(whole_axes(op), value.ndim)):
                for store in self._stores[op.ref.root]:
                    yield store.access.values[-1], in_memory.moved(whole_axes(store))
        elif op is not None:
            for operand, places in zip(op.operands, followed_axes(op)):
                yield operand, condition.moved(inverse(places, value.ndim))


def _copies(op: Op, bodies: Mapping[Op, Region]) -> Iterator[tuple[Value, Value]]:
    if op in bodies:
        yield from zip((*op.results, *bodies[op].args), (*bodies[op].results, *op.operands))
    elif isinstance(op, LoopOp):
        for copies in (op.results, *map(op.carry_in, op.regions)):
            yield from (*zip(copies, op.carry), *zip(copies, op.body.results))
    else:
        yield from (pair for region in op.regions for pair in zip(op.results, region.results))
