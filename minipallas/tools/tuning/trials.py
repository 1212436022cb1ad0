"""Tries each candidate of a search: by timing it, or by profiling it for a chip."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ...core.compat import HOST_PLATFORM
from ...core.dtypes import is_key
from ...core.errors import MinipallasError, ToolError
from ...lowering.target import Target
from .profile import profile
from .ranking import Candidate, keywords_text

# Takes the keywords, and gives a function of the arrays.
Build = Callable[[dict[str, Any]], Callable[..., Any]]
_FEWEST_RUNS, _MOST_RUNS, _ENOUGH_SECONDS = 3, 50, 0.2
_SAMPLE, _WIDEST_RANGE = 1 << 20, 1e6


def made_up(like: Any, seed: int) -> Any:
    """Floats are normal. Integers are 0, as that is a valid index."""
    if is_key(like.dtype):
        return jax.random.split(jax.random.key(seed, impl=jax.random.key_impl(like)), like.shape)
    if not jnp.issubdtype(like.dtype, jnp.inexact):
        return jnp.zeros(like.shape, like.dtype)
    numbers = np.random.default_rng(seed).standard_normal(like.shape, np.float32)
    return jnp.asarray(numbers).astype(like.dtype)


def is_all_zeros(array: Any) -> bool:
    """Whether an array is floats that are all 0, on which any candidates would agree."""
    return jnp.issubdtype(array.dtype, jnp.inexact) and not jnp.any(array)


def estimated(
    build: Build, choices: Iterable[dict[str, Any]], arrays: Sequence[Any], target: Target
) -> list[Candidate]:
    def estimate(keywords: dict[str, Any]) -> Candidate:
        try:
            profiles = profile(build(keywords), *arrays, target=target)
        except Exception as failure:
            return Candidate(keywords, reason=_reason(failure))
        if any(each.seconds is None for each in profiles):
            return Candidate(keywords, reason=f"there is no model of {target.label}")
        return Candidate(keywords, sum(x.calls * (x.seconds or 0) for x in profiles))

    return list(map(estimate, choices))


def timed(
    build: Build, choices: Iterable[dict[str, Any]], arrays: Sequence[Any]
) -> list[Candidate]:
    """Times the candidates, but only the largest group of those whose results agree."""
    failed: list[Candidate] = []
    groups: list[tuple[list[Any], list[Candidate]]] = []
    for keywords in choices:
        try:
            run = jax.jit(build(keywords))
            results = jax.tree.leaves(jax.block_until_ready(run(*arrays)))
        except Exception as failure:
            failed.append(Candidate(keywords, reason=_reason(failure)))
            continue
        members = next((group for first, group in groups if _agree(first, results)), None)
        if members is None:
            groups.append((results, members := []))
        members.append(Candidate(keywords, _seconds(run, arrays)))
    most, *others = sorted((group for _, group in groups), key=len, reverse=True) or [[]]
    if others and len(others[0]) == len(most):
        first, second = (keywords_text(group[0].keywords) for group in (most, others[0]))
        raise ToolError(
            subject="autotune",
            problem=f"{first} and {second} give different results, and as many agree with each",
            remedy="Leave out the one that is wrong. A block that does not divide an array may be.",
        )
    reason = f"its results differ from those of {keywords_text(most[0].keywords)}" if most else ""
    return [
        *most,
        *(Candidate(x.keywords, reason=reason) for group in others for x in group),
        *failed,
    ]


def _reason(failure: Exception) -> str:
    text = failure.summary if isinstance(failure, MinipallasError) else str(failure)
    return f"{type(failure).__name__}: {(text.strip().splitlines() or [''])[0][:300]}"


def _seconds(run: Callable[..., Any], arrays: Sequence[Any]) -> float:
    times: list[float] = []
    while len(times) < _FEWEST_RUNS or (len(times) < _MOST_RUNS and sum(times) < _ENOUGH_SECONDS):
        start = time.perf_counter()
        jax.block_until_ready(run(*arrays))
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def _agree(these: Sequence[Any], those: Sequence[Any]) -> bool:
    return len(these) == len(those) and all(map(_are_close, these, those))


def _are_close(a: Any, b: Any) -> bool:
    """Within what another order of a sum explains. A chip's dots round float32 to fewer bits."""
    if (a.shape, a.dtype) != (b.shape, b.dtype):
        return False
    if not jnp.issubdtype(a.dtype, jnp.inexact):
        return bool(jnp.all(a == b))
    is_rough = a.dtype.itemsize < 4 or jax.default_backend() != HOST_PLATFORM
    tolerance = max(2e-2 if is_rough else 1e-3, 2 * float(jnp.finfo(a.dtype).eps))
    a, b = (x.astype(np.float32) if x.dtype.itemsize < 4 else x for x in (a, b))
    atol = tolerance * _scale(a)
    return bool(jnp.allclose(a, b, rtol=tolerance, atol=atol, equal_nan=True))


def _scale(array: Any) -> float:
    """The largest magnitude in a sample, but for masks such as -1e30, which dwarf the rest."""
    sizes = np.abs(np.asarray(array.ravel()[:: array.size // _SAMPLE | 1]))
    sizes = sizes[np.isfinite(sizes) & (sizes > 0)]
    return float(sizes[sizes / _WIDEST_RANGE <= np.quantile(sizes, 0.1)].max()) if len(sizes) else 0
