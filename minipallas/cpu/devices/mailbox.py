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


@dataclasses.dataclass(frozen=True)
class Message:
    """Adds `amount` to a semaphore, after `payload` has been stored as `site` says (if not -1)."""

    amount: int
    site: int = -1
    payload: Sequence[Any] = ()


@dataclasses.dataclass
class _Run:
    """One execution of the kernel on all devices. A key is (device, semaphore)."""

    queues: dict[Any, collections.deque[Message]] = dataclasses.field(
        default_factory=lambda: collections.defaultdict(collections.deque)
    )
    waiting: set[tuple[int, Hashable]] = dataclasses.field(default_factory=set)
    left: set[int] = dataclasses.field(default_factory=set)
    failure: BaseException | None = None


class Mailbox:
    """Each device calls these methods from a thread of its own."""

    def __init__(self, devices: int) -> None:
        self.devices = devices
        self._changed = threading.Condition()
        self._runs: dict[int, _Run] = collections.defaultdict(_Run)
        self._finished_runs = [0] * devices
        self._received: dict[int, Message] = {}

    @property
    def is_between_runs(self) -> bool:
        """Whether every device has left the same number of runs."""
        return len(set(self._finished_runs)) == 1

    def _run(self, device: int) -> _Run:
        return self._runs[self._finished_runs[device]]

    def send(self, sender: int, receiver: int, semaphore: Hashable, message: Message) -> None:
        with self._changed:
            self._run(sender).queues[receiver, semaphore].append(message)
            self._changed.notify_all()

    def poll(self, device: int, semaphore: Hashable) -> Message | None:
        with self._changed:
            queue = self._run(device).queues[device, semaphore]
            if not queue:
                return None
            self._received[device] = queue.popleft()
            return self._received[device]

    def receive(
        self, device: int, semaphore: Hashable, deadlock: Callable[[], MinipallasError]
    ) -> Message:
        """Waits for a message. If none can ever come, every waiting device fails."""
        with self._changed:
            run = self._run(device)
            run.waiting.add((device, semaphore))
            while (message := self.poll(device, semaphore)) is None:
                if run.failure or self._is_stuck(run) or not self._changed.wait(_PATIENCE_SECONDS):
                    failure = run.failure or deadlock()
                    self.leave(device, failure)
                    raise failure
            run.waiting.remove((device, semaphore))
            return message

    def _is_stuck(self, run: _Run) -> bool:
        starved = {key[0] for key in run.waiting if not run.queues[key]}
        return len(starved | run.left) == self.devices

    def payload(self, device: int) -> Sequence[Any]:
        """That of the message that `device` received last."""
        return self._received.pop(device).payload

    def leave(self, device: int, failure: BaseException | None = None) -> list[Any]:
        """Ends the device's run. The last to leave gets the keys of messages that nobody took."""
        with self._changed:
            run = self._run(device)
            run.left.add(device)
            run.failure = run.failure or failure
            self._changed.notify_all()
            self._finished_runs[device] += 1
            if len(run.left) < self.devices:
                return []
            del self._runs[self._finished_runs[device] - 1]
            return [] if run.failure else [key for key, queue in run.queues.items() if queue]
