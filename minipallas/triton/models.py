"""The GPUs that `as_chip` can pose as."""

from __future__ import annotations

from ..lowering.vendor import DeviceModel


def _gpu(backend: str, kind: str, capability: str, cores: int) -> DeviceModel:
    return DeviceModel("gpu", backend, kind, cores, compute_capability=capability)


MODELS = {
    "t4": _gpu("cuda", "Tesla T4", "7.5", 40),
    "a100": _gpu("cuda", "NVIDIA A100-SXM4-80GB", "8.0", 108),
    "h100": _gpu("cuda", "NVIDIA H100 80GB HBM3", "9.0", 132),
    "b200": _gpu("cuda", "NVIDIA B200", "10.0", 148),
    "rtx5090": _gpu("cuda", "NVIDIA GeForce RTX 5090", "12.0", 170),
    "mi300x": _gpu("rocm", "AMD Instinct MI300X", "gfx942", 304),
}
_NAMES = {75: "t4", 80: "a100", 90: "h100", 100: "b200", 120: "rtx5090", 0: "mi300x"}


def model_with(capability: int) -> DeviceModel:
    """The model that stands for a compute capability, which is 0 for ROCm."""
    return MODELS[_NAMES[capability]]
