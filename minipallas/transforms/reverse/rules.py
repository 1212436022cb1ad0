"""Tells JAX how to linearise a call, and how to transpose its tangent or a call that is linear."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from ...core import compat
from ...core.calls.eager import as_traced
from ...core.calls.launch import Launch, call_p
from ...core.dtypes import has_tangent
from ...core.errors import TransformationError
from ...core.location import Location
from ..forward.tangents import Tangent, forward_pass, tangent_p
from .backward import Arguments, backward_of, totals_needed
from .custom import custom_of
from .stages.residuals import keeping


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, launch: Launch) -> tuple[Any, Any]:
    given = enumerate(tangents[launch.num_dynamic_bounds :])
    seeds = {i: x for i, x in given if not isinstance(x, compat.Zero) and has_tangent(x)}
    traced = as_traced(launch, "differentiation")
    (forward, tangent), found = _linearised(traced, tuple(seeds)), {}
    results = call_p.bind(*primals, launch=forward or traced)
    values, kept = results[: len(launch.outputs)], results[len(launch.outputs) :]
    if traced is not launch:  # The forward pass of an eager kernel still runs as Python.
        values = call_p.bind(*primals, launch=launch)
    if seeds and tangent.outputs:
        results = tangent_p.bind(*primals, *kept, *seeds.values(), tangent=tangent)
        found = dict(zip(tangent.outputs, results))
    zeros = [compat.Zero(jax.typeof(value).to_tangent_aval()) for value in values]
    return values, [found.get(position, zero) for position, zero in enumerate(zeros)]


def _linearised(launch: Launch, varied: tuple[int, ...]) -> tuple[Launch | None, Tangent]:
    """The call that gives the results and what is kept, unless that is `launch` itself."""
    tangent, forward = Tangent(launch, varied), forward_pass(launch, varied)
    if not varied or not launch.scratch_names or not tangent.outputs:
        return forward, tangent
    keeper, kept = _keeper(launch, varied, tuple(tangent.outputs))
    return keeper or forward, dataclasses.replace(tangent, kept=kept) if kept else tangent


@compat.cache_like_jit
def _keeper(
    launch: Launch, varied: tuple[int, ...], seeded: tuple[int, ...]
) -> tuple[Launch | None, tuple[int, ...]]:
    if not (totals := totals_needed(launch, varied, seeded)):
        return None, ()
    keeper = keeping(forward_pass(launch, varied) or launch, totals)
    return keeper, tuple(total.number for total in totals)


def _transpose_tangent(cotangents: Sequence[Any], *args: Any, tangent: Tangent) -> list[Any]:
    primals, totals, tangents = tangent.split(args)
    if any(map(compat.is_linear_operand, primals)):
        raise _not_linear(tangent.source, "the point at which its derivative is taken")
    linear = {n: x.aval for n, x in zip(tangent.varied, tangents) if compat.is_linear_operand(x)}
    seeds, kept = dict(zip(tangent.outputs, cotangents)), dict(zip(tangent.kept, totals))
    found = _pull_back(tangent.source, primals, kept, linear, seeds)
    return [*(None for _ in (*primals, *totals)), *map(found.get, tangent.varied)]


def _transpose_call(cotangents: Sequence[Any], *args: Any, launch: Launch) -> list[Any]:
    """A linear function's transpose is its pullback, at any point."""
    inputs = args[launch.num_dynamic_bounds :]
    linear = {n: x.aval for n, x in enumerate(inputs) if compat.is_linear_operand(x)}
    launch = as_traced(launch, "transposition")
    primals = [
        jnp.zeros(x.aval.shape, x.aval.dtype) if compat.is_linear_operand(x) else x for x in args
    ]
    found = _pull_back(launch, primals, {}, linear, dict(enumerate(cotangents)), True)
    return [*[None] * launch.num_dynamic_bounds, *map(found.get, range(len(inputs)))]


def _pull_back(
    launch: Launch,
    primals: Sequence[Any],
    kept: dict[int, Any],
    varied: dict[int, Any],
    cotangents: dict[int, Any],
    must_be_linear: bool = False,
) -> dict[int, Any]:
    """`varied` has the type of each cotangent that is asked for."""
    dynamic = [number for number, axis in enumerate(launch.grid) if axis.size is None]
    bounds, operands = dict(zip(dynamic, primals)), dict(enumerate(primals[len(dynamic) :]))
    varied = {
        position: aval for position, aval in varied.items() if has_tangent(aval) and aval.size
    }
    # In a `shard_map`, what a result gives is summed over the devices on which it differs.
    by_devices: dict[frozenset[Any], dict[int, Any]] = collections.defaultdict(dict)
    for position, cotangent in cotangents.items():
        if not isinstance(cotangent, compat.Zero) and has_tangent(cotangent) and cotangent.size:
            by_devices[_varying_axes(launch.outputs[position].aval)][position] = cotangent
    found: dict[int, Any] = {}
    for seeds in by_devices.values() if varied else ():
        if any(axis.size == 0 for axis in launch.grid):
            terms = {source: seeds[x] for source, x in launch.aliases if x in seeds}
        else:
            backward = backward_of(
                launch, tuple(varied), tuple(seeds), tuple(kept), not must_be_linear
            )
            if must_be_linear and (unproved := varied.keys() - launch.linear):
                if needed := backward.reads & unproved:
                    raise _not_linear(launch, launch.inputs[min(needed)].label)
                if jump := backward.first_jump(unproved):
                    name = (custom_of(jump) or jump).name
                    raise _not_linear(launch, f"what it gives to {name}", jump.location)
            terms = backward(Arguments(bounds, operands, seeds), kept)
        for position in terms.keys() & varied.keys():
            term = _with_type(terms[position], varied[position])
            found[position] = found[position] + term if position in found else term
    return found


def _varying_axes(aval: Any) -> frozenset[Any]:
    return aval.manual_axis_type.varying


def _with_type(cotangent: Any, aval: Any) -> Any:
    """An operand that every device has gets the sum of what each has found."""
    own, wanted = _varying_axes(jax.typeof(cotangent)), _varying_axes(aval)
    if own - wanted:
        cotangent = lax.psum(cotangent, tuple(own - wanted))
    if wanted - own:
        cotangent = lax.pcast(cotangent, tuple(wanted - own), to="varying")
    if any(any(x.sharding.spec.partitions) for x in (aval, jax.typeof(cotangent))):
        return jax.sharding.reshard(cotangent, aval.sharding)
    return cotangent


def _not_linear(
    launch: Launch, operand: str, location: Location | None = None
) -> TransformationError:
    return TransformationError(
        transformation="transposition",
        kernel=launch.name,
        reason=f"it is not seen to be linear in {operand}",
        remedy="Take jax.vjp of it. In a custom_jvp rule, give a tangent only to a kernel that "
        "adds, moves and scales it.",
        location=location or launch.location,
    )


compat.jvp_rules[call_p] = _jvp
compat.transpose_rules[tangent_p] = _transpose_tangent
compat.transpose_rules[call_p] = _transpose_call
