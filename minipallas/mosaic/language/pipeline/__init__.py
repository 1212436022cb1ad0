"""`emit_pipeline`: a grid inside a kernel, whose blocks move by DMA while the body computes.

It is written in the kernel language, so every target that has DMA and semaphores can run it.
"""

from .buffered_ref import BufferedRef, BufferType
from .emit import PipelineStep, emit_pipeline, emit_pipeline_with_allocations
from .tiles import Tiling

__all__ = [
    "BufferType",
    "BufferedRef",
    "PipelineStep",
    "Tiling",
    "emit_pipeline",
    "emit_pipeline_with_allocations",
]
