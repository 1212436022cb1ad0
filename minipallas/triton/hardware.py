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
    def shared_memory(self) -> int:
        return capabilities.shared_memory(self.capability)
