"""Chooses how many programs run at once, so that extra memory stays bounded."""

from __future__ import annotations

import collections
import itertools
import math
from collections.abc import Sequence

from ...core.language.helpers import cdiv
from ...lowering.ir import (
    AllocOp,
    CondOp,
    DotOp,
    Kernel,
    LoopOp,
    Op,
    ReductionOp,
    Region,
    ScanOp,
    SortOp,
    Value,
)
from .schedule import Schedule

# What the programs of one chunk may hold between them. It should fit in the processor's cache.
CHUNK_BYTES = 8 << 20


def _reaches_memory(op: Op) -> bool:
    """Whether an op's operands and results lie in memory. XLA fuses other ops into their users."""
    return isinstance(op, ReductionOp | ScanOp | LoopOp | CondOp | DotOp | SortOp | AllocOp)


def _bytes(value: Value) -> int:
    return value.size * value.dtype.itemsize


def _used_by(op: Op) -> list[Value]:
    inner = (x for region in op.regions for nested in region.walk() for x in nested.operands)
    return [*op.operands, *inner]


def _working_bytes(region: Region) -> int:
    """Roughly the most memory that one program holds at a time."""
    stored: set[Value] = set()
    first = dict.fromkeys(region.args, 0)
    last: dict[Value, int] = {}
    for position, op in enumerate(region.ops):
        if _reaches_memory(op):
            stored.update([x for x in op.operands if not x.is_ref], op.results)
        first.update(dict.fromkeys(op.results, position))
        last.update(dict.fromkeys([*_used_by(op), *op.results], position))
    changes: collections.Counter[int] = collections.Counter()
    for value in stored:
        changes[first.get(value, 0)] += _bytes(value)
        changes[last[value] + 1] -= _bytes(value)
    held = itertools.accumulate(changes[position] for position in range(len(region.ops)))
    nested = (max(map(_working_bytes, op.regions), default=0) for op in region.ops)
    return max(map(sum, zip(held, nested)), default=0)


def chunk_shape(kernel: Kernel, schedule: Schedule, sizes: Sequence[int]) -> list[int]:
    """How many programs of each vectorised axis run at once. Inner axes are filled first."""
    scratch = sum(_bytes(buffer.ref) for buffer in kernel.with_role("scratch"))
    each = max(_working_bytes(kernel.body) + scratch, 1)
    storages = (x.storage for x in schedule.layouts if x.storage.buffers[0].role != "scratch")
    arrays = sum(math.prod(x.shape) * x.dtype.itemsize for x in storages)
    # Chunks are copied in and out, which is worth it only if they save much memory.
    if each * math.prod(sizes) <= arrays + CHUNK_BYTES:
        return list(sizes)
    programs = max(CHUNK_BYTES // each, 1)
    chunk = []
    for size in reversed(sizes):
        count = cdiv(size, min(size, programs))
        chunk.append(cdiv(size, count))
        programs = max(programs // size, 1)
    return chunk[::-1]
