"""What the tools print: tables, colour, progress and complaints."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

from ..core.errors import ToolError

_T = TypeVar("_T")
_COLOURS = {"bold": 1, "dim": 2, "red": 31, "green": 32, "yellow": 33, "cyan": 36}
_BAR_WIDTH = 30


def tool_error(subject: Any, problem: str, remedy: str = "") -> ToolError:
    """An error about a command's input, which has no line of the user's to point at."""
    error = ToolError(subject=str(subject), problem=problem, remedy=remedy)
    error.location = None
    return error


def table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    cells = [list(map(str, row)) for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def paint(text: str, colour: str) -> str:
    """Colours `text` only if standard output is a terminal that wants it."""
    if not sys.stdout.isatty() or os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb":
        return text
    return f"\033[{_COLOURS[colour]}m{text}\033[0m"


def progress(label: str, items: Sequence[_T]) -> Iterator[_T]:
    """Yields `items`, with a bar on standard error if that is a terminal."""
    shown = sys.stderr.isatty()
    try:
        for done, item in enumerate(items):
            if shown:
                bar = ("#" * (_BAR_WIDTH * done // len(items))).ljust(_BAR_WIDTH, "-")
                print(f"\r{label} [{bar}] {done}/{len(items)}", end="", file=sys.stderr, flush=True)
            yield item
    finally:
        if shown:
            print("\r\033[K", end="", file=sys.stderr, flush=True)


def plural(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def quantity(amount: float, unit: str) -> str:
    """An amount to three digits, with a decimal prefix before its unit."""
    rounded = float(f"{amount:.3g}")
    digits = len(f"{rounded:.0f}")
    power = min((digits - 1) // 3, 6)
    prefix = " kMGTPE"[power].strip()
    gap = " " if prefix and unit.islower() else ""
    return f"{amount / 1000**power:.3g} {prefix}{gap}{unit}"


def duration(seconds: float) -> str:
    units = (("s", 1), ("ms", 1e-3), ("us", 1e-6))
    name, size = next((unit for unit in units if seconds >= 0.9995 * unit[1]), ("ns", 1e-9))
    return f"{float(f'{seconds / size:.3g}'):g} {name}"
