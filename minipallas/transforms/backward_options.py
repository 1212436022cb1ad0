"""`with_backward`: choices for a function's backward pass that its forward pass does not share."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax

from ..core import compat
from ..core.errors import ArgumentError
from ..core.location import kernel_name
from ..core.settings import sums_in_any_order


def with_backward(
    fn: Callable[..., Any], *, any_order: bool = False, **keywords: Any
) -> Callable[..., Any]:
    """Returns a function like `fn` whose backward pass has its own block sizes or options.

    Args:
        fn: a function that calls kernels.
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
    _refuse_refs(fn, leaves)
    traced = {n: leaf for n, leaf in enumerate(leaves) if isinstance(leaf, compat.Tracer)}
    types = [jax.typeof(leaf) for leaf in traced.values()]
    fixed = [None if n in traced else leaf for n, leaf in enumerate(leaves)]
    traced_at, any_order = list(traced), sums_in_any_order.value

    def arguments(arrays: Sequence[Any]) -> Any:
        given = dict(zip(traced_at, arrays))
        return tree.unflatten([given.get(n, leaf) for n, leaf in enumerate(fixed)])

    def trace(keywords: Mapping[str, Any]) -> _Traced:
        def run(*arrays: Any) -> Any:
            args, kwargs = arguments(arrays)
            with sums_in_any_order(any_order):
                return fn(*args, **kwargs | keywords)

        return _Traced(run, types)

    forward = trace({})
    _refuse_refs(fn, forward.constants)
    if not traced and not forward.captured:
        return fn(*args, **kwargs)
    # The rule may run after the present trace has ended, when `fn` could not use its tracers.
    backward = trace(choose(*args, **kwargs)) if forward.captured else None
    count = len(forward.captured)

    def rule(primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[Any, Any]:
        if (other := backward) is None:
            args, kwargs = arguments(primals)
            other = trace(choose(*args, **kwargs))
        zero = jax.custom_derivatives.SymbolicZero
        varied = {n: x for n, x in enumerate(tangents) if n >= count and not isinstance(x, zero)}

        def of_varied(*arrays: Any) -> Any:
            changed = dict(zip(varied, arrays))
            return other(*(changed.get(n, x) for n, x in enumerate(primals) if n >= count))

        found = jax.jvp(of_varied, [primals[n] for n in varied], list(varied.values()))[1]
        return custom(*primals), found

    custom = jax.custom_jvp(lambda *xs: forward(*xs[:count], *xs[len(xs) - len(types) :]))
    custom.defjvp(rule, symbolic_zeros=True)
    return custom(*forward.captured, *(backward.captured if backward else ()), *traced.values())


class _Traced:
    """A function that takes the tracers which it has `captured`, and then its own arguments."""

    def __init__(self, fn: Callable[..., Any], types: Sequence[Any]) -> None:
        closed, shapes = jax.make_jaxpr(fn, return_shape=True)(*types)
        self._tree = jax.tree.structure(shapes)
        self._jaxpr, self.constants = compat.open_jaxpr(closed)
        self._places = [n for n, x in enumerate(self.constants) if isinstance(x, compat.Tracer)]
        self.captured = [self.constants[n] for n in self._places]

    def __call__(self, *arrays: Any) -> Any:
        given = dict(zip(self._places, arrays))
        constants = [given.get(n, x) for n, x in enumerate(self.constants)]
        results = compat.eval_jaxpr(self._jaxpr, constants, *arrays[len(given) :])
        return self._tree.unflatten(results)


def _refuse_refs(fn: Callable[..., Any], values: Sequence[Any]) -> None:
    if any(isinstance(value, jax.Ref) for value in values):
        raise ArgumentError(
            function="with_backward",
            argument="fn",
            problem=f"is {kernel_name(fn)}, which uses a jax.Ref that its second call would change",
            remedy="Pass an array, and return the new one.",
        )
