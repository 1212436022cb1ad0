"""Global memory: pointers, masked loads and stores, and atomics.

A pointer is an int64 address, so that splats, broadcasts and selects need not know about them.
Buffers lie so far apart that no offset leads from one into another.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ...lowering import simulation as sim
from ...lowering.simulation import Frame, Op, Poison, Program, Step, Tensor, bits
from ...lowering.simulation.parsing import element_dtype

HANDLERS = sim.HandlerTable()

_ADDRESS_BITS = 48
_NOBODY, _SEVERAL = 0, -1
_MOST_POLLS = 20_000


class Buffer:
    """One operand or result, flat and as raw bits. Types under a byte wide are packed."""

    def __init__(self, memory: sim.Memory, name: str):
        self.memory, self.name = memory, name
        self.writers: np.ndarray | None = None  # The program that last stored each element.
        self.inherited: _Inherited | None = None

    @classmethod
    def holding(cls, array: np.ndarray, name: str) -> Buffer:
        return cls(sim.Memory(_pack(array)), name)

    @classmethod
    def fresh(cls, shape: Sequence[int], dtype: Any, name: str) -> Buffer:
        data = _pack(np.full(shape, bits.placeholder(np.dtype(dtype))))
        return cls(sim.Memory(data, np.full(data.shape, Poison.UNWRITTEN.code())), name)

    def split(self, size: int) -> None:
        """Makes each unit of its memory `size` bytes, for a pointer to less than an element."""
        count = self.memory.data.itemsize // size
        self.memory.data = self.memory.data.view(f"u{size}")
        self.memory.poison = self.memory.poison.repeat(count)
        self.writers = None if self.writers is None else self.writers.repeat(count)
        self.inherited = None

    def contents(self, shape: Sequence[int], dtype: Any) -> np.ndarray:
        data, dtype = self.memory.data, np.dtype(dtype)
        if (shifts := _shifts_in_byte(dtype)) is not None:
            data = sim.wrap(data[:, None] >> shifts, dtype).ravel()[: math.prod(shape)]
        return data.view(dtype).reshape(shape)


class _Inherited:
    """What a buffer's elements held before the running program first stored to them."""

    def __init__(self, memory: sim.Memory):
        self._memory, self._old = memory, sim.Memory(np.empty_like(memory.data))
        self._heirs = np.zeros(memory.data.shape, np.int32)

    def differs(self, program_number: int, indices: np.ndarray, raw: np.ndarray) -> np.ndarray:
        """Takes a store before it changes memory."""
        new = indices[self._heirs[indices] != program_number]
        self._heirs[new] = program_number
        self._old.data[new], self._old.poison[new] = (
            self._memory.data[new],
            self._memory.poison[new],
        )
        return (self._old.data[indices] != raw) | (self._old.poison[indices] != 0)


def _shifts_in_byte(dtype: np.dtype) -> np.ndarray | None:
    width = sim.bit_width(dtype)
    return np.arange(0, 8, width, dtype=np.uint8) if width in (2, 4) else None


def _pack(array: np.ndarray) -> np.ndarray:
    flat = np.array(sim.unsigned(array), order="C").ravel()
    if (shifts := _shifts_in_byte(array.dtype)) is None:
        return flat
    groups = np.pad(flat, (0, -flat.size % shifts.size)).reshape(-1, shifts.size)
    return np.bitwise_or.reduce(groups << shifts, axis=1)


