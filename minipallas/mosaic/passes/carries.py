"""Finds what the integers that loops carry are multiples of. Only facts change.

A carry is first taken to be as aligned as its initial value. That guess is lowered until the body
keeps it, and then it holds at every iteration, by induction.
"""

from __future__ import annotations

from ...lowering.analysis.arithmetic import int_type
from ...lowering.analysis.integers import bounds_of, infer, known_multiple
from ...lowering.ir import Facts, Kernel, LoopOp, Region, Value
from ...lowering.rewriter import Rewriter


def carries_integers(kernel: Kernel) -> bool:
    """Whether some loop starts with an integer that is known to be even."""
    loops = (op for op in kernel.body.walk() if isinstance(op, LoopOp))
    return any(known_multiple(x) > 1 for loop in loops for x in loop.carry)


def align_carries(kernel: Kernel) -> Kernel:
    copy = Rewriter(kernel).run()
    _infer_again(copy.body)
    return copy


def _infer_again(region: Region) -> None:
    for op in region.ops:
        if isinstance(op, LoopOp):
            _settle(op)
            continue
        for inner in op.regions:
            _infer_again(inner)
        for position, result in enumerate(op.results):
            result.facts = infer(op, position) or result.facts


def _settle(loop: LoopOp) -> None:
    guess, kept = None, list(map(known_multiple, loop.carry))
    while guess != kept:
        guess = kept
        for region in loop.regions:
            _assume(loop.carry_in(region), guess)
            _infer_again(region)
        kept = list(map(min, guess, map(known_multiple, loop.body.results)))
    _assume(loop.results, kept)


def _assume(values: tuple[Value, ...], multiples: list[int]) -> None:
    for value, multiple in zip(values, multiples):
        if int_type(value.dtype):
            value.facts = Facts(bounds_of(value), multiple)
