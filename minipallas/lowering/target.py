"""What the engine needs to know about a target."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, ClassVar, Protocol

import jax
import numpy as np

from ..core.calls.launch import Launch
from ..core.errors import ArgumentError, MinipallasError
from .ir import Kernel
from .matrix import CapabilityMatrix
from .stages import Attempt, Legalise, Stage
from .vendor import DeviceModel, PeakRates, Toolchain


class StageRunner(Protocol):
    def run_stages(self, stages: Iterable[Stage], kernel: Kernel) -> Kernel: ...

    def attempt(self, stages: Iterable[Stage], kernel: Kernel) -> Attempt: ...

    def accept(self, attempt: Attempt) -> Kernel: ...


@dataclasses.dataclass(frozen=True, eq=False)
class Target:
    """One chip, as a backend sees it. Each backend has a subclass.

    Attributes:
        name: the backend, and the key of its rules.
        label: how errors name the chip, such as "TPU v5e".
        is_chip: whether a kernel becomes a module for a vendor's compiler.
        is_plain_jax: whether it becomes plain JAX, which has array constants and every parameter.
        gathers: whether it gathers a sharded operand where it must, or refuses the call.
        exports_symbolic_shapes: whether its code for a kernel serves arrays of any size.
        moves_blocks: whether it copies whole blocks in and out, one step after another. If not, its
            programs run side by side, and each access goes to the array itself.
    """

    name: str
    label: str
    matrix: CapabilityMatrix
    is_chip: ClassVar[bool] = True
    is_plain_jax: ClassVar[bool] = False
    gathers: ClassVar[bool] = True
    exports_symbolic_shapes: ClassVar[bool] = True
    moves_blocks: ClassVar[bool] = True
    memories: ClassVar[tuple[str, ...]] = ()

    @property
    def chip(self) -> Hashable:
        """What tells this target from its backend's others. A derived target has the same."""
        return None

    @property
    def platform(self) -> str | None:
        """JAX's name for the platform that runs this target. None stands for the host's."""
        return None

    def device(self) -> jax.sharding.AbstractDevice | None:
        """JAX's description of its chip, which code sees while a tool traces it for this target."""
        return None

    def device_model(self) -> DeviceModel | None:
        """The attributes that JAX's devices show under `as_chip`. None leaves them the host's."""
        if (device := self.device()) is None:
            return None
        platform, cores = str(device.platform), device.num_cores or 1
        return DeviceModel(platform, platform, device.device_kind, cores, cores, core_on_chip=0)

    def toolchain(self) -> Toolchain | None:
        """The vendor's compiler, if one can run with no chip."""
        return None

    def rates(self, kernel: Kernel) -> PeakRates | None:
        """The peak rates that `kernel` can reach. With None, `profile` estimates no time."""
        return None

    def with_memory(self, **sizes: int) -> Target:
        """A copy whose memories have these bytes.

        Args:
            sizes: `vmem`, `smem` and `hbm` for a TPU, and `shared` for a GPU.
        """
        for name, size in sizes.items():
            if name not in self.memories or not isinstance(size, int) or size <= 0:
                raise ArgumentError(
                    function="with_memory",
                    argument=name,
                    problem=f"is {size!r}",
                    remedy=f"Give bytes for the memories of {self.label}: "
                    f"{', '.join(self.memories) or 'it has none'}.",
                )
        return self._resized(sizes) if sizes else self

    def _resized(self, sizes: Mapping[str, int]) -> Target:
        raise NotImplementedError

    def with_matrix(self, matrix: CapabilityMatrix) -> Target:
        """A copy with another capability matrix.

        Args:
            matrix: its own `matrix`, after `adding` or `removing`.
        """
        return dataclasses.replace(self, matrix=matrix)

    def dtype_remedy(self, dtype: np.dtype) -> str:
        """What to do about a value of `dtype`, which the matrix does not hold."""
        return "Convert it to a dtype that `minipallas matrix` lists."

    def for_launch(self, launch: Launch) -> Target:
        """The target that `launch` really gets when it is run here, given its interpret mode."""
        return self

    def portable(self) -> Target:
        """This target, held to code that XLA can store, partition and run on any platform."""
        return self

    def for_export(self) -> Target:
        """This target, held to code that `jax.export` takes."""
        return self.portable()

    def for_reading(self) -> Target:
        """This target, held to a lowered call that carries the kernel's IR for a tool to read."""
        return self

    def for_kernel(self, launch: Launch, kernel: Kernel) -> Target:
        """The target to try first, once the shared stages have shown what the kernel does."""
        return self

    def after_refusal(self, problem: MinipallasError) -> Target | None:
        """The target that takes over a kernel which this one refuses, if any does."""
        return None

    def better_remedy(self, problem: MinipallasError, kernel: Kernel) -> str | None:
        """A remedy for `problem` that takes the whole imported kernel to find, if there is one."""
        return None

    def takes(self, compiler_params: Any) -> bool:
        return compiler_params is None or not self.is_chip or compiler_params.backend == self.name

    def stages(self, kernel: Kernel) -> Iterable[Stage]:
        """The checks and passes that `kernel` goes through, in order."""
        return [Legalise()]

    def prepare(self, kernel: Kernel, pipeline: StageRunner) -> Kernel:
        """Makes every support decision, and returns a kernel of native ops. Builds no MLIR."""
        return pipeline.run_stages(self.stages(kernel), kernel)

    def schedule(self, kernel: Kernel) -> str | None:
        """What `check` should say about how the grid of a prepared kernel runs."""
        return None

    def warning(self, kernel: Kernel) -> str | None:
        """Why a prepared kernel, although right, will be slow or may stop. `check` shows it."""
        return None

    def fast_memory(self, kernel: Kernel) -> tuple[str, int, int] | None:
        """The chip's own memory: its name, the least that a prepared kernel needs, and its size."""
        return None

    @property
    def path(self) -> str | None:
        """What `check` should say about how kernels get to the chip, if there are several ways."""
        return None

    def emit(self, kernel: Kernel) -> str:
        """The text of the module for a prepared kernel."""
        raise NotImplementedError

    def launch(self, kernel: Kernel, arrays: Sequence[Any], simulate: bool) -> Sequence[Any]:
        """The results of a prepared kernel, as a JAX function of the call's arrays."""
        raise NotImplementedError
