"""Replaces the marks of `emit_pipeline` with guards, wherever the order of its blocks is in doubt.

The guards are made of ordinary ops, before any target has its say, so they hold on all of them.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from ....core.calls.launch import Launch
from ....core.errors import HazardError
from ....core.language.specs import Blocked, Squeezed
from ...analysis.variation import memory_of
from ...importer import Importer, import_kernel
from ...ir import Kernel, LoopOp, Op, PipelineBlockOp, PipelineStepOp, RefType, Value
from ...rewriter import Rewriter, drop_dead_code
from . import boxes
from .guards import (
    AliasGuard,
    FlightGuard,
    Guard,
    GuardWriter,
    OverlapGuard,
    ReturnGuard,
    Window,
    forbid,
    only_when,
    overwrites,
)
from .pipeline_steps import Step, is_the_same_view
from .records import Cells, Record

_CONSECUTIVE = "Make the steps that share a block consecutive"


def import_with_guards(launch: Launch, target: str) -> Kernel:
    """Imports a launch for `target`, with the guards of its pipelines."""
    importer = Importer(launch.grid, launch.mesh, launch.location)
    importer.keeps_pipeline_marks, importer.keeps_views = True, launch.mode == "checked"
    kernel = drop_dead_code(import_kernel(launch, importer))
    if "pipeline_step" not in launch.primitive_names:
        return kernel
    return drop_dead_code(_PipelineGuards(kernel, target).run())


def has_guards(launch: Launch) -> bool:
    """Whether a launch has a pipeline whose order is checked as it runs."""
    if "pipeline_step" not in launch.primitive_names:
        return False
    with_guards, without = (
        sum(op.name == "debug_check" for op in kernel.body.walk())
        for kernel in (import_with_guards(launch, "any target"), import_kernel(launch))
    )
    return with_guards > without


class _PipelineGuards(GuardWriter):
    def __init__(self, kernel: Kernel, target: str) -> None:
        super().__init__(kernel)
        self._target, self._memory = target, memory_of(kernel)
        # The ops ahead of the innermost loop, which is where a pipeline's state is allocated.
        self._before_loop: list[Op] = []

    def rewrite_op(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        outer = self._before_loop
        self._before_loop = self.ops if isinstance(op, LoopOp) else outer
        results = super().rewrite_op(op, operands)
        self._before_loop = outer
        return results

    def rewrite_ops(self, ops: Sequence[Op]) -> None:
        for position, op in enumerate(ops):
            if isinstance(op, PipelineStepOp):
                step = Step.at_start_of(ops[position:])
                super().rewrite_ops(ops[:position])
                self._rewrite_step(step)
                self.rewrite_ops(ops[position + step.length :])
                return
        super().rewrite_ops(ops)

    def _rewrite_step(self, step: Step) -> None:
        for ops in step.index_maps.values():
            self.rewrite_ops(ops)
        self.location = step.mark.location
        guards = [*self._block_guards(step), *self._alias_guards(step)]
        number, length = self.lookup([step.mark.number, step.mark.length])
        if guards:
            with only_when(self, self.apply(lax.eq, number, 0)):
                for guard in guards:
                    guard.start(self)
        for guard in guards:
            guard.before_step()
        outer, self.guards = self.guards, [*self.guards, *guards]
        self.rewrite_ops(step.body)
        self.guards, self.location = outer, step.mark.location
        for guard in guards:
            guard.after_step()
        if guards:
            with only_when(self, self.apply(lax.eq, self.apply(lax.add, number, 1), length)):
                for guard in guards:
                    guard.finish(self)

    # Which guards a step needs

    def _block_guards(self, step: Step) -> Iterator[Guard]:
        allocate = functools.partial(self.allocate, step)
        for block in (x for x in step.index_maps if x.block is not None):
            if self._memories(step.tables(block)) & self._memories(step.written):
                yield self._table_guard(step, block)
            root = block.buffers.root
            if step.visits_each_block_once(block) or (
                block.lag is None and root not in step.written
            ):
                continue
            window = self._window(step, block)
            if horizon := _steps_in_flight(block):
                message = (
                    f"{window.name} comes back to a block that is still being written back. "
                    f"{_CONSECUTIVE}, or pass no_pipelining=True."
                )
                steps = None if block.looks_ahead else horizon
                yield FlightGuard(self, allocate, window, message, horizon, steps)
            first = step.first_use(root)
            is_replaced = first is not None and overwrites(first, window)
            if is_replaced or (block.lag is None and root not in step.read):
                continue
            if block.lag is None:
                message = (
                    f"{window.name} comes back to a block of an input, and what the body wrote "
                    f"there has been dropped. {_CONSECUTIVE}."
                )
                yield ReturnGuard(self, allocate, window, message, is_written_back=False)
                continue
            if block.lead is None:
                message = (
                    f"{window.name} comes back to a block of an output, which is not read in "
                    f"again. {_CONSECUTIVE}, or use BufferedRef.input_output."
                )
                yield ReturnGuard(self, allocate, window, message, is_written_back=True)
            if step.mark.shared_axis not in (None, *step.told_apart(block)):
                yield _CoreGuard(self, step, block, window)

    def _alias_guards(self, step: Step) -> Iterator[Guard]:
        """The guards of operands that are one array."""
        allocate = functools.partial(self.allocate, step)
        for other, output in itertools.permutations(step.index_maps, 2):
            is_one_array = len(self._memories({other.array.root, output.array.root})) == 1
            reaches_array = output.lag is not None or output.block is None
            if not (is_one_array and reaches_array and output.buffers.root in step.written):
                continue
            if other.lag is not None and output.lag is not None:
                first, second = (self._window_in(step, x, output) for x in (other, output))
                message = (
                    f"{first.name} and {second.name} write back the same part of one array, in no "
                    "fixed order. Use one output for both."
                )
                yield OverlapGuard(self, allocate, first, second, message)
            elif _may_read_late(step, other, output):
                frame = other if output.block is None else output
                first, second = (self._window_in(step, x, frame) for x in (other, output))
                message = (
                    f"{first.name} reads what an earlier step wrote to {second.name}, which may "
                    "not have been written back yet. Use one BufferedRef.input_output for both, "
                    "or copy with pltpu.sync_copy."
                )
                yield AliasGuard(self, allocate, first, second, message)

    def _table_guard(self, step: Step, block: PipelineBlockOp) -> Guard:
        if not block.looks_ahead:
            return _TableGuard(self, step, block)
        raise HazardError(
            target=self._target,
            operand=block.label,
            reason="the body writes memory that its index_map reads, and with use_lookahead that "
            "may have been read any number of steps before",
            remedy="Drop use_lookahead, or keep what the body changes in another ref.",
            location=block.location,
        )

    def _memories(self, roots: set[Value]) -> set[Value]:
        return {self._memory.get(root, root) for root in roots}

    # What guards are made of

    def allocate(self, step: Step, name: str, size: int) -> Value:
        (ref,) = self.add("alloc", (), [RefType((size,), np.dtype(np.int32), "smem")])
        ref.name = name
        if any(size != 1 for size in step.mark.sizes):
            self._before_loop.append(self.ops.pop())
        return ref

    def _window(self, step: Step, mark: PipelineBlockOp) -> Window:
        """The window of a block that is copied, with boxes of the operand's own view."""
        assert mark.block is not None
        old = mark.indices_and_sizes
        new, cells = self.lookup(old), []
        box = block_box(self, mark, new)
        for axis, (dim, length) in enumerate(zip(mark.block, mark.array.shape)):
            index, size = new[2 * axis : 2 * axis + 2]
            length = boxes.UNBOUNDED if length is None else length
            if size.constant is not None and not step.axes_of([old[2 * axis]]):
                cells.append(Cells.of_resting(box[axis], int(size.constant)))
            elif isinstance(dim, Blocked | Squeezed):
                cells.append(Cells.of_blocks(index, dim.block_size, length))
            else:
                cells.append(Cells.of_elements(index, size, length))
        capacity = math.prod(dim.block_size for dim in mark.block) * mark.buffers.dtype.itemsize
        return Window(_name(mark), mark.location, mark.buffers.root, box, cells, None, capacity)

    def _window_in(self, step: Step, mark: PipelineBlockOp, frame: PipelineBlockOp) -> Window:
        """`_window`, with boxes of another operand's view of the same array."""
        own, other = self.lookup([mark.array, frame.array])
        place = functools.partial(boxes.in_view, self, other)
        if mark.block is None:
            return Window(_name(mark), mark.location, mark.array.root, place=place)
        window = self._window(step, mark)
        if is_the_same_view(mark.array, frame.array):
            return window
        assert window.block is not None
        return dataclasses.replace(window, block=place(boxes.in_root(self, own, window.block)))


