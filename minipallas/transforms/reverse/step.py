"""One step of a backward kernel and its refs, still in terms of the forward kernel's grid."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Iterator, Mapping
from typing import Literal

import numpy as np

from ...lowering.analysis.accesses import may_repeat
from ...lowering.analysis.dependence import Dependences
from ...lowering.analysis.footprints import Footprint
from ...lowering.analysis.overlap import MOST_PAIRS, may_come_after, may_follow, step_distances
from ...lowering.ir import AccessOp, ArrayType, Buffer, Kernel, Op, RefType, StoreOp, Trait, Value
from ..carried import carried_axes
from .flow import Flow
from .pruning import prune
from .refusals import refusal
from .reversal import Adjoint, Reverser, adjoint_type
from .sweeps import GENERATOR, seeds_first
from .tapes import MOST_BYTES

# The numbers of the outputs that are given cotangents, each with the dtype of that.
Seeds = Mapping[int, np.dtype]


@dataclasses.dataclass(frozen=True)
class Source:
    """An array that a backward kernel is given, once it is converted.

    `position` is that of an operand or a result of the forward call. "sizes" are its bounds.
    """

    kind: Literal["operand", "cotangent", "zeros", "sizes"]
    position: int = 0


@dataclasses.dataclass(eq=False)
class Slot:
    """A ref of the backward kernel.

    Attributes:
        source: what an input holds, or what an output starts as if it has no `partner`.
        partner: the input to which an output is aliased.
        gradient: the position of the forward operand whose cotangent an output ends as.
        reads: for the cotangent of an input that never changes, the loads that add to it.
    """

    buffer: Buffer
    source: Source | None = None
    partner: Slot | None = None
    gradient: int | None = None
    reads: list[Footprint] = dataclasses.field(default_factory=list)


def operand_positions(kernel: Kernel) -> dict[Buffer, int]:
    """For each operand, the position of the call's which it holds, or holds a copy of."""
    copies = [extra for extra in kernel.extras if isinstance(extra, int)]
    return dict(zip(kernel.operands, [*range(len(kernel.operands) - len(copies)), *copies]))


