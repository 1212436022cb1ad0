"""Tells lowering which blocks the body of a pipeline is given, so that their order is checked.

`lowering/ir/ops/pipelines.py` describes the marks. They cost nothing where the order is proved.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp

from ....core import compat
from ....core.language.effects import KERNEL_PRIMITIVES, kernel_primitive
from ....core.language.refs import as_view
from ....core.language.specs import BlockDim, Blocked
from . import windows
from .buffered_ref import BufferedRef
from .walk import Point, Walk, is_known

_step = kernel_primitive("pipeline_step")
_block = kernel_primitive("pipeline_block", sources=2)
_end = kernel_primitive("pipeline_end")
_COPY_METHODS = ("copy_in", "wait_in", "copy_out", "wait_out", "get_dma_slice", "has_indirect")


def _block_jvp(primals: Sequence[Any], tangents: Sequence[Any], **params: Any) -> Any:
    """The tangents' blocks move in the same order, so one mark serves both."""
    return KERNEL_PRIMITIVES["pipeline_block"].bind(*primals, **params), []


compat.jvp_rules[KERNEL_PRIMITIVES["pipeline_block"]] = _block_jvp


def has_an_order(walk: Walk) -> bool:
    return not is_known(walk.length, 1) or walk.shared_axis is not None


def begin_step(walk: Walk, number: Any, points: dict[int, Point]) -> None:
    """`points` are the grid points around the step, by their distance from it."""
    axis = walk.shared_axis
    share = (0, 0) if axis is None else (walk.first[axis], walk.sizes[axis])
    indices = (index for distance in sorted(points) for index in points[distance])
    operands = (number, walk.length, *share, *(walk.whole_sizes or walk.sizes), *indices)
    sizes = tuple(size if isinstance(size, int) else None for size in walk.sizes)
    _step(list(map(jnp.int32, operands)), sizes=sizes, shared_axis=axis, behind=-min(points))


def give_block(
    buffers: BufferedRef, operand: Any, point: Point, position: int, lead: int, lag: int
) -> None:
    """A gather gets no mark, nor does a subclass whose copies its spec need not describe."""
    is_custom = any(getattr(type(buffers), x) is not getattr(BufferedRef, x) for x in _COPY_METHODS)
    if is_custom or buffers.has_indirect:
        return
    array = as_view(operand, "emit_pipeline", "an operand")
    block: tuple[BlockDim, ...] | None = None
    spans: Sequence[tuple[Any, Any]] = ()
    if buffers.is_buffered and buffers.is_trivial_windowing:
        block, spans = tuple(map(Blocked, array.shape)), [(0, size) for size in array.shape]
    elif buffers.is_buffered:
        block = tuple(windows.block_dims(buffers.spec))
        spans = [
            (x.start, x.size) if isinstance(x, compat.Slice) else (x, dim.block_size)
            for x, dim in zip(buffers.compute_index(*point), block)
        ]
    _block(
        [
            array if block is None else as_view(buffers.window_ref),
            array,
            *(jnp.int32(number) for span in spans for number in span),
        ],
        label=f"operand {position} of emit_pipeline",
        block=block,
        lead=lead if buffers.in_buffer_count else None,
        lag=lag if buffers.out_buffer_count else None,
        looks_ahead=buffers.use_lookahead and lead > 0,
    )


def end_step() -> None:
    _end([])
