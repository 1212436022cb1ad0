"""The answers of a rule's guard, which says whether the rule applies to an op."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from .target import Target

# Returns `APPLIES`, `PASSED_OVER`, or else the reason why not, which an error may show.
Guard = Callable[[Any, Target], str | None]
APPLIES, PASSED_OVER = None, ""


def only_if(condition: Any, reason: str = PASSED_OVER) -> str | None:
    """The answer of a guard whose rule applies just if `condition` holds."""
    return APPLIES if condition else reason


def when(condition: Callable[[Any], Any], reason: str = PASSED_OVER) -> Guard:
    """A guard that admits the ops for which `condition` holds."""
    return lambda op, target: only_if(condition(op), reason)
