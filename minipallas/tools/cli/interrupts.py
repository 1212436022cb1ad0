"""Makes Ctrl-C end a command, also while XLA computes or the user's code catches it."""

from __future__ import annotations

import contextlib
import os
import signal
import socket
import threading
import time
from collections.abc import Iterator

from ...core.subprocesses import stop_all

INTERRUPTED = 130
# How long Python's own KeyboardInterrupt has to end the command tidily.
_GRACE_SECONDS = 1.0


@contextlib.contextmanager
def certain_interrupts() -> Iterator[None]:
    """Python runs a handler only between bytecodes, but it writes to a socket at once."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    receiver, sender = socket.socketpair()
    sender.setblocking(False)

    def watch() -> None:
        with receiver:
            while numbers := receiver.recv(64):
                if signal.SIGINT in numbers:
                    time.sleep(_GRACE_SECONDS)
                    stop_all()
                    os._exit(INTERRUPTED)

    threading.Thread(target=watch, daemon=True).start()
    previous = signal.set_wakeup_fd(sender.fileno())
    try:
        yield
    finally:
        signal.set_wakeup_fd(previous)
        sender.close()
