"""The words in which both paths say how they run a grid."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from ..core.language.grid import GridAxis
from ..lowering.passes.axis_splitting import axes_text


def schedule_text(
    grid: Sequence[GridAxis], how: str, together: Sequence[int], reasons: Mapping[int, str]
) -> str:
    """Says `how` the axes that run `together` do so, and why each of the others is sequential."""
    parts = [f"{how} {axes_text(grid, together)}"] if together else []
    for reason in dict.fromkeys(reasons.values()):
        axes = [axis for axis in sorted(reasons) if reasons[axis] == reason]
        parts.append(f"sequential over {axes_text(grid, axes)}: {reason}")
    return "; ".join(parts) or "a single program"


def dependence_text(name: str, is_scratch: bool) -> str:
    """Why an axis is sequential, if its programs depend on each other through the memory `name`."""
    if is_scratch:
        return f"the scratch {name} carries values between steps"
    return f"programs may write the same part of {name}"
