"""Turns the DMA and semaphores of one core into loads and stores.

A copy happens when it starts, so a wait has nothing left to do. A semaphore keeps its count only if
something can see it. What addresses another device or core stays, for the target to refuse.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax import lax

from ...core import compat
from ...core.helpers import next_power_of_2
from ...core.memory import dma_semaphore
from ..analysis.integers import bounds_of
from ..importer.indexers import resolve, select
from ..importer.memory import write_whole
from ..ir import (
    AllocOp,
    BarrierSemaphoreOp,
    Kernel,
    Op,
    SemaphoreReadOp,
    SyncOp,
    Value,
    ViewOp,
)
from ..ir.indexing import Index, Range
from ..rewriter import Rewriter

# A larger copy is a loop over pieces of at most this many elements.
_MOST_AT_ONCE = 1 << 15
_Size = int | Value


def is_local(op: Op) -> bool:
    """Whether it is a copy, or a use of a semaphore, that concerns no other device or core."""
    is_remote = op.params.get("has_device") or op.params.get("has_core")
    return isinstance(op, SyncOp) and not is_remote and not isinstance(op, BarrierSemaphoreOp)


def has_semaphores(kernel: Kernel) -> bool:
    refs = [x.ref for x in kernel.buffers] + [x for op in kernel.body.walk() for x in op.results]
    return any(ref.space == "semaphore" for ref in refs)


def lower_local_dma(kernel: Kernel) -> Kernel:
    return _Copier(kernel).run()


def _piece(shape: Sequence[int]) -> list[int]:
    """Cuts the first axes, so that a piece is as contiguous as it can be."""
    piece, room = [], _MOST_AT_ONCE
    for size in reversed(shape):
        piece.append(min(size, room))
        room //= next_power_of_2(piece[-1])
    return piece[::-1]


def _before(start: Any, size: Any, *, shape: tuple[int, ...], axis: int) -> Any:
    return lax.broadcasted_iota(size.dtype, shape, axis) < size - start


class _Copier(Rewriter):
    def __init__(self, kernel: Kernel) -> None:
        super().__init__(kernel)
        ops = list(kernel.body.walk())
        self._counted = {op.operands[0].root for op in ops if isinstance(op, SemaphoreReadOp)}
        self._counted |= {x.ref for x in kernel.outputs} | {x.ref for x, _ in kernel.aliases}

    def run(self) -> Kernel:
        kernel = self.kernel
        fresh = [x.ref for x in kernel.with_role("output", "scratch") if x.alias is None]
        with self.region() as body:
            self._zero_at_the_first_step([x for x in fresh if self._counts(x)])
            self.rewrite_ops(kernel.body.ops)
        used = {x.root for op in body.walk() if not isinstance(op, ViewOp) for x in op.operands}
        idle = [x for x in kernel.with_role("scratch") if x.ref not in used]
        return kernel.replace(body=body, buffers=tuple(x for x in kernel.buffers if x not in idle))

    def rewrite_op(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        if is_local(op):
            return getattr(self, f"_{op.name}")(op, *operands) or ()
        results = self.copy(op, operands)
        if isinstance(op, AllocOp) and self._counts(op.result):
            self._counted.add(results[0])
            self._zero(results[0])
        return results

    # Semaphores

    def _counts(self, sem: Value) -> bool:
        return sem.space == "semaphore" and sem.root in self._counted

    def _zero(self, sems: Value) -> None:
        write_whole(self, sems, self.full(sems.shape, 0, sems.dtype))

    def _zero_at_the_first_step(self, refs: Sequence[Value]) -> None:
        if not refs:
            return
        own = (number for number, axis in enumerate(self.grid) if not axis.batched)
        firsts = [self.apply(lax.eq, self.grid_query("program_id", axis), 0) for axis in own]
        both = functools.partial(self.apply, lax.bitwise_and)
        is_first = functools.reduce(both, firsts, self.constant(True, np.bool_))
        with self.region() as later:
            pass
        with self.region() as first:
            for ref in refs:
                self._zero(ref)
        self.add("cond", [is_first], (), regions=[later, first])

    def _change(self, sem: Value, by: Any, amount: Value) -> None:
        if self._counts(sem):
            place = resolve(self, sem, ())
            self.store(place, self.apply(by, self.load(place), self.convert(amount, sem.dtype)))

    def _semaphore_signal(self, op: Op, sem: Value, amount: Value) -> None:
        self._change(sem, lax.add, amount)

    def _semaphore_wait(self, op: Op, sem: Value, amount: Value) -> None:
        if op.params["decrement"]:
            self._change(sem, lax.sub, amount)

    def _semaphore_read(self, op: Op, sem: Value) -> list[Value]:
        return [self.convert(self.load(resolve(self, sem, ())), np.int32)]

    def _bytes_in(self, ref: Value) -> Value:
        bits = 8 if ref.dtype == np.bool_ else compat.itemsize_bits(ref.dtype)
        sizes = [size for size, _ in self._sizes(ref)]
        total = self.constant(
            -(-bits * math.prod(x for x in sizes if isinstance(x, int)) // 8), np.int32
        )
        for size in (x for x in sizes if isinstance(x, Value)):
            total = self.apply(lax.mul, total, self.convert(size, np.int32))
        return total

    # Copies

    def _dma_wait(self, op: Op, source: Value, target: Value, sem: Value) -> None:
        moved = source if op.params["side"] == "source" else target
        self._change(sem, lax.sub, self._bytes_in(moved))

    def _dma_start(self, op: Op, source: Value, target: Value, *sems: Value) -> None:
        sizes, most = [], []
        for (a, a_most), (b, b_most) in zip(self._sizes(source), self._sizes(target)):
            sizes.append(a if a is b or (isinstance(a, int) and a == b) else self._least(a, b))
            most.append(min(a_most, b_most))
        if all(most):
            self._move(source, target, sizes, most, [], op.params["add"])
        for sem in sems:
            size = self._bytes_in(source)
            amount = size if sem.dtype == dma_semaphore else self.apply(lax.min, size, 1)
            self._change(sem, lax.add, amount)

    def _least(self, *sizes: _Size) -> Value:
        return self.apply(lax.min, *map(self._int32, sizes))

    def _int32(self, x: _Size) -> Value:
        return self.convert(x, np.int32) if isinstance(x, Value) else self.constant(x, np.int32)

    def _sizes(self, ref: Value) -> list[tuple[_Size, int]]:
        """For each axis of a view, its size and the most that this can be."""
        access = resolve(self, ref, ())
        sizes: list[tuple[_Size, int]] = [(size, size) for size in ref.shape]
        for position, (dim, room) in enumerate(zip(access.index.dims, access.ref.shape)):
            if isinstance(dim, Range) and isinstance(dim.size, Value):
                most = max(min(bounds_of(dim.size)[1], room), 0)
                sizes[access.index.result_axis(position)] = dim.size, most
        return sizes

    def _move(
        self,
        source: Value,
        target: Value,
        sizes: Sequence[_Size],
        most: Sequence[int],
        starts: list[_Size],
        adds: bool,
    ) -> None:
        """Copies all that follows `starts`, which are those of a piece along the first axes."""
        piece, axis = _piece(most), len(starts)
        if axis == len(piece):
            index = Index(tuple(map(Range, starts, piece)))
            mask = self._mask(index, sizes)
            read, written = (select(self, x, index).replace(mask=mask) for x in (source, target))
            data = self.load(read)
            self.store(written, self.apply(lax.add, self.load(written), data) if adds else data)
        elif piece[axis] == most[axis]:
            self._move(source, target, sizes, most, [*starts, 0], adds)
        else:
            last = self.apply(lax.add, self._least(sizes[axis], most[axis]), piece[axis] - 1)
            with self.counting(self.apply(lax.div, last, piece[axis])) as number:
                start = self.apply(lax.mul, number, piece[axis])
                self._move(source, target, sizes, most, [*starts, start], adds)

    def _mask(self, piece: Index, sizes: Sequence[_Size]) -> Value | None:
        """The elements of a piece that belong to the copy, if some may not."""
        mask = None
        for axis, (dim, size) in enumerate(zip(piece.dims, sizes)):
            if isinstance(size, Value) or size % dim.extent:
                ends = self._int32(dim.start), self._int32(size)
                inside = self.apply(_before, *ends, shape=piece.shape, axis=axis)
                mask = inside if mask is None else self.apply(lax.bitwise_and, mask, inside)
        return mask
