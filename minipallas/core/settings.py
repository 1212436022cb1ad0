"""How a kernel is run: interpret modes, and the switches that choose one from outside."""

from __future__ import annotations

import contextlib
import contextvars
import dataclasses
import operator
import os
import sys
from collections.abc import Callable, Hashable, Iterator
from typing import Any, Literal

import jax
import numpy as np

from .errors import ArgumentError, OutOfScopeError

ENVIRONMENT_VARIABLE = "MINIPALLAS_INTERPRET"
_OVER_READS_VARIABLE = "MINIPALLAS_OVER_READS"


@dataclasses.dataclass(frozen=True, kw_only=True)
class InterpretParams:
    """Options of checked mode, under the names that upstream's TPU interpreter gives them.

    Attributes:
        detect_races: report clashing writes of different cores, and early uses of DMA buffers.
        on_race: whether a race is an error or a warning.
        out_of_bounds_reads: whether such a read is an error or gives uninitialised values.
        uninitialized_memory: what fresh memory holds. Reading it is an error only with
            `interpret="checked"`.
        dma_execution_mode: with "on_wait", a DMA's destination holds its data only after the wait.
        random_seed: if set, the order of "parallel" grid axes is shuffled with it.
        grid_point_recorder: called on the host with (token, grid point, core) at every step.
        num_cores_or_threads: the cores that share the leading "parallel" axes. Each has its own
            scratch and SMEM.
        skip_floating_point_ops: every float that the kernel loads or computes is infinity.
        allow_hbm_allocation_in_run_scoped: which no TPU allows.
        buffer_bounds: with "padded", an access may reach into the padding of a buffer's tiles.
        vector_clock_size, exact_dma_clock_slots, logging_mode: accepted, with no effect.
    """

    detect_races: bool = False
    on_race: Literal["raise", "warn"] = "raise"
    out_of_bounds_reads: Literal["raise", "uninitialized"] = "raise"
    uninitialized_memory: Literal["nan", "zero"] = "nan"
    dma_execution_mode: Literal["eager", "on_wait"] = "on_wait"
    random_seed: int | None = None
    grid_point_recorder: Callable[..., Any] | None = None
    num_cores_or_threads: int = 1
    skip_floating_point_ops: bool = False
    vector_clock_size: int | None = None
    logging_mode: Any = None
    allow_hbm_allocation_in_run_scoped: bool = False
    buffer_bounds: Literal["logical", "padded"] = "logical"
    exact_dma_clock_slots: int | None = None

    def __post_init__(self) -> None:
        choices = {
            "on_race": ("raise", "warn"),
            "out_of_bounds_reads": ("raise", "uninitialized"),
            "uninitialized_memory": ("nan", "zero"),
            "dma_execution_mode": ("eager", "on_wait"),
            "buffer_bounds": ("logical", "padded"),
        }
        for name, allowed in choices.items():
            if getattr(self, name) not in allowed:
                problem = f"is {getattr(self, name)!r}, not one of {allowed}"
                raise ArgumentError(function="InterpretParams", argument=name, problem=problem)
        if self.num_cores_or_threads < 1:
            raise ArgumentError(
                function="InterpretParams", argument="num_cores_or_threads", problem="is under 1"
            )

    @property
    def num_cores_per_device(self) -> int:
        return self.num_cores_or_threads


@dataclasses.dataclass(frozen=True)
class Eager:
    """An interpret mode that runs the kernel's own Python on concrete values, one step at a time.

    `interpret="eager"` means `Eager()`.

    Attributes:
        at: the one grid point to run so, such as `(2, 0)`. The other steps are compiled, and
            neither print nor stop. With None, every step is eager.
    """

    at: tuple[int, ...] | None = None

    def __post_init__(self) -> None:
        if self.at is None:
            return
        given: Any = self.at if isinstance(self.at, tuple | list) else (self.at,)
        if not all(isinstance(index, int | np.integer) and index >= 0 for index in given):
            raise ArgumentError(
                function="Eager",
                argument="at",
                problem=f"is {self.at!r}, which is no grid point",
                remedy="Give one index for each axis of the grid, counted from 0.",
            )
        object.__setattr__(self, "at", tuple(map(operator.index, given)))


# A mode is "device", for whichever platform JAX compiles for, or one that a backend has registered.
Mode = str | InterpretParams | Eager
# The modes that run a kernel as it is written, and those that run its module for a chip.
INTERPRETERS: list[str] = []
SIMULATORS: list[str] = []
# By name, the backends' own settings. Each function gives the value that is in force.
BACKEND_SETTINGS: dict[str, Callable[[], Hashable]] = {}
_SWITCH_WORDS = {"1": True, "true": True, "0": False, "false": False}
# What a simulator makes of a read out of bounds. With None, it raises where the chip may trap.
OverReads = Literal["raise", "poison"] | None
_OVER_READS = ("raise", "poison")

