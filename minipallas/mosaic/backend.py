"""Registers the Mosaic backend."""

from __future__ import annotations

from typing import Any

from ..core.calls.launch import Launch
from ..core.errors import OutOfScopeError
from ..core.settings import SIMULATORS
from ..lowering.backends import Backend, register
from ..lowering.target import Target
from ..lowering.vendor import LoweredCall

# Without these, libtpu asks a cloud metadata server what machine it is on.
_OFFLINE_ENVIRONMENT = {
    "TPU_SKIP_MDS_QUERY": "1",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "TPU_WORKER_ID": "0",
    "TPU_ACCELERATOR_TYPE": "v5litepod-4",
    "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
    "ENABLE_RUNTIME_UPTIME_TELEMETRY": "0",
    "TPU_LOG_DIR": "disabled",
}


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


def _read_call(name: str, op: Any) -> LoweredCall | None:
    from .lowered_call import MosaicCall
    from .payload import CUSTOM_CALL_TARGET_NAME

    return MosaicCall(op) if name == CUSTOM_CALL_TARGET_NAME else None


register(
    Backend(
        ("mosaic", "tpu"),
        ("tpu",),
        _claim,
        _targets,
        modes=("mosaic",),
        default="tpu",
        attached=_attached,
        offline_environment=_OFFLINE_ENVIRONMENT,
        canonical_name=lambda name: name.removeprefix("tpu:").removeprefix("tpu-"),
        describers=("jax._src.tpu_info", f"{__package__}.chips", f"{__package__}.language."),
        read_call=_read_call,
    )
)
