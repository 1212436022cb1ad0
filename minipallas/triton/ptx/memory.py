"""A GPU's memories, in one space of addresses, and the accesses that threads make to them."""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Mapping, Sequence

import numpy as np

from ...core.location import Location
from .syntax import Statement

# Memories lie so far apart that no offset leads from one into another.
WINDOW_BITS = 48
SHARED, LOCAL, FIRST_GLOBAL = 1, 2, 3
# Where a block's shared memory begins in its window. Swizzled tiles need this alignment.
SHARED_START = 1024
GARBAGE = 0xFF  # Each byte that nothing has written: NaN as a float.
_MOST_LINES_NAMED = 6


class Kind(enum.Enum):
    READ = "reads"
    WRITE = "writes"
    ATOMIC = "atomically updates"


@dataclasses.dataclass(eq=False)
class Memory:
    """Bytes that a kernel can reach.

    Attributes:
        element: the size of an element, by which messages count.
        lines: for messages, the user's lines that make each kind of access.
        is_scattered_to: one store may name an element twice, so its writes may disagree.
    """

    name: str
    data: np.ndarray
    writable: bool = True
    element: int = 1
    lines: Mapping[Kind, Sequence[Location]] = dataclasses.field(default_factory=dict)
    is_scattered_to: bool = False

    def place(self, offset: int) -> str:
        return f"{'byte' if self.element == 1 else 'element'} {offset // self.element}"

    def rows(self, size: int) -> np.ndarray:
        """A view with a row for each aligned run of `size` bytes."""
        return self.data[: self.data.size // size * size].reshape(-1, size)


def base_of(window: int) -> int:
    """A global memory is in the middle of its window, to be blamed for negative offsets too."""
    start = {SHARED: SHARED_START, LOCAL: 0}.get(window, 1 << (WINDOW_BITS - 1))
    return (window << WINDOW_BITS) + start


@dataclasses.dataclass(eq=False)
class Access:
    """One instruction's access to `size` bytes at each of `offsets`, by as many `threads`.

    Attributes:
        written: a row of bytes for each offset.
        is_polling: it is volatile, and so expects other blocks to write.
    """

    statement: Statement
    memory: Memory
    kind: Kind
    offsets: np.ndarray
    size: int
    threads: np.ndarray
    written: np.ndarray | None = None
    is_polling: bool = False

    @property
    def location(self) -> Location | None:
        lines = self.memory.lines.get(self.kind, ())
        return self.statement.location or (lines[0] if len(lines) == 1 else None)

    @property
    def instruction(self) -> str:
        """The instruction for messages, with the user's lines it may come from if it has none."""
        numbers = sorted({at.line for at in self.memory.lines.get(self.kind, ())})
        if self.statement.location or not 0 < len(numbers) <= _MOST_LINES_NAMED:
            return str(self.statement)
        return f"{self.statement} for line {' or '.join(map(str, numbers))}"

    def read(self) -> np.ndarray:
        return self.memory.rows(self.size)[self.offsets // self.size]

    def write(self, rows: np.ndarray) -> None:
        self.memory.rows(self.size)[self.offsets // self.size] = rows

    def cells(self, unit: int) -> np.ndarray:
        """The numbers of the `unit`-byte cells that it touches, in a row for each offset."""
        return (self.offsets // unit)[:, None] + np.arange(max(self.size // unit, 1))

    def part(self, chosen: np.ndarray) -> Access:
        written = None if self.written is None else self.written[chosen]
        return dataclasses.replace(
            self, offsets=self.offsets[chosen], threads=self.threads[chosen], written=written
        )
