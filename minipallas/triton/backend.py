"""Registers the Triton backend."""

from __future__ import annotations

from typing import Any

from ..core.calls.launch import Launch
from ..lowering.backends import Backend, register
from ..lowering.target import Target

_PLATFORMS = ("cuda", "rocm")
_MODES = ("triton", "ptx")


def _claim(launch: Launch, platform: str) -> Target | None:
    if launch.mode not in _MODES and not (launch.mode == "device" and platform in _PLATFORMS):
        return None
    from .target import current_target

    return current_target("rocm" if platform == "rocm" else "cuda")


def _targets() -> dict[str, Target]:
    from .target import TARGETS, current_target

    return {"triton": current_target(), "gpu": current_target(), **TARGETS}


def _attached(device: Any) -> Target | None:
    if device.platform not in ("gpu", *_PLATFORMS):
        return None
    from .target import current_target

    return current_target("rocm" if "rocm" in device.client.platform_version else "cuda")


register(
    Backend(
        ("triton", "gpu"),
        _PLATFORMS,
        _claim,
        _targets,
        modes=_MODES,
        default="triton",
        attached=_attached,
    )
)
