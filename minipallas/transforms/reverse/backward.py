"""The backward pass of a call, as calls and the little that JAX does around them."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from ...core import compat
from ...core.calls.launch import OBSERVERS, Launch, call_p
from ...core.language.grid import GridAxis, named_axes
from ...core.settings import reserve_stack
from ...lowering.analysis.dependence import Dependences
from ...lowering.failures import reporting_failures
from ...lowering.ir import ArrayType, Kernel, Op
from ...lowering.passes.order.pipelines import has_guards
from ..export import export
from . import accumulators
from .assembly import assemble
from .flow import Flow
from .linearity import first_jump
from .order import groups
from .padding.filling import Padding
from .parts import in_parts
from .preparation import Prepared, prepare
from .step import Source, Step, operand_positions

# Arrays, by the position of the operand or the result to which each belongs.
Arrays = Mapping[int, Any]


@dataclasses.dataclass(frozen=True)
class Arguments:
    """What a backward pass is given. `bounds` are by axis, and `operands` do not include them."""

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
def backward_of(launch: Launch, varied: tuple[int, ...], seeded: tuple[int, ...]) -> _Padded:
    """The backward pass from the cotangents of `seeded` results to those of `varied` operands."""
    reserve_stack()
    like = launch.outputs[seeded[0]]
    settings = dataclasses.replace(
        launch, outputs=(like,), order=launch.order + 1, linear=frozenset()
    )
    with (
        reporting_failures(launch, "the backward pass"),
        compat.lowering_scope(False, named_axes(launch.grid)),
    ):
        backward = _Padded(prepare(launch), len(launch.inputs), settings, varied, seeded)
        if has_guards(launch):
            backward.checking_call = dataclasses.replace(launch, must_run=True)
        return backward


class _Padded(Backward):
    """Pads the arrays for a prepared kernel, and takes the padding off its cotangents.

    Attributes:
        checking_call: the forward call, if only that can tell whether its pipelines are in order.
    """

    checking_call: Launch | None = None

    def __init__(
        self,
        prepared: Prepared,
        num_operands: int,
        settings: Launch,
        varied: Collection[int],
        seeded: Collection[int],
    ) -> None:
        self._paddings, self._num_operands, self._seeded = prepared.paddings, num_operands, seeded
        dependences = Dependences(prepared.kernel)
        self._inner: Backward
        if (halves := accumulators.split(dependences)) is not None:
            self._inner = _ThroughTotals(halves, settings, varied, seeded)
        else:
            self._inner = _Direct(dependences, settings, varied, seeded)
        self.reads, self._footprints = self._inner.reads, dependences.footprints

    def first_jump(self, positions: Collection[int]) -> Op | None:
        """An op that is not linear in one of these operands, though `reads` does not show it."""
        kernel = self._footprints.kernel
        varied = [x.ref for x, n in operand_positions(kernel).items() if n in positions]
        return first_jump(self._footprints, varied, [kernel.outputs[n].ref for n in self._seeded])

    def __call__(self, arguments: Arguments) -> dict[int, Any]:
        def padded(position: int, array: Any) -> Any:
            return jnp.pad(array, self._paddings[position]) if position in self._paddings else array

        if self.checking_call is not None:
            given = [*arguments.bounds.values(), *arguments.operands]
            call_p.bind(*lax.stop_gradient(given), launch=self.checking_call)
        operands = [padded(*each) for each in enumerate(arguments.operands)]
        cotangents = {n: padded(self._num_operands + n, x) for n, x in arguments.cotangents.items()}
        found = self._inner(Arguments(arguments.bounds, operands, cotangents))
        return {n: _unpadded(x, self._paddings.get(n, ())) for n, x in found.items()}


class _Direct(Backward):
    """A call for each group of operands that want one order of the grid."""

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
        if len(found := groups(whole)) > 1 and not (whole.tapes and whole.carried):
            steps = [Step(dependences, flow, group, seeded) for group in found]
        self._passed = whole.passed
        self._calls = [_Call(step, settings, seeded) for step in steps if step.gradients]
        self.gives = whole.gradients
        self.reads = set[int]().union(*(step.operands_read for step in steps))

    def __call__(self, arguments: Arguments) -> dict[int, Any]:
        terms = [(i, arguments.cotangents[output]) for i, output in self._passed.items()]
        terms += (term for call in self._calls for term in call.terms(arguments))
        return _summed(terms, arguments.operands)


class _Call:
    def __init__(self, step: Step, settings: Launch, seeded: Collection[int]) -> None:
        self._copies: dict[int, int] = {}
        if (parts := in_parts(step)) is not None:
            self._copies, dependences = (
                dict.fromkeys(parts.positions, parts.copies),
                Dependences(parts.kernel),
            )
            step = Step(dependences, Flow(dependences.footprints), step.gradients, seeded)
        self._assembled = assemble(step)
        sources = enumerate(slot.source for slot in self._assembled.inputs)
        linear = frozenset(n for n, source in sources if source and source.kind == "cotangent")
        self._launch = dataclasses.replace(export(self._assembled.kernel, settings), linear=linear)

    def terms(self, arguments: Arguments) -> Iterator[tuple[int, Any]]:
        """Runs the call, and gives each result with the operand to whose cotangent it adds."""
        operands = list(arguments.operands)
        for position, count in self._copies.items():
            operands[position] = lax.broadcast(operands[position], [count])
        given, assembled = dataclasses.replace(arguments, operands=operands), self._assembled
        axes = [axis for axis in assembled.axes if axis is not None]
        bounds = [arguments.bounds[axis] for axis in axes if axis in arguments.bounds]
        inputs = [_array(x.source, x.buffer.array, given) for x in assembled.inputs if x.source]
        for slot, result in zip(assembled.outputs, _bind(self._launch, [*bounds, *inputs])):
            if slot.gradient is not None:
                yield slot.gradient, result.sum(0) if slot.gradient in self._copies else result


class _ThroughTotals(Backward):
    """Goes back through the halves that `accumulators.split` gives."""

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
    return lax.convert_element_type(arguments.cotangents[source.position], type_.dtype)


def _unpadded(array: Any, padding: Padding) -> Any:
    return array[tuple(slice(low, size - high) for (low, high), size in zip(padding, array.shape))]


def _summed(terms: Iterable[tuple[int, Any]], operands: Sequence[Any]) -> dict[int, Any]:
    sums: dict[int, Any] = {}
    for position, term in terms:
        term = lax.convert_element_type(term, operands[position].dtype)
        sums[position] = sums[position] + term if position in sums else term
    return sums
