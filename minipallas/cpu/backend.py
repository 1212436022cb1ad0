"""Registers the CPU backend."""

from __future__ import annotations

from ..core.launch import Launch
from ..core.settings import SIMULATORS
from ..lowering.backends import Backend, register
from ..lowering.target import Target


def _claim(launch: Launch, platform: str) -> Target | None:
    if launch.mode in SIMULATORS or (launch.mode == "device" and platform != "cpu"):
        return None
    if launch.cooperating_cores > 1:  # A grid runs in order here, and these run side by side.
        return None
    from .target import cpu_target

    return cpu_target()


def _targets() -> dict[str, Target]:
    from .target import cpu_target

    return {"cpu": cpu_target()}


register(Backend(("cpu",), ("cpu",), _claim, _targets))
