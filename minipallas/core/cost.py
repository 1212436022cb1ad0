"""Estimates what a plain JAX function costs, for a call's `cost_estimate`."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import jax

from . import compat
from .specs import CostEstimate

_ARITHMETIC = frozenset("add sub mul div max min and or xor not neg floor ceil round".split())
_TRANSCENDENTAL = frozenset(
    """sin cos tan sinh cosh tanh asin acos atan atan2 asinh acosh atanh sinpi cospi tanpi exp exp2
    expm1 log log2 log1p logistic sqrt rsqrt cbrt pow erf erfc erf_inv""".split()
)


def estimate_cost(fun: Callable[..., Any], *args: Any, **kwargs: Any) -> CostEstimate:
    """Counts the arithmetic in `fun(*args, **kwargs)`, and the bytes of its arguments and results.

    The arguments need only have shapes and dtypes. Keyword arguments are static.
    """
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), args)
    jaxpr, _ = compat.open_jaxpr(jax.make_jaxpr(functools.partial(fun, **kwargs))(*shapes))
    arrays = [*jax.tree.leaves(shapes), *(result.aval for result in jaxpr.outvars)]
    flops, transcendentals = _count(jaxpr)
    return CostEstimate(flops, transcendentals, sum(x.size * x.dtype.itemsize for x in arrays))


def _count(jaxpr: Any) -> tuple[int, int]:
    flops = transcendentals = 0
    for eqn in jaxpr.eqns:
        name = eqn.primitive.name
        inner = [_count(nested) for nested in _callees(eqn)]
        if inner:
            repeats = eqn.params["length"] if name == "scan" else 1
            combine: Any = max if name == "cond" else sum
            flops += repeats * combine(count for count, _ in inner)
            transcendentals += repeats * combine(count for _, count in inner)
        elif name in _TRANSCENDENTAL:
            transcendentals += eqn.outvars[0].aval.size
        elif per_element := _flops_per_element(eqn):
            flops += per_element * eqn.outvars[0].aval.size
    return flops, transcendentals


def _callees(eqn: Any) -> list[Any]:
    if (meaning := compat.lower_high_level(eqn)) is not None:
        return [compat.trace(meaning, [atom.aval for atom in eqn.invars])[0]]
    return list(compat.jaxprs_in_params(eqn.params))


def _flops_per_element(eqn: Any) -> int:
    if eqn.primitive.name == "dot_general":
        (contracted, _), _ = eqn.params["dimension_numbers"]
        return 2 * math.prod(eqn.invars[0].aval.shape[axis] for axis in contracted)
    if eqn.primitive.name == "integer_pow":
        power = eqn.params["y"]
        squarings = abs(power).bit_length() - 1
        return 0 if power in (0, 1) else squarings + power.bit_count() + (power < 0)
    return int(eqn.primitive.name in _ARITHMETIC)
