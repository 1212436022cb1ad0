"""What the Triton target's passes and rules know of a GPU."""

from __future__ import annotations

import dataclasses

from ..lowering.target import Target
from . import capabilities


@dataclasses.dataclass(frozen=True, eq=False)
class Gpu(Target):
    """`capability` is CUDA's compute capability, such as 90, or `capabilities.ROCM`."""

    capability: int

    @property
    def is_rocm(self) -> bool:
        return self.capability == capabilities.ROCM

    @property
    def warp_size(self) -> int:
        """Some of AMD's GPUs have 32 threads in a warp, but 64 is safe for all."""
        return 64 if self.is_rocm else 32

    @property
    def shared_memory(self) -> int:
        return capabilities.shared_memory(self.capability)
