"""Runs libtpu or XLA's CUDA plugin with no chip, in a subprocess that may crash or hang."""

from __future__ import annotations

import dataclasses
import pickle
import re
import shutil
import subprocess
import tempfile
from collections.abc import Hashable, Mapping, Sequence
from pathlib import Path
from typing import Any

from ..core.location import Location
from ..core.subprocesses import DEFAULT_TIMEOUT, Failures, has_compiler, start_python, stop
from ..lowering.target import Target
from .modules import Module
from .out_of_memory import out_of_memory
from .targets import platform_of


@dataclasses.dataclass(frozen=True)
class Job:
    """`chip` is a TPU's name or a GPU's compute capability."""

    module: Module
    platform: str
    chip: Any
    mesh: Sequence[tuple[Hashable, int]] = ()
    dump: str | None = None


def is_installed(target: Target) -> bool:
    return has_compiler(platform_of(target))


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


def compile_module(
    module: Module,
    target: Target,
    *,
    mesh: Sequence[tuple[Hashable, int]] = (),
    timeout: float = DEFAULT_TIMEOUT,
    count: bool = False,
    keep_ptx: Path | None = None,
    location: Location | None = None,
) -> int | None:
    """Raises a `CompilerError` or a `MemoryLimitError` unless the module compiles.

    With `count`, returns the kernel's number of TPU bundles or PTX instructions. Then the PTX
    can be kept in a file.
    """
    failures, platform = Failures(target.label, location), platform_of(target)
    if platform == "rocm":
        raise failures.other("cannot run without the GPU", "Check for ROCm without compiling.")
    if not is_installed(target):
        raise failures.missing()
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
            raise failures.silent(timeout, "Use smaller blocks, or allow it more time.")
        if not answer.exists():
            raise failures.crashed(status, output)
        if complaint := answer.read_text(encoding="utf-8"):
            raise out_of_memory(complaint, target, location) or failures.refused(complaint)
        if keep_ptx is not None:
            shutil.copy(
                max(Path(folder).glob("*.ptx"), key=lambda ptx: ptx.stat().st_size), keep_ptx
            )
        return _device_code(Path(folder), platform) if count else None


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
