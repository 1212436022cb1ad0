"""Launch options. They never change a kernel's values, but decide whether it compiles at all."""

from __future__ import annotations

import math
from collections.abc import Collection

from ..core.language.helpers import next_power_of_2
from ..lowering.analysis.variation import Variation
from ..lowering.ir import (
    ConvertOp,
    DotOp,
    ForOp,
    Kernel,
    LoadOp,
    LoopOp,
    Op,
    SliceOp,
    Trait,
    TransposeOp,
    Value,
)
from .builder import padded
from .hardware import Gpu
from .language.params import MOST_WARPS, CompilerParams
from .rules.registry import padded_bytes
from .shared_memory import ROWS_OF_A_WARP_GROUP, SharedMemory
from .visibility import has_barrier

_USUAL_WARPS = 4
TILED_WARPS = 8
_MOST_THREADS = 1024
# Code grows with the elements that each thread holds, and compile time with their square.
_MOST_ELEMENTS_PER_WARP = 32 * 256
# The same, summed over all ops. Nobody has chosen a ported kernel's blocks with that in mind.
_MOST_RESULTS_PER_WARP = 32 * 8192
# What the loops over a grid carry stays in registers. This is a quarter of each thread's.
_MOST_CARRIED_BYTES_PER_WARP = 32 * 64 * 4
# More warps would leave each thread too few registers for a tensor core's accumulator.
_MOST_WARPS_WITH_DOTS = 8
# Two for the dot at hand, and one that a later dot takes again.
_OPERANDS_AT_ONCE = 3


def given(kernel: Kernel) -> CompilerParams:
    """The options that the user gave. Those for a TPU count as none."""
    params = kernel.compiler_params
    return params if isinstance(params, CompilerParams) else CompilerParams()


