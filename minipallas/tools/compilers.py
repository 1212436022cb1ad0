"""Runs libtpu or XLA's CUDA plugin with no chip, in a subprocess that may crash or hang."""

from __future__ import annotations

import dataclasses
import importlib.util
import os
import pickle
import re
import signal
import subprocess
import sys
import tempfile
from collections.abc import Hashable, Mapping, Sequence
from pathlib import Path
from typing import Any

from ..core.errors import CompilerError
from ..core.location import Location
from ..lowering.target import Target
from .modules import Module
from .out_of_memory import out_of_memory
from .targets import platform_of

DEFAULT_TIMEOUT = 120.0
# Without these, libtpu asks a cloud metadata server what machine it is on.
OFFLINE_ENVIRONMENT = {
    "JAX_PLATFORMS": "cpu",
    "TPU_SKIP_MDS_QUERY": "1",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "TPU_WORKER_ID": "0",
    "TPU_ACCELERATOR_TYPE": "v5litepod-4",
    "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
    "ENABLE_RUNTIME_UPTIME_TELEMETRY": "0",
    "TPU_LOG_DIR": "disabled",
}
_INSTALL = 'Install the compilers: pip install ".[compilers]" in a checkout of minipallas.'
_REPORT = "minipallas should have refused this kernel itself. Simplify it, and report the case."
_LONGEST_COMPLAINT = 300


@dataclasses.dataclass(frozen=True)
class Job:
    """`chip` is a TPU's name or a GPU's compute capability."""

    module: Module
    platform: str
    chip: Any
    mesh: Sequence[tuple[Hashable, int]] = ()
    dump: str | None = None


def is_installed(target: Target) -> bool:
    platform = platform_of(target)
    modules = {"tpu": ["libtpu"], "cuda": ["jax_cuda13_plugin", "jax_cuda12_plugin"]}
    return platform == "cpu" or any(map(importlib.util.find_spec, modules.get(platform, ())))


def run_python(
    arguments: Sequence[str], timeout: float, environment: Mapping[str, str] | None = None
) -> tuple[int | None, str]:
    """Runs this Python offline. Returns its exit status (None after `timeout`) and output."""
    paths = os.pathsep.join(path or os.getcwd() for path in sys.path)
    variables = {**os.environ, **OFFLINE_ENVIRONMENT, "PYTHONPATH": paths, **(environment or {})}
    variables.pop("MINIPALLAS_INTERPRET", None)
    with tempfile.TemporaryFile() as log:
        process = subprocess.Popen(
            [sys.executable, "-P", *arguments],
            env=variables,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
        try:
            status: int | None = process.wait(timeout)
        except subprocess.TimeoutExpired:
            status = None
        finally:
            if process.poll() is None:  # With whatever it started, such as ptxas.
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()
        log.seek(0)
        return status, log.read().decode(errors="replace")


def compile_module(
    module: Module,
    target: Target,
    *,
    mesh: Sequence[tuple[Hashable, int]] = (),
    timeout: float = DEFAULT_TIMEOUT,
    count: bool = False,
    location: Location | None = None,
) -> int | None:
    """Raises a `CompilerError` or a `MemoryLimitError` unless the module compiles.

    With `count`, returns the kernel's number of TPU bundles or PTX instructions.
    """

    def failure(outcome: str, remedy: str) -> CompilerError:
        return CompilerError(target=target.label, outcome=outcome, remedy=remedy, location=location)

    platform = platform_of(target)
    if platform == "rocm":
        raise failure("cannot run without the GPU", "Check for ROCm without compiling.")
    if not is_installed(target):
        raise failure("is not installed", _INSTALL)
    info = getattr(target, "info", None)
    chip = str(info.chip_version) if info else getattr(target, "capability", None)
    with tempfile.TemporaryDirectory() as folder:
        job, answer = Path(folder, "job"), Path(folder, "answer")
        job.write_bytes(pickle.dumps(Job(module, platform, chip, mesh, folder if count else None)))
        dumps = f"--xla_jf_dump_to={folder} --xla_jf_dump_llo_text=true"
        status, output = run_python(
            ["-m", f"{__package__}.compile_worker", str(job), str(answer)],
            timeout,
            {"LIBTPU_INIT_ARGS": dumps} if count else None,
        )
        if status is None:
            raise failure(
                f"gave no answer in {timeout:g} s", "Use smaller blocks, or allow it more time."
            )
        if not answer.exists():
            how = signal.Signals(-status).name if status < 0 else f"exit status {status}"
            raise failure(f"crashed ({how}): {_crash_line(output)}", _REPORT)
        if complaint := answer.read_text(encoding="utf-8"):
            if shortage := out_of_memory(complaint, target, location):
                raise shortage
            too_big = re.search(r"RESOURCE_EXHAUSTED|out of memory", complaint, re.IGNORECASE)
            remedy = "Use smaller blocks or fewer stages." if too_big else _REPORT
            raise failure(f"refused the kernel: {summary(complaint)}", remedy)
        return _device_code(Path(folder), platform) if count else None


def summary(message: str) -> str:
    """The first line of a compiler's message, without any IR."""
    line = next((line for line in message.splitlines() if line.strip()), "no reason given")
    line = re.split(r"%\w+ = |\bloc\(", line)[0].strip()
    return line if len(line) <= _LONGEST_COMPLAINT else line[:_LONGEST_COMPLAINT] + "..."


def _crash_line(output: str) -> str:
    fatal = re.search(r"(?m)^(F\d{4} .*|.*(Check failed|LLVM ERROR|Error:).*)$", output)
    return summary(fatal[0] if fatal else "")


def _device_code(dump: Path, platform: str) -> int:
    if platform == "cuda":
        statements = (line.strip() for ptx in dump.glob("*.ptx") for line in ptx.open())
        return sum(";" in line and not line.startswith((".", "//")) for line in statements)
    total = 0
    for report in dump.glob("*schedule-analysis_final_bundles.txt"):
        text = report.read_text(errors="replace")
        bundles = re.search(r"total scheduled bundles:\s*(\d+)", text)
        # The report on the whole program counts the kernel's bundles again.
        if bundles and "tpu_custom_call" in text and "-TLP-" not in report.name:
            total += int(bundles[1])
    return total
