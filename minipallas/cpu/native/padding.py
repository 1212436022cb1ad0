"""Gives real memory to the padding of a block that the kernel writes and then computes with.

A block is a view, so what overhangs its array is not kept. On a TPU it is, and shipped kernels keep
a running maximum in a block 128 times as wide as its array.
"""

from __future__ import annotations

import dataclasses
import math

from ...core.errors import UnsupportedOpError
from ...core.language.helpers import align_to
from ...core.language.specs import Element
from ...lowering.ir import AddUpdateOp, ArrayType, Buffer, Kernel, LoadOp, Op, StoreOp, Trait
from ...lowering.ir.indexing import Access
from .emitter import LABEL
from .usage import Usage


@dataclasses.dataclass(frozen=True, eq=False)
class PaddedBuffer(Buffer):
    """A buffer whose array has been padded to whole blocks, from the shape `unpadded`."""

    unpadded: tuple[int, ...] = ()


def keep_used_padding(kernel: Kernel) -> Kernel:
    written = kernel.body.refs_written()
    suspects = [x for x in kernel.buffers if x.ref in written and _overhangs(x)]
    usage = Usage(kernel.body) if suspects else Usage()
    reads = [(view.root, op) for op in kernel.body.walk() for view in op.reads]
    used = [x for x in suspects if any(x.ref is ref and _escapes(op, usage) for ref, op in reads)]
    padded: dict[Buffer, Buffer] = {}
    for buffer in used:
        group = next((pair for pair in kernel.aliases if buffer in pair), (buffer,))
        if any(isinstance(dim, Element) for each in group for dim in each.block):
            reason = "it reads back the padding of a pl.Element"
            raise UnsupportedOpError(
                target=LABEL, op=buffer.label, reason=reason, remedy="Use Blocked dimensions."
            )
        units = map(math.lcm, *(each.block_shape for each in group))
        array = ArrayType(tuple(map(align_to, buffer.array.shape, units)), buffer.array.dtype)
        for each in group:
            padded[each] = PaddedBuffer(**{**vars(each), "array": array}, unpadded=each.array.shape)
    return (
        kernel.replace(buffers=tuple(padded.get(x, x) for x in kernel.buffers)) if used else kernel
    )


def _overhangs(buffer: Buffer) -> bool:
    return 0 not in buffer.block_shape and any(
        any(dim.padding) if isinstance(dim, Element) else size % dim.block_size
        for dim, size in zip(buffer.block, buffer.array.shape)
    )


def _is_same_place(a: Access, b: Access) -> bool:
    return a.ref is b.ref and a.index == b.index


def _escapes(read: Op, usage: Usage) -> bool:
    """Whether an element that is read can affect anything but its own place in its ref."""
    if not isinstance(read, LoadOp):
        return not isinstance(read, AddUpdateOp)
    place, pending, seen = read.access, [read.result], {read.result}
    while pending:
        if usage.is_returned(value := pending.pop()):
            return True
        for user in usage.users[value]:
            if user.has(Trait.ELEMENTWISE):
                pending += [x for x in user.results if x not in seen]
                seen.update(user.results)
            elif not (isinstance(user, StoreOp) and _is_same_place(user.access, place)):
                return True
    return False
