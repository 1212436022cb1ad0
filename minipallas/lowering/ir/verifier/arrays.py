"""The types of the ops on arrays."""

from __future__ import annotations

import numpy as np

from ..definition import Trait
from ..nodes import Op
from ..ops import names_with
from .requirements import (
    BOOL,
    FLAG,
    INT32,
    checks,
    is_integer,
    permuted,
    require,
    require_axes,
    require_result,
    require_same,
    types_of,
    without,
)


@checks(Trait.ELEMENTWISE, Trait.MOVES, Trait.REDUCTION, Trait.SCAN, Trait.REORDERS, "dot_general")
def _on_arrays(op: Op) -> None:
    require(not any(x.is_ref for x in (*op.operands, *op.results)), "it takes or gives a ref")


# Ops whose result, or whose second operand, has a dtype of its own.
_TESTS = (*names_with(Trait.COMPARISON), "eq_to", "lt_to", "le_to", "is_finite")
_MIXED = ("convert_element_type", "select_n", "pow", "abs", "real", "imag", "complex")


@checks(Trait.ELEMENTWISE)
def _elementwise(op: Op) -> None:
    require(op.results, "it has no result")
    first = op.operands[0]
    for value in (*op.operands, *op.results):
        require_same("a shape", value.shape, op.result.shape)
    require(op.params.get("out_dtype") is None, "it also converts")
    if op.name not in _MIXED:
        for value in op.operands:
            require_same("an operand's dtype", value.dtype, first.dtype)
        require_same("its dtype", op.result.dtype, BOOL if op.name in _TESTS else first.dtype)


@checks(Trait.MOVES)
def _moves(op: Op) -> None:
    for value in (*op.data, *op.results):
        require_same("a dtype", value.dtype, op.data[0].dtype)


@checks("select_n")
def _select(op: Op) -> None:
    which, *cases = op.operands
    require(len(cases) <= 2 if which.dtype == BOOL else is_integer(which), "it has a bad index")


@checks("convert_element_type")
def _convert(op: Op) -> None:
    require_result(op, op.operands[0].shape, op.params["new_dtype"])


@checks("bitcast_convert_type")
def _bitcast(op: Op) -> None:
    (x,), result = op.operands, op.result
    require_same("its dtype", result.dtype, op.params["new_dtype"])
    require(x.shape[: result.ndim] == result.shape[: x.ndim], "it changes a leading axis")


@checks(Trait.HINT, Trait.SCAN, "rev roll dynamic_update_slice")
def _keeps_its_type(op: Op) -> None:
    require_result(op, op.operands[0].shape)


@checks(Trait.SCAN, "roll take_along")
def _along_an_axis(op: Op) -> None:
    require_axes([op.params["axis"]], op.operands[0].ndim)


@checks("constant")
def _constant(op: Op) -> None:
    value = op.params["value"]
    require(isinstance(value, np.ndarray), "its value is no NumPy array")
    require_result(op, value.shape, value.dtype)
    if op.result.facts and value.size:
        low, high = op.result.facts.bounds
        require(low <= int(value.min()) and int(value.max()) <= high, "it is out of its bounds")


@checks(Trait.GRID, "device_id")
def _position(op: Op) -> None:
    require_result(op, (), INT32)


@checks("iota")
def _iota(op: Op) -> None:
    require_result(op, op.params["shape"], op.params["dtype"])
    require_axes([op.params["dimension"]], op.result.ndim)


@checks("broadcast_in_dim")
def _broadcast(op: Op) -> None:
    (x,), shape, axes = op.operands, op.params["shape"], op.params["broadcast_dimensions"]
    require_result(op, shape)
    require_axes(axes, len(shape))
    require(list(axes) == sorted(axes), "its dimensions are not sorted")
    require_same("the number of dimensions", len(axes), x.ndim)
    require(all(n in (1, shape[a]) for n, a in zip(x.shape, axes)), "it resizes an axis")


@checks("reshape")
def _reshape(op: Op) -> None:
    require_result(op, op.params["new_sizes"])
    require_same("the number of elements", op.result.size, op.operands[0].size)
    require(op.params.get("dimensions") is None, "it also transposes")