class Gpu:
    """The state of a launch. Unless `loads_trap`, a load out of bounds gives poison."""

    def __init__(
        self, buffers: Sequence[Buffer], grid: Sequence[int], finds_races: bool, loads_trap: bool
    ):
        self.buffers, self.grid, self.loads_trap = buffers, grid, loads_trap
        self.finds_races = finds_races and math.prod(grid) > 1
        self.program_id: Sequence[int] = (0, 0, 0)
        self.program_number = _NOBODY
        self._last_poll: dict[Op, tuple[bytes, int]] = {}

    def start_program(self, program_id: Sequence[int]) -> None:
        self.program_id = program_id
        self.program_number += 1
        self._last_poll.clear()

    def poll(self, op: Op, program: Program, access: _Access) -> None:
        """Programs run one after another here, so one that waits for a later one would hang."""
        seen = access.indices.tobytes() + access.buffer.memory.data[access.indices].tobytes()
        previous, count = self._last_poll.get(op, (b"", 0))
        self._last_poll[op] = seen, count + 1 if seen == previous else 1
        if seen == previous and count >= _MOST_POLLS:
            raise program.undefined(
                op,
                f"program {self.program_id} waits for a change to {access.buffer.name} that no "
                "earlier program made, and a GPU need not run a later one until this one ends",
                "Release every lock, and let a program wait only for programs that have started.",
            )

    def holds(self, addresses: np.ndarray) -> np.ndarray:
        """Whether each address is inside its buffer."""
        sizes = np.array([buffer.memory.data.nbytes for buffer in self.buffers])
        numbers = np.clip(addresses >> _ADDRESS_BITS, 0, len(sizes) - 1)
        offsets = addresses - ((2 * numbers + 1) << (_ADDRESS_BITS - 1))
        return (offsets >= 0) & (offsets < sizes[numbers])

    def pointer_to(self, index: int) -> Tensor:
        # The middle of the buffer's range, so that a negative offset is still blamed on it.
        return Tensor(np.int64((2 * index + 1) << (_ADDRESS_BITS - 1)))

    def written_by_others(self, buffer: Buffer, indices: np.ndarray) -> np.ndarray:
        if buffer.writers is None:
            return np.zeros(indices.shape, np.bool_)
        writers = buffer.writers[indices]
        return (writers != _NOBODY) & (writers != self.program_number)


def pointee(type_: sim.Type) -> np.dtype:
    return _pointee(type_.element)


@functools.cache
def _pointee(pointer: str) -> np.dtype:
    return element_dtype(pointer.removeprefix("!tt.ptr<").rstrip(">").split(",")[0])


class _Access:
    """The elements that one load, store or atomic touches: its active lanes, flattened."""

    def __init__(self, op: Op, program: Program, gpu: Gpu, pointer: Tensor, mask: Tensor | None):
        self.active = None if mask is None else program.defined(mask, op, "a mask")
        if self.active is not None and self.active.all():
            self.active = None
        addresses = program.defined(self.gather(pointer), op, "an address")
        self.buffer, self.indices = gpu.buffers[0], addresses
        self.units = 1  # How many of `indices` each lane has.
        if not addresses.size:
            return
        first, last = int(addresses.min()), int(addresses.max())
        number = min(max(first >> _ADDRESS_BITS, 0), len(gpu.buffers) - 1)
        self.buffer, base = gpu.buffers[number], int(gpu.pointer_to(number).data)
        if (size := pointee(op.operand_types[0]).itemsize) < self.buffer.memory.data.itemsize:
            self.buffer.split(size)
        storage = self.buffer.memory.data
        self.units = size // storage.itemsize
        if self.units > 1 and op.name not in ("tt.load", "tt.store"):
            raise program.gap(op, "on memory that is also reached through a narrower pointer")
        if first < base or last + size > base + storage.nbytes:
            offset = ((first if first < base else last) - base) // size
            raise program.undefined(
                op,
                f"an unmasked {op.name.removeprefix('tt.')} is out of bounds: element {offset} "
                f"of {self.buffer.name}, which has {storage.nbytes // size} "
                f"(program {gpu.program_id})",
                "Correct the index, or pass a mask.",
            )
        self.indices = (addresses - base) // storage.itemsize
        if self.units > 1:
            self.indices = (self.indices[:, None] + np.arange(self.units)).ravel()

    def gather(self, value: Tensor) -> Tensor:
        return value.rearrange(np.ravel if self.active is None else lambda x: x[self.active])

    def scatter(self, lanes: Tensor, shape: tuple[int, ...], other: Tensor) -> Tensor:
        if self.active is None:
            return lanes.rearrange(lambda x: x.reshape(shape))

        def fill(arrays: list[np.ndarray]) -> np.ndarray:
            filled = np.array(np.broadcast_to(arrays[1], shape))
            filled[self.active] = arrays[0]
            return filled

        return Tensor.combine(fill, (lanes, other))


