"""Registers the Mosaic backend."""

from __future__ import annotations

from typing import Any

from ..core.calls.launch import Launch
from ..core.errors import OutOfScopeError
from ..core.settings import SIMULATORS
from ..lowering.backends import Backend, register
from ..lowering.target import Target


def _claim(launch: Launch, platform: str) -> Target | None:
    is_own = launch.mode == "mosaic" or (launch.mode == "device" and platform == "tpu")
    is_on_the_cpu = launch.mode != "device" or platform == "cpu"
    is_interpreted = is_on_the_cpu and launch.mode not in SIMULATORS
    if not (is_own or (is_interpreted and launch.cooperating_cores > 1)):
        return None
    from .target import current_target, interpreting_target

    return current_target() if is_own else interpreting_target(launch)


def _targets() -> dict[str, Target]:
    from .target import TARGETS, current_target

    try:
        current = dict.fromkeys(("tpu", "mosaic"), current_target())
    except OutOfScopeError:  # Beside an unknown TPU, every other target can still be named.
        current = {}
    return {**current, **TARGETS, "tpu7x": TARGETS["7x"]}


def _attached(device: Any) -> Target | None:
    from .target import current_target

    return current_target() if device.platform == "tpu" else None


register(
    Backend(
        ("mosaic", "tpu"),
        ("tpu",),
        _claim,
        _targets,
        modes=("mosaic",),
        default="tpu",
        attached=_attached,
    )
)
