"""Ops that make or move elements, and compute none."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ..definition import Dimensions
from ..definition import Trait as T
from ..nodes import Op, Type, Value, operand_at, parameter
from .registry import FIRST, all_but, by_size, define, free, if_same_type, never, unrelated
from .requirements import (
    INT32,
    is_integer,
    permuted,
    require,
    require_arrays,
    require_axes,
    require_result,
    require_same,
    without,
)


class IotaOp(Op):
    """Each element is its own position along `axis`."""

    __slots__ = ()
    axis: int = parameter("dimension")


class BroadcastOp(Op):
    """`axes`, which are sorted, say where the axes of its `operand` go."""

    __slots__ = ()
    axes: tuple[int, ...] = parameter("broadcast_dimensions")


class ReshapeOp(Op):
    __slots__ = ()


class TransposeOp(Op):
    __slots__ = ()
    permutation: tuple[int, ...] = parameter("permutation")


class SliceOp(Op):
    """A static slice."""

    __slots__ = ()
    starts: tuple[int, ...] = parameter("start_indices")
    limits: tuple[int, ...] = parameter("limit_indices")

    @property
    def strides(self) -> tuple[int, ...]:
        return tuple(self.params["strides"] or [1] * self.operand.ndim)


class ConcatenateOp(Op):
    __slots__ = ()
    axis: int = parameter("dimension")


class TileOp(Op):
    __slots__ = ()
    repeats: tuple[int, ...] = parameter("reps")


class TakeAlongOp(Op):
    """As `jnp.take_along_axis`, with `indices` that are in range."""

    __slots__ = ()
    indices = operand_at(1)
    axis: int = parameter("axis")


class GatherOp(Op):
    """XLA's general gather. An element of its result may also be its `fill_value`."""

    __slots__ = ()
    indices = operand_at(1)


class WindowOp(Op):
    """A dynamic slice of its `operand`, or an update of one. The window is moved to fit."""

    __slots__ = ()

    @property
    def starts(self) -> tuple[Value, ...]:
        return self.operands[len(self.data) :]

    @property
    def update(self) -> Value | None:
        """What is written into the window, or None if the window is read."""
        return self.data[1] if len(self.data) > 1 else None

    @property
    def window_shape(self) -> tuple[int, ...]:
        return (self.update or self.result).shape


def _moving(
    names: str, operands: str, *traits: T, check: Callable[[Any], None], **rest: Any
) -> None:
    """Defines ops each of whose elements is one of their data operands'."""

    def check_all(op: Op) -> None:
        require_arrays(op)
        for value in (*op.data, *op.results):
            require_same("a dtype", value.dtype, op.operand.dtype)
        check(op)

    usual = {"check": check_all, "cost": by_size, "fold": never}
    define(names, operands, T.MOVES, *traits, **usual | rest)


def _keeps_its_type(op: Op) -> None:
    require_result(op, op.operand.shape)


def _other_axes(parameter: str) -> Callable[[Op], Dimensions]:
    return lambda op: all_but(op, [op.params[parameter]])


# Making elements


def _check_iota(op: IotaOp) -> None:
    require_result(op, op.params["shape"], op.params["dtype"])
    require_axes([op.axis], op.result.ndim)


def _check_wide_iota(op: Op) -> None:
    require_same("its results", [x.shape for x in op.results], [tuple(op.params["shape"])] * 2)


def _check_broadcast(op: BroadcastOp) -> None:
    x, shape = op.operand, op.params["shape"]
    require_result(op, shape)
    require_axes(op.axes, len(shape))
    require(list(op.axes) == sorted(op.axes), "its dimensions are not sorted")
    require_same("the number of dimensions", len(op.axes), x.ndim)
    require(all(n in (1, shape[a]) for n, a in zip(x.shape, op.axes)), "it resizes an axis")


def _broadcast_dimensions(op: BroadcastOp) -> Dimensions:
    shape = op.result.shape
    follows = tuple(a if n == shape[a] else None for n, a in zip(op.operand.shape, op.axes))
    return Dimensions((follows,), frozenset(range(len(shape))).difference(follows))


