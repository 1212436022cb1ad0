"""Keeps scratch in values, which loops carry and branches return, in place of memory.

A ref is promoted if it falls into *cells*: static boxes, of which each access takes exactly one. A
store of one repeated number may also take several. No view of the ref may exist, so these accesses
are all that touch it, and a load gives what the last store to its cell was given.
"""

from __future__ import annotations

import collections
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jax import lax

from ...core.language.helpers import next_power_of_2
from ..ir import (
    AccessOp,
    AllocOp,
    ArrayType,
    BroadcastOp,
    Kernel,
    LoopOp,
    Op,
    Region,
    StoreOp,
    Trait,
    Value,
    WhileOp,
)
from ..ir.indexing import Access, Index, Range
from ..rewriter import Rewriter

_MOST_CELLS = 64
_Box = tuple[range, ...]
# The boxes of one ref's cells, and the shape of the value that holds each.
_Cells = dict[_Box, tuple[int, ...]]


class _Cell(NamedTuple):
    ref: Value
    box: _Box


def promote_scratch(kernel: Kernel, most_bytes: int) -> Kernel:
    """Takes the smallest refs first, as far as `most_bytes` go.

    No step may need what another left in scratch, so ordered axes must be loops already.
    """
    uses = _uses(kernel)
    refs = [x.ref for x in kernel.with_role("scratch")]
    refs += [op.result for op in kernel.body.walk() if isinstance(op, AllocOp)]
    found = {ref: cells for ref in refs if (cells := _cells(kernel, ref, uses[ref])) is not None}
    chosen = {}
    for ref in sorted(found, key=lambda ref: _bytes(ref, found[ref])):
        if (most_bytes := most_bytes - _bytes(ref, found[ref])) >= 0:
            chosen[ref] = found[ref]
    return _Promoter(kernel, chosen).run() if chosen else kernel


def is_one_value(kernel: Kernel, ref: Value, most_bytes: int) -> bool:
    """Whether `ref` has one cell, which is all of it, and no larger than `most_bytes`."""
    cells = _cells(kernel, ref, _uses(kernel)[ref]) or {}
    return list(cells) == [_box(Index.whole(ref.shape))] and _bytes(ref, cells) <= most_bytes


def _uses(kernel: Kernel) -> dict[Value, list[Op]]:
    uses = collections.defaultdict(list)
    for op in kernel.body.walk():
        for operand in op.operands:
            if operand.is_ref:
                uses[operand].append(op)
    return uses


def _bytes(ref: Value, cells: _Cells) -> int:
    sizes = (math.prod(map(next_power_of_2, shape)) for shape in cells.values())
    return sum(sizes) * ref.dtype.itemsize


def _box(index: Index) -> _Box:
    strides = (dim.stride if isinstance(dim, Range) else 1 for dim in index.dims)
    return tuple(range(x.start, x.start + x.extent, n) for x, n in zip(index.dims, strides))


def _meet(a: _Box, b: _Box) -> bool:
    return all(any(position in y for position in x) for x, y in zip(a, b))


def _holds(outer: _Box, inner: _Box) -> bool:
    return all(position in x for x, y in zip(outer, inner) for position in y)


def _is_plain(op: Op, ref: Value) -> bool:
    """Whether `op` is an access to a static box of `ref`."""
    if not isinstance(op, AccessOp) or op.has(Trait.ATOMIC) or op.params.get("volatile"):
        return False
    index = op.access.index
    if index.flatten()[1] or 0 in index.shape:
        return False
    return _holds(_box(Index.whole(ref.shape)), _box(index))


def _repeated(op: Op) -> Value | None:
    """The scalar with which a store fills all that it selects, if it does."""
    if not isinstance(op, StoreOp) or op.is_masked:
        return None
    (value,) = op.access.values
    while isinstance(value.producer, BroadcastOp):
        value = value.producer.operand
    return None if value.ndim else value


def _cells(kernel: Kernel, ref: Value, uses: Sequence[Op]) -> _Cells | None:
    """None if it cannot be promoted."""
    tests = (op.condition for op in kernel.body.walk() if isinstance(op, WhileOp))
    if not all(_is_plain(op, ref) for op in uses) or any(ref in x.refs_written() for x in tests):
        return None
    cells: _Cells = {}
    fills = set()
    for op in uses:
        assert isinstance(op, AccessOp)
        index = op.access.index
        if _repeated(op) is not None:
            fills.add(_box(index))
        elif (box := _box(index)) not in cells:
            if len(cells) == _MOST_CELLS or any(_meet(box, other) for other in cells):
                return None
            cells[box] = index.shape
        elif len(index.shape) < len(cells[box]):
            cells[box] = index.shape
    is_cut = any(_meet(fill, box) and not _holds(fill, box) for fill in fills for box in cells)
    return None if is_cut else cells


