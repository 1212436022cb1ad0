"""The cores of a mesh, and the scheduler that interleaves them.

Each core runs on its own thread, but only one at a time: a core keeps the turn until it has to
wait. So a run is deterministic, and a wait that nothing can end is noticed at once.
"""

from __future__ import annotations

import collections
import dataclasses
import threading
from collections.abc import Callable, Hashable, Sequence

import numpy as np

from ...core import errors
from ...lowering import simulation as sim
from .buffers import View
from .races import Clock, Races, Signal

SEMAPHORE_DTYPE = np.dtype(np.int64)
SHARED_SPACES = ("any", "hbm", "host")


def memory_space(type_: sim.Type) -> str:
    """ "vmem" for `#tpu.memory_space<vmem>`."""
    return (type_.memory_space or "<vmem>").partition("<")[2].rstrip(">").split(",")[0]


@dataclasses.dataclass
class Semaphore:
    """A counter.

    Attributes:
        arrivals: complete the DMAs that will signal it, oldest first.
        signals: what it has been given and no wait has taken yet, oldest first.
    """

    name: str
    count: int = 0
    last_signal: sim.Op | None = None
    arrivals: collections.deque[Callable[[], Signal]] = dataclasses.field(
        default_factory=collections.deque
    )
    signals: collections.deque[Signal] = dataclasses.field(default_factory=collections.deque)

    def add(self, signal: Signal) -> None:
        self.count += signal.amount
        self.signals.append(signal)

    def reaches(self, amount: float) -> bool:
        """Completes as few DMAs as it takes to count to `amount`, as a slow chip might."""
        while self.count < amount and self.arrivals:
            self.add(self.arrivals.popleft()())
        return self.count >= amount

    def take(self, amount: int, clock: Clock) -> None:
        """Ends a wait, after which the waiting core follows the signals that it has used."""
        self.count -= amount
        while amount > 0 and self.signals:
            signal = self.signals[0]
            clock.acquire(signal.times)
            taken = min(amount, signal.amount)
            amount, signal.amount = amount - taken, signal.amount - taken
            if not signal.amount:
                self.signals.popleft().finish(clock)

    def observe(self, clock: Clock) -> None:
        """A core that reads the count follows every signal so far."""
        for signal in self.signals:
            clock.acquire(signal.times)
            signal.finish(clock)


class Core:
    """One TensorCore: the state that its ops see."""

    def __init__(self, machine: Machine, device: int, index: int, clock: Clock):
        self.machine, self.device, self.index, self.clock = machine, device, index, clock
        self.grid: Sequence[int] = ()
        # Until a kernel seeds it, a core's generator has a new state in each launch.
        self.random = np.random.default_rng()
        self.views: dict[Hashable, View] = {}
        self.semaphores: dict[tuple[Hashable, int], Semaphore] = {}

    def allocation(self, key: Hashable, name: str, type_: sim.Type) -> View:
        """The buffer for `key`. Like the chip's, it has one place for the whole kernel."""
        if key not in self.views:
            if self.index and memory_space(type_) in SHARED_SPACES:
                view = self.machine.devices[self.device][0].allocation(key, name, type_)
            elif type_.dtype is None:
                view = View.allocate(key, name, type_.shape, SEMAPHORE_DTYPE, 64)
            else:
                view = View.allocate(key, name, type_.shape, type_.dtype, self.machine.finest_unit)
            self.views[key] = view
            self.machine.types[key] = type_
        return self.views[key]

    def counterpart(self, view: View) -> View:
        """The view in this core's memory that has the same elements as one from another core."""
        key = view.buffer.key
        own = self.views.get(key) or self.allocation(key, view.buffer.name, self.machine.types[key])
        return dataclasses.replace(view, buffer=own.buffer)

    def semaphores_in(self, view: View) -> list[Semaphore]:
        return [self.semaphore(view, number) for number in range(view.addresses.size)]

    def semaphore(self, view: View, number: int = 0) -> Semaphore:
        address = int(view.addresses.flat[number])
        if (view.buffer.key, address) not in self.semaphores:
            index = f"[{address}]" if view.buffer.memory.data.size > 2 else ""
            where = f" of device {self.device}" if len(self.machine.devices) > 1 else ""
            self.semaphores[view.buffer.key, address] = Semaphore(view.buffer.name + index + where)
        return self.semaphores[view.buffer.key, address]

    def check_semaphores(self) -> None:
        for semaphore in self.semaphores.values():
            if semaphore.count or semaphore.arrivals:
                problem = f"is {semaphore.count}, not 0, when the kernel ends"
                if semaphore.arrivals:
                    problem = "has a DMA that the kernel never waits for"
                location = semaphore.last_signal.location if semaphore.last_signal else None
                raise errors.SemaphoreError(
                    semaphore=semaphore.name, problem=problem, location=location
                )


