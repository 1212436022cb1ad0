"""Targets by the names that users give them."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np

from ...core.calls.launch import Launch
from ...core.compat import HOST_PLATFORM
from ...core.errors import ArgumentError
from ...lowering.backends import BACKENDS
from ...lowering.ir import is_64_bit
from ...lowering.table import Overlay
from ...lowering.target import Target
from ..text import tool_error


def named_targets() -> dict[str, Target]:
    return {name: target for backend in BACKENDS for name, target in backend.targets().items()}


def get_target(name: str | Target) -> Target:
    """The target called cpu, tpu, triton, a TPU (v4 ... 7x) or a GPU (sm75 ... sm120, rocm).

    Args:
        name: one of those, or a `Target`, which is returned as it is.
    """
    if isinstance(name, Target):
        return name
    targets = named_targets()
    key = str(name).strip().lower()
    for backend in BACKENDS:
        key = backend.canonical_name(key)
    if key not in targets:
        raise ArgumentError(
            function="minipallas",
            argument="target",
            problem=f"is {name!r}, which names no target",
            remedy=f"Use one of {', '.join(targets)}.",
        )
    return targets[key]


def host_target() -> Target:
    """The target that runs kernels on the host, with no chip."""
    return get_target(next(x.default for x in BACKENDS if x.default and not x.is_chip))


def attached_target() -> Target:
    """The target of JAX's default device."""
    device = jax.devices()[0]
    for backend in BACKENDS:
        if (target := backend.attached(device)) is not None:
            return target
    raise tool_error(device, "no backend of minipallas compiles for it", "Name a target.")


def chosen_targets(names: str | Target | Iterable[str | Target]) -> dict[str, Target]:
    """Targets by name, from one name, several, or several separated by commas."""
    given = [names] if isinstance(names, str | Target) else list(names)
    split: list[Any] = [x for n in given for x in (n.split(",") if isinstance(n, str) else [n])]
    return {getattr(name, "label", name): get_target(name) for name in split}


def default_names(launch: Launch | None = None, chips_only: bool = False) -> list[str]:
    """The targets of a tool that is given none: one of each backend that `launch` allows."""
    wanted = getattr(launch and launch.compiler_params, "backend", None)
    return [
        backend.default
        for backend in BACKENDS
        if backend.default
        and (wanted in (None, backend.names[0]) if backend.is_chip else not chips_only)
    ]


def device_scope(target: Target) -> contextlib.AbstractContextManager[Any]:
    """A scope in which `get_tpu_info` and `get_gpu_info` describe `target`."""
    device = target.device()
    if device is None:
        return contextlib.nullcontext()
    return jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), (), abstract_device=device))


def platform_of(target: Target) -> str:
    """JAX's name for the platform that runs `target`."""
    return target.platform or HOST_PLATFORM


def retarget(launch: Launch, target: Target, simulate: bool = False) -> Launch:
    """`launch`, made to lower for `target` whatever its own mode and JAX's devices say."""
    overlay = launch.overlay or Overlay()
    overlay = dataclasses.replace(overlay, chosen=target)
    mode: Any = target.name if simulate else "device"
    return dataclasses.replace(launch, overlay=overlay, mode=mode, debug=False)


def operand_types(launch: Launch) -> list[Any]:
    """The types of the call primitive's operands."""
    bounds = [jax.ShapeDtypeStruct((), np.int32)] * launch.num_dynamic_bounds
    avals = map(launch.array_aval, launch.inputs)
    return [*bounds, *(jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in avals)]


def needs_x64(arrays: Iterable[Any]) -> bool:
    return any(is_64_bit(np.dtype(array.dtype)) for array in arrays)
