"""Which buffers of narrow floats are given to libtpu as integers.

A scalar narrow float is held as an integer, and libtpu can reinterpret neither such a scalar nor a
memref of one dimension. So a buffer in SMEM that the kernel loads from or stores to holds integers.
Both ends of a DMA or an alias have one type, so the buffers that those tie to it do too.
"""

from __future__ import annotations

from ..lowering.ir import AccessOp, DmaOp, Kernel, RefBitcastOp, Value
from .capabilities import NARROW_FLOATS


def holder(ref: Value) -> Value:
    """The buffer, or the bitcast view of one, from which `ref` has its dtype."""
    return next((view.result for view in ref.views if isinstance(view, RefBitcastOp)), ref.root)


def held_as_bits(kernel: Kernel) -> set[Value]:
    """The `holder` of each ref whose narrow floats are integers in the module."""
    ops = list(kernel.walk())
    accessed = (op.ref for op in ops if isinstance(op, AccessOp) and op.ref.space == "smem")
    found = {holder(ref) for ref in accessed if ref.dtype in NARROW_FLOATS}
    ties = [{holder(op.source), holder(op.destination)} for op in ops if isinstance(op, DmaOp)]
    ties += [{source.ref, output.ref} for source, output in kernel.aliases]
    while more := {ref for tie in ties if tie & found for ref in tie - found}:
        found |= more
    return found
