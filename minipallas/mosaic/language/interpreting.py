"""Upstream's switches for its TPU interpreter, which here turn on checked mode."""

from __future__ import annotations

import contextlib

from ...core.settings import InterpretParams, mode_override, parse_mode

_DEFAULTS = InterpretParams()


def force_tpu_interpret_mode(
    params: InterpretParams | None = _DEFAULTS,
) -> contextlib.AbstractContextManager[None]:
    """Runs every kernel called in this block in checked mode; None lifts that again.

    Args:
        params: an `InterpretParams`, or None.
    """
    return mode_override(params and parse_mode(params, "force_tpu_interpret_mode", "params"))


def set_tpu_interpret_mode(params: InterpretParams | None = _DEFAULTS) -> None:
    """Runs every kernel of the process in checked mode; None lifts that again.

    Args:
        params: an `InterpretParams`, or None.
    """
    mode_override.set_global(params and parse_mode(params, "set_tpu_interpret_mode", "params"))


def reset_tpu_interpret_mode_state() -> None:
    """Does nothing: checked mode keeps no state between calls, even after an error."""
