"""Makes an aliased input and its output act as one array, although each has its own buffer.

A TPU fetches an input's block when its index changes, and a step ahead. It never fetches an
output's block, and writes all of it back when its index changes. The steps between two changes
are a *visit*. A kernel that fills its output's block in each visit, and reads from the input only
what no step has written, needs nothing. Any other starts each visit by copying the block in.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from ...core.errors import UnsupportedKernelError
from ...lowering.analysis.coverage import is_filled, reads_only_what_it_wrote
from ...lowering.analysis.footprints import Footprints
from ...lowering.analysis.index_maps import has_a_block_for_each_run, resting_axes
from ...lowering.analysis.overlap import MOST_PAIRS, may_follow
from ...lowering.importer.control import counted_loop
from ...lowering.ir import Buffer, Kernel, Op, ProgramIdOp, Value
from ...lowering.ir.indexing import Access, Dim, Index, Point, Range
from ...lowering.passes.block_checks import is_read_in
from ...lowering.passes.snapshots import stale_inputs
from ...lowering.rewriter import Rewriter
from ..call_params import buffer_count
from ..chips import TpuInfo
from ..layouts import Layout

_ELEMENTS_AT_ONCE, _ROWS_AT_ONCE = 1 << 17, 32


def share_a_window(footprints: Footprints, source: Buffer, output: Buffer) -> bool:
    """Whether the two refs are the same part of the array, in the same memory, at every step."""
    a, b = (footprints.whole_block(buffer.ref).block for buffer in (source, output))
    spaces = {buffer.ref.space.replace("default", "vmem") for buffer in (source, output)}
    return a == b and source.block == output.block and len(spaces) == 1


def is_restored(footprints: Footprints, output: Buffer) -> bool:
    """Whether every visit starts from all that earlier visits wrote, however recently.

    An aliased pair with one buffer each is written back before it is fetched again.
    """
    if is_read_in(output) or output.alias is None:
        return is_read_in(output)
    source = footprints.kernel.buffers[output.alias]
    is_synchronous = buffer_count(source) == buffer_count(output) == 1
    return is_synchronous and share_a_window(footprints, source, output)


def needs_no_old_contents(
    footprints: Footprints, output: Buffer, axes: Sequence[int] | None = None
) -> bool:
    """Whether each visit is proved to write all of its block, and to read only what it wrote.

    With `axes`, a visit lasts only for a run along those.
    """
    axes = resting_axes(footprints, output) if axes is None else axes
    if not reads_only_what_it_wrote(footprints, output.ref, axes):
        return False
    return is_filled(footprints, footprints.whole_block(output.ref), axes)


def may_read_what_was_written(footprints: Footprints, source: Buffer, output: Buffer) -> bool:
    """Whether the input may be read where an earlier step wrote the output."""
    reads = [use for use in footprints.through(source.ref) if use.reads]
    writes = [use for use in footprints.through(output.ref) if use.writes]
    if len(reads) * len(writes) > MOST_PAIRS:
        return True
    return any(may_follow(footprints, write, read) for write in writes for read in reads)


def with_alike_layouts(kernel: Kernel, info: TpuInfo) -> Kernel:
    """An unused aliased input gets its output's window, if libtpu would see two shapes."""
    used = {x for op in kernel.walk() for x in op.operands}
    buffers = list(kernel.buffers)
    for source, output in kernel.aliases:
        if source.is_windowed == output.is_windowed:
            continue
        if Layout.of(source, info).axes == Layout.of(output, info).axes:
            continue
        if source.ref in used or source.role != "input":
            raise UnsupportedKernelError(
                target=f"TPU {info.chip_version}",
                kernel=kernel.name,
                reason=f"{source.label} and its alias need two layouts, as only one has blocks",
                remedy="Give both the same BlockSpec, or give the array two dimensions of its own.",
                location=source.location,
            )
        buffers[buffers.index(source)] = _window_of(output, source)
    return kernel if buffers == list(kernel.buffers) else kernel.replace(buffers=tuple(buffers))


def _window_of(output: Buffer, source: Buffer) -> Buffer:
    """An input like `source`, which has the blocks of `output`."""
    ref = Value(output.ref.type, name=source.ref.name)
    changes: Any = {"role": "input", "ref": ref, "origin": source.origin, "alias": None}
    changes |= {"pipeline_mode": None, "result_space": source.result_space}
    return dataclasses.replace(output, **changes)


def join_aliases(kernel: Kernel) -> Kernel:
    for position in range(len(kernel.aliases)):
        kernel = _joined(kernel, *kernel.aliases[position])
    return kernel


