"""How a kernel is run: interpret modes, and the switches that choose one from outside."""

from __future__ import annotations

import contextlib
import contextvars
import dataclasses
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any, Literal

import jax

from .errors import ArgumentError, OutOfScopeError

ENVIRONMENT_VARIABLE = "MINIPALLAS_INTERPRET"
_CPU_PATH_VARIABLE = "MINIPALLAS_CPU_PATH"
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
        buffer_bounds: with "padded", an access may stray into the padding of a buffer's tiles.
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


# It is "device" for whichever platform JAX compiles for, "cpu", "checked", or a simulator's name.
Mode = str | InterpretParams
# The interpret modes that the backends have registered.
SIMULATORS: list[str] = []
_SWITCH_WORDS = {"1": True, "true": True, "0": False, "false": False}
# What a simulator makes of a read out of bounds. With None, it raises where the chip may trap.
OverReads = Literal["raise", "poison"] | None
_OVER_READS = ("raise", "poison")
# How the CPU runs a kernel. With None, it takes whichever should be faster.
CpuPath = Literal["native", "xla"] | None
_CPU_PATHS = ("native", "xla")

# These are part of jit's cache key, so a function compiled under other values is traced again.
_forced_mode = jax.make_user_context(None)
_over_reads = jax.make_user_context(None)
_cpu_path = jax.make_user_context(None)
rule_overlay = jax.make_user_context(None)


def mode_words() -> tuple[str, ...]:
    """The words for a mode that the environment variable and the command line take."""
    return (*_SWITCH_WORDS, "cpu", "checked", *SIMULATORS)


def parse_mode(value: Any, function: str, argument: str = "interpret") -> Mode:
    if value is None or isinstance(value, bool):
        return "cpu" if value else "device"
    if isinstance(value, InterpretParams):
        return value
    if isinstance(value, str) and value in ("cpu", "checked", *SIMULATORS):
        return str(value)
    if "mosaic_gpu" in type(value).__module__:
        raise OutOfScopeError(feature="Mosaic GPU")
    names = ", ".join(f'"{name}"' for name in ("checked", *SIMULATORS))
    raise ArgumentError(
        function=function,
        argument=argument,
        problem=f"is {value!r}, which is no interpret mode",
        remedy=f"Use False, True, {names} or pltpu.InterpretParams().",
    )


def forced_mode() -> Mode | None:
    """The mode that replaces every call's own, if there is one."""
    return _forced_mode.value or _environment_mode()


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
    return _parse_choice(word, words, "the environment", variable)


def _parse_choice(value: Any, words: tuple[str, ...], function: str, argument: str) -> Any:
    """One of `words`, or None."""
    if value not in (None, *words):
        problem = f'is {value!r}, not "{words[0]}" or "{words[1]}"'
        raise ArgumentError(function=function, argument=argument, problem=problem)
    return value


@contextlib.contextmanager
def force_interpret(
    mode: bool | str | InterpretParams = True, *, over_reads: OverReads = None
) -> Iterator[None]:
    """Runs every kernel called in this block with `interpret=mode`, whatever its call says.

    `over_reads` says what the Mosaic and Triton simulators make of a read out of bounds: "raise"
    stops there, and "poison" gives a value that is an error only if it is used. By default they
    stop where the chip may trap.
    """
    chosen = _parse_choice(over_reads, _OVER_READS, "force_interpret", "over_reads")
    chosen = chosen or _over_reads.value
    with _forced_mode(parse_mode(mode, "force_interpret", "mode")), _over_reads(chosen):
        yield


def cpu_path() -> CpuPath:
    """What `force_cpu_path` has chosen, or else the environment."""
    return _cpu_path.value or choice_in_environment(_CPU_PATH_VARIABLE, _CPU_PATHS)


def force_cpu_path(path: CpuPath) -> contextlib.AbstractContextManager[None]:
    """Sends every kernel that runs on the CPU in this block down one path, "native" or "xla".

    What native code does not cover still goes through XLA, with a `RuntimeWarning` if "native"
    was asked for. None lifts an enclosing choice.

    Args:
        path: "native", "xla" or None.
    """
    return _cpu_path(_parse_choice(path, _CPU_PATHS, "force_cpu_path", "path"))


def force_tpu_interpret_mode(
    params: InterpretParams | None = InterpretParams(),
) -> contextlib.AbstractContextManager[None]:
    """Runs every kernel called in this block in checked mode; None lifts that again.

    Args:
        params: an `InterpretParams`, or None.
    """
    return _forced_mode(params and parse_mode(params, "force_tpu_interpret_mode", "params"))


def set_tpu_interpret_mode(params: InterpretParams | None = InterpretParams()) -> None:
    """Like `force_tpu_interpret_mode`, for the whole process.

    Args:
        params: an `InterpretParams`, or None.
    """
    _forced_mode.set_global(params and parse_mode(params, "set_tpu_interpret_mode", "params"))


def reset_tpu_interpret_mode_state() -> None:
    """Has nothing to do: checked mode keeps no state between calls, even after an error."""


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
    """Those of a backend that the user has put among the rules in force, the innermost first."""
    return [x for x in getattr(rule_overlay.value, "targets", ()) if x.name == backend]
