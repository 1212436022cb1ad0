"""Runs the vendor's compiler for a target, with no chip."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

from ...core.calls.launch import Launch
from ...core.location import Location
from ...core.subprocesses import DEFAULT_TIMEOUT, Failures
from ...lowering.target import Target
from ...lowering.vendor import Job, Toolchain
from .modules import Module


def is_installed(target: Target) -> bool:
    """Whether `target` can be compiled for here. One that is no chip needs nothing."""
    toolchain = target.toolchain()
    return not target.is_chip if toolchain is None else toolchain.is_installed()


def require_installed(target: Target, location: Location | None) -> None:
    """Raises a `CompilerError`, which says what to install, unless `target` can be compiled for."""
    if not is_installed(target):
        raise _toolchain(target, location).missing(Failures(target.label, location))


def _toolchain(target: Target, location: Location | None) -> Toolchain:
    if (toolchain := target.toolchain()) is None:
        failures = Failures(target.label, location)
        raise failures.other("is not known to its backend", "Do not ask to compile for it.")
    return toolchain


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

    With `count`, returns the kernel's number of instructions.
    """
    require_installed(target, location)
    return _toolchain(target, location).compile(Job(module, mesh, timeout, location), count)


def compiled_figures(launch: Launch, target: Target, least: int, timeout: float) -> dict[str, int]:
    """What only the compiler knows of a kernel whose buffers take `least` bytes."""

    def job_of(launch: Launch) -> Job:
        return Job(Module.of(launch, target), launch.mesh, timeout, launch.location)

    require_installed(target, launch.location)
    return _toolchain(target, launch.location).figures(launch, job_of, least)
