"""The state of one block of threads: registers, and the way from an address to memory."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence

import numpy as np

from ...core.errors import UndefinedBehaviorError
from ...core.location import Location
from . import races
from .memory import LOCAL, SHARED, WINDOW_BITS, Access, Kind, Memory, base_of
from .syntax import Statement

# A loop that still changes its registers may be counting to its end, so it is given longer.
_MOST_IDLE_POLLS, _MOST_POLLS = 64, 100_000


@dataclasses.dataclass(frozen=True)
class Dimensions:
    """A launch's blocks along x, y and z, the threads of each, and their shared memory."""

    grid: tuple[int, ...]
    threads: int
    shared_bytes: int


def undefined(problem: str, remedy: str, location: Location | None) -> UndefinedBehaviorError:
    return UndefinedBehaviorError(target="PTX", problem=problem, remedy=remedy, location=location)


class Groups:
    """Asynchronous accesses that each thread commits in groups, and waits for, oldest first."""

    def __init__(self, block: Block) -> None:
        self._block = block
        self._committed = np.zeros(block.size, np.int64)
        self._pending: list[tuple[Access, np.ndarray, np.ndarray]] = []

    def start(self, access: Access, threads: np.ndarray) -> None:
        """Each of `threads` will wait for the offset in its position."""
        if access.memory.writable:
            self._block.in_flight.start(access)
            self._pending.append((access, threads, self._committed[threads]))

    def commit(self) -> None:
        self._committed[self._block.active] += 1

    def wait(self, newest: int) -> None:
        """Ends all but the `newest` groups. Other threads see their effects after a barrier."""
        block, pending, self._pending = self._block, self._pending, []
        limits = np.zeros(block.size, np.int64)
        limits[block.active] = self._committed[block.active] - newest
        for access, threads, groups in pending:
            done = groups < limits[threads]
            if not done.any():
                self._pending.append((access, threads, groups))
                continue
            block.in_flight.finish(access)
            block.between_threads.record(access if done.all() else access.part(done))
            if not done.all():
                rest = access.part(~done)
                block.in_flight.start(rest)
                self._pending.append((rest, threads[~done], groups[~done]))


@dataclasses.dataclass
class _Poll:
    """What an instruction has found `count` times running, and the registers as they once were."""

    found: bytes
    count: int = 0
    registers: Sequence[np.ndarray] = ()


