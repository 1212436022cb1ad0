"""Estimates the shared memory that a compiler will give a lowered kernel.

Nearly all of it holds the operands of dots. This finds from which op to which each of those buffers
lives, as both compilers were seen to place them, and adds up the ones that live together.
"""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterator
from typing import NamedTuple

import numpy as np

from ..core.language.helpers import next_power_of_2
from ..lowering.analysis.variation import Variation
from ..lowering.ir import (
    ConvertOp,
    DotOp,
    ForOp,
    Kernel,
    LoadOp,
    LoopOp,
    Op,
    Region,
    StoreOp,
    Trait,
    TransposeOp,
    Value,
)
from .hardware import Gpu
from .rules.registry import padded_bytes
from .visibility import has_barrier

ROWS_OF_A_WARP_GROUP = 64
_CONVERTED_AT_ONCE = 1 << 16


class _Buffer(NamedTuple):
    """Some bytes, and the positions of the first op and the last during which they are taken."""

    size: int
    first: int
    last: int


class SharedMemory:
    def __init__(self, kernel: Kernel, target: Gpu) -> None:
        self._kernel, self._target = kernel, target
        self._ops = list(kernel.body.walk())
        self._dots = [op for op in self._ops if isinstance(op, DotOp)]
        self._positions = {op: n for n, op in enumerate(self._ops)}
        self._loops: dict[Op, tuple[LoopOp, ...]] = {}  # Around each op, the outermost first.
        self._owners: dict[Value, Op] = {}  # The op whose region takes a value as an argument.
        self._ends: dict[Op, int] = {}
        self._from_dots: set[Value] = set()  # Their results, and what is computed from those.
        self._from_loads: set[Value] = set()  # What is computed from loads alone.
        if self._dots:
            self._variation = Variation(kernel)
            self._visit(kernel.body, ())

    def _visit(self, region: Region, loops: tuple[LoopOp, ...]) -> None:
        for op in region.ops:
            self._loops[op], operands = loops, op.operands if op.has(Trait.ELEMENTWISE) else ()
            if isinstance(op, DotOp) or not self._from_dots.isdisjoint(operands):
                self._from_dots.update(op.results)
            elif isinstance(op, LoadOp) or not self._from_loads.isdisjoint(operands):
                self._from_loads.update(op.results)
            inside = [x for inner in op.regions for x in inner.walk()]
            self._ends[op] = self._positions[op] + len(inside)
            products = {x.result.type for x in inside if isinstance(x, DotOp)}
            handed_on = (*op.results, *(x for inner in op.regions for x in inner.args))
            self._from_dots.update(x for x in handed_on if x.type in products)
            for inner in op.regions:
                self._owners.update(dict.fromkeys(inner.args, op))
                self._visit(inner, (*loops, op) if isinstance(op, LoopOp) else loops)

    def needed(self, stages: int) -> int:
        """The bytes that the kernel takes if its loops are pipelined in this many stages."""
        changes = [0] * (len(self._ops) + 1)
        for size, first, last in self._buffers(stages):
            changes[first] += size
            changes[last + 1] -= size
        return max(self._largest_start(), *itertools.accumulate(changes))

    def _buffers(self, stages: int) -> Iterator[_Buffer]:
        operands: dict[Hashable, _Buffer] = {}
        copies: dict[LoadOp, int] = {}
        for dot in self._dots:
            in_place = self._reads_in_place(dot)
            for is_lhs, operand in zip((True, False), dot.operands):
                source = _untransposed(operand)
                staged = self._staged_loads(source, dot) if stages > 1 else []
                is_direct = staged == [source.producer] and _has_no_padding(dot)
                is_rounded = source.dtype == np.float32  # To TF32, on its way through registers.
                for load in staged:
                    count = stages - 1 + (is_direct and in_place and not is_rounded)
                    copies[load] = max(copies.get(load, 0), count)
                if is_direct and not (is_rounded and in_place and not is_lhs):
                    continue
                if buffer := self._operand(operand, dot, is_lhs):
                    key = (operand, dot) if is_rounded and buffer.first == buffer.last else operand
                    first = min(operands.get(key, buffer).first, buffer.first)
                    operands[key] = buffer._replace(first=first)
        yield from operands.values()
        for load, count in copies.items():
            loop = self._loops[load][-1]
            yield _Buffer(
                count * padded_bytes(load.result), self._positions[loop], self._ends[loop]
            )
        yield from self._conversions()

    def _reads_in_place(self, dot: DotOp) -> bool:
        """From Hopper on, large tensor core ops read their operands where they wait."""
        rows = next_power_of_2(dot.result.shape[-2])
        return 90 <= self._target.capability < 120 and rows >= ROWS_OF_A_WARP_GROUP

    def _operand(self, operand: Value, dot: DotOp, is_lhs: bool) -> _Buffer | None:
        """The buffer that an operand has from when it is computed until `dot` is done with it."""
        source, size = _untransposed(operand), padded_bytes(operand)
        maker = source.producer or self._owners[source]
        first, last = self._positions[maker], self._positions[dot]
        entered = [x for x in self._loops[dot] if x not in (*self._loops[maker], maker)]
        # The compiler computes ahead of a loop what stays the same in it.
        for loop in reversed(self._loops[maker]):
            if loop in self._variation.of([source]) or any(x.effectful for x in loop.body.ops):
                break
            entered, first = [loop], self._positions[loop]
        if entered:
            return _Buffer(size, first, self._ends[entered[0]])
        is_tall = next_power_of_2(dot.result.shape[-2]) >= ROWS_OF_A_WARP_GROUP
        if is_lhs and is_tall and source is operand and source in self._from_dots:
            return None  # It is in the tensor cores' registers already.
        if source.dtype == np.float32 and not isinstance(dot.lhs.producer, TransposeOp):
            return _Buffer(size, *[first if is_lhs else last] * 2)
        return _Buffer(size, min(first + 1, last), last)

    def _staged_loads(self, source: Value, dot: DotOp) -> list[LoadOp]:
        """The loads behind an operand that are issued some iterations ahead."""
        loop = (None, *self._loops[dot])[-1]
        if not isinstance(loop, ForOp) or has_barrier(loop.body):
            return []
        if any(isinstance(op, LoopOp) for op in loop.body.walk()):
            return []
        # An operand that stays the same cannot be loaded ahead of a loop that writes.
        stuck = source if any(op.effectful for op in loop.body.ops) else None
        wanted, loads = {source}, []
        for op in reversed(loop.body.ops):
            if wanted.isdisjoint(op.results) or isinstance(op, DotOp):
                continue
            if not isinstance(op, LoadOp):
                wanted.update(op.operands)
            elif op.result.ndim and (loop in self._variation.of(op.results) or op.result is stuck):
                loads.append(op)
        return loads

    def _conversions(self) -> Iterator[_Buffer]:
        """A matrix passes through it to get into the layout of the tensor cores, or out of that."""
        in_place = any(map(self._reads_in_place, self._dots))
        multiplied = {x for dot in self._dots for x in dot.operands}
        for op in self._ops:
            if op.has(Trait.ELEMENTWISE) and op.result in self._from_dots:
                moved = [_unconverted(x) for x in op.operands if x in self._from_loads]
            elif isinstance(op, StoreOp | TransposeOp) and multiplied.isdisjoint(op.results):
                moved = [x for x in op.operands if x in self._from_dots]
            else:
                continue
            # The compiler may do it before a dot, or while the dot's operands still lie there.
            dots = (x.producer for x in op.operands if isinstance(x.producer, DotOp))
            position = self._positions[next(dots, op)]
            for size, shape in ((padded_bytes(x), x.shape) for x in moved if x.ndim > 1):
                if not in_place or isinstance(op, StoreOp):
                    size = min(size, _CONVERTED_AT_ONCE // 2)
                elif shape[-2] > ROWS_OF_A_WARP_GROUP:
                    size = min(size, max(size // 2, _CONVERTED_AT_ONCE))
                yield _Buffer(size, position, position)

    def _largest_start(self) -> int:
        """So must a total that a loop carries, unless it starts as a constant."""
        starts = (
            start
            for dot in self._dots
            for loop in self._loops[dot]
            for start in loop.carry
            if start.type == dot.result.type and start.constant is None
        )
        return max(map(padded_bytes, starts), default=0)


def _untransposed(value: Value) -> Value:
    while isinstance(value.producer, TransposeOp):
        value = value.producer.operand
    return value


def _has_no_padding(dot: DotOp) -> bool:
    """Otherwise the padding of its summed axis is cleared, in registers."""
    return dot.sizes.depth == next_power_of_2(dot.sizes.depth)


def _unconverted(value: Value) -> Value:
    return value.producer.operand if isinstance(value.producer, ConvertOp) else value
