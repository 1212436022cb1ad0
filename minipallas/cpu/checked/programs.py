"""Finds steps that depend on each other along an axis that was declared parallel.

A *program* is the steps that have the same index along every parallel axis. Twins record which
program has read, written and updated each element that programs share.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from ...core.errors import MinipallasError, RaceError
from ...lowering.analysis.dependence import Dependences, Verdict
from ...lowering.analysis.locks import Locks
from ...lowering.ir import AccessOp, AddUpdateOp, Buffer, Kernel, LoadOp, Op, Trait, Value
from ...lowering.ir.indexing import Access
from ...lowering.passes.order import boxes
from ...lowering.passes.views import unpacked
from ..devices.sync import DMA_NOTES
from ..instrument import INT32, is_foreign
from ..options import ZEROED, Options
from .races import RaceChecks

# A twin holds 0 for nobody, a program's number from 1, this, or less for the holders of a lock.
_SEVERAL = -1
_READ, _WRITE, UPDATE = "reads", "writes", "updates"
# For each kind of access, the kinds that no other program may make to the same element.
CLASHES = {_READ: (_WRITE, UPDATE), _WRITE: (_WRITE, UPDATE, _READ), UPDATE: (_WRITE, _READ)}
PAST = {_READ: "read", _WRITE: "wrote", UPDATE: "updated"}


def private_memories(kernel: Kernel) -> dict[Value, list[int]]:
    """The refs of which each program may have its own, with the axes along which that may matter.

    They are scratch, prefetched scalars, and outputs that serve as scratch. What another program
    left there is undefined, which is harmless unless it is used.
    """
    if not kernel.parallel_axes:
        return {}
    dependences, found = Dependences(kernel), {}
    # A GPU's parameters make no promise about scratch.
    is_for_a_tpu = getattr(kernel.compiler_params, "backend", None) == "mosaic"
    for buffer in kernel.buffers:
        if buffer.ref.space in ("semaphore", ZEROED) or not _is_private(kernel, buffer):
            continue
        covered = [
            axis
            for axis in kernel.parallel_axes
            if is_for_a_tpu or kernel.grid[axis].batched or buffer.role == "output"
        ]
        if axes := _doubtful_axes(dependences, buffer.ref, covered):
            found[buffer.ref] = axes
    return found


def _is_private(kernel: Kernel, buffer: Buffer) -> bool:
    if buffer.role in ("scratch", "prefetch"):
        return all(buffer is not source for source, _ in kernel.aliases)
    has_atomics = any(op.has(Trait.ATOMIC) for op in kernel.body.walk())
    return buffer.discarded and buffer.alias is None and not has_atomics


def _doubtful_axes(dependences: Dependences, memory: Value, axes: Sequence[int]) -> list[int]:
    if memory not in dependences.memories:
        return []
    return [a for a in axes if dependences.through(memory, a).verdict is not Verdict.INDEPENDENT]


def kind_of(op: Op | None) -> str:
    if isinstance(op, LoadOp):
        return _READ
    # A DMA that adds is not atomic, unlike any other update.
    is_adding_copy = isinstance(op, AddUpdateOp) and op.params.get("what") == DMA_NOTES["what"]
    return UPDATE if op is not None and op.has(Trait.UPDATE) and not is_adding_copy else _WRITE


def _joined(previous: Any, own: Any) -> Any:
    return jnp.where(is_foreign(previous, own), _SEVERAL, own)


def _lock_label(*position: Any) -> Any:
    """A number below `_SEVERAL` for a lock's position. Different locks seldom get the same."""
    mixed = jnp.int32(0)
    for index in position:
        mixed = mixed * 40_507 + index
    return -2 - (mixed & (2**30 - 1))


