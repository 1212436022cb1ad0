"""How many bytes a kernel's accesses move, and among how many programs. Only estimates use it."""

from __future__ import annotations

import math

from ...core import compat
from ..ir import AccessOp, Kernel, Value
from .counts import Counts


def element_bytes(ref: Value) -> float:
    return compat.itemsize_bits(ref.dtype) / 8


def access_bytes(op: AccessOp) -> float:
    ways = len(op.reads) + len(op.writes)
    return ways * math.prod(op.static_index.shape) * element_bytes(op.ref)


def bytes_accessed(kernel: Kernel, counts: Counts) -> float:
    """A GPU's ordered axes have become loops, but are still in the grid."""
    repeats = math.prod(counts.sizes[axis] for axis in kernel.ordered_axes) or 1
    accesses = (op for op in kernel.body.walk() if isinstance(op, AccessOp))
    # The parts of a sum are read again after the kernel. Aliased ones are cleared before it.
    sums = ((x, 1 if x.alias is None else 2) for x in kernel.outputs if x.parts)
    parts = (ways * math.prod(x.array.shape) * element_bytes(x.ref) for x, ways in sums)
    return sum(counts.runs(op) * access_bytes(op) for op in accesses) / repeats + sum(parts)


def count_programs(kernel: Kernel, counts: Counts) -> int:
    return math.prod(x for axis, x in enumerate(counts.sizes) if axis not in kernel.ordered_axes)
