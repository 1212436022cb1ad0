"""How an op is defined, and the rules that many ops share."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ..definition import DEFINITIONS, Cost, Definition, Dimensions, Trait
from ..nodes import Op, Type, Value

# Any op may have these. The importer sets them to None.
SHARDING_PARAMS = ("sharding", "out_sharding")
FIRST = slice(1)


def define(
    names: str,
    operands: str,
    *traits: Trait,
    **fields: Any,
) -> None:
    """Defines several ops alike. Names, operands, `params` and `notes` are separated by spaces.

    `fields` are those of a `Definition`, and must include `check`, `dimensions`, `cost` and `fold`.
    """
    op_class, params = fields.pop("op_class", Op), fields.pop("params", "")
    notes = fields.pop("notes", "")
    for name in names.split():
        assert name not in DEFINITIONS
        DEFINITIONS[name] = Definition(
            name,
            op_class,
            tuple(operands.split()),
            frozenset(traits),
            frozenset(params.split()),
            frozenset((*notes.split(), *SHARDING_PARAMS)),
            **fields,
        )


def names_with(*kinds: Trait | type[Op]) -> tuple[str, ...]:
    """The ops that have any of these traits, or are of any of these classes."""
    classes = tuple(kind for kind in kinds if isinstance(kind, type))
    return tuple(
        name
        for name, op in DEFINITIONS.items()
        if issubclass(op.op_class, classes) or not op.traits.isdisjoint(kinds)
    )


# Maps of dimensions


def unrelated(op: Op) -> Dimensions:
    """The map that promises nothing, which is true of any op."""
    return Dimensions(tuple((None,) * operand.ndim for operand in op.operands))


def all_but(op: Op, axes: Iterable[int]) -> Dimensions:
    """Each axis stays where it is, but for `axes`. An operand of lower rank follows none."""
    rank, mixed = op.result.ndim, set(axes)
    kept = tuple(None if axis in mixed else axis for axis in range(rank))
    return Dimensions(tuple(kept if x.ndim == rank else (None,) * x.ndim for x in op.operands))


def aligned(op: Op) -> Dimensions:
    return all_but(op, ())


# Costs


def free(op: Op) -> Cost:
    return Cost()


def by_size(op: Op) -> Cost:
    """The cost of an op which only moves or looks at the elements of its largest array."""
    return Cost(max((x.size for x in (*op.operands, *op.results) if not x.is_ref), default=0))


# Folds


def never(operands: Sequence[Value], result: Type, params: Mapping[str, Any]) -> None:
    return None


def if_same_type(
    operands: Sequence[Value], result: Type, params: Mapping[str, Any]
) -> Value | None:
    """The fold of an op that does nothing unless it changes its operand's type."""
    return operands[0] if operands[0].type == result else None


# The rules of an op that has no arrays to relate, and is never left out.
OPAQUE: Mapping[str, Any] = {"dimensions": unrelated, "cost": by_size, "fold": never}