def _name(mark: PipelineBlockOp) -> str:
    return f"{mark.label} ({mark.array.root.name})"


def _may_read_late(step: Step, source: PipelineBlockOp, output: PipelineBlockOp) -> bool:
    """Whether a copy may come between a write of `output` and a later step's read of `source`."""
    sees_array = source.lead is not None or source.block is None
    is_copied = source.block is not None or output.block is not None
    is_read = sees_array and source.buffers.root in step.read
    return is_read and is_copied and not step.have_a_block_for_each_step(source, output)


def _steps_in_flight(mark: PipelineBlockOp) -> int:
    """Within how many steps a return to an element would meet the copy that writes it back."""
    if mark.lag is None:
        return 0
    steps = mark.lag + (mark.lead or 0)
    can_overlap = not all(isinstance(dim, Blocked | Squeezed) for dim in mark.block or ())
    return steps if steps > 1 or can_overlap else 0


def block_box(builder: Importer, mark: PipelineBlockOp, numbers: Sequence[Value]) -> boxes.Box:
    """The box of a block, given values for its `indices_and_sizes`."""
    return [
        boxes.Side(builder.apply(lax.mul, index, size) if isinstance(dim, Blocked) else index, size)
        for dim, index, size in zip(mark.block or (), numbers[::2], numbers[1::2])
    ]