define(
    "iota",
    "",
    T.SPREADS,
    op_class=IotaOp,
    params="dtype shape dimension",
    shape_param="shape",
    check=_check_iota,
    dimensions=lambda op: Dimensions((), frozenset(range(op.result.ndim)) - {op.axis}),
    cost=free,
    fold=never,
)
define(
    "iota_2x32_shape",
    "",
    params="shape",
    check=_check_wide_iota,
    dimensions=unrelated,
    cost=by_size,
    fold=never,
)
_moving(
    "broadcast_in_dim",
    "x",
    T.SPREADS,
    op_class=BroadcastOp,
    params="shape broadcast_dimensions",
    shape_param="shape",
    check=_check_broadcast,
    dimensions=_broadcast_dimensions,
    cost=free,
    fold=if_same_type,
)

# Rearranging one array


def _check_reshape(op: Op) -> None:
    require_result(op, op.params["new_sizes"])
    require_same("the number of elements", op.result.size, op.operand.size)
    require(op.params.get("dimensions") is None, "it also transposes")


def _reshape_dimensions(op: Op) -> Dimensions:
    """Axes are followed only if the reshape just adds or drops some of size 1."""
    old, new = ({a: n for a, n in enumerate(x.shape) if n != 1} for x in (op.operand, op.result))
    if list(old.values()) != list(new.values()) or op.params.get("dimensions"):
        return unrelated(op)
    moved = dict(zip(old, new))
    return Dimensions((tuple(map(moved.get, range(op.operand.ndim))),))


def _fold_reshape(operands: Sequence[Value], result: Type, params: Mapping[str, Any]) -> Any:
    return None if params.get("dimensions") is not None else if_same_type(operands, result, params)


def _fold_transpose(operands: Sequence[Value], result: Type, params: Mapping[str, Any]) -> Any:
    order = list(params["permutation"])
    return if_same_type(operands, result, params) if order == sorted(order) else None


def _check_slice(op: SliceOp) -> None:
    box, x = (op.starts, op.limits, op.strides), op.operand
    require(all(len(part) == x.ndim for part in box), "its rank is not its operand's")
    for start, limit, stride, size in zip(*box, x.shape):
        require(0 <= start <= limit <= size and stride > 0, "it is out of bounds")
    require_result(op, (len(range(*bounds)) for bounds in zip(*box)))


def _check_pad(op: Op) -> None:
    (x, fill), config = op.operands, op.params["padding_config"]
    require_same("the shape of its fill", fill.shape, ())
    sizes = zip(x.shape, config)
    require_result(op, (low + n + max(n - 1, 0) * gap + high for n, (low, high, gap) in sizes))


def _check_roll(op: Op) -> None:
    _keeps_its_type(op)
    require_axes([op.params["axis"]], op.operand.ndim)


def _roll_dimensions(op: Op) -> Dimensions:
    """With a stride, the distance grows along `stride_axis`."""
    return all_but(op, [op.params["axis"], op.params["stride_axis"]])


_moving(
    "reshape",
    "x",
    op_class=ReshapeOp,
    params="new_sizes",
    shape_param="new_sizes",
    fixed={"dimensions": None},
    check=_check_reshape,
    dimensions=_reshape_dimensions,
    fold=_fold_reshape,
)
_moving(
    "transpose",
    "x",
    op_class=TransposeOp,
    params="permutation",
    check=lambda op: require_result(op, permuted(op.operand.shape, op.permutation)),
    dimensions=lambda op: Dimensions((tuple(map(op.permutation.index, range(op.result.ndim))),)),
    fold=_fold_transpose,
)
_moving(
    "slice",
    "x",
    op_class=SliceOp,
    params="start_indices limit_indices strides",
    check=_check_slice,
    dimensions=unrelated,  # Its parameters spell out the size of every axis.
    fold=if_same_type,
)
_moving(
    "rev",
    "x",
    params="dimensions",
    check=_keeps_its_type,
    dimensions=lambda op: all_but(op, op.params["dimensions"]),
)
_moving(
    "pad",
    "x fill",
    params="padding_config",
    check=_check_pad,
    dimensions=lambda op: all_but(
        op, (a for a, x in enumerate(op.params["padding_config"]) if any(x))
    ),
)
_moving(
    "tile",
    "x",
    op_class=TileOp,
    params="reps",
    check=lambda op: require_result(op, (n * k for n, k in zip(op.operand.shape, op.repeats))),
    dimensions=lambda op: all_but(op, (a for a, count in enumerate(op.repeats) if count != 1)),
)
_moving(
    "roll",
    "x [distance]",
    params="axis distance stride stride_axis",
    data=FIRST,
    check=_check_roll,
    dimensions=_roll_dimensions,
)

# Joining and splitting


