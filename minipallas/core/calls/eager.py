"""Traces a call whose kernel is to run as Python.

The kernel itself is not traced. The call gets a body of one op, `eager_step`, which takes every
ref. So blocks, aliases and grids are handled as in any other call, and the CPU target lowers that
op to a call of the kernel on the host.
"""

from __future__ import annotations

import contextlib
import dataclasses
import io
import sys
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .. import compat, settings
from ..errors import ArgumentError, MinipallasError, TransformationError, UnsupportedOpError
from ..language.control import when
from ..language.effects import KernelEffect
from ..language.grid import GridAxis, num_programs, program_id, tracing_grid
from ..language.memory import UNWINDOWED_SPACES
from ..language.sync import mesh_axes
from ..location import Location
from ..patches import replaced_in_this_thread
from .closures import Closure
from .launch import EAGER_STEP, Launch, Operand, equations_in, written_refs

FlatKernel = Callable[..., list[Any]]


@dataclasses.dataclass
class Alias:
    """An aliased pair.

    Attributes:
        source, result: the positions of its refs.
        is_one_memory: whether a read of the input sees what its step has written to the output.
            It is None until that is known, which may be only once the kernel runs.
    """

    source: int
    result: int
    is_one_memory: bool | None


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Step:
    """The parameter of an `eager_step`.

    That op's operands are what the kernel closes over, its refs, a flag that says whether to run
    it, and a vector of the grid point, the grid's sizes and the device's place in `mesh`.

    Attributes:
        flatten: makes a function of flat refs from the kernel.
        avals: the types of what the kernel closes over, and then of the refs.
        shown: the one grid point at which the kernel may print and stop, or None for all.
        aliases: with positions among `avals`.
        x64, disables_jit, precision, device: JAX's settings where the call was made.
        debugger: the trace function of the thread that made it.
    """

    name: str
    closure: Closure
    flatten: Callable[[Any], FlatKernel]
    avals: tuple[Any, ...]
    names: tuple[str, ...]
    grid: tuple[GridAxis, ...]
    mesh: tuple[tuple[Hashable, int], ...]
    shown: tuple[int, ...] | None
    aliases: tuple[Alias, ...]
    x64: bool
    disables_jit: bool
    precision: Any
    device: Any
    debugger: Any

    def run(self, values: Sequence[Any]) -> list[Any]:
        count = len(self.closure.captured)
        return self.flatten(self.closure.function(values[:count]))(*values[count:])

    def writes(self, position: int) -> bool:
        """Whether a trace of the kernel has a write to this ref. False if it cannot be traced."""
        traced = _try_trace(lambda *values: self.run(values), self.avals)
        return traced is not None and _writes(*traced, position)

    def __repr__(self) -> str:
        return self.name


class Refs(NamedTuple):
    """The kernel's own refs. `aliases` is as in `Step`, but counts from the first of these."""

    avals: Sequence[Any]
    names: Sequence[str]
    aliases: Sequence[Alias]


def _abstract_eval(*avals: Any, **_: Any) -> tuple[list[Any], set[Any]]:
    refs = [n for n, aval in enumerate(avals) if isinstance(aval, compat.AbstractRef)]
    return [], {KernelEffect(), *map(compat.ReadEffect, refs), *map(compat.WriteEffect, refs)}


_step_p = compat.new_primitive(EAGER_STEP, _abstract_eval)


@contextlib.contextmanager
def muted() -> Iterator[None]:
    """A scope in which this thread's prints are dropped, and no debugger stops it."""
    debugger = sys.gettrace()
    sys.settrace(None)
    try:
        with (
            replaced_in_this_thread(sys, "stdout", lambda _: io.StringIO()),
            replaced_in_this_thread(sys, "breakpointhook", lambda _: lambda *args, **kwargs: None),
        ):
            yield
    finally:
        sys.settrace(debugger)


def check_point(mode: settings.Eager, grid: Sequence[GridAxis], location: Location | None) -> None:
    sizes = [axis.size for axis in grid]
    if mode.at is None:
        return
    fits = (size is None or index < size for index, size in zip(mode.at, sizes))
    if len(mode.at) != len(sizes) or not all(fits):
        raise ArgumentError(
            function="Eager",
            argument="at",
            problem=f"is {mode.at}, which is no point of the grid {tuple(sizes)}",
            remedy="Give one index for each axis of the grid, counted from 0.",
            location=location,
        )


def aliases_of(operands: Sequence[Operand], pairs: Sequence[tuple[int, int]]) -> list[Alias]:
    """The `Refs.aliases` for these pairs of positions in `operands`."""
    return [Alias(a, b, operands[a].space in UNWINDOWED_SPACES or None) for a, b in pairs]


