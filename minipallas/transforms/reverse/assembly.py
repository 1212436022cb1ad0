"""Makes a kernel of a backward step: its grid, its tapes and the first values of its sums.

The grid has the outer axes first. Then, if the steps need a replay, an axis of two phases. Then the
carried axes, which run forwards in the replay, and backwards after it. During the phase in which a
block is not used, it stays where the other phase begins or ends.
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

from ...core.language.grid import GridAxis
from ...core.language.specs import Buffered, RevisitMode
from ...lowering.analysis.assumptions import Assumptions
from ...lowering.analysis.footprints import Footprints, without_repeats
from ...lowering.analysis.index_maps import visits_each_block_once
from ...lowering.analysis.integers import DYNAMIC_SIZE_FACTS
from ...lowering.analysis.linear import Axis
from ...lowering.analysis.overlap import step_distances
from ...lowering.importer.kernel import whole_buffer
from ...lowering.ir import (
    AccessOp,
    Buffer,
    Kernel,
    LoadOp,
    NumProgramsOp,
    Op,
    ProgramIdOp,
    RefType,
    Region,
    SelectOp,
    StoreOp,
    Trait,
    Value,
)
from ...lowering.ir.indexing import Access, Index, Point
from ...lowering.passes.simplification import simplify
from ...lowering.rewriter import Rewriter, drop_dead_code
from ..export import BY_DMA
from .adjoints import fill_with_zeros
from .order import outer_axes, tiling_axes
from .refusals import refusal
from .shared_pairs import with_copied_blocks
from .stacks import stacked_buffer
from .step import Slot, Source, Step
from .sweeps import memory_used
from .tapes import Tape, size_in_bytes

# The replay's tapes are scratch if they take no more than this, and otherwise outputs.
_MOST_SCRATCH_BYTES = 1 << 20
# So that programs can run together, each gets a tape, up to this many times the call's arrays.
_MOST_TAPE_SHARE = 8
_ROLES = ("prefetch", "input", "output", "scratch")
_REVISITED = Buffered(1, revisit=RevisitMode.ANY)


@dataclasses.dataclass(frozen=True)
class Assembled:
    """
    Attributes:
        axes: for each axis of the grid, that of the forward kernel, or None for the phases.
        inputs, outputs: the slot of each of the kernel's.
    """

    kernel: Kernel
    axes: list[int | None]
    inputs: list[Slot]
    outputs: list[Slot]


def assemble(step: Step) -> Assembled:
    return _Assembler(step).assembled()


class _Assembler(Rewriter):
    """Copies ops with a `point` of the forward grid in place of their `program_id`s."""

    def __init__(self, step: Step) -> None:
        super().__init__(step.kernel)
        self._step, self._outer = step, outer_axes(step)
        self._has_phases = bool(step.tapes and step.carried)
        self._axes = [*self._outer, *([None] if self._has_phases else []), *step.carried]
        self.grid = tuple(GridAxis(2 if x is None else step.kernel.sizes[x]) for x in self._axes)
        self._point: dict[int, Value] = {}
        # For each tape that shares a ref with those of other steps: that, and their axes' lengths.
        self._rows: dict[Value, tuple[Value, dict[int, int]]] = {}
        self._lengths = {x: self._most_steps(x) for x in step.carried if self._has_phases}
        self._sizes: Slot | None = None
        if any(step.kernel.sizes[axis] is None for axis in step.carried):
            type_ = RefType((step.kernel.num_dynamic_bounds,), np.dtype(np.int32), "smem")
            self._sizes = Slot(whole_buffer("prefetch", type_, "sizes", "grid"), Source("sizes"))
        # The sums that the kernel itself starts, with the axes that move their blocks.
        self._started: dict[Slot, set[int]] = {}
        for slot in (slot for slot in step.slots if any(map(_is_whole, slot.reads))):
            if (axes := tiling_axes(step, slot.buffer, [*self._outer, *step.carried])) is not None:
                self._started[slot] = axes
        self._all = [*([self._sizes] if self._sizes else []), *self._slots()]
        self._all += [*self._tape_slots(), *self._slots_in_hbm()]
        self._all.sort(key=lambda slot: _ROLES.index(slot.buffer.role))

    def assembled(self) -> Assembled:
        slots = self._all
        buffers = [
            dataclasses.replace(
                slot.buffer,
                index_map=self._index_map(slot),
                alias=slots.index(slot.partner) if slot.partner else None,
                discarded=slot.buffer.role == "output" and slot.gradient is None,
            )
            for slot in slots
        ]
        cost = self.kernel.cost_estimate
        kernel = self.kernel.replace(
            name=f"{self.kernel.name}_backward",
            grid=self.grid,
            buffers=tuple(buffers),
            body=self._body(),
            extras=(),
            cost_estimate=cost and cost.scaled(4 if self._step.tapes else 2),
        )
        once = {slot.buffer.ref for slot in self._started}
        kernel = with_copied_blocks(drop_dead_code(simplify(kernel)))
        kernel = scheduled(kernel, len(self._outer), once)
        inputs = [slot for slot in slots if slot.buffer.role in _ROLES[:2]]
        return Assembled(
            kernel, self._axes, inputs, [x for x in slots if x.buffer.role == "output"]
        )

    # Refs

    def _slots(self) -> list[Slot]:
        """An output gets its first contents from an input that is there for just that."""
        slots = []
        for slot in self._step.slots:
            if slot.buffer.role == "output" and slot.source and slot not in self._started:
                ref = Value(slot.buffer.ref.type, name=f"first {slot.buffer.ref.name}")
                partner = Slot(dataclasses.replace(slot.buffer, role="input", ref=ref), slot.source)
                slots += [partner, dataclasses.replace(slot, partner=partner)]
            else:
                slots.append(slot)
        return slots

    def _tape_slots(self) -> list[Slot]:
        if not self._has_phases:
            return []
        lengths = {tape.ref: self._steps_that_fill(tape) for tape in self._step.tapes}
        size = sum(math.prod(x.values()) * size_in_bytes([ref]) for ref, x in lengths.items())
        apart, slots = self._axes_with_own_tapes(size), []
        for ref, own in lengths.items():
            if size <= _MOST_SCRATCH_BYTES or ref.space == "smem":
                slots.append(self._shared_tape("scratch", ref, ref.space, own))
            else:
                slots.append(Slot(stacked_buffer(self.kernel, "output", ref, apart | own)))
        return slots

    def _steps_that_fill(self, tape: Tape) -> dict[int, int]:
        """The lengths of the carried axes, less those on which its load runs at one index alone."""
        footprints, source = self._step.footprints, tape.source
        uses = footprints.through(source.ref.root) if isinstance(source, AccessOp) else ()
        known = next((x.assumptions for x in uses if x.op is source), None) or Assumptions()
        bounds = {axis: known.of(footprints.forms.axis(axis)) for axis in self._lengths}
        return {x: n for x, n in self._lengths.items() if bounds[x][0] != bounds[x][1]}

    def _slots_in_hbm(self) -> list[Slot]:
        """A kernel that streams its operands from HBM has no room for a long tape anywhere else."""
        if not any(BY_DMA in op.params for op in self._step.back.walk()):
            return []
        outer = {axis: size for axis in self._outer if (size := self.kernel.sizes[axis])}
        refs = (tape.ref for tape in self._step.local_tapes if tape.ref.space != "smem")
        large = (x for x in refs if x.shape[0] > 1 and size_in_bytes([x]) > _MOST_SCRATCH_BYTES)
        return [self._shared_tape("output", ref, "any", outer) for ref in large]

    def _shared_tape(self, role: str, tape: Value, space: str, lengths: dict[int, int]) -> Slot:
        """One ref that has the rows of a tape for each step along some axes."""
        shape = math.prod(lengths.values()) * tape.shape[0], *tape.shape[1:]
        buffer = whole_buffer(role, RefType(shape, tape.dtype, space), tape.name, "scratch")
        self._rows[tape] = buffer.ref, lengths
        return Slot(buffer)

    def _axes_with_own_tapes(self, size: int) -> dict[int, int]:
        """The first outer axes, up to one along which programs may add to the same cotangent."""
        reads = [read for slot in self._step.slots for read in without_repeats(slot.reads)]
        distances = [step_distances(self._step.footprints, read, read) for read in reads]
        found, budget = {}, _MOST_TAPE_SHARE * self.kernel.total_bytes
        for axis in self._outer:
            count = self.kernel.sizes[axis]
            is_shared = any(each and each[axis] != (0, 0) for each in distances)
            if count is None or is_shared or size * count > budget:
                break
            found[axis], size = count, size * count
        return found

    def _most_steps(self, axis: int) -> int:
        """A dynamic axis ends before a block, or a load in an index map, leaves its array."""
        if (size := self.kernel.sizes[axis]) is not None:
            return size
        footprints, buffers = self._step.footprints, self.kernel.with_role("input", "output")
        in_maps = {op for buffer in buffers for op in _loads_that_decide(buffer.index_map)}
        uses = [x for ref in self.kernel.with_role("prefetch") for x in footprints.of(ref.ref)]
        uses = [use for use in uses if use.op in in_maps]
        uses += [footprints.whole_block(buffer.ref) for buffer in buffers]
        limits = [
            (size + span.count - span.start.constant) // factor + 1
            for use in uses
            for span, size in zip(use.spans, use.shape)
            for atom, factor in span.start.terms.items()
            if atom == Axis(axis) and len(span.start.terms) == 1 and factor > 0
        ]
        if not limits:
            raise refusal(
                self.kernel.name,
                "it carries state along a dynamic axis of the grid, whose length nothing bounds",
                self.kernel.location,
                "Give that axis its greatest size, and skip the spare steps with pl.when.",
            )
        return max(min(limits), 1)

    # The forward grid

    def _size(self, axis: int) -> Value:
        if self._sizes is None or self.kernel.sizes[axis] is not None:
            return self.grid_query("num_programs", self._axes.index(axis))
        position = self.kernel.sizes[:axis].count(None)
        size = self.load(Access(self._sizes.buffer.ref, Index((Point(position),))))
        size.facts = DYNAMIC_SIZE_FACTS
        return size

    def _go_to(self, place: Any) -> None:
        """Sets the point. `place(phase, index, size)` is its index along a carried axis."""
        own = {axis: self.grid_query("program_id", n) for n, axis in enumerate(self._axes)}
        phase = own.get(None) or self.constant(1, np.int32)
        self._point = {axis: own[axis] for axis in self._outer}
        for axis in self._step.carried:
            self._point[axis] = self.apply(place, phase, own[axis], self._size(axis))

    def rewrite_op(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        if isinstance(op, ProgramIdOp):
            return [self._point[op.axis]]
        if isinstance(op, NumProgramsOp):
            return [self._size(op.axis)]
        if isinstance(op, AccessOp) and op.ref in self._rows:
            access, tape = Access.unpack(operands, op.params), op.ref
            number = self.constant(0, np.int32)
            ref, lengths = self._rows[tape]
            for axis, length in lengths.items():
                number = self.apply(_appended, number, self._point[axis], base=length)
            row, *rest = access.index.dims
            row = Point(self.apply(_appended, number, row.start, base=tape.shape[0]))
            moved = access.replace(ref=ref, index=Index((row, *rest)))
            operands, params = moved.pack()
            notes = {BY_DMA: True} if ref.space == "any" else {}
            return self.copy(op, operands, params=params | notes)
        return self.copy(op, operands)

    def _index_map(self, slot: Slot) -> Region:
        place = _backwards
        if self._has_phases:
            # An aliased pair moves together.
            pairs = (x for x in self._all if slot is x.partner or slot.partner is x)
            refs = {slot.buffer.ref, *(x.buffer.ref for x in pairs)}
            replays, reverses = (not refs.isdisjoint(x) for x in self._used_by_phase)
            place = _there_and_back if replays and reverses else _there if replays else _back
        with self.region() as region:
            self._go_to(place)
            self.rewrite_ops(slot.buffer.index_map.ops)
            region.results = tuple(self.lookup(slot.buffer.index_map.results))
        return region

    @functools.cached_property
    def _used_by_phase(self) -> list[set[Value | None]]:
        return [set(map(memory_used, x.walk())) for x in (self._step.replay, self._step.back)]

    # The body

    def _body(self) -> Region:
        with self.region() as body:
            if self._has_phases:
                phases = [self._phase(self._replay), self._phase(self._backward_pass)]
                is_back = self.apply(lax.eq, self.grid_query("program_id", len(self._outer)), 1)
                self.add("cond", [is_back], (), regions=phases)
            else:
                for tape in self._step.tapes:
                    (ref,) = self.add("alloc", (), [tape.ref.type])
                    ref.name, self.mapping[tape.ref] = tape.ref.name, ref
                self._replay()
                self._backward_pass()
        return body

    def _phase(self, build: Any) -> Region:
        with self.region() as region:
            build()
        return region

    def _replay(self) -> None:
        self._go_to(_forwards)
        for ref in (x.buffer.ref for x in self._step.slots if x.buffer.role == "scratch"):
            if ref in self._step.unset:
                self._clear_at_first(ref, self._step.carried)
        self.rewrite_ops(self._step.replay.ops)

    def _backward_pass(self) -> None:
        self._go_to(_backwards)
        carried = self._step.carried
        for slot in self._step.slots:
            self.location = slot.buffer.location
            if slot.buffer.role == "scratch" and slot.buffer.ref in self._used_by_phase[1]:
                self._clear_at_first(slot.buffer.ref, carried)
            elif slot in self._started and not self._is_overwritten(slot):
                axes = [x for x in (*self._outer, *carried) if x not in self._started[slot]]
                self._clear_at_first(slot.buffer.ref, axes)
        self.rewrite_ops(self._step.back.ops)

    def _is_overwritten(self, slot: Slot) -> bool:
        """Whether each step stores all of the block, and nothing adds to it."""
        uses = [op for op in self._step.back.walk() if memory_used(op) is slot.buffer.ref]
        return len(uses) == 1 and isinstance(uses[0], StoreOp) and uses[0] in self._step.back.ops

    def _clear_at_first(self, ref: Value, axes: Sequence[int]) -> None:
        """At the first step that the backward kernel takes along these axes."""
        indices = [self.grid_query("program_id", self._axes.index(axis)) for axis in axes]
        is_first = self.apply(_are_zero, self.constant(0, np.int32), *indices)
        branches = [self._phase(lambda: None), self._phase(lambda: fill_with_zeros(self, ref))]
        self.add("cond", [is_first], (), regions=branches)


def scheduled(kernel: Kernel, outer: int, visited_once: set[Value]) -> Kernel:
    """Marks the axes that are independent, and the outputs whose blocks may come back.

    No scratch carries anything along the first `outer` axes.
    """
    footprints, independent = Footprints(kernel), set(range(outer))
    changed = [x for x in kernel.with_role("input", "output") if _is_written(footprints, x)]
    for buffer in changed:
        block = footprints.whole_block(buffer.ref)
        distances = step_distances(footprints, block, block) or ()
        independent -= {axis for axis, distance in enumerate(distances) if distance != (0, 0)}
    if any(a.block != b.block or _is_used(footprints, a) for a, b in kernel.aliases):
        independent = set()

    def marked(buffer: Buffer) -> Buffer:
        if buffer.role != "output" or not buffer.is_windowed or buffer.ref in visited_once:
            return buffer
        mode = None if visits_each_block_once(footprints, buffer) else _REVISITED
        return dataclasses.replace(buffer, pipeline_mode=mode)

    grid = (GridAxis(x.size, independent=n in independent) for n, x in enumerate(kernel.grid))
    return kernel.replace(grid=tuple(grid), buffers=tuple(map(marked, kernel.buffers)))


def _loads_that_decide(index_map: Region) -> list[Op]:
    """The loads that must stay in their tables, since what they give always reaches an index."""
    needed, found = set(index_map.results), list[Op]()
    for op in reversed(index_map.ops):
        if needed.isdisjoint(op.results) or op.regions:
            continue
        if isinstance(op, LoadOp) and not op.is_masked:
            found.append(op)
        elif op.has(Trait.ELEMENTWISE) and op.result.dtype != np.bool_:
            needed.update([op.which] if isinstance(op, SelectOp) else op.operands)
    return found


def _is_used(footprints: Footprints, buffer: Buffer) -> bool:
    return bool(footprints.through(buffer.ref))


def _is_written(footprints: Footprints, buffer: Buffer) -> bool:
    return buffer.role == "output" or any(use.writes for use in footprints.through(buffer.ref))


def _is_whole(read: Any) -> bool:
    access = read.op.access
    return access.ref is read.ref and access.mask is None and access.index.is_whole(read.ref.shape)


def _appended(number: Any, digit: Any, *, base: int) -> Any:
    return number * np.int32(base) + digit


def _are_zero(*indices: Any) -> Any:
    return functools.reduce(lax.bitwise_and, [index == 0 for index in indices])


def _forwards(phase: Any, index: Any, size: Any) -> Any:
    return index


def _backwards(phase: Any, index: Any, size: Any) -> Any:
    return jnp.maximum(size - 1 - index, 0)


def _there_and_back(phase: Any, index: Any, size: Any) -> Any:
    return lax.select(phase == 0, index, _backwards(phase, index, size))


def _there(phase: Any, index: Any, size: Any) -> Any:
    return lax.select(phase == 0, index, size - 1)


def _back(phase: Any, index: Any, size: Any) -> Any:
    return lax.select(phase == 0, size - 1, _backwards(phase, index, size))
