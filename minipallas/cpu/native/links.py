"""How running code calls Python, and which mailbox each call uses there."""

from __future__ import annotations

import collections
import ctypes
import dataclasses
import itertools
import math
import threading
from collections.abc import Callable, Hashable, Sequence

import numpy as np

from ..devices.mailbox import Link, Mailbox

HOST_WORDS = 2
DECLARATION = f"declare i64 @call_host({', '.join(['i64'] * (2 + HOST_WORDS))})"

# A service takes a `Caller` and `HOST_WORDS` integers.
Service = Callable[..., None]

_callers: dict[int, Caller] = {}
_tickets = itertools.count()
# By key: the mailboxes in use, and how many devices are running with each.
_mailboxes: dict[Hashable, Mailbox] = {}
_inside: collections.Counter[Hashable] = collections.Counter()
_lock = threading.Lock()


@dataclasses.dataclass
class Caller:
    """One run of a kernel on one device. Only the thread that runs the kernel uses it."""

    device: int
    devices: int
    services: Sequence[Service]
    failure: BaseException | None = None
    key: Hashable = None
    link: Link = dataclasses.field(init=False)

    def enter(self, site: int, execution: int) -> None:
        """Joins the mailbox of one call in one execution. Calls that share code may run at once."""
        self.key = site, execution
        with _lock:
            self.link = Link(_mailboxes.setdefault(self.key, Mailbox(self.devices)), self.device)
            _inside[self.key] += 1

    def leave(self, failure: BaseException | None = None) -> None:
        """Ends the run. The kernel itself calls this, since XLA may start the next one at once."""
        self.link.leave(failure)
        self.failure = failure
        with _lock:
            _inside[self.key] -= 1
            if not _inside[self.key] and self.link.mailbox.is_between_runs:
                del _inside[self.key], _mailboxes[self.key]


def array_at(address: int, shape: Sequence[int], dtype: np.dtype) -> np.ndarray:
    """A view of the running code's memory, which is valid until the service returns."""
    memory = (ctypes.c_char * (math.prod(shape) * dtype.itemsize)).from_address(address)
    return np.ndarray(shape, dtype, memoryview(memory))


def add_caller(caller: Caller) -> int:
    """Returns the ticket by which the code names `caller`."""
    ticket = next(_tickets) % 2**31
    _callers[ticket] = caller
    return ticket


def remove_caller(ticket: int) -> Caller:
    return _callers.pop(ticket)


@ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_int64] * (2 + HOST_WORDS))
def call_host(ticket: int, service: int, *words: int) -> int:
    """Returns 0, or 1 if the service raised an exception."""
    caller = _callers[ticket]
    try:
        caller.services[service](caller, *words)
    except BaseException as failure:  # Nothing can be raised through native code.
        caller.leave(failure)
        return 1
    return 0
