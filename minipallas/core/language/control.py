"""Control flow and scoped allocation inside a kernel."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .. import compat
from ..errors import ArgumentError
from ..location import leaf_names
from .effects import outside_kernel
from .memory import scratch_aval
from .refs import is_ref


def when(condition: Any, /) -> Callable[[Callable[[], None]], None]:
    """A kernel's `if`, for a condition that is known only when the kernel runs.

    It decorates a function of no arguments, and runs that at once if `condition` holds.
    """

    def run(body: Callable[[], None]) -> None:
        if not isinstance(condition, bool | np.bool_):
            lax.cond(condition, body, lambda: None)
        elif condition:
            body()

    return run


def loop(
    lower: Any,
    upper: Any,
    *,
    init_carry: Any = None,
    step: Any = 1,
    unroll: int | bool | None = None,
) -> Callable[[Callable[..., Any]], Any]:
    """Decorates `body(i)`, and runs it at once for each i in range(lower, upper, step).

    With `init_carry`, the body is `body(i, carry) -> carry` and the result is the last carry.

    Args:
        unroll: how many iterations to write out in each, or True for all.
    """
    if any(isinstance(bound, compat.Tracer) for bound in (lower, upper, step)):
        dtype = jnp.result_type(lower, upper, step)
        lower, upper, step = (jnp.asarray(bound, dtype) for bound in (lower, upper, step))
        first: Any = jnp.zeros((), dtype)
        count = lax.div(upper - lower + (step - jnp.sign(step)), step)
    elif step == 0:
        raise ArgumentError(function="loop", argument="step", problem="must not be 0")
    else:
        first, count = 0, len(range(int(lower), int(upper), int(step)))

    def run(body: Callable[..., Any]) -> Any:
        def iteration(number: Any, carry: Any) -> Any:
            index = lower + number * step
            return body(index) if init_carry is None else body(index, carry)

        return lax.fori_loop(first, count, iteration, init_carry, unroll=unroll)

    return run


def _scope_abstract_eval(*avals: Any, body: Any, **_: Any) -> tuple[list[Any], set[Any]]:
    positions = {variable: position for position, variable in enumerate(body.invars[: len(avals)])}
    effects = set()
    for effect in body.effects:
        if not hasattr(effect, "input"):
            effects.add(effect)
        elif effect.input in positions:
            effects.add(effect.replace(positions[effect.input]))
    return [variable.aval for variable in body.outvars], effects


scope_p = compat.new_primitive("run_scoped", _scope_abstract_eval)
scope_p.def_impl(outside_kernel("run_scoped"))


def run_scoped(
    f: Callable[..., Any],
    *types: Any,
    collective_axes: Hashable | tuple[Hashable, ...] = (),
    **kw_types: Any,
) -> Any:
    """Calls `f` with new scratch refs of the given types, which live until it returns.

    Args:
        types, kw_types: such as `pltpu.VMEM(shape, dtype)`. Each ref comes as its type was given.
        collective_axes: accepted, with no effect.
    """
    leaves, tree = jax.tree.flatten((types, kw_types))
    result_trees = []

    def flat_body(*refs: Any) -> list[Any]:
        args, kwargs = tree.unflatten(refs)
        results, result_tree = jax.tree.flatten(f(*args, **kwargs))
        if any(map(is_ref, results)):
            raise ArgumentError(
                function="run_scoped",
                argument="f",
                problem="returns a ref",
                remedy="Return what the ref holds, ref[...], or use an outer ref by its own name.",
            )
        result_trees.append(result_tree)
        return results

    avals = [scratch_aval(leaf, "run_scoped", "a type") for leaf in leaves]
    names = tuple(leaf_names(f, types, kw_types))
    if allocate := getattr(compat.current_trace(), "allocate", None):  # The step is an eager one.
        results = flat_body(*map(allocate, avals, names))
    else:
        body, captured = compat.trace(flat_body, avals)
        results = scope_p.bind(*captured, body=body, names=names)
    return result_trees[0].unflatten(results)


def with_scoped(
    *types: Any, collective_axes: Hashable | tuple[Hashable, ...] = (), **kw_types: Any
) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Decorates a function so that each call gets new scratch refs after its own arguments.

    Args:
        types, kw_types: such as `pltpu.VMEM(shape, dtype)`. Each ref comes as its type was given.
        collective_axes: accepted, with no effect.
    """

    def decorate(f: Callable[..., Any]) -> Callable[..., Any]:
        def scoped(*args: Any, **kwargs: Any) -> Any:
            return run_scoped(functools.partial(f, *args, **kwargs), *types, **kw_types)

        return scoped

    return decorate
