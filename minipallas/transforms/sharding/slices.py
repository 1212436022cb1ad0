"""The ops of a step that some of its writes need, and copies of a step with just those."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Iterable, Mapping, Sequence

from ...lowering.analysis.coverage import is_written_first
from ...lowering.analysis.footprints import Footprints
from ...lowering.ir import AllocOp, Buffer, Kernel, Op, ProgramIdOp, Region, Value
from ...lowering.rewriter import Rewriter


@dataclasses.dataclass
class Slice:
    """`reads` and `writes` are the memories that its `ops` use, other than temporaries."""

    ops: set[Op]
    reads: set[Value]
    writes: set[Value]

    @property
    def memories(self) -> set[Value]:
        return self.reads | self.writes


class Slicer:
    """
    Attributes:
        temporaries: the memories that carry nothing from step to step. A slice that reads one
            makes all the writes to it, so slices share nothing through it.
    """

    def __init__(self, footprints: Footprints) -> None:
        self._body, self._memory = footprints.kernel.body, footprints.memory
        self.temporaries = {op.result for op in self._body.walk() if isinstance(op, AllocOp)}
        for ref in (buffer.ref for buffer in footprints.kernel.with_role("scratch")):
            if all(is_written_first(footprints, x) for x in footprints.of(ref) if x.reads):
                self.temporaries.add(ref)

    def of(self, writes: Iterable[Op | None]) -> Slice:
        ops, values = {op for op in writes if op is not None}, set[Value]()

        def visit(region: Region) -> bool:
            for op in reversed(region.ops):
                has_inner = any([visit(inner) for inner in op.regions])
                fills = any(x.root in self.temporaries and x.root in values for x in op.writes)
                if op in ops or has_inner or fills or not values.isdisjoint(op.results):
                    ops.add(op)
                    values.update(op.operands, *(inner.results for inner in op.regions))
            return not ops.isdisjoint(region.ops)

        count = -1
        while count != (count := len(ops) + len(values)):
            visit(self._body)
        reads = {self._memory.get(x.root, x.root) for op in ops for x in op.reads}
        written = {self._memory.get(x.root, x.root) for op in ops for x in op.writes}
        return Slice(ops, reads - self.temporaries, written - self.temporaries)


class SliceCopier(Rewriter):
    """Copies parts of a kernel. An axis of the grid that is `fixed` has that index in the copy."""

    def __init__(self, kernel: Kernel) -> None:
        super().__init__(kernel)
        self._ops: Collection[Op] = ()
        self._fixed: Mapping[int, int] = {}

    def append(self, part: Slice, fixed: Mapping[int, int]) -> None:
        self._ops, self._fixed = part.ops, fixed
        self.rewrite_ops(self.kernel.body.ops)

    def buffer_at(self, buffer: Buffer, fixed: Mapping[int, int]) -> Buffer:
        self._ops, self._fixed = set(buffer.index_map.walk()), fixed
        return self.rewrite_buffer(buffer)

    def rewrite_op(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        if op not in self._ops:
            return ()
        if isinstance(op, ProgramIdOp) and op.axis in self._fixed:
            return [self.constant(self._fixed[op.axis], op.result.dtype)]
        return self.copy(op, operands)
