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
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .. import compat, settings
from ..errors import ArgumentError, MinipallasError, TransformationError
from ..language.control import when
from ..language.effects import KernelEffect
from ..language.grid import GridAxis, num_programs, program_id, tracing_grid
from ..language.memory import UNWINDOWED_SPACES
from ..language.sync import mesh_axes
from ..location import Location
from .closures import split_closure
from .launch import EAGER_STEP, Launch, Operand

FlatKernel = Callable[..., list[Any]]


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Step:
    """The parameter of an `eager_step`.

    That op's operands are what the kernel closes over, its refs, a flag that says whether to run
    it, and a vector of the grid point, the grid's sizes and the device's place in `mesh`.

    Attributes:
        make: gives the kernel, from the values of what it closes over.
        avals: the types of those values, and then of the refs.
        shown: the one grid point at which the kernel may print and stop, or None for all.
        aliases: for an aliased pair with the same blocks, the positions of its refs among `avals`,
            and whether they are one memory even while the kernel has not written the input.
        x64, precision, device: JAX's settings where the call was made.
        debugger: the trace function of the thread that made it.
    """

    name: str
    make: Callable[[Sequence[Any]], FlatKernel]
    num_captured: int
    avals: tuple[Any, ...]
    names: tuple[str, ...]
    grid: tuple[GridAxis, ...]
    mesh: tuple[tuple[Hashable, int], ...]
    shown: tuple[int, ...] | None
    aliases: tuple[tuple[int, int, bool], ...]
    x64: bool
    precision: Any
    device: Any
    debugger: Any

    def run(self, values: Sequence[Any]) -> list[Any]:
        return self.make(values[: self.num_captured])(*values[self.num_captured :])

    def __repr__(self) -> str:
        return self.name


class Refs(NamedTuple):
    """The kernel's own refs. `aliases` is as in `Step`, but counts from the first of these."""

    avals: Sequence[Any]
    names: Sequence[str]
    aliases: Sequence[tuple[int, int, bool]]


def _abstract_eval(*avals: Any, **_: Any) -> tuple[list[Any], set[Any]]:
    refs = [n for n, aval in enumerate(avals) if isinstance(aval, compat.AbstractRef)]
    return [], {KernelEffect(), *map(compat.ReadEffect, refs), *map(compat.WriteEffect, refs)}


_step_p = compat.new_primitive(EAGER_STEP, _abstract_eval)


@contextlib.contextmanager
def muted() -> Iterator[None]:
    """A scope in which the kernel's prints are dropped, and no debugger stops."""
    debugger = sys.gettrace()
    sys.settrace(None)
    try:
        with (
            contextlib.redirect_stdout(io.StringIO()),
            mock.patch.object(sys, "breakpointhook", lambda *args, **kwargs: None),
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


def shared_refs(operands: Sequence[Operand], pairs: Sequence[tuple[int, int]]) -> list[Any]:
    """The `Step.aliases` for these pairs of positions in `operands`."""

    def window(operand: Operand) -> Any:
        return operand.block, str(operand.index_map)

    return [
        (a, b, operands[a].space in UNWINDOWED_SPACES)
        for a, b in pairs
        if window(operands[a]) == window(operands[b])
    ]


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
    captured, remake = split_closure(kernel)
    count, others = len(captured), None
    if mode.at is not None:
        # A kernel that needs concrete values has no trace. Its other steps run as Python too.
        with muted(), contextlib.suppress(Exception):
            others = compat.trace(flatten(kernel), refs.avals)
    step = Step(
        name=name,
        make=lambda values: flatten(remake(values)),
        num_captured=count,
        avals=(*map(jax.typeof, captured), *refs.avals),
        names=(*(f"captured[{n}]" for n in range(count)), *refs.names),
        grid=grid,
        mesh=mesh_axes(),
        shown=mode.at,
        aliases=tuple((a + count, b + count, always) for a, b, always in refs.aliases),
        x64=jax.config.jax_enable_x64,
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
