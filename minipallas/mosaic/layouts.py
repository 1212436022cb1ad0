"""How an operand is presented to libtpu, where that differs from how the kernel sees it.

A TPU tiles the last two dimensions of every array. So an array with too few dimensions gains
some of size 1, and the dimensions that `vmap` added move out of the last two places. libtpu
cannot start a window before its array, so an array also gains the low padding of its `Element`s.
An array whose blocks do not suit the tiles may be split into them: see `passes/block_layouts.py`.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any, TypeVar

import jax
import numpy as np
from jax import lax

from ..core.language.specs import BlockDim, Element, Squeezed, squeezed
from ..lowering.analysis.index_maps import last_block_index
from ..lowering.analysis.integers import bounds_of, known_multiple
from ..lowering.ir import Buffer, RefType
from .capabilities import as_bits, bits, carrier
from .chips import TpuInfo

_T = TypeVar("_T")


def unit_axes(ref: RefType, info: TpuInfo, rank: int | None = None) -> int:
    """How many axes of size 1 go in front of a buffer with `rank` dimensions."""
    rank = len(ref.shape) if rank is None else rank
    if ref.space == "semaphore":
        return 0
    if ref.space not in ("default", "vmem"):
        return int(rank == 0)
    # A vector that is packed too finely for the chip's masks has to be a row of a matrix.
    needs_row = rank == 0 or bits(ref.dtype) < (8 if info.generation >= 5 else 16)
    return max(2 - rank, 0) if needs_row else 0


def low_padding(buffer: Buffer) -> list[int]:
    return [getattr(dim, "padding", (0, 0))[0] for dim in buffer.block]


def high_padding(buffer: Buffer) -> list[int]:
    """How far a window may reach past the end of each dimension, or more if the user said so."""
    paddings = []
    for dim, index, size in zip(buffer.block, buffer.index_map.results, buffer.array.shape):
        low, high = getattr(dim, "padding", (0, 0))
        last = min(bounds_of(index)[1], last_block_index(dim, size))
        last -= last % known_multiple(index)
        start = min(last - low, size - 1) if isinstance(dim, Element) else last * dim.block_size
        paddings.append(max(high, start + dim.block_size - size))
    return paddings


@dataclasses.dataclass(frozen=True)
class Layout:
    """`axes` has, for each dimension that libtpu sees, the operand's dimension or None.

    `holds_bits` is set for a buffer that is `held_as_bits`.
    """

    buffer: Buffer
    axes: tuple[int | None, ...]
    holds_bits: bool = False

    @classmethod
    def of(cls, buffer: Buffer, info: TpuInfo, holds_bits: bool = False) -> Layout:
        ref, rank = buffer.ref.type, len(buffer.block)
        assert isinstance(ref, RefType)
        batch = buffer.batch_dims
        if not buffer.is_windowed or all(axis < rank - 2 for axis in batch):
            return cls(buffer, (*[None] * unit_axes(ref, info, rank), *range(rank)), holds_bits)
        own = [axis for axis in range(rank) if axis not in batch]
        return cls(buffer, (*batch, *[None] * (2 - len(own)), *own), holds_bits)

    def arrange(self, entries: Sequence[_T], filler: _T) -> list[_T]:
        """Turns an entry for each of the operand's dimensions into one for each of libtpu's."""
        return [filler if axis is None else entries[axis] for axis in self.axes]

    @property
    def array(self) -> jax.ShapeDtypeStruct:
        sizes = [low + size for low, size in zip(low_padding(self.buffer), self.buffer.true_shape)]
        shape = self.arrange(sizes, 1)
        dtype = self.buffer.array.dtype
        return jax.ShapeDtypeStruct(shape, as_bits(dtype) if self.holds_bits else carrier(dtype))

    @property
    def block(self) -> list[BlockDim]:
        return self.arrange(self.buffer.block, squeezed)

    @property
    def block_shape(self) -> list[int]:
        return [dim.block_size for dim in self.block]

    @property
    def hidden(self) -> tuple[int, ...]:
        return tuple(axis for axis, dim in enumerate(self.block) if isinstance(dim, Squeezed))

    @property
    def _order(self) -> list[int]:
        return [axis for axis in self.axes if axis is not None]

    @property
    def filler(self) -> np.ndarray | None:
        """A mask of the elements that only fill up the last blocks of split dimensions, if any."""
        shape, mask = self.buffer.array.shape, np.zeros((), bool)
        for done, (dim, size) in enumerate(self.buffer.split_dims):
            count, block, *rest = shape[dim + done :]
            mask = mask | (np.arange(count * block) >= size).reshape(count, block, *[1] * len(rest))
        if not mask.any():
            return None
        return np.broadcast_to(mask, shape).transpose(self._order).reshape(self.array.shape)

    def to_device(self, array: Any) -> Any:
        if array.dtype == np.bool_:
            array = array.astype(np.int32)
        elif array.dtype != self.array.dtype:
            array = lax.bitcast_convert_type(array, self.array.dtype)
        for done, (dim, _) in enumerate(self.buffer.split_dims):
            array = _in_blocks(array, dim + done, self.buffer.array.shape[dim + done + 1])
        if any(low_padding(self.buffer)):
            edges = [(low, 0, 0) for low in low_padding(self.buffer)]
            array = lax.pad(array, np.zeros((), array.dtype), edges)
        return lax.transpose(array, self._order).reshape(self.array.shape)

    def from_device(self, array: Any) -> Any:
        own = self.buffer.array
        array = array.reshape([n for n, axis in zip(array.shape, self.axes) if axis is not None])
        array = lax.transpose(array, np.argsort(self._order).tolist())
        if any(low_padding(self.buffer)):
            array = lax.slice(array, low_padding(self.buffer), array.shape)
        for dim, size in self.buffer.split_dims:
            array = lax.slice_in_dim(lax.collapse(array, dim, dim + 2), 0, size, axis=dim)
        if own.dtype == np.bool_:
            return array != 0
        return array if array.dtype == own.dtype else lax.bitcast_convert_type(array, own.dtype)


def _in_blocks(array: Any, dim: int, size: int) -> Any:
    """Makes two dimensions of one: its blocks of `size`, and their elements."""
    edges = [(0, -n % size if axis == dim else 0, 0) for axis, n in enumerate(array.shape)]
    array = lax.pad(array, np.zeros((), array.dtype), edges)
    return array.reshape(
        *array.shape[:dim], array.shape[dim] // size, size, *array.shape[dim + 1 :]
    )
