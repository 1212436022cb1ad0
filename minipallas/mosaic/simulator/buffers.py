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

from ...core.calls.limits import RANK_LIMIT
from ...core.errors import SimulatorGapError
from ...core.language.helpers import next_power_of_2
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


class Packed(sim.Tensor):
    """Words that were bitcast from `narrow` elements, of which each has a poison of its own."""

    __slots__ = ("narrow",)

    def __init__(self, words: sim.Tensor, narrow: sim.Tensor):
        super().__init__(words.data, words.poison)
        self.narrow = narrow


@dataclasses.dataclass(eq=False)
class Buffer:
    """One allocation. The buffer with the same `key` on another core is its counterpart.

    Attributes:
        incoming: for each address, how many DMAs are on their way to it.
        may_be_callers: whether it may be the very array that the caller still holds.
        is_changed: whether it has been written since this was last cleared.
    """

    key: Hashable
    name: str
    unit: int
    memory: sim.Memory
    incoming: np.ndarray | None = None
    may_be_callers: bool = False
    is_changed: bool = False


@dataclasses.dataclass(frozen=True, eq=False)
class View:
    """A memref.

    Attributes:
        fault: why it cannot be accessed. Making such a slice is harmless.
        tiles: for a part of a buffer, the addresses up to the end of its last tiles.
        cut_rows: if it has several rows that start or end inside a tile of a wide buffer, which.
    """

    buffer: Buffer
    addresses: np.ndarray
    dtype: np.dtype
    fault: str = ""
    tiles: np.ndarray | None = None
    cut_rows: str = ""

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

    def blame_outside(self, value: sim.Tensor, op: sim.Op) -> sim.Tensor:
        """What `op` has read here, with an over-read's poison for the elements that are outside."""
        outside = sim.poison_where(self.in_padding, sim.Poison.OVER_READ, op)
        return sim.Tensor(value.data, sim.merge_poison(outside, value.poison))

    def write(self, value: sim.Tensor) -> None:
        memory, self.buffer.is_changed = self.buffer.memory, True
        memory.write(self.addresses, split(value, self.buffer.unit))
        memory.poison[PADDING] = sim.Poison.PADDING.code()

    def fill(self, poison: np.int32) -> None:
        """Makes every element undefined. It shows as NaN or the least integer."""
        self.write(sim.Tensor(sim.placeholder(self.dtype), np.asarray(poison)))

    def expect(self, change: int) -> None:
        """Counts a DMA to these elements as started, with 1, or as landed, with -1."""
        buffer = self.buffer
        if buffer.incoming is None:
            buffer.incoming = np.zeros(buffer.memory.data.shape, np.int32)
        buffer.incoming[self.addresses] += change
        buffer.incoming[PADDING] = 0

    @property
    def is_expected(self) -> bool:
        return self.buffer.incoming is not None and self.buffer.incoming[self.addresses].any()

    def at(self, index: np.ndarray) -> View:
        """The elements that a mask selects, as a flat view."""
        return dataclasses.replace(self, addresses=self.addresses[index])

    def reshape(self, shape: Sequence[int]) -> View:
        _require_a_spare_axis(shape)
        pieces = self.addresses.shape[-1]
        tiles = None
        if self.tiles is not None and tuple(shape[-2:]) == self.shape[-2:]:
            tiles = self.tiles.reshape(*shape[:-2], *self.tiles.shape[-3:])
        addresses = self.addresses.reshape(*shape, pieces)
        return dataclasses.replace(self, addresses=addresses, tiles=tiles)

    def bitcast(self, dtype: np.dtype) -> View:
        count = sim.bit_width(dtype) // self.buffer.unit
        addresses = regroup_rows(self.addresses, count)
        return dataclasses.replace(self, addresses=addresses, dtype=dtype, tiles=None)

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

    def part(self, starts: Sequence[int], sizes: Sequence[int]) -> View:
        """A `slice` as a memref. Past this view's end it has whatever follows in the buffer."""
        part = self.slice(starts, sizes)
        if part.fault or 0 in sizes:
            return dataclasses.replace(part, tiles=None)
        whole = self if self.tiles is None else dataclasses.replace(self, addresses=self.tiles)
        wanted = zip(part._tiled_shape(), whole.shape, starts, sizes)
        reach = [max(min(tiled, extent - start), size) for tiled, extent, start, size in wanted]
        tiles = whole.window(starts, reach).addresses
        addresses, cut = tiles[tuple(map(slice, sizes))], self._cut_by(starts, sizes)
        return dataclasses.replace(part, addresses=addresses, tiles=tiles, cut_rows=cut)

    def _cut_by(self, starts: Sequence[int], sizes: Sequence[int]) -> str:
        """The `cut_rows` of a part. In a buffer one tile wide, any rows are consecutive."""
        if len(sizes) < 2 or sizes[-2] == 1 or self.shape[-1] <= LANES or self.buffer.unit == 64:
            return ""
        start, end, rows = starts[-2], starts[-2] + sizes[-2], self.shape[-2]
        if start == 0 and end == rows:
            return self.cut_rows
        tile = min(SUBLANES, next_power_of_2(rows))
        return f"rows {start}:{end}" if start % tile or (end % tile and end != rows) else ""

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
