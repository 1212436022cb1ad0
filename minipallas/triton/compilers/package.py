"""The official `triton` package. It compiles a kernel while JAX lowers the program."""

from __future__ import annotations

import functools
import importlib.metadata
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ...core.errors import CompilerError, MemoryLimitError
from ...core.location import Location, is_user_file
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
_PTX_VERSIONS = {**dict.fromkeys(range(100), 84), 100: 87, 103: 88, 110: 90, 120: 87, 121: 88}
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
    """This process never imports the package, which brings an LLVM of its own."""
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
        stages, room, before = request.call.payload.num_stages, request.gpu.shared_memory, None
        while (needed := (answer := _answer(request, stages))["shared"]) > room:
            if stages <= 1:
                raise request.lacks_shared_memory(needed, room)
            stages, before = 1 if needed == before else stages - 1, needed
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
        return launcher.bind(request.call, self.compile(request), request.gpu, arrays)


def _answer(request: Request, stages: int) -> dict[str, Any]:
    """What `package_server.compile_kernel` returns, from the cache on disk if it is there."""
    gpu, payload = request.gpu, request.call.payload
    question = {
        "text": payload.text,
        "architecture": _amd_architecture(request) if gpu.is_rocm else gpu.capability,
        "num_warps": payload.num_warps,
        "num_stages": stages,
        "ptx_version": _PTX_VERSIONS.get(gpu.capability),
        "most_shared": gpu.shared_memory,
        "most_tensor_memory": _TENSOR_MEMORY_COLUMNS,
    }
    key = [question, installed_version(), _tool_paths(), _script_text()]
    if (answer := cache.read(key)) is None:
        answer, output = SERVER.ask(question, request.failures, request.timeout)
        if isinstance(answer, str):
            raise _refusal(request, answer, output)
        cache.write(key, answer := {**answer, "output": output})
    return answer


@functools.cache
def _script_text() -> str:
    """It is part of the cache's key, because it sets the compiler's options."""
    return _SCRIPT.read_text("utf-8")


def _amd_architecture(request: Request) -> str:
    architecture = amd_architecture()
    if not architecture.startswith("gfx9"):
        raise request.failures.other(
            f"makes warps of 32 threads for {architecture}, and jaxlib launches warps of 64",
            "Use an Instinct GPU. Or use jax 0.12.1 or older, with MINIPALLAS_GPU_COMPILER=xla.",
        )
    return architecture


def _refusal(request: Request, exception: str, output: str) -> CompilerError:
    """Triton's exceptions seldom give a reason. It prints that, often with the line at fault."""
    if found := re.search(r"(?m)^(.+):(\d+):\d+: error: (?!Failures have been)(.*)", output):
        is_users = is_user_file(found[1]) and not found[1].endswith(".ttir")
        line = Location(found[1], int(found[2]), "") if is_users else request.location
        return Failures(request.gpu.label, line).refused(found[3])
    return request.refused(exception)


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
