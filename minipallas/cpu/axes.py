"""Takes the flat axes of a grid apart, where that lets more programs run together."""

from __future__ import annotations

from collections.abc import Callable

from ..lowering.ir import Kernel
from ..lowering.passes.axis_splitting import split_axis


def split_axes(kernel: Kernel, programs: Callable[[Kernel], float]) -> Kernel:
    """Splits each axis for which that raises `programs(kernel)`, the count that run together."""
    so_far = None
    for axis in reversed(range(len(kernel.grid))):
        if (split := split_axis(kernel, axis)) is not None:
            so_far = so_far or programs(kernel)
            if (count := programs(split)) > so_far:
                kernel, so_far = split, count
    return kernel
