"""Runs a vendor's compiler with no chip, in a subprocess that may crash or hang."""

from __future__ import annotations

import dataclasses
import pickle
import re
import subprocess
import tempfile
from collections.abc import Hashable, Mapping, Sequence
from pathlib import Path

from ..core.location import Location
from ..core.subprocesses import DEFAULT_TIMEOUT, Failures, has_compiler, start_python, stop
from ..lowering.target import Target
from ..mosaic.hardware import Tpu
from ..triton.compilers import Compiled, Request, compiler_for
from ..triton.hardware import Gpu
from .modules import Module
from .out_of_memory import out_of_memory
from .targets import platform_of


@dataclasses.dataclass(frozen=True)
class Job:
    """`chip` is a TPU's name, or None for the CPU."""

    module: Module
    chip: str | None
    mesh: Sequence[tuple[Hashable, int]] = ()


def is_installed(target: Target) -> bool:
    if isinstance(target, Gpu):
        return compiler_for(target).is_installed(target)
    return has_compiler(platform_of(target))


def require_installed(target: Target, location: Location | None) -> None:
    """Raises a `CompilerError`, which says what to install, unless `target` can be compiled for."""
    if not is_installed(target):
        failures = Failures(target.label, location)
        if isinstance(target, Gpu):
            raise compiler_for(target).missing(target, failures)
        raise failures.missing("tpu-compiler")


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
    location: Location | None = None,
) -> int | None:
    """Raises a `CompilerError` or a `MemoryLimitError` unless the module compiles.

    With `count`, returns the kernel's number of TPU bundles or GPU instructions.
    """
    if isinstance(target, Gpu):
        kernels = compile_for_gpu(module, target, location, timeout)
        return sum(kernel.instructions for kernel in kernels) if count else None
    require_installed(target, location)
    failures = Failures(target.label, location)
    chip = str(target.info.chip_version) if isinstance(target, Tpu) else None
    with tempfile.TemporaryDirectory() as folder:
        job, answer = Path(folder, "job"), Path(folder, "answer")
        job.write_bytes(pickle.dumps(Job(module, chip, mesh)))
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
        return _bundles(Path(folder)) if count else None


def compile_for_gpu(
    module: Module, gpu: Gpu, location: Location | None, timeout: float
) -> list[Compiled]:
    """Each kernel that the module calls."""
    compiler = compiler_for(gpu)
    return [compiler.compile(Request(call, gpu, location, timeout)) for call in module.gpu_calls()]


def _bundles(dump: Path) -> int:
    total = 0
    for report in dump.glob("*schedule-analysis_final_bundles.txt"):
        text = report.read_text(errors="replace")
        bundles = re.search(r"total scheduled bundles:\s*(\d+)", text)
        # The report on the whole program counts the kernel's bundles again.
        if bundles and "tpu_custom_call" in text and "-TLP-" not in report.name:
            total += int(bundles[1])
    return total