class Block:
    """A block of threads. A register is an array over the threads, replaced and never changed.

    Attributes:
        mask: the threads that run the current instruction; None for all.
        memories: by the window of addresses that leads to each.
    """

    def __init__(self, dimensions: Dimensions, memories: dict[int, Memory]) -> None:
        self.dimensions, self.size, self.memories = dimensions, dimensions.threads, memories
        self.threads = np.arange(self.size)
        self.mask: np.ndarray | None = None
        self.between_threads = races.BetweenThreads()
        self.between_blocks = races.BetweenBlocks(self.size)
        self.in_flight = races.InFlight()
        self._has_company = max(dimensions.grid) > 1
        self._local_bytes = memories[LOCAL].data.size // self.size

    def start(self, index: tuple[int, ...], registers: Sequence[np.ndarray]) -> None:
        self.index, self.registers = index, list(registers)
        self.carry = np.zeros(self.size, np.bool_)
        self.copies, self.products = Groups(self), Groups(self)
        self._polls: dict[Statement, _Poll] = {}
        self.between_blocks.start_block(index)

    def barrier(self) -> None:
        self.between_threads.block_barrier()
        self.between_blocks.barrier()

    def end(self) -> None:
        self.between_threads.block_barrier()
        self.between_blocks.end_block()
        self.in_flight.abandon()

    @property
    def active(self) -> np.ndarray:
        return self.threads if self.mask is None else np.flatnonzero(self.mask)

    def poll(self, access: Access) -> None:
        """Blocks run one after another here, so one that waits for a later one would hang."""
        found = access.offsets.tobytes() + access.read().tobytes()
        poll = self._polls.get(access.statement)
        if poll is None or poll.found != found:
            poll = self._polls[access.statement] = _Poll(found)
        poll.count += 1
        if poll.count % _MOST_IDLE_POLLS:
            return
        earlier, poll.registers = poll.registers, list(self.registers)
        is_idle = bool(earlier) and all(map(np.array_equal, earlier, self.registers))
        if is_idle or poll.count >= _MOST_POLLS:
            raise undefined(
                f"program {self.index} waits for a change to {access.memory.name} that no earlier "
                "program made, and a GPU need not run a later one until this one ends",
                "Release every lock, and let a program wait only for programs that have started.",
                access.location,
            )

    def accesses(
        self, statement: Statement, kind: Kind, addresses: np.ndarray, size: int, by: np.ndarray
    ) -> Iterator[tuple[Access, np.ndarray | slice]]:
        """An access for each memory that `addresses` lead into, and which of them lead there."""
        if not addresses.size:
            return
        first, last = (int(x) >> WINDOW_BITS for x in (addresses.min(), addresses.max()))
        if first == last:
            yield self._access(statement, kind, first, addresses, size, by), slice(None)
            return
        windows = addresses >> WINDOW_BITS
        for window in map(int, np.unique(windows)):
            rows = windows == window
            yield self._access(statement, kind, window, addresses[rows], size, by[rows]), rows

    def _access(
        self,
        statement: Statement,
        kind: Kind,
        window: int,
        addresses: np.ndarray,
        size: int,
        threads: np.ndarray,
    ) -> Access:
        memory = self.memories.get(window) or Memory("every buffer", np.empty(0, np.uint8))
        offsets = addresses - base_of(window) if window in self.memories else addresses
        access = Access(statement, memory, kind, offsets, size, threads)
        extent = self._local_bytes if window == LOCAL else memory.data.size
        # As unsigned numbers, negative offsets are too large.
        if int(offsets.view(np.uint64).max()) + size > extent:
            problem = f"is out of bounds, as there are {extent // memory.element}"
            outside = (offsets < 0) | (offsets > extent - size)
            raise self._fault(access, outside, problem, "Correct the index, or pass a mask.")
        if int(np.bitwise_or.reduce(offsets)) % size:
            remedy = "Correct the pl.multiple_of or plt.max_contiguous that promised it."
            raise self._fault(access, offsets % size != 0, f"is not aligned to {size} B", remedy)
        if kind is not Kind.READ and not memory.writable:
            remedy = "Alias the input to an output."
            raise self._fault(access, offsets >= 0, "is the caller's, and only to be read", remedy)
        if window == LOCAL:
            access.offsets = offsets + threads * extent
        return access

    def _fault(
        self, access: Access, guilty: np.ndarray, problem: str, remedy: str
    ) -> UndefinedBehaviorError:
        row = int(guilty.argmax())
        place = access.memory.place(int(access.offsets[row]))
        return undefined(
            f"{place} of {access.memory.name} {problem}; thread {access.threads[row]} of program "
            f"{self.index} {access.kind.value} it with {access.instruction}",
            remedy,
            access.location,
        )

    def record(self, access: Access) -> None:
        """Looks for races. It takes each access before that changes memory."""
        memory = access.memory
        if memory.writable and memory is not self.memories[LOCAL]:
            self.in_flight.check(access)
            self.between_threads.record(access)
            if self._has_company and memory is not self.memories[SHARED]:
                self.between_blocks.record(access)

    def load(
        self,
        statement: Statement,
        addresses: np.ndarray,
        size: int,
        threads: np.ndarray,
    ) -> np.ndarray:
        """A row of `size` bytes from each address."""
        rows = np.empty((addresses.size, size), np.uint8)
        for access, chosen in self.accesses(statement, Kind.READ, addresses, size, threads):
            self.record(access)
            rows[chosen] = access.read()
        return rows

    def store(
        self, statement: Statement, addresses: np.ndarray, rows: np.ndarray, threads: np.ndarray
    ) -> list[Access]:
        made, size = [], rows.shape[1]
        for access, chosen in self.accesses(statement, Kind.WRITE, addresses, size, threads):
            access.written = rows[chosen]
            self.record(access)
            access.write(access.written)
            made.append(access)
        return made