# These are part of jit's cache key, so a function compiled under other values is traced again.
mode_override = jax.make_user_context(None)
_over_reads = jax.make_user_context(None)
rule_overlay = jax.make_user_context(None)
posed_chip = jax.make_user_context(None)  # The device that `as_chip` has the CPU pose as.
sums_in_any_order = jax.make_user_context(False)


def plain_mode() -> str:
    """The mode that `interpret=True` stands for, which looks for no faults."""
    return INTERPRETERS[0]


def mode_words() -> tuple[str, ...]:
    """The words for a mode that the environment variable and the command line take."""
    return (*_SWITCH_WORDS, *INTERPRETERS, *SIMULATORS)


def parse_mode(value: Any, function: str, argument: str = "interpret") -> Mode:
    if value is None or isinstance(value, bool):
        return plain_mode() if value else "device"
    if isinstance(value, InterpretParams | Eager):
        return value
    if isinstance(value, str) and value == "eager":
        return Eager()
    if isinstance(value, str) and value in (*INTERPRETERS, *SIMULATORS):
        return str(value)
    if "mosaic_gpu" in type(value).__module__:
        raise OutOfScopeError(feature="Mosaic GPU")
    names = ", ".join(f'"{name}"' for name in (*INTERPRETERS, *SIMULATORS) if name != plain_mode())
    raise ArgumentError(
        function=function,
        argument=argument,
        problem=f"is {value!r}, which is no interpret mode",
        remedy=f"Use False, True, {names} or pltpu.InterpretParams().",
    )


def forced_mode() -> Mode | None:
    """The mode that replaces every call's own, if there is one."""
    return mode_override.value or _environment_mode()


def _environment_mode() -> Mode | None:
    if word := os.environ.get(ENVIRONMENT_VARIABLE, "").strip().lower():
        mode = parse_mode(_SWITCH_WORDS.get(word, word), "the environment", ENVIRONMENT_VARIABLE)
        return None if mode == "device" else mode
    return None


def over_reads() -> OverReads:
    """What `force_interpret` has chosen, or else the environment."""
    return _over_reads.value or choice_in_environment(_OVER_READS_VARIABLE, _OVER_READS)


def choice_in_environment(variable: str, words: tuple[str, ...]) -> Any:
    """Which of `words` the variable holds, or None if it is not set."""
    word = os.environ.get(variable, "").strip().lower() or None
    return parse_choice(word, words, "the environment", variable)


def parse_choice(value: Any, words: tuple[str, ...], function: str, argument: str) -> Any:
    """Returns `value`, which must be None or one of `words`."""
    if value not in (None, *words):
        problem = f'is {value!r}, not "{words[0]}" or "{words[1]}"'
        raise ArgumentError(function=function, argument=argument, problem=problem)
    return value


@contextlib.contextmanager
def force_interpret(mode: bool | Mode = True, *, over_reads: OverReads = None) -> Iterator[None]:
    """Runs every kernel called in this block with `interpret=mode`, whatever its call says.

    `over_reads` says what the Mosaic and Triton simulators make of a read out of bounds: "raise"
    stops there, and "poison" gives a value that is an error only if it is used. By default they
    stop where the chip may trap.
    """
    chosen = parse_choice(over_reads, _OVER_READS, "force_interpret", "over_reads")
    chosen = chosen or _over_reads.value
    with mode_override(parse_mode(mode, "force_interpret", "mode")), _over_reads(chosen):
        yield


NESTING_LIMIT = 32
_FRAMES_PER_LEVEL = 60


def reserve_stack() -> None:
    """Raises Python's recursion limit, if need be, so that `NESTING_LIMIT` levels fit."""
    frame: Any = sys._getframe()
    depth = 0
    while frame is not None:
        depth, frame = depth + 1, frame.f_back
    # The cap keeps a runaway recursion through this function from raising the limit forever.
    wanted = min(depth, 1000) + NESTING_LIMIT * _FRAMES_PER_LEVEL
    if sys.getrecursionlimit() < wanted:
        sys.setrecursionlimit(wanted)


# While JAX lowers a call, a device of the backend that will run it. It is None in an export.
lowering_device: contextvars.ContextVar[Any] = contextvars.ContextVar("device", default=None)


@contextlib.contextmanager
def lowering_on(device: Any) -> Iterator[None]:
    token = lowering_device.set(device)
    try:
        yield
    finally:
        lowering_device.reset(token)


def overriding_targets(backend: str) -> list[Any]:
    """A backend's targets that the user has put among the rules in force, the innermost first."""
    return [x for x in getattr(rule_overlay.value, "targets", ()) if x.name == backend]
