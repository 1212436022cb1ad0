"""The loops that write an array to memory."""

from __future__ import annotations

from ...lowering.analysis.linear import Linear
from .access import Accessor
from .arrays import Array, Point
from .assembly import Code, Reg, truth
from .elements import literal
from .positions import Lanes, Position, lane_axis, powers_of_two_below, replaced
from .prefetch import fetch_later_row, in_short_rows
from .windows import Window

# A chain of this cost is too long for the processor to overlap with the next, and short enough to
# compile several times over. So several vectors go through it side by side.
_INTERLEAVED = range(12, 64)
# In a row this long, shorter chains are interleaved too, to cut the loop's overhead.
_LONG_ROW = 256


def copy(accessor: Accessor, target: Window, source: Array, mask: Array | None = None) -> None:
    """Writes `source`, which may read the target's memory only at the element being written."""
    positions, shape = accessor.positions, target.shape
    with accessor.code.nest():
        if mask is None and _crosses_rows(source):
            return _copy_in_squares(accessor, target, source)
        registers = accessor.code.machine.registers // 8 if _is_interleaved(source) else 1
        width, end = positions.width_for(shape, registers), source.edge(target)
        end = min(mask.edges) if mask and mask.edges else end
        streams = target.is_streamed
        prefetched = in_short_rows(source.windows if streams else [*source.windows, target])
        for position, lanes in positions.vectors(shape, width, end):
            point = Point(position, lanes)
            for window in prefetched:
                fetch_later_row(accessor, window, position, lanes)
            if (wanted := mask.at(point) if mask else truth(True)) != truth(False):
                written = None if wanted == truth(True) else wanted
                accessor.write(target, position, lanes, source.at(point), written, streams)


def _is_interleaved(source: Array) -> bool:
    axis = lane_axis(source.shape)
    is_long = axis is not None and source.shape[axis] >= _LONG_ROW
    return source.cost in _INTERLEAVED or (is_long and source.cost < _INTERLEAVED.start)


def _crosses_rows(source: Array) -> bool:
    """Whether neighbours in the result lie in different rows of what is read."""
    axis = lane_axis(source.shape)
    if source.fast_axis is None or axis is None or not source.size:
        return False
    return min(source.shape[axis], source.shape[source.fast_axis]) >= 4


def _copy_in_squares(accessor: Accessor, target: Window, source: Array) -> None:
    """Reads a square along the source's rows, and transposes it in registers."""
    code, positions, shape = accessor.code, accessor.positions, target.shape
    down, across = source.fast_axis, lane_axis(shape)
    assert down is not None and across is not None
    width = positions.width_for([max(shape[down], shape[across])])
    zero = literal(0, source.dtype)

    def at(outer: Position, row: Linear, column: Linear) -> Position:
        return replaced(replaced(outer, down, row), across, column)

    for outer in positions.points([1 if a in (down, across) else n for a, n in enumerate(shape)]):
        for left, columns in positions.tiles(shape[across], width):
            for top, rows in positions.tiles(shape[down], width):
                read, written = Lanes(width, rows), Lanes(width, columns)
                starts = (left + positions.unrolled(n) for n in range(columns))
                points = (Point(at(outer, top + Linear.of(read), x), read) for x in starts)
                square = [*map(source.at, points), *[zero] * (width - columns)]
                turned = _transposed(code, [code.splat(x, width) for x in square])
                for number, row in enumerate(turned[:rows]):
                    start = top + positions.unrolled(number)
                    accessor.write(
                        target, at(outer, start, left + Linear.of(written)), written, row
                    )


def _transposed(code: Code, rows: list[Reg]) -> list[Reg]:
    """Transposes a square. Each stage exchanges one bit of a row's number with that of a lane's."""
    width = len(rows)
    for bit in powers_of_two_below(width):
        # Rows that are `bit` apart form a pair. A shuffle numbers the second's lanes from `width`.
        for_first = [lane - bit + width if lane & bit else lane for lane in range(width)]
        for_second = [lane + width if lane & bit else lane + bit for lane in range(width)]
        rows = [
            code.shuffle(rows[n - bit], rows[n], for_second)
            if n & bit
            else code.shuffle(rows[n], rows[n + bit], for_first)
            for n in range(width)
        ]
    return rows
