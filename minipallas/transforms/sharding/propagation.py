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
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxlib.mlir import ir, passmanager
from jaxlib.mlir.dialects import sdy, stablehlo

from ...core import compat
from ...core.calls.launch import Launch
from .plans import shareable_axes
from .specs import Spec, SubAxis
from .tilings import tilings_of

_PLACEHOLDER = "minipallas_placeholder"


class Answer(NamedTuple):
    """The sizes of the mesh's axes, and the different ways in which the call is sharded.

    One lowering may serve several places. Each of the `uses` has a spec for each input and output,
    and the most sharded comes first.
    """

    sizes: dict[Any, int]
    uses: list[list[Spec]]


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

    def emit(operands: Any, results: Any, factors: Any, sizes: Any, **marks: Any) -> list[Any]:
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
            extra_attributes={"sdy.sharding_rule": rule, **marks},
        )
        return list(call.results)

    marked = []
    for value in inputs:
        shape = ir.RankedTensorType(value.type).shape
        same = [[dim] for dim in range(len(shape))]
        marked += emit([value], [value.type], [same, same], shape)
    factors, sizes = _factors(launch)
    # A rule needs an operand and a result, so there is a spare scalar of each.
    spare = stablehlo.constant(ir.DenseElementsAttr.get(np.zeros((), np.int32)))
    factors = [*factors[: len(inputs)], [], *factors[len(inputs) :], []]
    number = {_PLACEHOLDER: ir.DenseI64ArrayAttr.get([lowering.calls])}
    return emit([*marked, spare], [*types, spare.type], factors, sizes, **number)[:-1]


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
    shareable = shareable_axes(launch)
    for axis, count in sorted({x for each in tilings.tiled.values() for x in each}):
        before, factors = longest.get(axis, (1, []))
        if axis in shareable and count > before and count % before == 0:
            leading[axis, count] = [*factors, new_factor(count // before)]
            longest[axis] = count, leading[axis, count]

    def factors_of(position: int, dim: int, size: int) -> list[int]:
        known = itertools.takewhile(leading.__contains__, tilings.tiled.get((position, dim), ()))
        shared = [factor for tiling in known for factor in leading[tiling]]
        rest = size // math.prod(sizes[factor] for factor in shared)
        return shared if shared and rest == 1 else [*shared, new_factor(rest)]

    shapes = [launch.array_aval(x).shape for x in (*launch.inputs, *launch.outputs)]
    arrays = [
        [factors_of(position, dim, size) for dim, size in enumerate(shape)]
        for position, shape in enumerate(shapes)
    ]
    # Shardy takes no rule that has a factor to spare.
    used = sorted({factor for array in arrays for dim in array for factor in dim})
    renumbered = [[list(map(used.index, dim)) for dim in array] for array in arrays]
    return renumbered, [sizes[factor] for factor in used]


def _propagate(module: ir.Module) -> dict[int, Answer]:
    with module.context:
        pipeline = passmanager.PassManager.parse("builtin.module(sdy-propagation-pipeline)")
        try:
            pipeline.run(module.operation)
        except ir.MLIRError:  # It takes no program that has a symbolic shape anywhere.
            return {}
    symbols = ir.SymbolTable(module.operation)
    # Shardy copies a function for each way in which its callers are sharded.
    answers: dict[int, Answer] = {}
    for op in _placeholders(module):
        (call,) = ir.DenseI64ArrayAttr(op.attributes[_PLACEHOLDER])
        answer = answers.setdefault(call, Answer({}, []))
        ops = [*(x.owner.operation for x in list(op.operands)[:-1]), op]
        *specs, _spare = (spec for x in ops for spec in _shardings(x, symbols, answer.sizes))
        answer.uses.append(specs)
        answer.uses.sort(key=_sharded_dimensions, reverse=True)
    return answers


def _sharded_dimensions(specs: list[Spec]) -> int:
    return sum(bool(names) for spec in specs for names in spec)


def _placeholders(module: ir.Module) -> Iterator[Any]:
    pending = [module.operation]
    while pending:
        op = pending.pop()
        if _PLACEHOLDER in op.attributes:
            yield op
        pending += [inner.operation for region in op.regions for block in region for inner in block]


def _shardings(op: Any, symbols: ir.SymbolTable, sizes: dict[Any, int]) -> list[Spec]:
    """Those of the op's results. The axes of their mesh are put into `sizes`."""
    if "sdy.sharding" not in op.attributes:
        return [((),) * ir.RankedTensorType(x.type).rank for x in op.results]
    specs = list[Spec]()
    for each in sdy.TensorShardingPerValueAttr(op.attributes["sdy.sharding"]).shardings:
        sharding = sdy.TensorShardingAttr(each)
        mesh = symbols[ir.FlatSymbolRefAttr(sharding.mesh_or_ref).value].attributes["mesh"]
        if not sizes:
            sizes.update((x.name, x.size) for x in map(sdy.MeshAxisAttr, sdy.MeshAttr(mesh).axes))
        dims = map(sdy.DimensionShardingAttr, sharding.dimension_shardings)
        specs.append(tuple(tuple(map(_axis_name, dim.axes)) for dim in dims))
    return specs


def _axis_name(attribute: ir.Attribute) -> str | SubAxis:
    axis = sdy.AxisRefAttr(attribute)
    if axis.sub_axis_info is None:
        return axis.name
    part = sdy.SubAxisInfoAttr(axis.sub_axis_info)
    return SubAxis(axis.name, part.pre_size, part.size)
