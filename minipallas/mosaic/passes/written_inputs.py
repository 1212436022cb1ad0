"""Keeps a kernel's writes to an input without an alias away from the caller's array.

XLA takes such an operand for read-only, and hands over the caller's own buffer. That is the very
memory that the kernel writes if the input stays in HBM, or if XLA has put the array in VMEM. The
first kind gets an alias to a spare output, so that XLA copies the array if it is still needed. The
second is held in HBM, from where the kernel is given a copy of its block.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

from ...lowering.ir import Buffer, Kernel, Value
from ...lowering.rewriter import Rewriter


class _SpareOutput(Buffer):
    """An output whose result the caller does not get."""


def written_inputs(kernel: Kernel) -> list[Buffer]:
    written = kernel.body.refs_written() - {source.ref for source, _ in kernel.aliases}
    return [x for x in kernel.operands if x.ref in written and x.ref.space != "smem"]


def protect_written_inputs(kernel: Kernel) -> Kernel:
    operands, spares = list(kernel.operands), []
    for buffer in written_inputs(kernel):
        position = operands.index(buffer)
        if buffer.is_windowed:
            operands[position] = dataclasses.replace(buffer, result_space="hbm")
            continue
        ref = Value(buffer.ref.type, name=buffer.ref.name)
        copy = Rewriter(kernel).rewrite_buffer(buffer)
        spare = _SpareOutput(**{x.name: getattr(copy, x.name) for x in dataclasses.fields(Buffer)})
        spares.append(dataclasses.replace(spare, role="output", ref=ref, alias=position))
    buffers = (*operands, *kernel.outputs, *spares, *kernel.with_role("scratch"))
    return kernel.replace(buffers=buffers)


def without_spares(kernel: Kernel, results: Sequence[Any]) -> list[Any]:
    return [x for x, out in zip(results, kernel.outputs) if not isinstance(out, _SpareOutput)]
