"""Adds the rows of a scatter one after another, since atomics would add them in any order."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, TypeGuard

import numpy as np
from jax import lax

from ....core.dtypes import has_tangent
from ...analysis.dependence import Dependences
from ...analysis.footprints import Footprints
from ...importer.indexers import as_ref, select
from ...importer.memory import write_whole
from ...ir import (
    AddUpdateOp,
    ArrayType,
    BroadcastOp,
    Kernel,
    LoadOp,
    Op,
    RefType,
    Trait,
    Value,
)
from ...ir.indexing import Access, Gather, Index, Point, Range
from .owners import Owners, has_windows
from .parts import Machine, count_programs
from .recognition import in_plain_accesses

# Some axes of an array, each with a position along it.
_Row = tuple[tuple[int, Value], ...]


def with_updates_in_order(kernel: Kernel, machine: Machine) -> Kernel:
    """Floats that are added through an array of indices are added one index after another.

    If their array is too large to be copied for each program, its rows get owners.
    """
    plain = in_plain_accesses(kernel)
    updates = [op for op in plain.body.walk() if _is_scattered(op)]
    if not updates:
        return kernel
    serialiser = _Serialiser(plain, _count_owners(plain, updates, machine))
    return serialiser.run().replace(grid=serialiser.grid)


def _is_scattered(op: Op) -> TypeGuard[AddUpdateOp]:
    return isinstance(op, AddUpdateOp) and op.static_index.has_arrays and has_tangent(op.ref)


def _first_gathered(index: Index) -> int:
    return next(n for n, dim in enumerate(index.dims) if isinstance(dim, Gather))


def _count_owners(kernel: Kernel, updates: Sequence[AddUpdateOp], machine: Machine) -> int:
    """Owners repeat the rest of the kernel, so the updates must be all that it writes."""
    places = {(op.ref, _first_gathered(op.static_index)) for op in updates}
    ref, dim = places.pop()
    output = next((x for x in kernel.outputs if x.ref is ref), None)
    lasting = {x.ref for x in kernel.with_role("input", "output")}
    writes = (op for op in kernel.body.walk() if any(x.root in lasting for x in op.writes))
    if places or output is None or has_windows(output) or any(op not in updates for op in writes):
        return 1
    count = machine.programs // count_programs(Dependences(_Serialiser(kernel, 1).run()))
    size = math.prod(output.array.shape) * ref.dtype.itemsize
    return (
        min(count, ref.shape[dim]) if count * size > machine.most_share * kernel.total_bytes else 1
    )


class _Serialiser(Owners):
    """Computes each row of an update where it is added, so that no other program has to."""

    def __init__(self, kernel: Kernel, count: int) -> None:
        super().__init__(kernel, count)
        footprints = Footprints(kernel)
        self._steady = {x for x, y in footprints.memory.items() if y not in footprints.written}
        self._refs: dict[Value, Value] = {}  # For each old array whose rows are taken from memory.

    def rewrite_op(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        if not _is_scattered(op):
            return self.copy(op, operands)
        access = op.access
        gathers = [dim.indices for dim in access.index.dims if isinstance(dim, Gather)]
        pending, self._refs = [*gathers, *access.values, *filter(None, [access.mask])], {}
        seen = set(pending)
        while pending:
            sources = self._sources(array := pending.pop())
            if sources is None:
                self._refs[array] = self._in_memory(*self.lookup([array]))
            pending += (x for x in dict.fromkeys(sources or ()) if x not in seen)
            seen.update(pending)
        self._add_each(access, Access.unpack(operands, op.params), ())
        return ()

    def _sources(self, array: Value) -> Sequence[Value] | None:
        """The arrays from whose rows its own can be computed. None if they cannot be."""
        op = array.producer
        if not array.ndim:
            return ()
        if isinstance(op, LoadOp):
            is_plain = not op.is_masked and not op.static_index.has_arrays
            return () if is_plain and op.ref in self._steady else None
        is_simple = isinstance(op, BroadcastOp) or (op and op.has(Trait.ELEMENTWISE))
        return op.operands if op and is_simple and len(op.results) == 1 else None

    def _in_memory(self, array: Value) -> Value:
        dtype = np.dtype(np.int32) if array.dtype == np.bool_ else array.dtype
        (ref,) = self.add("alloc", (), [RefType(array.shape, dtype)])
        ref.name = "the terms of a sum"
        write_whole(self, ref, self.convert(array, dtype))
        return ref

    def _add_each(self, old: Access, new: Access, at: tuple[Value, ...]) -> None:
        index = old.index
        if len(at) < len(index.array_shape):
            with self.counting(self.constant(index.array_shape[len(at)], np.int32)) as counter:
                self._add_each(old, new, (*at, counter))
            return
        dims = [
            Point(self._row(x.indices, tuple(enumerate(at)), {})) if isinstance(x, Gather) else y
            for x, y in zip(index.dims, new.index.dims)
        ]
        row = tuple(enumerate(at, index.array_position))
        with self.region() as region:
            term, mask = (
                self._row(old.values[0], row, {}),
                old.mask and self._row(old.mask, row, {}),
            )
            place = new.replace(index=Index(tuple(dims)), mask=mask, values=())
            total = self.load(place.replace(other=mask and self.full(term.shape, 0, term.dtype)))
            self.store(place, self.apply(lax.add, total, term))
        self.if_own(dims[_first_gathered(index)].start, region)

    def _row(self, array: Value, at: _Row, known: dict[tuple[Value, _Row], Value]) -> Value:
        """Appends the part of an old array that lies at some positions along some of its axes."""
        if not at:
            return self.mapping.get(array, array)
        if (array, at) not in known:
            known[array, at] = self._compute_row(array, at, known)
        return known[array, at]

    def _compute_row(self, array: Value, at: _Row, known: dict[tuple[Value, _Row], Value]) -> Value:
        op, fixed = array.producer, dict(at)
        kept = [axis for axis in range(array.ndim) if axis not in fixed]
        shape = tuple(array.shape[axis] for axis in kept)
        if array in self._refs or isinstance(op, LoadOp):
            whole = Access.whole(self._refs[array]) if array in self._refs else self._loaded(op)
            part = (
                Point(fixed[x]) if x in fixed else Range(0, n) for x, n in enumerate(array.shape)
            )
            view = as_ref(self, whole)
            return self.convert(self.load(select(self, view, Index(tuple(part)))), array.dtype)
        assert op is not None
        if isinstance(op, BroadcastOp):
            zero, sizes = self.constant(0, np.int32), op.operand.shape
            places = [(n, x) for n, x in enumerate(op.axes) if x in fixed]
            own = tuple((n, fixed[x] if sizes[n] > 1 else zero) for n, x in places)
            dims = [kept.index(axis) for axis in op.axes if axis not in fixed]
            return self.broadcast(self._row(op.operand, own, known), shape, dims)
        rows = [self._row(operand, at, known) for operand in op.operands]
        return self.copy(op, rows, results=(Value(ArrayType(shape, array.dtype)),))[0]

    def _loaded(self, load: Any) -> Access:
        return Access.unpack(self.lookup(load.operands), load.params)
