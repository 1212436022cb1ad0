"""Makes the chip stop where its way of moving blocks would lose what an earlier step wrote.

`hazards.py` refuses a kernel in which that is found to happen. This pass takes the kernels in which
it is neither found nor ruled out, as when a table or a dynamic axis decides. The others keep their
code.

A guard's state is in SMEM, of which each core has its own. It is reset for each *run*: the steps
that share the indices of those first axes along which no two steps have an element in common. A
later axis is never shared out between cores, so each core starts at the start of a run.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from ...core.errors import HazardError
from ...core.language.specs import Element
from ...lowering.analysis.footprints import Footprint, Footprints, block_start
from ...lowering.analysis.index_maps import visits_each_block_once
from ...lowering.analysis.overlap import MOST_PAIRS, step_distances
from ...lowering.importer.kernel import whole_buffer
from ...lowering.ir import Buffer, Kernel, RefType, Value
from ...lowering.passes.order import boxes
from ...lowering.passes.order.guards import (
    AliasGuard,
    Guard,
    GuardWriter,
    ReturnGuard,
    Window,
    only_when,
)
from ...lowering.passes.order.records import Cells
from ...lowering.passes.simplification import simplify
from ..hardware import Tpu
from .aliases import is_restored, share_a_window
from .cores import cores_cooperate, divided_axes, in_order, runs_on_two_cores
from .hazards import input_needs_its_writes, moved_blocks, output_needs_its_writes, reads_later

# The `origin` of the scratch that this pass adds starts with this.
_ORIGIN = "the guard of "


class _Doubt(NamedTuple):
    """`reader` may miss what was written through `written`, which may be the same buffer."""

    reader: Buffer
    written: Buffer


def has_doubtful_order(kernel: Kernel) -> bool:
    return any(_doubts(Footprints(kernel)))


def guard_order(kernel: Kernel, target: Tpu) -> Kernel:
    footprints = Footprints(kernel)
    doubts = list(_doubts(footprints))
    outer = min(_outer_axes(footprints, doubt) for doubt in doubts)
    if runs_on_two_cores(kernel, target.info):
        kernel = _with_whole_runs(kernel, outer, doubts[0].written, target)
    return simplify(_GridGuards(kernel, footprints, outer).run_with(doubts))


def guard_warning(kernel: Kernel) -> str | None:
    """What `check` says of a kernel that has guards."""
    origins = (x.origin for x in kernel.with_role("scratch") if x.origin.startswith(_ORIGIN))
    names = " and ".join(dict.fromkeys(origin.removeprefix(_ORIGIN) for origin in origins))
    if not names:
        return None
    return (
        f"the order of the blocks of {names} is known only when it runs. The chip checks it, and "
        "stops if a step needs a block that an earlier one wrote and left."
    )


def _doubts(footprints: Footprints) -> Iterator[_Doubt]:
    kernel = footprints.kernel
    if 0 in kernel.sizes or all(size == 1 for size in kernel.sizes):
        return
    for buffer in moved_blocks(footprints):
        if buffer.role == "output" and is_restored(footprints, buffer):
            continue
        needs = output_needs_its_writes if buffer.role == "output" else input_needs_its_writes
        if not visits_each_block_once(footprints, buffer) and needs(footprints, buffer):
            yield _Doubt(buffer, buffer)
    for source, output in kernel.aliases:
        is_moved = source.is_windowed or output.is_windowed
        is_apart = is_moved and not share_a_window(footprints, source, output)
        if is_apart and reads_later(footprints, source, output) is not False:
            yield _Doubt(source, output)


def _outer_axes(footprints: Footprints, doubt: _Doubt) -> int:
    """How many of the first axes separate steps that can have nothing to do with each other."""

    def parts(buffer: Buffer) -> list[Footprint]:
        is_moved = buffer.is_windowed and (buffer is doubt.written or not buffer.is_whole)
        return [footprints.whole_block(buffer.ref)] if is_moved else footprints.through(buffer.ref)

    grid = footprints.kernel.grid
    pairs = list(itertools.product(parts(doubt.written), parts(doubt.reader)))
    shared = set(range(len(grid)) if len(pairs) > MOST_PAIRS else ())
    for pair in pairs if not shared else ():
        distances = step_distances(footprints, *pair) or ()
        shared.update(axis for axis, distance in enumerate(distances) if distance != (0, 0))
    # The members of a batch never depend on each other.
    return min((axis for axis in shared if not grid[axis].batched), default=len(grid))


def _with_whole_runs(kernel: Kernel, outer: int, buffer: Buffer, target: Tpu) -> Kernel:
    """Gives all the steps of a run to one core."""
    if not cores_cooperate(kernel):
        inner = [axis for axis in kernel.parallel_axes if axis >= outer]
        return in_order(kernel, inner) if divided_axes(kernel)[-1] >= outer else kernel
    if outer:
        return kernel
    raise HazardError(
        target=target.label,
        operand=f"the {buffer.role} {buffer.label}",
        reason="its two cores may come to the same block, and each would see only its own writes",
        remedy="Use the core's index as one of the block's, or give the array memory_space=pl.ANY.",
        location=buffer.location,
    )


class _GridGuards(GuardWriter):
    def __init__(self, kernel: Kernel, footprints: Footprints, outer: int) -> None:
        super().__init__(kernel)
        self._footprints, self._outer = footprints, outer
        self._state: list[Buffer] = []

    def run_with(self, doubts: Sequence[_Doubt]) -> Kernel:
        with self.region() as body:
            guards = [self._guard(*doubt) for doubt in doubts]
            axes = range(self._outer, len(self.grid))
            point = [self.grid_query("program_id", axis) for axis in axes]
            sizes = [self.grid_query("num_programs", axis) for axis in axes]
            with only_when(self, self.apply(_is_first, *point)):
                for guard in guards:
                    guard.start(self)
            for guard in guards:
                guard.before_step()
            self.guards = guards
            self.rewrite_ops(self.kernel.body.ops)
            self.location, self.origin = self.kernel.location, None
            for guard in guards:
                guard.after_step()
            with only_when(self, self.apply(_is_last, *point, *sizes)):
                for guard in guards:
                    guard.finish(self)
        return self.kernel.replace(buffers=(*self.kernel.buffers, *self._state), body=body)

    def _guard(self, reader: Buffer, written: Buffer) -> Guard:
        allocate = functools.partial(self._allocate, written)
        window, name = self._window(written), written.ref.name
        if reader is not written:
            message = (
                f"{reader.ref.name} reads what an earlier step wrote to its alias {name}, which a "
                "TPU may not have written back yet. Give both memory_space=pl.ANY, and copy with "
                "pltpu.sync_copy."
            )
            if written.is_whole and reader.is_windowed:  # Its one block would say nothing.
                window = dataclasses.replace(window, block=None)
            return AliasGuard(self, allocate, self._window(reader), window, message)
        if written.role != "output":
            message = (
                f"the grid returns to a block of the input {name}, and a TPU has dropped what the "
                "kernel wrote there. Make the steps that share a block consecutive."
            )
            return ReturnGuard(self, allocate, window, message, is_written_back=False)
        source = None if written.alias is None else self.kernel.buffers[written.alias]
        if source is not None and share_a_window(self._footprints, source, written):
            message = (
                f"the grid returns to a block of the output {name} so soon that a TPU may not have "
                "written it back. Make the steps that share a block consecutive, or put two other "
                "steps between them, or give it and its alias pipeline_mode=pl.Buffered(1)."
            )
            return ReturnGuard(self, allocate, window, message, True, alias=source.ref)
        message = (
            f"the grid returns to a block of the output {name}, which a TPU has written back and "
            "does not read in again. Make the steps that share a block consecutive, or pass "
            "pipeline_mode=pl.Buffered(1, revisit=pl.RevisitMode.ANY)."
        )
        return ReturnGuard(self, allocate, window, message, is_written_back=True)

    def _allocate(self, guarded: Buffer, name: str, size: int) -> Value:
        type_ = RefType((size,), np.dtype(np.int32), "smem")
        buffer = whole_buffer("scratch", type_, name, _ORIGIN + guarded.ref.name)
        self._state.append(dataclasses.replace(buffer, location=guarded.location))
        return buffer.ref

    def _window(self, buffer: Buffer) -> Window:
        ref = buffer.ref
        if not buffer.is_windowed:
            return Window(ref.name, buffer.location, ref, place=lambda box: box)
        self.rewrite_ops(buffer.index_map.ops)
        self.location, self.origin = buffer.location, None
        block, cells = [], []
        for dim, old, length in zip(buffer.block, buffer.index_map.results, buffer.array.shape):
            index, size = self.convert(self.lookup([old])[0], np.int32), dim.block_size
            block.append(boxes.side(self, self.apply(_start, index, dim=dim), size))
            causes = self._footprints.variation.of([old])
            if all(isinstance(cause, int) and cause < self._outer for cause in causes):
                cells.append(Cells.of_resting(block[-1], size))
            elif isinstance(dim, Element):
                cells.append(Cells.of_elements(index, size, length, dim.padding[0]))
            else:
                cells.append(Cells.of_blocks(index, size, length))

        def place(box: boxes.Box) -> boxes.Box:
            placed = list(block)
            for axis, own in zip(buffer.visible_dims, box):
                placed[axis] = boxes.within(self, block[axis].start, own)
            return placed

        capacity = ref.size * ref.dtype.itemsize
        return Window(ref.name, buffer.location, ref, block, cells, place, capacity)


def _start(index: Any, *, dim: Any) -> Any:
    return block_start(dim, index)


def _is_first(*point: Any) -> Any:
    return functools.reduce(jnp.logical_and, (x == 0 for x in point), jnp.bool_(True))


def _is_last(*point_then_sizes: Any) -> Any:
    rank = len(point_then_sizes) // 2
    pairs = zip(point_then_sizes[:rank], point_then_sizes[rank:])
    return _is_first(*(size - 1 - index for index, size in pairs))
