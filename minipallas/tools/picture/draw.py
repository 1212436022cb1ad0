"""`draw`: the picture of the calls that a function makes."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from ...core import compat
from ...core.calls.eager import as_traced
from ...core.location import kernel_name
from ...lowering.calls import Call, calls_of
from ...lowering.importer.kernel import import_kernel
from ...lowering.rewriter import drop_dead_code
from ..check.verdicts import no_kernels, trace_function
from ..text import tool_error
from .charts import Chart
from .svg import CallChart, svg_of
from .touches import MOST_STEPS, Player


class Picture:
    """An image of some calls. A notebook shows it, and `str` gives its findings as text.

    Attributes:
        svg: the image, as the text of an SVG file.
    """

    def __init__(self, calls: Iterable[Call]) -> None:
        self._calls = list(map(_chart_of, calls))
        self.svg = svg_of(self._calls)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the image to an SVG file."""
        Path(path).write_text(self.svg, "utf-8")

    def _repr_svg_(self) -> str:
        return self.svg

    def __repr__(self) -> str:
        lines = []
        for call in self._calls:
            lines.append(f"{call.title}, grid {call.grid}")
            lines += [f"  It is assumed that {guess}." for guess in call.guesses]
            lines += [f"  {x.buffer.label}: {note}" for x in call.charts for note in x.notes()]
        return "\n".join(lines)


def draw(fn: Callable[..., Any], *args: Any, **kwargs: Any) -> Picture:
    """Draws which parts of its arrays each step reads and writes, for each call that `fn` makes.

    The picture marks blocks that overhang their array, blocks that the grid leaves and comes back
    to, and what is never written. No kernel runs. The result shows itself in a notebook; `.svg` is
    its text, and `.save(path)` writes it to a file.

    Args:
        fn: a function that calls kernels.
        args: arrays, or `jax.ShapeDtypeStruct`s. Give the integer arrays that choose blocks or
            bounds as real ones, and the picture follows them.
        kwargs: are passed to `fn`.
    """
    traced, arrays = trace_function(fn, args, kwargs)
    if not (calls := calls_of(traced.jaxpr, arrays, compat.HOST_PLATFORM)):
        raise no_kernels(kernel_name(fn))
    return Picture(calls)


def _chart_of(call: Call) -> CallChart:
    launch = as_traced(call.launch, "draw")
    if launch.symbolic_operand is not None:
        raise tool_error(launch.name, "has symbolic shapes", "Draw it for one shape.")
    kernel = drop_dead_code(import_kernel(launch))
    bounds = (int(call.arrays.get(n, 1)) for n in range(kernel.num_dynamic_bounds))
    if (
        steps := math.prod(max(next(bounds), 0) if x is None else x for x in kernel.sizes)
    ) > MOST_STEPS:
        problem = f"has {steps:,} steps, and a picture can have {MOST_STEPS:,}"
        raise tool_error(launch.name, problem, "Draw the call for smaller arrays.")
    player = Player(kernel, call.arrays)
    arrays = (x for x in kernel.with_role("input", "output") if x.ref.space != "semaphore")
    charts = [Chart(player.touches(x), x.alias is not None) for x in arrays]
    title = f"{launch.name} ({launch.location.file_and_line})" if launch.location else launch.name
    return CallChart(title, tuple(player.sizes), charts, list(player.guesses))
