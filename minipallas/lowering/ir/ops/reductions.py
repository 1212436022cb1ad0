"""Ops that combine or order the elements along some axes: reductions, scans and sorts."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

from ..definition import Cost, Dimensions
from ..definition import Trait as T
from ..nodes import Op, Type, Value, parameter
from .registry import all_but, by_size, define, if_same_type, never
from .requirements import (
    require_arrays,
    require_axes,
    require_result,
    require_same,
    types_of,
    without,
)

ANY_ORDER = {"reduction_order": None}
COMBINERS = {
    "reduce_sum": "add",
    "reduce_prod": "mul",
    **{f"reduce_{name}": name for name in ("max", "min", "and", "or", "xor")},
}


class ReductionOp(Op):
    """Combines the elements of its `operand` along `axes`, which it drops."""

    __slots__ = ()
    axes: tuple[int, ...] = parameter("axes")

    @property
    def combiner(self) -> str | None:
        """The elementwise op that combines two elements, or None if the result is a position."""
        return COMBINERS.get(self.name)


class CustomReductionOp(Op):
    """`lax.reduce`: combines several arrays along `axes`, by a traced function of the user's."""

    __slots__ = ()
    axes: tuple[int, ...] = parameter("dimensions")


class ScanOp(Op):
    """Combines each element with those before it along `axis`, or with those after it."""

    __slots__ = ()
    axis: int = parameter("axis")
    reverse: bool = parameter("reverse")


class SortOp(Op):
    """Sorts several arrays alike along `axis`, by the first few."""

    __slots__ = ()
    axis: int = parameter("dimension")


def _one_flop_each(op: Op) -> Cost:
    return by_size(op)._replace(flops=op.operand.size)


# Reductions


def _check_reduction(op: ReductionOp) -> None:
    require_arrays(op)
    require_result(op, without(op.operand.shape, op.axes), op.params.get("index_dtype"))


def _check_custom_reduction(op: CustomReductionOp) -> None:
    require_arrays(op)
    shape = tuple(without(op.operand.shape, op.axes))
    require_same("its results", [x.shape for x in op.results], [shape] * (len(op.operands) // 2))


def _kept_axes(op: ReductionOp | CustomReductionOp) -> Dimensions:
    """The initial values of a custom reduction are scalars, which have no axes."""
    kept = [axis for axis in range(op.operand.ndim) if axis not in op.axes]
    follows = tuple(kept.index(a) if a in kept else None for a in range(op.operand.ndim))
    return Dimensions(tuple(follows[: x.ndim] for x in op.operands))


def _fold_reduction(operands: Sequence[Value], result: Type, params: Mapping[str, Any]) -> Any:
    return if_same_type(operands, result, params) if params["axes"] == () else None


_reduction = functools.partial(
    define,
    op_class=ReductionOp,
    params="axes",
    check=_check_reduction,
    dimensions=_kept_axes,
    cost=_one_flop_each,
    fold=_fold_reduction,
)

_reduction("reduce_sum", "x", T.MODULAR, fixed=ANY_ORDER)
_reduction("reduce_prod reduce_and reduce_or reduce_xor", "x")
_reduction("reduce_max", "x", T.EXACT, fixed=ANY_ORDER)
_reduction("reduce_min", "x", T.EXACT)
_reduction("argmax argmin", "x", T.LOCATES, T.EXACT, params="axes index_dtype")
_reduction(
    "reduce",
    "*arrays_then_initials",
    T.FORMAT_BOUND,
    op_class=CustomReductionOp,
    params="dimensions jaxpr",
    notes="computation",
    check=_check_custom_reduction,
    fold=never,
)

# Scans


def _check_scan(op: ScanOp) -> None:
    require_arrays(op)
    require_result(op, op.operand.shape)
    require_axes([op.axis], op.operand.ndim)


_scan = functools.partial(
    define,
    op_class=ScanOp,
    params="axis reverse",
    check=_check_scan,
    dimensions=lambda op: all_but(op, [op.axis]),
    cost=_one_flop_each,
    fold=never,
)

_scan("cumsum", "x", T.MODULAR)
_scan("cumprod cummax cummin cumlogsumexp", "x")

# Sorts


def _check_sort(op: Op) -> None:
    require_arrays(op)
    require_same("results", types_of(op.results), types_of(op.operands))


def _ordering(names: str, operands: str, axis: str, keeps_all: bool, **rest: Any) -> None:
    """Defines ops that order elements along the axis that the parameter `axis` gives."""

    def along(op: Op) -> list[int]:
        return [op.params[axis] % op.operand.ndim]

    def check_selection(op: Op) -> None:
        require_arrays(op)
        for result in op.results:
            shapes = (without(x.shape, along(op)) for x in (result, op.operand))
            require_same("its other axes", *shapes)

    define(
        names,
        operands,
        T.REORDERS,
        check=_check_sort if keeps_all else check_selection,
        dimensions=lambda op: all_but(op, along(op)),
        cost=by_size,
        fold=never,
        **rest,
    )


_ordering(
    "sort",
    "*arrays",
    "dimension",
    True,
    op_class=SortOp,
    params="dimension num_keys",
    notes="is_stable",
)
_ordering("sort_keys", "*keys", "axis", True, params="axis")
_ordering("top_k", "x", "axis", False, params="k axis", notes="is_stable")
_ordering(
    "approx_top_k",
    "x",
    "reduction_dimension",
    False,
    params="k reduction_dimension is_max_k",
    notes="recall_target reduction_input_size_override",
    fixed={"aggregate_to_topk": True},
)
