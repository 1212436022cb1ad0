"""Finds kernels that count on the grid running in order, as it does on a TPU but not on a GPU."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ...core.errors import HazardError, MinipallasError
from ...lowering.index_maps import MOST_POINTS, axes_used, evaluate
from ...lowering.ir import Buffer, Kernel, Op, Region, Value
from ...lowering.ir.indexing import ACCESS_OPS, Access
from .barriers import memory_of

if TYPE_CHECKING:
    from ..target import TritonTarget

# What a value depends on: grid axes, by number, and the refs whose memory it was read from.
Sources = frozenset[int | Value]

_REMEDY = (
    "Loop over that axis inside the kernel with lax.fori_loop, and carry the accumulator as a "
    "value; or add to a zeroed, aliased output with plt.atomic_add."
)


@dataclasses.dataclass(frozen=True)
class _Guard:
    """The ops of a region run where `value` equals `branch`. For a loop both are None."""

    sources: Sources
    value: Value | None = None
    branch: int | None = None


def find_hazards(kernel: Kernel, target: TritonTarget) -> Iterator[MinipallasError]:
    if all(axis.size in (0, 1) for axis in kernel.grid):
        return
    for buffer, op, reason in _Analysis(kernel).hazards():
        yield HazardError(
            target=target.label,
            operand=buffer.label,
            reason=reason,
            remedy=_REMEDY,
            location=op.location,
        )


class _Analysis:
    def __init__(self, kernel: Kernel) -> None:
        self._kernel, self._memory = kernel, memory_of(kernel)
        self._buffers = {buffer.ref: buffer for buffer in kernel.buffers}
        self._sources: dict[Value, Sources] = {
            buffer.ref: frozenset(axes_used(buffer.index_map)) for buffer in kernel.buffers
        }
        self._stored: dict[Value, Sources] = {}
        self._stores: dict[Op, tuple[_Guard, ...]] = {}
        self._takes_locks = False
        self._trace(kernel.body, ())

    def hazards(self) -> Iterator[tuple[Buffer, Op, str]]:
        found: dict[Buffer, tuple[Op, str]] = {}
        if any(axis.size != 1 and not axis.batched for axis in self._kernel.grid):
            for op in self._early_reads(self._kernel.body, set()):
                reason = (
                    "it is read where this program may not have written it, and the steps of the "
                    "grid run in parallel here, so scratch carries no accumulator between them"
                )
                found.setdefault(self._buffers[op.operands[0].root], (op, reason))
        for op, guards in () if self._takes_locks else self._stores.items():
            buffer = self._buffers[op.operands[0].root]
            if buffer.role != "scratch" and (race := self._race(buffer, op, guards)):
                found.setdefault(buffer, (op, race))
        return ((buffer, *problem) for buffer, problem in found.items())

    def _of(self, values: Sequence[Any]) -> Sources:
        return frozenset().union(*(self._sources.get(value, ()) for value in values))

    def _trace(self, region: Region, guards: tuple[_Guard, ...]) -> None:
        for op in region.ops:
            sources = self._of(op.operands)
            if op.name == "program_id":
                sources = frozenset([op.params["axis"]])
            elif op.name in ACCESS_OPS:
                sources = self._trace_access(op, sources, guards)
            for number, inner in enumerate(op.regions):
                self._sources.update(dict.fromkeys(inner.args, sources))
                if op.name == "for":
                    self._sources[inner.args[0]] = self._of(op.operands[:1])
                self._trace(inner, (*guards, self._guard(op, number)))
            sources |= self._of([result for inner in op.regions for result in inner.results])
            self._sources.update(dict.fromkeys(op.results, sources))

    def _guard(self, op: Op, number: int) -> _Guard:
        if op.name == "cond":
            return _Guard(self._of(op.operands), op.operands[0], number)
        return _Guard(self._of(op.operands[:2] if op.name == "for" else op.operands))

    def _trace_access(self, op: Op, sources: Sources, guards: tuple[_Guard, ...]) -> Sources:
        memory = self._memory[op.operands[0].root]
        if op.name in ("store", "swap"):
            self._stores[op] = guards
            self._stored[memory] = self._stored.get(memory, frozenset()) | sources
        elif op.name != "load":
            # An atomic may hand each program a ticket of its own, or a lock.
            self._takes_locks |= op.name == "atomic_cas" or op.params.get("kind") == "xchg"
            return sources | set(range(len(self._kernel.grid)))
        return sources | {memory} | self._stored.get(memory, frozenset())

    def _early_reads(self, region: Region, written: set[Value]) -> Iterator[Op]:
        """Reads of scratch that not every program has written. Adds to `written`."""
        for op in region.ops:
            if (
                op.name in ACCESS_OPS
                and self._buffers[root := op.operands[0].root].role == "scratch"
            ):
                access = Access.of(op)
                if op.name != "store" and root not in written:
                    yield op
                elif not _axes(self._of(access.index.flatten()[1])):
                    written.add(root)
            elif op.name == "cond" and _axes(self._of(op.operands)):
                branches = [set(written) for _ in op.regions]
                for inner, own in zip(op.regions, branches):
                    yield from self._early_reads(inner, own)
                written |= set.intersection(*branches)
            else:
                for inner in op.regions:
                    yield from self._early_reads(inner, written)

    def _race(self, buffer: Buffer, op: Op, guards: Sequence[_Guard]) -> str | None:
        """Why the programs that all make this store disagree, if they provably do."""
        access = Access.of(op)
        view = [] if access.ref is buffer.ref else [access.ref]
        address = self._of([*view, *access.index.flatten()[1], access.mask])
        value = self._of(access.values)
        accumulates = self._memory[buffer.ref] in value
        for axis in range(len(self._kernel.grid)):
            if axis in address or not (accumulates or axis in value):
                continue
            if any(self._repeats(buffer, guards, axis, corner) for corner in (0, -1)):
                action = "accumulate in" if accumulates else "write different values to"
                own_axis = axis - sum(x.batched for x in self._kernel.grid)
                name = f"grid axis {own_axis}" if own_axis >= 0 else "an axis of vmap"
                return f"the steps along {name} {action} one block, and run in parallel here"
        return None

    def _repeats(self, buffer: Buffer, guards: Sequence[_Guard], axis: int, corner: int) -> bool:
        """Whether two programs on one edge of the grid, along `axis`, store to the same block."""
        sizes = [2 if x.size is None else x.size for x in self._kernel.grid]
        point: list[Any] = [np.int32(corner % max(size, 1)) for size in sizes]
        point[axis] = np.arange(min(sizes[axis], MOST_POINTS), dtype=np.int32)
        blocks = np.zeros((1, point[axis].size), np.int64)
        if axis in self._sources[buffer.ref]:
            known = evaluate(buffer.index_map, point)
            if any(index not in known for index in buffer.index_map.results):
                return False
            indices = [known[index] for index in buffer.index_map.results]
            blocks = np.stack(np.broadcast_arrays(point[axis], *indices)[1:])
        if not _has_repeats(blocks):
            return False
        active = np.ones(point[axis].shape, bool)
        deciding = [guard for guard in guards if axis in guard.sources]
        scalars = evaluate(self._kernel.body, point) if deciding else {}
        for guard in deciding:
            if guard.value not in scalars:
                return False
            active &= scalars[guard.value] == guard.branch  # type: ignore[index]
        return _has_repeats(blocks[:, active])


def _axes(sources: Sources) -> set[int]:
    return {source for source in sources if isinstance(source, int)}


def _has_repeats(columns: np.ndarray) -> bool:
    ordered = columns[:, np.lexsort(columns)]
    return bool((ordered[:, 1:] == ordered[:, :-1]).all(axis=0).any())