def _masked_off(op: Op) -> Tensor:
    return Tensor(bits.placeholder(op.type.dtype), np.asarray(Poison.MASKED_OFF.code(op)))


def _from_bits(raw: np.ndarray, dtype: np.dtype) -> np.ndarray:
    return raw.view(dtype) if raw.size else np.empty(0, dtype)


@HANDLERS.handles("tt.addptr")
def _add_pointer(op: Op, program: Program) -> Step:
    size = pointee(op.type).itemsize

    def step(frame: Frame, pointer: Tensor, offset: Tensor) -> Tensor:
        address = pointer.data + sim.signed(offset.data).astype(np.int64) * size
        return Tensor(address, sim.merge_poison(pointer.poison, offset.poison))

    return step


def _masking_over_reads(
    op: Op, gpu: Gpu, pointer: Tensor, mask: Tensor | None, other: Tensor
) -> tuple[Tensor, Tensor]:
    """A mask that also turns off the lanes that are out of bounds, and poison for those."""
    mask = mask or Tensor(np.ones(pointer.data.shape, np.bool_))
    outside = mask.data & (pointer.codes == 0) & ~gpu.holds(pointer.data)
    poison = Tensor(bits.placeholder(op.type.dtype), np.asarray(Poison.OVER_READ.code(op)))
    return Tensor(mask.data & ~outside, mask.poison), Tensor.select(Tensor(outside), poison, other)


@HANDLERS.handles("tt.load")
def _load(op: Op, program: Program) -> Step:
    masked_off = _masked_off(op)

    def step(
        frame: Frame, pointer: Tensor, mask: Tensor | None = None, other: Tensor = masked_off
    ) -> Tensor:
        gpu = frame.state
        if not gpu.loads_trap:
            mask, other = _masking_over_reads(op, gpu, pointer, mask, other)
        access = _Access(op, program, gpu, pointer, mask)
        if op.attributes.get("isVolatile"):
            gpu.poll(op, program, access)
        raw = access.buffer.memory.read(access.indices, op)
        poison = raw.poison
        if access.buffer.writers is not None:
            foreign = gpu.written_by_others(access.buffer, access.indices)
            poison = sim.merge_poison(poison, sim.poison_where(foreign, Poison.RACE, op))
        if poison is not None and access.units > 1:
            poison = poison.reshape(-1, access.units).max(1)
        lanes = Tensor(_from_bits(raw.data, op.type.dtype), poison)
        return access.scatter(lanes, op.type.shape, other)

    return step


@HANDLERS.handles("tt.store")
def _store(op: Op, program: Program) -> Step:
    def step(frame: Frame, pointer: Tensor, value: Tensor, mask: Tensor | None = None) -> None:
        gpu = frame.state
        access = _Access(op, program, gpu, pointer, mask)
        buffer, indices, lanes = access.buffer, access.indices, access.gather(value)
        if not indices.size:
            return
        raw, poison = sim.unsigned(lanes.data), lanes.poison
        if access.units > 1:
            raw = np.ascontiguousarray(raw).view(buffer.memory.data.dtype)
            poison = None if poison is None else poison.repeat(access.units)
        if gpu.finds_races:
            poison = sim.merge_poison(poison, _record_writer(gpu, buffer, indices, raw, op))
        buffer.memory.write(indices, Tensor(raw, poison))

    return step


def _record_writer(
    gpu: Gpu, buffer: Buffer, indices: np.ndarray, raw: np.ndarray, op: Op
) -> np.ndarray | None:
    """Poisons the elements that programs leave differently: on a GPU any of them may be last."""
    shared = gpu.written_by_others(buffer, indices)
    if buffer.writers is None:
        buffer.writers = np.zeros(buffer.memory.data.shape, np.int32)
    buffer.writers[indices] = np.where(shared, _SEVERAL, gpu.program_number)
    if not shared.any():
        return None
    buffer.inherited = buffer.inherited or _Inherited(buffer.memory)
    disputed = buffer.inherited.differs(gpu.program_number, indices, raw)
    return sim.poison_where(shared & disputed, Poison.RACE, op)


