"""Cuts a call along an axis of its grid into parts that need nothing from each other.

Each memory that the kernel writes must be one of these:

- *Divided:* each part has a shard of its own.
- *Private:* scratch, or an input, through which no part depends on another.
- *Invariant:* only the axis's first step writes it, from what is the same all along the axis.
  Each part makes those writes itself, before its own first step.
- *Summed:* see `lowering/passes/sums/recognition.py`. Each part sums into a copy of its own, and
  JAX adds the copies.

The last step may also do anything at all with the totals. Those *final* writes are left out of the
parts, and a second call makes them once the totals are known. Putting them off changes nothing, as
no access of the parts follows one of theirs to the same element.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

from jax import lax

from ...core.calls.launch import Launch
from ...core.language.grid import GridAxis
from ...core.language.specs import squeezed
from ...lowering.analysis.assumptions import Condition
from ...lowering.analysis.dependence import Dependences, Verdict
from ...lowering.analysis.footprints import Footprint, Footprints
from ...lowering.analysis.linear import Linear
from ...lowering.analysis.overlap import MOST_PAIRS, may_come_after, may_follow, step_distances
from ...lowering.analysis.variation import may_change_along
from ...lowering.importer import Importer
from ...lowering.ir import (
    AddUpdateOp,
    ArrayType,
    Buffer,
    CondOp,
    Kernel,
    LoopOp,
    Op,
    Region,
    StoreOp,
    Value,
)
from ...lowering.passes.axis_splitting import divide_axis
from ...lowering.passes.simplification import simplify
from ...lowering.passes.sums.recognition import given, in_plain_accesses, starts_of_sum
from ...lowering.rewriter import drop_dead_code
from ..carried import carried_axes
from ..export import export
from ..reverse.adjoints import fill_with_zeros
from .cuts import Call, Cut
from .slices import Slice, SliceCopier, Slicer


class ObstacleError(Exception):
    """An axis cannot be cut. The argument says why, as a clause about the axis."""


def cut(
    launch: Launch, dependences: Dependences, axis: int, count: int, divided: Collection[int]
) -> Cut | None:
    """None if `count` parts of the axis can run as they are. Raises `ObstacleError`.

    Args:
        divided: the positions of the operands of which each part has a shard of its own.
    """
    kernel = dependences.kernel
    if dependences.has_other_state and axis not in kernel.parallel_axes:
        raise ObstacleError(_UNKNOWN)
    own = {kernel.buffers[position].ref for position in divided}
    memories = [dependences.footprints.memory[buffer.ref] for buffer in kernel.outputs]
    shared = {x: buffer for x, buffer in zip(memories, kernel.outputs) if x not in own}
    verdicts = {
        memory: _verdict(dependences, memory, axis, count)
        for memory in dependences.memories
        if memory not in own and memory not in memories
    }
    carried = [x for x, verdict in verdicts.items() if verdict is not Verdict.INDEPENDENT]
    if not shared and not carried:
        return None
    if shared:
        reason = f"it does not tile {next(iter(shared.values())).label}"
    else:
        reason = _CARRIED if Verdict.CARRIED in verdicts.values() else _UNKNOWN
    kernel = in_plain_accesses(kernel)
    if 0 in kernel.sizes or launch.symbolic_operand:
        raise ObstacleError(reason)
    if (op := next(filter(_is_not_copied, kernel.body.walk()), None)) is not None:
        raise ObstacleError(f"{reason}, and a kernel with a {op.name} is not summed in parts")
    try:
        return _Cutter(Dependences(kernel), axis, count, {*shared, *carried}).cut(launch)
    except ObstacleError:
        if shared:
            raise
        raise ObstacleError(reason) from None


_CARRIED = "its steps depend on each other"
_UNKNOWN = "its steps may depend on each other, and it is not declared parallel"


def _verdict(dependences: Dependences, memory: Value, axis: int, count: int) -> Verdict:
    """Whether parts depend on each other through `memory`. Steps within a part may."""
    kernel, verdict = dependences.kernel, dependences.through(memory, axis).verdict
    if verdict is Verdict.UNKNOWN and axis in kernel.parallel_axes:
        return Verdict.INDEPENDENT
    steps = kernel.sizes[axis] or 0
    if verdict is Verdict.INDEPENDENT or steps == count:
        return verdict
    in_parts = Dependences(simplify(divide_axis(kernel, axis, [steps, steps // count, 1])))
    return in_parts.through(memory, axis).verdict


def _is_not_copied(op: Op) -> bool:
    """Whether the op would be lost from a slice, or on the way back to a `Launch`."""
    if op.regions:
        return not isinstance(op, CondOp | LoopOp)
    return op.effectful and not isinstance(op, StoreOp | AddUpdateOp)


class _Cutter:
    """`shared` has the memories that are neither divided nor private."""

    def __init__(self, dependences: Dependences, axis: int, count: int, shared: set[Value]) -> None:
        self._dependences, self._axis, self._count, self._shared = dependences, axis, count, shared
        self._kernel, self._footprints = dependences.kernel, dependences.footprints
        self._slicer = slicer = Slicer(self._footprints)
        self._steps = (self._kernel.sizes[axis] or 0) // count
        written = [x for x in dependences.memories if x not in slicer.temporaries]
        self._writes = {x: [use for use in self._footprints.of(x) if use.writes] for x in written}
        self._outputs = {self._footprints.memory[x.ref]: x for x in self._kernel.outputs}
        # The inputs that every part, and the finish, can be given as they are.
        self._steady = {
            buffer.ref
            for buffer in self._kernel.operands
            if buffer.ref not in written and not self._moves(buffer)
        }
        self._invariant = self._find_invariants()
        others = [use for x in written if x not in self._invariant for use in self._writes[x]]
        self._final = [use for use in others if self._is_final(use)]
        self._main = slicer.of(use.op for use in others if use not in self._final)
        self._last = slicer.of(use.op for use in self._final)

    def cut(self, source: Launch) -> Cut:
        first = self._first_step(self._last.reads | self._outputs.keys())
        fixed = {self._axis: self._last_index(self._axis)}
        if not first.ops:
            fixed |= {
                axis: self._last_index(axis)
                for axis, size in enumerate(self._kernel.sizes)
                if size and all(_implies(use, self._at_last(axis)) for use in self._final)
            }
        summed = (self._main.memories & self._shared) - self._invariant
        footprints = Footprints(self._with_scratch_as_outputs(summed))
        self._check_invariants()
        self._check_finish(footprints, fixed, summed)
        starts = {x: self._starts(footprints, x) for x in footprints.buffers if x in summed}
        positions = {buffer.ref: number for number, buffer in enumerate(self._kernel.buffers)}
        parts = _call(source, self._parts(footprints, starts), positions)
        finish = None
        if first.ops or self._last.ops:
            finish = _call(source, self._finish(footprints.kernel, first, fixed), positions)
        in_parts = (n for ref, n in positions.items() if self._footprints.memory[ref] in summed)
        return Cut(self._axis, parts, finish, frozenset(in_parts))

    # What each write is

    def _moves(self, buffer: Buffer) -> bool:
        return may_change_along(self._footprints.variation.of([buffer.ref]), self._axis)

    def _last_index(self, axis: int) -> int:
        return (self._kernel.sizes[axis] or 0) - 1

    def _at(self, axis: int, index: int) -> Condition:
        return Linear.of(self._footprints.forms.axis(axis)), index

    def _at_last(self, axis: int) -> Condition:
        return self._at(axis, self._last_index(axis))

    def _is_only_written(self, memory: Value) -> bool:
        """Whether it is an output that nothing reads, and whose block stays along the axis."""
        if (buffer := self._outputs.get(memory)) is None or self._moves(buffer):
            return False
        return all(x.ref is buffer.ref and not x.reads for x in self._footprints.of(memory))

    def _find_invariants(self) -> set[Value]:
        reads = {
            memory: self._slicer.of(use.op for use in writes).reads
            for memory, writes in self._writes.items()
            if memory in self._shared
            and (self._dependences.is_scratch(memory) or self._is_only_written(memory))
            and all(_implies(use, self._at(self._axis, 0)) for use in writes)
        }
        while varying := [x for x in reads if not reads[x] <= self._steady | reads.keys()]:
            del reads[varying[0]]
        return set(reads)

    def _first_step(self, memories: set[Value]) -> Slice:
        """The writes that give the invariants among `memories` their values."""
        wanted = memories & self._invariant
        found = self._slicer.of(use.op for memory in wanted for use in self._writes[memory])
        more = found.reads & self._invariant
        return found if more <= wanted else self._first_step(wanted | more)

    def _is_final(self, write: Footprint) -> bool:
        """Whether only what it does at the last step matters, and it needs no shard for that."""
        if write.memory not in self._shared:
            return False
        is_overwritten = (
            self._is_only_written(write.memory)
            and len(self._writes[write.memory]) == 1
            and not may_change_along(self._footprints.causes(write), self._axis)
        )
        if not is_overwritten and not _implies(write, self._at_last(self._axis)):
            return False
        return self._slicer.of([write.op]).reads <= self._steady | self._shared

    # The proofs

    def _obstacle(self, memory: Value) -> ObstacleError:
        if memory in self._outputs:
            label = self._outputs[memory].label
            return ObstacleError(f"it does not tile {label}, which is not seen to be a sum")
        return ObstacleError(f"{_CARRIED} through {memory.name}, which is not seen to be a sum")

    def _check_invariants(self) -> None:
        """No read may need the old value, or what is written further on along an inner axis."""
        footprints, readers = self._footprints, self._main.ops | self._last.ops
        for memory in (x for x in self._writes if x in self._invariant):
            reads = [x for x in footprints.of(memory) if x.reads and x.op in readers]
            for read, write in _pairs(reads, self._writes[memory], self._obstacle(memory)):
                inner = (step_distances(footprints, write, read) or [])[self._axis + 1 :]
                if may_come_after(footprints, read, write) or any(low < 0 for low, _ in inner):
                    raise self._obstacle(memory)

    def _check_finish(
        self, footprints: Footprints, fixed: Mapping[int, int], summed: set[Value]
    ) -> None:
        at_last = [self._at(axis, index) for axis, index in fixed.items()]
        for memory in (x for x in self._writes if x in self._last.memories - self._invariant):
            uses, obstacle = footprints.of(memory), self._obstacle(memory)
            late = [given(x, at_last) for x in uses if x.op in self._last.ops]
            early = [x for x in uses if x.op in self._main.ops]
            if memory not in self._outputs and not self._dependences.is_scratch(memory):
                raise obstacle
            if any(self._moves(footprints.buffers[x.ref]) for x in late):
                raise obstacle
            # The input of an aliased pair would show the last step's terms too.
            if memory in summed and any(footprints.buffers[x.ref].role != "output" for x in late):
                raise obstacle
            for a, b in _pairs(late, early, obstacle):
                if may_follow(footprints, a, b) or may_come_after(footprints, a, b):
                    raise obstacle

    def _starts(self, footprints: Footprints, memory: Value) -> list[Footprint]:
        starts = starts_of_sum(footprints, memory, self._main.ops)
        buffers = [x for x in footprints.kernel.buffers if footprints.memory[x.ref] is memory]
        if starts is None or buffers[-1].role != "output" or buffers[0].role == "prefetch":
            raise self._obstacle(memory)
        if not all(buffer.is_windowed for buffer in buffers):
            raise ObstacleError(f"{buffers[-1].label} has no blocks")
        # Only the first part is given what an aliased output starts with.
        is_aliased, at_first = len(buffers) > 1, self._at(self._axis, 0)
        if not (all(_implies(x, at_first) for x in starts) if is_aliased else starts):
            raise self._obstacle(memory)
        return starts

    def _with_scratch_as_outputs(self, summed: set[Value]) -> Kernel:
        """Each run of the axes along which a sum in scratch is carried gets a block for it."""
        kernel, builder, totals = self._kernel, Importer(self._kernel.grid), []
        for buffer in (x for x in kernel.with_role("scratch") if x.ref in summed):
            run = carried_axes(self._dependences, buffer.ref) | {self._axis}
            outer = {x: n for x, n in enumerate(kernel.sizes) if x not in run and n != 1}
            if None in outer.values() or max(outer, default=-1) > min(run):
                raise self._obstacle(buffer.ref)
            for axis, size in reversed(outer.items()):
                step = functools.partial(builder.grid_query, "program_id", axis)
                buffer = _stacked(builder, buffer, size or 0, step)
            totals.append(dataclasses.replace(buffer, role="output"))
        scratch = [x for x in kernel.with_role("scratch") if x.ref not in summed]
        return kernel.replace(buffers=(*kernel.operands, *kernel.outputs, *totals, *scratch))

    # The two kernels

    def _parts(self, footprints: Footprints, starts: Mapping[Value, list[Footprint]]) -> _Draft:
        kernel, copier = footprints.kernel, SliceCopier(footprints.kernel)
        first = self._first_step(self._main.reads)
        cleared = {
            memory: axes
            for memory, writes in starts.items()
            if (axes := self._axes_of_first_visit(footprints, memory, writes)) is not None
        }

        def index(operation: Callable[..., Any]) -> Value:
            step = copier.grid_query("program_id", self._axis)
            return copier.apply(operation, step, self._steps)

        def start_part() -> None:
            copier.append(first, {self._axis: 0})
            for ref, axes in cleared.items():
                indices = [copier.grid_query("program_id", axis) for axis in axes]
                _when_zero(copier, indices, functools.partial(fill_with_zeros, copier, ref))

        with copier.region() as body:
            _when_zero(copier, [index(lax.rem)], start_part)
            copier.append(self._main, {})
        draft = _Draft(kernel.replace(body=body), footprints.memory)
        for buffer in kernel.buffers:
            memory = footprints.memory[buffer.ref]
            if memory in starts:
                buffer = _stacked(copier, buffer, self._count, lambda: index(lax.div))
            is_fresh = buffer.ref in starts and buffer.role == "output"
            draft.add(buffer, with_partner=is_fresh and memory not in cleared)
        return draft.on_grid(self._grid({}, draft))

    def _axes_of_first_visit(
        self, footprints: Footprints, memory: Value, starts: Sequence[Footprint]
    ) -> list[int] | None:
        """The other axes whose index is 0 just when a part first comes to a block of a sum.

        None if that does not tell, or the sum is aliased. It then starts as an array of zeros.
        """
        buffer, at_first = footprints.buffers[memory], self._at(self._axis, 0)
        if buffer.role != "output" or self._moves(buffer):
            return None
        moving, block = footprints.variation.of([memory]), footprints.whole_block(memory)
        distances = enumerate(step_distances(footprints, block, block) or ())
        if any(axis in moving and distance != (0, 0) for axis, distance in distances):
            return None
        if not all(_implies(use, at_first) for use in starts):
            return None
        return [x for x in range(len(self._kernel.grid)) if x not in moving and x != self._axis]

    def _finish(self, kernel: Kernel, first: Slice, fixed: Mapping[int, int]) -> _Draft:
        copier = SliceCopier(kernel)
        with copier.region() as body:
            copier.append(first, {self._axis: 0})
            copier.append(self._last, fixed)
        finish = kernel.replace(name=f"{kernel.name}_finish", body=body, cost_estimate=None)
        written = first.writes | self._last.writes
        draft = _Draft(finish, self._footprints.memory)
        for buffer in kernel.buffers:
            memory, moved = self._footprints.memory[buffer.ref], copier.buffer_at(buffer, fixed)
            if memory not in self._main.writes:
                draft.add(moved)
            elif buffer.role == "output" and memory in written:
                draft.add(dataclasses.replace(moved, alias=None), with_partner=True)
            elif buffer.role == "output":
                draft.add(_as_input(moved, moved.ref))
        return draft.on_grid(self._grid(fixed, draft))

    def _grid(self, fixed: Collection[int], draft: _Draft) -> tuple[GridAxis, ...]:
        """An axis stays parallel if it is proved so, and its steps still have their own blocks."""
        footprints = Footprints(draft.kernel())
        blocks = [footprints.whole_block(x.ref) for x in footprints.kernel.outputs if x.is_windowed]
        distances = [step_distances(footprints, block, block) for block in blocks]
        parallel = {
            axis
            for axis in self._kernel.parallel_axes
            if all(not each or each[axis] == (0, 0) for each in distances)
            and self._dependences.along(axis).verdict is Verdict.INDEPENDENT
        }
        return tuple(
            GridAxis(1 if axis in fixed else size, independent=axis in parallel - {self._axis})
            for axis, size in enumerate(self._kernel.sizes)
        )


class _Draft:
    """Collects those buffers of a kernel that its body uses.

    Attributes:
        stands_for: for each input that was added to start an output, that output's ref.
    """

    def __init__(self, kernel: Kernel, memory: Mapping[Value, Value]) -> None:
        self._kernel, self._memory = kernel, memory
        self._used = {memory.get(x) for op in kernel.body.walk() for x in op.operands}
        self._buffers: list[Buffer] = []
        self._sources: dict[Value, Value] = {}
        self.stands_for: dict[Value, Value] = {}

    def add(self, buffer: Buffer, with_partner: bool = False) -> None:
        memory = self._memory[buffer.ref]
        if buffer.role != "prefetch" and memory not in self._used:
            return
        if with_partner:
            partner = _as_input(buffer, Value(buffer.ref.type, name=f"first {buffer.ref.name}"))
            self._buffers.append(partner)
            self._sources[buffer.ref], self.stands_for[partner.ref] = partner.ref, buffer.ref
        elif buffer.alias is not None:
            self._sources[buffer.ref] = memory
        self._buffers.append(buffer)

    def on_grid(self, grid: tuple[GridAxis, ...]) -> _Draft:
        self._kernel = self._kernel.replace(grid=grid)
        return self

    def kernel(self) -> Kernel:
        roles = ("prefetch", "input", "output", "scratch")
        buffers = sorted(self._buffers, key=lambda buffer: roles.index(buffer.role))
        positions = {buffer.ref: number for number, buffer in enumerate(buffers)}
        sources = {ref: positions[source] for ref, source in self._sources.items()}
        aliased = (dataclasses.replace(x, alias=sources.get(x.ref)) for x in buffers)
        return self._kernel.replace(buffers=tuple(aliased))


def _call(source: Launch, draft: _Draft, positions: Mapping[Value, int]) -> Call:
    kernel = drop_dead_code(simplify(draft.kernel()))
    inputs = [positions[draft.stands_for.get(x.ref, x.ref)] for x in kernel.operands]
    launch = dataclasses.replace(
        export(kernel, source), cut_from=source.cut_from or source.jaxpr, gives_stacks=False
    )
    return Call(launch, inputs, [positions[x.ref] for x in kernel.outputs])


def _as_input(buffer: Buffer, ref: Value) -> Buffer:
    return dataclasses.replace(buffer, role="input", ref=ref, alias=None, pipeline_mode=None)


def _stacked(builder: Importer, buffer: Buffer, count: int, index: Callable[[], Value]) -> Buffer:
    """`buffer` with a new first dimension, of which each step sees the one position `index()`."""
    with builder.region() as region:
        position = index()
    index_map = buffer.index_map
    return dataclasses.replace(
        buffer,
        array=ArrayType((count, *buffer.array.shape), buffer.array.dtype),
        block=(squeezed, *buffer.block),
        index_map=Region((), [*region.ops, *index_map.ops], (position, *index_map.results)),
        batch_dims=(0, *(dim + 1 for dim in buffer.batch_dims)),
    )


def _when_zero(builder: Importer, indices: Sequence[Value], build: Callable[[], None]) -> None:
    if not indices:
        return build()
    with builder.region() as nothing:
        pass
    with builder.region() as branch:
        _when_zero(builder, indices[1:], build)
    builder.add("cond", [builder.apply(lax.eq, indices[0], 0)], (), regions=[nothing, branch])


def _implies(use: Footprint, condition: Condition) -> bool:
    return use.assumptions is None or use.assumptions.imply(condition)


def _pairs(
    first: Sequence[Footprint], second: Sequence[Footprint], too_many: ObstacleError
) -> Iterable[tuple[Footprint, Footprint]]:
    if len(first) * len(second) > MOST_PAIRS:
        raise too_many
    return ((a, b) for a in first for b in second)
