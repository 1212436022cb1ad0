"""Two ways to write a large output more quickly. Neither can change a value.

**Huge pages.** A large array is usually fresh memory, and the first write to each of its pages
stops for the operating system. That takes several times as long as the writes themselves, unless
Linux is asked for huge pages, as NumPy does for its arrays.

**Streaming.** An ordinary store first reads the cache line that it changes. That is wasted on an
output that is written once and does not fit the cache, so x86's non-temporal stores are used. A
thread sees its own stores in order, and no other looks at them before the `fence` after its turn.
"""

from __future__ import annotations

import math

from ...lowering.ir import Buffer, Kernel, StoreOp
from ..work import work_of
from .assembly import Code, Reg, integer
from .machines import Machine
from .schedule import Schedule

_HUGE_PAGE = 2 << 20
_MADV_HUGEPAGE = 14
_LEAST_FOR_HUGE_PAGES = 2 * _HUGE_PAGE
# A smaller output may still be in the cache when the next op of the program reads it.
LEAST_STREAMED = 10 << 20
# A kernel that computes more hides the reads behind that, by prefetching.
_MOST_WORK_PER_ELEMENT = 32


def array_bytes(buffer: Buffer) -> int:
    return math.prod(buffer.array.shape) * buffer.array.dtype.itemsize


def _fresh_outputs(kernel: Kernel, schedule: Schedule, least: int) -> list[Buffer]:
    """The outputs of at least so many bytes that the kernel is the first to write, and in full."""
    covered = (kernel.outputs[number] for number in sorted(schedule.covered))
    return [x for x in covered if x.alias is None and array_bytes(x) >= least]


def outputs_in_huge_pages(kernel: Kernel, schedule: Schedule, machine: Machine) -> list[Buffer]:
    is_linux = "linux" in machine.triple
    return _fresh_outputs(kernel, schedule, _LEAST_FOR_HUGE_PAGES) if is_linux else []


def ask_for_huge_pages(code: Code, arrays: dict[Buffer, Reg]) -> None:
    """Asks only for pages that lie wholly inside an array, so no more memory is used."""
    code.define("declare i32 @madvise(i64, i64, i32)")
    for buffer, base in arrays.items():
        address = code.cast("ptrtoint", base, "i64")
        start, end = (
            code.binary("and", code.binary("add", address, offset), -_HUGE_PAGE)
            for offset in (_HUGE_PAGE - 1, array_bytes(buffer))
        )
        size, advice = code.binary("sub", end, start), integer(_MADV_HUGEPAGE, "i32")
        code.impure(f"call i32 @madvise({start}, {size}, {advice})", "i32")


def streamed_outputs(kernel: Kernel, schedule: Schedule, machine: Machine) -> list[Buffer]:
    if machine.vectors == "NEON" or None in kernel.sizes:
        return []
    large = _fresh_outputs(kernel, schedule, LEAST_STREAMED)
    elements = sum(math.prod(x.array.shape) for x in large)
    if not large or work_of(kernel).total > _MOST_WORK_PER_ELEMENT * elements:
        return []
    return [x for x in large if _is_written_once(kernel, x)]


def _is_written_once(kernel: Kernel, output: Buffer) -> bool:
    """Whether the output is never read, and is stored about once.

    Up to twice its size passes, for overhangs and masks. The body of a loop is counted once.
    """
    stores = (op for op in kernel.body.walk() if isinstance(op, StoreOp))
    sizes = (math.prod(x.access.index.shape) for x in stores if x.ref.root is output.ref)
    written = sum(sizes) * math.prod(filter(None, kernel.sizes))
    return written < 2 * math.prod(output.array.shape) and output.ref not in kernel.body.refs_read()


def fence(code: Code) -> None:
    """Makes this thread's non-temporal stores visible to the others."""
    code.line("call void @llvm.x86.sse.sfence()")
