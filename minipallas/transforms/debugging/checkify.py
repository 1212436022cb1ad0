"""`checkify` of a call. The results come from the call itself, and the errors from a search."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from ...core import compat
from ...core.calls.eager import as_traced
from ...core.calls.launch import Launch, call_p
from ...core.calls.searches import Row, Search
from ...core.errors import TransformationError
from ...core.language.specs import Element
from ..forward.tangents import tangent_operands, tangent_p
from .searching import Findings, bad_elements, has_any, origin, run_search

_MASKED_ACCESSES = frozenset({"masked_load", "masked_swap"})


class _InKernel:
    """One of `checkify`'s exceptions, with a finding as its payload."""

    headline: str
    category: type

    def __init__(self, traceback_info: Any, kernel: str, search: Search, finding: Any) -> None:
        self.traceback_info, self.prim = traceback_info, kernel
        self._search, self._finding = search, finding

    def tree_flatten(self) -> tuple[list[Any], Any]:
        return [self._finding], (self.traceback_info, self.prim, self._search)

    @classmethod
    def tree_unflatten(cls, metadata: Any, payload: Sequence[Any]) -> Any:
        return cls(*metadata, *payload)

    def get_effect_type(self) -> Any:
        finding = jax.ShapeDtypeStruct(np.shape(self._finding), np.int32)
        return compat.ErrorEffect(self.category, (finding,))

    def __str__(self) -> str:
        site, text = self._search.read(self._finding)
        lines = [f"{self.headline} in the kernel {self.prim}: {text}"]
        if site.location is not None:
            lines += [f"  {site.location}", f"    {site.location.text}"]
        return "\n".join(filter(None, [*lines, site.remedy]))


class _NaNInKernel(_InKernel, compat.NaNError):
    headline, category = "nan generated", compat.NaNError


class _DivisionInKernel(_InKernel, compat.DivisionByZeroError):
    headline, category = "division by zero", compat.DivisionByZeroError


def _checkified(state: compat.CheckifyState, *args: Any, launch: Launch) -> Sequence[Any]:
    wants_values = not state.enabled.isdisjoint({compat.NaNError, compat.DivisionByZeroError})
    traced = _to_search(launch)
    equations = (traced or launch).equations()
    checks = {x.params["err_tree"]: x for x in equations if x.primitive is compat.check_p}
    if launch.search is not None or not (checks or wants_values):
        return call_p.bind(*args, launch=launch)
    if checks and traced is None:
        raise TransformationError(
            transformation="checkify",
            kernel=launch.name,
            reason="it has a checkify.check, and its cores signal each other",
            remedy="Use pl.debug_check, or check the results outside the kernel.",
            location=launch.location,
        )
    results = call_p.bind(
        *args, launch=dataclasses.replace(launch, is_checkified=traced is not None)
    )
    kind: Any = "nan" if wants_values else None
    search = Search(kind, kind, notes_ops=wants_values, checks=tuple(checks))
    found = None
    if traced is not None:
        avals = [atom.aval for eqn in checks.values() for atom in eqn.invars]
        found = run_search(traced, search, args, avals)
        _add_checks(state, launch, list(checks.values()), found)
    if wants_values:
        _add_bad_values(state, traced or launch, search, results, found)
    return results


def _to_search(launch: Launch) -> Launch | None:
    """The call as a search runs it. None if its cores cooperate, or it cannot be traced."""
    if launch.cooperating_cores == 1:
        with contextlib.suppress(TransformationError):
            return as_traced(launch, "checkify")
    return None


def _add_checks(
    state: compat.CheckifyState, launch: Launch, checks: Sequence[Any], found: Findings
) -> None:
    """Only the first check to fail has stored its operands. Those of the others are zeros."""
    operands, row = iter(found.operands), found.table[Row.CHECK]
    point = {f"grid_index_{axis}": row[2 + axis] for axis in range(len(launch.grid))}
    fields = ", ".join(f"{{{name}}}" for name in point) + "," * (len(point) == 1)
    for eqn in checks if 0 not in (axis.size for axis in launch.grid) else ():
        own = [next(operands) for _ in eqn.invars]
        state.add_check(
            eqn, own, f", in the kernel {launch.name} at grid point ({fields})", **point
        )


def _add_bad_values(
    state: compat.CheckifyState,
    launch: Launch,
    search: Search,
    results: Sequence[Any],
    found: Findings | None,
) -> None:
    """As in plain JAX, an op that makes a NaN or divides by zero is an error, whatever follows.

    But a kernel with idle lanes is free to do either in those. There, it must show in a result.
    """

    def add(kind: type[_InKernel], has_failed: Any, finding: Any) -> None:
        if kind.category in state.enabled:
            state.add(has_failed, kind(compat.get_traceback(), launch.name, search, finding))

    counts = not _has_idle_lanes(launch)
    if found is not None:
        integers, floats = found.table[Row.INTEGER_DIVISION], found.table[Row.FLOAT_DIVISION]
        shows = counts or has_any(bad_elements(launch, results, "either"))
        add(_DivisionInKernel, integers[0] > 0, integers)
        add(_DivisionInKernel, (floats[0] > 0) & shows, floats)
    bad = bad_elements(launch, results, "nan")
    add(_NaNInKernel, has_any(bad), origin(launch, search, bad, found))
    if found is not None and counts:
        add(_NaNInKernel, found.table[Row.MADE, 0] > 0, found.table[Row.MADE])


def _has_idle_lanes(launch: Launch) -> bool:
    """Whether a block may hang over its array, or a mask turns elements off."""
    dims = (pair for x in (*launch.inputs, *launch.outputs) for pair in zip(x.block, x.aval.shape))
    return bool(launch.primitive_names & _MASKED_ACCESSES) or any(
        isinstance(dim, Element) or size % max(dim.block_size, 1) for dim, size in dims
    )


def _checkified_tangent(state: compat.CheckifyState, *args: Any, tangent: Any) -> Sequence[Any]:
    operands = tangent_operands(*args, tangent=tangent)
    return _checkified(state, *operands, launch=tangent.launch)[len(tangent.source.outputs) :]


compat.on_checkify(call_p, _checkified)
compat.on_checkify(tangent_p, _checkified_tangent)
