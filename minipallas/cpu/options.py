"""What each interpret mode asks of the CPU target, and the switch that forces one of its paths."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from ..core.calls.searches import Search
from ..core.language.helpers import align_to
from ..core.settings import InterpretParams, Mode, choice_in_environment, parse_choice
from ..lowering import undefined
from ..lowering.ir import Value

# The memory space of the state that passes add.
ZEROED = "zeroed"
_TILE = (8, 128)
# The spaces that all of a device's cores share, and reach only by DMA.
FAR_SPACES = ("any", "hbm", "host")

# How the CPU runs a kernel. With None, it takes whichever should be faster.
CpuPath = Literal["native", "xla"] | None
_PATHS = ("native", "xla")
# This is part of jit's cache key, so a function compiled for another path is traced again.
_forced_path = jax.make_user_context(None)


def cpu_path() -> CpuPath:
    """The path that `force_cpu_path` has chosen, or else the environment."""
    return _forced_path.value or choice_in_environment("MINIPALLAS_CPU_PATH", _PATHS)


def force_cpu_path(path: CpuPath) -> contextlib.AbstractContextManager[None]:
    """Sends every kernel that runs on the CPU in this block down one path, "native" or "xla".

    What native code does not cover still goes through XLA, with a `RuntimeWarning` if "native"
    was asked for. None lifts an enclosing choice.

    Args:
        path: "native", "xla" or None.
    """
    return _forced_path(parse_choice(path, _PATHS, "force_cpu_path", "path"))


@dataclasses.dataclass(frozen=True)
class Options:
    """The checks to add, and how closely to act as a TPU.

    `checked` turns on the checks that no `InterpretParams` option governs. With `as_tpu`, a fixed
    number of `cores` share the grid, and a TPU's limits on memory hold. `stuck_waits`
    says how a wait that can never end is reported: the handler in `faults.py` is only for the CPU,
    and an export can hold neither that nor a callback.
    """

    checked: bool = False
    check_reads: bool = False
    check_races: bool = False
    check_copies: bool = False
    check_unwritten: bool = False
    races_only_warn: bool = False
    fresh_memory: str = "least"
    seed: int | None = None
    recorder: Callable[..., Any] | None = None
    as_tpu: bool = False
    cores: int = 1
    allocates_hbm: bool = False
    pads_buffers: bool = False
    skips_floats: bool = False
    stuck_waits: Literal["handler", "callback", "unseen"] = "handler"
    search: Search | None = None

    @property
    def in_order(self) -> bool:
        """Whether the steps must run as the grid has them, one by one."""
        return self.checked or self.search is not None

    @classmethod
    def of(cls, mode: Mode, search: Search | None = None) -> Options:
        if search is not None:  # The call that it repeats has looked for faults.
            return cls(fresh_memory=cls.of(mode).fresh_memory, search=search)
        if not isinstance(mode, InterpretParams):
            on = mode == "checked"
            return cls(on, check_reads=on, check_races=on, check_copies=on, check_unwritten=on)
        return cls(
            checked=True,
            check_reads=mode.out_of_bounds_reads == "raise",
            check_races=mode.detect_races and mode.num_cores_or_threads > 1,
            check_copies=mode.detect_races or mode.dma_execution_mode == "on_wait",
            races_only_warn=mode.on_race == "warn",
            fresh_memory="zero" if mode.uninitialized_memory == "zero" else "greatest",
            seed=mode.random_seed,
            recorder=mode.grid_point_recorder,
            as_tpu=True,
            cores=mode.num_cores_or_threads,
            allocates_hbm=mode.allow_hbm_allocation_in_run_scoped,
            pads_buffers=mode.buffer_bounds == "padded",
            skips_floats=mode.skip_floating_point_ops,
        )

    def reach(self, ref: Value) -> tuple[int, ...]:
        """How far accesses to a ref may go. With padding, that is to the end of its last tiles."""
        if not self.pads_buffers or ref is not ref.root or ref.space in ("smem", "semaphore"):
            return ref.shape
        outer, tiled = ref.shape[:-2], ref.shape[-2:]
        return (*outer, *map(align_to, tiled, _TILE[2 - len(tiled) :]))

    def filler(self, ref: Value) -> Any:
        """What a ref's padding and unwritten memory hold."""
        dtype = ref.dtype
        if self.fresh_memory == "zero" or ref.space in ("semaphore", ZEROED):
            return np.zeros((), dtype)
        if self.fresh_memory == "greatest" and not jnp.issubdtype(dtype, jnp.inexact):
            return np.array(True if dtype == np.bool_ else jnp.iinfo(dtype).max, dtype)
        return undefined.filler(dtype)
