"""Turns DMA and semaphores into loads and stores. A copy happens as soon as it starts."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from ...core import compat
from ...core.errors import MinipallasError, SemaphoreError
from ...core.memory import dma_semaphore
from ...lowering.analysis.integers import bounds_of
from ...lowering.ir import AllocOp, Op, ScopeOp, Value
from ...lowering.ir.indexing import Access, Index, Point, Range
from ...lowering.ir.ops.memory import all_of
from ...lowering.table import is_deferred
from ..instrument import INT32, first_where, whole
from .arrivals import Hoisting


def selected(ref: Value) -> Access:
    """A view as an index of its parent."""
    return all_of(ref)


def _sizes(ref: Value) -> list[int | Value]:
    """The shape of a view, with a value for each dynamic size."""
    index = selected(ref).index
    sizes = [dim.size for dim in index.dims if isinstance(dim, Range)]
    return [*sizes[: index.array_position], *index.array_shape, *sizes[index.array_position :]]


def copy_shape(op: Op) -> tuple[int, ...]:
    """The most that a DMA can move along each axis."""

    def limits(ref: Value) -> list[int]:
        access = selected(ref)
        found = list(ref.shape)
        for position, dim in enumerate(access.index.dims):
            if isinstance(dim, Range) and isinstance(dim.size, Value):
                most = min(bounds_of(dim.size)[1], access.ref.shape[position])
                found[access.index.result_axis(position)] = max(int(most), 0)
        return found

    return tuple(map(min, *map(limits, op.operands[:2])))


def _leading(size: Any, *, shape: tuple[int, ...], axis: int) -> Any:
    return lax.broadcasted_iota(size.dtype, shape, axis) < size


class SyncLowering(Hoisting):
    """Every semaphore becomes a scratch buffer of the whole call."""

    def hoists(self, ref: Value) -> bool:
        return ref.space == "semaphore" or super().hoists(ref)

    def rewrite_op(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        if self.is_hoisted(op):
            return self.lookup(op.results)
        if is_deferred(op, "sync"):
            return getattr(self, op.name)(op, *operands) or ()
        results = self.copy(op, operands)
        if isinstance(op, ScopeOp):
            for ref in self.lookup([x.result for x in op.regions[0].ops if isinstance(x, AllocOp)]):
                if ref.space == "semaphore":
                    self._require_zero(ref, "its scope")
        return results

    def after_step(self) -> None:
        scratch = (*self.kernel.with_role("scratch"), *self.added)
        owned = [buffer.ref for buffer in scratch if buffer.ref.space == "semaphore"]
        if self.options.checked and owned:
            with self.when(self.is_step(last=True)):
                for ref in owned:
                    self._require_zero(ref, "the kernel")

    def _require_zero(self, ref: Value, scope: str) -> None:
        if not self.options.checked or not ref.size:
            return
        counts = self.load(whole(ref))
        wrong = self.apply(lax.ne, counts, 0)

        def error(place: str, count: Any, *position: Any) -> MinipallasError:
            name = ref.name + "".join(f"[{int(index)}]" for index in position)
            return SemaphoreError(semaphore=name, problem=f"is {count} when {scope} ends, {place}")

        self.report(
            wrong,
            error,
            lambda: [
                self.apply(first_where, wrong, counts),
                *self.first_position(wrong, Index.whole(ref.shape)),
            ],
        )

    # Semaphores

    def count(self, sem: Value) -> Value:
        return self.convert(self.load(selected(sem)), INT32)

    def increase(self, sem: Value, amount: Value) -> None:
        total = self.apply(lax.add, self.count(sem), amount)
        self.store(selected(sem), self.convert(total, sem.dtype))

    def position(self, sem: Value) -> Value:
        """That of one semaphore in its array."""
        access = selected(sem)
        points = [dim.index for dim in access.index.dims if isinstance(dim, Point)]
        return self.linear(points, access.ref.shape)

    def wait_for(self, sem: Value, amount: Value) -> None:
        """Nothing else is running, so the count must be there already."""
        count = self.count(sem)
        self.report(
            self.apply(lax.lt, count, amount),
            lambda *details: never_ends(sem.root, *details),
            lambda: [self.position(sem), count, amount],
        )

    def semaphore_signal(self, op: Op, sem: Value, amount: Value, *_: Value) -> None:
        self.increase(sem, amount)

    def semaphore_wait(self, op: Op, sem: Value, amount: Value) -> None:
        self.wait_for(sem, amount)
        if op.params["decrement"]:
            self.increase(sem, self.apply(lax.neg, amount))
            self.waited(sem, amount)

    def semaphore_read(self, op: Op, sem: Value) -> list[Value]:
        return [self.count(sem)]

    # DMA

    def bytes_in(self, ref: Value) -> Value:
        bits = 8 if ref.dtype == np.bool_ else compat.itemsize_bits(ref.dtype)
        static = math.prod(size for size in ref.shape if size is not None)
        total = self.constant(-(-static * bits // 8) % 2**31, INT32)
        for size in _sizes(ref):
            if isinstance(size, Value):
                total = self.apply(lax.mul, total, self.convert(size, INT32))
        return total

    def signal_of(self, ref: Value, sem: Value) -> Value:
        """What a copy of `ref` adds: its bytes to a DMA semaphore, and at most 1 to another."""
        size = self.bytes_in(ref)
        return size if sem.dtype == dma_semaphore else self.apply(lax.min, size, 1)

    def window(self, ref: Value, shape: tuple[int, ...]) -> Access:
        """One end of a copy, with the static `shape`, masked where it is really smaller."""
        access, mask = selected(ref), None
        dims = list(access.index.dims)
        for position, dim in enumerate(dims):
            if isinstance(dim, Range):
                axis = access.index.result_axis(position)
                dims[position] = Range(dim.start, shape[axis], dim.stride)
                if isinstance(dim.size, Value):
                    inside = self.apply(_leading, dim.size, shape=shape, axis=axis)
                    mask = inside if mask is None else self.apply(jnp.logical_and, mask, inside)
        return Access(access.ref, dataclasses.replace(access.index, dims=tuple(dims)), mask=mask)

    def deliver(self, op: Op, target: Access, data: Value) -> None:
        if op.params["add"]:
            data = self.apply(lax.add, self.load(target, what="a DMA"), data)
        self.store(target, data, what="a DMA")

    def dma_start(self, op: Op, src: Value, dst: Value, dst_sem: Value, *rest: Value) -> None:
        source = self.window(src, copy_shape(op))
        src_sem = rest[0] if op.params["has_src_sem"] else None
        data = self.load(source, what="a DMA")
        sent = self.signal_of(src, src_sem or dst_sem)
        self.started(source, src_sem or dst_sem, sent, writes=False)
        if src_sem is not None:
            self.increase(src_sem, sent)
        self.transfer(op, data, dst, dst_sem, self.signal_of(src, dst_sem))

    def transfer(self, op: Op, data: Value, dst: Value, sem: Value, size: Value) -> None:
        target = self.window(dst, data.shape)
        self.deliver(op, target, data)
        self.started(target, sem, size, writes=True)
        self.increase(sem, size)

    def dma_wait(self, op: Op, src: Value, dst: Value, sem: Value, *_: Value) -> None:
        size = self.bytes_in(src if op.params["side"] == "source" else dst)
        self.wait_for(sem, size)
        self.increase(sem, self.apply(lax.neg, size))
        self.waited(sem, size)

    def started(self, access: Access, sem: Value, size: Value, writes: bool) -> None:
        """Leaves a note, for the pass that checks them, of the memory that a copy has in use."""
        if self.options.check_copies:
            operands, params = access.pack()
            operands = [sem, self.position(sem), self.count(sem), size, *operands]
            self.add("copy_started", operands, (), params | {"writes": writes})

    def waited(self, sem: Value, size: Value) -> None:
        if self.options.check_copies:
            self.add("copy_waited", [sem, self.position(sem), size], ())


def never_ends(root: Value, place: str, position: Any, count: Any, amount: Any) -> MinipallasError:
    if not 0 <= position < root.size:
        problem = f"has {root.size} semaphores, and this wait is for one outside them, {place}"
        return SemaphoreError(semaphore=root.name, problem=problem)
    name = root.name + "".join(f"[{i}]" for i in np.unravel_index(int(position), root.shape))
    problem = (
        f"has {count} of the {amount} that this wait needs, and the wait can never end, {place}"
    )
    return SemaphoreError(semaphore=name, problem=problem)
