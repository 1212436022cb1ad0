"""What the Triton target's passes and rules know of a GPU."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping

from ..lowering.target import Target
from . import capabilities


@dataclasses.dataclass(frozen=True, eq=False)
class Gpu(Target):
    """A generation of GPU, and how a kernel is compiled for it.

    Attributes:
        capability: CUDA's compute capability, such as 90, or `capabilities.ROCM`.
        ports: whether the kernel at hand was written for a TPU.
        compiler: "triton" or "xla". With None, the environment or JAX's version decides.
    """

    capability: int
    own_shared_memory: int | None = dataclasses.field(default=None, kw_only=True)
    ports: bool = dataclasses.field(default=False, kw_only=True)
    compiler: str | None = dataclasses.field(default=None, kw_only=True)

    memories = ("shared",)

    @property
    def chip(self) -> int:
        return self.capability

    def _resized(self, sizes: Mapping[str, int]) -> Gpu:
        return dataclasses.replace(self, own_shared_memory=sizes["shared"])

    @property
    def is_rocm(self) -> bool:
        return self.capability == capabilities.ROCM

    @property
    def has_tensor_cores(self) -> bool:
        return capabilities.has_tensor_cores(self.capability)

    @property
    def warp_size(self) -> int:
        """jaxlib launches warps of 64 threads on every AMD GPU."""
        return 64 if self.is_rocm else 32

    @property
    def shared_memory(self) -> int:
        return self.own_shared_memory or capabilities.shared_memory(self.capability)
