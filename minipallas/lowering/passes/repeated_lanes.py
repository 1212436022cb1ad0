"""Keeps one column of scratch whose columns are always equal.

A TPU has no narrow registers, so its kernels hold a row's statistic, such as a running maximum, 128
times over. A value is *even* if it is the same all along its last axis. A ref is even if only even
values are stored to it, over whole rows and under even masks. By induction, all that is loaded from
it is even, or undefined. Each even value is then computed as one column, and broadcast.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from ..importer.kernel import whole_buffer
from ..ir import (
    AccessOp,
    AllocOp,
    ArrayType,
    BroadcastOp,
    ConcatenateOp,
    IotaOp,
    Kernel,
    LoadOp,
    Op,
    SliceOp,
    StoreOp,
    TileOp,
    Trait,
    Value,
)
from ..ir.indexing import Range
from ..rewriter import Rewriter


def drop_repeated_lanes(kernel: Kernel) -> Kernel:
    ops = list(kernel.body.walk())
    refs = {x.ref for x in kernel.with_role("scratch")}
    refs |= {op.result for op in ops if isinstance(op, AllocOp)}
    refs = {ref for ref in refs if ref.ndim > 1 and ref.shape[-1] > 1}
    refs -= {x for op in ops for x in op.operands if x in refs and not _takes_rows(op)}
    while refs:
        even = _even_values(ops, refs)
        stores = (op for op in ops if isinstance(op, StoreOp) and op.ref in refs)
        uneven = {op.ref for op in stores if not even.issuperset(_arrays(op))}
        if not uneven:
            return _Narrower(kernel, refs, even).run()
        refs -= uneven
    return kernel


def _takes_rows(op: Op) -> bool:
    """Whether `op` stores whole rows, or loads the same columns of each row with no mask."""
    if not isinstance(op, LoadOp | StoreOp) or op.static_index.has_arrays:
        return False
    last, width = op.static_index.dims[-1], op.ref.shape[-1]
    if not isinstance(last, Range) or last.start is None or not last.size:
        return False
    return last == Range(0, width) if isinstance(op, StoreOp) else not op.is_masked


def _arrays(op: Op) -> list[Value]:
    return [x for x in op.operands if x.ndim and not x.is_ref]


def _spreads_over_lanes(op: Op) -> bool:
    last = op.result.ndim - 1
    if isinstance(op, IotaOp):
        return op.axis != last
    return last not in op.params["broadcast_dimensions"] or op.operand.shape[-1] == 1


def _even_values(ops: Sequence[Op], refs: set[Value]) -> set[Value]:
    even: set[Value] = set()
    for op in ops:
        if not op.results or not op.result.ndim or op.result.is_ref or not op.result.size:
            continue
        is_inherited = bool(op.operands) and even.issuperset(op.operands)
        if isinstance(op, LoadOp):
            is_even = op.ref in refs
        elif op.has(Trait.SPREADS):
            is_even = is_inherited or _spreads_over_lanes(op)
        elif isinstance(op, ConcatenateOp):  # Of one value, as in a tile.
            is_along_lanes = op.params["dimension"] == op.result.ndim - 1
            is_even = is_inherited and is_along_lanes and len(set(op.operands)) == 1
        else:
            is_even = is_inherited and (
                op.has(Trait.ELEMENTWISE) or isinstance(op, SliceOp | TileOp)
            )
        if is_even:
            even.update(op.results)
    return even


def _ending(sizes: Sequence[int], last: int) -> tuple[int, ...]:
    return (*sizes[:-1], last)


def _column(value: Value) -> Value:
    type_ = dataclasses.replace(value.type, shape=_ending(value.shape, 1))
    return Value(type_, facts=value.facts, name=value.name)


class _Narrower(Rewriter):
    def __init__(self, kernel: Kernel, refs: set[Value], even: set[Value]) -> None:
        super().__init__(kernel)
        self._refs, self._even = refs, even
        self._columns: dict[Value, Value] = {}

    def run(self) -> Kernel:
        buffers = list(self.kernel.buffers)
        for position, old in enumerate(buffers):
            if old.ref in self._refs:
                new = whole_buffer("scratch", _column(old.ref).type, old.ref.name, old.origin)
                buffers[position] = dataclasses.replace(new, location=old.location)
                self.mapping[old.ref] = new.ref
        body = self.rewrite_region(self.kernel.body)
        return self.kernel.replace(buffers=tuple(buffers), body=body)

    def rewrite_op(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        if isinstance(op, AllocOp) and op.result in self._refs:
            return self.copy(op, (), results=(_column(op.result),))
        is_narrow = isinstance(op, StoreOp) and op.ref in self._refs
        if not is_narrow and self._even.isdisjoint(op.results):
            return self.copy(op, operands)
        operands = [self._columns.get(old, new) for old, new in zip(op.operands, operands)]
        columns = self._on_columns(op, operands)
        self._columns.update(zip(op.results, columns))
        return [self.broadcast(column, x.shape) for column, x in zip(columns, op.results)]

    def _on_columns(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        if isinstance(op, ConcatenateOp):
            return operands[:1]
        params = dict(op.params)
        if isinstance(op, AccessOp):
            index = params["index"]
            params["index"] = dataclasses.replace(index, dims=(*index.dims[:-1], Range(0, 1)))
        for name, last in {"shape": 1, "reps": 1, "start_indices": 0, "limit_indices": 1}.items():
            if name in params:
                params[name] = _ending(params[name], last)
        results = tuple(map(_column, op.results))
        if isinstance(op, BroadcastOp | TileOp | SliceOp):
            type_ = ArrayType(results[0].shape, op.result.dtype)
            return [self.fold(op.name, operands, type_, params, op.primitive)]
        return self.copy(op, operands, params=params, results=results)
