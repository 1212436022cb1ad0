"""How often each op runs in a whole call, and how often each block moves.

The grid is played through where it is small, and sampled where it is not. Branches, loop bounds and
index maps are followed as far as they depend on grid indices, counters and tables that are given.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from ..ir import Buffer, CondOp, ForOp, Kernel, LoadOp, NumProgramsOp, Op, Region, Value, WhileOp
from .footprints import block_spans
from .forms import Forms
from .linear import Atom, Linear, Opaque, evaluate

_MOST_POINTS = 1 << 18
_MOST_ITERATIONS = 1 << 10  # The carries of a longer loop are not followed.


class Points(NamedTuple):
    """Some runs of a region. Each stands for `weights` of them, and has these indices."""

    indices: dict[Atom, np.ndarray]
    weights: np.ndarray

    def taken(self, which: np.ndarray) -> Points:
        return Points({x: each[which] for x, each in self.indices.items()}, self.weights[which])


class Counts:
    """
    Args:
        arrays: what is known of the call's arrays, by their positions, dynamic bounds first.
        forms: the kernel's, if the caller has them already.

    Attributes:
        steps: those of the grid.
        grid, points: the runs of the kernel's body, and of each op that runs at all.
        guesses: what had to be assumed.
    """

    def __init__(
        self,
        kernel: Kernel,
        arrays: Mapping[int, np.ndarray] | None = None,
        forms: Forms | None = None,
    ) -> None:
        arrays, written = arrays or {}, kernel.body.refs_written()
        self.guesses: dict[str, None] = {}
        self._forms, self._rng = forms or Forms(kernel), np.random.default_rng(0)
        self._tables = {
            buffer.ref: arrays[position]
            for position, buffer in enumerate(kernel.operands, kernel.num_dynamic_bounds)
            if position in arrays and buffer.is_whole and buffer.ref not in written
        }
        bounds = iter(range(kernel.num_dynamic_bounds))
        self.sizes = [
            self._bound(arrays.get(next(bounds))) if x is None else x for x in kernel.sizes
        ]
        self.steps = math.prod(self.sizes)
        self.grid = self._sampled_grid()
        self.points: dict[Op, Points] = {}
        self._visit(kernel.body, self.grid)

    def runs(self, op: Op, *factors: Value | int) -> float:
        """How often it runs; with `factors`, the sum of their product over those runs."""
        if (points := self.points.get(op)) is None:
            return 0
        total = points.weights
        for form in map(self._forms.of, factors):
            total = total * np.maximum(self._or_most(form, points, "the size of a copy"), 0)
        return float(total.sum())

    def elements_moved(self, buffer: Buffer) -> float:
        """How many elements are copied: those in the array, each time the block changes."""
        indices, borrows = dict(self.grid.indices), np.ones(len(self.grid.weights), bool)
        for axis, size in reversed(list(enumerate(self.sizes))):
            index = indices[atom := self._forms.axis(axis)]
            indices[atom], borrows = (index - borrows) % max(size, 1), borrows & (index == 0)
        before, moves, elements = Points(indices, self.grid.weights), borrows, self.grid.weights
        for span, size in zip(block_spans(self._forms, buffer), buffer.array.shape):
            start, previous = (self.value_at(span.start, x) for x in (self.grid, before))
            if start is None:
                self.guesses[f"the block of {buffer.ref.name} moves at every step"] = None
            moves = moves | (start is None or start != previous)
            first = np.int64(0) if start is None else start
            elements = elements * (np.clip(first + span.count, 0, size) - np.clip(first, 0, size))
        return float((elements * moves).sum())

    def _bound(self, given: np.ndarray | None) -> int:
        if given is None:
            self.guesses["a dynamic axis has one step"] = None
        return 1 if given is None else max(int(given), 0)

    def _sampled_grid(self) -> Points:
        count = min(self.steps, _MOST_POINTS)
        if count < self.steps:
            self.guesses[f"{count:,} random steps are like all the others"] = None
            indices: Any = [self._rng.integers(size, size=count) for size in self.sizes]
        else:
            indices = np.indices(self.sizes).reshape(len(self.sizes), count)
        atoms = map(self._forms.axis, range(len(self.sizes)))
        return Points(dict(zip(atoms, indices)), np.full(count, self.steps / max(count, 1)))

    def _visit(self, region: Region, points: Points) -> None:
        for op in region.ops if len(points.weights) else ():
            self.points[op] = points
            if isinstance(op, CondOp):
                self._visit_branches(op, points)
            elif isinstance(op, ForOp):
                self._visit(op.body, self._iterations(op, points))
            else:
                if isinstance(op, WhileOp):
                    self.guesses["a while_loop has one iteration"] = None
                for inner in op.regions:
                    self._visit(inner, points)

    def _visit_branches(self, op: CondOp, points: Points) -> None:
        which = self.value_at(self._forms.of(op.index), points)
        if which is None:
            self.guesses["the longest branch is taken where data decides"] = None
            self._visit(max(op.regions, key=lambda x: len(list(x.walk()))), points)
            return
        for number, branch in enumerate(op.regions):
            self._visit(branch, points.taken(which == number))

    def _iterations(self, loop: ForOp, points: Points) -> Points:
        lower, upper = map(self._forms.of, loop.deciders)
        counts = np.maximum(self._or_most(upper - lower, points, "the length of a loop"), 0)
        first, counter = self.value_at(lower, points), self._forms.of(loop.counter).atom
        if first is None or counter is None:
            return Points(points.indices, points.weights * counts)
        # Each run of the loop keeps all its iterations, or an even spread of them.
        most = max(_MOST_POINTS // len(counts), 1) if counts.sum() > _MOST_POINTS else counts
        kept = np.minimum(counts, most)
        run = np.repeat(np.arange(len(counts)), kept)
        number = np.arange(len(run)) - np.repeat(kept.cumsum() - kept, kept)
        stride = counts[run] / kept[run]
        offsets = (number + self._rng.random(len(run)) * (stride > 1)) * stride
        iterations = points.taken(run)
        iterations.indices[counter] = first[run] + offsets.astype(np.int64)
        if (kept == counts).all() and counts.max() <= _MOST_ITERATIONS:
            iterations.indices.update(self._carries(loop, points, iterations, run, number))
        return Points(iterations.indices, iterations.weights * stride)

    def _carries(
        self, loop: ForOp, points: Points, iterations: Points, run: np.ndarray, number: np.ndarray
    ) -> dict[Atom, np.ndarray]:
        """The integers that a loop carries, where they follow from what is known.

        Each of `iterations` is iteration `number` of the run that starts at `points[run]`.
        """
        body, of = loop.body, self._forms.of
        now, following = {}, {}
        for arg, first, last in zip(body.args[1:], loop.carry, body.results):
            if arg.shape == () and arg.dtype.kind in "biu" and (atom := of(arg).atom) is not None:
                start = self.value_at(of(first), points)
                if start is not None:
                    now[atom], following[atom] = start.copy(), of(last)
        found = {atom: np.zeros(len(run), np.int64) for atom in now}
        for step in range(number.max(initial=-1) + 1):
            which = np.flatnonzero(number == step)
            here = iterations.taken(which)
            for atom, values in now.items():
                here.indices[atom] = found[atom][which] = values[run[which]]
            for atom in list(now):
                if (value := self.value_at(following[atom], here)) is None:
                    del now[atom]
                else:
                    now[atom][run[which]] = value
        return {atom: found[atom] for atom in now}

    def _or_most(self, form: Linear, points: Points, what: str) -> np.ndarray:
        """Where data decides, its bound if that is a modest one, and otherwise 1."""
        if (value := self.value_at(form, points)) is not None:
            return value
        guess = form.bounds[1] if form.bounds[1] < 1 << 15 else 1
        self.guesses[f"{what} is {guess} where data decides"] = None
        return np.full(len(points.weights), guess)

    def value_at(self, form: Linear, points: Points) -> np.ndarray | None:
        """The value of `form` at each of the points, or None if unknown data decides it."""
        values: dict[Atom, Any] = dict(points.indices)
        for leaf in (leaf for leaf in form.leaves() if leaf not in values):
            values[leaf] = self._leaf(leaf, points)
            if values[leaf] is None:
                return None
        return np.broadcast_to(evaluate(form, values), points.weights.shape).astype(np.int64)

    def _leaf(self, atom: Atom, points: Points) -> Any:
        op = atom.value.producer if isinstance(atom, Opaque) and not atom.per_element else None
        if isinstance(op, NumProgramsOp):
            return self.sizes[op.axis]
        if op is None or not isinstance(op, LoadOp) or (table := self._tables.get(op.ref)) is None:
            return None
        places = [self.value_at(self._forms.of(x.start), points) for x in op.access.index.dims]
        inside = [x.clip(0, size - 1) for x, size in zip(places, table.shape) if x is not None]
        return table[tuple(inside)].astype(np.int64) if len(inside) == table.ndim else None
