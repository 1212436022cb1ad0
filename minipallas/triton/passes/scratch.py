"""Triton has no local arrays, so each program's scratch is its own slice of a global buffer."""

from __future__ import annotations

import dataclasses

from ...lowering.importer.kernel import whole_buffer
from ...lowering.ir import AllocOp, Kernel, Region


def has_allocations(kernel: Kernel) -> bool:
    return any(isinstance(op, AllocOp) for op in kernel.body.walk())


def hoist_allocations(kernel: Kernel) -> Kernel:
    """Lists every ref that the body allocates as a scratch buffer. The `alloc` ops stay."""
    buffers = [
        dataclasses.replace(
            whole_buffer("scratch", op.result.type, op.result.name, "allocated in the kernel"),
            ref=op.result,
            index_map=Region((), [], ()),
            location=op.location,
        )
        for op in kernel.body.walk()
        if isinstance(op, AllocOp)
    ]
    return kernel.replace(buffers=(*kernel.buffers, *buffers))
