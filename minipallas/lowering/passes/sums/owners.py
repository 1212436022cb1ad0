"""Shares out a sum whose places the data chooses, by giving each element one program as its owner.

Every program goes through all the steps, and skips what is for another's elements. So each element
gets its terms in the order of the grid, and no two programs touch one. That needs a target whose
accesses go to the arrays themselves, since a block that was moved would be written back by all.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TypeGuard

import numpy as np
from jax import lax

from ....core.dtypes import has_tangent
from ....core.language.grid import GridAxis
from ....core.language.specs import Element
from ...analysis.dependence import Dependences, Verdict
from ...analysis.index_maps import last_block_index
from ...analysis.replay import is_known
from ...importer.memory import write_whole
from ...ir import AddUpdateOp, Buffer, Kernel, Op, RefType, Region, Value
from ...ir.indexing import Access, Dim, Gather, Index, Point, Range
from ...rewriter import Rewriter
from .parts import Machine, count_programs, shared_outputs
from .recognition import in_plain_accesses


def with_owners_of_blocks(kernel: Kernel, machine: Machine) -> Kernel:
    """For a kernel with one axis in order, along which a table chooses the blocks of one output."""
    dependences = Dependences(kernel)
    axes = range(len(kernel.grid))
    ordered = [x for x in axes if dependences.along(x).verdict is not Verdict.INDEPENDENT]
    shared = shared_outputs(dependences, ordered[0]) if len(ordered) == 1 else None
    if not shared or len(shared) > 1 or _has_windows(shared[0]):
        return kernel
    output, footprints = shared[0], dependences.footprints
    if not all(ordered[0] in footprints.variation.of([x.ref]) for x in kernel.outputs):
        return kernel
    indices = enumerate(output.index_map.results)
    chosen = [dim for dim, index in indices if not is_known(footprints.forms.of(index), ())]
    blocks = {x: last_block_index(output.block[x], output.array.shape[x]) + 1 for x in chosen}
    dim = max(blocks, key=blocks.__getitem__, default=None)
    if (
        dim is None
        or (count := min(blocks[dim], machine.programs // count_programs(dependences))) < 2
    ):
        return kernel
    owners = _Owners(kernel, count)
    with owners.region() as body:
        owners.rewrite_ops(output.index_map.ops)
        (index,) = owners.lookup([output.index_map.results[dim]])
        owners.if_own(index, owners.rewrite_region(kernel.body))
    return kernel.replace(grid=owners.grid, body=body)


def _has_windows(buffer: Buffer) -> bool:
    return any(isinstance(dim, Element) for dim in buffer.block)


class _Owners(Rewriter):
    """With several owners, the grid gets a last axis for them."""

    def __init__(self, kernel: Kernel, count: int) -> None:
        super().__init__(kernel)
        self._count = count
        if count > 1:
            self.grid = (*kernel.grid, GridAxis(count, independent=True))

    def if_own(self, position: Value, region: Region) -> None:
        if self._count == 1:
            self.ops += region.ops
            return
        position = self.apply(lax.max, self.convert(position, np.int32), 0)
        owner = self.grid_query("program_id", len(self.kernel.grid))
        is_own = self.apply(lax.eq, self.apply(lax.rem, position, self._count), owner)
        self.add("cond", [is_own], (), regions=[Region((), [], ()), region])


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
    if places or output is None or _has_windows(output) or any(op not in updates for op in writes):
        return 1
    count = machine.programs // count_programs(Dependences(_Serialiser(kernel, 1).run()))
    size = math.prod(output.array.shape) * ref.dtype.itemsize
    return (
        min(count, ref.shape[dim]) if count * size > machine.most_share * kernel.total_bytes else 1
    )


class _Serialiser(_Owners):
    def rewrite_op(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        if not _is_scattered(op):
            return self.copy(op, operands)
        access = Access.unpack(operands, op.params)
        gathers = [dim.indices for dim in access.index.dims if isinstance(dim, Gather)]
        arrays = [*gathers, *access.values, *filter(None, [access.mask])]
        self._add_each(access, {array: self._in_memory(array) for array in arrays}, ())
        return ()

    def _in_memory(self, array: Value) -> Value:
        dtype = np.dtype(np.int32) if array.dtype == np.bool_ else array.dtype
        (ref,) = self.add("alloc", (), [RefType(array.shape, dtype)])
        ref.name = "the terms of a sum"
        write_whole(self, ref, self.convert(array, dtype))
        return ref

    def _add_each(self, access: Access, refs: dict[Value, Value], at: tuple[Dim, ...]) -> None:
        index = access.index
        if len(at) < len(index.array_shape):
            with self.counting(self.constant(index.array_shape[len(at)], np.int32)) as counter:
                self._add_each(access, refs, (*at, Point(counter)))
            return
        dims = [
            Point(self.load(Access(refs[x.indices], Index(at)))) if isinstance(x, Gather) else x
            for x in index.dims
        ]
        ranges = [Range(0, dim.size) for dim in index.dims if isinstance(dim, Range)]
        row = Index((*ranges[: index.array_position], *at, *ranges[index.array_position :]))
        with self.region() as region:
            mask = access.mask and self.convert(self.load(Access(refs[access.mask], row)), np.bool_)
            place = access.replace(index=Index(tuple(dims)), mask=mask, values=())
            zeros = mask and self.full(row.shape, 0, access.ref.dtype)
            old, term = self.load(place.replace(other=zeros)), Access(refs[access.values[0]], row)
            self.store(place, self.apply(lax.add, old, self.load(term)))
        self.if_own(dims[_first_gathered(index)].start, region)
