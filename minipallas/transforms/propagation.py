"""Asks JAX's partitioner how it will shard a call's operands over automatic axes.

Shardy decides that after lowering, and libtpu cannot call back into Python while it does. So the
first such call in a program has the whole program lowered once more, as a trial. There each call is
a placeholder that tells Shardy which dimensions go together. Shardy then runs on the trial, and the
real lowering goes on with its answers.
Any answer gives the right value, since XLA moves an operand that is not where the call expects it.
"""

from __future__ import annotations

import contextvars
import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxlib.mlir import ir, passmanager
from jaxlib.mlir.dialects import sdy, stablehlo

from ..core import compat
from ..core.calls.launch import Launch
from .shares import Spec
from .tilings import tilings_of

_PLACEHOLDER = "minipallas_placeholder"


class Answer(NamedTuple):
    """The sizes of the mesh's axes, and a spec for each input and output."""

    sizes: dict[Any, int]
    specs: list[Spec]


@dataclasses.dataclass
class _Lowering:
    """One pass over a program. Its calls are numbered in the order in which they are lowered."""

    answers: dict[int, Answer] = dataclasses.field(default_factory=dict)
    calls: int = 0


_trial: contextvars.ContextVar[_Lowering | None] = contextvars.ContextVar("trial", default=None)


def is_asking() -> bool:
    """Whether a call should be lowered to a `placeholder`."""
    return _trial.get() is not None


def next_answer(ctx: Any) -> Answer | None:
    """The shardings of the call that is being lowered, or None if Shardy has not said."""
    notes = compat.program_notes(ctx)
    if _Lowering not in notes:
        notes[_Lowering] = _Lowering(_answers_from_a_trial() if compat.uses_shardy() else {})
    lowering = notes[_Lowering]
    lowering.calls += 1
    return lowering.answers.get(lowering.calls)


def _answers_from_a_trial() -> dict[int, Answer]:
    token = _trial.set(_Lowering())
    try:
        module = compat.lower_enclosing_program()
    finally:
        _trial.reset(token)
    return {} if module is None else _propagate(module)


def placeholder(launch: Launch, inputs: Sequence[ir.Value], types: Sequence[ir.Type]) -> list[Any]:
    """Each input first goes through an op of its own, on which Shardy will write its sharding."""
    lowering = _trial.get()
    assert lowering is not None
    lowering.calls += 1

    def emit(position: int, operands: Any, results: Any, factors: Any, sizes: Any) -> list[Any]:
        maps = [
            sdy.TensorMappingAttr.get([sdy.DimMappingAttr.get(dim) for dim in array])
            for array in factors
        ]
        rule = sdy.OpShardingRuleAttr.get(
            factor_sizes=sizes,
            operand_mappings=maps[: len(operands)],
            result_mappings=maps[len(operands) :],
            is_custom=True,
        )
        call = compat.custom_call(
            _PLACEHOLDER,
            result_types=results,
            operands=operands,
            has_side_effect=True,
            extra_attributes={
                "sdy.sharding_rule": rule,
                _PLACEHOLDER: ir.DenseI64ArrayAttr.get([lowering.calls, position]),
            },
        )
        return list(call.results)

    marked = []
    for position, value in enumerate(inputs):
        shape = ir.RankedTensorType(value.type).shape
        same = [[dim] for dim in range(len(shape))]
        marked += emit(position, [value], [value.type], [same, same], shape)
    factors, sizes = _factors(launch)
    # A rule needs an operand and a result, so there is a spare scalar of each.
    spare = stablehlo.constant(ir.DenseElementsAttr.get(np.zeros((), np.int32)))
    factors = [*factors[: len(inputs)], [], *factors[len(inputs) :], []]
    return emit(len(inputs), [*marked, spare], [*types, spare.type], factors, sizes)[:-1]


