"""The calls that go back through one kernel: one for each group of operands."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from ...core import compat
from ...core.calls.launch import OBSERVERS, Launch, call_p
from ...core.errors import TransformationError
from ...core.settings import SIMULATORS
from ...lowering.analysis.dependence import Dependences
from ...lowering.ir import ArrayType, Kernel
from ..export import export
from .assembly import assemble
from .block_indices import with_plain_indices
from .flow import Flow
from .loops import with_reversible_loops
from .order import groups
from .step import Seeds, Source, Step

# Arrays, by the position of the operand or the result to which each belongs.
Arrays = Mapping[int, Any]
# A part of a cotangent, after the position of its operand.
Term = tuple[int, Any]


class Arguments(NamedTuple):
    """What a backward pass is given. `bounds` are by axis, and `operands` do not include them."""

    bounds: Arrays
    operands: Arrays
    cotangents: Arrays


class Pullback:
    """Pulls the cotangents of a kernel's `seeded` outputs back to its `varied` operands.

    Attributes:
        whole: the step of one backward kernel that does all of that.
    """

    def __init__(self, kernel: Kernel, varied: Collection[int], seeded: Seeds) -> None:
        self._dependences, self._seeded = Dependences(kernel), seeded
        try:
            self.whole = self.step_for(varied)
        except TransformationError:
            if (mended := with_reversible_loops(kernel)) is None:
                raise
            self._dependences = Dependences(mended)
            self.whole = self.step_for(varied)

    def step_for(self, varied: Collection[int]) -> Step:
        dependences = self._dependences
        kernel = with_plain_indices(dependences.footprints, varied)
        if kernel is not dependences.kernel:
            dependences = Dependences(kernel)
        return Step(dependences, Flow(dependences.footprints), varied, self._seeded)


def calls_for(pullback: Pullback, settings: Launch) -> Callable[[Arguments], dict[int, Any]]:
    """A function that gives the cotangents of the operands, less any that are zero.

    A chip gets a kernel for each group of operands. The CPU has few cores and cheap memory, so it
    gets just one kernel if those would repeat a dot.
    """
    whole = pullback.whole
    # Each kernel would have to repeat a replay.
    if len(found := groups(whole)) < 2 or (whole.tapes and whole.carried):
        return _Calls(whole, [whole], settings)
    steps = list(map(pullback.step_for, found))
    if settings.mode in SIMULATORS or sum(map(_matrix_flops, steps)) <= _matrix_flops(whole):
        return _Calls(whole, steps, settings)
    together = _Calls(whole, [whole], settings)
    if settings.mode != "device":
        return together
    apart = _Calls(whole, steps, settings)

    def run(arguments: Arguments) -> dict[int, Any]:
        if not any(isinstance(x, compat.Tracer) for x in jax.tree.leaves(arguments)):
            return (together if jax.default_backend() == compat.HOST_PLATFORM else apart)(arguments)
        return jax.lax.platform_dependent(
            arguments, default=apart, **{compat.HOST_PLATFORM: together}
        )

    return run


def _matrix_flops(step: Step) -> int:
    return sum(op.cost.matrix_flops for op in step.back.walk())


class _Calls:
    def __init__(self, whole: Step, steps: Sequence[Step], settings: Launch) -> None:
        self._passed, self._operands = whole.passed, whole.kernel.operands
        self._calls = [_Call(step, settings) for step in steps if step.gradients]

    def __call__(self, arguments: Arguments) -> dict[int, Any]:
        terms = [(n, arguments.cotangents[output]) for n, output in self._passed.items()]
        terms += (term for call in self._calls for term in call.terms(arguments))
        found: dict[int, Any] = {}
        for position, term in terms:
            term = lax.convert_element_type(term, self._operands[position].array.dtype)
            found[position] = found[position] + term if position in found else term
        return found


class _Call:
    def __init__(self, step: Step, settings: Launch) -> None:
        self._assembled = assemble(step)
        sources = enumerate(slot.source for slot in self._assembled.inputs)
        linear = frozenset(n for n, source in sources if source and source.kind == "cotangent")
        self._launch = dataclasses.replace(export(self._assembled.kernel, settings), linear=linear)

    def terms(self, arguments: Arguments) -> Iterator[Term]:
        assembled = self._assembled
        axes = [axis for axis in assembled.axes if axis is not None]
        bounds = [arguments.bounds[axis] for axis in axes if axis in arguments.bounds]
        inputs = [_array(x.source, x.buffer.array, arguments) for x in assembled.inputs if x.source]
        for slot, result in zip(assembled.outputs, bind(self._launch, [*bounds, *inputs])):
            if slot.gradient is not None:
                yield slot.gradient, result


def bind(launch: Launch, operands: Sequence[Any]) -> Sequence[Any]:
    """Makes a call that no user wrote, and lets the tools see it."""
    for observer in OBSERVERS:
        observer.traced(launch, operands)
    return call_p.bind(*operands, launch=launch)


def _array(source: Source, type_: ArrayType, arguments: Arguments) -> Any:
    if source.kind == "sizes":
        return jnp.stack(list(arguments.bounds.values()))
    if source.kind == "zeros":
        return jnp.zeros(type_.shape, type_.dtype)
    arrays = arguments.operands if source.kind == "operand" else arguments.cotangents
    return lax.convert_element_type(arrays[source.position], type_.dtype)
