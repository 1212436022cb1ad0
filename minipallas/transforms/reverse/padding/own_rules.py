"""Runs a derivative rule of the user's as if its arrays held only their real elements.

Such a rule may do anything with a cotangent of 0, and may sum over rows itself. So the masks are
followed through its ops: a sum leaves out what is not real, and every gate is strict.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from ....lowering.analysis.footprints import Footprints
from ....lowering.importer import Importer
from ....lowering.ir import Kernel, Op, Region, Value
from ..custom import masks_of
from ..flow import Flow
from . import masks as rules
from .gates import made_finite, strict_gate
from .masks import Mask, all_of
from .tracking import Tracker

# What these leave out has this value. For any other op, that is 0.
_NEUTRAL = {"reduce_max": -np.inf, "reduce_min": np.inf, "reduce_prod": 1, "cumprod": 1}


def on_real_elements(
    kernel: Kernel, op: Op, pullback: Region, seeds: Mapping[int, Value], varied: Sequence[int]
) -> Region:
    """Rewrites the pullback of a `custom` op, a region without arguments.

    Args:
        op: has the operands that the region uses.
        seeds: the cotangents that it uses, by the position of their results.
        varied: the positions of the operands whose cotangents it returns.
    """
    kernel = kernel.replace(body=pullback)
    flow, (own, made) = Flow(Footprints(kernel)), masks_of(op)
    given = {seed: made[number] for number, seed in seeds.items()}
    doubted = flow.reached_from([*op.operands, *given])
    tracker = _RuleTracker(kernel, flow, doubted, flow.reached_from(given))
    with tracker.region() as region:
        # A cotangent on an element that is not to be real shows that the masks are too cautious.
        are_right = _are_right(tracker, given) if op.params["function"].masks_may_err else None
        if are_right is not None:
            own = [mask and tracker.apply(_unless, mask, are_right) for mask in own]
            given = {x: mask and tracker.apply(_or_used, mask, x) for x, mask in given.items()}
        for value, mask in (*zip(op.operands, own), *given.items()):
            tracker.with_mask(value, mask)
        tracker.rewrite_ops(pullback.ops)
        terms = [
            tracker.gated(term, all_of(tracker, [tracker.masks.get(term), own[position]]))
            for term, position in zip(tracker.lookup(pullback.results), varied)
        ]
        if are_right is not None:
            terms = [
                tracker.apply(made_finite, x, tracker.broadcast(are_right, x.shape)) for x in terms
            ]
        region.results = tuple(terms)
    return region


def _are_right(builder: Importer, masks: Mapping[Value, Mask]) -> Mask:
    """A scalar that says whether each cotangent is 0 wherever its mask is false."""
    return all_of(builder, (builder.apply(_is_zero_outside, x, m) for x, m in masks.items() if m))


def _or_used(mask: Any, cotangent: Any) -> Any:
    return mask | (cotangent != 0)


def _is_zero_outside(cotangent: Any, mask: Any) -> Any:
    return jnp.max((~mask & (cotangent != 0)).astype(np.float32), initial=0) == 0


def _unless(mask: Any, holds: Any) -> Any:
    return mask | ~holds


class _RuleTracker(Tracker):
    """`terms` are the old values that come of a cotangent."""

    gate = staticmethod(strict_gate)

    def __init__(self, kernel: Kernel, flow: Flow, doubted: set[Value], terms: set[Value]) -> None:
        super().__init__(kernel, flow, doubted)
        self._terms = terms

    def rewrite_op(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        """A sum of two cotangents is real where either is."""
        masks = list(map(self.masks.get, operands))
        if op.name not in ("add", "sub") or not self._terms.issuperset(op.operands):
            return super().rewrite_op(op, operands)
        if masks[0] is masks[1]:
            return super().rewrite_op(op, operands)
        either = self.apply(lax.bitwise_or, *masks) if all(masks) else None  # type: ignore[arg-type]
        (total,) = self.copy(op, list(map(self.gated, operands, masks)))
        return [self.with_mask(total, either)]

    def combine(self, op: Op, masks: list[Mask]) -> Sequence[Value]:
        found = rules.along_axes(self, op, masks, needs_all=False)
        operands = [self._neutral_where_absent(op, *pair) for pair in zip(op.operands, masks)]
        results = self.copy(op, operands)
        return [self.with_mask(self.gated(x, mask), mask) for x, mask in zip(results, found)]

    def _neutral_where_absent(self, op: Op, value: Value, mask: Mask) -> Value:
        if op.name not in _NEUTRAL or mask is None or not jnp.issubdtype(value.dtype, jnp.floating):
            return self.gated(value, mask)
        return self.apply(
            lax.select, mask, value, self.full(value.shape, _NEUTRAL[op.name], value.dtype)
        )
