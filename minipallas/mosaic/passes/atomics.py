"""Prepares a kernel whose atomics are to become plain loads and stores.

That is right if no two steps run at once, and if each step finds its blocks as the earlier steps
left them. So the grid runs on one core, and a block that it may come back to is read in again.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from ...core.dtypes import has_tangent
from ...core.errors import MinipallasError, UnsupportedOpError
from ...lowering.analysis.footprints import Footprints
from ...lowering.ir import AtomicOp, Kernel, Op, Trait, Value
from ...lowering.ir.indexing import Access, Gather
from ...lowering.rewriter import Rewriter
from ..hardware import Tpu
from .adaptations import read_in_again
from .cores import cores_cooperate, on_one_core

# A scatter compares each of its terms with each place that it could go to, up to this many pairs.
_MOST_PAIRS = 1 << 20


def _atomics(kernel: Kernel) -> list[Op]:
    return [op for op in kernel.body.walk() if op.has(Trait.ATOMIC)]


def has_atomics(kernel: Kernel) -> bool:
    return bool(_atomics(kernel))


def _shared_atomics(kernel: Kernel) -> list[Op]:
    """Those on operands and results. Each core has scratch of its own."""
    arrays = {buffer.ref for buffer in kernel.buffers if buffer.role != "scratch"}
    return [op for op in _atomics(kernel) if op.operands[0].root in arrays]


def atomics_between_cores(kernel: Kernel, target: Tpu) -> Iterator[MinipallasError]:
    for op in _shared_atomics(kernel)[:1] if cores_cooperate(kernel) else ():
        yield UnsupportedOpError(
            target=target.label,
            op=op.describe(),
            reason="its cores signal each other and so run at once, and they have no atomics",
            remedy="Let each core update its own part of the array, or use a mesh of one core.",
            location=op.location,
        )


def order_atomics(kernel: Kernel) -> Kernel:
    footprints = Footprints(kernel)
    updated = {footprints.memory[op.operands[0].root] for op in _shared_atomics(kernel)}
    outputs = [x.ref for x in kernel.outputs if footprints.memory[x.ref] in updated]
    kernel = read_in_again(_Scatters(kernel).run(), outputs)
    return on_one_core(kernel) if updated and not cores_cooperate(kernel) else kernel


class _Scatters(Rewriter):
    """Makes one scatter of a sum whose old values are not wanted, in place of a loop."""

    def __init__(self, kernel: Kernel) -> None:
        super().__init__(kernel)
        ops = list(kernel.body.walk())
        self._used = {x for op in ops for x in op.operands}
        self._used.update(x for op in ops for region in op.regions for x in region.results)

    def rewrite_op(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        is_sum = isinstance(op, AtomicOp) and op.kind == "add" and op.rule is None
        if not is_sum or op.result in self._used:
            return self.copy(op, operands)
        access = Access.unpack(operands, op.params)
        # A scatter rounds once, where atomics would round a narrow float after every term.
        is_narrow = has_tangent(access.ref) and access.ref.dtype.itemsize < 4
        if access.ref.space == "smem" or is_narrow or _pairs(access) > _MOST_PAIRS:
            return self.copy(op, operands)
        self.add("addupdate", operands, (), access.pack()[1])
        return ()


def _pairs(access: Access) -> int:
    """Under a mask, a scatter takes every dimension for one that an array indexes."""
    if not access.index.has_arrays:
        return 0
    dims = zip(access.index.dims, access.ref.shape)
    places = (size for dim, size in dims if isinstance(dim, Gather) or access.mask is not None)
    return math.prod(access.index.shape) * math.prod(places)
