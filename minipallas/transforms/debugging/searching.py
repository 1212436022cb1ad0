"""Runs a call a second time, as a search, and reads from that where a bad result came from."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ...core import compat
from ...core.calls.launch import Launch, Operand, call_p
from ...core.calls.searches import FINDINGS, Kind, Row, Search, Site, is_bad
from ...core.language.specs import Blocked
from ...core.settings import InterpretParams, plain_mode


class Findings(NamedTuple):
    """The results of a search: the call's own, the table, and the operands of the checks."""

    results: Sequence[Any]
    table: Any
    operands: Sequence[Any]


def run_search(
    launch: Launch, search: Search, args: Sequence[Any], check_avals: Sequence[Any] = ()
) -> Findings:
    """`launch` must have been traced, and its cores must not work together."""
    table = compat.ShapedArray((len(Row), 2 + len(launch.grid)), np.int32)
    added = [_output(launch, aval) for aval in (table, *check_avals)]
    searching = dataclasses.replace(
        launch,
        outputs=(*launch.outputs, *added),
        mode=launch.mode if isinstance(launch.mode, InterpretParams) else plain_mode(),
        search=search,
        overlay=launch.overlay and dataclasses.replace(launch.overlay, chosen=None),
        debug=False,
    )
    values = call_p.bind(*map(lax.stop_gradient, args), launch=searching)
    count = len(launch.outputs)
    return Findings(values[:count], values[count], values[count + 1 :])


def _output(launch: Launch, aval: Any) -> Operand:
    plain = compat.ShapedArray(aval.shape, aval.dtype)
    if launch.mesh and compat.checks_varying_axes.value:
        varying = frozenset(name for name, _ in launch.mesh)
        plain = plain.update(
            sharding=compat.current_sharding(),
            manual_axis_type=jax.sharding.ManualAxisType(varying=varying),
        )
    return Operand(FINDINGS, FINDINGS, plain, tuple(map(Blocked, aval.shape)))


def bad_elements(launch: Launch, results: Sequence[Any], kind: Kind) -> dict[int, Any]:
    """For each result of floats that something may look at, which of its elements are bad."""
    return {
        n: is_bad(x, kind=kind)
        for n, (x, output) in enumerate(zip(results, launch.outputs))
        if jnp.issubdtype(x.dtype, jnp.inexact) and x.size and not output.discarded
    }


def has_any(masks: dict[int, Any]) -> Any:
    return jnp.array([mask.any() for mask in masks.values()], bool).any()


def origin(launch: Launch, search: Search, bad: dict[int, Any], found: Findings | None) -> Any:
    """The finding that best explains the `bad` elements of a call's results.

    Where the search has found no origin, or could not be run, it names the first such element.
    """
    assert search.ends_in is not None
    finding = jnp.zeros(2 + len(launch.grid), np.int32)
    for position, mask in reversed(bad.items()):
        element = jnp.argmax(mask.ravel()).astype(np.int32)
        own, unwritten, unexplained = (
            np.int32(search.number_of(site)) for site in _sites_of_result(launch, position)
        )
        if found is not None:
            is_repeated = is_bad(found.results[position].ravel()[element], kind=search.ends_in)
            unexplained = jnp.where(is_repeated, unwritten, own)
        here = finding.at[0].set(unexplained).at[1].set(element)
        finding = jnp.where(mask.any(), here, finding)
    if found is None:
        return finding
    reached = found.table[Row.REACHED]
    return jnp.where(reached[0] > 0, reached, finding)


def _sites_of_result(launch: Launch, position: int) -> list[Site]:
    """For a bad element that only the real run gave, that no step wrote, or of no known origin."""
    output = launch.outputs[position]
    is_aliased = any(result == position for _, result in launch.aliases)
    where = f"ELEMENT of the result {output.label}"
    texts = [
        (
            f"it is in {where}, but does not appear when the kernel runs op by op as plain JAX",
            "Look for values near the limits of their dtype, and for reads of undefined memory.",
        ),
        (f"the aliased input has it already, and no step changes {where}", "")
        if is_aliased
        else (
            f"no step writes {where}",
            "Look at the grid and the index map, as pl.draw shows them.",
        ),
        (
            f"it is in {where}. The kernel could not be run again to find its origin",
            "Print the kernel's values on the way to that element.",
        ),
    ]
    shape = launch.array_aval(output).shape
    return [Site(text, shape, launch.location, remedy) for text, remedy in texts]
