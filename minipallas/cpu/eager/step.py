"""What the host does for an `eager_step`: it calls the kernel, and returns what that wrote."""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from ...core import compat
from ...core.calls.eager import Step, muted
from ...core.errors import ArgumentError
from ...core.language.grid import tracing_grid
from ...core.language.hostcall import with_ticket
from .aliases import AliasedInput, AliasedOutput
from .control import python_control_flow
from .machine import EagerRef, Machine, from_numpy
from .memory import Memory

# The devices of a mesh take turns, so that their prints and debuggers do not mix.
_ONE_AT_A_TIME = threading.RLock()


def run_step(
    step: Step,
    raises_checks: bool,
    warned: set[Any],
    place: np.ndarray,
    boxes: np.ndarray,
    generator: np.ndarray,
    *arrays: np.ndarray,
) -> list[np.ndarray]:
    """Returns the generator's state, and for each ref its contents and which of them are new.

    `boxes` says where the blocks of each aliased pair are, as `AliasedInput.link` takes that.
    """
    rank = len(step.grid)
    point, sizes, device = (x.tolist() for x in np.split(place, [rank, 2 * rank]))
    names = [*(axis.name for axis in step.grid), *(name for name, _ in step.mesh)]
    named_axes = dict(zip(names, point + device))
    machine = Machine(point, sizes, named_axes, generator, raises_checks, warned)
    memories = _memories(step, boxes, arrays)
    try:
        with _settings_of(step, is_shown=step.shown in (None, tuple(point))):
            values = [
                EagerRef(machine, aval, memories[n]) if n in memories else from_numpy(x, aval.dtype)
                for n, (aval, x) in enumerate(zip(step.avals, arrays))
            ]
            with compat.set_current_trace(machine):
                _run_kernel(step, values)
    except BaseException as error:  # Leaving a debugger and Ctrl-C must get past XLA too.
        error.add_note(f"The kernel {step.name} was {machine.place}.")
        raise with_ticket(error, keeps_traceback=True) from None
    written = [_written(memory, arrays[n].shape) for n, memory in memories.items()]
    return [np.asarray(machine.generator), *(x for pair in written for x in pair)]


def _memories(step: Step, boxes: np.ndarray, arrays: Sequence[np.ndarray]) -> dict[int, Memory]:
    """The memory of each ref, by its position."""
    memories = {
        n: Memory(step.names[n], aval.shape, arrays[n])
        for n, aval in enumerate(step.avals)
        if isinstance(aval, compat.AbstractRef)
    }
    for alias, own in zip(step.aliases, boxes):
        a, b = alias.source, alias.result
        memories[a] = source = AliasedInput(step.names[a], step.avals[a].shape, arrays[a])
        memories[b] = output = AliasedOutput(step.names[b], step.avals[b].shape, arrays[b])
        source.link(output, own, alias, functools.partial(step.writes, a))
    return memories


def _run_kernel(step: Step, values: Sequence[Any]) -> None:
    try:
        step.run(values)
    except jax.errors.UnexpectedTracerError as failure:
        raise ArgumentError(
            function="pallas_call",
            argument="kernel",
            problem="uses a traced array from outside, and eager mode has not found that",
            remedy="Pass that array to the call as an argument.",
        ) from failure


def _written(memory: Memory, shape: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    """A memory's data in the `shape` that its ref has in the IR, and a mask of what is new."""
    words = (1,) * (len(shape) - len(memory.shape))
    is_new = np.broadcast_to(memory.is_written.reshape(memory.shape + words), shape)
    return memory.data.reshape(shape), is_new


@contextlib.contextmanager
def _settings_of(step: Step, is_shown: bool) -> Iterator[None]:
    """XLA may call from any thread, and JAX's settings and Python's debugger belong to one."""
    no_axes = jax.sharding.AbstractMesh((), (), abstract_device=step.device)
    own_debugger = sys.gettrace()
    if own_debugger is None and step.debugger is not None:
        sys.settrace(step.debugger)
    try:
        with (
            _ONE_AT_A_TIME,
            compat.at_top_level(),
            jax.set_mesh(None),
            jax.default_device(jax.local_devices(backend=compat.HOST_PLATFORM)[0]),
            jax.sharding.use_abstract_mesh(no_axes),
            python_control_flow(),
            jax.disable_jit(step.disables_jit),
            compat.mutable_array_checks(False),  # A helper may take two views of one ref.
            jax.enable_x64(step.x64),
            jax.default_matmul_precision(step.precision),
            jax.debug_nans(False),  # Padding is NaN. The call's results are searched instead.
            jax.debug_infs(False),
            tracing_grid(step.grid),
            compat.extend_axis_env(step.mesh),
            contextlib.nullcontext() if is_shown else muted(),
        ):
            yield
    finally:
        if own_debugger is None and step.debugger is not None:
            sys.settrace(None)
