"""The size of which an expression's rounding errors are a share. Cancellation makes that large."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from ...core import compat
from ...core.dtypes import is_float

SUMS = ("reduce_sum", "cumsum", "cumlogsumexp", "dot_general")


def error_scales(fn: Callable[..., Any], *arrays: Any) -> list[Any]:
    """For each result, the largest of the values on the way to it, each times its influence.

    So it is 1 for `exp(x) - 1` near 0, and for a sum it is the sum of the magnitudes.
    """
    jaxpr, constants = compat.open_jaxpr(jax.make_jaxpr(fn)(*arrays))
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *arrays]))
    scales: dict[Any, Any] = {}
    for eqn in jaxpr.eqns:
        operands = [x.val if isinstance(x, compat.Literal) else values[x] for x in eqn.invars]
        inexact = [None if isinstance(x, compat.Literal) else scales.get(x) for x in eqn.invars]
        results = _apply(eqn, operands)
        values.update(zip(eqn.outvars, results))
        if eqn.primitive.name in SUMS and is_float(results[0].dtype):
            sizes = [jnp.abs(x) if scale is None else scale for x, scale in zip(operands, inexact)]
            shares = [_apply(eqn, sizes)]
        else:
            shares = [
                _influence(eqn, operands, n, x) for n, x in enumerate(inexact) if x is not None
            ]
        for variable, result, *terms in zip(eqn.outvars, results, *shares):
            if is_float(result.dtype):
                finite = (jnp.where(jnp.isfinite(x), jnp.abs(x), 0) for x in terms)
                scales[variable] = functools.reduce(jnp.maximum, finite, jnp.abs(result))
    return [None if isinstance(x, compat.Literal) else scales.get(x) for x in jaxpr.outvars]


def _apply(eqn: Any, operands: Sequence[Any]) -> list[Any]:
    results = eqn.primitive.bind(*operands, **eqn.primitive.get_bind_params(eqn.params))
    return list(results) if eqn.primitive.multiple_results else [results]


def _influence(eqn: Any, operands: Sequence[Any], position: int, change: Any) -> list[Any]:
    """What a change in one operand does to each result."""

    def of(x: Any) -> list[Any]:
        return _apply(eqn, [*operands[:position], x, *operands[position + 1 :]])

    try:
        return jax.jvp(of, (operands[position],), (change,))[1]
    except (NotImplementedError, TypeError):  # It has no derivative.
        return of(operands[position])
