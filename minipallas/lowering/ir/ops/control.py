"""Loops and branches. A region may use any value that is defined before it."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from ..nodes import Op, Region, Type, Value, operand_at
from .registry import define, free, never, unrelated
from .requirements import COUNTERS, FLAG, WORD, require, require_same, types_of


class LoopOp(Op):
    """A loop, whose `body` takes and returns the carried values, which start as `carry`."""

    __slots__ = ()

    @property
    def body(self) -> Region:
        return self.regions[-1]

    @property
    def carry(self) -> tuple[Value, ...]:
        return self.data

    def carry_in(self, region: Region) -> tuple[Value, ...]:
        """The arguments through which one of its regions is given the carried values."""
        return region.args[len(region.args) - len(self.results) :]

    @property
    def deciders(self) -> tuple[Value, ...]:
        """The values that decide how often its body runs."""
        raise NotImplementedError


class ForOp(LoopOp):
    """A loop whose `counter`, an int32 or an int64, goes from `lower` up to `upper` by 1."""

    __slots__ = ()
    lower, upper = operand_at(0), operand_at(1)

    @property
    def counter(self) -> Value:
        return self.body.args[0]

    @property
    def carried(self) -> tuple[Value, ...]:
        """The arguments through which its body is given the carried values."""
        return self.body.args[1:]

    @property
    def deciders(self) -> tuple[Value, ...]:
        return self.lower, self.upper


class WhileOp(LoopOp):
    """A loop whose `condition` takes the carried values before each iteration, and gives a bool."""

    __slots__ = ()

    @property
    def condition(self) -> Region:
        return self.regions[0]

    @property
    def deciders(self) -> tuple[Value, ...]:
        return self.condition.results


class ChoiceOp(Op):
    """Runs just one of its regions, once, and has that one's results."""

    __slots__ = ()

    @property
    def deciders(self) -> tuple[Value, ...]:
        """The values that decide which region runs."""
        return self.operands


class CondOp(ChoiceOp):
    """A branch. `index` is a bool that picks from (false, true), or an int32 that is in range."""

    __slots__ = ()
    index = operand_at(0)


class ScopeOp(ChoiceOp):
    """A region that runs once. What its `body` allocates ends with it."""

    __slots__ = ()

    @property
    def body(self) -> Region:
        return self.regions[0]


def _require_regions(op: Op, *signatures: tuple[Sequence[Type], Sequence[Type]]) -> None:
    require_same("the number of regions", len(op.regions), len(signatures))
    for region, (args, results) in zip(op.regions, signatures):
        require_same("a region's arguments", types_of(region.args), list(args))
        require_same("a region's results", types_of(region.results), list(results))


def _carried_types(loop: LoopOp) -> list[Type]:
    require_same("results", types_of(loop.results), types_of(loop.carry))
    require(not any(x.is_ref for x in loop.results), "it carries a ref")
    return types_of(loop.carry)


def _check_for(loop: ForOp) -> None:
    carry, counter = _carried_types(loop), loop.lower.type
    is_sound = counter == loop.upper.type and counter in COUNTERS
    require(is_sound, "its bounds are not two int32s or int64s")
    _require_regions(loop, ([counter, *carry], carry))


def _check_while(loop: WhileOp) -> None:
    carry = _carried_types(loop)
    _require_regions(loop, (carry, [FLAG]), (carry, carry))


def _check_cond(op: CondOp) -> None:
    require(op.index.type in (FLAG, WORD), "its index is no bool or int32")
    count = 2 if op.index.type == FLAG else max(len(op.regions), 1)
    _require_regions(op, *[((), types_of(op.results))] * count)


def _check_scope(op: ScopeOp) -> None:
    _require_regions(op, ((), types_of(op.results)))


_control = functools.partial(define, dimensions=unrelated, cost=free, fold=never)

_control("for", "lower upper *carry", op_class=ForOp, data=slice(2, None), check=_check_for)
_control("while", "*carry", op_class=WhileOp, check=_check_while)
_control("cond", "index", op_class=CondOp, data=slice(0), check=_check_cond)
_control("scope", "", op_class=ScopeOp, check=_check_scope)
