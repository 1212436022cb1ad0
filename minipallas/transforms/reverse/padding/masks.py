"""Which elements of an op's results are real, given which of its operands' are.

A mask is an array of bools in the shape of its value. None stands for one that is true throughout.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from ....lowering.importer import Importer
from ....lowering.ir import (
    ArrayType,
    ConvolutionOp,
    DotOp,
    ForeignOp,
    Op,
    ScanOp,
    SelectOp,
    Trait,
    Value,
)
from .axes import followed_axes, inverse
from .conditions import Axes, laid_over

Mask = Value | None
_WINDOW = "window_dimensions window_strides padding base_dilation window_dilation".split()


def all_of(builder: Importer, masks: Iterable[Mask]) -> Mask:
    given = list(dict.fromkeys(mask for mask in masks if mask is not None))
    both = functools.partial(builder.apply, lax.bitwise_and)
    return functools.reduce(both, given) if given else None


def explicit(builder: Importer, mask: Mask, value: Value) -> Value:
    return mask or builder.full(value.shape, True, bool)


def of_elementwise(builder: Importer, op: Op, masks: Sequence[Mask]) -> Mask:
    """A `select` takes the mask of what it chooses, and a real false decides an `and`."""
    if isinstance(op, SelectOp) and any(masks[1:]):
        cases = (explicit(builder, mask, op.result) for mask in masks[1:])
        return all_of(builder, [masks[0], builder.apply(lax.select_n, op.which, *cases)])
    if op.name in ("and", "or") and op.dtype == np.bool_:
        sides = (explicit(builder, mask, op.result) for mask in masks)
        return builder.apply(_of_logic, *op.operands, *sides, decisive=op.name == "or")
    return all_of(builder, masks)


def _of_logic(x: Any, y: Any, has_x: Any, has_y: Any, *, decisive: bool) -> Any:
    return (has_x & has_y) | (has_x & (x if decisive else ~x)) | (has_y & (y if decisive else ~y))


def only_moves(op: Op) -> bool:
    return op.has(Trait.MOVES) or (op.name == "scatter" and op.params["update_jaxpr"] is None)


def of_movement(builder: Importer, op: Op, masks: Sequence[Mask]) -> list[Value]:
    """The masks move as the data does, as integers, since not every chip can move bools."""
    operands, params = list(op.operands), dict(op.params)
    for position in range(len(operands))[op.definition.data]:
        mask = explicit(builder, masks[position], operands[position])
        operands[position] = builder.convert(mask, np.int32)
    if "fill_value" in params:
        params["fill_value"] = 1
    types = [ArrayType(result.shape, np.dtype(np.int32)) for result in op.results]
    moved = builder.add(op.name, operands, types, params, primitive=op.primitive)
    return [builder.apply(lax.ne, value, 0) for value in moved]


def of_windows(builder: Importer, op: Op, masks: Sequence[Mask]) -> Mask:
    """The results of a scan, pooling or convolution that take nothing undefined. Else None."""
    if isinstance(op, ScanOp):
        whole = explicit(builder, masks[0], op.operand)
        return builder.apply(_of_scan, whole, axis=op.axis, reverse=op.reverse)
    if _is_pooling(op) and len(masks) == 1 and masks[0] is not None:
        return builder.apply(_of_pooling, masks[0], **{name: op.params[name] for name in _WINDOW})
    if not isinstance(op, ConvolutionOp):
        return None
    params, type_ = {**op.params, "preferred_element_type": None}, np.dtype(np.float32)
    found = []
    for side, mask in enumerate(masks):
        if mask is not None:
            counts = [builder.full(operand.shape, 1, type_) for operand in op.operands]
            counts[side] = builder.convert(builder.apply(lax.bitwise_not, mask), type_)
            result = ArrayType(op.result.shape, type_)
            (count,) = builder.add(op.name, counts, [result], params, primitive=op.primitive)
            found.append(builder.apply(lax.lt, count, builder.constant(0.5, type_)))
    return all_of(builder, found)


def multiplies_across(op: Op) -> bool:
    """Whether the pullback of `op` may multiply one element's cotangent by another element."""
    is_foreign = isinstance(op, ForeignOp) and not _is_pooling(op)
    return (
        is_foreign
        or isinstance(op, DotOp | ConvolutionOp)
        or op.name in ("cumprod", "cumlogsumexp")
    )


def _is_pooling(op: Op) -> bool:
    return op.params.keys() == set(_WINDOW)


def _of_pooling(mask: Any, **window: Any) -> Any:
    return lax.reduce_window_sum_p.bind((~mask).astype(np.float32), **window) == 0


def _of_scan(mask: Any, *, axis: int, reverse: bool) -> Any:
    return lax.cumsum((~mask).astype(np.int32), axis, reverse) == 0


def along_axes(builder: Importer, op: Op, masks: Sequence[Mask], needs_all: bool) -> list[Mask]:
    """The masks of any op's results, from the axes that it keeps apart.

    Args:
        needs_all: whether a result is real only if all that it comes from is. Otherwise one real
            element of each operand is enough.
    """
    sources = [(x, tuple(places)) for x, places in zip(masks, followed_axes(op)) if x is not None]
    return [
        all_of(
            builder,
            (
                builder.apply(_gathered, x, places=to, shape=y.shape, all=needs_all)
                for x, to in sources
            ),
        )
        for y in op.results
    ]


def feeding(builder: Importer, op: Op, position: int, mask: Value) -> Value:
    """The elements of an operand that may go into an element of the first result that is real."""
    places = tuple(inverse(followed_axes(op)[position], mask.ndim))
    return builder.apply(
        _gathered, mask, places=places, shape=op.operands[position].shape, all=False
    )


def _gathered(mask: Any, *, places: Axes, shape: tuple[int, ...], all: bool) -> Any:
    """Combines a mask along the axes that have no place, and lays it over another array."""
    mixed = tuple(axis for axis, place in enumerate(places) if place is None)
    combined = (jnp.min if all else jnp.max)(mask.astype(np.float32), mixed, keepdims=True)
    return laid_over(combined, places=places, shape=shape) > 0


def if_loaded(defined: Any, mask: Any) -> Any:
    """What a load gives is defined where its mask is off, if it has another value for there."""
    return defined | ~mask