_ADD, _EXCHANGE = 4, 10
# By Triton's number for the operation: the function, and how it reads its operands.
_UPDATES: dict[int, tuple[Callable[..., Any], Callable[..., Any]]] = {
    1: (np.bitwise_and, sim.signed),
    2: (np.bitwise_or, sim.signed),
    3: (np.bitwise_xor, sim.signed),
    _ADD: (np.add, sim.signed),
    5: (np.add, np.asarray),
    6: (np.maximum, sim.signed),
    7: (np.minimum, sim.signed),
    8: (np.maximum, sim.unsigned),
    9: (np.minimum, sim.unsigned),
    _EXCHANGE: (lambda old, new: new, np.asarray),
}


def may_synchronise(function: Op) -> bool:
    """Whether programs could take turns: an atomic's result is used, as a lock or a ticket."""
    ops = list(sim.walk(function))
    used = {slot for op in ops for slot in op.operands}
    return any(op.name.startswith("tt.atomic") and op.results[0] in used for op in ops)


def _update_atomically(
    op: Op, access: _Access, update: Callable[..., Tensor], operands: Sequence[Tensor]
) -> Tensor:
    """Applies `update` lane after lane, in rounds in which no address repeats."""
    memory, dtype = access.buffer.memory, op.type.dtype
    operands = [access.gather(operand) for operand in operands]
    previous = sim.Memory(np.empty(access.indices.shape, dtype))
    waiting = np.arange(access.indices.size)
    while waiting.size:
        indices, first = np.unique(access.indices[waiting], return_index=True)
        lanes, waiting = waiting[first], np.delete(waiting, first)
        raw = memory.read(indices, op)
        old = Tensor(raw.data.view(dtype), raw.poison)
        previous.write(lanes, old)
        new = update(old, *(x.rearrange(operator.itemgetter(lanes)) for x in operands))
        memory.write(indices, Tensor(sim.unsigned(new.data), new.poison))
    return access.scatter(previous.read(..., op), op.type.shape, _masked_off(op))


@HANDLERS.handles("tt.atomic_rmw")
def _read_modify_write(op: Op, program: Program) -> Step:
    kind = op.attributes["atomic_rmw_op"]
    function, read = _UPDATES[kind]

    def update(old: Tensor, value: Tensor) -> Tensor:
        poison = sim.merge_poison(value.poison, None if kind == _EXCHANGE else old.poison)
        return Tensor(function(read(old.data), read(value.data)), poison)

    def step(frame: Frame, pointer: Tensor, value: Tensor, mask: Tensor | None = None) -> Tensor:
        access = _Access(op, program, frame.state, pointer, mask)
        if kind in (_ADD, _EXCHANGE):
            frame.state.poll(op, program, access)
        return _update_atomically(op, access, update, [value])

    return step


@HANDLERS.handles("tt.atomic_cas")
def _compare_and_swap(op: Op, program: Program) -> Step:
    def update(old: Tensor, expected: Tensor, value: Tensor) -> Tensor:
        same = sim.unsigned(old.data) == sim.unsigned(expected.data)
        return Tensor.select(
            Tensor(same, sim.merge_poison(old.poison, expected.poison)), value, old
        )

    def step(frame: Frame, pointer: Tensor, expected: Tensor, value: Tensor) -> Tensor:
        access = _Access(op, program, frame.state, pointer, None)
        frame.state.poll(op, program, access)
        return _update_atomically(op, access, update, [expected, value])

    return step


@HANDLERS.handles("gpu.barrier", "ttg.barrier")
def _barrier(op: Op, program: Program) -> Step:
    """A program's threads are simulated as one, so they are always in step."""
    return lambda frame: None


@HANDLERS.handles("tt.get_program_id", "tt.get_num_programs")
def _grid_query(op: Op, program: Program) -> Step:
    field = "program_id" if op.name == "tt.get_program_id" else "grid"
    return lambda frame: Tensor(np.int32(getattr(frame.state, field)[op.attributes["axis"]]))
