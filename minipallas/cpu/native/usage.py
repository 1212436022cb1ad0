"""When each value of a kernel is last needed, and whether several loops would compute it."""

from __future__ import annotations

import collections
from collections.abc import Hashable

from ...lowering.ir import LoopOp, Op, Region, Trait, Value

# These ask for an element of their operands any number of times.
_REPEATING = ("tile", "gather", "take_along")


class Usage:
    """The uses of the values in some regions.

    Attributes:
        last: for each value, the last op of its own region that needs it, maybe in a region of its
            own. A result of the region has none, and a value that is never used has its producer.
            An op that takes a view needs the view's root too.
        ended_by: for each op, the values of which it is the `last`.
        users: the ops that take each value.
    """

    def __init__(self, *regions: Region) -> None:
        self.last: dict[Value, Op | None] = {}
        self.users: dict[Value, list[Op]] = collections.defaultdict(list)
        self._loops: dict[Value, set[Hashable]] = collections.defaultdict(set)
        self._repeated: set[Value] = set()
        self._returned: set[Value] = set()
        for region in regions:
            self._visit(region)
        self.ended_by: dict[Op | None, list[Value]] = collections.defaultdict(list)
        for value, op in self.last.items():
            self.ended_by[op].append(value)

    def is_used(self, value: Value) -> bool:
        return bool(self._loops[value])

    def is_returned(self, value: Value) -> bool:
        """Whether `value` is a result of some region."""
        return value in self._returned

    def is_shared(self, value: Value) -> bool:
        """Whether an element would be computed more than once, unless it is stored."""
        return value in self._repeated or len(self._loops[value]) > 1

    def _visit(self, region: Region) -> set[Value]:
        """Goes backwards, and returns the values that `region` takes from outside."""
        last: dict[Value, Op | None] = dict.fromkeys(region.results)
        self._returned.update(region.results)
        for number, value in enumerate(region.results):
            self._loops[value].add((region, number))
        for op in reversed(region.ops):
            captured = set().union(*map(self._visit, op.regions))
            if isinstance(op, LoopOp):
                self._repeated |= captured
            self._note_operands(op)
            roots = (x.root for x in op.operands if x.is_ref)
            for value in (*op.operands, *roots, *captured, *op.results):
                last.setdefault(value, op)
        own = [*region.args, *(result for op in region.ops for result in op.results)]
        self.last |= {value: last.pop(value) for value in own if value in last}
        return set(last)

    def _note_operands(self, op: Op) -> None:
        is_fused = op.has(Trait.ELEMENTWISE) and not self.is_shared(op.result)
        spreads = op.has(Trait.SPREADS) and op.operands and op.operand.size < op.result.size
        if spreads or op.name in _REPEATING:
            self._repeated.update(op.operands[:1])
        for value in op.operands:
            self.users[value].append(op)
            self._loops[value] |= self._loops[op.result] if is_fused else {op}
