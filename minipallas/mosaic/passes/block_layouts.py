"""Serves blocks that do not suit the tiles, by giving the chip an array that is laid out for them.

A dimension of blocks of b elements becomes two: one that counts the blocks, and one of b. The first
moves out of the last two places, as one of `vmap` does, and so does a squeezed one. The block then
has all of the array's last two dimensions, which is always legal. Each step sees the same elements
as before, and two steps share an element just if they did, so the kernel's body stays as it is.

XLA copies the array into that layout before the call, or out of it afterwards.
"""

from __future__ import annotations

import dataclasses

import numpy as np

from ...core.language.helpers import cdiv
from ...core.language.specs import BlockDim, Blocked, Squeezed, squeezed
from ...lowering.importer import Importer
from ...lowering.ir import ArrayType, Buffer, Kernel, Region, Value
from ..chips import TpuInfo
from .adaptations import noted, sharing_an_array
from .blocks import unfit_dims


def lay_out_blocks(kernel: Kernel, info: TpuInfo) -> Kernel:
    laid_out: dict[Buffer, Buffer] = {}
    for group in sharing_an_array(kernel):
        if can_be_laid_out(group, info):
            laid_out |= {buffer: _laid_out(buffer, info) for buffer in group}
            text = f"{group[-1].ref.name} is copied to another layout"
            kernel = noted(kernel, text, group[-1].location)
    return kernel.replace(buffers=tuple(laid_out.get(x, x) for x in kernel.buffers))


def can_be_laid_out(group: tuple[Buffer, ...], info: TpuInfo) -> bool:
    """Whether the blocks on one array are unfit, and cut it in just one way."""
    first = group[0]
    if first.symbolic_shape or not all(isinstance(x, Blocked | Squeezed) for x in first.block):
        return False
    return all(x.block == first.block and unfit_dims(x, info) for x in group)


def _laid_out(buffer: Buffer, info: TpuInfo) -> Buffer:
    """Moving one dimension away brings another into the last two places, which may be unfit too."""
    split = set[int]()
    while unfit := unfit_dims(new := _with_split(buffer, split), info):
        dims = [dim for dim in range(len(buffer.block)) for _ in range(1 + (dim in split))]
        split.add(dims[unfit[-1]])
    return new


def _with_split(buffer: Buffer, split: set[int]) -> Buffer:
    builder, indices = Importer(), list[Value]()
    shape, block, batch = list[int](), list[BlockDim](), list[int]()
    for dim, (size, own) in enumerate(zip(buffer.array.shape, buffer.block)):
        indices.append(buffer.index_map.results[dim])
        if dim in split:
            batch.append(len(shape))
            shape.append(cdiv(size, own.block_size))
            block.append(squeezed)
            indices.append(builder.constant(0, np.int32))
        if dim in buffer.batch_dims or (dim in split and isinstance(own, Squeezed)):
            batch.append(len(shape))
        shape.append(own.block_size if dim in split else size)
        block.append(own)
    return dataclasses.replace(
        buffer,
        array=ArrayType(tuple(shape), buffer.array.dtype),
        block=tuple(block),
        index_map=Region((), [*buffer.index_map.ops, *builder.ops], tuple(indices)),
        batch_dims=tuple(batch),
        split_dims=tuple((dim, buffer.array.shape[dim]) for dim in sorted(split)),
    )
