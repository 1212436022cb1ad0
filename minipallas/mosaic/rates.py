"""The model of a TPU's speed, with which `profile` estimates times.

The peaks are the datasheets'. The rest is fitted to published times of a v4 and a v5e, which
docs/tuning.md lists, and is assumed of the other chips.
"""

from __future__ import annotations

from ..lowering.ir import Kernel
from ..lowering.vendor import PeakRates
from .chips import TpuInfo

_REGISTER = (8, 128)
# Simple ops on whole registers in a second: two in each of a v4's cycles, and four on later chips.
_V4_REGISTERS, _LATER_REGISTERS = 2 * 1.05e9, 4 * 1.5e9
_STEP_SECONDS, _DMA_SECONDS, _LINK_BANDWIDTH = 0.35e-6, 0.41e-6, 43e9
# Of the bandwidth of a chip with two cores, one of them alone can have this much.
_SHARE_OF_ONE_CORE = 0.79
_OP_COSTS = {
    **dict.fromkeys(["exp", "exp2", "log", "tanh", "rsqrt"], 3),
    **dict.fromkeys(["reduce_sum", "reduce_max", "reduce_min"], 7),
    **dict.fromkeys(["sin", "cos", "tan"], 196),
    **dict.fromkeys(["div of integers", "rem of integers"], 192),
    "store": 1,
    "sqrt": 11,
    "transpose": 10,
    "div": 12.5,
    "logistic": 16,
    "mul of integers": 32,
}


def peak_rates(kernel: Kernel, info: TpuInfo) -> PeakRates:
    cores = info.num_cores if any(kernel.sizes[x] != 1 for x in kernel.parallel_axes) else 1
    peaks = {
        "bfloat16": info.bf16_ops_per_second,
        "float8": info.fp8_ops_per_second,
        "int8": info.int8_ops_per_second,
        "int4": info.int4_ops_per_second,
    }
    registers = _V4_REGISTERS if info.generation <= 4 else _LATER_REGISTERS
    return PeakRates(
        {name: rate * cores for name, rate in peaks.items()},
        registers * _REGISTER[0] * _REGISTER[1] * cores,
        info.mem_bw_bytes_per_second * max(cores, _SHARE_OF_ONE_CORE * info.num_cores),
        (info.num_sublanes, info.mxu_column_size),
        exact_slowdown=6,
        step_seconds=_STEP_SECONDS / cores,
        op_costs=_OP_COSTS,
        register=_REGISTER,
        dma_seconds=_DMA_SECONDS / cores,
        link_bandwidth=_LINK_BANDWIDTH,
    )
