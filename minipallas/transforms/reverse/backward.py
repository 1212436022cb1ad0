"""The backward pass of a call, as calls and the little that JAX does around them."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from ...core import compat
from ...core.grid import GridAxis, named_axes
from ...core.launch import OBSERVERS, Launch, call_p
from ...core.settings import reserve_stack
from ...lowering.analysis.dependence import Dependences
from ...lowering.failures import reporting_failures
from ...lowering.ir import ArrayType, Kernel
from ..export import export
from . import accumulators
from .assembly import Assembled, assemble
from .flow import Flow
from .order import groups
from .preparation import prepare
from .step import Padding, Source, Step

# Arrays, by the position of the operand or the result to which each belongs.
Arrays = Mapping[int, Any]


@dataclasses.dataclass(frozen=True)
class Arguments:
    """Those of a backward pass. `bounds` are by axis, and `operands` do not include them."""

    bounds: Arrays
    operands: Sequence[Any]
    cotangents: Arrays


class Backward:
    """
    Attributes:
        reads: the positions of the operands whose values it needs.
    """

    reads: set[int]

    def __call__(self, arguments: Arguments) -> dict[int, Any]:
        """The cotangents of the varied operands, less any that are zero."""
        raise NotImplementedError


@compat.cache_like_jit
def backward_of(launch: Launch, varied: tuple[int, ...], seeded: tuple[int, ...]) -> Backward:
    """It takes the cotangents of the `seeded` results to those of the `varied` operands."""
    reserve_stack()
    like = launch.outputs[seeded[0]]
    settings = dataclasses.replace(launch, outputs=(like,), order=launch.order + 1)
    with (
        reporting_failures(launch, "the backward pass"),
        compat.lowering_scope(False, named_axes(launch.grid)),
    ):
        dependences = Dependences(prepare(launch))
        if (halves := accumulators.split(dependences)) is not None:
            return _ThroughTotals(halves, settings, varied, seeded)
        return _Direct(dependences, settings, varied, seeded)


class _Direct(Backward):
    def __init__(
        self,
        dependences: Dependences,
        settings: Launch,
        varied: Collection[int],
        seeded: Collection[int],
    ) -> None:
        flow = Flow(dependences.footprints)
        steps = [whole := Step(dependences, flow, varied, seeded)]
        # Each kernel would have to repeat a replay.
        if len(parts := groups(whole)) > 1 and not (whole.tapes and whole.carried):
            steps = [Step(dependences, flow, part, seeded) for part in parts]
        steps = [x for x in steps if any(slot.gradient is not None for slot in x.slots)]
        self._passed = whole.passed
        self._calls = [(x, export(x.kernel, settings)) for x in map(assemble, steps)]
        self.gives = {x.gradient for x in whole.slots if x.gradient is not None}
        slots = (x for step in steps for x in step.slots if _is_read(step, x))
        self.reads = {x.source.position for x in slots if x.source and x.source.kind == "operand"}

    def __call__(self, arguments: Arguments) -> dict[int, Any]:
        terms = [(i, arguments.cotangents[output]) for i, output in self._passed.items()]
        for assembled, launch in self._calls:
            results = _call(assembled, launch, arguments)
            terms += [
                (slot.gradient, _unpadded(result, slot.padding))
                for slot, result in zip(assembled.outputs, results)
                if slot.gradient is not None
            ]
        return _summed(terms, arguments.operands)


class _ThroughTotals(Backward):
    def __init__(
        self,
        halves: accumulators.Halves,
        settings: Launch,
        varied: Collection[int],
        seeded: Collection[int],
    ) -> None:
        sums, rest = halves
        self._totals = range(len(sums.operands), len(rest.operands))
        self._types = [buffer.array for buffer in sums.outputs]
        self._sums = export(_as_plain_call(sums), settings)
        self._rest_back = _Direct(Dependences(rest), settings, [*varied, *self._totals], seeded)
        reached = self._rest_back.gives.intersection(self._totals)
        self._seeded = {position - self._totals.start: position for position in reached}
        self._sums_back = _Direct(Dependences(sums), settings, varied, self._seeded)
        self._needs_totals = not self._rest_back.reads.isdisjoint(self._totals)
        self.reads = self._sums_back.reads | self._rest_back.reads.difference(self._totals)
        if self._needs_totals:
            used = {x for op in sums.walk() for x in op.operands}
            self.reads.update(n for n, x in enumerate(sums.operands) if x.ref in used)

    def __call__(self, arguments: Arguments) -> dict[int, Any]:
        totals: Sequence[Any] = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in self._types]
        if self._needs_totals:
            totals = _bind(self._sums, arguments.operands)
        operands = [*arguments.operands, *totals]
        last = self._rest_back(dataclasses.replace(arguments, operands=operands))
        seeds = {output: last.pop(position) for output, position in self._seeded.items()}
        first = self._sums_back(dataclasses.replace(arguments, cotangents=seeds))
        terms = [(n, x) for n, x in (*first.items(), *last.items()) if n not in self._totals]
        return _summed(terms, operands)


def _as_plain_call(kernel: Kernel) -> Kernel:
    return kernel.replace(grid=tuple(GridAxis(x.size, independent=False) for x in kernel.grid))


def _is_read(step: Step, slot: Any) -> bool:
    return slot.buffer.role != "prefetch" or slot.buffer.ref in step.used


def _call(assembled: Assembled, launch: Launch, arguments: Arguments) -> Sequence[Any]:
    axes = [axis for axis in assembled.axes if axis is not None]
    bounds = [arguments.bounds[axis] for axis in axes if axis in arguments.bounds]
    inputs = [_array(x.source, x.buffer.array, arguments) for x in assembled.inputs if x.source]
    return _bind(launch, [*bounds, *inputs])


def _bind(launch: Launch, operands: Sequence[Any]) -> Sequence[Any]:
    for observer in OBSERVERS:
        observer.traced(launch, operands)
    return call_p.bind(*operands, launch=launch)


def _array(source: Source, type_: ArrayType, arguments: Arguments) -> Any:
    if source.kind == "operand":
        return arguments.operands[source.position]
    if source.kind == "sizes":
        return jnp.stack(list(arguments.bounds.values()))
    if source.kind == "zeros":
        return jnp.zeros(type_.shape, type_.dtype)
    cotangent = lax.convert_element_type(arguments.cotangents[source.position], type_.dtype)
    return jnp.pad(cotangent, source.padding) if source.padding else cotangent


def _unpadded(array: Any, padding: Padding) -> Any:
    return array[tuple(slice(low, size - high) for (low, high), size in zip(padding, array.shape))]


def _summed(terms: Iterable[tuple[int, Any]], operands: Sequence[Any]) -> dict[int, Any]:
    sums: dict[int, Any] = {}
    for position, term in terms:
        term = lax.convert_element_type(term, operands[position].dtype)
        sums[position] = sums[position] + term if position in sums else term
    return sums
