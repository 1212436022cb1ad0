"""Makes the forward call of a gradient keep some totals, so that nothing computes them again."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import lax

from ....core import compat
from ....core.calls.launch import Launch, Operand
from ....core.language.grid import program_id, tracing_grid
from .plans import Total


def keeping(launch: Launch, totals: Sequence[Total]) -> Launch:
    """The call with one more output for each total."""
    own = [axis.size for axis in launch.grid if not axis.batched]
    outputs = [_output(launch, total) for total in totals]
    first, count = len(launch.constants) + len(launch.arguments), len(totals)

    def kernel(*args: Any) -> list[Any]:
        scratch = args[first + count :]
        compat.eval_jaxpr(launch.jaxpr, (), *args[:first], *scratch)
        for total, output, kept in zip(totals, outputs, args[first:]):
            run = range(len(output.stacked_dims), len(own))
            is_last = [program_id(axis) == np.int32((own[axis] or 0) - 1) for axis in run]
            keep = functools.partial(_keep, kept, scratch[total.number])
            lax.cond(functools.reduce(lax.bitwise_and, is_last), keep, lambda: None)
        return []

    avals = [variable.aval for variable in launch.jaxpr.invars]
    kept = [_like(launch.scratch_avals[x.number], x.stacked.ref.shape) for x in totals]
    with tracing_grid(launch.grid), compat.extend_axis_env(launch.mesh):
        jaxpr, constants = compat.trace(kernel, [*avals[:first], *kept, *avals[first:]])
    position = len(launch.inputs) + len(launch.outputs)
    return dataclasses.replace(
        launch,
        jaxpr=jaxpr,
        constants=(*constants, *launch.constants),
        arguments=(*launch.arguments, *range(position, position + count)),
        outputs=(*launch.outputs, *outputs),
    )


def _keep(kept: Any, scratch: Any) -> None:
    """Of columns that are all the same, only the first is kept."""
    total = scratch[...]
    kept[...] = total if total.shape == kept.shape else total[..., :1]


def _like(ref: Any, shape: tuple[int, ...]) -> Any:
    return ref.update(inner_aval=ref.inner_aval.update(shape=shape))


def _output(launch: Launch, total: Total) -> Operand:
    """Padding leaves undefined values in it, which reach no cotangent."""
    stacked, like = total.stacked, launch.outputs[0].aval
    batched = sum(axis.batched for axis in launch.grid)
    rank, outer = len(launch.grid) - batched, len(stacked.batch_dims) - batched
    prefetch = [
        launch.jaxpr.invars[len(launch.constants) + n].aval for n in range(launch.num_prefetch)
    ]
    index = jax.core.ShapedArray((), np.int32)
    zeros = [np.int32(0)] * stacked.ref.ndim
    index_map, _ = compat.trace(lambda *xs: [*xs[:outer], *zeros], [*[index] * rank, *prefetch])
    return Operand(
        name=f"kept {stacked.ref.name}",
        origin=stacked.origin,
        aval=like.update(
            shape=stacked.array.shape[batched:],
            dtype=stacked.array.dtype,
            sharding=like.sharding.update(spec=jax.P()),
        ),
        block=stacked.block[batched:],
        space=stacked.ref.space,
        index_map=index_map,
        location=launch.location,
        batch_dims=tuple((0, axis) for axis in reversed(range(batched))),
        stacked_dims=tuple(range(outer)),
        discarded=True,
    )
