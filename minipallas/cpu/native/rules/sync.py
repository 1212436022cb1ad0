"""Ops on local semaphores, and calls of the host. The pass "sync" lowers all else to those."""

from __future__ import annotations

from ....lowering.guards import when
from ....lowering.ir import HostOp, SemaphoreReadOp, SemaphoreSignalOp, SemaphoreWaitOp, SyncOp
from ....lowering.table import TABLE, defer
from ....lowering.target import Target
from ...devices.sync import never_ends
from ...instrument import INT64
from ..arrays import Array, filled
from ..assembly import Reg, integer
from ..emitter import Emitter
from ..links import Caller, array_at
from ..positions import Lanes
from ..windows import Window, at_first
from .registry import BACKEND, emits


def _is_for_this_core(op: SyncOp, target: Target) -> str | None:
    return "it addresses another core" if op.may_address_another_core else None


@emits("semaphore_read")
def semaphore_read(context: Emitter, op: SemaphoreReadOp, sem: Window) -> Array:
    return filled((), op.result.dtype, context.accessor.read(sem, (), Lanes()))


@emits("semaphore_signal", guard=when(lambda op: not op.is_remote))
def semaphore_signal(context: Emitter, op: SemaphoreSignalOp, sem: Window, amount: Array) -> None:
    count = context.accessor.read(sem, (), Lanes())
    total = context.code.binary("add", count, context.scalar(amount))
    context.accessor.write(sem, (), Lanes(), total)


@emits("semaphore_wait")
def semaphore_wait(context: Emitter, op: SemaphoreWaitOp, sem: Window, needed: Array) -> None:
    """Fails if the count is too low. Messages from other devices were taken just before."""
    code, positions = context.code, context.positions
    count, amount = context.accessor.read(sem, (), Lanes()), context.scalar(needed)
    position = positions.compute(positions.divided(sem.offsets[0], sem.dtype.itemsize)[0], "i32")
    error = never_ends(op.semaphore.root)
    context.fail(op, code.binary("icmp slt", count, amount), error, position, count, amount)
    if op.decrements:
        context.accessor.write(sem, (), Lanes(), code.binary("sub", count, amount))


def _address(context: Emitter, array: Array) -> Reg:
    """Where the elements of `array` lie end to end. They are stored first, unless they do so."""
    window = array.window
    if window is None or window.memory.is_packed or not (window.is_plain and window.is_dense):
        window = context.temporary(array.shape, array.dtype)
        context.assign(window, array)
    return context.accessor.pointer(window.memory.base, at_first(window.offsets[0]))


@emits("host")
def host(context: Emitter, op: HostOp, *operands: Array) -> list[Array]:
    """Python gets a table with the address of each operand, and then that of each result."""
    code, function, count = context.code, op.function, len(operands)
    types = [(x.shape, x.dtype) for x in (*op.operands, *op.results)]
    results = [context.temporary(x.shape, x.dtype) for x in op.results]
    addresses = [*(_address(context, x) for x in operands), *(x.memory.base for x in results)]
    table = context.temporary([len(types)], INT64).memory.base
    for number, address in enumerate(addresses):
        code.line(f"store {address}, {code.advance(table, integer(INT64.itemsize * number))}")

    def service(caller: Caller, table_address: int, _: int) -> None:
        starts = array_at(table_address, [len(types)], INT64).tolist()
        arrays = [array_at(start, *type_) for start, type_ in zip(starts, types)]
        returned = function(caller.link, *arrays[:count]) or ()
        for result, value in zip(arrays[count:], returned, strict=True):
            result[...] = value

    context.host(service, table)
    return list(map(context.load, results))


TABLE.add(
    *(
        defer(op, "sync", BACKEND, guard=_is_for_this_core)
        for op in ("dma_start", "semaphore_signal")
    ),
    *(defer(op, "sync", BACKEND) for op in ("dma_wait", "get_barrier_semaphore")),
)
