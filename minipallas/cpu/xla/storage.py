"""The arrays behind a kernel's buffers, and the part of them that each access may touch."""

from __future__ import annotations

import dataclasses

import numpy as np

from ...core.language.helpers import cdiv
from ...core.language.specs import Element
from ...lowering.analysis.footprints import Footprint, Footprints, Span
from ...lowering.ir import Buffer, Value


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
    def memory(self) -> Value:
        return self.buffers[0].ref

    @property
    def name(self) -> str:
        return self.buffers[-1].ref.name

    @property
    def dtype(self) -> np.dtype:
        return self.buffers[0].array.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return self.buffers[0].array.shape


def _spans(use: Footprint) -> list[Span]:
    """What an access may touch. Whatever its index says, that is nothing outside its block."""
    return [
        span
        if not block.start.terms or 0 <= own.bounds[0] <= own.bounds[1] < block.count
        else block
        for block, own, span in zip(use.block, use.local, use.spans)
    ]


def find_storage(footprints: Footprints) -> list[Storage]:
    kernel, written = footprints.kernel, footprints.written
    operands, outputs = (
        {x: i for i, x in enumerate(xs)} for xs in (kernel.operands, kernel.outputs)
    )
    storages: dict[Value, Storage] = {}
    for buffer in kernel.buffers:
        memory = footprints.memory[buffer.ref]
        if memory not in storages:
            spans = list(map(_spans, footprints.of(memory)))
            storages[memory] = Storage([], operands.get(buffer), None, memory in written, spans)
        storages[memory].buffers.append(buffer)
        if buffer in outputs:
            storages[memory].result = outputs[buffer]
    return list(storages.values())


def padded_extent(storage: Storage, dimension: int) -> tuple[int, int]:
    """The positions, from and to, that the blocks over one dimension need."""
    size = storage.shape[dimension]
    low, high = 0, size
    for buffer in storage.buffers:
        dim = buffer.block[dimension]
        before, after = dim.padding if isinstance(dim, Element) else (0, 0)
        blocks = cdiv(before + size + after, max(dim.block_size, 1))
        low, high = min(low, -before), max(high, max(blocks, 1) * dim.block_size - before)
    return low, high
