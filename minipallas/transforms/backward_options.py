"""`with_backward`: choices for a function's backward pass that its forward pass does not share."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from ..core.errors import ArgumentError
from ..core.settings import sums_in_any_order


def with_backward(
    fn: Callable[..., Any], *, any_order: bool = False, **keywords: Any
) -> Callable[..., Any]:
    """Returns `fn`, made to derive its backward pass with other blocks, or other options.

    Args:
        fn: a function that calls kernels. It must take, and not close over, whatever is
            differentiated.
        any_order: lets a GPU make the sums of the backward pass with atomics. Their rounding may
            then differ from run to run.
        keywords: replace those of a call, for its derivative. They must not change what `fn`
            computes, as sizes of blocks do not.
    """
    if not callable(fn):
        problem = f"is {fn!r}, not a function"
        raise ArgumentError(function="with_backward", argument="fn", problem=problem)

    @functools.wraps(fn)
    def in_its_order(*args: Any, **kwargs: Any) -> Any:
        with sums_in_any_order(bool(any_order or sums_in_any_order.value)):
            return fn(*args, **kwargs)

    @functools.wraps(fn)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return call_with_backward(in_its_order, args, kwargs, lambda *_, **__: keywords)

    return wrapped if keywords else in_its_order


def call_with_backward(
    fn: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    choose: Callable[..., Mapping[str, Any]],
) -> Any:
    """Calls `fn`. If that is differentiated, `choose` gets the arguments and gives the keywords."""
    leaves, tree = jax.tree.flatten((tuple(args), dict(kwargs)))
    if any(isinstance(leaf, jax.Ref) for leaf in leaves):
        raise ArgumentError(
            function=getattr(fn, "__name__", "with_backward"),
            argument="an argument",
            problem="is a jax.Ref, which a second call for the backward pass would change again",
            remedy="Pass an array, and return the new one.",
        )
    places = [n for n, leaf in enumerate(leaves) if isinstance(leaf, jax.Array | np.ndarray)]
    others = [None if n in places else leaf for n, leaf in enumerate(leaves)]
    any_order = sums_in_any_order.value

    def arguments(arrays: Sequence[Any]) -> Any:
        given = dict(zip(places, arrays))
        return tree.unflatten([given.get(n, leaf) for n, leaf in enumerate(others)])

    def run(*arrays: Any, **keywords: Any) -> Any:
        args, kwargs = arguments(arrays)
        with sums_in_any_order(any_order):
            return fn(*args, **kwargs | keywords)

    def rule(primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[Any, Any]:
        zero = jax.custom_derivatives.SymbolicZero
        varied = {n: x for n, x in enumerate(tangents) if not isinstance(x, zero)}
        args, kwargs = arguments(primals)
        keywords = choose(*args, **kwargs)

        def of_varied(*arrays: Any) -> Any:
            changed = dict(zip(varied, arrays))
            return run(*(changed.get(n, x) for n, x in enumerate(primals)), **keywords)

        found = jax.jvp(of_varied, [primals[n] for n in varied], list(varied.values()))[1]
        return custom(*primals), found

    custom = jax.custom_jvp(lambda *arrays: run(*arrays))
    custom.defjvp(rule, symbolic_zeros=True)
    return custom(*(leaves[n] for n in places))
