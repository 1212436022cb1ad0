"""What the peak rates of a chip mean for a matrix product."""

from __future__ import annotations

import math

import numpy as np
from jax import lax

from ...core import compat
from ...core.language.helpers import align_to, next_power_of_2
from ...lowering.ir import DotOp, Kernel, Op
from ...lowering.target import Target
from ...lowering.vendor import PeakRates


class Rates(PeakRates):
    """The peak rates of a target, applied to ops."""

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