def _joined(kernel: Kernel, source: Buffer, output: Buffer) -> Kernel:
    if not output.is_windowed:
        return kernel
    footprints = Footprints(kernel)
    is_fresh = is_read_in(output) or needs_no_old_contents(footprints, output)
    if not share_a_window(footprints, source, output):
        return kernel if is_fresh else _with_old_contents(kernel, footprints, source, output)
    is_written = any(use.writes for use in footprints.through(source.ref))
    sees_output = is_written or may_read_what_was_written(footprints, source, output)
    if is_fresh and not sees_output:
        return kernel
    joiner = _Joiner(kernel, footprints, output)
    if sees_output and source in stale_inputs(footprints):
        return joiner.run_with(source.ref, refreshes=True)
    if sees_output:
        joiner.mapping[source.ref] = output.ref
    return joiner.run_with(source.ref)


def _with_old_contents(
    kernel: Kernel, footprints: Footprints, source: Buffer, output: Buffer
) -> Kernel:
    """Gives the kernel an input with the output's window, to copy each block from."""
    window = _window_of(output, source)
    is_unused = not any(x is source.ref for op in kernel.walk() for x in op.operands)
    if is_unused and source.role == "input":
        wider = kernel.replace(buffers=tuple(window if x is source else x for x in kernel.buffers))
    else:
        wider = kernel.with_copy_of(source, window)
    return _Joiner(wider, footprints, output).run_with(window.ref)


class _Joiner(Rewriter):
    def __init__(self, kernel: Kernel, footprints: Footprints, output: Buffer) -> None:
        super().__init__(kernel)
        self._footprints, self._output = footprints, output

    def run_with(self, source: Value, refreshes: bool = False) -> Kernel:
        """The kernel, with each visit starting from the block of `source`.

        With `refreshes`, a visit's later steps start by copying the output to the input.
        """
        output, self.location = self._output.ref, self._output.location
        with self.region() as body:
            is_first = self._starts_a_visit()
            with self.region() as first:
                if not is_read_in(self._output):
                    self._copy(source, output)
                elif refreshes:
                    self._copy(output, source)
            with self.region() as later:
                if refreshes:
                    self._copy(output, source)
            if is_first.constant:
                self.ops += first.ops
            else:
                self.add("cond", [is_first], (), regions=[later, first])
            self.rewrite_ops(self.kernel.body.ops)
        return self.kernel.replace(body=body)

    def _copy(self, source: Value, target: Value, done: tuple[Dim, ...] = ()) -> None:
        """Copies a block, in a loop if it would be too much code at once."""
        rest = source.shape[len(done) :]
        in_smem = source.space == "smem"
        rows = 1 if in_smem or len(rest) > 2 else _ROWS_AT_ONCE
        is_large = in_smem or (len(rest) > 1 and math.prod(rest) > _ELEMENTS_AT_ONCE)
        if not (rest and is_large) or rest[0] % rows:
            index = Index((*done, *Index.whole(rest).dims))
            self.store(Access(target, index), self.load(Access(source, index)))
            return

        def body(counter: Value, _: Sequence[Value]) -> Sequence[Value]:
            part = Point(counter) if rows == 1 else Range(self.apply(lax.mul, counter, rows), rows)
            self._copy(source, target, (*done, part))
            return ()

        zero, count = (self.constant(n, np.int32) for n in (0, rest[0] // rows))
        counted_loop(self, zero, count, (), body)

    def _starts_a_visit(self) -> Value:
        point = [self.grid_query("program_id", axis) for axis in range(len(self.grid))]
        if has_a_block_for_each_run(self._footprints, self._output):
            resting = [point[axis] for axis in resting_axes(self._footprints, self._output)]
            return self.apply(_are_zero, *resting) if resting else self.constant(True, bool)
        sizes = [self.grid_query("num_programs", axis) for axis in range(len(self.grid))]
        before = self.call(_previous_point, *point, *sizes)
        moves = (self.apply(lax.ne, *pair) for pair in zip(*map(self._block_at, (point, before))))
        return functools.reduce(
            functools.partial(self.apply, lax.bitwise_or), moves, self.apply(_are_zero, *point)
        )

    def _block_at(self, point: Sequence[Value]) -> list[Value]:
        evaluator = _AtPoint(self.kernel, point)
        evaluator.rewrite_ops(self._output.index_map.ops)
        self.ops += evaluator.ops
        return evaluator.lookup(self._output.index_map.results)


class _AtPoint(Rewriter):
    """Copies an index map for another point of the grid."""

    def __init__(self, kernel: Kernel, point: Sequence[Value]) -> None:
        super().__init__(kernel)
        self._point = point

    def rewrite_op(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        if isinstance(op, ProgramIdOp):
            return [self._point[op.axis]]
        return self.copy(op, operands)


def _are_zero(*indices: Any) -> Any:
    return functools.reduce(lax.bitwise_or, indices) == 0


def _previous_point(*indices_then_sizes: Any) -> list[Any]:
    """The grid point before this one. Before the first comes the last."""
    rank = len(indices_then_sizes) // 2
    point, borrows = list(indices_then_sizes[:rank]), np.True_
    for axis in reversed(range(rank)):
        index, size = point[axis], indices_then_sizes[rank + axis]
        point[axis] = jnp.where(borrows, jnp.where(index == 0, size, index) - 1, index)
        borrows = borrows & (index == 0)
    return point
