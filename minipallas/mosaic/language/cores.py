"""The TensorCores of one device, as a mesh that a kernel runs on."""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
from jax import lax

from ...core.language.control import when
from ...core.language.sync import semaphore_signal, semaphore_wait
from ..chips import get_tpu_info
from .params import CompilerParams, GridDimensionSemantics


class CoreType(enum.Enum):
    """The kinds of core on a TPU."""

    TC = "tc"
    SC_SCALAR_SUBCORE = "sc_scalar_subcore"
    SC_VECTOR_SUBCORE = "sc_vector_subcore"


@dataclasses.dataclass(frozen=True, kw_only=True)
class TensorCoreMesh:
    """A mesh for `pl.kernel`, with one named axis over the device's cores.

    Attributes:
        axis_name: for `lax.axis_index`.
        num_cores: by default, all that the device has.
    """

    axis_name: Hashable
    num_cores: int = dataclasses.field(default_factory=lambda: get_tpu_info().num_cores)

    core_type = CoreType.TC
    dimension_semantics = (GridDimensionSemantics.PARALLEL,)

    @property
    def shape(self) -> dict[Hashable, int]:
        return {self.axis_name: self.num_cores}

    @property
    def devices(self) -> np.ndarray:
        """The numbers of the mesh's cores."""
        return np.arange(self.num_cores)

    def compiler_params(self, params: CompilerParams | None) -> CompilerParams:
        """The parameters of a call whose grid is this mesh."""
        return (params or CompilerParams()).replace(dimension_semantics=self.dimension_semantics)

    def program(self, body: Callable[..., None], scratch: Any) -> Callable[..., None]:
        """`body` as one program of that call. A TensorCore has its own scratch anyway."""
        return body


def create_tensorcore_mesh(
    axis_name: Hashable, devices: Sequence[Any] | None = None, num_cores: int | None = None
) -> TensorCoreMesh:
    if num_cores is None:
        num_cores = getattr(devices[0], "num_cores", 1) if devices else get_tpu_info().num_cores
    return TensorCoreMesh(axis_name=axis_name, num_cores=num_cores)


def run_on_first_core(core_axis_name: Hashable) -> Callable[[Callable[[], None]], None]:
    """Decorates a function of no arguments, and runs it at once on core 0 alone.

    Args:
        core_axis_name: that of the mesh of cores.
    """
    return when(lax.axis_size(core_axis_name) == 1 or lax.axis_index(core_axis_name) == 0)


def core_barrier(sem: Any, *, core_axis_name: Hashable) -> None:
    """Waits until every core on the axis has reached this line.

    Args:
        sem: a regular semaphore.
        core_axis_name: that of the mesh of cores.
    """
    cores = lax.axis_size(core_axis_name)
    for distance in range(1, cores):
        semaphore_signal(sem, core_index=(lax.axis_index(core_axis_name) + distance) % cores)
    if cores > 1:
        semaphore_wait(sem, cores - 1)