def num_warps(kernel: Kernel, target: Gpu) -> int:
    warps = given(kernel).num_warps or _suitable_warps(kernel, target)
    return min(warps, _MOST_THREADS // target.warp_size)


def _suitable_warps(kernel: Kernel, target: Gpu) -> int:
    ops = list(kernel.body.walk())
    shapes = {x.shape for op in ops for x in op.results if not x.is_ref}
    largest = max((math.prod(padded(shape)) for shape in shapes), default=1)
    most = MOST_WARPS
    if any(isinstance(op, DotOp) for op in ops):
        most = _MOST_WARPS_WITH_DOTS
    if any(_changes_threads(op) and padded_bytes(op.result) > target.shared_memory for op in ops):
        most = _USUAL_WARPS  # Each moves 32 KiB through shared memory at a time.
    wanted = largest // _MOST_ELEMENTS_PER_WARP
    if kernel.tiling:
        wanted = max(wanted, TILED_WARPS)
    elif target.ports:
        computed = (op.result for op in ops if op.has(Trait.ELEMENTWISE))
        results = sum(math.prod(padded(value.shape)) for value in computed)
        wanted = max(wanted, next_power_of_2(results // _MOST_RESULTS_PER_WARP))
    if kernel.ordered_axes:
        loops = (op for op in ops if isinstance(op, LoopOp))
        carried = max((sum(map(padded_bytes, op.results)) for op in loops), default=0)
        wanted = max(wanted, next_power_of_2(carried // _MOST_CARRIED_BYTES_PER_WARP))
    return min(max(wanted, _USUAL_WARPS), most)


def _changes_threads(op: Op) -> bool:
    return isinstance(op, TransposeOp) or (isinstance(op, LoadOp) and op.static_index.has_arrays)


def num_stages(kernel: Kernel, target: Gpu) -> int:
    """The stages that were asked for, or else the most whose buffers fit in shared memory."""
    stages = given(kernel).num_stages
    if stages is None:
        stages = 1 if target.is_rocm else 3
    loops = [x for x in kernel.body.walk() if isinstance(x, ForOp) and not has_barrier(x.body)]
    variation = Variation(kernel) if kernel.ordered_axes else None

    def needed(loop: ForOp) -> float:
        staged = _staged_bytes(loop, stages, target)
        if variation is None:
            return staged
        # Nobody has chosen the blocks of an ordered grid with a GPU's shared memory in mind.
        held = _held_operands(loop, variation)
        others = sum(map(padded_bytes, held)) + _other_bytes(loop, stages)
        return max(staged, _staged_bytes(loop, stages, target, held) + others)

    while stages > 1 and any(needed(loop) > target.shared_memory for loop in loops):
        stages -= 1
    shared = SharedMemory(kernel, target)
    while stages > 1 and shared.needed(stages) > room(kernel, target):
        stages -= 1
    return stages


def room(kernel: Kernel, target: Gpu) -> int:
    """The shared memory that a kernel may be estimated to need.

    A tiled one leaves a margin. Any other is taken as it is, unless it is expected to fail.
    """
    return target.shared_memory * 7 // 8 if kernel.tiling else target.shared_memory


def staged_bytes(kernel: Kernel, target: Gpu) -> int:
    """The least shared memory that a kernel takes: that in which its dots' operands wait."""
    stages, ops = num_stages(kernel, target), list(kernel.body.walk())
    loops = [op for op in ops if isinstance(op, ForOp) and not has_barrier(op.body)]
    once = (max(map(padded_bytes, op.operands)) for op in ops if isinstance(op, DotOp))
    least = max([*once, *(_staged_bytes(loop, stages, target) for loop in loops)], default=0)
    return min(int(least), SharedMemory(kernel, target).needed(stages))


def crowded_loops(kernel: Kernel, target: Gpu) -> list[ForOp]:
    """The loops over a grid that have no room to hold their dots' constant operands throughout.

    Triton loads those once, into shared memory, unless the loop has a barrier.
    """
    if not kernel.ordered_axes:
        return []
    variation = Variation(kernel)

    def is_crowded(loop: ForOp) -> bool:
        held, operands = _held_operands(loop, variation), _dot_operands(loop)
        changing = sorted(padded_bytes(x) for x in set(map(_source, operands)) - held)
        needed = sum(map(padded_bytes, held)) + sum(changing[-_OPERANDS_AT_ONCE:])
        return bool(held) and needed > target.shared_memory

    return [op for op in kernel.body.walk() if isinstance(op, ForOp) and is_crowded(op)]


def _dot_operands(loop: ForOp) -> set[Value]:
    return {x for op in loop.body.walk() if isinstance(op, DotOp) for x in op.operands}


def _held_operands(loop: ForOp, variation: Variation) -> set[Value]:
    """The operands of a loop's dots that are the same in every iteration."""
    return {x for x in map(_source, _dot_operands(loop)) if loop not in variation.of([x])}


def _staged_bytes(loop: ForOp, stages: int, target: Gpu, held: Collection[Value] = ()) -> float:
    """The shared memory in which a loop's loads wait for its dots, as XLA reports it."""
    ops = loop.body.ops
    loads = {op.result for op in ops if isinstance(op, LoadOp)}.difference(held)
    copies: dict[Value, float] = {}
    for dot in (op for op in ops if isinstance(op, DotOp)):
        # From Hopper on, large tensor core ops read their operands where they wait.
        in_place = target.capability >= 90 and dot.result.shape[-2] >= ROWS_OF_A_WARP_GROUP
        for load in loads.intersection(map(_source, dot.operands)):
            extra = {1: 1, 2: 1, 4: 0.5}.get(load.dtype.itemsize, 0) if in_place else 0
            copies[load] = stages - 1 + extra
    return sum(count * padded_bytes(x) for x, count in copies.items())


def _other_bytes(loop: ForOp, stages: int) -> int:
    """Computed operands pass through shared memory, and the loads behind them may be staged."""
    ops, operands = loop.body.ops, set(map(_source, _dot_operands(loop)))
    loads, feeding = {op.result for op in ops if isinstance(op, LoadOp)}, set(operands)
    for op in reversed(ops):
        if not feeding.isdisjoint(op.results):
            feeding.update(op.operands)
    staged = (stages - 1) * sum(map(padded_bytes, (loads & feeding) - operands))
    return staged + max(map(padded_bytes, operands - loads), default=0)


def _source(value: Value) -> Value:
    while isinstance(value.producer, TransposeOp | ConvertOp | SliceOp):
        value = value.producer.operand
    return value
