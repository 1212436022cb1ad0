"""What there is to know about an op, whatever the target. `ops.py` has one for each op."""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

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
    WINDOW = "its last operands are the starts of a window, which is moved to fit in the first"
    SPREADS = "it repeats its elements along the axes that it adds"
    REDUCTION = "it combines the elements of its operand along `axes`"
    LOCATES = "it gives the position of an element along `axes`"
    COUNTS_BITS = "its result is a number of bits of its operand"
    SCAN = "it combines each element with those before it along `axis`"
    REORDERS = "where an element goes depends on the values"
    MODULAR = "the low bits of an integer result depend only on the low bits of the operands"
    EXACT = "it gives the same in any integer type in which its operands and result fit"
    JUMPS = "it is not linear in a float, though its slope is the same wherever it has one"
    FORMAT_BOUND = "it means something else in a wider dtype"
    HINT = "it returns its operand, and promises the compiler something about it"
    GRID = "it asks about the grid's `axis`"
    # Refs
    VIEW = "its result is a part of its first operand, or another way to see it"
    ACCESS = "it reads or writes its first operand: see `indexing.Access`"
    FETCHES = "its result is what its ref held; any other access has no result"
    UPDATE = "it combines what a ref holds with a value, in one step"
    ATOMIC = "programs that run together may make this access to one element"
    SYNC = "it uses semaphores"
    COPY_MARK = "it tells the race checks that a copy has started, or has been waited for"
    # Control
    PICKS_REGION = "it runs just one of its regions, once, and has that one's results"
    LOOP = "its regions may run more than once"
    EFFECT = "it must run even if nothing uses its results"
    STATEFUL = "it uses something other than refs that outlives a step"


@dataclasses.dataclass(frozen=True, eq=False)
class Definition:
    """
    Attributes:
        operands: their names. One in [brackets] may be absent, and a *starred one is any number.
        params: those that decide the result. The op has them all, and every rule honours them.
        notes: parameters that cannot change the result. They may be absent, or ignored.
        fixed: parameters that no built-in rule reads. The importer brings them to the value given
            here where it can. Any other value is left to XLA, and refused on a chip.
        data: the operands whose elements it works on. The others are indices or conditions.
        reads, writes: the positions of the refs whose data it reads and writes.
    """

    name: str
    operands: tuple[str, ...] = ()
    traits: frozenset[Trait] = frozenset()
    params: frozenset[str] = frozenset()
    notes: frozenset[str] = frozenset()
    fixed: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    data: slice = dataclasses.field(default_factory=lambda: slice(None))
    reads: tuple[int, ...] = ()
    writes: tuple[int, ...] = ()

    def selectors(self, operands: Sequence[_T]) -> list[_T]:
        """The operands that are not `data`, even if the same value is data too."""
        others = list(operands)
        del others[self.data]
        return others


# That of a user's own primitive, and of one of JAX's that only XLA compiles.
FOREIGN = Definition("foreign", ("*operands",))
