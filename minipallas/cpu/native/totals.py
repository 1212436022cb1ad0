"""Lets threads share programs that all update the same integers, as those of a histogram do.

Native code's updates are not atomic. So a thread makes them in a copy of its own, and joins that to
the array, under a lock, at the end of each turn. That gives the same bits as the grid run in order
if the updates are all of one kind, if that kind is associative and commutative, and if nothing else
looks at the array. A sum of floats is not associative, so it stays in order.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ...lowering.analysis.footprints import Footprints
from ...lowering.expansions.reductions import identity
from ...lowering.ir import AddUpdateOp, AtomicOp, Buffer, Op, RefBitcastOp, Value
from .arrays import filled, mapped
from .assembly import Code
from .capabilities import INTEGERS
from .elements import literal
from .emitter import Emitter
from .rules.arithmetic import combine
from .usage import Usage
from .windows import Window

# A larger copy would not stay in a core's cache.
_MOST_BYTES = 256 << 10
# A thread takes some 32 turns. With this much work for each element of its copies, clearing and
# joining those is a small part of what it does.
_WORK_PER_ELEMENT = 32 * 16


class Total(NamedTuple):
    """An array that the kernel only updates, with the elementwise op `kind`."""

    buffer: Buffer
    kind: str


def as_total(footprints: Footprints, memory: Value) -> Total | None:
    """None unless each thread can have a copy of `memory`."""
    buffer, ops = footprints.buffers[memory], [use.op for use in footprints.of(memory)]
    size = math.prod(buffer.array.shape) * buffer.array.dtype.itemsize
    if buffer.role == "scratch" or buffer.array.dtype not in INTEGERS or size > _MOST_BYTES:
        return None
    usage = Usage(footprints.kernel.body)
    kinds = {_kind_of_update(op, usage) for op in ops}
    kind = kinds.pop() if len(kinds) == 1 else None
    return None if kind is None else Total(buffer, kind)


def _kind_of_update(op: Op | None, usage: Usage) -> str | None:
    """None for any op but an update that gives the same in any order."""
    if not isinstance(op, AddUpdateOp | AtomicOp):
        return None
    if any(isinstance(view, RefBitcastOp) for view in op.ref.views):
        return None
    if isinstance(op, AddUpdateOp):
        return "add"
    return None if op.kind == "xchg" or usage.is_used(op.result) else op.kind


def least_work(totals: Sequence[Total]) -> int:
    """How much work a thread must have for its copies to pay."""
    return _WORK_PER_ELEMENT * sum(math.prod(total.buffer.array.shape) for total in totals)


@contextlib.contextmanager
def in_copies(
    emitter: Emitter, totals: dict[Total, Window], copies: dict[Buffer, Window]
) -> Iterator[None]:
    """Surrounds the code of a turn. `totals` has the real arrays, and `copies` the thread's."""
    for buffer, kind in totals:
        dtype = buffer.array.dtype
        neutral = literal(np.asarray(identity(kind, dtype)).astype(dtype), dtype)
        emitter.assign(copies[buffer], filled(buffer.array.shape, dtype, neutral))
    yield
    with _locked(emitter.code) if totals else contextlib.nullcontext():
        for (buffer, kind), array in totals.items():
            join = functools.partial(combine, emitter.code, kind, array.dtype)
            parts = [emitter.load(array), emitter.load(copies[buffer])]
            emitter.assign(array, mapped(join, array.dtype, parts))


@contextlib.contextmanager
def _locked(code: Code) -> Iterator[None]:
    """Code that one thread runs at a time. It must not return."""
    code.define("@lock = internal global i32 0\ndeclare i32 @sched_yield()")
    with code.forever() as enter:
        was_taken = code.impure("atomicrmw xchg ptr @lock, i32 1 acquire", "i32")
        with code.when(code.binary("icmp eq", was_taken, 0)):
            code.leave(enter)
        code.impure("call i32 @sched_yield()", "i32")
    yield
    code.line("store atomic i32 0, ptr @lock release, align 4")
