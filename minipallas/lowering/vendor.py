"""What a backend tells the tools of its vendor's compiler, devices and datasheet."""

from __future__ import annotations

import abc
import dataclasses
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, Protocol

from ..core.calls.launch import Launch
from ..core.errors import CompilerError
from ..core.location import Location
from ..core.subprocesses import Failures


@dataclasses.dataclass(frozen=True)
class PeakRates:
    """The model of a chip with which `profile` estimates times.

    Attributes:
        matrix: FLOP/s, by the name of the operands' dtype. Any other goes as bfloat16.
        vector: elementwise ops a second.
        bandwidth: that of HBM, in bytes a second.
        tile: the rows and columns to which a matrix unit pads a product. None is powers of 2.
        exact_slowdown: how much longer a float32 product takes at the highest precision.
        step_seconds, launch_seconds: the fixed cost of a step of the grid, and of a call.
        programs: how many run at once.
        op_costs: how many elementwise ops one of this name is worth, if not one. A name that ends
            in " of integers" stands for the op on those.
        register: the rows and columns to which a vector unit pads a 32-bit array.
        dma_seconds: how much longer a DMA takes than its bytes do.
        link_bandwidth: the bytes a second that go to another chip, if that is known.
    """

    matrix: Mapping[str, float]
    vector: float
    bandwidth: float
    tile: tuple[int, int] | None = None
    exact_slowdown: float = 1
    step_seconds: float = 0
    launch_seconds: float = 0
    programs: int = 1
    op_costs: Mapping[str, float] = dataclasses.field(default_factory=dict)
    register: tuple[int, int] = (1, 1)
    dma_seconds: float = 0
    link_bandwidth: float | None = None


@dataclasses.dataclass(frozen=True)
class DeviceModel:
    """The attributes of a chip's `jax.Device`, for `as_chip`. None stands for one that it lacks.

    Attributes:
        backend: the name that `jax.devices` takes for it, beside its platform.
        has_coords: whether the device gives its place among the chips.
    """

    platform: str
    backend: str
    device_kind: str
    core_count: int
    num_cores: int | None = None
    core_on_chip: int | None = None
    compute_capability: str | None = None
    has_coords: bool = False


class LoweredCall(Protocol):
    """The custom call of one kernel, read back from a lowered module."""

    def op_names(self) -> list[str]:
        """The name of each op in the kernel's own MLIR."""

    def simulator(self, results: Sequence[Any], compiled_for: Any) -> Callable[..., list[Any]]:
        """A function that runs the kernel on NumPy arrays, and gives arrays of the types `results`.

        If `compiled_for` is a target whose compiled code can be simulated, that code is run.
        """


class LoweredModule(Protocol):
    """A StableHLO module that calls kernels. It can be pickled, and called inside `jit`."""

    @property
    def text(self) -> str: ...

    @property
    def arguments(self) -> list[Any]: ...

    @property
    def needs_x64(self) -> bool: ...

    def call(self, *arrays: Any) -> list[Any]: ...


@dataclasses.dataclass(frozen=True)
class Job:
    """A module to compile, for the devices of `mesh`. Errors point at `location`."""

    module: LoweredModule
    mesh: Sequence[tuple[Hashable, int]]
    timeout: float
    location: Location | None


class Toolchain(abc.ABC):
    """The vendor's compiler for one target. It runs with no chip."""

    @property
    def counted(self) -> str:
        """The name of what `compile` counts."""
        return "instructions"

    @abc.abstractmethod
    def is_installed(self) -> bool:
        """Whether the compiler can run on this machine."""

    @abc.abstractmethod
    def missing(self, failures: Failures) -> CompilerError:
        """The error that says what to install."""

    @abc.abstractmethod
    def compile(self, job: Job, count: bool) -> int | None:
        """Raises a `CompilerError` or a `MemoryLimitError` unless the module compiles.

        With `count`, it returns the number of instructions in the compiled kernels.
        """

    def figures(
        self, launch: Launch, job_of: Callable[[Launch], Job], least: int
    ) -> dict[str, int]:
        """What only the compiler knows of a kernel whose buffers take `least` bytes."""
        return {"instructions": self.compile(job_of(launch), count=True) or 0}
