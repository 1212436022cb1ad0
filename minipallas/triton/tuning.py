"""Launch options. They never change a kernel's values, but decide whether it compiles at all."""

from __future__ import annotations

import math

from ..lowering.ir import Kernel, Op, Trait, Value
from .builder import padded, padded_size
from .hardware import Gpu
from .language.params import MOST_WARPS, CompilerParams
from .rules.registry import padded_bytes
from .visibility import has_barrier

_USUAL_WARPS = 4
_MOST_THREADS = 1024
# Code grows with the elements that each thread holds, and compile time with their square.
_MOST_ELEMENTS_PER_WARP = 32 * 256
# What the loops over a grid carry stays in registers. This is a quarter of each thread's.
_MOST_CARRIED_BYTES_PER_WARP = 32 * 64 * 4
# More warps would leave each thread too few registers for a tensor core's accumulator.
_MOST_WARPS_WITH_DOTS = 8
_ROWS_OF_A_WARP_GROUP = 64
_MOST_EARLY_BYTES = 1 << 16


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
    wanted = largest // _MOST_ELEMENTS_PER_WARP
    if kernel.ordered_axes:
        loops = (op for op in ops if op.has(Trait.LOOP))
        carried = max((sum(map(padded_bytes, op.results)) for op in loops), default=0)
        wanted = max(wanted, padded_size(carried // _MOST_CARRIED_BYTES_PER_WARP))
    return min(max(wanted, _USUAL_WARPS), most)


def _changes_threads(op: Op) -> bool:
    return op.name == "transpose" or (op.name == "load" and op.params["index"].has_arrays)


def num_stages(kernel: Kernel, target: Gpu) -> int:
    """As many as were asked for, or else the most whose buffers fit in shared memory."""
    stages = _given(kernel).num_stages
    if stages is None:
        stages = 1 if target.is_rocm else 3
    loops = [x for x in kernel.body.walk() if x.name == "for" and not has_barrier(x.regions[0])]

    def needed(loop: Op) -> float:
        # Nobody has chosen the blocks of an ordered grid with a GPU's shared memory in mind.
        others = _other_bytes(loop, stages) if kernel.ordered_axes else 0
        return _staged_bytes(loop, stages, target) + others

    while stages > 1 and any(needed(loop) > target.shared_memory for loop in loops):
        stages -= 1
    return stages


def room_for_early_loads(kernel: Kernel, target: Gpu) -> int:
    """The bytes that may be held throughout a loop, in shared memory if they go to a dot.

    The largest dot keeps room for its operands twice over, as it may need them in another layout.
    """
    dots = (op for op in kernel.body.walk() if op.name == "dot_general")
    largest = max((sum(map(padded_bytes, op.operands)) for op in dots), default=0)
    return min(target.shared_memory - 2 * largest, _MOST_EARLY_BYTES)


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


def _other_bytes(loop: Op, stages: int) -> int:
    """The most shared memory that a loop may need beside `_staged_bytes`.

    Operands from before the loop stay there throughout, and computed ones pass through. A load that
    reaches a dot by way of other ops may be staged too.
    """
    ops = loop.regions[0].ops
    operands = {x for op in loop.regions[0].walk() if op.name == "dot_general" for x in op.operands}
    inner = {x for op in loop.regions[0].walk() for x in op.results}
    loads = {op.result for op in ops if op.name == "load"}
    feeding = set(operands)
    for op in reversed(ops):
        if not feeding.isdisjoint(op.results):
            feeding.update(op.operands)
    indirect = loads & feeding - set(map(_source, operands))
    resident = [x for x in operands if _source(x) not in inner]
    passing = [x for x in operands if _source(x) in inner - loads]
    return (
        (stages - 1) * sum(map(padded_bytes, indirect))
        + sum(map(padded_bytes, resident))
        + max(map(padded_bytes, passing), default=0)
    )


def _source(value: Value) -> Value:
    while value.producer and value.producer.name in ("transpose", "convert_element_type", "slice"):
        value = value.producer.operands[0]
    return value
