"""Launch options. They never change a kernel's values, but decide whether it compiles at all."""

from __future__ import annotations

import math

from ..lowering.ir import Kernel, Op, Value
from .builder import padded
from .hardware import Gpu
from .language.params import MOST_WARPS, CompilerParams
from .rules.registry import padded_bytes
from .visibility import has_barrier

_USUAL_WARPS = 4
_MOST_THREADS = 1024
# Code grows with the elements that each thread holds, and compile time with their square.
_MOST_ELEMENTS_PER_WARP = 32 * 256
# More warps would leave each thread too few registers for a tensor core's accumulator.
_MOST_WARPS_WITH_DOTS = 8
_ROWS_OF_A_WARP_GROUP = 64


def _given(kernel: Kernel) -> CompilerParams:
    params = kernel.compiler_params
    return params if isinstance(params, CompilerParams) else CompilerParams()


def num_warps(kernel: Kernel, target: Gpu) -> int:
    given = _given(kernel).num_warps
    return min(given or _suitable_warps(kernel, target), _MOST_THREADS // target.warp_size)


def _suitable_warps(kernel: Kernel, target: Gpu) -> int:
    ops = list(kernel.body.walk())
    shapes = {x.shape for op in ops for x in op.results if not x.is_ref}
    largest = max((math.prod(padded(shape)) for shape in shapes), default=1)
    most = MOST_WARPS
    if any(op.name == "dot_general" for op in ops):
        most = _MOST_WARPS_WITH_DOTS
    if any(_changes_threads(op) and padded_bytes(op.result) > target.shared_memory for op in ops):
        most = _USUAL_WARPS  # Each moves 32 KiB through shared memory at a time.
    return min(max(largest // _MOST_ELEMENTS_PER_WARP, _USUAL_WARPS), most)


def _changes_threads(op: Op) -> bool:
    return op.name == "transpose" or (op.name == "load" and op.params["index"].has_arrays)


def num_stages(kernel: Kernel, target: Gpu) -> int:
    """As many as were asked for, or else the most whose buffers fit in shared memory."""
    stages = _given(kernel).num_stages
    if stages is None:
        stages = 1 if target.is_rocm else 3
    loops = [x for x in kernel.body.walk() if x.name == "for" and not has_barrier(x.regions[0])]
    while stages > 1 and any(
        _staged_bytes(x, stages, target) > target.shared_memory for x in loops
    ):
        stages -= 1
    return stages


def _staged_bytes(loop: Op, stages: int, target: Gpu) -> float:
    """The shared memory in which a loop's loads wait for its dots, as XLA reports it."""
    ops = loop.regions[0].ops
    loads = {op.result for op in ops if op.name == "load"}
    copies: dict[Value, float] = {}
    for dot in (op for op in ops if op.name == "dot_general"):
        # From Hopper on, large tensor core ops read their operands where they wait.
        in_place = target.capability >= 90 and dot.result.shape[-2] >= _ROWS_OF_A_WARP_GROUP
        for load in loads.intersection(map(_source, dot.operands)):
            extra = {1: 1, 2: 1, 4: 0.5}.get(load.dtype.itemsize, 0) if in_place else 0
            copies[load] = stages - 1 + extra
    return sum(count * padded_bytes(x) for x, count in copies.items())


def _source(value: Value) -> Value:
    while value.producer and value.producer.name in ("transpose", "convert_element_type", "slice"):
        value = value.producer.operands[0]
    return value
