"""Lays the charts of some calls out as one SVG image."""

from __future__ import annotations

import dataclasses
import itertools
import math
import re
from collections.abc import Sequence
from typing import NamedTuple
from xml.sax.saxutils import escape

import numpy as np

from ..text import plural
from .charts import Cell, Chart

_PAGE_WIDTH, _MARGIN, _GAP, _LINE = 1040, 16, 28, 16
_LETTER = 6.6  # The greatest usual width of a letter of the small type.
# The most cells of a plane that are drawn, along a side, and the most planes of an array.
_MOST_CELLS, _MOST_PLANES = 12, 4
_FONTS = "Helvetica, Arial, DejaVu Sans, sans-serif"
_INK, _GREY, _RED, _ORANGE = "#1f2328", "#656d76", "#cf222e", "#bc4c00"
# From the first step to the last. Dark text can be read on all of them.
_RAMP = np.array(
    [(255, 247, 188), (199, 233, 180), (127, 205, 187), (120, 178, 226), (172, 160, 224)]
)
_NOT_IN_XML = re.compile("[^\t\n\x20-\ud7ff\ue000-\ufffd\U00010000-\U0010ffff]")


@dataclasses.dataclass(frozen=True)
class CallChart:
    """One call: its title, the sizes of its grid, its arrays, and what had to be assumed."""

    title: str
    grid: tuple[int, ...]
    charts: Sequence[Chart]
    guesses: Sequence[str] = ()


@dataclasses.dataclass
class _Group:
    """Some shapes, and the room that they take."""

    width: float = 0
    height: float = 0
    parts: list[str] = dataclasses.field(default_factory=list)

    def place(self, other: _Group, x: float, y: float) -> None:
        self.parts.append(f'<g transform="translate({x:g} {y:g})">{"".join(other.parts)}</g>')
        self.width, self.height = (
            max(self.width, x + other.width),
            max(self.height, y + other.height),
        )

    def below(self, other: _Group, gap: float = 0) -> None:
        self.place(other, 0, self.height + gap)

    def line(self, text: str, colour: str = _GREY, size: int = 11, is_bold: bool = False) -> None:
        """Adds a line of text at the bottom."""
        self.height += _LINE * size / 11
        weight = ' font-weight="bold"' * is_bold
        self.text(text, 0, self.height - 4, f'fill="{colour}" font-size="{size}"{weight}')
        self.width = max(self.width, len(text) * _LETTER * size / 11 * (1.1 if is_bold else 1))

    def text(self, text: str, x: float, y: float, style: str) -> None:
        self.parts.append(f'<text x="{x:g}" y="{y:g}" {style}>{_as_text(text)}</text>')

    def box(
        self, x: float, y: float, width: float, height: float, style: str, tip: str = ""
    ) -> None:
        title = f"<title>{_as_text(tip)}</title>" if tip else ""
        place = f'x="{x:g}" y="{y:g}" width="{width:g}" height="{height:g}"'
        self.parts.append(f"<rect {place} {style}>{title}</rect>")


def _as_text(text: str) -> str:
    return escape(_NOT_IN_XML.sub("\ufffd", text))


def svg_of(calls: Sequence[CallChart]) -> str:
    page = _Group()
    for call in calls:
        page.below(_call(call), _GAP if page.parts else 0)
    page.below(_legend(), _GAP / 2)
    width, height = (math.ceil(x + 2 * _MARGIN) for x in (page.width, page.height))
    hatches = _hatch("overhang", "#f6f8fa", "#8c959f") + _hatch("unwritten", "#ffebe9", _RED)
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        f'viewBox="0 0 {width} {height}" font-family="{_FONTS}" role="img">'
        f"<title>{_as_text('; '.join(call.title for call in calls))}</title><defs>{hatches}</defs>"
        f'<rect width="100%" height="100%" fill="white"/>'
        f'<g transform="translate({_MARGIN} {_MARGIN})">{"".join(page.parts)}</g></svg>\n'
    )


def _hatch(name: str, ground: str, colour: str) -> str:
    return (
        f'<pattern id="minipallas-{name}" width="6" height="6" patternUnits="userSpaceOnUse" '
        f'patternTransform="rotate(45)"><rect width="6" height="6" fill="{ground}"/>'
        f'<rect width="1.5" height="6" fill="{colour}"/></pattern>'
    )


def _filled(fill: str) -> str:
    return f'fill="{fill}" stroke="#8c959f" stroke-width="0.6"'


_OVERHANG, _UNWRITTEN = (_filled(f"url(#minipallas-{name})") for name in ("overhang", "unwritten"))
_REVISITED = f'fill="none" stroke="{_ORANGE}" stroke-width="1.5" stroke-dasharray="4 2"'
_LABEL = f'fill="{_INK}" font-size="10" text-anchor="middle" pointer-events="none"'
_TICK = f'fill="{_GREY}" font-size="9"'


