"""Finds the ops that keep a kernel from being linear, though their pullbacks need no value.

A pullback that needs the value of an operand shows any other.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator

from ...core.dtypes import has_tangent
from ...lowering.analysis.footprints import Footprints
from ...lowering.ir import AccessOp, Op, SortOp, Trait, Value, ViewOp
from .custom import has_own_rule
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
    if isinstance(op, AccessOp):
        view = op.ref
        is_bitcast = any(x.result.dtype != view.root.dtype for x in view.views)
        return is_bitcast and not varying.isdisjoint([flow.memory(view), *op.operands[1:]])
    if op.regions or isinstance(op, ViewOp) or varying.isdisjoint(op.operands):
        return False
    if isinstance(op, SortOp):
        return not varying.isdisjoint(op.operands[: op.params["num_keys"]])
    is_discrete = not all(map(has_tangent, op.results))
    # A rule of the user's need not be the function's true derivative.
    return is_discrete or has_own_rule(op) or op.has(Trait.JUMPS)


def _influences(flow: Flow, op: Op) -> Iterator[tuple[Value, Value]]:
    """All that it takes may change all that it gives, if only as a condition, mask or index."""
    causes = [*op.operands, *map(flow.memory, op.reads)]
    causes += (result for region in op.regions for result in region.results)
    return itertools.product(causes, _effects(flow, op))


def _effects(flow: Flow, op: Op) -> list[Value]:
    written = [*op.writes, *(x for region in op.regions for x in region.refs_written())]
    args = [arg for region in op.regions for arg in region.args]
    return [*op.results, *args, *map(flow.memory, written)]
