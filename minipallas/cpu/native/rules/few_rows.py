"""Products whose left operand has only a few rows, as when a model decodes one token.

Each element of the right operand is then used only a few times, so the time goes on reading it.
These loops read it once, in the order in which it lies in memory, and never copy it.
"""

from __future__ import annotations

from ....lowering.analysis.linear import Linear
from ..arrays import Point
from ..assembly import Reg
from ..elements import literal
from ..positions import Lanes, Position
from ..prefetch import fetch_rows
from .arithmetic import combine
from .product import Product
from .reductions import across

MOST_ROWS = 4
# The rows of the right operand that are read side by side, for all rows of the left together.
_STREAMS = 8


class FewRows(Product):
    """A product whose left operand has at most `MOST_ROWS` rows."""

    def emit(self) -> None:
        context, (count, rows, _) = self.context, self.result.shape
        self._zero = literal(0, self.result.dtype)
        self._streams = max(_STREAMS // rows, 2)
        is_transposed = self.rhs.fast_axis == 1
        if not is_transposed:
            context.clear(self.result)
        with context.code.nest():
            for matrix in context.positions.steps(count):
                (self._by_inner_products if is_transposed else self._by_adding_rows)(matrix)

    def _read(self, position: Position, lanes: Lanes, axis: int) -> Reg:
        """Reads a vector of `rhs`, and prefetches one that is further along `axis`."""
        ahead = [x + self._streams * (number == axis) for number, x in enumerate(position)]
        fetch_rows(self.context.accessor, self.rhs, tuple(ahead), lanes)
        return self.context.code.splat(self.rhs.at(Point(position, lanes)), lanes.width)

    def _by_adding_rows(self, matrix: Linear) -> None:
        """Adds multiples of a few rows of `rhs` at a time to the result, which stays cached."""
        positions, accessor = self.context.positions, self.context.accessor
        (_, rows, columns), depth = self.result.shape, self.lhs.shape[2]
        width = positions.width_for([columns], 2)
        for first, count in positions.tiles(depth, self._streams):
            steps = [first + positions.unrolled(number) for number in range(count)]
            factors = [
                [self.lhs.at(Point((matrix, Linear(row), step))) for step in steps]
                for row in range(rows)
            ]
            for (column,), lanes in positions.vectors([columns], width):
                vectors = [self._read((matrix, step, column), lanes, 1) for step in steps]
                for row in range(rows):
                    place = (matrix, Linear(row), column), lanes
                    total = accessor.read(self.result, *place)
                    for factor, vector in zip(factors[row], vectors):
                        total = self.multiply_add(factor, vector, total)
                    accessor.write(self.result, *place, total)

    def _by_inner_products(self, matrix: Linear) -> None:
        """Goes along a few columns of `rhs` at a time, each of which is a row of its memory."""
        code, positions = self.context.code, self.context.positions
        (_, rows, columns), depth = self.result.shape, self.lhs.shape[2]
        width = positions.width_for([depth])
        for left, count in positions.tiles(columns, self._streams):
            own = [left + positions.unrolled(number) for number in range(count)]
            totals = {
                (Linear(row), column): code.variable(self._zero.kind, width)
                for row in range(rows)
                for column in own
            }
            for total in totals.values():
                total.set(self._zero)
            for (step,), lanes in positions.vectors([depth], width):
                vectors = {column: self._read((matrix, step, column), lanes, 2) for column in own}
                lefts = {x: self.lhs.at(Point((matrix, x, step), lanes)) for x, _ in totals}
                for (row, column), total in totals.items():
                    old = total.get()
                    new = self.multiply_add(lefts[row], vectors[column], old)
                    total.set(code.select(lanes.in_use, new, old) if lanes.in_use else new)
            for (row, column), total in totals.items():
                value = across(code, self._add, total.get())
                self.context.accessor.write(self.result, (matrix, row, column), Lanes(), value)

    def _add(self, x: Reg, y: Reg) -> Reg:
        return combine(self.context.code, "add", self.result.dtype, x, y)
