"""Builds the LLVM module of a whole call: its buffers, its grid and its steps."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence

from ...core.language.specs import Element
from ...lowering.analysis.footprints import block_start
from ...lowering.analysis.index_maps import axes_used
from ...lowering.analysis.linear import Linear
from ...lowering.ir import Buffer, Kernel, LoadOp, Region, Value, WhileOp
from ..devices.remote import connected_devices
from ..faults import FAULT_DETAILS, Fault
from ..options import ZEROED
from . import large_outputs, links
from .access import NOWHERE_DEFINITION
from .assembly import Code, Reg, integer
from .emitter import Emitter
from .machines import Machine
from .positions import every_position
from .prefetch import fetch_now, following
from .runtime import program_text
from .schedule import Schedule
from .signature import Signature
from .totals import in_copies
from .windows import Memory, Window

_STEPS_AHEAD = 4
# Scratch starts as NaN up to this many bytes, so that a read of what nobody wrote shows. Beyond
# them, a page costs nothing until the kernel touches it.
_MOST_FILLED = 4 << 20


@dataclasses.dataclass(frozen=True)
class Module:
    text: str
    faults: tuple[Fault, ...]
    services: tuple[links.Service, ...]


def build_module(kernel: Kernel, schedule: Schedule, machine: Machine) -> Module:
    code, signature = Code(machine), Signature.of(kernel, schedule)
    is_connected = connected_devices(kernel) > 1
    streamed = large_outputs.streamed_outputs(kernel, schedule, machine)
    with code.function("internal i64 @count", "ptr") as (table,):
        count = _count(code, _sizes(code, kernel, table), schedule.shared)
        # Other devices must hear that this one has ended, even if its grid is empty.
        code.line(f"ret {integer(1) if is_connected else count}")
    with code.function("internal i1 @run", "ptr", "ptr", "i64", "i64") as parameters:
        table, workspace, first, end = parameters
        device, record = (_entry(code, table, kernel.num_dynamic_bounds + n) for n in range(2))
        bases = {
            buffer: Memory(
                _entry(code, table, place),
                is_packed=buffer in signature.packed,
                is_streamed=buffer in streamed,
            )
            for buffer, place in signature.places.items()
        }
        if fresh := large_outputs.outputs_in_huge_pages(kernel, schedule, machine):
            with code.when(code.binary("icmp eq", first, 0)):
                large_outputs.ask_for_huge_pages(code, {x: bases[x].base for x in fresh})
        emitter = Emitter(code, kernel, workspace, record)
        emitter.sizes = _sizes(code, kernel, table)
        emitter.device = code.impure(f"load i32, {device}", "i32")
        totals = {x: _window(x.buffer, bases.pop(x.buffer)) for x in schedule.totals}
        whole = _whole_arrays(emitter, kernel, bases)
        filled_bytes = min(emitter.peak, _MOST_FILLED)
        if is_connected:
            code.define(links.DECLARATION)
            emitter.ticket = code.impure(f"load i32, {code.advance(device, integer(4))}", "i32")
            site, execution = (_entry(code, table, number) for number in (-2, -1))
            emitter.host(links.Caller.enter, site, execution)
        zeroed = [x for x in kernel.with_role("scratch") if x.ref.space in ("semaphore", ZEROED)]
        with in_copies(emitter, totals, whole), code.loop(first, end) as program:
            for buffer in zeroed:
                emitter.clear(whole[buffer])
            with _steps(emitter, schedule.shared, program):
                _run_step(emitter, kernel, whole)
        if streamed:
            large_outputs.fence(code)
        if is_connected:
            emitter.host(lambda caller, *_: caller.leave())
        code.line("ret i1 false")
    code.define(NOWHERE_DEFINITION)
    _define_note_fault(code, len(kernel.grid))
    threads = 0 if is_connected else schedule.threads
    text = program_text(machine, code.text(), emitter.peak, filled_bytes, threads)
    return Module(text, tuple(emitter.faults), tuple(emitter.services))


def _entry(code: Code, table: Reg, number: int) -> Reg:
    return code.impure(f"load ptr, {code.advance(table, integer(8 * number))}", "ptr")


def _sizes(code: Code, kernel: Kernel, table: Reg) -> list[Reg]:
    bounds = (_entry(code, table, number) for number in range(kernel.num_dynamic_bounds))
    return [
        code.impure(f"load i32, {next(bounds)}", "i32") if size is None else integer(size, "i32")
        for size in kernel.sizes
    ]


def _count(code: Code, sizes: Sequence[Reg], shared: Sequence[int]) -> Reg:
    """How many programs there are, which is 0 if any axis is empty."""
    count = integer(1)
    for axis, size in enumerate(sizes):
        factor = code.cast("sext", size, "i64") if axis in shared else integer(1)
        factor = code.select(code.binary("icmp sgt", size, 0), factor, integer(0))
        # No call with so many ever ends, and the product must not wrap around.
        product = code.intrinsic("umul.fix.sat", count, factor, flag="i32 0")
        count = code.intrinsic("umin", product, integer(2**62))
    return count


def _whole_arrays(
    emitter: Emitter, kernel: Kernel, bases: dict[Buffer, Memory]
) -> dict[Buffer, Window]:
    """Each buffer's array. One that has no address in `bases` lies in the workspace."""
    whole: dict[Buffer, Window] = {}
    # Only the start of the workspace is filled, so the small arrays come first.
    scratch = sorted(kernel.with_role("scratch"), key=large_outputs.array_bytes)
    for buffer in (*kernel.operands, *kernel.outputs, *scratch):
        array = buffer.array
        if buffer.alias is not None:
            whole[buffer] = whole[kernel.buffers[buffer.alias]]
        elif buffer in bases:
            whole[buffer] = _window(buffer, bases[buffer])
        else:
            whole[buffer] = emitter.temporary(array.shape, array.dtype, is_ref=True)
        emitter.values[buffer.ref] = whole[buffer]  # Index maps see the prefetched ones whole.
    return whole


