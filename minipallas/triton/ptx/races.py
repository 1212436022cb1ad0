"""Finds accesses that nothing orders. Running threads in lock step would hide them.

Two accesses to one byte race unless both read, both are atomic, or both write the same value. Of a
block's writes to one byte, only the last is compared with another block's.
"""

from __future__ import annotations

import collections
import dataclasses
import functools
from collections.abc import Callable, Sequence

import numpy as np

from ...core.errors import RaceError
from .memory import Access, Kind, Memory
from .syntax import Statement

WARP = 32
# Stands for the threads of an access that the tensor cores make on their behalf.
TENSOR_CORES = 1 << 14
_NOBODY, _SEVERAL = -1, -2
_COMPILERS_FAULT = (
    "minipallas orders the accesses of one program itself, so please report this kernel. "
    "plt.debug_barrier() between the two, or plt.CompilerParams(num_stages=1), may avoid it."
)
_CLASHES = {
    Kind.READ: (Kind.WRITE, Kind.ATOMIC),
    Kind.WRITE: (Kind.WRITE, Kind.ATOMIC, Kind.READ),
    Kind.ATOMIC: (Kind.WRITE, Kind.READ),
}


def _who(thread: int) -> str:
    return "a tensor core" if thread == TENSOR_CORES else f"thread {thread}"


def _race(access: Access, offset: int, detail: str, remedy: str = _COMPILERS_FAULT) -> RaceError:
    detail = f"{detail}, at {access.memory.place(offset)}"
    return RaceError(ref=access.memory.name, detail=detail, remedy=remedy, location=access.location)


