"""The model of a chip that times are estimated with: its peak rates, and what a step costs."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping

import numpy as np
from jax import lax

from ...core import compat
from ...core.helpers import next_power_of_2
from ...lowering.ir import DotOp, Kernel, Op
from ...lowering.target import Target
from ...mosaic.hardware import Tpu
from ...mosaic.shapes import round_up
from ...triton.hardware import Gpu

# A TensorCore's vector unit is taken to do 4 ops on a whole register in each cycle, at 1.5 GHz.
_TPU_VECTOR_RATE = 4 * 8 * 128 * 1.5e9
_TPU_STEP_SECONDS = 0.35e-6
_GPU_LAUNCH_SECONDS = 4e-6
# By compute capability: the vendor's dense bfloat16 and float32 FLOP/s, bytes/s, and
# multiprocessors of an A100 (80 GB), an H100 and a B200, all SXM, and an MI300X.
_GPUS = {
    80: (312e12, 19.5e12, 2.04e12, 108),
    90: (989e12, 67e12, 3.35e12, 132),
    100: (2250e12, 75e12, 7.7e12, 148),
    0: (1307e12, 163e12, 5.3e12, 304),
}


@dataclasses.dataclass(frozen=True)
class Rates:
    """
    Attributes:
        matrix: FLOP/s, by the name of the operands' dtype. Any other goes as bfloat16.
        vector: elementwise ops a second.
        bandwidth: that of HBM, in bytes a second.
        tile: the rows and columns to which a matrix unit pads a product. None is powers of 2.
        exact_slowdown: how much longer a float32 product takes at the highest precision.
        programs: how many run at once, if that is a GPU's multiprocessors.
    """

    matrix: Mapping[str, float]
    vector: float
    bandwidth: float
    tile: tuple[int, int] | None
    exact_slowdown: float
    step_seconds: float = 0
    launch_seconds: float = 0
    programs: int = 1

    def padded_flops(self, dot: DotOp) -> int:
        count, rows, depth, columns = dot.sizes
        if self.tile is None:
            return (
                2 * count * math.prod(max(next_power_of_2(x), 16) for x in (rows, depth, columns))
            )
        wide = (round_up(size, self.tile[1]) for size in (depth, columns))
        return 2 * count * round_up(rows, self.tile[0]) * math.prod(wide)

    def matrix_rate(self, dot: Op) -> float:
        dtype = max((operand.dtype for operand in dot.operands), key=compat.itemsize_bits)
        name = "float8" if dtype.name.startswith("float8") else dtype.name.removeprefix("u")
        rate = self.matrix.get(name) or self.matrix["bfloat16"]
        precision = dot.params["precision"]
        is_exact = isinstance(precision, tuple) and lax.Precision.HIGHEST in precision
        return rate / self.exact_slowdown if is_exact and dtype == np.float32 else rate


def rates_of(target: Target, kernel: Kernel) -> Rates | None:
    """None for the CPU, and for a GPU of which there is no datasheet here."""
    if isinstance(target, Tpu):
        info = target.info
        cores = info.num_cores if any(kernel.sizes[x] != 1 for x in kernel.parallel_axes) else 1
        peaks = {
            "bfloat16": info.bf16_ops_per_second,
            "float8": info.fp8_ops_per_second,
            "int8": info.int8_ops_per_second,
            "int4": info.int4_ops_per_second,
        }
        return Rates(
            {name: rate * cores for name, rate in peaks.items()},
            _TPU_VECTOR_RATE * cores,
            info.mem_bw_bytes_per_second * cores,
            (info.num_sublanes, info.mxu_column_size),
            exact_slowdown=6,
            step_seconds=_TPU_STEP_SECONDS / cores,
        )
    if not isinstance(target, Gpu) or target.capability not in _GPUS:
        return None
    half, single, bandwidth, multiprocessors = _GPUS[target.capability]
    return Rates(
        {"bfloat16": half, "float32": half / 2, "int8": 2 * half, "float64": single / 2}
        | ({} if target.capability == 80 else {"float8": 2 * half}),
        single / 2,  # The datasheets count a multiply-add as two.
        bandwidth,
        None,
        exact_slowdown=half / 2 / single,
        launch_seconds=_GPU_LAUNCH_SECONDS,
        programs=multiprocessors,
    )
