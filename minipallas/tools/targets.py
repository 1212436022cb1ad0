"""Targets by the names that users give them."""

from __future__ import annotations

import contextlib
import dataclasses
import importlib.util
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np

from ..core.errors import ArgumentError, ToolError
from ..core.launch import Launch
from ..lowering.backends import BACKENDS
from ..lowering.ir import is_64_bit
from ..lowering.table import Overlay
from ..lowering.target import Target
from ..triton.hardware import Gpu
from .text import tool_error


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
    key = str(name).strip().lower().removeprefix("tpu:").removeprefix("tpu-").replace("sm_", "sm")
    if key not in targets:
        raise ArgumentError(
            function="minipallas",
            argument="target",
            problem=f"is {name!r}, which names no target",
            remedy=f"Use one of {', '.join(targets)}.",
        )
    return targets[key]


def attached_target() -> Target:
    """That of JAX's default device."""
    from ..mosaic import target as mosaic
    from ..triton import target as triton

    device = jax.devices()[0]
    if device.platform == "cpu":
        return get_target("cpu")
    if device.platform == "tpu":
        return mosaic.current_target()
    return triton.current_target("rocm" if "rocm" in device.client.platform_version else "cuda")


def chosen_targets(names: str | Target | Iterable[str | Target]) -> dict[str, Target]:
    """Targets by name, from one name, several, or several separated by commas."""
    given = [names] if isinstance(names, str | Target) else list(names)
    split: list[Any] = [x for n in given for x in (n.split(",") if isinstance(n, str) else [n])]
    return {getattr(name, "label", name): get_target(name) for name in split}


def default_names(launch: Launch) -> list[str]:
    """The CPU, and each backend that the kernel's compiler parameters allow."""
    backend = getattr(launch.compiler_params, "backend", None)
    return ["cpu", *{"mosaic": ["tpu"], "triton": ["triton"], None: ["tpu", "triton"]}[backend]]


def abstract_device(target: Target) -> Any:
    """JAX's description of the target's chip; None for the CPU."""
    from ..mosaic import chips
    from ..mosaic.target import MosaicTarget
    from ..triton.language.gpus import kind_with
    from ..triton.target import TritonTarget

    if isinstance(target, MosaicTarget):
        return chips.abstract_device(target.info.chip_version)
    if isinstance(target, TritonTarget):
        kind = kind_with(target.capability)
        return jax.sharding.AbstractDevice(kind, num_cores=None, platform=platform_of(target))
    return None


def device_scope(target: Target) -> contextlib.AbstractContextManager[Any]:
    """A scope in which `get_tpu_info` and `get_gpu_info` describe `target`."""
    device = abstract_device(target)
    if device is None:
        return contextlib.nullcontext()
    return jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), (), abstract_device=device))


def platform_of(target: Target) -> str:
    """JAX's name for the platform that runs `target`."""
    if target.name == "triton":
        return "rocm" if getattr(target, "is_rocm", False) else "cuda"
    return {"mosaic": "tpu"}.get(target.name, "cpu")


def lack_in_upstream(target: Target) -> ToolError | None:
    """Why upstream Pallas, in the installed JAX, lowers no kernel for `target`; None if it does."""
    if not target.is_chip:
        return tool_error("--target cpu", "upstream lowers nothing for it", "Use tpu or triton.")
    if isinstance(target, Gpu) and importlib.util.find_spec("jaxlib.triton") is None:
        problem = "has no Triton backend to compare with, as upstream has dropped it"
        remedy = "Use --target tpu, or install jax 0.12.1 or older."
        return tool_error(f"jax {jax.__version__}", problem, remedy)
    return None


def as_upstream_compiles(target: Target) -> Target:
    """`target`, with the compiler that upstream's kernels get: on a GPU, that is always XLA."""
    return dataclasses.replace(target, compiler="xla") if isinstance(target, Gpu) else target


def retarget(launch: Launch, target: Target, simulate: bool = False) -> Launch:
    """`launch`, made to lower for `target` whatever its own mode and JAX's devices say."""
    overlay = launch.overlay or Overlay()
    overlay = dataclasses.replace(overlay, chosen=target)
    mode: Any = target.name if simulate else "device"
    return dataclasses.replace(launch, overlay=overlay, mode=mode, debug=False)


def operand_types(launch: Launch) -> list[Any]:
    """Those of the call primitive's operands."""
    bounds = [jax.ShapeDtypeStruct((), np.int32)] * launch.num_dynamic_bounds
    avals = map(launch.array_aval, launch.inputs)
    return [*bounds, *(jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in avals)]


def needs_x64(arrays: Iterable[Any]) -> bool:
    return any(is_64_bit(np.dtype(array.dtype)) for array in arrays)
