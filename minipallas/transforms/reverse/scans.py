"""Moves the stacked inputs and outputs of a loop into refs, for a gradient in linear time."""

from __future__ import annotations

import collections
import math
from collections.abc import Mapping, Sequence
from typing import TypeGuard

import numpy as np
from jax import lax

from ...core.dtypes import has_tangent
from ...lowering.importer.control import counted_loop
from ...lowering.importer.memory import read_whole, write_whole
from ...lowering.ir import (
    ForOp,
    Kernel,
    Op,
    RefType,
    Region,
    Value,
    WindowOp,
)
from ...lowering.ir.indexing import Access, Index, Range
from ...lowering.rewriter import Rewriter

# An array that is not this many times as large as the windows which a loop takes stays a value.
_FEWEST_WINDOWS = 16


def with_stacks_in_refs(kernel: Kernel) -> Kernel:
    """Keeps an array in a ref if a loop only reads or writes small windows of it, as `scan` does.

    The cotangent of a window is then added in place, and is not an array as large as the whole.
    """
    has_windows = any(isinstance(op, WindowOp) for op in kernel.body.walk())
    return _Stacker(kernel).run() if has_windows else kernel


class _Stacker(Rewriter):
    def __init__(self, kernel: Kernel) -> None:
        super().__init__(kernel)
        self._refs: dict[Value, Value] = {}  # For each old value that is now in a ref.

    def rewrite_op(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        if isinstance(op, WindowOp) and op.operand in self._refs:
            return self._window(op)
        return self._loop(op, operands) if isinstance(op, ForOp) else self.copy(op, operands)

    def _loop(self, loop: ForOp, operands: list[Value]) -> Sequence[Value]:
        users: dict[Value, list[Op | None]] = collections.defaultdict(list)
        ops = list(loop.body.walk())
        for op in ops:
            for value in op.operands:
                users[value].append(op)
        for region in (loop.body, *(x for op in ops for x in op.regions)):
            for value in region.results:
                users[value].append(None)
        made = {x for op in ops for x in op.results}
        made.update(x for op in (loop, *ops) for region in op.regions for x in region.args)
        outer = (x for x in users if x not in made and x not in self._refs)
        read = [value for value in outer if _only_read(users[value], value)]
        self._refs.update((value, self._stored(*self.lookup([value]))) for value in read)
        stacks = {}
        for number, arg in enumerate(loop.carried):
            if versions := _versions(loop.body, users, arg, loop.body.results[number]):
                stacks[number] = self._stored(*self.lookup([loop.carry[number]]))
                self._refs.update(dict.fromkeys(versions, stacks[number]))
        kept = [number for number in range(len(loop.carry)) if number not in stacks]

        def body(counter: Value, carry: Sequence[Value]) -> Sequence[Value]:
            self.mapping.update(zip((loop.carried[number] for number in kept), carry))
            self.mapping[loop.counter] = counter
            self.rewrite_ops(loop.body.ops)
            return self.lookup([loop.body.results[number] for number in kept])

        if not read and not stacks:
            return self.copy(loop, operands)
        carry = self.lookup([loop.carry[number] for number in kept])
        results = dict(zip(kept, counted_loop(self, operands[0], operands[1], carry, body)))
        for value in read:
            del self._refs[value]
        for number, ref in stacks.items():
            shape = loop.results[number].shape
            results[number] = self.apply(lax.reshape, read_whole(self, ref), new_sizes=shape)
        return [results[number] for number in range(len(loop.results))]

    def _stored(self, value: Value) -> Value:
        """A vector becomes a column, since a TPU cannot index its last axis by a variable."""
        shape = (*value.shape, 1) if value.ndim == 1 else value.shape
        (ref,) = self.add("alloc", (), [RefType(shape, value.dtype)])
        ref.name = "the stack of a loop"
        write_whole(self, ref, self.apply(lax.reshape, value, new_sizes=shape))
        return ref

    def _window(self, op: WindowOp) -> Sequence[Value]:
        ref, dims = self._refs[op.operand], list[Range]()
        for start, size, room in zip(self.lookup(op.starts), op.window_shape, op.operand.shape):
            wide = self.convert(start, np.int32) if start.dtype.itemsize < 4 else start
            first = self.convert(self.apply(lax.clamp, 0, wide, room - size), np.int32)
            dims.append(Range(first if first.constant is None else int(first.constant), size))
        access = Access(ref, Index((*dims, *[Range(0, 1)] * (ref.ndim - len(dims)))))
        if op.update is None:
            return [self.apply(lax.reshape, self.load(access), new_sizes=op.window_shape)]
        (update,) = self.lookup([op.update])
        self.store(access, self.apply(lax.reshape, update, new_sizes=access.index.shape))
        return op.results


def _takes_a_window(op: Op | None, array: Value) -> TypeGuard[WindowOp]:
    if not isinstance(op, WindowOp) or op.operand is not array or op.update is array:
        return False
    has_rows = array.ndim == 1 or op.window_shape[-1:] == array.shape[-1:]
    is_small = 0 < math.prod(op.window_shape) * _FEWEST_WINDOWS <= array.size
    return has_rows and is_small and has_tangent(array)


def _versions(
    body: Region, users: Mapping[Value, list[Op | None]], first: Value, last: Value
) -> list[Value] | None:
    """A carry after each update, if nothing but its windows is used, and none of an old version."""
    versions = [first]
    while versions[-1] is not last:
        *reads, update = users.get(versions[-1]) or [None]
        if not _takes_a_window(update, versions[-1]) or not update.update or update not in body.ops:
            return None
        if not _only_read(reads, versions[-1]):
            return None
        versions.append(update.result)
    others = list(users[last])
    others.remove(None)
    return versions if last is not first and _only_read(others, last) else None


def _only_read(users: Sequence[Op | None], array: Value) -> bool:
    return all(_takes_a_window(op, array) and op.update is None for op in users)
