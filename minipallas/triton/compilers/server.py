"""A subprocess that compiles kernels one after another, and is started again after a failure."""

from __future__ import annotations

import atexit
import multiprocessing
import os
import tempfile
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ...core import subprocesses
from ...core.subprocesses import Failures


class _Process:
    """A compiler's subprocess. It ends when its connection closes, as when this one is killed."""

    def __init__(self, arguments: Sequence[str], environment: Mapping[str, str | None]) -> None:
        self._log = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        self._connection, theirs = multiprocessing.Pipe()
        with theirs:
            self.child = subprocesses.start_python(
                [*arguments, str(theirs.fileno())], self._log, environment, [theirs.fileno()]
            )

    def ask(self, question: Any, failures: Failures, timeout: float) -> tuple[Any, str]:
        try:
            self._connection.send(question)
            if self._connection.poll(timeout):
                return self._connection.recv(), self._new_output()
        except (EOFError, ConnectionError):
            raise failures.crashed(self.child.wait(), self._new_output()) from None
        raise failures.silent(timeout, "Use smaller blocks.")

    def _new_output(self) -> str:
        self._log.seek(0)
        output = self._log.read().decode(errors="replace")
        self._log.truncate(self._log.seek(0))  # The subprocess shares this position.
        return output

    def close(self) -> None:
        subprocesses.stop(self.child)
        self._connection.close()
        self._log.close()


class Server:
    """Runs `python ARGUMENTS DESCRIPTOR`, which answers each object that it receives there.

    `environment` gives the variables to set for it, and None for each to leave out.
    """

    def __init__(
        self, arguments: Sequence[str], environment: Callable[[], Mapping[str, str | None]] = dict
    ) -> None:
        self._arguments, self._environment = arguments, environment
        self._forget()
        atexit.register(self.stop)
        os.register_at_fork(after_in_child=self._forget)  # A fork must not share its parent's.

    def _forget(self) -> None:
        self._lock = threading.Lock()
        self.process: _Process | None = None

    def ask(self, question: Any, failures: Failures, timeout: float) -> tuple[Any, str]:
        """The answer, and what the subprocess printed meanwhile."""
        with self._lock:
            if self.process is not None and self.process.child.poll() is not None:
                self.stop()  # It was killed while idle, which is no fault of this kernel.
            self.process = self.process or _Process(self._arguments, self._environment())
            try:
                return self.process.ask(question, failures, timeout)
            except BaseException:  # Also Ctrl-C: a late answer would be taken for the next one.
                self.stop()
                raise

    def stop(self) -> None:
        process, self.process = self.process, None
        if process is not None:
            process.close()