class Step:
    """Pulls the cotangents of the `seeded` outputs back to the `varied` operands.

    Attributes:
        replay, back: a step of the replay, which may be empty, and a step of the backward pass.
        tapes, local_tapes: those that the replay fills, and those that a step allocates.
        carried: the axes that have to run forwards in the replay, and then backwards.
        unset: the forward kernel's refs that have to start as zeros.
        passed: for each operand whose cotangent is just that of its aliased output, the output.
    """

    def __init__(
        self, dependences: Dependences, flow: Flow, varied: Collection[int], seeded: Seeds
    ) -> None:
        self.kernel, self.footprints = dependences.kernel, dependences.footprints
        self._positions = operand_positions(self.kernel)
        self._varied = [x for x, position in self._positions.items() if position in varied]
        self._seeded = {x: n for n, x in enumerate(self.kernel.outputs) if n in seeded}
        self._seed_dtypes = {self.kernel.outputs[n]: dtype for n, dtype in seeded.items()}
        self._active = flow.active([x.ref for x in self._varied], [x.ref for x in self._seeded])
        self.flow, self.unset = flow, flow.unset
        self.adjoints: dict[Value, Adjoint] = {}
        self.passed: dict[int, int] = {}
        slots = [*self._primal_slots(), *self._adjoint_slots()]

        reverser = Reverser(self.footprints, flow, self._active, self.adjoints)
        self.replay, self.back = reverser.replay(), reverser.step_back()
        same = {x.buffer.ref: x.partner.buffer.ref for x in slots if x.partner}
        wanted = [x.buffer.ref for x in slots if x.gradient is not None]
        self.used = prune([self.replay, self.back], wanted, same)
        tapes = [tape for ref, tape in reverser.tapes.items() if ref in self.used]
        self.tapes = [tape for tape in tapes if tape.ref.producer is None]
        self.local_tapes = [tape for tape in tapes if tape.ref.producer is not None]
        self._refuse_what_remains([tape.source for tape in tapes if not tape.fits])

        kept = {same.get(ref, ref) for ref in (*self.used, *wanted)}
        self.slots = [
            x
            for x in slots
            if x.buffer.role == "prefetch" or same.get(x.buffer.ref, x.buffer.ref) in kept
        ]
        self.carried = self._carried_axes(dependences)

    @property
    def gradients(self) -> set[int]:
        """The positions of the operands whose cotangents it computes."""
        return {slot.gradient for slot in self.slots if slot.gradient is not None}

    @property
    def operands_read(self) -> set[int]:
        slots = (x for x in self.slots if x.buffer.role != "prefetch" or x.buffer.ref in self.used)
        return {x.source.position for x in slots if x.source and x.source.kind == "operand"}

    def _carried_axes(self, dependences: Dependences) -> list[int]:
        changing = (ref for ref, x in self.adjoints.items() if x.changes and x.ref in self.used)
        memories = {self.footprints.memory.get(ref) for ref in (*self.used, *changing)}
        axes = {axis for x in memories if x is not None for axis in carried_axes(dependences, x)}
        if GENERATOR in self.used and self.tapes and not seeds_first(self.kernel.body):
            axes.update(n for n, x in enumerate(self.kernel.grid) if x.size != 1 and not x.batched)
        return sorted(axes)

    def _refuse_what_remains(self, too_long: list[Op]) -> None:
        if (op := next(iter(too_long), None)) is not None:
            raise refusal(
                self.kernel.name,
                f"it would have to keep what this {op.name} gives in every iteration, which "
                f"has no static bound or would take over {MOST_BYTES >> 20} MiB",
                op.location,
                "Use a fori_loop whose length is bounded with jnp.minimum(n, MOST), or pass the "
                "value from iteration to iteration as a carry and not in a ref.",
            )
        for op in (*self.replay.walk(), *self.back.walk()):
            is_plain = isinstance(op, AccessOp) or op.regions or op.name.startswith("prng_")
            if op.has(Trait.ATOMIC) or (op.effectful and not is_plain):
                reason = f"it would have to repeat its {op.name}, which may give another value"
                raise refusal(self.kernel.name, reason, op.location)

    # Slots

    def _primal_slots(self) -> list[Slot]:
        slots = [Slot(x, Source("operand", self._positions[x])) for x in self.kernel.operands]
        for output in self.kernel.outputs:
            partner = None if output.alias is None else slots[output.alias]
            source = Source("zeros") if output.ref in self.unset else None
            slots.append(Slot(output, source, partner))
        return slots + list(map(Slot, self.kernel.with_role("scratch")))

    def _adjoint_slots(self) -> Iterator[Slot]:
        aliased = [source for source, _ in self.kernel.aliases]
        for buffer in self.kernel.buffers:
            if self.footprints.memory[buffer.ref] not in self._active or buffer in aliased:
                continue
            if buffer.role == "output":
                yield from self._output_slots(buffer)
            elif buffer.role == "scratch":
                yield Slot(self._adjoint_of(buffer, "scratch"))
            else:
                yield self._input_slot(buffer)

    def _input_slot(self, buffer: Buffer) -> Slot:
        gradient = self._positions[buffer] if buffer in self._varied else None
        if buffer.ref in self.footprints.written:
            return Slot(self._adjoint_of(buffer, "output"), Source("zeros"), gradient=gradient)
        reads = [x for x in self.footprints.of(buffer.ref) if x.op and x.op.result in self._active]
        is_once = len(reads) == 1 and self._touches_once(reads[0])
        adjoint = self._adjoint_of(buffer, "output", sums=not is_once, changes=False)
        return Slot(adjoint, Source("zeros"), gradient=gradient, reads=reads)

    def _touches_once(self, read: Footprint) -> bool:
        """Whether the whole call loads no element twice with this op."""
        assert isinstance(read.op, AccessOp)
        if read.place.loops or may_repeat(self.footprints.forms, read.op.access):
            return False
        return all(x == (0, 0) for x in step_distances(self.footprints, read, read) or ())

    def _output_slots(self, output: Buffer) -> Iterator[Slot]:
        source = None if output.alias is None else self.kernel.buffers[output.alias]
        is_used = source is not None and bool(self.footprints.through(source.ref))
        gradient = self._positions[source] if source and source in self._varied else None
        seed = Source("zeros")
        if output in self._seeded:
            seed = Source("cotangent", self._seeded[output])
        if not self._adjoint_changes(output, gradient is not None):
            if gradient is not None:
                self.passed[gradient] = seed.position
            yield Slot(self._adjoint_of(output, "input", sums=False, changes=False), seed)
            return
        adjoint = self._adjoint_of(output, "output")
        if source is not None and is_used:
            partner = Slot(self._adjoint_of(source, "input"), seed)
            yield from (partner, Slot(adjoint, None, partner, gradient))
        else:
            yield Slot(adjoint, seed, None, gradient)

    def _adjoint_changes(self, output: Buffer, starts_varied: bool) -> bool:
        """Whether an output's adjoint is written: if a value is read back or overwritten there."""
        uses = self.footprints.of(self.footprints.memory[output.ref])
        ops = {use: use.op for use in uses if isinstance(use.op, AccessOp)}
        if any(not self._active.isdisjoint(op.results) for op in ops.values()):
            return True
        writes = [x for x, op in ops.items() if not self._active.isdisjoint(op.access.values)]
        stores = [use for use, op in ops.items() if isinstance(op, StoreOp)]
        if (starts_varied and stores) or len(writes) * len(stores) > MOST_PAIRS:
            return True
        return any(
            write.ref is not output.ref
            or any(may_follow(self.footprints, write, store) for store in stores)
            or any(may_come_after(self.footprints, write, store) for store in stores)
            for write in writes
        )

    def _adjoint_of(
        self,
        buffer: Buffer,
        role: Literal["input", "output", "scratch"],
        sums: bool = True,
        changes: bool = True,
    ) -> Buffer:
        type_ = buffer.ref.type
        assert isinstance(type_, RefType)
        type_ = dataclasses.replace(type_, dtype=self._seed_dtypes.get(buffer, type_.dtype))
        ref = Value(
            adjoint_type(buffer.ref) if sums else type_, name=f"cotangent of {buffer.ref.name}"
        )
        self.adjoints[buffer.ref] = Adjoint(ref, sums, changes)
        return Buffer(
            role=role,
            ref=ref,
            origin=buffer.origin,
            array=ArrayType(buffer.array.shape, ref.dtype),
            block=buffer.block,
            index_map=buffer.index_map,
            location=buffer.location,
            batch_dims=buffer.batch_dims,
        )
