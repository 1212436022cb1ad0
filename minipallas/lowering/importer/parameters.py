"""Gives each meaning of a parameter one spelling, so that no pass or rule can overlook another."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from jax import lax

from ...core.dtypes import is_float
from ..ir import Type, Value
from .walker import Importer

Params = dict[str, Any]


def normalise(
    importer: Importer, name: str, operands: list[Value], given: Params, result: Type
) -> tuple[list[Value], Params]:
    """The operands and parameters of an op that computes the same. `result` is its first."""
    params = dict(given)
    # Some of JAX's derivative rules ask for more than the kernel itself did.
    is_derived = importer.order and params.get("accuracy") is lax.AccuracyMode.HIGHEST
    if is_derived or params.get("accuracy") is lax.AccuracyMode.DEFAULT:
        params["accuracy"] = None
    if "reduction_order" in params and _is_moot(params["reduction_order"], name, result):
        del params["reduction_order"]
    if name in _RESPELLINGS:
        operands = _RESPELLINGS[name](importer, operands, params, result)
    return operands, params


def _is_moot(order: Any, name: str, result: Type) -> bool:
    """Whether a reduction in any order will do: none is asked for, or nothing is rounded."""
    kind = getattr(order, "name", type(order).__name__).lower()
    is_exact = name == "reduce_max" or result.dtype.kind in "biu"
    return kind == "unordered" or (kind == "linear" and is_exact)


# Each changes `params`, and returns the operands.


def _mul(importer: Importer, operands: list[Value], params: Params, result: Type) -> list[Value]:
    """`out_dtype` converts the factors, also if it is narrower."""
    if params["out_dtype"] is None:
        return operands
    params["out_dtype"] = None
    return [importer.convert(x, result.dtype) for x in operands]


def _dot(importer: Importer, operands: list[Value], params: Params, result: Type) -> list[Value]:
    """Unlike operands are converted to the result's dtype first, which may truncate a float."""
    lhs, rhs = (x.dtype for x in operands)
    has_algorithm = isinstance(params["precision"], lax.DotAlgorithm | lax.DotAlgorithmPreset)
    truncates = (is_float(lhs) or is_float(rhs)) and not is_float(result.dtype)
    if lhs != rhs and truncates and not has_algorithm:
        return [importer.convert(x, result.dtype) for x in operands]
    return operands


def _reshape(importer: Importer, operands: list[Value], params: Params, _: Type) -> list[Value]:
    order, params["dimensions"] = params["dimensions"], None
    if order is None:
        return operands
    return importer.call(lax.transpose, *operands, permutation=tuple(map(int, order)))


def _top_k(importer: Importer, operands: list[Value], params: Params, result: Type) -> list[Value]:
    """Without aggregation the result is longer than `k`, and may be filled with the next best."""
    axis = params["reduction_dimension"]
    if not params["aggregate_to_topk"] and 0 < result.shape[axis] <= operands[0].shape[axis]:
        params.update(k=result.shape[axis], aggregate_to_topk=True)
    return operands


_RESPELLINGS: dict[str, Callable[[Importer, list[Value], Params, Type], list[Value]]] = {
    "mul": _mul,
    "dot_general": _dot,
    "reshape": _reshape,
    "approx_top_k": _top_k,
}
