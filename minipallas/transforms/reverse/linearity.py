"""Finds the ops that keep a kernel from being linear, though their pullbacks need no value.

A pullback that needs the value of an operand shows any other.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator

from ...core.derivatives import has_tangent
from ...lowering.analysis.footprints import Footprints
from ...lowering.ir import Op, Trait, Value
from ...lowering.ir.indexing import all_written, views_read, views_written
from .custom import custom_of
from .flow import Flow, reached


def first_jump(
    footprints: Footprints, varied: Iterable[Value], seeded: Iterable[Value]
) -> Op | None:
    """The first such op on a way from a `varied` ref to a `seeded` one."""
    flow, ops = Flow(footprints), list(footprints.kernel.body.walk())
    varying = set(filter(has_tangent, flow.reached_from(map(flow.memory, varied))))
    causes = [(effect, cause) for op in ops for cause, effect in _influences(flow, op)]
    needed = reached(map(flow.memory, seeded), causes)
    jumps = (op for op in ops if _jumps(flow, op, varying))
    return next((op for op in jumps if not needed.isdisjoint(_effects(flow, op))), None)


def _jumps(flow: Flow, op: Op, varying: set[Value]) -> bool:
    if op.has(Trait.ACCESS):
        view = op.operands[0]
        is_bitcast = any(x.result.dtype != view.root.dtype for x in view.views)
        return is_bitcast and not varying.isdisjoint([flow.memory(view), *op.operands[1:]])
    if op.regions or op.has(Trait.VIEW) or varying.isdisjoint(op.operands):
        return False
    if op.name == "sort":
        return not varying.isdisjoint(op.operands[: op.params["num_keys"]])
    is_discrete = not all(map(has_tangent, op.results))
    has_own_rule = custom_of(op) is not None  # That need not be the function's true derivative.
    return is_discrete or has_own_rule or op.has(Trait.JUMPS)


def _influences(flow: Flow, op: Op) -> Iterator[tuple[Value, Value]]:
    """All that it takes may change all that it gives, if only as a condition, mask or index."""
    causes = [*op.operands, *map(flow.memory, views_read(op))]
    causes += (result for region in op.regions for result in region.results)
    return itertools.product(causes, _effects(flow, op))


def _effects(flow: Flow, op: Op) -> list[Value]:
    written = [*views_written(op), *(x for region in op.regions for x in all_written(region))]
    args = [arg for region in op.regions for arg in region.args]
    return [*op.results, *args, *map(flow.memory, written)]
