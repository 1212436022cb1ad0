"""The figures of a kernel that only the vendor's compiler knows."""

from __future__ import annotations

import dataclasses
import importlib.metadata
import re
import subprocess
import tempfile
from pathlib import Path
from typing import Any

from ...core.errors import MemoryLimitError
from ...core.launch import Launch
from ...core.subprocesses import Failures
from ...lowering.target import Target
from ...mosaic.language.params import CompilerParams
from ...triton.compilers import Compiled
from ...triton.hardware import Gpu
from ..compilers import compile_for_gpu, compile_module
from ..modules import Module
from ..out_of_memory import bytes_needed

_PTXAS_FIGURES = {
    "registers": r"Used (\d+) registers",
    "spilled_bytes": r"(\d+) bytes spill stores",
}
_AMD_FIGURES = {"registers": r"\.vgpr_count: +(\d+)", "spilled_bytes": r"; ScratchSize: (\d+)"}


def compiled_figures(launch: Launch, target: Target, least: int, timeout: float) -> dict[str, int]:
    """`least` is the VMEM that its buffers take."""

    def compile_it(launch: Launch) -> int:
        options: Any = {"mesh": launch.mesh, "timeout": timeout, "location": launch.location}
        return compile_module(Module.of(launch, target), target, count=True, **options) or 0

    if isinstance(target, Gpu):
        return _gpu_figures(launch, target, timeout)
    figures = {"bundles": compile_it(launch), "vmem_bytes": least}
    # libtpu says how much a kernel needs only when that is more than it may have.
    tight = (launch.compiler_params or CompilerParams()).replace(vmem_limit_bytes=least)
    try:
        compile_it(dataclasses.replace(launch, compiler_params=tight))
    except MemoryLimitError as refusal:
        figures["vmem_bytes"] = bytes_needed(refusal)
    return figures


def _gpu_figures(launch: Launch, gpu: Gpu, timeout: float) -> dict[str, int]:
    """Registers and spills are those of one thread."""
    kernels = compile_for_gpu(Module.of(launch, gpu), gpu, launch.location, timeout)
    figures = {"instructions": sum(kernel.instructions for kernel in kernels)}
    failures = Failures(gpu.label, launch.location)
    reports = "".join(
        kernel.assembly if gpu.is_rocm else kernel.report or _assemble(kernel, failures, timeout)
        for kernel in kernels
    )
    for name, pattern in (_AMD_FIGURES if gpu.is_rocm else _PTXAS_FIGURES).items():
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
