"""Turns array constants into inputs, since a chip's kernel cannot hold them."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ..importer.kernel import whole_buffer
from ..importer.memory import read_whole
from ..ir import Buffer, ConstantOp, Kernel, Op, RefType, Value
from ..rewriter import Rewriter


def _is_array_constant(op: Op) -> bool:
    return isinstance(op, ConstantOp) and op.result.ndim > 0


def hoist_constants(kernel: Kernel) -> Kernel:
    """Returns `kernel` itself if it has none."""
    return _Hoister(kernel).run() if any(map(_is_array_constant, kernel.body.walk())) else kernel


class _Hoister(Rewriter):
    def __init__(self, kernel: Kernel) -> None:
        super().__init__(kernel)
        self._inputs: dict[tuple[object, ...], tuple[Buffer, np.ndarray]] = {}

    def run(self) -> Kernel:
        kernel = self.kernel
        body = self.rewrite_region(kernel.body)
        buffers, arrays = zip(*self._inputs.values())
        return kernel.replace(
            body=body,
            buffers=(*kernel.operands, *buffers, *kernel.with_role("output", "scratch")),
            extras=(*kernel.extras, *arrays),
        )

    def rewrite_op(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        if not _is_array_constant(op):
            return self.copy(op, operands)
        array = op.params["value"]
        key = op.result.type, array.tobytes()
        if key not in self._inputs:
            name = f"constant[{len(self.kernel.extras) + len(self._inputs)}]"
            ref = RefType(array.shape, array.dtype)
            self._inputs[key] = whole_buffer("input", ref, name, "closed over"), array
        value = read_whole(self, self._inputs[key][0].ref)
        value.facts = op.result.facts
        return [value]
