"""A rough count of what a call does, by which it gets a path and a number of threads."""

from __future__ import annotations

import math
from typing import NamedTuple

from ..lowering.analysis.integers import bounds_of
from ..lowering.ir import ForOp, Kernel, Op, Region, WhileOp
from ..lowering.ir.ops.sync import UNKNOWN_SIZE

# A step in order costs XLA about as much as this much work.
XLA_STEP = 1 << 14


class Work(NamedTuple):
    """The elements that the whole call works on, and those that its largest op does."""

    total: int
    largest: int


def work_of(kernel: Kernel) -> Work:
    steps = math.prod(UNKNOWN_SIZE if size is None else size for size in kernel.sizes)
    largest = max((op.cost.effort for op in kernel.body.walk()), default=0)
    return Work(steps * region_work(kernel.body), largest)


def region_work(region: Region) -> int:
    return sum(
        op.cost.effort + _iterations(op) * sum(map(region_work, op.regions)) for op in region.ops
    )


def _iterations(op: Op) -> int:
    if not isinstance(op, ForOp):
        return UNKNOWN_SIZE if isinstance(op, WhileOp) else 1
    most = max(bounds_of(op.upper)[1] - bounds_of(op.lower)[0], 0)
    return most if most < 2**30 else UNKNOWN_SIZE
