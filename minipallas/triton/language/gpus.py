"""Models of GPU, and which one a kernel is being built for."""

from __future__ import annotations

import dataclasses
import enum
import re
from typing import Any

import jax

from ...core.errors import ArgumentError
from ...core.settings import lowering_device, overriding_targets

_MODELS = {
    "7.5": ["T4"],
    "8.0": ["A100", "A30"],
    "8.6": ["A10"],
    "8.9": ["L4", "L40", "RTX 4090"],
    "9.0": ["H100", "H200", "GH200"],
    "10.0": ["B200", "GB200"],
    "10.3": ["B300", "GB300"],
    "10.7": ["VR200"],
    "11.0": ["Thor"],
    "12.0": ["RTX PRO 4500", "RTX PRO 5000", "RTX PRO 6000"],
    "12.1": ["GB10"],
}
# Models that `GpuVersion` does not list, as patterns.
_OTHER_MODELS = {
    "7.0": "V100",
    "8.0": "A800",
    "8.6": r"A2|A10G|A16|A40|RTX 30\d0|RTX A\d{3,4}",
    "8.9": r"L20|L40S|RTX 40\d0|RTX \d{4} Ada",
    "9.0": "H20|H800",
    "12.0": r"RTX 50\d0",
    "gfx90a": r"MI2[15]0X?",
    "gfx942": r"MI3(0[08]|25)[AX]?",
    "gfx950": r"MI35[05]X?",
}
_PLATFORMS = ("gpu", "cuda", "rocm")
_BRANDS = {"T4": "Tesla", "RTX 4090": "NVIDIA GeForce"}


class _Version(enum.Enum):
    def __str__(self) -> str:
        return self.value


def _device_kind(model: str) -> str:
    return f"{_BRANDS.get(model, 'NVIDIA')} {model}"


GpuVersion: Any = _Version(  # type: ignore[call-arg]
    "GpuVersion",
    {
        model.upper().replace(" ", "_"): _device_kind(model)
        for models in _MODELS.values()
        for model in models
    },
    module=__name__,
)
GpuVersion.__doc__ = "A model of NVIDIA GPU. Its value is how the device's kind begins."
_ARCHITECTURES = {_device_kind(m): arch for arch, models in _MODELS.items() for m in models}


@dataclasses.dataclass(frozen=True, kw_only=True)
class GpuInfo:
    """A GPU's architecture.

    Attributes:
        gpu_version: None for a model that `GpuVersion` does not list.
        arch_name: such as "9.0" or "gfx942".
        compute_capability: such as 90; 0 on ROCm.
    """

    gpu_version: Any
    arch_name: str
    compute_capability: int


def _info(arch_name: str, version: Any = None) -> GpuInfo:
    capability = 0 if arch_name.startswith("gfx") else int(arch_name.replace(".", ""))
    return GpuInfo(gpu_version=version, arch_name=arch_name, compute_capability=capability)


def get_gpu_info_from_version(gpu_version: Any) -> GpuInfo:
    """The architecture of a `GpuVersion`.

    Args:
        gpu_version: such as `GpuVersion.H100`.
    """
    if not isinstance(gpu_version, GpuVersion):
        raise ArgumentError(
            function="get_gpu_info_from_version",
            argument="gpu_version",
            problem=f"is {gpu_version!r}, which is no GpuVersion",
        )
    return _info(_ARCHITECTURES[gpu_version.value], gpu_version)


def _devices() -> list[Any]:
    """The device that a mesh names, if there is one, and then the real device."""
    default = jax.config.jax_default_device
    if default is None or isinstance(default, str):
        default = jax.local_devices(backend=default)[0]
    running = lowering_device.get()
    if (
        running is not None
        and running.platform in _PLATFORMS
        and default.platform not in _PLATFORMS
    ):
        default = running  # The arguments are on a GPU, though the default device is none.
    abstract = jax.sharding.get_abstract_mesh().abstract_device
    return [default] if abstract is None else [abstract, default]


def is_gpu_device() -> bool:
    """Whether JAX is compiling for a GPU."""
    return _devices()[0].platform in _PLATFORMS


def get_gpu_info() -> GpuInfo:
    """The GPU that JAX compiles for; failing that, a target in `override`, or else an H100."""
    devices = _devices()
    for device in devices:
        kind = device.device_kind
        for version in GpuVersion:
            if re.search(rf"\b{version.value}\b", kind):
                return get_gpu_info_from_version(version)
        if kind.startswith("gfx"):
            return _info(kind)
        # Only a real device says what it can do.
        for real in (x for x in devices if x.device_kind == kind):
            if arch_name := getattr(real, "compute_capability", None):
                return _info(arch_name)
        for arch_name, models in _OTHER_MODELS.items():
            if re.search(rf"\b({models})\b", kind):
                return _info(arch_name)
        if kind and device.platform in _PLATFORMS:
            raise ArgumentError(
                function="get_gpu_info",
                argument="the device",
                problem=f"is of the kind {kind!r}, whose architecture minipallas does not know",
                remedy="In the AbstractDevice, name a GPU of the same generation, such as "
                '"NVIDIA A100", "NVIDIA L4", "NVIDIA H100" or "gfx942".',
            )
    for target in overriding_targets("triton"):
        return _info("gfx942" if target.is_rocm else "{}.{}".format(*divmod(target.chip, 10)))
    return get_gpu_info_from_version(GpuVersion.H100)


def amd_architecture() -> str:
    """The architecture of the AMD GPU that JAX is compiling for, by default "gfx942"."""
    name = get_gpu_info().arch_name
    return name.partition(":")[0] if name.startswith("gfx") else "gfx942"


def kind_with(capability: int) -> str:
    """How JAX names some GPU of a compute capability, which is 0 for ROCm."""
    models = _MODELS.get(f"{capability // 10}.{capability % 10}")
    return _device_kind(models[0]) if models else "" if capability else "gfx942"