def _colour(step: int, steps: int) -> str:
    at = step / max(steps - 1, 1) * (len(_RAMP) - 1)
    return "#" + "".join(f"{round(np.interp(at, range(len(_RAMP)), x)):02x}" for x in _RAMP.T)


def _legend() -> _Group:
    legend, x = _Group(height=14), 0.0
    entries = [
        (_filled(_colour(1, 3)), "the steps that touch it, in the colour of the first"),
        (_filled("white"), "untouched"),
        (_OVERHANG, "overhang"),
        (_REVISITED, "left and revisited"),
        (_UNWRITTEN, "never written"),
    ]
    for style, meaning in entries:
        legend.box(x, 0, 14, 14, style)
        legend.text(meaning, x + 19, 11, f'fill="{_GREY}" font-size="11"')
        legend.width = x = x + 30 + len(meaning) * _LETTER * 0.9
    return legend


def _flowed(groups: Sequence[_Group], width: float, gap: float) -> _Group:
    """Groups in rows, as words are set."""
    page, x, y = _Group(), 0.0, 0.0
    for group in groups:
        if x and x + group.width > width:
            x, y = 0, page.height + gap / 2
        page.place(group, x, y)
        x += group.width + gap
    return page


def _call(call: CallChart) -> _Group:
    group = _Group()
    group.line(call.title, _INK, 14, is_bold=True)
    for guess in call.guesses:
        group.line(f"It is assumed that {guess}.", _ORANGE)
    panels = [_grid(call.grid), *(_array(chart, call.grid) for chart in call.charts)]
    group.below(_flowed(panels, _PAGE_WIDTH - 2 * _MARGIN, _GAP), 6)
    return group


