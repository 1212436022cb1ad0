"""Turns an exception that nobody meant to raise into a report with the user's line."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from ..core.calls.launch import Launch
from ..core.errors import InternalError, MinipallasError
from ..core.location import Location

_CULPRIT = "_minipallas_culprit"


def failure_summary(failure: Exception) -> str:
    """What was raised, without the IR that MLIR's messages go on to show."""
    diagnostics = getattr(failure, "error_diagnostics", None)
    message = diagnostics[0].message if diagnostics else str(failure)
    first_line = message.partition("\n")[0]
    return f"raised {type(failure).__name__}: {first_line[:300]}"


def blame(failure: Exception, op: str, location: Location | None) -> None:
    """Notes which op was being lowered, unless one inside it has been blamed already."""
    if not isinstance(failure, MinipallasError):
        vars(failure).setdefault(_CULPRIT, (op, location))


@contextlib.contextmanager
def reporting_failures(launch: Launch, target: str) -> Iterator[None]:
    try:
        yield
    except (MinipallasError, Warning):  # A filter of the user's may raise a warning.
        raise
    except Exception as failure:
        op, location = vars(failure).get(_CULPRIT, (None, None))
        raise InternalError(
            subject=f"{op} in the kernel {launch.name}" if op else f"the kernel {launch.name}",
            target=target,
            problem=failure_summary(failure),
            location=location or launch.location,
        ) from failure
