"""Estimates how much of its registers a lowered kernel fills with matrices.

A compiler computes most elementwise ops a few elements at a time, just where they are used. It
cannot do that for what a dot gives or a loop carries, nor for what is computed from those.
"""

from __future__ import annotations

from ..lowering.ir import DotOp, Kernel, Op, Region, Trait, Value
from .rules.registry import padded_bytes


def held_bytes(kernel: Kernel) -> int:
    """The most bytes of such values that are alive while a dot runs."""
    return _peak(kernel.body, set())


def _peak(region: Region, held: set[Value]) -> int:
    """`held` gains the values of `region` that take registers. The result counts only those."""
    own = {x for x in region.args if x.ndim}
    held |= own
    inner = {}
    for op in region.ops:
        inner[op] = max((_peak(each, held) for each in op.regions), default=0)
        is_derived = op.has(Trait.ELEMENTWISE) and not held.isdisjoint(op.operands)
        if is_derived or op.regions or isinstance(op, DotOp):
            own.update(op.results)
            held.update(op.results)
    alive, peak = own.intersection(region.results), 0
    for position, op in reversed(list(enumerate(region.ops))):
        alive.difference_update(op.results)
        alive.update(own & _used_inside(op))
        if isinstance(op, DotOp) or inner[op]:
            is_new = isinstance(op, DotOp) and not _accumulates(
                op, region.ops[position + 1 :], held
            )
            made = padded_bytes(op.result) if is_new else inner[op]
            peak = max(peak, made + sum(map(padded_bytes, alive)))
        alive.update(own.intersection(op.operands))
    return peak


def _used_inside(op: Op) -> set[Value]:
    return {x for region in op.regions for each in region.walk() for x in each.operands}


def _accumulates(dot: Op, later: list[Op], held: set[Value]) -> bool:
    """Whether its result is at once added to a total, which a tensor core does in place."""
    return any(
        op.name == "add" and dot.result in op.operands and held.issuperset(op.operands)
        for op in later[:1]
    )