def _grid(grid: tuple[int, ...]) -> _Group:
    """The number and the colour of each step, with the last axis of the grid across."""
    group, steps = _Group(), math.prod(grid)
    group.line("The steps", _INK, 12, is_bold=True)
    group.line(f"grid {grid}, {plural(steps, 'step')}")
    across = max(grid[-1], 1) if grid else 1
    rows, columns = min(steps // across, _MOST_CELLS), min(across, _MOST_CELLS)
    cells, width = _Group(), max(22, 8 + len(str(steps)) * _LETTER)
    names = [
        str((*_point(row * across, grid)[:-1], "\u00b7")).replace("'", "") for row in range(rows)
    ]
    left = 4 + max(map(len, names), default=0) * _LETTER * 0.8 if len(grid) > 1 else 0
    for row, column in itertools.product(range(rows), range(columns)):
        step, x, y = row * across + column, left + column * width, row * 18
        tip = f"step {step}, grid point {_point(step, grid)}"
        cells.box(x, y, width, 18, _filled(_colour(step, steps)), tip)
        cells.text(str(step), x + width / 2, y + 13, _LABEL)
        if left and not column:
            cells.text(names[row], left - 4, y + 12, f'{_TICK} text-anchor="end"')
    cells.width, cells.height = left + columns * width, rows * 18
    group.below(cells, 6)
    if rows * columns < steps:
        group.line(f"and {steps - rows * columns:,} more")
    return group


def _point(step: int, grid: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(map(int, np.unravel_index(step, grid)))


def _array(chart: Chart, grid: tuple[int, ...]) -> _Group:
    group, buffer, touches = _Group(), chart.buffer, chart.touches
    uses = [
        word for word, x in (("read", touches.reads), ("written", touches.writes)) if len(x.steps)
    ]
    group.line(f"{buffer.label}: {' and '.join(uses) or 'not used'}", _INK, 12, is_bold=True)
    blocks = f"blocks of {buffer.block_shape}" if buffer.is_windowed else "no blocks"
    group.line(f"{buffer.array.dtype}{list(chart.shape)}, {blocks}")
    counts = [len(cuts) - 1 for cuts in chart.cuts]
    if 0 in chart.shape:
        return group
    total = math.prod(counts[:-2])
    chosen = dict.fromkeys([*range(min(total, _MOST_PLANES - 1)), total - 1])
    planes = [_point(number, tuple(counts[:-2])) for number in chosen]
    group.below(_flowed([_plane(chart, grid, x) for x in planes], _PAGE_WIDTH - 2 * _MARGIN, 12), 4)
    if len(planes) < total:
        group.line(f"These are {len(planes)} of {total:,} planes.")
    for note in chart.notes():
        group.line(note, _RED if "never written" in note else _INK)
    return group


class _Side(NamedTuple):
    """The cells that are drawn along one side of a plane. None stands for all that are left out.

    Attributes:
        cuts, edges: where each cell begins and the last one ends, in the array and in the image.
    """

    cells: list[int | None]
    cuts: list[int]
    edges: np.ndarray

    @classmethod
    def of(cls, cuts: np.ndarray, least: float, usual: float) -> _Side:
        """Cells are to scale, but none is thinner than `least`."""
        count, half = len(cuts) - 1, _MOST_CELLS // 2
        cells: list[int | None] = list(range(count))
        if count > _MOST_CELLS:
            cells[half:-half] = [None]
        lengths = np.array([0 if x is None else cuts[x + 1] - cuts[x] for x in cells])
        whole = min(max(len(cells), 2), 8) * usual
        widths = np.maximum(lengths / lengths.sum() * whole, least).round()
        shown = [int(cuts[half if x is None else x]) for x in (*cells, count)]
        return cls(cells, shown, np.concatenate([[0], widths.cumsum()]))

    def extent(self, size: int) -> tuple[float, float]:
        """Where the array itself begins in the image, and how long it is."""
        start, stop = np.interp([0, size], self.cuts, self.edges)
        return start, stop - start


def _plane(chart: Chart, grid: tuple[int, ...], outer: tuple[int, ...]) -> _Group:
    """The last two dimensions of an array, in one cell of the others."""
    rank, one = len(chart.shape), np.array([0, 1])
    rows, columns = [one, one, *chart.cuts][-2:]
    down = _Side.of(rows, 18, 34 if rank > 1 else 14)
    across = _Side.of(columns, max(26, 6 * len(str(columns[-1])) + 4), 56)
    plane, group = _Group(across.edges[-1] + 12, down.edges[-1] + 8), _Group()
    for (row, (top, bottom)), (column, (left, right)) in itertools.product(
        *(zip(side.cells, itertools.pairwise(side.edges)) for side in (down, across))
    ):
        if row is None or column is None:
            plane.text("\u00b7\u00b7\u00b7", (left + right) / 2, (top + bottom) / 2 + 3.5, _LABEL)
        else:
            index = (*outer, row, column)[-rank:] if rank else ()
            _cell(plane, chart, grid, index, (left, top, right - left, bottom - top))
    (y, height), (x, width) = map(_Side.extent, (down, across), (1, 1, *chart.shape)[-2:])
    plane.box(x, y, width, height, f'fill="none" stroke="{_INK}" stroke-width="1.4"')
    for x, cut in zip(across.edges, across.cuts if rank else ()):
        plane.text(str(cut), x, -4, f'{_TICK} text-anchor="middle"')
    for y, cut in zip(down.edges, down.cuts if rank > 1 else ()):
        plane.text(str(cut), -4, y + 3, f'{_TICK} text-anchor="end"')
    if outer:
        group.line(f"[{', '.join(_span(chart, *pair) for pair in enumerate(outer))}, :, :]")
    group.place(plane, 8 + len(str(rows[-1])) * 5.5, group.height + 14)
    return group


def _span(chart: Chart, axis: int, cell: int) -> str:
    start, stop = chart.cuts[axis][cell : cell + 2]
    return str(start) if stop == start + 1 else f"{start}:{stop}"


def _cell(
    plane: _Group,
    chart: Chart,
    grid: tuple[int, ...],
    index: tuple[int, ...],
    place: Sequence[float],
) -> None:
    x, y, width, height = place
    where = f"[{', '.join(_span(chart, *pair) for pair in enumerate(index))}]"
    if not chart.sizes[index]:
        is_in_a_block = chart.visits[index] > 0
        plane.box(
            x,
            y,
            width,
            height,
            _OVERHANG if is_in_a_block else 'fill="none"',
            f"{where} is padding",
        )
        return
    cell = chart.cell(index)
    steps = cell.writes if chart.buffer.role == "output" else sorted({*cell.reads, *cell.writes})
    style = _filled(_colour(steps[0], math.prod(grid)) if steps else "white")
    if chart.must_be_written and not cell.writes:
        style = _UNWRITTEN
    plane.box(x, y, width, height, style, _tip(where, cell, grid))
    if cell.visits > 1:
        plane.box(x + 2, y + 2, width - 4, height - 4, _REVISITED)
    if steps:
        plane.text(
            _numbers(steps, int((width - 6) / 5.6)), x + width / 2, y + height / 2 + 3.5, _LABEL
        )


def _tip(where: str, cell: Cell, grid: tuple[int, ...]) -> str:
    lines = [where]
    for verb, steps in (("read", cell.reads), ("written", cell.writes)):
        if steps:
            first = f"first at grid point {_point(steps[0], grid)}"
            lines.append(f"{verb} by step{'s' * (len(steps) > 1)} {_numbers(steps, 60)}; {first}")
    return "\n".join(lines if lines[1:] else [f"{where} is not touched"])


def _numbers(steps: Sequence[int], room: int) -> str:
    """Such as "0-3,8", cut short if it has more than `room` letters."""
    runs = np.split(np.array(steps), np.flatnonzero(np.diff(steps) > 1)[:room] + 1)
    words = [
        f"{run[0]}\u2013{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs[: room + 1]
    ]
    choices = [
        ",".join(words),
        *(",".join(words[:n]) + "\u2026" for n in range(len(words) - 1, 0, -1)),
    ]
    choices.append(f"{steps[0]}\u2026" if steps[1:] else str(steps[0]))
    return next((text for text in choices if len(text) <= room), "")