@checks("transpose")
def _transpose(op: Op) -> None:
    require_result(op, permuted(op.operands[0].shape, op.params["permutation"]))


@checks("slice")
def _slice(op: Op) -> None:
    (x,), params = op.operands, op.params
    box = params["start_indices"], params["limit_indices"], params["strides"] or [1] * x.ndim
    require(all(len(part) == x.ndim for part in box), "its rank is not its operand's")
    for start, limit, stride, size in zip(*box, x.shape):
        require(0 <= start <= limit <= size and stride > 0, "it is out of bounds")
    require_result(op, (len(range(*bounds)) for bounds in zip(*box)))


@checks("pad")
def _pad(op: Op) -> None:
    (x, fill), config = op.operands, op.params["padding_config"]
    require_same("the shape of its fill", fill.shape, ())
    sizes = zip(x.shape, config)
    require_result(op, (low + n + max(n - 1, 0) * gap + high for n, (low, high, gap) in sizes))


@checks("concatenate")
def _concatenate(op: Op) -> None:
    axis, shape = op.params["dimension"], op.result.shape
    for part in op.operands:
        require_same("a part's other axes", without(part.shape, [axis]), without(shape, [axis]))
    require_same("its length", shape[axis], sum(part.shape[axis] for part in op.operands))


@checks("stack unstack")
def _stack(op: Op) -> None:
    (whole,), parts = (op.results, op.operands) if op.name == "stack" else (op.operands, op.results)
    shape = tuple(without(whole.shape, [op.params["axis"]]))
    require_same("its parts", [x.shape for x in parts], [shape] * whole.shape[op.params["axis"]])


@checks("split")
def _split(op: Op) -> None:
    shape, axis, sizes = op.operands[0].shape, op.params["axis"], op.params["sizes"]
    require_same("the sum of its sizes", sum(sizes), shape[axis])
    parts = [(*shape[:axis], size, *shape[axis + 1 :]) for size in sizes]
    require_same("its parts", [x.shape for x in op.results], parts)


@checks("tile")
def _tile(op: Op) -> None:
    require_result(
        op, (size * count for size, count in zip(op.operands[0].shape, op.params["reps"]))
    )


@checks("take_along")
def _take_along(op: Op) -> None:
    (x, indices), axes = op.operands, [op.params["axis"]]
    require_same("the dtype of its indices", indices.dtype, INT32)
    require_same("their other axes", without(indices.shape, axes), without(x.shape, axes))
    require_result(op, indices.shape)


@checks(Trait.WINDOW)
def _dynamic_slice(op: Op) -> None:
    x, starts = op.operands[0], op.operands[len(op.data) :]
    if op.name == "dynamic_slice":
        require_result(op, op.params["slice_sizes"])
    window = (op.result if op.name == "dynamic_slice" else op.operands[1]).shape
    require_same("the ranks of its starts and window", (len(starts), len(window)), (x.ndim, x.ndim))
    require(all(is_integer(s) and not s.shape for s in starts), "a start is no integer scalar")
    require(all(n <= size for n, size in zip(window, x.shape)), "its window is too large")


@checks(Trait.REDUCTION)
def _reduction(op: Op) -> None:
    require_result(
        op, without(op.operands[0].shape, op.params["axes"]), op.params.get("index_dtype")
    )


@checks("sort sort_keys")
def _sort(op: Op) -> None:
    require_same("results", types_of(op.results), types_of(op.operands))


@checks("dot_general")
def _dot(op: Op) -> None:
    (lhs, rhs), ((left, right), (left_batch, right_batch)) = (
        op.operands,
        op.params["dimension_numbers"],
    )
    free = without(lhs.shape, [*left, *left_batch]) + without(rhs.shape, [*right, *right_batch])
    paired = [lhs.shape[axis] for axis in (*left_batch, *left)]
    require_same("its paired axes", [rhs.shape[axis] for axis in (*right_batch, *right)], paired)
    preferred = op.params["preferred_element_type"]
    require_result(
        op, paired[: len(left_batch)] + free, op.result.dtype if preferred is None else preferred
    )


@checks("debug_check")
def _condition(op: Op) -> None:
    require_same("its condition", op.operands[0].type, FLAG)
