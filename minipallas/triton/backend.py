"""Registers the Triton backend."""

from __future__ import annotations

from ..core.launch import Launch
from ..core.settings import GPU_SIMULATORS
from ..lowering.backends import Backend, register
from ..lowering.target import Target

_PLATFORMS = ("cuda", "rocm")


def _claim(launch: Launch, platform: str) -> Target | None:
    if launch.mode not in GPU_SIMULATORS and not (
        launch.mode == "device" and platform in _PLATFORMS
    ):
        return None
    from .target import current_target

    return current_target("rocm" if platform == "rocm" else "cuda")


def _targets() -> dict[str, Target]:
    from .target import TARGETS, current_target

    return {"triton": current_target(), "gpu": current_target(), **TARGETS}


register(Backend(("triton", "gpu"), _PLATFORMS, _claim, _targets))
