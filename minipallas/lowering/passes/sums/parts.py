"""Cuts the steps of a sum into parts, each of which adds to a copy of its own.

Let only sums keep the steps along an axis in order. Steps that have different copies of those then
share nothing, and the copies, which start as zeros, add up to the sum. A part is either some steps
that follow one another, or steps that are too far apart to meet, as with the blocks of a stencil.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jax import lax

from ....core.language.grid import GridAxis
from ....core.language.specs import squeezed
from ...analysis.counts import Counts
from ...analysis.dependence import Dependences, Verdict
from ...analysis.overlap import step_distances
from ...ir import AccessOp, ArrayType, Buffer, GridOp, Kernel, Op, ProgramIdOp, Region, Trait, Value
from ...ir.indexing import Access
from ...rewriter import Rewriter
from ..axis_splitting import Part, axis_labels
from .recognition import starts_of_sum

# A cut must bring the estimated time down to this share of what it was.
_WORTHWHILE = 0.8


class Machine(NamedTuple):
    """Times are in the unit of `Cost.effort`, for one program.

    Attributes:
        programs: how many run at once.
        access_time: for one program to load or store a byte of an array.
        part_time: for the machine to clear a byte of a part, and to add it to the others.
        setup_time: to start that.
        most_share: the parts take at most this many times the bytes of the call's arrays.
    """

    programs: int
    access_time: float
    part_time: float
    setup_time: float
    most_share: float


class _Cut(NamedTuple):
    """Each of `sums` gets `copies`. Step `i` of `axis` uses number `i // length % copies`."""

    axis: int
    length: int
    copies: int
    sums: tuple[Buffer, ...]


def is_derived(kernel: Kernel) -> bool:
    """Whether a transformation has made the kernel, so that no user relies on its sums' order."""
    is_static = all(kernel.sizes) and not any(x.symbolic_shape for x in kernel.buffers)
    return is_static and any(axis.independent is not None for axis in kernel.grid)


def count_programs(dependences: Dependences) -> int:
    sizes = enumerate(dependences.kernel.sizes)
    return math.prod(
        n or 1 for x, n in sizes if dependences.along(x).verdict is Verdict.INDEPENDENT
    )


def shared_outputs(dependences: Dependences, axis: int) -> list[Buffer] | None:
    """The outputs that keep `axis` in order. None if anything else does."""
    kernel, footprints = dependences.kernel, dependences.footprints
    if any(op.has(Trait.STATEFUL) or op.has(Trait.UPDATE) for op in kernel.body.walk()):
        return None
    outputs, found = {footprints.memory[x.ref]: x for x in kernel.outputs}, []
    for memory in dependences.memories:
        if dependences.through(memory, axis).verdict is not Verdict.INDEPENDENT:
            output = outputs.get(memory)
            if output is None or any(use.ref is not output.ref for use in footprints.of(memory)):
                return None
            found.append(output)
    return found


