"""The loops of a matrix product. A tile of the result stays in registers while its operands go by.

The right operand is cut into panels as wide as a tile, each of which stays in the first cache while
all the rows of the left operand pass it.
"""

from __future__ import annotations

import dataclasses
import itertools

from ....core.language.helpers import cdiv
from ....lowering.analysis.linear import Linear
from ..arrays import Array, Point, moved
from ..assembly import Variable
from ..copies import copy
from ..elements import literal
from ..positions import Lanes, Position
from ..prefetch import LINE, SECOND_CACHE, fetch_rows
from ..windows import Window
from .product import Product

# A panel has at most this many rows, so that it stays in the cache.
_DEPTH = 320
_UNROLLED = 2
_ZERO = Linear(0)


@dataclasses.dataclass
class TiledProduct(Product):
    """A product that is computed one tile of the result at a time."""

    def __post_init__(self) -> None:
        machine, (_, m, n), k = self.context.code.machine, self.result.shape, self.lhs.shape[2]
        self.width = machine.lanes * 4 // self.result.dtype.itemsize
        vectors = min(cdiv(n, self.width), machine.registers // 8)
        self.columns = vectors * self.width
        # One register is for the element of `lhs`.
        most = min((machine.registers - 1) // vectors - 1, 12)
        # The rows are spread evenly over the tiles, and the depth over the panels.
        self.rows, self.depth = cdiv(m, cdiv(m, most)), cdiv(k, cdiv(k, _DEPTH))

    def emit(self) -> None:
        context, positions, (count, m, n) = self.context, self.context.positions, self.result.shape
        k = self.lhs.shape[2]
        if self._lhs_needs_packing():
            self.lhs = context.store(self.lhs)
        panel = None
        if self._rhs_needs_packing():
            panel = context.temporary((1, self.depth, self.columns), self.rhs.dtype)
        if k > self.depth:
            context.clear(self.result)
        with context.code.nest():
            for matrix in positions.steps(count):
                for first, depth in positions.tiles(k, self.depth):
                    for left, columns in positions.tiles(n, self.columns):
                        part = self._panel(panel, (matrix, first, left), (1, depth, columns))
                        for top, rows in positions.tiles(m, self.rows):
                            self._fetch_next_panel((matrix, first, left + columns), top)
                            self._tile(part, (matrix, top, left), rows, first)

    def _lhs_needs_packing(self) -> bool:
        window = self.lhs.window
        assert window is not None
        is_read_again = self.result.shape[2] > 2 * self.columns
        return is_read_again and not window.is_dense and self.lhs.fast_axis is None

    def _rhs_needs_packing(self) -> bool:
        """Whether to copy each panel first. Rows far apart crowd each other out of the cache."""
        window, size = self.rhs.window, self.rhs.dtype.itemsize
        if window is None or window.strides is None or window.strides[2] != size:
            return True
        is_read_again = self.result.shape[1] > 2 * self.rows
        return not window.is_plain or (is_read_again and window.strides[1] > self.columns * size)

    def _panel(self, panel: Window | None, starts: Position, shape: tuple[int, ...]) -> Array:
        accessor = self.context.accessor
        part = moved(accessor, self.rhs, shape, lambda at: [*map(Linear.__add__, starts, at)])
        if panel is None:
            return part
        window = panel.part(self.context.positions, (_ZERO,) * 3, shape)
        copy(accessor, window, part)
        return self.context.load(window)

    def _fetch_next_panel(self, corner: Position, top: Linear) -> None:
        """Prefetches the share of the next panel's cache lines that falls to the tile at `top`."""
        positions, (matrix, first, left) = self.context.positions, corner
        if all(memory.span for memory in self.rhs.memories):
            return
        per_line = LINE // self.rhs.dtype.itemsize
        is_transposed = self.rhs.fast_axis == 1
        runs, length = (self.columns, self.depth) if is_transposed else (self.depth, self.columns)
        lines = cdiv(length, per_line)
        share = cdiv(runs * lines, cdiv(self.result.shape[1], self.rows))
        for number in positions.steps(share):
            tile, _ = positions.divided(top, self.rows)
            run, line = positions.divided(tile * share + number, lines)
            down, across = (line * per_line, run) if is_transposed else (run, line * per_line)
            position = matrix, first + down, left + across
            fetch_rows(self.context.accessor, self.rhs, position, Lanes(), SECOND_CACHE)

    def _tile(self, panel: Array, corner: Position, rows: int, first: Linear) -> None:
        code, positions, accessor = self.context.code, self.context.positions, self.context.accessor
        (matrix, top, left), (_, depth, columns) = corner, panel.shape
        zero, adds = literal(0, self.result.dtype), self.lhs.shape[2] > self.depth
        vectors = [
            (positions.unrolled(start), Lanes(self.width, min(self.width, columns - start)))
            for start in range(0, columns, self.width)
        ]
        lines = [top + positions.unrolled(row) for row in range(rows)]
        places = [
            [((matrix, line, left + start + Linear.of(lanes)), lanes) for start, lanes in vectors]
            for line in lines
        ]
        totals = [[code.variable(zero.kind, self.width) for _ in vectors] for _ in lines]
        cells: list[tuple[Variable, tuple[Position, Lanes]]]
        cells = list(zip(itertools.chain(*totals), itertools.chain(*places)))
        for total, place in cells:
            total.set(accessor.read(self.result, *place) if adds else zero)
        for start_of_group, count in positions.tiles(depth, _UNROLLED):
            for step in (start_of_group + positions.unrolled(number) for number in range(count)):
                points = (Point((_ZERO, step, start + Linear.of(x)), x) for start, x in vectors)
                row = [code.splat(panel.at(point), self.width) for point in points]
                for line, own in zip(lines, totals):
                    element = self.lhs.at(Point((matrix, line, first + step)))
                    for vector, total in zip(row, own):
                        total.set(self.multiply_add(element, vector, total.get()))
        for total, place in cells:
            accessor.write(self.result, *place, total.get())
