"""The types of loops and branches, and of their regions."""

from __future__ import annotations

from collections.abc import Sequence

from ..definition import Trait
from ..nodes import Op, Type
from .requirements import (
    COUNTERS,
    FLAG,
    WORD,
    checks,
    require,
    require_same,
    types_of,
)


def _require_regions(op: Op, *signatures: tuple[Sequence[Type], Sequence[Type]]) -> None:
    require_same("the number of regions", len(op.regions), len(signatures))
    for region, (args, results) in zip(op.regions, signatures):
        require_same("a region's arguments", types_of(region.args), list(args))
        require_same("a region's results", types_of(region.results), list(results))


@checks(Trait.LOOP)
def _carries(op: Op) -> None:
    require_same("results", types_of(op.results), types_of(op.data))
    require(not any(x.is_ref for x in op.results), "it carries a ref")


@checks("for")
def _for(op: Op) -> None:
    lower, upper, *carry = types_of(op.operands)
    require(lower == upper and lower in COUNTERS, "its bounds are not two int32s or int64s")
    _require_regions(op, ([lower, *carry], carry))


@checks("while")
def _while(op: Op) -> None:
    carry = types_of(op.operands)
    _require_regions(op, (carry, [FLAG]), (carry, carry))


@checks("cond")
def _cond(op: Op) -> None:
    index = op.operands[0].type
    require(index in (FLAG, WORD), "its index is no bool or int32")
    count = 2 if index == FLAG else max(len(op.regions), 1)
    _require_regions(op, *[((), types_of(op.results))] * count)


@checks("scope")
def _scope(op: Op) -> None:
    _require_regions(op, ((), types_of(op.results)))
