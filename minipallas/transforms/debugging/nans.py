"""What a call does outside `jit`, where `jax.debug_nans` and `jax.debug_infs` end up.

When a jitted function gives a bad value, JAX runs it again op by op. So this is the one place that
needs to look, and compiled programs pay nothing.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax

from ...core import compat
from ...core.calls.eager import as_traced
from ...core.calls.launch import Launch, call_p
from ...core.calls.searches import VALUE_WORDS, Kind, Row, Search
from ...core.errors import MinipallasError, NonFiniteError
from .searching import Findings, bad_elements, has_any, origin, run_search


def _run(*args: Any, launch: Launch) -> Sequence[Any]:
    wanted: dict[Kind, bool] = {"nan": jax.debug_nans.value, "inf": jax.debug_infs.value}
    if not any(wanted.values()):
        return compat.apply_through_jit(call_p, *args, launch=launch)
    with jax.debug_nans(False), jax.debug_infs(False):
        results = compat.apply_through_jit(call_p, *args, launch=launch)
        for kind in (kind for kind, is_on in wanted.items() if is_on and launch.search is None):
            if has_any(bad := bad_elements(launch, results, kind)):
                raise _explained(launch, args, bad, kind)
    return results


def _explained(launch: Launch, args: Sequence[Any], bad: dict[int, Any], kind: Kind) -> Exception:
    search = Search(follows=kind, ends_in=kind)
    found = _try_search(launch, search, args)
    site, text = search.read(origin(launch, search, bad, found))
    notes = [site.remedy]
    if kind == "nan" and found is not None and found.table[Row.REACHED, 0] > 0:
        notes.insert(0, _infinity_behind(launch, args, text))
    if launch.order:
        notes.append("This kernel is a derivative. The line is the one that it differentiates.")
    return NonFiniteError(
        value=VALUE_WORDS[kind],
        kernel=launch.name,
        origin=text,
        remedy="\n".join(filter(None, notes)),
        location=site.location or launch.location,
    )


def _infinity_behind(launch: Launch, args: Sequence[Any], known: str) -> str:
    """Most NaNs are made from an infinity, and the op that made that is the one to mend."""
    search = Search(follows="either", ends_in="nan")
    found = _try_search(launch, search, args)
    if found is None or found.table[Row.REACHED, 0] <= 0:
        return ""
    site, text = search.read(found.table[Row.REACHED])
    if text == known:
        return ""
    lines = [f"An infinity comes before the NaN: {text}"]
    if site.location is not None:
        lines += [f"  {site.location}", f"    {site.location.text}"]
    return "\n".join(lines)


def _try_search(launch: Launch, search: Search, args: Sequence[Any]) -> Findings | None:
    """None for a kernel that plain JAX cannot run. The bad result is then named all the same."""
    if launch.cooperating_cores > 1:
        return None
    try:
        return run_search(as_traced(launch, "a search"), search, args)
    except MinipallasError:
        return None


call_p.def_impl(_run)
