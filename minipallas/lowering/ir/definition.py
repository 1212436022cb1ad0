"""What there is to know about an op, whatever the target. The folder `ops` has one for each."""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

_T = TypeVar("_T")


class Trait(enum.StrEnum):
    # Values
    ELEMENTWISE = "its operands have the results' shape, and each position is computed alone"
    COMPARISON = "it compares two operands, and gives a bool"
    COMMUTATIVE = "its two integer operands can be exchanged"
    SHIFT = "it shifts its first operand by its second"
    BITWISE = "each bit of the result depends only on the same bit of the operands"
    UNSIGNED = "it takes the bits of its first operand for an unsigned number, whatever the dtype"
    MOVES = "each element of a result is an element of a data operand"
    SPREADS = "it repeats its elements along the axes that it adds"
    LOCATES = "it gives the position of an element along `axes`"
    COUNTS_BITS = "its result is a number of bits of its operand"
    REORDERS = "where an element goes depends on the values"
    MODULAR = "the low bits of an integer result depend only on the low bits of the operands"
    EXACT = "it gives the same in any integer type in which its operands and result fit"
    JUMPS = "it is not linear in a float, though its slope is the same wherever it has one"
    FORMAT_BOUND = "it means something else in a wider dtype"
    # Effects
    UPDATE = "it combines what a ref holds with a value, in one step"
    ATOMIC = "programs that run together may make this access to one element"
    EFFECT = "it must run even if nothing uses its results"
    STATEFUL = "it uses something other than refs that outlives a step"


class Cost(NamedTuple):
    """What one run of an op does, apart from the ops in its regions.

    Attributes:
        elements: how many it computes, moves or looks at.
        flops: additions, multiplications and the like, as `pl.CostEstimate` counts them.
        transcendentals: evaluations of functions such as `exp`, which are not among the flops.
        matrix_flops: those of the flops that a matrix unit can do.
    """

    elements: int = 0
    flops: int = 0
    transcendentals: int = 0
    matrix_flops: int = 0

    @property
    def effort(self) -> int:
        """One figure for a CPU, in the time that it takes over one element of a simple op."""
        return self.matrix_flops // MATRIX_FLOPS_PER_ELEMENT if self.matrix_flops else self.elements


MATRIX_FLOPS_PER_ELEMENT = 16


class Dimensions(NamedTuple):
    """How the axes of an op's operands become those of its results.

    Along a result's axis that some operands follow, position `i` depends on only position `i` of
    those operands, and not on `i` itself. So the op can be done on any slice along that axis.
    Nothing is promised of an axis that is neither followed nor `repeated`.

    Attributes:
        follows: for each axis of each operand, the results' axis that it becomes, or None.
        repeated: the results' axes along which they do not change.
    """

    follows: tuple[tuple[int | None, ...], ...]
    repeated: frozenset[int] = frozenset()


# From an op's operands, the type of its one result and its parameters: the operand that it returns
# unchanged, or None.
Fold = Callable[[Sequence[Any], Any, Mapping[str, Any]], Any]


@dataclasses.dataclass(frozen=True, eq=False)
class Definition:
    """All that one op is. Analyses and passes ask this, or the op's class, and not its name.

    Attributes:
        op_class: `Op`, or the subclass that names its parts and the refs that it reads and writes.
        operands: their names. One in [brackets] may be absent, and a *starred one is any number.
        params: those that decide the result. The op has them all, and every rule honours them.
        notes: parameters that cannot change the result. They may be absent, or ignored.
        fixed: parameters that no built-in rule reads. The importer brings them to the value given
            here where it can. Any other value is left to XLA, and refused on a chip.
        data: the operands whose elements it works on. The others are indices or conditions.
        check: its type rule, which raises a `Fault` if an op breaks it.
        shape_param: the parameter that spells out its result's shape, if the op has `dimensions`
            along which a pass may resize it.
        instructions: about how many simple ones a CPU needs for each element of an elementwise op.
    """

    name: str
    op_class: Any
    operands: tuple[str, ...]
    traits: frozenset[Trait]
    params: frozenset[str]
    notes: frozenset[str]
    check: Callable[[Any], None]
    dimensions: Callable[[Any], Dimensions]
    cost: Callable[[Any], Cost]
    fold: Fold
    fixed: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    data: slice = dataclasses.field(default_factory=lambda: slice(None))
    shape_param: str | None = None
    instructions: int = 1

    def selectors(self, operands: Sequence[_T]) -> list[_T]:
        """The operands that are not `data`, even if the same value is data too."""
        others = list(operands)
        del others[self.data]
        return others


class _Definitions(dict[str, Definition]):
    """By name. Any other name is a user's own primitive, or one of JAX's that only XLA compiles."""

    foreign: Definition

    def __missing__(self, name: str) -> Definition:
        return self.foreign


DEFINITIONS = _Definitions()
