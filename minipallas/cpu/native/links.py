"""How running code reaches Python, and through a mailbox there the other devices."""

from __future__ import annotations

import collections
import ctypes
import dataclasses
import functools
import itertools
import threading
from collections.abc import Callable, Hashable, Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ...core.errors import MinipallasError
from ..devices.mailbox import Mailbox, Message

HOST_WORDS = 6
# What `@call_host` returns if the service raised an exception.
FAILED = -(2**63)
DECLARATION = f"declare i64 @call_host({', '.join(['i64'] * (2 + HOST_WORDS))})"

# It takes a `Link` and up to `HOST_WORDS` integers, and returns an integer or nothing.
Service = Callable[..., int | None]

_links: dict[int, Link] = {}
_tickets = itertools.count()
# By key: the mailboxes in use, and how many devices are running with each.
_mailboxes: dict[Hashable, Mailbox] = {}
_inside: collections.Counter[Hashable] = collections.Counter()
_lock = threading.Lock()


@dataclasses.dataclass
class Link:
    """One device's end of one run. Only the thread that runs its kernel uses it.

    A copy travels as equal pieces, each with its offset in one of the `targets`. The receiver
    stores them itself, so no device ever touches the memory of another.
    """

    device: int
    devices: int
    services: Sequence[Service]
    targets: dict[int, np.ndarray] = dataclasses.field(default_factory=dict)
    failure: BaseException | None = None
    has_left: bool = False
    key: Hashable = None
    mailbox: Mailbox = dataclasses.field(init=False)

    def enter(self, key: Hashable) -> None:
        """`key` names one call in one execution. Calls that share their code may run at once."""
        with _lock:
            self.key, self.mailbox = key, _mailboxes.setdefault(key, Mailbox(self.devices))
            _inside[key] += 1

    def expose(self, number: int, address: int, size: int) -> None:
        self.targets[number] = bytes_at(address, size)

    def send(self, receiver: int, semaphore: Hashable, message: Message) -> None:
        self.mailbox.send(self.device, receiver, semaphore, message)

    def receive(
        self, semaphore: Hashable, lacking: int, deadlock: Callable[[int], MinipallasError]
    ) -> int:
        """Takes messages until they add up to `lacking`. `deadlock` is told how much came."""
        total = 0
        while total < lacking:
            error = functools.partial(deadlock, total)
            try:
                message = self.mailbox.receive(self.device, semaphore, error)
            except BaseException:
                self.has_left = True  # The mailbox has seen to that.
                raise
            total += self._apply(message)
        return total

    def drain(self, semaphore: Hashable) -> int:
        """Takes the messages that are there already."""
        return sum(map(self._apply, iter(lambda: self.mailbox.poll(self.device, semaphore), None)))

    def leave(self, failure: BaseException | None = None) -> None:
        """The kernel itself must do this, since XLA may start the next before anything else."""
        if not self.has_left:
            self.mailbox.leave(self.device, failure)
        self.failure = failure
        with _lock:
            _inside[self.key] -= 1
            if not _inside[self.key] and self.mailbox.is_between_runs:
                del _inside[self.key], _mailboxes[self.key]

    def _apply(self, message: Message) -> int:
        if message.site >= 0:
            offsets, pieces = self.mailbox.payload(self.device)
            if len(offsets):
                memory, size = self.targets[message.site], pieces.shape[1]
                sliding_window_view(memory, size, writeable=True)[offsets] = pieces
        return message.amount


def bytes_at(address: int, size: int) -> np.ndarray:
    return np.frombuffer(memoryview((ctypes.c_char * size).from_address(address)), np.uint8)


def open_link(link: Link) -> int:
    """The ticket by which the code names `link`."""
    ticket = next(_tickets) % 2**31
    _links[ticket] = link
    return ticket


def close_link(ticket: int) -> Link:
    return _links.pop(ticket)


@ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_int64] * (2 + HOST_WORDS))
def call_host(ticket: int, service: int, *words: int) -> int:
    link = _links[ticket]
    try:
        return link.services[service](link, *words) or 0
    except BaseException as failure:  # Nothing can be raised through native code.
        link.leave(failure)
        return FAILED