def _factors(launch: Launch) -> tuple[list[list[list[int]]], list[int]]:
    """Each dimension of each operand as a product of numbered factors, and the factors' sizes.

    Dimensions that one axis tiles share their leading factors, as far as their blocks line up.
    """
    tilings, sizes = tilings_of(launch), list[int]()

    def new_factor(size: int) -> int:
        sizes.append(size)
        return len(sizes) - 1

    leading: dict[tuple[int, int], list[int]] = {}
    longest: dict[int, tuple[int, list[int]]] = {}
    for axis, count in sorted(set(tilings.tiled.values())):
        before, factors = longest.get(axis, (1, []))
        if axis not in tilings.obstacles and count > before and count % before == 0:
            leading[axis, count] = [*factors, new_factor(count // before)]
            longest[axis] = count, leading[axis, count]

    def factors_of(position: int, dim: int, size: int) -> list[int]:
        shared = leading.get(tilings.tiled.get((position, dim), (-1, 0)), [])
        rest = size // math.prod(sizes[factor] for factor in shared)
        return shared if shared and rest == 1 else [*shared, new_factor(rest)]

    shapes = [launch.array_aval(x).shape for x in (*launch.inputs, *launch.outputs)]
    return [
        [factors_of(position, dim, size) for dim, size in enumerate(shape)]
        for position, shape in enumerate(shapes)
    ], sizes


def _propagate(module: ir.Module) -> dict[int, Answer]:
    with module.context:
        pipeline = passmanager.PassManager.parse("builtin.module(sdy-propagation-pipeline)")
        try:
            pipeline.run(module.operation)
        except ir.MLIRError:  # It takes no program that has a symbolic shape anywhere.
            return {}
    symbols = ir.SymbolTable(module.operation)
    # Shardy copies a function for each way in which its callers are sharded.
    copies: dict[tuple[int, Any], dict[int, Answer]] = {}
    for op in _placeholders(module):
        call, position = ir.DenseI64ArrayAttr(op.attributes[_PLACEHOLDER])
        copies.setdefault((call, op.block), {})[position] = _shardings(op, symbols)
    answers: dict[int, list[Answer]] = {}
    for (call, _), parts in copies.items():
        sizes = next((part.sizes for part in parts.values() if part.sizes), {})
        *specs, _spare = (spec for _, part in sorted(parts.items()) for spec in part.specs)
        answers.setdefault(call, []).append(Answer(sizes, specs))
    return {call: max(each, key=_sharded_dimensions) for call, each in answers.items()}


def _sharded_dimensions(answer: Answer) -> int:
    return sum(bool(names) for spec in answer.specs for names in spec)


def _placeholders(module: ir.Module) -> Iterator[Any]:
    pending = [module.operation]
    while pending:
        op = pending.pop()
        if _PLACEHOLDER in op.attributes:
            yield op
        pending += [inner.operation for region in op.regions for block in region for inner in block]


def _shardings(op: Any, symbols: ir.SymbolTable) -> Answer:
    if "sdy.sharding" not in op.attributes:
        return Answer({}, [((),) * ir.RankedTensorType(x.type).rank for x in op.results])
    sizes, specs = {}, list[Spec]()
    for each in sdy.TensorShardingPerValueAttr(op.attributes["sdy.sharding"]).shardings:
        sharding = sdy.TensorShardingAttr(each)
        mesh = symbols[ir.FlatSymbolRefAttr(sharding.mesh_or_ref).value].attributes["mesh"]
        if axes := [sdy.MeshAxisAttr(axis) for axis in sdy.MeshAttr(mesh).axes]:
            sizes = {axis.name: axis.size for axis in axes}
        dims = map(sdy.DimensionShardingAttr, sharding.dimension_shardings)
        specs.append(tuple(tuple(map(_axis_name, dim.axes)) for dim in dims))
    return Answer(sizes, specs)


def _axis_name(attribute: ir.Attribute) -> str:
    axis = sdy.AxisRefAttr(attribute)
    return axis.name if axis.sub_axis_info is None else f"part of {axis.name}"
