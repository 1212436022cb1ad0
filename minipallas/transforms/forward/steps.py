"""Which of a call's refs may vary at the start of a step, whatever the steps before have done."""

from __future__ import annotations

import functools
from typing import Any

from ...core import compat
from ...core.calls.launch import Captured, Launch
from ...core.language.refs import KernelRef
from ...core.language.specs import Element
from ...lowering.analysis.dependence import Dependences
from ...lowering.cost import as_written
from ..carried import carried_axes
from .activity import CONSTANT, SHARED, VARYING, Activity, Edits, Outcome, States, for_the_start


def ref_avals(launch: Launch) -> list[Any]:
    """The type of the ref to each input, output and scratch buffer."""
    operands = (*launch.inputs, *launch.outputs)
    avals = [variable.aval for variable in launch.jaxpr.invars[len(launch.constants) :]]
    known = dict(zip(launch.arguments, avals))
    for constant, aval in zip(launch.constants, launch.constant_avals):
        if isinstance(constant, Captured):
            known[constant.position] = aval if hasattr(aval, "inner_aval") else KernelRef(aval)
    refs = [known.get(position) or KernelRef(x.aval) for position, x in enumerate(operands)]
    return [KernelRef(x.inner_aval, x.memory_space) for x in refs + launch.scratch_avals]


def copies(launch: Launch) -> list[Any]:
    """The equations that start a DMA or wait for one."""
    names = {"dma_start", "dma_wait"} & launch.primitive_names
    return [eqn for eqn in launch.equations() if eqn.primitive.name in names] if names else []


def is_remote(launch: Launch) -> bool:
    return any(x.params.get("has_device") or x.params.get("has_core") for x in copies(launch))


def run_step(launch: Launch, states: States, edits: Edits) -> Outcome:
    """Runs the kernel once, on a state for each input, output and scratch buffer."""
    first_scratch = len(launch.inputs) + len(launch.outputs)
    positions = [x.position if isinstance(x, Captured) else None for x in launch.constants]
    positions += [*launch.arguments, *range(first_scratch, len(states))]
    given = tuple(CONSTANT if position is None else states[position] for position in positions)
    outcome = Activity(edits, is_remote(launch)).run(launch.jaxpr, given)
    after = dict(zip(positions, outcome.arguments))
    return outcome._replace(arguments=tuple(after.get(n, x) for n, x in enumerate(states)))


@compat.cache_like_jit
def settled_states(launch: Launch, varied: tuple[int, ...]) -> States:
    """States that hold at the start of every step, if the inputs at these positions vary."""
    operands = (*launch.inputs, *launch.outputs)
    pairs = [(source, len(launch.inputs) + output) for source, output in launch.aliases]
    starts = {*varied, *(output for source, output in pairs if source in varied)}
    states = tuple(VARYING if n in starts else CONSTANT for n in range(len(ref_avals(launch))))
    given = {*range(len(launch.inputs)), *(output for _, output in pairs)} - starts
    is_private = functools.cache(
        lambda position: position in given and _is_private_to_each_step(launch, position)
    )
    while True:
        found = list(run_step(launch, states, Edits()).arguments)
        for position, operand in enumerate(operands):
            if found[position].boxes and is_private(position):
                found[position] = for_the_start(found[position])
            if found[position].boxes and any(isinstance(x, Element) for x in operand.block):
                found[position] |= VARYING  # Another step's window may overlap this one's.
        for source, output in pairs:
            if (joined := found[source] | found[output]).has_tangent_ref:
                found[source] = found[output] = joined if is_private(output) else SHARED
        if (settled := tuple(old | new for old, new in zip(states, found))) == states:
            return states
        states = settled


def _is_private_to_each_step(launch: Launch, position: int) -> bool:
    """Whether each step finds an operand as the caller gave it, and changes it through one ref."""
    if launch.symbolic_operand is not None:
        return False
    kernel = as_written(launch)
    dependences = Dependences(kernel)
    own = (*kernel.operands[: len(launch.inputs)], *kernel.outputs)[position]
    memory = dependences.footprints.memory[own.ref]
    for source, output in kernel.aliases:
        is_one = not source.is_windowed or source.ref in kernel.body.refs_written()
        if own in (source, output) and is_one:
            return False
    return not carried_axes(dependences, memory)
