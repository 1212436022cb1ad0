"""Putting a user's rules ahead of the built-in ones."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from ..core.errors import ArgumentError
from ..core.settings import rule_overlay
from .table import Overlay, Rule
from .target import Target

# Each step looks through its whole chain for a cycle, so a runaway chain must stay short.
_HIGHEST_DEPTH_LIMIT = 1000


@contextlib.contextmanager
def override(*rules: Rule | Target, depth_limit: int | None = None) -> Iterator[None]:
    """Lowers the kernels called in this block, on this thread, with `rules` tried first.

    Blocks nest, the innermost first. Functions that `jit` has compiled are compiled again.

    Args:
        rules: a `Target` among them replaces the chip that it was derived from, and is the chip of
            its backend where nothing names one.
        depth_limit: how long a chain of rules may be. By default 16.
    """
    for rule in rules:
        if not isinstance(rule, Rule | Target):
            raise ArgumentError(
                function="override",
                argument="a rule",
                problem=f"is {rule!r}",
                remedy="Pass what expand, rewrite and their kin return, one argument each.",
            )
    if depth_limit is not None and depth_limit not in range(_HIGHEST_DEPTH_LIMIT + 1):
        problem = f"must be an int from 0 to {_HIGHEST_DEPTH_LIMIT}, not {depth_limit!r}"
        raise ArgumentError(function="override", argument="depth_limit", problem=problem)
    outer = rule_overlay.value or Overlay()
    overlay = Overlay(
        rules=(*(rule for rule in rules if isinstance(rule, Rule)), *outer.rules),
        depth_limit=outer.depth_limit if depth_limit is None else depth_limit,
        targets=(*(rule for rule in rules if isinstance(rule, Target)), *outer.targets),
    )
    with rule_overlay(overlay):
        yield