class _Abandoned(Exception):
    """Unwinds a core after another has failed."""


class Machine:
    """Every core of every device.

    Attributes:
        loads_trap, copies_trap: whether a load, and a DMA, that reads out of bounds is an error at
            once. Otherwise it gives poison.
        has_remote_copies: whether a core may write to the memory of another.
    """

    def __init__(
        self,
        devices: int,
        cores: int,
        finest_unit: int,
        loads_trap: bool,
        copies_trap: bool,
        has_remote_copies: bool,
    ):
        self.finest_unit, self.has_remote_copies = finest_unit, has_remote_copies
        self.races = Races()
        self.loads_trap, self.copies_trap = loads_trap, copies_trap
        self.types: dict[Hashable, sim.Type] = {}
        names = [
            f"core {c} of device {d}" if devices > 1 else f"core {c}"
            for d in range(devices)
            for c in range(cores)
        ]
        self.devices = [
            [Core(self, d, c, Clock(d * cores + c, names)) for c in range(cores)]
            for d in range(devices)
        ]
        self.cores = [core for device in self.devices for core in device]
        self._turns = {core: threading.Semaphore(0) for core in self.cores}
        # The cores that do not have the turn, in order, each with what it is waiting for.
        self._waiting: dict[Core, Callable[[], bool]] = {}
        self._stuck: dict[Core, Callable[[], Exception]] = {}
        self._failure: BaseException | None = None

    def is_shared(self, space: str) -> bool:
        """Whether several cores can reach a buffer in this memory space."""
        if self.has_remote_copies:
            return len(self.cores) > 1
        return space in SHARED_SPACES and len(self.devices[0]) > 1

    def run(self, work: Callable[[Core], None]) -> None:
        """Runs `work` on every core, and raises the first failure."""
        first, *others = self.cores
        self._waiting = dict.fromkeys(others, lambda: True)
        threads = [
            threading.Thread(target=self._run_core, args=(core, work), daemon=True)
            for core in others
        ]
        for thread in threads:
            thread.start()
        self._turns[first].release()
        self._run_core(first, work)
        for thread in threads:
            thread.join()
        if self._failure is not None:
            raise self._failure

    def wait(self, core: Core, ready: Callable[[], bool], stuck: Callable[[], Exception]) -> None:
        """Lets the others run until `ready()`. If none can, the run fails with `stuck()`."""
        self._waiting[core], self._stuck[core] = ready, stuck
        self._pass_turn()
        self._take_turn(core)

    def _run_core(self, core: Core, work: Callable[[Core], None]) -> None:
        try:
            self._take_turn(core)
            work(core)
        except BaseException as error:
            self._failure = self._failure or error
        self._pass_turn()

    def _take_turn(self, core: Core) -> None:
        self._turns[core].acquire()
        if self._failure is not None:
            raise _Abandoned

    def _pass_turn(self) -> None:
        if not self._waiting:
            return
        successor = next(iter(self._waiting))
        if self._failure is None:
            try:
                successor = self._first_ready()
            except errors.MinipallasError as error:
                self._failure = error
        del self._waiting[successor]
        self._turns[successor].release()

    def _first_ready(self) -> Core:
        for core, ready in self._waiting.items():
            if ready():
                return core
        raise self._stuck[next(iter(self._waiting))]()
