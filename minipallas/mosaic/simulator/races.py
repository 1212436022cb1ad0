"""Finds accesses by two cores to one element that no semaphore puts in order.

The simulator runs the cores in just one order, so a race would otherwise show only by luck. Each
core has a vector clock, which a signal carries to the core that waits for it. A DMA uses both of
its ends from its start until a core has waited for it.

A write that leaves an element as it was races only with one that changes it, so two cores may both
store one result.
"""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Callable, Sequence

import numpy as np

from ...core.errors import RaceError
from ...core.location import Location
from ...lowering import simulation as sim
from .buffers import PADDING, Buffer, View, split_bits

# The time of an access by a DMA that nobody has waited for yet. No clock gets this far.
_UNFINISHED = np.iinfo(np.int32).max
_SIGNAL_AND_WAIT = "Signal a semaphore after the first access, and wait for it before the second."


class Clock:
    """For each core, the latest of its times that is known to be past for the core `number`."""

    def __init__(self, number: int, names: Sequence[str]):
        self.number, self.names = number, names
        self.times = np.zeros(len(names), np.int32)
        self.times[number] = 1

    @property
    def now(self) -> int:
        return int(self.times[self.number])

    def release(self) -> np.ndarray:
        """The times that a signal carries. What this core does next comes after them."""
        times = self.times.copy()
        self.times[self.number] += 1
        return times

    def acquire(self, times: np.ndarray) -> None:
        np.maximum(self.times, times, out=self.times)

    def follows(self, core: int, times: np.ndarray) -> np.ndarray:
        """Whether accesses by `core` at these times come before the present. Time 0 is none."""
        return (times <= self.times[core]) | (core == self.number)


@dataclasses.dataclass
class Signal:
    """An amount in a semaphore. `finish` ends the DMA that gave it, for the core that takes it."""

    amount: int
    times: np.ndarray
    finish: Callable[[Clock], None] = lambda clock: None


class _History:
    """For each address of a buffer: its value, when each core wrote that, and when it last read."""

    def __init__(self, buffer: Buffer):
        self.values = buffer.memory.data.copy()
        self.writes: dict[int, np.ndarray] = collections.defaultdict(self._never)
        self.reads: dict[int, np.ndarray] = collections.defaultdict(self._never)

    def _never(self) -> np.ndarray:
        return np.zeros(self.values.shape, np.int32)


@dataclasses.dataclass(frozen=True)
class Use:
    """A recorded access: the core of `clock` used `addresses`, and `times` says when."""

    clock: Clock
    times: np.ndarray
    addresses: np.ndarray

    def begin(self) -> None:
        """Makes it a DMA's, which goes on until `finish`."""
        self.times[self.addresses] = _UNFINISHED

    def finish(self, ended: int) -> None:
        """Gives the access the time `ended`, unless it has one by now."""
        self.times[self.addresses[self.times[self.addresses] == _UNFINISHED]] = ended


class Races:
    """The history of each buffer that several cores can reach."""

    def __init__(self) -> None:
        self._histories: dict[Buffer, _History] = {}

    def _history(self, buffer: Buffer) -> _History:
        if buffer not in self._histories:
            self._histories[buffer] = _History(buffer)
        return self._histories[buffer]

    def read(
        self, clock: Clock, view: View, location: Location | None, remedy: str = _SIGNAL_AND_WAIT
    ) -> Use:
        """Records a read. It must follow one of the writes that gave each element its value."""
        history, addresses = self._history(view.buffer), view.addresses[view.addresses != PADDING]
        is_seen, writer = np.zeros(addresses.shape, bool), np.full(addresses.shape, -1)
        for core, times in history.writes.items():
            written = times[addresses]
            is_seen |= (written != 0) & clock.follows(core, written)
            writer[written != 0] = core
        for core in writer[(writer >= 0) & ~is_seen][:1]:
            raise _race(view, clock, "reads", int(core), "writes", location, remedy)
        history.reads[clock.number][addresses] = clock.now
        return Use(clock, history.reads[clock.number], addresses)

    def write(
        self,
        clock: Clock,
        view: View,
        value: sim.Tensor,
        location: Location | None,
        receiver: Clock | None = None,
        remedy: str = _SIGNAL_AND_WAIT,
    ) -> Use:
        """Records a write, before it is made. Where it changes a value, it must follow every use.

        A remote DMA starts at the time of `clock`, and from then on is the `receiver`'s access.
        """
        history, inside = self._history(view.buffer), view.addresses != PADDING
        addresses = view.addresses[inside]
        pieces = np.broadcast_to(split_bits(value.data, view.buffer.unit), inside.shape)[inside]
        changed = addresses[history.values[addresses] != pieces]
        for verb, uses in (("writes", history.writes), ("uses", history.reads)):
            for core, times in uses.items():
                if not clock.follows(core, times[changed]).all():
                    raise _race(view, clock, "writes", core, verb, location, remedy)
                times[changed] = 0
        history.values[addresses] = pieces
        owner = receiver or clock
        history.writes[owner.number][changed] = owner.now
        is_written = np.zeros(addresses.shape, bool)
        for times in history.writes.values():
            is_written |= times[addresses] != 0
        history.writes[owner.number][addresses[is_written]] = owner.now
        # Like a read, a write of an element's first value matters only to a core that changes it.
        history.reads[clock.number][addresses[~is_written]] = clock.now
        return Use(owner, history.writes[owner.number], addresses[is_written])


def _race(
    view: View,
    clock: Clock,
    verb: str,
    other: int,
    other_verb: str,
    location: Location | None,
    remedy: str,
) -> RaceError:
    return RaceError(
        ref=view.buffer.name,
        detail=f"{clock.names[clock.number]} {verb} elements that {clock.names[other]} "
        f"{other_verb}, and nothing puts the two cores in order",
        remedy=remedy,
        location=location,
    )
