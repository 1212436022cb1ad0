"""Turns a kernel's ordered axes into loops in its body, for a target whose programs run together.

A block that moves during those loops becomes a `ref_block` of its whole array. One that stays where
it is, and that the steps keep updating, is copied to a local ref for as long as it stays, so that
`promotion` can carry it as a value.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import numpy as np

from ...core.language.specs import Element
from ..analysis.coverage import is_filled
from ..analysis.footprints import Footprints
from ..analysis.overlap import step_distances
from ..importer.kernel import whole_buffer
from ..importer.memory import read_whole, write_whole
from ..ir import AccessOp, Buffer, Kernel, Op, ProgramIdOp, RefType, Value
from ..ir.indexing import Access
from .promotion import is_one_value
from .tiling.budget import Budget
from .tiling.windows import Cutter

_MOST_MIRRORED = 1 << 18  # In elements. A block is copied as one value.


def loop_over_ordered_axes(
    kernel: Kernel, most_bytes: int, keeps_padding: bool, budget: Budget | None = None
) -> Kernel:
    """A dynamic one among those axes must have a step.

    Args:
        most_bytes: no larger block is worth a local copy.
        keeps_padding: whether what is written to a block's padding can be read back. That is
            undefined, but it works on a TPU, and kernels for one rely on it.
        budget: if the kernel is tiled, a large block is copied in tiles too.
    """
    looper = _Looper(kernel, most_bytes, keeps_padding, budget)
    return looper.run() if kernel.ordered_axes or looper.mirrored else kernel


class _Looper(Cutter):
    """Two kinds of buffer get a local copy. `kept` ones are written back whole when their block
    moves on. For `mirrored` ones, each write goes to the block too.

    A copy lasts for one iteration of the innermost loop with which its block may move. No other
    ref may reach the array: the copy would miss its writes, and only plain stores are mirrored.
    """

    def __init__(
        self, kernel: Kernel, most_bytes: int, keeps_padding: bool, budget: Budget | None
    ) -> None:
        super().__init__(kernel)
        self._budget = budget
        self._footprints, self._axes = Footprints(kernel), sorted(kernel.ordered_axes)
        self._counters: dict[int, Value] = {}
        self._depths = {x: self._depth_of(x) for x in kernel.buffers}
        self._arrays = {x: _as_a_whole(x) for x in kernel.buffers if self._depths[x]}
        self._blocks: dict[Value, Value] = {}  # By the old ref, for those that have a copy.
        written = [x for x in kernel.with_role("input", "output") if self._is_written_alone(x)]
        self.kept = {x.ref for x in written if self._is_worth_keeping(x, most_bytes)}
        self.mirrored = {x.ref for x in written if keeps_padding and self._rereads_padding(x)}
        if budget is not None:  # Writing a copy back once costs less than mirroring each write.
            self.kept |= {x.ref for x in written if x.ref in self.mirrored and self._can_keep(x)}
        self.mirrored -= self.kept

    def _depth_of(self, buffer: Buffer) -> int:
        """How many of the loops must have begun before it is known where the block is."""
        causes = self._footprints.variation.of([buffer.ref])
        if not all(isinstance(cause, int) for cause in causes):  # A table that the kernel changes.
            return len(self._axes)
        return max((n for n, axis in enumerate(self._axes, 1) if axis in causes), default=0)

    def _is_written_alone(self, buffer: Buffer) -> bool:
        """Whether plain stores change it, and nothing else reaches its array."""
        uses = self._footprints.of(self._footprints.memory[buffer.ref])
        is_alone = all(x.ref is buffer.ref and isinstance(x.op, AccessOp) for x in uses)
        return is_alone and any(x.writes for x in uses) and not any(x.commutes for x in uses)

    def _is_worth_keeping(self, buffer: Buffer, most_bytes: int) -> bool:
        # A block that is only written, and only at some steps, is best stored there and then.
        uses = self._footprints.through(buffer.ref)
        is_busy = any(x.reads or not x.place.conditions for x in uses)
        return (
            is_busy and is_one_value(self.kernel, buffer.ref, most_bytes) and self._can_keep(buffer)
        )

    def _can_keep(self, buffer: Buffer) -> bool:
        footprints, resting = self._footprints, self._axes[self._depths[buffer] :]
        if not resting:
            return False
        # All of the block is written back, so no element may be another program's, or undefined.
        if is_filled(footprints, footprints.whole_block(buffer.ref), resting):
            return True
        return (buffer.role == "input" or buffer.alias is not None) and self._is_private(buffer)

    def _is_private(self, buffer: Buffer) -> bool:
        """Whether the blocks of different programs are proved to share no element."""
        block = self._footprints.whole_block(buffer.ref)
        distances = enumerate(step_distances(self._footprints, block, block) or ())
        return all(x == (0, 0) or axis in self._axes for axis, x in distances)

    def _rereads_padding(self, buffer: Buffer) -> bool:
        dims = zip(buffer.block, buffer.array.shape)
        overhangs = any(isinstance(x, Element) or size % max(x.block_size, 1) for x, size in dims)
        is_modest = buffer.ref.size <= _MOST_MIRRORED
        return (
            overhangs and is_modest and any(x.reads for x in self._footprints.through(buffer.ref))
        )

    def run(self) -> Kernel:
        buffers = tuple(self._arrays.get(x) or self.rewrite_buffer(x) for x in self.kernel.buffers)
        with self.region() as body:
            self._nest(0)
        return self.kernel.replace(buffers=buffers, body=body)

    def _nest(self, depth: int) -> None:
        """Appends what happens inside the first `depth` loops."""
        here = [x for x in self.kernel.buffers if self._depths[x] == depth]
        for buffer in here if depth else ():
            self.mapping[buffer.ref] = self._block(buffer)
        for buffer in here:
            if buffer.ref in self.kept or buffer.ref in self.mirrored:
                self._copy_in(buffer)
        if depth == len(self._axes):
            self.rewrite_ops(self.kernel.body.ops)
        else:
            axis, self.location = self._axes[depth], self.kernel.location
            with self.counting(self.grid_query("num_programs", axis)) as self._counters[axis]:
                self._nest(depth + 1)
        for buffer in here:
            if buffer.ref in self.kept:
                self.location, local = buffer.location, self.mapping[buffer.ref]
                self._copy_whole(local, self._blocks[buffer.ref])

    def _block(self, buffer: Buffer) -> Value:
        self.rewrite_ops(buffer.index_map.ops)
        self.location = buffer.location
        operands = [self._arrays[buffer].ref, *self.lookup(buffer.index_map.results)]
        (block,) = self.add("ref_block", operands, [buffer.ref.type], {"block": buffer.block})
        block.name = buffer.ref.name
        return block

    def _copy_in(self, buffer: Buffer) -> None:
        self.location = buffer.location
        (block,), (local,) = self.lookup([buffer.ref]), self.add("alloc", (), [buffer.ref.type])
        local.name, self.mapping[buffer.ref] = buffer.ref.name, local
        self._copy_whole(block, local)
        self._blocks[buffer.ref] = block

    def _copy_whole(self, source: Value, destination: Value) -> None:
        if self._budget is not None and self._budget.is_large(source.shape):
            self.copy_in_tiles(source, destination, self._budget.tile_of(source.shape))
        else:
            write_whole(self, destination, read_whole(self, source))

    def rewrite_op(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        if isinstance(op, ProgramIdOp) and op.axis in self._axes:
            # An index map may hold one that its result does not change with.
            return [self._counters.get(op.axis) or self.constant(0, np.int32)]
        results = self.copy(op, operands)
        if any(view.root in self.mirrored for view in op.writes):
            self._mirror(op.operands[0], Access.unpack(operands, op.params))
        return results

    def _mirror(self, old: Value, access: Access) -> None:
        """Repeats on the block a write that has just been made to its copy."""
        ref = self._blocks[old.root]
        for view in reversed(access.ref.views):
            (ref,) = self.copy(view, [ref, *view.operands[1:]])
        self.store(access.replace(ref=ref), access.values[0])


def _as_a_whole(buffer: Buffer) -> Buffer:
    type_ = RefType(buffer.array.shape, buffer.array.dtype, buffer.ref.space)
    whole = whole_buffer(buffer.role, type_, buffer.ref.name, buffer.origin)
    return dataclasses.replace(buffer, ref=whole.ref, block=whole.block, index_map=whole.index_map)
