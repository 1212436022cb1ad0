"""Has XLA's CUDA plugin compile a custom call, in a subprocess that is kept for later ones."""

from __future__ import annotations

import atexit
import dataclasses
import functools
import multiprocessing
import os
import tempfile
import threading

from ...core import subprocesses
from ...core.subprocesses import Failures
from ..capabilities import ROCM
from ..payload import CustomCall
from .block import Dimensions

TIMEOUT = subprocesses.DEFAULT_TIMEOUT


@dataclasses.dataclass(frozen=True)
class Compiled:
    """There is no `ptx` where XLA drops a call whose results have no elements."""

    ptx: str | None = dataclasses.field(repr=False)
    dimensions: Dimensions


class _Worker:
    """It ends when its connection closes, so also if this process is killed."""

    def __init__(self) -> None:
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self._connection, theirs = multiprocessing.Pipe()
        with theirs:
            arguments = ["-m", f"{__package__}.compile_server", str(theirs.fileno())]
            self.process = subprocesses.start_python(arguments, self._log, None, [theirs.fileno()])

    def ask(self, call: CustomCall, capability: int, failures: Failures) -> Compiled | str:
        """The compiled kernel, or the compiler's complaint."""
        start = self._log.seek(0, os.SEEK_END)
        try:
            self._connection.send((call, capability))
            if self._connection.poll(TIMEOUT):
                return self._connection.recv()
        except (EOFError, ConnectionError):
            status = self.process.wait()
            self._log.seek(start)
            raise failures.crashed(status, self._log.read().decode(errors="replace")) from None
        raise failures.silent(TIMEOUT, "Use smaller blocks.")

    def close(self) -> None:
        subprocesses.stop(self.process)
        self._connection.close()
        self._log.close()


_lock = threading.Lock()
_workers: dict[int, _Worker] = {}  # By process, as a fork must not share its parent's.


@atexit.register
def stop_worker() -> None:
    if worker := _workers.pop(os.getpid(), None):
        worker.close()


@functools.lru_cache(maxsize=64)
def _answers(call: CustomCall, capability: int) -> list[Compiled | str]:
    """A place for the one answer."""
    return []


def compile_call(call: CustomCall, capability: int, failures: Failures) -> Compiled:
    if capability == ROCM:
        raise failures.other("makes no PTX", 'Use interpret="triton" for ROCm.')
    if not subprocesses.has_compiler("cuda"):
        raise failures.missing()
    with _lock:
        if not (answers := _answers(call, capability)):
            if os.getpid() not in _workers:
                _workers[os.getpid()] = _Worker()
            try:
                answers.append(_workers[os.getpid()].ask(call, capability, failures))
            except BaseException:  # Also Ctrl-C: a late answer would be taken for the next one.
                stop_worker()
                raise
    if isinstance(answers[0], str):
        raise failures.refused(answers[0])
    return answers[0]
