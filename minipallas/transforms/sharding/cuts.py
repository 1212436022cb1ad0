"""Runs the calls into which `cutting.py` has cut one, and adds up their sums."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from ...core.calls.launch import Launch
from ...lowering.undefined import filler


class Call(NamedTuple):
    """`inputs` and `outputs` have the positions of its arrays among the cut kernel's buffers."""

    launch: Launch
    inputs: list[int]
    outputs: list[int]


@dataclasses.dataclass(frozen=True)
class Cut:
    """The calls that together give the results of one.

    Attributes:
        summed: the positions of the arrays of which `parts` has a copy for each part, along a new
            first dimension.
    """

    axis: int
    parts: Call
    finish: Call | None
    summed: frozenset[int]

    def run(
        self,
        launch: Launch,
        operands: Sequence[Any],
        bind: Callable[[Launch, Sequence[Any]], Sequence[Any]],
        unreduced: Collection[int] = (),
    ) -> list[Any]:
        """The results of `launch`. Those at the positions `unreduced` are left in parts."""
        bounds = operands[: launch.num_dynamic_bounds]
        held = dict(enumerate(operands[len(bounds) :]))
        held |= {len(launch.inputs) + result: held[source] for source, result in launch.aliases}
        inputs = [
            in_first_part(held.get(position), x.aval) if position in self.summed else held[position]
            for position, x in zip(self.parts.inputs, self.parts.launch.inputs)
        ]
        for position, x in zip(self.parts.outputs, bind(self.parts.launch, [*bounds, *inputs])):
            is_total = position in self.summed and position not in unreduced
            held[position] = jnp.sum(x, 0, x.dtype) if is_total else x
        if self.finish is not None:
            inputs = [held[position] for position in self.finish.inputs]
            held.update(zip(self.finish.outputs, bind(self.finish.launch, [*bounds, *inputs])))
        types = enumerate(map(launch.array_aval, launch.outputs), len(launch.inputs))
        return [held[n] if n in held else jnp.full(x.shape, filler(x.dtype)) for n, x in types]


def in_first_part(array: Any, parts: Any) -> Any:
    """A stack of the type `parts` that adds up to `array`, or to zeros if that is None."""
    zeros = jnp.zeros(parts.shape, parts.dtype)
    if array is None:
        return zeros
    is_first = lax.broadcasted_iota(np.int32, parts.shape, 0) == 0
    return lax.select(is_first, lax.broadcast(array, parts.shape[:1]), zeros)
