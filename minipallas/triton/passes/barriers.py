"""Orders a program's accesses to the same memory.

Triton spreads a tensor over threads as it likes, so the thread that reads an element need not be
the one that wrote it. Without a barrier between the two, the read may see the old value.
"""

from __future__ import annotations

from collections.abc import Iterator

from ...lowering.ir import Kernel, Op, Region, Value
from ...lowering.ir.indexing import ACCESS_OPS, Access, Dim, Point, Range
from ...lowering.ranges import bounds_of
from ..rules.memory import BARRIER

_ATOMIC = ("atomic", "atomic_cas", "addupdate")
_SAME_NUMBERS = ("broadcast_in_dim", "convert_element_type", "multiple_of", "max_contiguous")
# Bounds the work per access in a kernel with very many of them.
_MOST_PENDING = 64


def memory_of(kernel: Kernel) -> dict[Value, Value]:
    """For the ref of each buffer, one ref that stands for all that share its memory."""
    return {
        buffer.ref: buffer.ref if buffer.alias is None else kernel.operands[buffer.alias].ref
        for buffer in kernel.buffers
    }


def insert_barriers(kernel: Kernel) -> Kernel:
    """Changes the body in place."""
    memory = memory_of(kernel)
    accesses = (op for op in kernel.body.walk() if op.name in ACCESS_OPS)
    written = {memory[op.operands[0].root] for op in accesses if op.name != "load"}
    _Orderer({ref: m for ref, m in memory.items() if m in written}).order(kernel.body, [])
    return kernel


class _Orderer:
    def __init__(self, memory: dict[Value, Value]) -> None:
        self._memory = memory

    def order(self, region: Region, pending: list[Op]) -> list[Op]:
        """Takes and returns the accesses since the last barrier."""
        ops = []
        for op in region.ops:
            if op.name == "debug_barrier":
                pending = []
            elif self._is_tracked(op):
                if len(pending) > _MOST_PENDING or any(self._clash(x, op) for x in pending):
                    ops.append(_barrier(op))
                    pending = []
                pending = [*pending, op]
            elif op.name in ("for", "while"):
                pending = self._order_loop(op, pending)
            elif op.regions:
                branches = (self.order(branch, pending) for branch in op.regions)
                pending = list(dict.fromkeys(x for branch in branches for x in branch))
            ops.append(op)
        region.ops[:] = ops
        return pending

    def _order_loop(self, loop: Op, before: list[Op]) -> list[Op]:
        pending = before
        for region in loop.regions:
            pending = self.order(region, pending)
        inside = [op for region in loop.regions for op in region.walk() if self._is_tracked(op)]
        carried = [op for op in pending if op in inside]
        if any(self._clash(x, y, loop) for x in carried for y in inside):
            loop.regions[-1].ops.append(_barrier(loop))
        # A loop may end at its test, before its body has run at all.
        return list(dict.fromkeys([*before, *inside]))

    def _is_tracked(self, op: Op) -> bool:
        return op.name in ACCESS_OPS and op.operands[0].root in self._memory

    def _clash(self, first: Op, second: Op, loop: Op | None = None) -> bool:
        """Whether two accesses need ordering; with `loop`, when in different iterations of it."""
        a, b = Access.of(first), Access.of(second)
        if self._memory[a.ref.root] is not self._memory[b.ref.root]:
            return False
        if first.name == second.name == "load" or _commute(first, second):
            return False
        if a.ref is not b.ref:
            return True
        if loop is not None and loop.name == "for" and first is second:
            return not any(_moves_on(dim, loop) for dim in a.index.dims)
        spans = zip(map(_span, a.index.dims), map(_span, b.index.dims))
        return all(x[0] <= y[1] and y[0] <= x[1] for x, y in spans)


def _commute(first: Op, second: Op) -> bool:
    """Atomics of one kind give the same memory in either order."""
    kinds = {op.params.get("kind", op.name) for op in (first, second)}
    return first.name in _ATOMIC and len(kinds) == 1 and kinds.isdisjoint(("xchg", "atomic_cas"))


def _barrier(at: Op) -> Op:
    return Op("debug_barrier", (), (), {}, location=at.location, effectful=True, rule=BARRIER)


def _parts(dim: Dim) -> tuple[Value | int, int]:
    """The first position of a dimension's index, and how far beyond it the index reaches."""
    if isinstance(dim, Range):
        return dim.start, (dim.size - 1) * dim.stride
    return dim.index if isinstance(dim, Point) else dim.indices, 0


def _span(dim: Dim) -> tuple[float, float]:
    start, reach = _parts(dim)
    low, high = (start, start) if isinstance(start, int) else bounds_of(start)
    return low, high + reach


def _moves_on(dim: Dim, loop: Op) -> bool:
    """Whether an index is `counter * step + c`, where the step is more than it spans."""
    start, reach = _parts(dim)
    body = loop.regions[0]
    varying = {x for op in body.walk() for x in op.results} | set(body.args)
    step, spread = 0, float(reach)
    for term, factor in _terms(start, 1) if isinstance(start, Value) else ():
        if term is body.args[0]:
            step += factor
        elif term.ndim or term in varying:
            low, high = bounds_of(term)
            spread += (high - low) * abs(factor)
    return abs(step) > spread


def _terms(value: Value, factor: int) -> Iterator[tuple[Value, int]]:
    """`value * factor` as a sum of multiples of other values."""
    pending = [(value, factor)]
    for _ in range(_MOST_PENDING):
        if not pending:
            return
        value, factor = pending.pop()
        op = value.producer
        if op and (op.name == "add" or (op.name in _SAME_NUMBERS and op.dtype.kind == "i")):  # type: ignore[union-attr]
            pending += [(operand, factor) for operand in op.operands]
        elif op and op.name == "mul" and op.operands[1].constant is not None:
            pending.append((op.operands[0], factor * int(op.operands[1].constant)))
        else:
            yield value, factor
    yield from pending
