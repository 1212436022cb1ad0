"""What the peak rates of a chip mean for each op."""

from __future__ import annotations

import math

import numpy as np
from jax import lax

from ...core import compat
from ...core.language.helpers import align_to, next_power_of_2
from ...lowering.ir import AccessOp, DotOp, Kernel, Op, ReductionOp, Trait
from ...lowering.target import Target
from ...lowering.vendor import PeakRates

# Unless a chip says more, a transcendental takes a vector unit as long as this many additions.
_TRANSCENDENTAL_OPS = 4


class Rates(PeakRates):
    """The peak rates of a target, applied to ops."""

    def vector_ops(self, op: Op) -> float:
        """How many additions of one element take the vector unit as long as `op` does."""
        work, name = op.cost, op.name
        shapes = (
            [op.static_index.shape]
            if isinstance(op, AccessOp)
            else [x.shape for x in (*op.operands, *op.results) if not x.is_ref]
        )
        shape = max(shapes, key=math.prod, default=())
        if (
            op.dtype is not None
            and op.dtype.kind in "iu"
            and f"{name} of integers" in self.op_costs
        ):
            name += " of integers"
        # Only a reduction across the lanes needs more than elementwise ops.
        is_across_rows = isinstance(op, ReductionOp) and len(shape) - 1 not in op.axes
        each = None if is_across_rows else self.op_costs.get(name)
        if each is None:
            counted = work.flops + work.transcendentals * _TRANSCENDENTAL_OPS
            each = max(counted / max(math.prod(shape), 1), 1 if op.has(Trait.ELEMENTWISE) else 0)
        if not shape:
            return work.flops + work.transcendentals * _TRANSCENDENTAL_OPS
        *leading, rows, columns = (1, *shape)
        return each * math.prod(leading) * math.prod(map(align_to, (rows, columns), self.register))

    def padded_flops(self, dot: DotOp) -> int:
        count, rows, depth, columns = dot.sizes
        if self.tile is None:
            return (
                2 * count * math.prod(max(next_power_of_2(x), 16) for x in (rows, depth, columns))
            )
        wide = (align_to(size, self.tile[1]) for size in (depth, columns))
        return 2 * count * align_to(rows, self.tile[0]) * math.prod(wide)

    def matrix_rate(self, dot: Op) -> float:
        dtype = max((operand.dtype for operand in dot.operands), key=compat.itemsize_bits)
        name = "float8" if dtype.name.startswith("float8") else dtype.name.removeprefix("u")
        rate = self.matrix.get(name) or self.matrix["bfloat16"]
        precision = dot.params["precision"]
        is_exact = isinstance(precision, tuple) and lax.Precision.HIGHEST in precision
        return rate / self.exact_slowdown if is_exact and dtype == np.float32 else rate


def rates_of(target: Target, kernel: Kernel) -> Rates | None:
    """The rates at which `target` runs `kernel`, or None if it gives no peak rates."""
    peaks = target.rates(kernel)
    return None if peaks is None else Rates(**vars(peaks))
