"""What `profile` says of a kernel, and how that is printed."""

from __future__ import annotations

import dataclasses
import textwrap
from collections.abc import Iterable
from typing import Any

from ...core.calls.foreign import UpstreamKernel
from ...core.errors import size_text
from ...core.location import Location
from ..check.verdicts import place_json
from ..text import duration, plural, quantity, table

_LINES_SHOWN = 5


@dataclasses.dataclass(frozen=True)
class Line:
    """The work of one line of source, over the whole grid. `seconds` is an estimate."""

    location: Location | None
    flops: int
    seconds: float | None


@dataclasses.dataclass(frozen=True)
class Profile:
    """The cost of one call of one kernel on one chip. Times are estimates, and None for the CPU.

    Attributes:
        calls: how many times the function makes this call.
        flops: its arithmetic, with a multiply-add as two. `matrix_flops` are those in dots.
        transcendentals: its exponentials, roots and the like.
        bytes_moved: to and from HBM. On a TPU a block counts only when it moves. On a GPU this is
            all that the programs load and store, whether a cache has it or not.
        memory_bytes: the least `memory`, VMEM or shared memory, that it needs of `memory_limit`.
        padding_waste: the share of the matrix unit's work that is spent on padding.
        roofline_seconds: the longest time that one resource is busy. `bound` says which:
            "matrix", "vector", "memory" or "link".
        seconds: that, with the cost of steps, of waits, and of a GPU's idle multiprocessors.
        cause: what most of `seconds` goes on, in words.
        measured_seconds: on the CPU, the median time of the kernel alone. It is None if the kernel
            is very large, spans devices, or is steered by integers that have no values.
        lines: the lines of source that compute, the costliest first.
        guesses: what had to be assumed to count the work.
        compiled: figures from the vendor's compiler, if it was run: "bundles" and "vmem_bytes", or
            "instructions", "registers" and "spilled_bytes".
    """

    kernel: str
    location: Location | None
    chip: str
    calls: int
    steps: int
    flops: int
    matrix_flops: int
    transcendentals: int
    bytes_moved: int
    memory: str | None
    memory_bytes: int | None
    memory_limit: int | None
    padding_waste: float
    roofline_seconds: float | None
    bound: str | None
    seconds: float | None
    lines: tuple[Line, ...]
    guesses: tuple[str, ...]
    peak_flops: float | None
    peak_bandwidth: float | None
    compiled: dict[str, int] = dataclasses.field(default_factory=dict)
    cause: str | None = None
    measured_seconds: float | None = None

    def to_json(self) -> dict[str, Any]:
        fields = {key: value for key, value in vars(self).items() if key != "location"}
        lines = [
            {**place_json(x.location), "flops": x.flops, "seconds": x.seconds} for x in self.lines
        ]
        return {**fields, **place_json(self.location), "lines": lines, "estimated": True}

    def __str__(self) -> str:
        place = self.location and f" ({self.location.file_and_line})"
        repeats = f", called {self.calls} times" if self.calls > 1 else ""
        title = f"{self.kernel}{place or ''} on {self.chip}: {plural(self.steps, 'step')}{repeats}"
        rows = self._rows()
        parts = [table(rows[0], rows[1:])]
        if lines := [_line_row(line) for line in self.lines[:_LINES_SHOWN]]:
            parts.append(table(["line", "work", "estimate", ""], lines))
        parts += (f"Assumed: {guess}." for guess in self.guesses)
        return "\n".join([title, textwrap.indent("\n".join(parts), "  ")])

    __repr__ = __str__

    def _rows(self) -> list[tuple[str, str]]:
        work = quantity(self.flops, "FLOP")
        if self.transcendentals:
            work += f", and {quantity(self.transcendentals, 'transcendentals')}"
        rows = [("work", work), ("moved", quantity(self.bytes_moved, "B"))]
        if self.memory and self.memory_bytes is not None and self.memory_limit:
            sizes = map(size_text, (self.memory_bytes, self.memory_limit))
            rows.append((self.memory, "at least {} of {}".format(*sizes)))
        if self.matrix_flops and self.seconds is not None:
            rows.append(("padding", f"{self.padding_waste:.0%} of the matrix unit's work"))
        if self.seconds is not None and self.roofline_seconds is not None:
            rows.append(("roofline", duration(self.roofline_seconds)))
            rows.append(("estimate", f"{duration(self.seconds)}: {self.cause}; nothing was run"))
        if self.measured_seconds is not None:
            rows.append(("measured", f"{duration(self.measured_seconds)}, on made-up floats"))
        if self.compiled:
            figures = (f"{n:,} {name.replace('_', ' ')}" for name, n in self.compiled.items())
            rows.append(("compiled", ", ".join(figures)))
        return rows


def _line_row(line: Line) -> list[str]:
    place = line.location and line.location.file_and_line
    time = "" if line.seconds is None else duration(line.seconds)
    return [
        place or "",
        quantity(line.flops, "FLOP"),
        time,
        line.location.text if line.location else "",
    ]


class Profiles(list[Profile]):
    """A list that prints each of its profiles, and then ranks the kernels of each chip.

    Attributes:
        upstream: the kernels that have no profile, as upstream Pallas lowers them.
    """

    upstream: tuple[UpstreamKernel, ...] = ()

    def note_upstreams(self, kernels: Iterable[UpstreamKernel]) -> None:
        self.upstream = tuple(dict.fromkeys((*self.upstream, *kernels)))

    def upstream_lines(self) -> list[str]:
        return [
            f"{x.name}{f' ({x.location.file_and_line})' if x.location else ''}: "
            f"not profiled, as {x.why_unseen}"
            for x in self.upstream
        ]

    def __str__(self) -> str:
        chips = (
            [x for x in self if x.chip == chip] for chip in dict.fromkeys(x.chip for x in self)
        )
        rankings = filter(None, map(_ranking, chips))
        return "\n\n".join([*map(str, self), *rankings, *self.upstream_lines()])

    __repr__ = __str__


def _ranking(profiles: list[Profile]) -> str | None:
    """A table of one chip's kernels, the slowest first. None unless several have times."""
    timed = [(x.calls * time, x) for x in profiles if (time := x.seconds or x.measured_seconds)]
    if len(timed) < 2:
        return None
    total = sum(time for time, _ in timed)
    rows = [
        [
            x.kernel,
            x.location.file_and_line if x.location else "",
            str(x.calls),
            duration(time),
            f"{time / total:.0%}",
        ]
        for time, x in sorted(timed, key=lambda pair: -pair[0])
    ]
    rows.append(["total", "", str(sum(x.calls for _, x in timed)), duration(total), "100%"])
    column = "estimate" if profiles[0].seconds else "measured"
    return table([f"kernel on {profiles[0].chip}", "called at", "calls", column, "share"], rows)
