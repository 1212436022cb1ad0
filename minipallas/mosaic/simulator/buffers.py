"""The TPU's memories: buffers, and memrefs as views of them.

A view holds the address of each of its elements, so slicing, reshaping and bitcasting a memref
only rearrange addresses, and compose freely. A buffer is addressed in units of the narrowest
type that the module bitcasts to; an element is one or more units, the least significant first.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Hashable, Sequence

import numpy as np

from ...core.errors import SimulatorGapError
from ...core.limits import RANK_LIMIT
from ...lowering import simulation as sim
from ..chips import LANES, SUBLANES

# The address of the cell that stands for every element in the padding of a tile.
PADDING = -1


def _require_a_spare_axis(shape: Sequence[int]) -> None:
    """The pieces of each element take one of the axes that NumPy allows."""
    if len(shape) >= RANK_LIMIT:
        raise SimulatorGapError(
            target="Mosaic",
            op=f"an array with {len(shape)} axes",
            remedy="Merge axes, or drop those of size 1.",
        )


def split_bits(data: np.ndarray, unit: int) -> np.ndarray:
    """Cuts each element into unsigned pieces of `unit` bits, along a new last axis."""
    _require_a_spare_axis(data.shape)
    bits, width = sim.unsigned(data)[..., None], sim.bit_width(data.dtype)
    if width == unit:
        return bits
    pieces = bits >> np.arange(0, width, unit, dtype=bits.dtype)
    return (pieces & (2**unit - 1)).astype(f"u{max(unit // 8, 1)}")


def join_bits(pieces: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """The inverse of `split_bits`."""
    count, storage = pieces.shape[-1], np.dtype(f"u{dtype.itemsize}")
    if count == 1:
        return pieces[..., 0].view(dtype)
    shifts = (np.arange(count) * (sim.bit_width(dtype) // count)).astype(storage)
    return np.asarray(np.bitwise_or.reduce(pieces.astype(storage) << shifts, axis=-1)).view(dtype)


def regroup_rows(pieces: np.ndarray, count: int) -> np.ndarray:
    """Regroups into elements of `count` pieces as the TPU packs: along the second-minor axis."""
    if pieces.shape[-1] == count:
        return pieces
    columns = np.swapaxes(pieces, -3, -2)
    return np.swapaxes(columns.reshape(*columns.shape[:-2], -1, count), -3, -2)


def split(value: sim.Tensor, unit: int) -> sim.Tensor:
    poison = None if value.poison is None else value.poison[..., None]
    return sim.Tensor(split_bits(value.data, unit), poison)


def join(pieces: sim.Tensor, dtype: np.dtype) -> sim.Tensor:
    poison = None if pieces.poison is None else np.asarray(pieces.poison.max(axis=-1))
    return sim.Tensor(join_bits(pieces.data, dtype), poison)


@dataclasses.dataclass(frozen=True, eq=False)
class Buffer:
    """One allocation. The buffer with the same `key` on another core is its counterpart."""

    key: Hashable
    name: str
    unit: int
    memory: sim.Memory


@dataclasses.dataclass(frozen=True, eq=False)
class View:
    """A memref. `fault` says why it cannot be accessed: making such a slice is harmless."""

    buffer: Buffer
    addresses: np.ndarray
    dtype: np.dtype
    fault: str = ""

    @classmethod
    def allocate(
        cls, key: Hashable, name: str, shape: Sequence[int], dtype: np.dtype, finest_unit: int
    ) -> View:
        _require_a_spare_axis(shape)
        width = sim.bit_width(dtype)
        unit = min(width, finest_unit)
        size = math.prod(shape) * (width // unit)
        storage = np.dtype(f"u{max(unit // 8, 1)}")
        buffer = Buffer(key, name, unit, sim.Memory(np.zeros(size + 1, storage)))
        view = cls(buffer, np.arange(size).reshape(*shape, width // unit), dtype)
        view.fill(sim.Poison.UNWRITTEN.code())
        return view

    @property
    def shape(self) -> tuple[int, ...]:
        return self.addresses.shape[:-1]

    @property
    def size_in_bytes(self) -> int:
        return -(-self.addresses.size * self.buffer.unit // 8)

    @property
    def in_padding(self) -> np.ndarray:
        return self.addresses[..., 0] == PADDING

    def read(self, op: sim.Op | None = None) -> sim.Tensor:
        """A copy of the elements. `op` is blamed for any that were never written."""
        memory = self.buffer.memory
        if op is not None:
            return join(memory.read(self.addresses, op), self.dtype)
        poison = memory.poison[self.addresses]
        pieces = sim.Tensor(memory.data[self.addresses], poison if poison.any() else None)
        return join(pieces, self.dtype)

    def write(self, value: sim.Tensor) -> None:
        memory = self.buffer.memory
        memory.write(self.addresses, split(value, self.buffer.unit))
        memory.poison[PADDING] = sim.Poison.PADDING.code()

    def fill(self, poison: np.int32) -> None:
        """Makes every element undefined. It shows as NaN or the least integer."""
        self.write(sim.Tensor(sim.placeholder(self.dtype), np.asarray(poison)))

    def at(self, index: np.ndarray) -> View:
        """The elements that a mask selects, as a flat view."""
        return dataclasses.replace(self, addresses=self.addresses[index])

    def reshape(self, shape: Sequence[int]) -> View:
        _require_a_spare_axis(shape)
        pieces = self.addresses.shape[-1]
        return dataclasses.replace(self, addresses=self.addresses.reshape(*shape, pieces))

    def bitcast(self, dtype: np.dtype) -> View:
        count = sim.bit_width(dtype) // self.buffer.unit
        return dataclasses.replace(self, addresses=regroup_rows(self.addresses, count), dtype=dtype)

    def window(
        self, starts: Sequence[int], sizes: Sequence[int], strides: Sequence[int] = ()
    ) -> View:
        """A strided box. Elements outside this view get the address `PADDING`."""
        box = list(zip(starts, sizes, strides or [1] * len(sizes), self.shape, strict=True))
        if all(_is_inside(*axis) for axis in box):
            index = tuple(slice(start, start + size * step, step) for start, size, step, _ in box)
            return dataclasses.replace(self, addresses=self.addresses[index])
        positions = [start + step * np.arange(size) for start, size, step, _ in box]
        inside = [(p >= 0) & (p < n) for p, n in zip(positions, self.shape, strict=True)]
        sources = [p[kept] for p, kept in zip(positions, inside, strict=True)]
        addresses = np.full((*sizes, self.addresses.shape[-1]), PADDING)
        addresses[np.ix_(*inside)] = self.addresses[np.ix_(*sources)]
        return dataclasses.replace(self, addresses=addresses)

    def slice(
        self, starts: Sequence[int], sizes: Sequence[int], strides: Sequence[int] = ()
    ) -> View:
        """A `window` that has a fault if it leaves the tiles that this view occupies."""
        window = self.window(starts, sizes, strides)
        steps = strides or [1] * len(sizes)
        for axis, extent in enumerate(self._tiled_shape()):
            if 0 not in sizes and not _is_inside(starts[axis], sizes[axis], steps[axis], extent):
                return dataclasses.replace(window, fault=self.describe(starts, sizes))
        return window

    def describe(self, starts: Sequence[int], sizes: Sequence[int]) -> str:
        return (
            f"the slice of shape {tuple(sizes)} at {tuple(starts)} is out of bounds for "
            f"{self.buffer.name}, of shape {self.shape}"
        )

    def _tiled_shape(self) -> list[int]:
        if self.buffer.unit == 64:  # Semaphores have no tiles.
            return list(self.shape)
        rows = SUBLANES * 32 // sim.bit_width(self.dtype)
        tile = [rows * LANES] if len(self.shape) == 1 else [rows, LANES]
        tiles = ([1] * len(self.shape) + tile)[len(tile) :]
        return [-(-extent // size) * size for extent, size in zip(self.shape, tiles, strict=True)]


def _is_inside(start: int, size: int, step: int, extent: int) -> bool:
    return start >= 0 and step > 0 and start + (size - 1) * step < extent
