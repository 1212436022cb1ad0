"""Finds the axes along which vectorising would cost more than it saves.

Vectorised programs all run every branch that any takes, and every iteration of the longest loop.
"""

from __future__ import annotations

import math

import numpy as np

from ...lowering.analysis.footprints import Footprints
from ...lowering.analysis.linear import Axis, evaluate
from ...lowering.analysis.replay import is_known
from ...lowering.analysis.variation import may_change_along
from ...lowering.ir import AccessOp, CondOp, LoopOp, Op
from ..work import XLA_STEP, region_work

_RARE = 8
_SAMPLES = 1024


def wasteful_axes(footprints: Footprints) -> dict[int, str]:
    """The axes that are not worth vectorising, each with the reason."""
    found, sizes = dict[int, str](), footprints.kernel.sizes
    for op in footprints.kernel.body.walk():
        if isinstance(op, LoopOp) and _keeps_large_refs(op):
            causes = footprints.variation.of(op.deciders)
            axes = (axis for axis in range(len(sizes)) if may_change_along(causes, axis))
            found |= dict.fromkeys(
                axes, "a loop that writes has a different length in each program"
            )
        elif isinstance(op, CondOp):
            found |= dict.fromkeys(_rare_along(footprints, op), "few programs take a costly branch")
    return {axis: reason for axis, reason in found.items() if sizes[axis] != 1}


def _keeps_large_refs(loop: Op) -> bool:
    """Whether a loop writes small parts of a large ref.

    Vectorised, each iteration would choose between the old and the new contents of all the ref.
    """
    writes = (op for region in loop.regions for op in region.walk() if isinstance(op, AccessOp))
    return any(
        view.root.size > max(XLA_STEP, _RARE * math.prod(op.access.index.shape))
        for op in writes
        for view in op.writes
    )


def _rare_along(footprints: Footprints, branch: CondOp) -> list[int]:
    costs = list(map(region_work, branch.regions))
    if max(costs) < _RARE * XLA_STEP:
        return []
    form, sizes = footprints.forms.of(branch.index), footprints.kernel.sizes
    axes = {leaf.number for leaf in form.leaves() if isinstance(leaf, Axis)}
    if not is_known(form, ()) or not axes:
        return []
    rng = np.random.default_rng(0)
    taken = evaluate(
        form, {Axis(axis): rng.integers(sizes[axis] or 1, size=_SAMPLES) for axis in axes}
    )
    return (
        list(axes) if np.mean(np.take(costs, np.asarray(taken, int))) * _RARE < max(costs) else []
    )
