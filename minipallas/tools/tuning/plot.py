"""Draws profiles under their chips' rooflines."""

from __future__ import annotations

import importlib.util
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ..text import tool_error
from .profiles import Profile


def require_matplotlib(path: Path) -> None:
    if importlib.util.find_spec("matplotlib") is None:
        raise tool_error(path, "drawing it needs matplotlib", 'Install the extra "plot".')


def plot_rooflines(profiles: Sequence[Profile], path: Path) -> None:
    """The format is that of the file's suffix."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4.5), layout="constrained")
    axes = figure.add_subplot(xscale="log", yscale="log", title="Estimated, not measured")
    axes.set(xlabel="FLOP for each byte moved", ylabel="FLOP/s")
    roofs: dict[tuple[str, float], str] = {}
    for each in profiles:
        if not (each.flops and each.bytes_moved and each.seconds):
            continue
        assert each.peak_flops and each.peak_bandwidth
        intensity, ridge = each.flops / each.bytes_moved, each.peak_flops / each.peak_bandwidth
        roof = each.chip, float(f"{each.peak_flops:.3g}")
        if roof not in roofs:
            across = np.array([min(intensity, ridge) / 30, ridge, max(intensity, ridge) * 30])
            heights = np.minimum(across * each.peak_bandwidth, each.peak_flops)
            label = f"{each.chip}, {each.peak_flops / 1e12:.3g} TFLOP/s"
            roofs[roof] = axes.plot(across, heights, label=label)[0].get_color()
        point = intensity, each.flops / each.seconds
        axes.plot(*point, "o", color=roofs[roof])
        axes.annotate(each.kernel, point, (4, -12), textcoords="offset points")
    if not roofs:
        raise tool_error(path, "no kernel has both work and a time to draw", "Profile for a chip.")
    axes.legend()
    try:
        figure.savefig(path)
    except (OSError, ValueError) as error:
        raise tool_error(path, f"cannot be written ({error})") from None
