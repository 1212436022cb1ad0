"""The official `triton` package. It compiles a kernel while JAX lowers the program."""

from __future__ import annotations

import functools
import importlib.metadata
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax

from ...core.errors import CompilerError, MemoryLimitError
from ...core.subprocesses import Failures
from ..capabilities import OLDEST
from ..hardware import Gpu
from ..language.gpus import amd_architecture
from . import cache, launcher
from .interface import Compiled, Compiler, Request
from .server import Server

_OLDEST_VERSION = (3, 6)
_SCRIPT = Path(__file__).with_name("package_server.py")
# XLA assembles the PTX with the user's own CUDA, which may be older than the package's. So each GPU
# gets the oldest version of PTX that has all its instructions: 8.4 is that of CUDA 12.4.
_PTX_BEFORE_BLACKWELL = 84
_PTX_BY_CAPABILITY = {100: 87, 103: 88, 110: 90, 120: 87, 121: 88}
_TENSOR_MEMORY_COLUMNS = 512
# The variables that switch Triton's passes and options. They are meant for its own language.
_SWITCH = re.compile(r"(TRITON|MLIR|LLVM|AMDGCN|NVPTX|PTXAS|DISABLE)_\w+|USE_IR_LOC")


def _tool_paths() -> dict[str, str]:
    """The variables that tell the package where its tools and libraries are."""
    return {x: path for x, path in os.environ.items() if re.fullmatch(r"TRITON_\w+_PATH", x)}


def _environment() -> dict[str, str | None]:
    switches = dict.fromkeys(filter(_SWITCH.fullmatch, os.environ))
    return {**switches, **_tool_paths(), "TRITON_DUMP_PTXAS_LOG": "1", "PYTHONUNBUFFERED": "1"}


SERVER = Server([str(_SCRIPT)], _environment)


@functools.cache
def installed_version() -> str | None:
    """The package's version, found without an import, which would bring a second LLVM."""
    try:
        return importlib.metadata.version("triton")
    except importlib.metadata.PackageNotFoundError:
        return None


def _is_at_least(wanted: tuple[int, int]) -> bool:
    return tuple(map(int, re.findall(r"\d+", installed_version() or "")[:2])) >= wanted


class TritonPackage(Compiler):
    label = "the triton package"
    call_target = launcher.CALL_TARGET
    rounds_to_tf32 = False

    @property
    def takes_one_cache_policy(self) -> bool:
        return _is_at_least((3, 9))

    def serves(self, gpu: Gpu) -> bool:
        return gpu.is_rocm or gpu.capability >= OLDEST

    def is_installed(self, gpu: Gpu) -> bool:
        return _is_at_least(_OLDEST_VERSION)

    def missing(self, gpu: Gpu, failures: Failures) -> CompilerError:
        if (version := installed_version()) is None:
            return failures.missing("triton", "is the triton package, which is not installed")
        oldest = ".".join(map(str, _OLDEST_VERSION))
        return failures.missing("triton", f"is triton {version}, and must be at least {oldest}")

    def compile(self, request: Request) -> Compiled:
        """Takes fewer stages than were asked for, if their buffers do not fit in shared memory."""
        if not self.is_installed(request.gpu):
            raise self.missing(request.gpu, request.failures)
        stages, room = request.call.payload.num_stages, request.gpu.shared_memory
        answer = _answer(request, stages)
        while answer["shared"] > room:
            if stages <= 1:
                raise request.lacks_shared_memory(answer["shared"], room)
            needed_before, stages = answer["shared"], stages - 1
            answer = _answer(request, stages)
            if answer["shared"] == needed_before:  # Only an end to pipelining can help now.
                stages, answer = 1, _answer(request, 1)
        if answer["tensor_memory"] > _TENSOR_MEMORY_COLUMNS:
            raise _lacks_tensor_memory(request, answer["tensor_memory"])
        return Compiled(
            answer["assembly"],
            answer["threads"],
            answer["shared"],
            launcher.NULL_PARAMETERS,
            bytes.fromhex(answer["code_object"]),
            answer["output"],
        )

    def launch(self, request: Request, arrays: Sequence[Any]) -> list[Any]:
        if request.gpu.is_rocm and jax.__version_info__ < launcher.FIRST_JAX_WITH_CODE_OBJECTS:
            raise request.failures.other(
                "makes a code object, which the launcher of this JAX cannot take",
                "Use jax 0.11.2 or later, or set MINIPALLAS_GPU_COMPILER=xla.",
            )
        return launcher.bind(request.call, self.compile(request), request.gpu, arrays)


def _answer(request: Request, stages: int) -> dict[str, Any]:
    """What `package_server.compile_kernel` returns, from the cache on disk if it is there."""
    gpu, payload = request.gpu, request.call.payload
    question = {
        "text": payload.text,
        "architecture": _amd_architecture(request) if gpu.is_rocm else gpu.capability,
        "num_warps": payload.num_warps,
        "num_stages": stages,
        "ptx_version": _ptx_version(gpu),
        "most_shared": gpu.shared_memory,
        "most_tensor_memory": _TENSOR_MEMORY_COLUMNS,
    }
    key = [question, installed_version(), _tool_paths(), _script_text()]
    if (answer := cache.read(key)) is None:
        answer, output = SERVER.ask(question, request.failures, request.timeout)
        if isinstance(answer, str):
            # Triton's exceptions seldom give a reason. It prints that, often with the line.
            raise request.refused(output if ": error: " in output else answer)
        answer["output"] = output
        cache.write(key, answer)
    return answer


def _ptx_version(gpu: Gpu) -> int | None:
    """The version of PTX to ask for. None leaves the choice to the package."""
    if gpu.is_rocm:
        return None
    return _PTX_BEFORE_BLACKWELL if gpu.capability < 100 else _PTX_BY_CAPABILITY.get(gpu.capability)


@functools.cache
def _script_text() -> str:
    """The server's source, which is in the cache's key as it sets the compiler's options."""
    return _SCRIPT.read_text("utf-8")


def _amd_architecture(request: Request) -> str:
    architecture = amd_architecture()
    if not architecture.startswith("gfx9"):
        raise request.failures.other(
            f"makes warps of 32 threads for {architecture}, and jaxlib launches warps of 64",
            "Use an Instinct GPU. Or use jax 0.12.1 or older, with MINIPALLAS_GPU_COMPILER=xla.",
        )
    return architecture


def _lacks_tensor_memory(request: Request, columns: int) -> MemoryLimitError:
    return MemoryLimitError(
        target=request.gpu.label,
        limit=f"{_TENSOR_MEMORY_COLUMNS} columns",
        memory="tensor memory",
        needed=f"{columns} columns",
        detail="the compiler's own figure",
        remedy="Use smaller blocks. That memory holds the results of dots.",
        location=request.location,
    )