def _index_at(
    writer: GuardWriter, step: Step, mark: PipelineBlockOp, point: Sequence[Value]
) -> list[Value]:
    """Runs a block's index map again, for another `point`. Gives its `indices_and_sizes`."""
    copier, own = Rewriter(writer.kernel), step.mark.point_at(0)
    copier.mapping = writer.mapping | {own[axis]: point[axis] for axis in step.moving_axes}
    copier.rewrite_ops(step.index_maps[mark])
    writer.ops += copier.ops
    return copier.lookup(mark.indices_and_sizes)


class _TableGuard(Guard):
    """Stops a body that changes the index of a block whose copies have begun or are yet to end."""

    def __init__(self, writer: GuardWriter, step: Step, mark: PipelineBlockOp) -> None:
        super().__init__(writer)
        self._step, self._mark = step, mark

    def _indices(self) -> list[Value]:
        writer, step, mark = self.writer, self._step, self._mark
        distances = range(-(mark.lag or 0), (mark.lead or 0) + 1)
        points = (writer.lookup(step.mark.point_at(distance)) for distance in distances)
        return [x for point in points for x in _index_at(writer, step, mark, point)]

    def before_step(self) -> None:
        self._before = self._indices()

    def after_step(self) -> None:
        message = (
            f"the body changes what the index_map of {_name(self._mark)} reads, for a block that "
            "is being copied. Compute the table before the pipeline, or move these blocks with "
            "pltpu.sync_copy."
        )
        differ = self.writer.apply(_halves_differ, *self._before, *self._indices())
        forbid(self.writer, differ, message, self._mark.location)


def _halves_differ(*numbers: Any) -> Any:
    half = len(numbers) // 2
    return functools.reduce(jnp.logical_or, map(lax.ne, numbers[:half], numbers[half:]))


class _CoreGuard(Guard):
    """Stops a core that has a part of an output in common with another, as each writes it whole."""

    def __init__(
        self, writer: _PipelineGuards, step: Step, mark: PipelineBlockOp, window: Window
    ) -> None:
        super().__init__(writer)
        assert window.block is not None
        self._step, self._mark, self._block = step, mark, window.block
        name = f"the record of other cores' blocks of {window.name}"
        allocate = functools.partial(writer.allocate, step, name)
        self._others = Record(window.cells, window.block, allocate)

    def start(self, builder: Importer) -> None:
        self._others.clear(builder)
        self._add_other_cores([])

    def _add_other_cores(self, point: list[Value]) -> None:
        """Goes through the points of the grid that start with `point`."""
        writer, step, axis = self.writer, self._step, len(point)
        if axis == len(step.mark.sizes):
            numbers = _index_at(writer, step, self._mark, point)
            self._others.add(writer, block_box(writer, self._mark, numbers))
        elif axis == step.mark.shared_axis:
            with writer.counting(*writer.lookup([step.mark.whole_sizes[axis]])) as index:
                share = writer.lookup([step.mark.share_start, step.mark.share_size])
                with only_when(writer, writer.apply(_is_outside, index, *share)):
                    self._add_other_cores([*point, index])
        elif axis in step.axes_of(self._mark.indices_and_sizes):
            with writer.counting(*writer.lookup([step.mark.whole_sizes[axis]])) as index:
                self._add_other_cores([*point, index])
        else:
            self._add_other_cores([*point, writer.constant(0, np.int32)])

    def before_step(self) -> None:
        message = (
            f"two cores have the same block of {_name(self._mark)}, and each would write back all "
            'of it. Make the axis that they share out "arbitrary".'
        )
        is_shared = self._others.meets(self.writer, self._block)
        forbid(self.writer, is_shared, message, self._mark.location)


def _is_outside(index: Any, start: Any, size: Any) -> Any:
    return (index < start) | (index >= start + size)
