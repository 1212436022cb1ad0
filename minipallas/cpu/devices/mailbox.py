"""Carries signals and remote copies between the CPU devices that run one kernel together."""

from __future__ import annotations

import collections
import dataclasses
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from ...core.errors import MinipallasError

# A deadlock inside the kernel is seen at once. This is for a device that never starts it.
_PATIENCE_SECONDS = 120.0
# The destination of a message that is only a signal.
NO_DESTINATION = -1


@dataclasses.dataclass(frozen=True)
class Message:
    """Adds `amount` to a semaphore, once `payload` is stored at the numbered `destination`.

    The payload of a copy is its data, and then the indices that say where the data goes.
    """

    amount: int
    destination: int = NO_DESTINATION
    payload: Sequence[Any] = ()


@dataclasses.dataclass
class _Run:
    """One execution of the kernel on all devices. A key is (device, semaphore)."""

    queues: dict[Any, collections.deque[Message]] = dataclasses.field(
        default_factory=lambda: collections.defaultdict(collections.deque)
    )
    waiting: set[tuple[int, Hashable]] = dataclasses.field(default_factory=set)
    received: dict[int, Message] = dataclasses.field(default_factory=dict)
    left: set[int] = dataclasses.field(default_factory=set)
    failure: BaseException | None = None

    def is_stuck(self, devices: int) -> bool:
        """Whether every device has left, or waits for a message that is not there."""
        starved = {device for device, sem in self.waiting if not self.queues[device, sem]}
        return len(starved | self.left) == devices


class Mailbox:
    """The messages of one kernel. A device may start its next run before the others end theirs."""

    def __init__(self, devices: int) -> None:
        self.devices = devices
        self.changed = threading.Condition()
        self.runs: dict[int, _Run] = collections.defaultdict(_Run)
        self.finished_runs = [0] * devices

    @property
    def is_between_runs(self) -> bool:
        """Whether every device has left the same number of runs."""
        return len(set(self.finished_runs)) == 1


@dataclasses.dataclass
class Link:
    """One device's end of a mailbox, for one run. Each device calls from a thread of its own."""

    mailbox: Mailbox
    device: int
    has_left: bool = False

    @property
    def _run(self) -> _Run:
        return self.mailbox.runs[self.mailbox.finished_runs[self.device]]

    def send(self, receiver: int, semaphore: Hashable, message: Message) -> None:
        with self.mailbox.changed:
            self._run.queues[receiver, semaphore].append(message)
            self.mailbox.changed.notify_all()

    def poll(self, semaphore: Hashable) -> Message | None:
        with self.mailbox.changed:
            queue = self._run.queues[self.device, semaphore]
            if not queue:
                return None
            self._run.received[self.device] = message = queue.popleft()
            return message

    def receive(self, semaphore: Hashable, deadlock: Callable[[], MinipallasError]) -> Message:
        """Waits for a message. If none can ever come, every waiting device fails."""
        with self.mailbox.changed:
            run = self._run
            run.waiting.add((self.device, semaphore))
            while (message := self.poll(semaphore)) is None:
                is_hopeless = run.failure or run.is_stuck(self.mailbox.devices)
                if is_hopeless or not self.mailbox.changed.wait(_PATIENCE_SECONDS):
                    failure = run.failure or deadlock()
                    self.leave(failure)
                    raise failure
            run.waiting.remove((self.device, semaphore))
            return message

    def payload(self) -> Sequence[Any]:
        """The payload of the message that this device received last."""
        with self.mailbox.changed:
            return self._run.received.pop(self.device).payload

    def leave(self, failure: BaseException | None = None) -> list[Any]:
        """Ends the device's run. The last to leave gets the keys of messages that nobody took."""
        if self.has_left:
            return []
        self.has_left, mailbox = True, self.mailbox
        with mailbox.changed:
            run, number = self._run, mailbox.finished_runs[self.device]
            run.left.add(self.device)
            run.failure = run.failure or failure
            mailbox.changed.notify_all()
            mailbox.finished_runs[self.device] += 1
            if len(run.left) < mailbox.devices:
                return []
            del mailbox.runs[number]
            return [] if run.failure else [key for key, queue in run.queues.items() if queue]