def cut_into_parts(kernel: Kernel, machine: Machine) -> Kernel:
    dependences = Dependences(kernel)
    programs = count_programs(dependences)
    if programs >= machine.programs or not (choices := list(_choices(dependences, machine))):
        return kernel
    work, cuts = _work(kernel, machine), list[_Cut]()

    def time(cuts: Sequence[_Cut]) -> float:
        sizes = [(kernel.sizes[cut.axis] or 1, cut.length) for cut in cuts]
        waves = -(-programs * math.prod(-(-n // length) for n, length in sizes) // machine.programs)
        each = work / programs * math.prod(length / n for n, length in sizes)
        size = sum(
            math.prod(_copies(x, cuts)) * _bytes(x) for x in kernel.outputs if _copies(x, cuts)
        )
        if size > machine.most_share * kernel.total_bytes:
            return math.inf
        return waves * each + size * machine.part_time + bool(cuts) * machine.setup_time

    while choices:
        best = min(choices, key=lambda cut: time([*cuts, cut]))
        if time([*cuts, best]) > _WORTHWHILE * time(cuts):
            break
        cuts.append(best)
        choices = [cut for cut in choices if cut.axis != best.axis]
    return _Cutter(dependences, cuts).cut() if cuts else kernel


def _choices(dependences: Dependences, machine: Machine) -> Iterator[_Cut]:
    kernel, footprints = dependences.kernel, dependences.footprints
    ops = set(kernel.body.walk())

    def is_a_sum(output: Buffer) -> bool:
        starts = starts_of_sum(footprints, footprints.memory[output.ref], ops)
        return (
            output.is_windowed and starts is not None and not (starts and output.alias is not None)
        )

    for axis, size in enumerate(size or 1 for size in kernel.sizes):
        if not (sums := tuple(shared_outputs(dependences, axis) or ())) or not all(
            map(is_a_sum, sums)
        ):
            continue
        blocks = (footprints.whole_block(x.ref) for x in sums)
        distances = filter(None, (step_distances(footprints, x, x) for x in blocks))
        yield _Cut(axis, 1, min(max(x[axis][1] for x in distances) + 1, size), sums)
        for length in {-(-size // count) for count in range(2, 2 * machine.programs)} - {1}:
            yield _Cut(axis, length, -(-size // length), sums)


def _work(kernel: Kernel, machine: Machine) -> float:
    """The time that the call would take as one program."""
    counts, work = Counts(kernel), 0.0
    for op in kernel.body.walk():
        work += counts.runs(op) * op.cost.effort
        if isinstance(op, AccessOp) and op.ref.root.producer is None:
            size = math.prod(op.static_index.shape) * op.ref.dtype.itemsize
            work += counts.runs(op) * size * machine.access_time
    return work


def _copies(output: Buffer, cuts: Sequence[_Cut]) -> list[int]:
    return [cut.copies for cut in cuts if output in cut.sums]


def _bytes(output: Buffer) -> int:
    return math.prod(output.array.shape) * output.array.dtype.itemsize


def _resting_axes(dependences: Dependences, output: Buffer) -> list[int] | None:
    """The axes along which a fresh output's block stays, if other steps have other blocks.

    The output must keep each of them in order. Then any part along them has a copy of its own, and
    its first step comes first. Some access must take all of the block, or that may be too large.
    """
    footprints = dependences.footprints
    block, moving = footprints.whole_block(output.ref), footprints.variation.of([output.ref])
    axes = [n for n, x in enumerate(step_distances(footprints, block, block) or ()) if x != (0, 0)]
    if output.alias is not None or not moving.isdisjoint(axes):
        return None
    is_taken = any(use.local == block.local for use in footprints.through(output.ref))
    verdicts = [dependences.through(output.ref, axis).verdict for axis in axes]
    return axes if is_taken and Verdict.INDEPENDENT not in verdicts else None


class _Cutter(Rewriter):
    """An axis whose parts have several steps becomes two. Steps past its end do nothing."""

    def __init__(self, dependences: Dependences, cuts: Sequence[_Cut]) -> None:
        super().__init__(kernel := dependences.kernel)
        sums = {output: None for cut in cuts for output in cut.sums}
        # The sums that each part can clear for itself, with the axes along which they rest.
        self._cleared = {x: axes for x in sums if (axes := _resting_axes(dependences, x))}
        self._cuts, self._first = {cut.axis: cut for cut in cuts}, list[int]()
        grid: list[GridAxis] = []
        for axis, (old, label) in enumerate(zip(kernel.grid, axis_labels(kernel.grid))):
            self._first.append(len(grid))
            if (cut := self._cuts.get(axis)) is None or cut.length == 1:
                grid.append(dataclasses.replace(old, independent=True) if cut else old)
                continue
            grid.append(GridAxis(cut.copies, Part(label, f"// {cut.length}"), old.batched, True))
            grid.append(GridAxis(cut.length, Part(label, f"% {cut.length}"), old.batched, False))
        self.grid = tuple(grid)

    def cut(self) -> Kernel:
        kernel, zeros, outputs = self.kernel, list[Buffer](), []
        for old in kernel.outputs:
            output = self._with_copies(old)
            if output.parts and old not in self._cleared:
                ref = Value(output.ref.type, name=output.ref.name)
                index_map = self._with_copies(old).index_map
                zeros.append(
                    Buffer("input", ref, old.origin, output.array, output.block, index_map)
                )
                alias = len(kernel.operands) + len(zeros) - 1
                output = dataclasses.replace(output, alias=alias, addend=old.alias)
            outputs.append(output)
        operands, scratch = (
            map(self.rewrite_buffer, buffers)
            for buffers in (kernel.operands, kernel.with_role("scratch"))
        )
        return kernel.replace(
            grid=self.grid,
            buffers=(*operands, *zeros, *outputs, *scratch),
            extras=(*kernel.extras, *(buffer.array for buffer in zeros)),
            body=self._body(),
            ordered_axes={
                self._first[axis] + (axis in self._cuts): why
                for axis, why in kernel.ordered_axes.items()
                if axis not in self._cuts or self._cuts[axis].length > 1
            },
        )

    def _body(self) -> Region:
        ends = {axis: self.kernel.sizes[axis] or 1 for axis in self._cuts}
        uneven = [axis for axis, size in ends.items() if size % self._cuts[axis].length]
        with self.region() as body:
            for output, axes in self._cleared.items():
                with self.region() as clear:
                    self.store(Access.whole(output.ref), self.constant(0, output.ref.dtype))
                self._if_all([self.apply(lax.eq, self._step(axis), 0) for axis in axes], clear)
            exists = [self.apply(lax.lt, self._index(axis), ends[axis]) for axis in uneven]
            self._if_all(exists, self.rewrite_region(self.kernel.body))
        return body

    def _if_all(self, tests: Sequence[Value], region: Region) -> None:
        if not tests:
            self.ops += region.ops
            return
        holds = functools.reduce(functools.partial(self.apply, lax.bitwise_and), tests)
        self.add("cond", [holds], (), regions=[Region((), [], ()), region])

    def _step(self, axis: int) -> Value:
        """The index along an axis. If that is cut, it starts again at 0 in each part."""
        if (cut := self._cuts.get(axis)) is not None and cut.length == 1:
            return self.constant(0, np.int32)
        return self.grid_query("program_id", self._first[axis] + (cut is not None))

    def _with_copies(self, output: Buffer) -> Buffer:
        cuts = [cut for cut in self._cuts.values() if output in cut.sums]
        with self.region() as index_map:
            numbers = [self.grid_query("program_id", self._first[cut.axis]) for cut in cuts]
            parts = [self.apply(lax.rem, number, cut.copies) for number, cut in zip(numbers, cuts)]
            self.rewrite_ops(output.index_map.ops)
            index_map.results = (*parts, *self.lookup(output.index_map.results))
        return dataclasses.replace(
            output,
            array=ArrayType((*_copies(output, cuts), *output.array.shape), output.array.dtype),
            block=(*(squeezed for _ in cuts), *output.block),
            index_map=index_map,
            batch_dims=(*range(len(cuts)), *(dim + len(cuts) for dim in output.batch_dims)),
            parts=len(cuts),
        )

    def _index(self, axis: int) -> Value:
        index = self.grid_query("program_id", self._first[axis])
        if (cut := self._cuts.get(axis)) is None or cut.length == 1:
            return index
        return self.apply(lax.add, self.apply(lax.mul, index, cut.length), self._step(axis))

    def rewrite_op(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        if not isinstance(op, GridOp):
            return self.copy(op, operands)
        size = self.kernel.sizes[op.axis] or 1
        if isinstance(op, ProgramIdOp):
            return [self.apply(lax.min, self._index(op.axis), size - 1)]
        return [self.constant(size, np.int32)]
