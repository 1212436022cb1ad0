"""The arrays behind a kernel's buffers, and the part of them that each access may touch."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

import numpy as np

from ...core.specs import Element, Squeezed
from ...lowering.index_maps import block_start
from ...lowering.ir import VIEW_OPS, Buffer, Kernel, Op, Region, Value
from ...lowering.ir.indexing import (
    ACCESS_OPS,
    Access,
    Gather,
    Index,
    all_written,
    refs_read,
    refs_written,
)
from ..affine import Affine, affine, extent_of, start_of, stays_inside


@dataclasses.dataclass(frozen=True)
class Span:
    """`extent` elements of one dimension of an array, from `start`."""

    start: Affine
    extent: int


@dataclasses.dataclass(eq=False)
class Storage:
    """One array, behind one buffer or behind an input and the output that aliases it.

    Attributes:
        source: the position of the operand that it starts as.
        result: the position of the output that it becomes.
        footprints: a span in each dimension, for each access.
    """

    buffers: list[Buffer]
    source: int | None
    result: int | None
    written: bool
    footprints: list[list[Span]] = dataclasses.field(default_factory=list)

    @property
    def name(self) -> str:
        return self.buffers[-1].ref.name

    @property
    def dtype(self) -> np.dtype:
        return self.buffers[0].array.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return self.buffers[0].array.shape


def block_spans(buffer: Buffer) -> list[Span]:
    indices = map(affine, buffer.index_map.results)
    return [Span(block_start(dim, i), dim.block_size) for dim, i in zip(buffer.block, indices)]


def visible_dims(buffer: Buffer) -> list[int]:
    """The dimension of the array behind each dimension of the ref."""
    return [position for position, dim in enumerate(buffer.block) if not isinstance(dim, Squeezed)]


def index_of(op: Op) -> Index:
    """What an access or a view selects from its ref."""
    if op.name in ACCESS_OPS or op.name == "ref_index":
        return Access.of(op).index
    return Index.whole(op.operands[0].shape)


def touches(region: Region) -> Iterator[Op]:
    return (op for op in region.walk() if op.name in ACCESS_OPS or op.name in VIEW_OPS)


def _footprint(buffer: Buffer, index: Index) -> list[Span]:
    spans = block_spans(buffer)
    for dim, position in zip(index.dims, visible_dims(buffer)):
        block = spans[position]
        if isinstance(dim, Gather):
            continue
        # Whatever the index says, nothing outside the block is touched.
        if stays_inside(dim, block.extent) or not block.start.terms:
            spans[position] = Span(block.start + affine(start_of(dim)), extent_of(dim))
    return spans


def find_storage(kernel: Kernel) -> list[Storage]:
    written = all_written(kernel.body)
    storages: dict[Value, Storage] = {}
    operands, outputs = kernel.operands, kernel.outputs
    for position, buffer in enumerate(operands):
        storages[buffer.ref] = Storage([buffer], position, None, buffer.ref in written)
    for position, buffer in enumerate(outputs):
        storage = Storage([], None, None, False)
        if buffer.alias is not None:
            storage = storages[operands[buffer.alias].ref]
        storage.buffers.append(buffer)
        storage.result = position
        storage.written |= buffer.ref in written
        storages[buffer.ref] = storage
    for buffer in kernel.with_role("scratch"):
        storage = Storage([], None, None, buffer.ref in written)
        if buffer.alias is not None:  # A second window on a twin: see `Instrumenter.whole_twin`.
            storage = storages[kernel.buffers[buffer.alias].ref]
        storage.buffers.append(buffer)
        storages[buffer.ref] = storage

    buffers = {buffer.ref: buffer for buffer in kernel.buffers}
    for region in (kernel.body, *(buffer.index_map for buffer in kernel.buffers)):
        for op in touches(region):
            if (ref := op.operands[0]) in buffers:
                storages[ref].footprints.append(_footprint(buffers[ref], index_of(op)))
    return list(dict.fromkeys(storages.values()))


def padded_extent(storage: Storage, dimension: int) -> tuple[int, int]:
    """The positions, from and to, that the blocks over one dimension need."""
    size = storage.shape[dimension]
    low, high = 0, size
    for buffer in storage.buffers:
        dim = buffer.block[dimension]
        before, after = dim.padding if isinstance(dim, Element) else (0, 0)
        blocks = -(-(before + size + after) // max(dim.block_size, 1))
        low, high = min(low, -before), max(high, max(blocks, 1) * dim.block_size - before)
    return low, high


def read_after_write(region: Region, source: Value, result: Value, written: bool = False) -> bool:
    """Whether a step may read `source` after it has written `result`."""
    for op in region.ops:
        if written and source in refs_read(op):
            return True
        inner = any(result in all_written(nested) for nested in op.regions)
        repeats = inner and op.name in ("for", "while")
        if any(read_after_write(r, source, result, written or repeats) for r in op.regions):
            return True
        written = written or inner or result in refs_written(op)
    return False
