"""Registers the Triton backend."""

from __future__ import annotations

from typing import Any

from ..core.calls.launch import Launch
from ..core.settings import sums_in_any_order
from ..lowering.backends import Backend, register
from ..lowering.target import Target
from ..lowering.vendor import LoweredCall
from .models import MODELS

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


def _read_call(name: str, op: Any) -> LoweredCall | None:
    from .lowered_call import TritonCall

    return TritonCall(op) if "triton" in name else None


register(
    Backend(
        ("triton", "gpu"),
        _PLATFORMS,
        _claim,
        _targets,
        modes=_MODES,
        default="triton",
        attached=_attached,
        settings={"any_order": lambda: sums_in_any_order.value},
        canonical_name=lambda name: name.replace("sm_", "sm"),
        models=MODELS,
        describers=("jax._src.gpu_info", f"{__package__}.language."),
        read_call=_read_call,
    )
)