class BetweenThreads:
    """The threads of one block, which barriers order. Accesses are judged at the next barrier."""

    def __init__(self) -> None:
        self._since_block_barrier: list[Access] = []
        self._since_warp_barrier: list[Access] = []
        self._owners: dict[tuple[Memory, int], np.ndarray] = {}

    def record(self, access: Access) -> None:
        self._since_warp_barrier.append(access)

    def warp_barrier(self) -> None:
        accesses, self._since_warp_barrier = self._since_warp_barrier, []
        self._since_block_barrier += accesses
        self._judge(accesses, 1)

    def block_barrier(self) -> None:
        had_warp_barriers = bool(self._since_block_barrier)
        self.warp_barrier()
        accesses, self._since_block_barrier = self._since_block_barrier, []
        if had_warp_barriers:
            self._judge(accesses, WARP)

    def _judge(self, accesses: Sequence[Access], team: int) -> None:
        """Each run of `team` threads counts as one, whose accesses are in order."""
        for memory in dict.fromkeys(x.memory for x in accesses if x.kind is not Kind.READ):
            own = [x for x in accesses if x.memory is memory]
            unit = min(8, *(x.size for x in own))
            for cell in self._suspects(own, unit, team):
                _explain(own, int(cell) * unit, team)

    def _suspects(self, accesses: Sequence[Access], unit: int, team: int) -> np.ndarray:
        """The cells that one team changes and another touches, less those that cannot race."""
        memory = accesses[0].memory
        if (memory, unit) not in self._owners:
            self._owners[memory, unit] = np.full(memory.data.size // unit, _NOBODY, np.int16)
        owners = self._owners[memory, unit]
        cells, teams = {}, {}
        for kind in {x.kind for x in accesses}:
            chosen = [x for x in accesses if x.kind is kind]
            cells[kind] = np.concatenate([x.cells(unit).ravel() for x in chosen])
            teams[kind] = np.concatenate([x.threads.repeat(x.size // unit) for x in chosen]) // team
        found = [np.empty(0, np.int64)]
        for kind in cells.keys() - {Kind.READ}:
            changed = cells[kind]
            owners[changed] = teams[kind]
            owners[changed[owners[changed] != teams[kind]]] = _SEVERAL
            for other in cells.keys() - {kind}:
                owner = owners[cells[other]]
                found.append(cells[other][(owner != _NOBODY) & (owner != teams[other])])
            must_agree = kind is Kind.WRITE and not memory.is_scattered_to
            if must_agree and (shared := owners[changed] == _SEVERAL).any():
                written = [x.written.ravel() for x in accesses if x.written is not None]
                values = np.concatenate(written).view(f"u{unit}")[shared]
                _, first, group = np.unique(changed[shared], return_index=True, return_inverse=True)
                found.append(changed[shared][values != values[first][group]])
            owners[changed] = _NOBODY
        return np.unique(np.concatenate(found))


def _explain(accesses: Sequence[Access], offset: int, team: int) -> None:
    """Raises for the first two accesses that race at `offset`, if any do."""
    unit, earlier = min(8, *(x.size for x in accesses)), list[tuple[Access, int, bytes]]()
    for access in accesses:
        within = offset - access.offsets
        touches = [
            (
                access,
                int(access.threads[row]),
                b"" if access.written is None else bytes(access.written[row, within[row] :][:unit]),
            )
            for row in np.flatnonzero((within >= 0) & (within < access.size))
        ]
        for _, thread, value in touches:
            for first, other, old in earlier:
                agrees = value and old and (value == old or access.memory.is_scattered_to)
                is_harmless = agrees or first.kind not in _CLASHES[access.kind]
                if other // team != thread // team and not is_harmless:
                    raise _race(
                        access,
                        offset,
                        f"{_who(other)} {first.kind.value} with {first.instruction} what "
                        f"{_who(thread)} {access.kind.value} with {access.instruction}, and no "
                        "barrier comes between",
                    )
        # An access is not compared with itself: if it names an element twice, either value stays.
        earlier += touches


class InFlight:
    """Asynchronous accesses, from their start to their wait. Even their own thread must wait."""

    def __init__(self) -> None:
        self._accesses: dict[Access, np.ndarray] = {}
        self._counts: dict[tuple[Memory, Kind], np.ndarray] = {}

    def start(self, access: Access) -> None:
        key = access.memory, access.kind
        if key not in self._counts:
            self._counts[key] = np.zeros(access.memory.data.size, np.int32)
        self._accesses[access] = access.cells(1)
        self._counts[key][self._accesses[access]] += 1

    def finish(self, access: Access) -> None:
        self._counts[access.memory, access.kind][self._accesses.pop(access)] -= 1

    def abandon(self) -> None:
        for access in list(self._accesses):
            self.finish(access)

    def check(self, access: Access) -> None:
        for kind in _CLASHES[access.kind] if self._accesses else ():
            counts = self._counts.get((access.memory, kind))
            if counts is not None and counts[access.cells(1)].any():
                self._refuse(access, kind)

    def _refuse(self, access: Access, kind: Kind) -> None:
        for pending, touched in self._accesses.items():
            if pending.memory is access.memory and pending.kind is kind:
                for offset in np.intersect1d(touched, access.cells(1))[:1]:
                    raise _race(
                        access,
                        int(offset),
                        f"{access.instruction} {access.kind.value} what the asynchronous "
                        f"{pending.instruction} {kind.value}, before the wait for it",
                    )


@dataclasses.dataclass(frozen=True)
class _Trace:
    """What earlier blocks did to a memory in one way: for each element, who did it last.

    Attributes:
        doers: an index into `BetweenBlocks._doers`, or 0.
        private: no release has followed it.
    """

    doers: np.ndarray
    private: np.ndarray


@dataclasses.dataclass(frozen=True)
class _Overwrite:
    """A store to `cells`, which held `old`, and which a block that may run together also wrote."""

    access: Access
    cells: np.ndarray
    old: np.ndarray


class BetweenBlocks:
    """The blocks of a launch, which only a lock or a flag orders.

    An access is ordered after an earlier block's if that block released something afterwards, and
    this one acquired something before, and a chain of common locks or flags links the two.
    """

    def __init__(self, threads: int) -> None:
        self._traces: dict[tuple[Memory, Kind], _Trace] = {}
        self._doers: list[tuple[Sequence[int], str]] = [((), "")]
        # From a block to a later one that it is linked with.
        self._links: dict[Sequence[int], Sequence[int]] = {}
        self._threads = threads
        self.start_block((0, 0, 0))

    def start_block(self, block: Sequence[int]) -> None:
        self._block = block
        self._accesses: list[Access] = []
        self._overwrites: dict[Memory, list[_Overwrite]] = collections.defaultdict(list)
        self._at_barrier = 0  # How many accesses came before the last barrier.
        self._released = np.zeros(self._threads, np.int64)  # The same for each thread's release.
        self._acquired = np.zeros(self._threads, np.bool_)

    def barrier(self) -> None:
        self._at_barrier = len(self._accesses)
        self._acquired |= self._acquired.any()

    def acquire(self, threads: np.ndarray) -> None:
        self._acquired[threads] = True

    def release(self, threads: np.ndarray) -> None:
        np.maximum(self._released, self._at_barrier, out=self._released)
        self._released[threads] = len(self._accesses)

    def record(self, access: Access) -> None:
        """Takes an access before it changes memory."""
        cells: Callable[[], np.ndarray] = functools.cache(lambda: _elements(access))
        if access.is_polling or access.kind is Kind.ATOMIC:
            self._link(access.memory, cells())
        if access.is_polling:
            return
        self._accesses.append(access)
        for kind in _CLASHES[access.kind]:
            if (trace := self._traces.get((access.memory, kind))) is None:
                continue
            doers = trace.doers[cells()]
            unordered = trace.private[cells()] | ~self._acquired[access.threads, None]
            if not unordered.all():
                unordered |= np.isin(doers, self._strangers(doers))
            races = (doers != 0) & unordered
            if not races.any():
                continue
            memory, shared = access.memory, cells()[races]
            if kind is not access.kind:
                self._refuse(access, int(shared[0]), kind)
            old = memory.rows(memory.element)[shared]
            self._overwrites[memory].append(_Overwrite(access, shared, old))

    def _judge_overwrites(self) -> None:
        """Blocks that end by leaving the same value may interleave their stores in any way."""
        for memory, overwrites in self._overwrites.items():
            cells = np.concatenate([x.cells for x in overwrites])
            old = np.concatenate([x.old for x in overwrites])
            cells, first = np.unique(cells, return_index=True)
            differs = (memory.rows(memory.element)[cells] != old[first]).any(1)
            for cell in cells[differs][:1]:
                last = next(x for x in reversed(overwrites) if cell in x.cells)
                self._refuse(last.access, int(cell), Kind.WRITE)

    def _link(self, memory: Memory, cells: np.ndarray) -> None:
        """Links this block to those that have changed `cells`."""
        for kind in _CLASHES[Kind.READ]:
            if trace := self._traces.get((memory, kind)):
                for doer in self._strangers(trace.doers[cells]):
                    if (last := self._last_linked(self._doers[doer][0])) != self._block:
                        self._links[last] = self._block

    def _strangers(self, doers: np.ndarray) -> list[int]:
        """The doers to whose blocks this block has no link."""
        distinct = filter(None, np.unique(doers).tolist())
        return [x for x in distinct if self._last_linked(self._doers[x][0]) != self._block]

    def _last_linked(self, block: Sequence[int]) -> Sequence[int]:
        passed = []
        while block in self._links:
            passed.append(block)
            block = self._links[block]
        self._links.update(dict.fromkeys(passed, block))
        return block

    def _refuse(self, access: Access, cell: int, kind: Kind) -> None:
        block, instruction = self._doers[self._traces[access.memory, kind].doers[cell]]
        raise _race(
            access,
            cell * access.memory.element,
            f"program {block} {kind.value} with {instruction} what program {self._block} "
            f"{access.kind.value} with {access.instruction}, and they may run together",
            "Give each program its own elements, use an atomic, or hold a lock. Without "
            "plt.CompilerParams and atomics, steps that may depend on each other run in order.",
        )

    def end_block(self) -> None:
        self._judge_overwrites()
        numbers: dict[Statement, int] = collections.defaultdict(lambda: len(self._doers))
        for time, access in enumerate(self._accesses):
            key, count = (access.memory, access.kind), access.memory.data.size
            if key not in self._traces:
                count //= access.memory.element
                self._traces[key] = _Trace(np.zeros(count, np.int32), np.zeros(count, np.bool_))
            if (number := numbers[access.statement]) == len(self._doers):
                self._doers.append((self._block, access.instruction))
            trace, cells = self._traces[key], _elements(access)
            trace.doers[cells[~trace.private[cells]]] = number
            trace.private[cells[self._released[access.threads] <= time]] = True


def _elements(access: Access) -> np.ndarray:
    return access.cells(access.memory.element)
