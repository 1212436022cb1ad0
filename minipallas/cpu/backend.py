"""Registers the CPU's backends. "cpu" claims the launches, and hands some kernels to "native"."""

from __future__ import annotations

from typing import Any

from ..core.calls.launch import Launch
from ..core.settings import SIMULATORS
from ..lowering.backends import Backend, register
from ..lowering.target import Target
from .options import cpu_path


def _claim(launch: Launch, platform: str) -> Target | None:
    if launch.mode in SIMULATORS or (launch.mode == "device" and platform != "cpu"):
        return None
    if launch.cooperating_cores > 1:  # A grid runs in order here, and these run side by side.
        from .paths import warn_if_native_was_asked_for

        warn_if_native_was_asked_for(launch, "to the TPU simulator, as its cores signal each other")
        return None
    from .target import cpu_target

    return cpu_target()


def _targets() -> dict[str, Target]:
    from .target import cpu_target

    return {"cpu": cpu_target()}


def _attached(device: Any) -> Target | None:
    return _targets()["cpu"] if device.platform == "cpu" else None


def _native_targets() -> dict[str, Target]:
    from .native.target import native_target

    return {"native": native_target()}


register(Backend(("native",), (), lambda launch, platform: None, _native_targets, is_chip=False))
register(
    Backend(
        ("cpu",),
        ("cpu",),
        _claim,
        _targets,
        interpreters=("cpu", "checked", "eager"),
        settings={"cpu_path": cpu_path},
        default="cpu",
        attached=_attached,
        is_chip=False,
    )
)
