"""When each block is fetched, waited for and written back.

With n buffers, an input is fetched n - 1 steps before the body needs it, and an output is waited
for n - 1 steps after the body has left it. So the loop carries the grid points of the steps
around the present one, and a block moves wherever its index differs between two neighbours.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ....core import compat
from ....core.language.control import when
from ....core.language.refs import as_view
from . import marks, windows
from .buffered_ref import COUNTERS, BufferedRef
from .walk import Point, Walk, any_of, differ


@dataclasses.dataclass(frozen=True)
class _Surroundings:
    """The grid points by their distance from the step `number`. Past an end, they repeat it."""

    walk: Walk
    number: Any
    points: dict[int, Point]

    @classmethod
    def of_first_step(cls, walk: Walk, behind: int, ahead: int) -> _Surroundings:
        points = dict.fromkeys(range(-behind, 1), walk.first)
        for distance in range(ahead):
            points[distance + 1] = walk.after(points[distance], distance)
        return cls(walk, 0, points)

    def following(self) -> _Surroundings:
        *_, ahead = distances = sorted(self.points)
        farthest = self.walk.after(self.points[ahead], self.number + ahead)
        points = {distance: self.points.get(distance + 1, farthest) for distance in distances}
        return _Surroundings(self.walk, self.number + 1, points)

    def carried(self) -> dict[int, Any]:
        return {distance: self.walk.carried(point) for distance, point in self.points.items()}

    def resumed(self, number: Any, carried: dict[int, Any]) -> _Surroundings:
        points = {distance: self.walk.resumed(point) for distance, point in carried.items()}
        return _Surroundings(self.walk, number, points)


class _Stream:
    """The blocks of one operand, as they pass through its buffers.

    Its methods run while the loop is traced. `carried` and `resume` take its state round the loop.
    """

    def __init__(self, buffers: BufferedRef, operand: Any, walk: Walk, overlaps: bool) -> None:
        self.buffers, self.operand, self.walk = buffers.initialize_slots(), operand, walk
        self.fetches, self.writes = bool(buffers.in_buffer_count), bool(buffers.out_buffer_count)
        # In steps: how early a block is fetched, and how late its write-back is waited for.
        self.lead = max(buffers.in_buffer_count - 1, 0) * overlaps
        self.lag = max(buffers.out_buffer_count - 1, 0) * overlaps
        # With lookahead: the number and the point of the last step whose block has been fetched.
        self.frontier = (0, walk.first) if buffers.use_lookahead and overlaps else None
        self._indices: dict[int, tuple[Point, list[Any]]] = {}

    def carried(self) -> Any:
        used = [self.fetches] * 2 + [self.writes] * 2
        counters = {
            name: getattr(self.buffers, name) for name, is_used in zip(COUNTERS, used) if is_used
        }
        if self.frontier is None:
            return counters, None
        return counters, (jnp.int32(self.frontier[0]), self.walk.carried(self.frontier[1]))

    def resume(self, carried: Any) -> None:
        counters, frontier = carried
        self.buffers = self.buffers.with_slot_index(**counters)
        self.frontier = frontier and (frontier[0], self.walk.resumed(frontier[1]))
        self._indices = {}

    def _index(self, point: Point) -> list[Any]:
        """The integers that tell the block at `point` from the others."""
        if self.buffers.has_indirect:
            return list(point)
        if id(point) not in self._indices:
            with self.walk.at(point) as indices:
                index = self.buffers.compute_index(*indices)
            parts = [(x.start, x.size) if isinstance(x, compat.Slice) else x for x in index]
            self._indices[id(point)] = point, jax.tree.leaves(parts)
        return self._indices[id(point)][1]

    def _moves(self, before: Point, after: Point) -> Any:
        if self.buffers.is_trivial_windowing:
            return False
        return differ(self._index(before), self._index(after))

    def _arrives(self, around: _Surroundings, distance: int) -> Any:
        """Whether the step at `distance` has another block than the step before it."""
        return self._moves(around.points[distance - 1], around.points[distance])

    def _run(self, stage: str, point: Point, condition: Any) -> None:
        """Runs one of the four stages of `BufferedRef` for the block at `point`."""
        if stage.endswith("_in") and (prefetched := self.buffers.prefetched_count):
            condition = condition & (getattr(self.buffers, f"{stage}_slot") >= prefetched)

        @when(condition)
        def _() -> None:
            with self.walk.at(point) as indices:
                getattr(self.buffers, stage)(self.operand, indices)

    def _count(self, stage: str, condition: Any) -> None:
        counter = f"{stage}_slot"
        total = getattr(self.buffers, counter) + jnp.asarray(condition).astype(np.uint32)
        self.buffers = self.buffers.with_slot_index(**{counter: total})

    def _advance(self, stage: str, point: Point, condition: Any) -> None:
        self._run(stage, point, condition)
        self._count(stage, condition)

    def prime(self, around: _Surroundings, distance: int) -> None:
        """Before the loop: fetches the block of an early step."""
        if distance < (self.lead if self.frontier is None else 1):
            is_new = distance == 0 or self._arrives(around, distance)
            self._advance("copy_in", around.points[distance], is_new)

    def fetch(self, around: _Surroundings) -> None:
        if self.frontier is not None:
            self._fill_free_buffers()
        elif self.fetches:
            is_first = not self.lead and around.number == 0
            is_new = any_of(is_first, self._arrives(around, self.lead))
            self._advance("copy_in", around.points[self.lead], is_new)

    def _fill_free_buffers(self) -> None:
        """Lookahead: fetches the next blocks, however many steps away they are."""

        def has_room(carried: Any) -> Any:
            counters, (number, _) = carried
            in_use = counters["copy_in_slot"] - counters["wait_in_slot"]
            return (in_use < self.buffers.in_buffer_count) & (number + 1 < self.walk.length)

        def look_one_step_further(carried: Any) -> Any:
            self.resume(carried)
            assert self.frontier is not None
            number, point = self.frontier
            following = self.walk.after(point, number)
            self._advance("copy_in", following, self._moves(point, following))
            self.frontier = number + 1, following
            return self.carried()

        self.resume(lax.while_loop(has_room, look_one_step_further, self.carried()))

    def receive(self, around: _Surroundings) -> Any:
        """Returns the ref for the body, once its block is there."""
        if self.fetches:
            is_new = any_of(around.number == 0, self._arrives(around, 0))
            self._run("wait_in", around.points[0], is_new)
        if self.buffers.is_buffered:
            return self.buffers.current_ref
        if self.buffers.is_trivial_windowing:
            return self.operand
        with self.walk.at(around.points[0]) as indices:
            index = windows.view_index(self.buffers.spec, self.buffers.compute_index(*indices))
        return as_view(self.operand, "emit_pipeline", "an operand").at[index]

    def release(self, around: _Surroundings) -> None:
        """After the body: lets go of the block if the next step has another."""
        if not self.buffers.is_buffered:
            return
        leaves = any_of(around.number == self.walk.length - 1, self._arrives(around, 1))
        if self.fetches:
            self._count("wait_in", leaves)
        if self.writes:
            self._advance("copy_out", around.points[0], leaves)
            had_left = self._arrives(around, 1 - self.lag) if self.lag else leaves
            self._advance("wait_out", around.points[-self.lag], had_left)

    def drain(self, around: _Surroundings) -> None:
        """Waits for the last write-backs. `around` is of the step past the end."""
        for distance in range(-self.lag, 0):
            had_left = distance == -1 or self._arrives(around, distance + 1)
            self._advance("wait_out", around.points[distance], had_left)


def run(
    body: Callable[[Any, Point, list[Any]], None],
    walk: Walk,
    operands: Sequence[tuple[BufferedRef, Any]],
    overlaps: bool,
) -> None:
    """Calls `body(step number, grid point, refs)` at each step of a walk that is not empty.

    Without `overlaps`, each copy is waited for at once.
    """
    streams = [_Stream(buffers, operand, walk, overlaps) for buffers, operand in operands]
    behind = max([1, *(stream.lag for stream in streams)])
    ahead = max([1, *(stream.lead for stream in streams)])
    start = _Surroundings.of_first_step(walk, behind, ahead)
    for distance in range(ahead):
        for stream in streams:
            stream.prime(start, distance)

    def carried(around: _Surroundings) -> Any:
        return around.carried(), [stream.carried() for stream in streams]

    def resumed(number: Any, carry: Any) -> _Surroundings:
        for stream, own in zip(streams, carry[1]):
            stream.resume(own)
        return start.resumed(number, carry[0])

    def step(number: Any, carry: Any) -> Any:
        around = resumed(number, carry)
        for stream in streams:
            stream.fetch(around)
        refs = [stream.receive(around) for stream in streams]
        with walk.at(around.points[0]) as indices:
            if marks.has_an_order(walk):
                marks.begin_step(walk, number, around.points | {0: indices})
                for position, x in enumerate(streams):
                    marks.give_block(x.buffers, x.operand, indices, position, x.lead, x.lag)
            body(number, indices, refs)
            if marks.has_an_order(walk):
                marks.end_step()
        for stream in streams:
            stream.release(around)
        return carried(around.following())

    end = resumed(walk.length, lax.fori_loop(np.int32(0), walk.length, step, carried(start)))
    for stream in streams:
        stream.drain(end)