def _check_concatenate(op: ConcatenateOp) -> None:
    axis, shape = op.axis, op.result.shape
    for part in op.operands:
        require_same("a part's other axes", without(part.shape, [axis]), without(shape, [axis]))
    require_same("its length", shape[axis], sum(part.shape[axis] for part in op.operands))


def _require_stacked(whole: Value, parts: Sequence[Value], axis: int) -> None:
    shape = tuple(without(whole.shape, [axis]))
    require_same("its parts", [x.shape for x in parts], [shape] * whole.shape[axis])


def _stack_dimensions(op: Op) -> Dimensions:
    others = tuple(axis for axis in range(op.result.ndim) if axis != op.params["axis"])
    return Dimensions((others,) * len(op.operands))


def _unstack_dimensions(op: Op) -> Dimensions:
    axis = op.params["axis"]
    return Dimensions(((*range(axis), None, *range(axis, op.operand.ndim - 1)),))


def _check_split(op: Op) -> None:
    shape, axis, sizes = op.operand.shape, op.params["axis"], op.params["sizes"]
    require_same("the sum of its sizes", sum(sizes), shape[axis])
    parts = [(*shape[:axis], size, *shape[axis + 1 :]) for size in sizes]
    require_same("its parts", [x.shape for x in op.results], parts)


_moving(
    "concatenate",
    "*parts",
    op_class=ConcatenateOp,
    params="dimension",
    check=_check_concatenate,
    dimensions=_other_axes("dimension"),
)
_moving(
    "stack",
    "*parts",
    params="axis",
    check=lambda op: _require_stacked(op.result, op.operands, op.params["axis"]),
    dimensions=_stack_dimensions,
)
_moving(
    "unstack",
    "x",
    params="axis",
    check=lambda op: _require_stacked(op.operand, op.results, op.params["axis"]),
    dimensions=_unstack_dimensions,
)
_moving("split", "x", params="sizes axis", check=_check_split, dimensions=_other_axes("axis"))

# Moving by computed indices


def _check_take_along(op: TakeAlongOp) -> None:
    shapes = (without(x.shape, [op.axis]) for x in (op.indices, op.operand))
    require_same("the dtype of its indices", op.indices.dtype, INT32)
    require_same("their other axes", *shapes)
    require_result(op, op.indices.shape)


def _check_window(op: WindowOp) -> None:
    x, window = op.operand, op.window_shape
    require_result(op, x.shape if op.update else op.params["slice_sizes"])
    require_same("the ranks of its starts and window", (len(op.starts), len(window)), (x.ndim,) * 2)
    require(all(is_integer(s) and not s.shape for s in op.starts), "a start is no integer scalar")
    require(all(n <= size for n, size in zip(window, x.shape)), "its window is too large")


def _check_indices(op: Op) -> None:
    require(is_integer(op.operands[1]), "its indices are no integers")


def _check_scatter(op: Op) -> None:
    require_arrays(op)
    _check_indices(op)
    _keeps_its_type(op)


_window = functools.partial(_moving, op_class=WindowOp, check=_check_window, dimensions=unrelated)
_scatter = functools.partial(
    define,
    data=slice(0, None, 2),
    check=_check_scatter,
    dimensions=unrelated,
    cost=by_size,
    fold=never,
)
_PROMISES = "indices_are_sorted unique_indices"

_moving(
    "take_along",
    "x indices",
    op_class=TakeAlongOp,
    params="axis",
    data=FIRST,
    check=_check_take_along,
    dimensions=_other_axes("axis"),
)
_window("dynamic_slice", "x *starts", params="slice_sizes", data=FIRST)
_window("dynamic_update_slice", "x update *starts", data=slice(2))
_moving(
    "gather",
    "x indices",
    op_class=GatherOp,
    params="dimension_numbers slice_sizes mode fill_value",
    notes=_PROMISES,
    data=FIRST,
    check=_check_indices,
    dimensions=unrelated,
)
_scatter(  # With an `update_jaxpr`, it applies a function.
    "scatter",
    "x indices updates",
    T.REORDERS,
    params="dimension_numbers mode update_jaxpr update_consts",
    notes=_PROMISES,
)
_scatter(  # The name says what `update_jaxpr` does.
    "scatter-add scatter-sub scatter-mul scatter-min scatter-max",
    "x indices updates",
    T.REORDERS,
    params="dimension_numbers mode",
    notes=f"{_PROMISES} update_jaxpr update_consts",
)