class _Promoter(Rewriter):
    def __init__(self, kernel: Kernel, cells: dict[Value, _Cells]) -> None:
        super().__init__(kernel)
        self._cells = cells
        # What each cell in scope holds, at the end of the ops so far.
        self._held: dict[_Cell, Value] = {}

    def run(self) -> Kernel:
        buffers = self.kernel.buffers
        with self.region() as body:
            for ref in (x.ref for x in buffers if x.ref in self._cells):
                self._allocate(ref)
            self.rewrite_ops(self.kernel.body.ops)
        kept = tuple(x for x in buffers if x.ref not in self._cells)
        return self.kernel.replace(buffers=kept, body=body)

    def rewrite_op(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        if isinstance(op, AllocOp) and op.result in self._cells:
            self._allocate(op.result)
            return op.results
        if isinstance(op, AccessOp) and operands[0] in self._cells:
            return self._access(op, Access.unpack(operands, op.params))
        if changed := [x for x in dict.fromkeys(self._written_in(op)) if x in self._held]:
            return self._control_flow(op, operands, changed)
        return self.copy(op, operands)

    def _allocate(self, ref: Value) -> None:
        for box, shape in self._cells[ref].items():
            (self._held[_Cell(ref, box)],) = self.add(
                "undefined", (), [ArrayType(shape, ref.dtype)]
            )

    def rewrite_region(self, region: Region, args: Sequence[Value] | None = None) -> Region:
        outer = dict(self._held)
        new = super().rewrite_region(region, args)
        self._held = outer
        return new

    # Accesses

    def _touched(self, op: Op) -> list[_Cell]:
        ref, box = op.operand, _box(op.params["index"])
        if box in self._cells[ref]:
            return [_Cell(ref, box)]
        return [_Cell(ref, other) for other in self._cells[ref] if _holds(box, other)]

    def _reshaped(self, value: Value, shape: tuple[int, ...]) -> Value:
        return value if value.shape == shape else self.apply(lax.reshape, value, new_sizes=shape)

    def _access(self, op: Op, access: Access) -> Sequence[Value]:
        if (scalar := _repeated(op)) is not None:
            for cell in self._touched(op):
                self._held[cell] = self.broadcast(self.lookup([scalar])[0], self._held[cell].shape)
            return ()
        (cell,), mask = self._touched(op), access.mask
        old = self._reshaped(self._held[cell], access.index.shape)
        if access.values:
            (new,) = access.values
            if op.has(Trait.UPDATE):
                new = self.apply(lax.add, old, new)
            if mask is not None:
                new = self.apply(lax.select, mask, new, old)
            self._held[cell] = self._reshaped(new, self._held[cell].shape)
        if not op.results:
            return ()
        other = access.values[0] if access.values else access.other
        return [old if mask is None or other is None else self.apply(lax.select, mask, old, other)]

    # Control flow

    def _written_in(self, op: Op) -> Iterator[_Cell]:
        for inner in (x for region in op.regions for x in region.walk()):
            if isinstance(inner, AccessOp) and inner.writes:
                yield from self._touched(inner) if inner.ref in self._cells else ()

    def _control_flow(self, op: Op, operands: list[Value], cells: list[_Cell]) -> Sequence[Value]:
        """Adds the `cells` that its regions change to its results, and to a loop's carries."""
        outer, is_loop, regions = self._held, isinstance(op, LoopOp), []
        before = [outer[cell] for cell in cells]
        for region in op.regions:
            self._held, args = dict(outer), [self.like(arg) for arg in region.args]
            self.mapping.update(zip(region.args, args))
            if is_loop:
                carries = [Value(value.type) for value in before]
                self._held.update(zip(cells, carries))
                args += carries
            with self.region(args) as new:
                self.rewrite_ops(region.ops)
                new.results = tuple(self.lookup(region.results))
            if not is_loop or region is op.regions[-1]:
                new.results += tuple(self._held[cell] for cell in cells)
            regions.append(new)
        own, after = tuple(map(self.like, op.results)), [Value(value.type) for value in before]
        self._held = outer | dict(zip(cells, after))
        operands = [*operands, *before] if is_loop else operands
        self.copy(op, operands, regions=tuple(regions), results=(*own, *after))
        return own
