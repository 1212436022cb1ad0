"""Makes sure that a search's winner can be used on its chip: compiled, and differentiated."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

from ...core.dtypes import has_tangent
from ...core.errors import MinipallasError, TransformationError
from ...lowering.target import Target
from ...transforms.forward.rules import vjp_by
from ..check import compilers
from ..check.verdicts import check
from .ranking import Candidate
from .trials import reason_of

# Takes the keywords, and gives a function of the arrays.
Build = Callable[[dict[str, Any]], Callable[..., Any]]


def with_a_usable_winner(
    ranked: Sequence[Candidate], build: Build, arrays: Sequence[Any], target: Target, compiles: bool
) -> list[Candidate]:
    """Passes over the fastest candidates until one compiles and, if any does, has a gradient."""
    compiles = compiles and compilers.is_installed(target)

    def problem_of(fn: Callable[..., Any]) -> MinipallasError | None:
        return next(iter(check(fn, *arrays, targets=[target], compile=compiles).problems), None)

    refused: dict[int, str] = {}
    without_gradient: dict[int, str] = {}
    for number, candidate in enumerate(ranked):
        fn = build(candidate.keywords)
        if (problem := problem_of(fn)) is not None:
            refused[number] = reason_of(problem)
            continue
        try:
            problem = problem_of(functools.partial(_gradient, fn))
        except Exception:  # Whatever its keywords, this function has no gradient.
            break
        if problem is None:
            refused |= without_gradient
        if problem is None or isinstance(problem, TransformationError):
            break
        without_gradient[number] = f"its gradient is refused. {reason_of(problem)}"
    return [
        dataclasses.replace(x, seconds=None, reason=refused[n]) if n in refused else x
        for n, x in enumerate(ranked)
    ]


def _gradient(fn: Callable[..., Sequence[Any]], *arrays: Any) -> Any:
    varied = [position for position, array in enumerate(arrays) if has_tangent(array)]
    results, pull_back = vjp_by(lambda *xs: list(filter(has_tangent, fn(*xs))), arrays, varied)
    return results, pull_back(results)
