"""Pythons of our own, in which a vendor's compiler may crash or hang; and the errors for that."""

from __future__ import annotations

import contextlib
import importlib.util
import os
import re
import signal
import subprocess
import sys
import tempfile
import weakref
from collections.abc import Mapping, Sequence
from typing import IO

import jax

from .compat import HOST_PLATFORM
from .errors import CompilerError
from .location import Location

DEFAULT_TIMEOUT = 120.0
# These keep a process from looking for a chip. Each backend adds its own when it registers.
OFFLINE_ENVIRONMENT = {"JAX_PLATFORMS": HOST_PLATFORM}
_REPORT = (
    "Unless a native rule of your own made the op, minipallas should have refused this kernel "
    "itself. Simplify it, and report the case."
)
_LAST_WORDS = re.compile(r"(?m)^(F\d{4} .*|.*(Check failed|LLVM ERROR|Assertion|[Ee]rror:).*)$")
_LONGEST_COMPLAINT = 300
_started: weakref.WeakSet[subprocess.Popen[bytes]] = weakref.WeakSet()


def stay_offline() -> None:
    """Keeps JAX on the CPU, and the vendors' libraries from asking a server where they are."""
    os.environ.update(OFFLINE_ENVIRONMENT)
    jax.config.update("jax_platforms", HOST_PLATFORM)


def has_compiler(*packages: str) -> bool:
    """Whether any of the packages that hold a compiler is installed."""
    return any(map(importlib.util.find_spec, packages))


def start_python(
    arguments: Sequence[str],
    log: IO[bytes],
    environment: Mapping[str, str | None] | None = None,
    descriptors: Sequence[int] = (),
) -> subprocess.Popen[bytes]:
    """Starts this Python offline, with its output in `log`. None in `environment` unsets a name."""
    paths = os.pathsep.join(path or os.getcwd() for path in sys.path)
    own = {**OFFLINE_ENVIRONMENT, "PYTHONPATH": paths, "MINIPALLAS_INTERPRET": None}
    variables = {**os.environ, **own, **(environment or {})}
    process = subprocess.Popen(
        [sys.executable, "-P", *arguments],
        env={name: value for name, value in variables.items() if value is not None},
        stdin=subprocess.DEVNULL,
        stdout=log,
        stderr=log,
        pass_fds=descriptors,
        start_new_session=True,
    )
    _started.add(process)
    return process


def run_python(
    arguments: Sequence[str], timeout: float, environment: Mapping[str, str] | None = None
) -> tuple[int | None, str]:
    """Runs this Python offline. Returns its exit status (None after `timeout`) and output."""
    with tempfile.TemporaryFile() as log:
        process = start_python(arguments, log, environment)
        try:
            status: int | None = process.wait(timeout)
        except subprocess.TimeoutExpired:
            status = None
        finally:
            stop(process)
        log.seek(0)
        return status, log.read().decode(errors="replace")


def stop(process: subprocess.Popen[bytes]) -> None:
    """Kills a process, with whatever it started, such as ptxas."""
    if process.poll() is None:
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def stop_all() -> None:
    """Kills every subprocess, before this process ends without tidying up."""
    for process in list(_started):
        with contextlib.suppress(ProcessLookupError):
            if process.returncode is None:
                os.killpg(process.pid, signal.SIGKILL)


def summary(message: str) -> str:
    """The first line of a compiler's message, without any IR."""
    line = next((line for line in message.splitlines() if line.strip()), "no reason given")
    line = re.split(r"%\w+ = |\bloc\(|, #ttg\.", line)[0].strip()
    return line if len(line) <= _LONGEST_COMPLAINT else line[:_LONGEST_COMPLAINT] + "..."


class Failures:
    """The ways in which the compiler for one target can fail at one kernel."""

    def __init__(self, target: str, location: Location | None) -> None:
        self._target, self._location = target, location

    def other(self, outcome: str, remedy: str) -> CompilerError:
        return CompilerError(
            target=self._target, outcome=outcome, remedy=remedy, location=self._location
        )

    def missing(self, extra: str, outcome: str = "is not installed") -> CompilerError:
        remedy = f'Install the extra {extra}: pip install ".[{extra}]" in a checkout of minipallas.'
        return self.other(outcome, remedy)

    def silent(self, timeout: float, remedy: str) -> CompilerError:
        return self.other(f"gave no answer in {timeout:g} s", remedy)

    def crashed(self, status: int, output: str) -> CompilerError:
        how = signal.Signals(-status).name if status < 0 else f"exit status {status}"
        fatal = _LAST_WORDS.search(output)
        return self.other(f"crashed ({how}): {summary(fatal[0] if fatal else '')}", _REPORT)

    def refused(self, complaint: str) -> CompilerError:
        too_big = re.search(r"RESOURCE_EXHAUSTED|out of memory", complaint, re.IGNORECASE)
        remedy = "Use smaller blocks or fewer stages." if too_big else _REPORT
        return self.other(f"refused the kernel: {summary(complaint)}", remedy)