def _window(buffer: Buffer, memory: Memory) -> Window:
    return Window.whole(memory, buffer.array.shape, buffer.array.dtype)


@contextlib.contextmanager
def _steps(emitter: Emitter, shared: Sequence[int], program: Reg) -> Iterator[None]:
    code, zero = emitter.code, integer(0, "i32")
    emitter.point = [zero] * len(emitter.sizes)
    for axis in reversed(shared):
        size = code.cast("zext", emitter.sizes[axis], "i64")  # With a program, it is not 0.
        emitter.point[axis] = code.cast("trunc", code.binary("urem", program, size), "i32")
        program = code.binary("udiv", program, size)
    with contextlib.ExitStack() as loops:
        for axis, size in enumerate(emitter.sizes):
            if axis not in shared and size != integer(1, "i32"):
                emitter.point[axis] = loops.enter_context(code.loop(zero, size))
        yield


def _run_step(emitter: Emitter, kernel: Kernel, whole: dict[Buffer, Window]) -> None:
    blocks: dict[Value, Window] = {}
    for buffer in kernel.buffers:
        if not buffer.is_whole or buffer.ref.shape != buffer.array.shape:
            blocks[buffer.ref] = _block(emitter, buffer, whole[buffer])
    fastest = max((axis for axis, size in enumerate(kernel.sizes) if size != 1), default=None)
    moving = [x for x in kernel.buffers if x.ref in blocks and fastest in axes_used(x.index_map)]
    chosen = [x for x in moving if _can_look_ahead(x.index_map)]
    if chosen and fastest is not None:
        _fetch_ahead(emitter, fastest, {x: whole[x] for x in chosen})
    emitter.values |= blocks
    guesses = (
        following(emitter.accessor, blocks[x.ref], x.role == "output")
        for x in moving
        if x not in chosen and not blocks[x.ref].is_streamed
    )
    emitter.upcoming = list(filter(None, guesses))
    emitter.run(kernel.body)


def _can_look_ahead(index_map: Region) -> bool:
    """Whether an index map reads a table, and can neither fail nor hang if it runs early."""
    ops = list(index_map.walk())
    may_not_return = any(isinstance(op, WhileOp) or op.name == "debug_check" for op in ops)
    return any(isinstance(op, LoadOp) for op in ops) and not may_not_return


def _fetch_ahead(emitter: Emitter, axis: int, arrays: dict[Buffer, Window]) -> None:
    """Prefetches the blocks that a table chooses for a later step along `axis`."""
    code, now = emitter.code, emitter.point[axis]
    last = code.binary("sub", emitter.sizes[axis], 1)
    emitter.point[axis] = code.intrinsic("umin", code.binary("add", now, _STEPS_AHEAD), last)
    for buffer, array in arrays.items():
        fetch_now(emitter.accessor, _block(emitter, buffer, array))
    emitter.point[axis] = now


def _block(emitter: Emitter, buffer: Buffer, array: Window) -> Window:
    own = dict(zip(buffer.visible_dims, every_position(buffer.ref.shape)))
    indices = zip(buffer.index_map.results, emitter.run(buffer.index_map))
    source = []
    for axis, (dim, (value, index)) in enumerate(zip(buffer.block, indices)):
        size, extent = array.shape[axis], max(dim.block_size, 1)
        useful = (
            (-extent, size + dim.padding[0])
            if isinstance(dim, Element)
            else (-1, size // extent + 1)
        )
        start = block_start(dim, emitter.index(value, index, useful))
        source.append(start + own.get(axis, Linear(0)))
    return array.view(emitter.positions, buffer.ref.shape, tuple(source))


def _define_note_fault(code: Code, rank: int) -> None:
    """Defines the function by which the first thread that meets a fault fills the record."""
    kinds = ["i32"] * (1 + FAULT_DETAILS + rank)
    with code.function("internal void @note_fault", "ptr", *kinds) as (record, number, *words):
        swap = code.impure(f"cmpxchg {record}, i32 0, {number} seq_cst seq_cst", "{i32, i1}")
        with code.when(code.impure(f"extractvalue {swap}, 1", "i1")):
            for position, word in enumerate(words, 1):
                code.line(f"store {word}, {code.advance(record, integer(4 * position))}")
        code.line("ret void")
