"""What users have taught the simulators."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ..core.errors import ArgumentError
from .table import Expand

# By the name that a `SimulatorGapError` gives an op.
MEANINGS: dict[str, Expand] = {}


def simulate(op: str, fn: Callable[..., Any]) -> None:
    """Teaches both simulators, for the whole process, an op on values that they do not model.

    Args:
        op: as the `SimulatorGapError` names it, such as "math.clampf".
        fn: takes a NumPy array for each operand, and as keywords the attributes that it names.
            It returns an array, or a tuple of them. Integers come as signed ones.
    """
    if not isinstance(op, str) or not callable(fn):
        problem = f"are {op!r} and {fn!r}, not an op's name and a function"
        raise ArgumentError(function="simulate", argument="op and fn", problem=problem)
    MEANINGS[op] = Expand(fn)
