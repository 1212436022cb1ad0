"""A rough count of what a call does, by which it gets a path and a number of threads."""

from __future__ import annotations

import math
from typing import NamedTuple

from ..lowering.analysis.integers import bounds_of
from ..lowering.expansions.dots import matmul_sizes
from ..lowering.ir import DmaStartOp, DotOp, ForOp, Kernel, Op, Region, Trait, WhileOp

# A step in order costs XLA about as much as this much work.
XLA_STEP = 1 << 14
# Stands for a size or a number of rounds that is not known.
_UNKNOWN = 16
# A dot does about this many products in the time of one element of another op.
_PRODUCTS = 8


class Work(NamedTuple):
    """In elements: of the whole call, and of its largest op."""

    total: int
    largest: int


def work_of(kernel: Kernel) -> Work:
    steps = math.prod(_UNKNOWN if size is None else size for size in kernel.sizes)
    largest = max((_own_work(op) for op in kernel.body.walk()), default=0)
    return Work(steps * region_work(kernel.body), largest)


def region_work(region: Region) -> int:
    return sum(_own_work(op) + _rounds(op) * sum(map(region_work, op.regions)) for op in region.ops)


def _rounds(op: Op) -> int:
    if not isinstance(op, ForOp):
        return _UNKNOWN if isinstance(op, WhileOp) else 1
    most = max(bounds_of(op.operands[1])[1] - bounds_of(op.operands[0])[0], 0)
    return most if most < 2**30 else _UNKNOWN


def _own_work(op: Op) -> int:
    if isinstance(op, DotOp):
        lhs, rhs = op.operands
        sizes = matmul_sizes(lhs.shape, rhs.shape, op.params["dimension_numbers"])
        return math.prod(sizes) // _PRODUCTS
    if isinstance(op, DmaStartOp):
        return math.prod(_UNKNOWN if size is None else size for size in op.operands[0].shape)
    if op.regions or op.has(Trait.SPREADS):
        return 0
    return max((x.size for x in (*op.operands, *op.results) if not x.is_ref), default=0)
