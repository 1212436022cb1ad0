"""The figures of a kernel that only the vendor's compiler knows."""

from __future__ import annotations

import dataclasses
import importlib.metadata
import re
import subprocess
import tempfile
from pathlib import Path

from ...core.errors import MemoryLimitError
from ...core.launch import Launch
from ...core.subprocesses import Failures
from ...lowering.target import Target
from ...mosaic.language.params import CompilerParams
from ..compilers import compile_module
from ..modules import Module
from ..out_of_memory import bytes_needed


def compiled_figures(launch: Launch, target: Target, least: int, timeout: float) -> dict[str, int]:
    """`least` is the VMEM that its buffers take."""

    def compile_it(launch: Launch, keep: Path | None = None) -> int:
        module, where = Module.of(launch, target), launch.location
        options = {"mesh": launch.mesh, "timeout": timeout, "location": where, "keep_ptx": keep}
        return compile_module(module, target, count=True, **options) or 0  # type: ignore[arg-type]

    if target.name == "triton":
        with tempfile.TemporaryDirectory() as folder:
            ptx = Path(folder, "kernel.ptx")
            count = compile_it(launch, ptx)
            return {"instructions": count, **_registers(ptx, launch, target, timeout)}
    figures = {"bundles": compile_it(launch), "vmem_bytes": least}
    # libtpu says how much a kernel needs only when that is more than it may have.
    tight = (launch.compiler_params or CompilerParams()).replace(vmem_limit_bytes=least)
    try:
        compile_it(dataclasses.replace(launch, compiler_params=tight))
    except MemoryLimitError as refusal:
        figures["vmem_bytes"] = bytes_needed(refusal)
    return figures


def _registers(ptx: Path, launch: Launch, target: Target, timeout: float) -> dict[str, int]:
    """For each thread, as the assembler that comes with XLA's CUDA plugin allots them."""
    installed = (x for x in importlib.metadata.distributions() if "nvcc" in x.name)
    files = (file.locate() for package in installed for file in package.files or ())
    assembler = next((file for file in files if Path(str(file)).name == "ptxas"), None)
    chip = re.search(r"^\.target (\w+)", ptx.read_text("utf-8"), re.MULTILINE)
    if assembler is None or chip is None:
        return {}
    command = [str(assembler), "-v", f"-arch={chip[1]}", str(ptx), "-o", f"{ptx}.cubin"]
    try:
        report = subprocess.run(command, capture_output=True, text=True, timeout=timeout).stderr
    except subprocess.TimeoutExpired:
        raise Failures(target.label, launch.location).silent(
            timeout, "Allow it more time."
        ) from None
    patterns = {"registers": r"Used (\d+) registers", "spilled_bytes": r"(\d+) bytes spill stores"}
    found = {name: re.findall(pattern, report) for name, pattern in patterns.items()}
    return {name: max(map(int, numbers)) for name, numbers in found.items() if numbers}
