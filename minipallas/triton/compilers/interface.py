"""What the Triton target asks of a compiler."""

from __future__ import annotations

import abc
import dataclasses
import re
from collections.abc import Sequence
from typing import Any, ClassVar

from ...core.errors import CompilerError, MemoryLimitError
from ...core.location import Location, is_user_file
from ...core.subprocesses import DEFAULT_TIMEOUT, Failures
from ..hardware import Gpu
from ..payload import CustomCall

SHARED_MEMORY = "shared memory for each program"
# Each finds a file, a line and a complaint.
_PARSER_ERROR = re.compile(r'(?m)^loc\(.*?"([^"]+)":(\d+):\d+.*?\): error: (.*)')
_PASS_ERROR = re.compile(r"(?m)(?:^|module: )([^:\n]+):(\d+):\d+: error: (?!Failures have)(.*)")


@dataclasses.dataclass(frozen=True)
class Request:
    """A call to compile, the user's line for errors, and the seconds that the compiler has."""

    call: CustomCall
    gpu: Gpu
    location: Location | None = None
    timeout: float = DEFAULT_TIMEOUT

    @property
    def failures(self) -> Failures:
        return Failures(self.gpu.label, self.location)

    def refused(self, complaint: str) -> CompilerError:
        """The error for a compiler's complaint, which may be one of NVIDIA's assembler."""
        if found := re.search(r"ptxas\S* \S+, line \d+; (?:error|fatal) *: (.*)", complaint):
            remedy = "Correct the kernel's inline assembly. If it has none, report the case."
            return self.failures.other(f"could not assemble the kernel: {found[1]}", remedy)
        if found := _PARSER_ERROR.search(complaint) or _PASS_ERROR.search(complaint):
            is_users = is_user_file(found[1]) and not found[1].endswith(".ttir")
            line = Location(found[1], int(found[2]), "") if is_users else self.location
            return Failures(self.gpu.label, line).refused(found[3])
        return self.failures.refused(complaint)

    def lacks_shared_memory(self, needed: int, available: int) -> MemoryLimitError:
        return MemoryLimitError(
            target=self.gpu.label,
            limit=f"{available} bytes",
            memory=SHARED_MEMORY,
            needed=f"{needed} bytes",
            detail="the compiler's own figure",
            remedy="Use smaller blocks. Most of that memory holds the operands of dots.",
            location=self.location,
        )


@dataclasses.dataclass(frozen=True)
class Compiled:
    """A kernel as its GPU gets it.

    Attributes:
        assembly: PTX, or AMD's assembly. It is empty where XLA drops a call that has no effect.
        threads: how many run each program.
        null_parameters: how many null pointers the kernel takes after the call's buffers.
        code_object: what an AMD GPU loads. For NVIDIA's, XLA assembles the PTX.
        report: what ptxas said of the PTX, if the compiler has shown that.
    """

    assembly: str = dataclasses.field(repr=False)
    threads: int
    shared_bytes: int
    null_parameters: int = 0
    code_object: bytes = dataclasses.field(default=b"", repr=False)
    report: str = dataclasses.field(default="", repr=False)

    @property
    def instructions(self) -> int:
        """The number of instructions in the kernel's assembly."""
        if self.code_object:
            return len(re.findall(r"(?m)^\t[a-z]+_\w+", self.assembly))
        lines = (line.partition("//")[0].strip() for line in self.assembly.splitlines())
        return sum(";" in line and not line.startswith(".") for line in lines)


class Compiler(abc.ABC):
    """A way from Triton IR to a kernel that XLA launches.

    Attributes:
        label: how messages name it.
        call_target: the name of the custom call that it leaves in a program.
        rounds_to_tf32: whether it rounds the operands of a TF32 dot, which the GPU would truncate.
    """

    label: ClassVar[str]
    call_target: ClassVar[str]
    rounds_to_tf32: ClassVar[bool]

    @property
    @abc.abstractmethod
    def takes_one_cache_policy(self) -> bool:
        """Whether the compiler's IR has one attribute for an access's cache hints, not two."""

    @abc.abstractmethod
    def serves(self, gpu: Gpu) -> bool:
        """Whether the compiler can generate code for `gpu`."""

    @abc.abstractmethod
    def is_installed(self, gpu: Gpu) -> bool:
        """Whether `compile` can work for `gpu` on this machine."""

    @abc.abstractmethod
    def missing(self, gpu: Gpu, failures: Failures) -> CompilerError:
        """The error for a compiler that is not installed, which says what to do."""

    @abc.abstractmethod
    def compile(self, request: Request) -> Compiled:
        """Compiles in a subprocess, with no GPU. Whatever goes wrong there is a direct error."""

    @abc.abstractmethod
    def launch(self, request: Request, arrays: Sequence[Any]) -> list[Any]:
        """The results of the call on its GPU, as a JAX function of `arrays`."""
