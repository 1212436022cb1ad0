"""The backward pass of a call: the calls for each of its stages, and what JAX does between them."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Collection, Iterator
from typing import Any

import jax.numpy as jnp
from jax import lax

from ...core import compat
from ...core.calls.launch import Launch, call_p
from ...core.errors import TransformationError
from ...core.language.grid import GridAxis, named_axes
from ...core.settings import reserve_stack
from ...lowering.analysis.footprints import Footprints
from ...lowering.failures import reporting_failures
from ...lowering.ir import Kernel, Op
from ...lowering.passes.order.pipelines import has_guards
from ...lowering.rewriter import Rewriter
from ..export import export
from .calls import Arguments, Arrays, bind, calls_for
from .linearity import first_jump
from .padding.filling import Padding
from .pruning import prune
from .stages.plans import Plan, Total, made_by, plan_for, read_by
from .stages.routes import Route
from .step import operand_positions


@compat.cache_like_jit
def backward_of(
    launch: Launch,
    varied: tuple[int, ...],
    seeded: tuple[int, ...],
    kept: tuple[int, ...],
    rescales: bool,
) -> Backward:
    """The backward pass from the cotangents of `seeded` results to those of `varied` operands.

    It will be given the totals of the scratch refs whose numbers are `kept`.
    """
    route = _route(launch, varied, seeded, rescales)
    with _deriving(launch):
        return Backward(route, launch, kept)


def totals_needed(launch: Launch, varied: tuple[int, ...], seeded: tuple[int, ...]) -> list[Total]:
    """Those that the forward call should keep. It is not yet known whether any pass will follow."""
    try:
        if not (totals := _plan(launch, True).totals):
            return []
        needed = _route(launch, varied, seeded, True).needed(totals)
    except TransformationError:  # A transposition will raise it, and a `jvp` may have no reason to.
        return []
    return [total for position, total in totals.items() if position in needed]


@contextlib.contextmanager
def _deriving(launch: Launch) -> Iterator[None]:
    reserve_stack()
    with (
        reporting_failures(launch, "the backward pass"),
        compat.lowering_scope(False, named_axes(launch.grid)),
    ):
        yield


@compat.cache_like_jit
def _plan(launch: Launch, rescales: bool) -> Plan:
    with _deriving(launch):
        return plan_for(launch, rescales)


@compat.cache_like_jit
def _route(
    launch: Launch, varied: tuple[int, ...], seeded: tuple[int, ...], rescales: bool
) -> Route:
    plan = _plan(launch, rescales)
    with _deriving(launch):
        return Route(plan, varied, seeded)


class Backward:
    """Arrays are known by their numbers in the plan.

    Attributes:
        reads: the positions of the call's operands whose values it needs.
    """

    def __init__(self, route: Route, launch: Launch, kept: Collection[int]) -> None:
        self._route, self._plan = route, route.plan
        like = launch.outputs[min(route.seeded)]
        settings = dataclasses.replace(
            launch, outputs=(like,), order=launch.order + 1, linear=frozenset()
        )
        self._kept = {n: x.number for n, x in route.plan.totals.items() if x.number in kept}
        needed = route.needed(self._kept)
        self.reads = needed.intersection(range(len(launch.inputs)))
        self._forward = [
            _Forward(stage, missing, settings)
            for stage in route.plan.makers
            if (missing := needed.intersection(made_by(stage)).difference(self._kept))
        ]
        self._calls = {stage: calls_for(x, settings) for stage, x in route.stages.items()}
        # Only the forward call can tell whether its pipelines are in order.
        self._checker = dataclasses.replace(launch, must_run=True) if has_guards(launch) else None

    def first_jump(self, positions: Collection[int]) -> Op | None:
        """An op that is not linear in one of these operands, though `reads` does not show it."""
        kernel = self._plan.prepared.kernel
        varied = [x.ref for x, n in operand_positions(kernel).items() if n in positions]
        seeded = [kernel.outputs[n].ref for n in self._route.seeded]
        return first_jump(Footprints(kernel), varied, seeded)

    def __call__(self, arguments: Arguments, kept: Arrays) -> dict[int, Any]:
        """The cotangents of the varied operands, less any that are zero."""
        if self._checker is not None:
            given = [*arguments.bounds.values(), *arguments.operands.values()]
            call_p.bind(*lax.stop_gradient(given), launch=self._checker)
        arrays = {position: self._padded(position, x) for position, x in arguments.operands.items()}
        arrays |= {position: kept[number] for position, number in self._kept.items()}
        for forward in self._forward:
            is_original = forward.stage is self._plan.finals
            arrays |= forward(arguments.operands if is_original else self._with_repeats(arrays))
        arrays = self._with_repeats(arrays)
        first_result = len(self._plan.stages[0].operands) - len(self._plan.stages[0].extras)
        seeds = {n: self._padded(first_result + n, x) for n, x in arguments.cotangents.items()}
        found: dict[int, Any] = {}
        for stage, calls in self._calls.items():
            if stage is not self._plan.stages[-1]:
                seeds = {n: found.pop(x) for n, x in enumerate(made_by(stage)) if x in found}
            for position, term in calls(Arguments(arguments.bounds, arrays, seeds)).items():
                found[position] = found[position] + term if position in found else term
        return {n: _unpadded(x, self._plan.prepared.paddings.get(n, ())) for n, x in found.items()}

    def _with_repeats(self, arrays: dict[int, Any]) -> dict[int, Any]:
        return arrays | {
            number: arrays[x] for number, x in self._plan.repeats.items() if x in arrays
        }

    def _padded(self, position: int, array: Any) -> Any:
        padding = self._plan.prepared.paddings.get(position)
        return array if padding is None else jnp.pad(array, padding)


class _Forward:
    """A call that makes again the `wanted` outputs of a stage."""

    def __init__(self, stage: Kernel, wanted: Collection[int], settings: Launch) -> None:
        outputs = dict(zip(made_by(stage), stage.outputs))
        body = Rewriter(stage).rewrite_region(stage.body)
        used = prune([body], [outputs[position].ref for position in wanted], {})
        self.stage, self._reads = stage, read_by(stage.replace(body=body))
        self._makes = [position for position, x in outputs.items() if x.ref in used]
        kernel = stage.replace(
            grid=tuple(GridAxis(x.size, independent=False) for x in stage.grid),
            buffers=(
                *(stage.operands[position] for position in self._reads),
                *(dataclasses.replace(outputs[n], discarded=True) for n in self._makes),
                *(x for x in stage.with_role("scratch") if x.ref in used),
            ),
            body=body,
        )
        self._launch = export(kernel, settings)

    def __call__(self, arrays: Arrays) -> dict[int, Any]:
        return dict(zip(self._makes, bind(self._launch, [arrays[n] for n in self._reads])))


def _unpadded(array: Any, padding: Padding) -> Any:
    return array[tuple(slice(low, size - high) for (low, high), size in zip(padding, array.shape))]
