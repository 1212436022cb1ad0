"""Lets each ref of an aliased pair see what the same step writes through the other.

The two are one memory if the kernel has a write to the input anywhere in its code. If it has none,
the input keeps what it held when the step began. An eager kernel shows its code only as it runs,
so the question is left open until a read depends on the answer.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from ...core.calls.eager import Alias
from ...core.errors import UnsupportedOpError
from .memory import Memory


class AliasedOutput(Memory):
    """The output of a pair. `places` has the position in `source` of each element, or -1."""

    source: AliasedInput
    places: np.ndarray

    def put(self, positions: np.ndarray, values: np.ndarray) -> None:
        super().put(positions, values)
        places = self.places[positions]
        self.source.is_stale[places[places >= 0]] = True


class AliasedInput(Memory):
    """The input of a pair.

    Attributes:
        places: the position in the output of each element, or -1.
        is_stale: for each element, whether the output has a newer value for it.
    """

    def link(
        self,
        output: AliasedOutput,
        boxes: np.ndarray,
        alias: Alias,
        is_ever_written: Callable[[], bool],
    ) -> None:
        """`boxes` has the start and the size of the input's block, and then of the output's."""
        self._output, self._alias, self._is_ever_written = output, alias, is_ever_written
        self.places, output.places = _places(*boxes), _places(*boxes[::-1])
        self.is_stale = np.zeros(len(self.data), bool)
        output.source = self

    def take(self, positions: np.ndarray) -> np.ndarray:
        stale = positions[self.is_stale[positions]]
        if stale.size and self._is_one_memory():
            self.data[stale] = self._output.data[self.places[stale]]
        return super().take(positions)

    def _is_one_memory(self) -> bool:
        if self._alias.is_one_memory is None:
            self._alias.is_one_memory = self._is_ever_written()
        return self._alias.is_one_memory

    def before_write(self) -> None:
        if self._alias.is_one_memory is False:
            raise UnsupportedOpError(
                target="eager mode",
                op=f"a write to {self.name}",
                reason=f"it makes that one memory with its alias {self._output.name}, but the "
                "kernel has read it as it was before, since no trace showed this write",
                remedy="Keep int(), float(), formats and `if` on the kernel's values behind "
                "`if not isinstance(value, jax.core.Tracer):`, so that it can be traced.",
            )
        self._alias.is_one_memory = True

    def put(self, positions: np.ndarray, values: np.ndarray) -> None:
        super().put(positions, values)
        self.is_stale[positions] = False
        shared = positions[self.places[positions] >= 0]
        self._output.data[self.places[shared]] = self.data[shared]


def _places(own: np.ndarray, other: np.ndarray) -> np.ndarray:
    """For each element of one block of an array, its position in another block, or -1."""
    (start, shape), (other_start, other_shape) = own, other
    places, is_inside = np.zeros(shape, int), np.ones(shape, bool)
    for axis, indices in enumerate(np.indices(tuple(shape), sparse=True)):
        indices = indices + start[axis] - other_start[axis]
        places += indices * math.prod(other_shape[axis + 1 :])
        is_inside &= (indices >= 0) & (indices < other_shape[axis])
    return np.where(is_inside, places, -1).ravel()
