"""The chosen GPU compiler as the tools see it, and the figures that only it knows."""

from __future__ import annotations

import dataclasses
import importlib.metadata
import re
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path

from ...core.calls.launch import Launch
from ...core.errors import CompilerError
from ...core.subprocesses import Failures
from ...lowering.vendor import Job, Toolchain
from ..hardware import Gpu
from . import Compiled, Request, compiler_for
from .xla import calls_in

_PTXAS_FIGURES = {
    "registers": r"Used (\d+) registers",
    "spilled_bytes": r"(\d+) bytes spill stores",
}
_AMD_FIGURES = {"registers": r"\.vgpr_count: +(\d+)", "spilled_bytes": r"; ScratchSize: (\d+)"}


@dataclasses.dataclass(frozen=True)
class GpuToolchain(Toolchain):
    gpu: Gpu

    @property
    def counted(self) -> str:
        return "AMD instructions" if self.gpu.is_rocm else "PTX instructions"

    def is_installed(self) -> bool:
        return compiler_for(self.gpu).is_installed(self.gpu)

    def missing(self, failures: Failures) -> CompilerError:
        return compiler_for(self.gpu).missing(self.gpu, failures)

    def kernels(self, job: Job) -> list[Compiled]:
        """Compiles each kernel that the module calls."""
        requests = (
            Request(x, self.gpu, job.location, job.timeout) for x in calls_in(job.module.text)
        )
        return list(map(compiler_for(self.gpu).compile, requests))

    def compile(self, job: Job, count: bool) -> int | None:
        kernels = self.kernels(job)
        return sum(kernel.instructions for kernel in kernels) if count else None

    def figures(
        self, launch: Launch, job_of: Callable[[Launch], Job], least: int
    ) -> dict[str, int]:
        """Registers and spills are those of one thread."""
        job, is_rocm = job_of(launch), self.gpu.is_rocm
        kernels, failures = self.kernels(job), Failures(self.gpu.label, job.location)
        figures = {"instructions": sum(kernel.instructions for kernel in kernels)}
        reports = "".join(
            x.assembly if is_rocm else x.report or _assemble(x, failures, job.timeout)
            for x in kernels
        )
        for name, pattern in (_AMD_FIGURES if is_rocm else _PTXAS_FIGURES).items():
            if numbers := re.findall(pattern, reports):
                figures[name] = max(map(int, numbers))
        return figures


def _assemble(kernel: Compiled, failures: Failures, timeout: float) -> str:
    """The report of the assembler that comes with XLA's CUDA plugin. XLA itself shows none."""
    installed = (x for x in importlib.metadata.distributions() if "nvcc" in x.name)
    files = (file.locate() for package in installed for file in package.files or ())
    assembler = next((file for file in files if Path(str(file)).name == "ptxas"), None)
    chip = re.search(r"^\.target (\w+)", kernel.assembly, re.MULTILINE)
    if assembler is None or chip is None:
        return ""
    with tempfile.TemporaryDirectory() as folder:
        (ptx := Path(folder, "kernel.ptx")).write_text(kernel.assembly, "utf-8")
        command = [str(assembler), "-v", f"-arch={chip[1]}", str(ptx), "-o", f"{ptx}.cubin"]
        try:
            return subprocess.run(command, capture_output=True, text=True, timeout=timeout).stderr
        except subprocess.TimeoutExpired:
            raise failures.silent(timeout, "Allow it more time.") from None
