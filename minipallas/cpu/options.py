"""What each interpret mode asks of the CPU target."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np

from ..core.settings import InterpretParams, Mode
from ..lowering import undefined
from ..lowering.ir import Kernel, Value

# The memory space of the state that passes add.
ZEROED = "zeroed"


@dataclasses.dataclass(frozen=True)
class Options:
    """`checked` turns on the checks that no `InterpretParams` option governs."""

    checked: bool = False
    check_reads: bool = False
    check_races: bool = False
    check_copies: bool = False
    check_unwritten: bool = False
    races_only_warn: bool = False
    fresh_memory: str = "least"
    seed: int | None = None
    recorder: Callable[..., Any] | None = None
    cores: int = 1

    @classmethod
    def of(cls, mode: Mode) -> Options:
        if not isinstance(mode, InterpretParams):
            on = mode == "checked"
            return cls(on, check_reads=on, check_races=on, check_copies=on, check_unwritten=on)
        return cls(
            checked=True,
            check_reads=mode.out_of_bounds_reads == "raise",
            check_races=mode.detect_races,
            check_copies=mode.detect_races or mode.dma_execution_mode == "on_wait",
            races_only_warn=mode.on_race == "warn",
            fresh_memory="zero" if mode.uninitialized_memory == "zero" else "greatest",
            seed=mode.random_seed,
            recorder=mode.grid_point_recorder,
            cores=mode.num_cores_or_threads,
        )

    def filler(self, ref: Value) -> Any:
        """What a ref's padding and unwritten memory hold."""
        dtype = ref.dtype
        if self.fresh_memory == "zero" or ref.space in ("semaphore", ZEROED):
            return np.zeros((), dtype)
        if self.fresh_memory == "greatest" and not jnp.issubdtype(dtype, jnp.inexact):
            return np.array(dtype == np.bool_ or jnp.iinfo(dtype).max, dtype)
        return undefined.filler(dtype)


def parallel_axes(kernel: Kernel) -> list[int]:
    """The grid axes whose programs the kernel's chip may run at the same time."""
    params = kernel.compiler_params
    if params is not None and params.backend == "triton":
        return list(range(len(kernel.grid)))
    batched = [position for position, axis in enumerate(kernel.grid) if axis.batched]
    semantics = getattr(params, "dimension_semantics", None) or ()
    declared = [str(getattr(kind, "value", kind)).endswith("parallel") for kind in semantics]
    return batched + [len(batched) + axis for axis, parallel in enumerate(declared) if parallel]