class ProgramChecks(RaceChecks):
    """Reports an element that one program changes and another uses.

    The holders of one lock count as one program. An access that waits for an atomic's result in
    any other way is taken to be in order.
    """

    def __init__(self, kernel: Kernel, options: Options) -> None:
        super().__init__(kernel, options)
        dependences = Dependences(kernel)
        footprints = dependences.footprints
        self._memory, self._locks = footprints.memory, Locks(footprints)
        self._axes = [axis for axis in kernel.parallel_axes if kernel.grid[axis].size != 1]
        # For each memory that programs may share, the kinds of its accesses.
        self._kinds: dict[Value, set[str]] = {}
        for buffer in kernel.with_role("input", "output"):
            memory = self._memory[buffer.ref]
            if buffer.ref.space == "semaphore" or _is_private(kernel, buffer):
                continue
            uses = footprints.of(memory)
            has_adding_copy = any(x.commutes and kind_of(x.op) == _WRITE for x in uses)
            is_doubtful = has_adding_copy or _doubtful_axes(dependences, memory, self._axes)
            if self._axes and is_doubtful and not self._locks.is_spun_on(memory):
                self._kinds[memory] = {kind_of(use.op) for use in uses}
        # For each memory of locks, the label of the one that the step last tried to take.
        locks = dict.fromkeys(x.acquire.memory for x in self._locks.sections if self._kinds)
        self._held = {x: Access.whole(self.state("a held lock", (), INT32)) for x in locks}

    def rewrite_op(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        if isinstance(op, AccessOp):
            access = Access.unpack(operands, op.params)
            memory = self._memory.get(op.ref.root, op.ref.root)
            if memory in self._held and op.has(Trait.ATOMIC) and not self._locks.lock_of(op):
                self.store(self._held[memory], self.apply(_lock_label, *self._position(access)))
            if memory in self._kinds:
                self._check(op, access)
        return self.copy(op, operands)

    def _position(self, access: Access) -> list[Value]:
        """The indices of an access's block, and those of its first element in the block."""
        box = boxes.in_root(self, access.ref, boxes.selected_box(self, access.ref, access.index))
        position = [side.start for side in box]
        if buffer := self._buffers.get(access.ref.root):
            self.rewrite_ops(buffer.index_map.ops)
            position += [self.convert(x, INT32) for x in self.lookup(buffer.index_map.results)]
        return position

    def _check(self, op: AccessOp, access: Access) -> None:
        if lock := self._locks.lock_of(op):
            own = self.load(self._held[lock.memory])
        elif op in self._locks.after_a_signal:
            return
        else:
            own = self.program_number(self._axes)
        access, is_whole = unpacked(self, access)
        kind, kinds = kind_of(op), self._kinds[self._memory[op.ref.root]]
        for other in (x for x in CLASHES[kind] if x in kinds):
            if twin := self.twin(other, access, INT32, follows_aliases=True):
                self._report(access, kind, other, self.load(twin), own)
        # Programs may have different parts of one element.
        if is_whole and (twin := self.twin(kind, access, INT32, follows_aliases=True)):
            self.store(twin, self.apply(_joined, self.load(twin), own))

    def _report(self, access: Access, kind: str, other: str, previous: Value, own: Value) -> None:
        axes = self._axes

        def error(place: str, name: str, index: str, label: Any, *shape: Any) -> MinipallasError:
            if label > 0:
                indices = np.unravel_index(int(label) - 1, tuple(map(int, shape)))
                where = " and ".join(f"{i} on axis {axis}" for axis, i in zip(axes, indices))
                who = f"the one with index {where}"
            else:
                who = "another" if label == _SEVERAL else "one with a lock that this does not hold"
            clash = f"as did {who}" if kind == other else f"which {who} {PAST[other]}"
            return RaceError(
                ref=name,
                detail=f"the program {place} {kind} {index}, {clash}",
                remedy='Give each its own elements, use an atomic, or make the axis "arbitrary".',
            )

        sizes = self.grid_sizes()
        shape = [self.broadcast(sizes[axis], previous.shape) for axis in axes]
        self.report_race(self.apply(is_foreign, previous, own), access, error, previous, *shape)
