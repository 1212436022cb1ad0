"""Where a loop that is too long for a tape is taken up again, on the way backwards.

It is gone through in *stretches*, from the last. Each is reached from a checkpoint, which holds the
loop's carries. Checkpoint `c` is kept in slot `popcount(c)`. So when a run reaches 0b1011, the
slots hold 0, 0b1000, 0b1010 and 0b1011. The next to be needed, `c - 1`, is reached from the
checkpoint `(c - 1) & c`, which is always among those. Each iteration is then repeated about half as
often as there are bits in the number of checkpoints.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from ...lowering.analysis.forms import Forms
from ...lowering.importer import Importer
from ...lowering.ir import ForOp, Value
from .tapes import MOST_BYTES, Iteration, most_iterations, size_in_bytes

# A stretch of a loop whose length is computed takes about this many bytes of carries.
_STRETCH_BYTES, _SHORTEST_STRETCH, _LONGEST_STRETCH = 1 << 20, 8, 1024
_MOST_LEVELS = 12


class Stretch(NamedTuple):
    """Values of a loop's counter.

    Attributes:
        lower: the first of the loop.
        start, stop: the limits of the stretch.
        resumed: that of the checkpoint from which it is reached.
        spacing: the distance between two checkpoints.
    """

    lower: Value
    start: Value
    stop: Value
    resumed: Value
    spacing: Value


class Stretches(NamedTuple):
    """A stretch has `length` iterations, and there are at most `2 ** levels` checkpoints."""

    length: int
    levels: int

    @classmethod
    def of(cls, forms: Forms, loop: ForOp) -> Stretches:
        size = max(size_in_bytes(loop.results), 1)
        room = MOST_BYTES // size
        length = min(max(_STRETCH_BYTES // size, _SHORTEST_STRETCH), _LONGEST_STRETCH, max(room, 1))
        count = -(-(most_iterations(forms, loop) or 1) // length)
        return cls(length, max(min((count - 1).bit_length(), _MOST_LEVELS, room - 1), 0))

    def number(self, builder: Importer, lower: Value, upper: Value) -> Value:
        return builder.apply(_count, lower, upper, length=self.length)

    def place(self, builder: Importer, lower: Value, upper: Value, number: Value) -> Stretch:
        """The stretch that has this number, counted from the last."""
        return Stretch(lower, *builder.call(_place, lower, upper, number, **self._asdict()))

    def slot(self, builder: Importer, place: Stretch, counter: Value) -> tuple[Value, Iteration]:
        """Whether an iteration begins at a checkpoint, and the slot of that."""
        values = counter, place.lower, place.spacing
        is_checkpoint, slot = builder.call(_slot, *values, levels=self.levels)
        return is_checkpoint, Iteration(slot, self.levels + 1)


def row_in_stretch(builder: Importer, counter: Value, start: Value, length: int) -> Iteration:
    """The iterations before `start` all get the first row, and `start` is the last to do so."""
    return Iteration(builder.apply(_row, counter, start, length=length), length)


def _count(lower: Any, upper: Any, *, length: int) -> Any:
    return jnp.where(upper > lower, (upper - lower - 1) // length + 1, 0)


def _place(lower: Any, upper: Any, number: Any, *, length: int, levels: int) -> tuple[Any, ...]:
    count = _count(lower, upper, length=length)
    own, per_checkpoint = count - 1 - number, jnp.maximum(((count - 1) >> levels) + 1, 1)
    start, spacing = lower + own * length, per_checkpoint * length
    resumed = (own // per_checkpoint) & ((own + 1) // per_checkpoint)
    resumed = lower + jnp.where(number == 0, 0, resumed) * spacing
    return start, start + jnp.minimum(upper - start, length), resumed, spacing


def _slot(counter: Any, lower: Any, spacing: Any, *, levels: int) -> tuple[Any, Any]:
    number, rest = jnp.divmod(counter - lower, spacing)
    ones = sum(((number >> bit) & 1 for bit in range(levels)), number & 0)
    return rest == 0, ones.astype(np.int32)


def _row(counter: Any, start: Any, *, length: int) -> Any:
    return jnp.minimum(jnp.maximum(counter, start) - start, length - 1).clip(0).astype(np.int32)
