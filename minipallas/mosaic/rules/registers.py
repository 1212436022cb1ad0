"""Guesses at how libtpu will lay a value out in registers, from the ops that made it."""

from __future__ import annotations

import numpy as np

from ...lowering.ir import LoadOp, ReductionOp, Trait, Value
from ..capabilities import bits

_DEEPEST = 6


def is_replicated(value: Value, depth: int = _DEEPEST) -> bool:
    """Whether one sublane or one lane of each register may stand for all of them."""
    op = value.producer
    if op is None or isinstance(op, LoadOp) or op.regions or depth == 0:
        return False
    if op.has(Trait.SPREADS) or isinstance(op, ReductionOp):
        return True
    return all(not x.ndim or is_replicated(x, depth - 1) for x in op.operands)


def is_packed_mask(mask: Value, depth: int = _DEEPEST) -> bool:
    """Whether a mask may have several bits for each word, as it compares narrow values."""
    op = mask.producer
    if op is None or not mask.ndim or depth == 0:
        return False
    if op.has(Trait.COMPARISON):
        return bits(op.dtype) < 32
    return any(
        x.dtype == np.bool_ and is_packed_mask(x, depth - 1) for x in op.operands if not x.is_ref
    )
