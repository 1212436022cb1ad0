"""Refuses the dtypes that no rule gets to see."""

from __future__ import annotations

from collections.abc import Iterator

from ...core import errors
from ...core.errors import MinipallasError
from ..ir import Kernel
from ..target import Target


def untouched_dtypes(kernel: Kernel, target: Target) -> Iterator[MinipallasError]:
    """Covers the buffers that no op touches, and so no rule has refused."""
    touched = {x for op in kernel.walk() for x in op.operands if x.is_ref}
    for buffer in kernel.buffers:
        if buffer.ref not in touched and not target.matrix.holds(dtype := buffer.array.dtype):
            yield errors.UnsupportedDtypeError(
                target=target.label,
                dtype=str(dtype),
                op=buffer.label,
                remedy=target.dtype_remedy(dtype),
                location=buffer.location,
            )