def needs_others(op: str, location: Location | None = None) -> MinipallasError:
    """The error for an op with which a step would work together with other programs."""
    return UnsupportedOpError(
        target="eager mode",
        op=op,
        reason="it involves another core or device, and an eager step runs alone",
        remedy="Run this kernel in another mode, and look into it with pl.debug_print.",
        location=location,
    )


def _require_independent_steps(jaxpr: Any) -> None:
    """Cores that work together take turns within a step, which an eager step cannot do."""
    for eqn in equations_in(jaxpr):
        if eqn.primitive.name == "subcore_barrier" or eqn.params.get("has_core"):
            raise needs_others(eqn.primitive.name, compat.user_location(eqn))


def _try_trace(kernel: FlatKernel, avals: Sequence[Any]) -> tuple[Any, list[Any]] | None:
    """The jaxpr and its constants, or None for a kernel that needs concrete values."""
    with muted(), contextlib.suppress(Exception):
        return compat.trace(kernel, avals)
    return None


def _writes(jaxpr: Any, constants: Sequence[Any], position: int) -> bool:
    return jaxpr.invars[len(constants) + position] in written_refs(jaxpr)


def trace_eager(
    kernel: Any,
    flatten: Callable[[Any], FlatKernel],
    mode: settings.Eager,
    name: str,
    grid: tuple[GridAxis, ...],
    refs: Refs,
) -> tuple[Any, list[Any]]:
    """The jaxpr and constants of the call's body. Use it inside `tracing_grid`.

    Args:
        flatten: makes a function of flat refs from `kernel`, or from a copy of it.
    """
    # If the kernel has no trace, its other steps run as Python too.
    others = None if mode.at is None else _try_trace(flatten(kernel), refs.avals)
    closure = Closure(kernel)
    captured, count = closure.captured, len(closure.captured)
    aliases = [Alias(x.source + count, x.result + count, x.is_one_memory) for x in refs.aliases]
    if others is not None:
        _require_independent_steps(others[0])
        for alias in aliases:
            alias.is_one_memory = alias.is_one_memory or _writes(*others, alias.source - count)
    step = Step(
        name=name,
        closure=closure,
        flatten=flatten,
        avals=(*map(jax.typeof, captured), *refs.avals),
        names=(*(f"captured[{n}]" for n in range(count)), *refs.names),
        grid=grid,
        mesh=mesh_axes(),
        shown=mode.at,
        aliases=tuple(aliases),
        x64=jax.config.jax_enable_x64,
        disables_jit=jax.config.jax_disable_jit,
        precision=jax.config.jax_default_matmul_precision,
        device=jax.sharding.get_abstract_mesh().abstract_device,
        debugger=sys.gettrace(),
    )

    def body(*given: Any) -> list[Any]:
        point = [program_id(axis) for axis in range(len(grid))]
        sizes = [num_programs(axis) for axis in range(len(grid))]
        device = [lax.axis_index(axis) for axis, _ in step.mesh]
        runs: Any = np.True_
        if others is not None:
            for index, wanted in zip(point, mode.at or ()):
                runs &= index == wanted
            when(~runs)(lambda: _run_traced(*others, given))
        place = jnp.array([*point, *sizes, *device], np.int32)
        return _step_p.bind(*captured, *given, runs, place, step=step)

    return compat.trace(body, refs.avals)


def _run_traced(jaxpr: Any, constants: Sequence[Any], refs: Sequence[Any]) -> None:
    compat.eval_jaxpr(jaxpr, (), *constants, *refs)


def as_traced(launch: Launch, purpose: str) -> Launch:
    """The call with its kernel traced after all, for a `purpose` that needs to see its ops."""
    eqn = next((x for x in launch.jaxpr.eqns if x.primitive is _step_p), None)
    if eqn is None:
        return launch
    step: Step = eqn.params["step"]

    def body(*args: Any) -> list[Any]:
        values = dict(zip(launch.jaxpr.invars, args))
        return step.run([values[x] for x in eqn.invars[: len(step.avals)]])

    try:
        with muted(), tracing_grid(launch.grid):
            jaxpr, constants = compat.trace(body, [x.aval for x in launch.jaxpr.invars])
    except MinipallasError:
        raise
    except TypeError as failure:  # JAX's errors about a tracer that is used as a value are such.
        raise TransformationError(
            transformation=purpose,
            kernel=launch.name,
            reason=f"that needs a trace, and tracing it raised {type(failure).__name__}",
            remedy="Keep int(), float(), formats and `if` on the kernel's values behind "
            "`if not isinstance(value, jax.core.Tracer):`.",
            location=launch.location,
        ) from failure
    constants = [*constants, *launch.constants]
    mode = settings.plain_mode()
    return dataclasses.replace(launch, jaxpr=jaxpr, constants=tuple(constants), mode=mode)
