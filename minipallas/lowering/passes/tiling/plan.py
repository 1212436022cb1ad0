"""Decides which loops compute a step's large values, and which of those values go to memory.

A large value that is computed pointwise, or by a dot, is *lazy*: it is never whole, and each user
computes the tile that it needs. Every other op belongs to a *nest*, which runs where its first op
stood, and goes through the tiles of one shape. A value is *stored* in scratch if a user needs a
part of it that cannot be computed again, or only at a high cost.

Loads are thereby put off, and ops that share a nest are brought forward. That changes no value:

- A load is stored, at its own place, if anything may write its memory before its user runs. If that
  user is the writer, each tile must read just the elements that it then writes.
- An op joins an earlier nest only if its reads and writes commute with all that it passes.
- Nothing passes an atomic, a barrier, or any other effect than a plain access.
"""

from __future__ import annotations

import collections
import dataclasses
import functools
import operator
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ...analysis.forms import Forms
from ...analysis.variation import memory_of
from ...ir import (
    AccessOp,
    BroadcastOp,
    DotOp,
    Kernel,
    LoadOp,
    LoopOp,
    Op,
    ReductionOp,
    Region,
    Trait,
    Value,
)
from .budget import Budget, depths_of, halve_one
from .windows import Axes, Box, Window, sizes_of, whole

# The longest chain of ops that is computed again for each user, and the longest that is lazy.
_MOST_REPEATED, _MOST_LAZY = 12, 64
_MOST_MEMBERS, _MOST_PASSED = 8, 128


def is_accumulated(op: Op, budget: Budget) -> bool:
    """Whether `op` is a reduction that goes through the tiles of its operand."""
    is_plain = isinstance(op, ReductionOp) and op.combiner is not None and op.rule is None
    return is_plain and budget.is_large(op.operand.shape)


def dot_boxes(dot: DotOp, box: Box, summed: Box) -> list[Box]:
    """The parts of a dot's operands for a `box` of its result and a box of its summed axes."""
    boxes = [list(each) for each in Axes.of(dot).of_operands(box)]
    for each, axes in zip(boxes, dot.contracting):
        for axis, window in zip(axes, summed):
            each[axis] = window
    return list(map(tuple, boxes))


@dataclasses.dataclass
class Nest:
    """Ops that go together through the tiles of `shape`.

    Attributes:
        early: the ops that run just before it, and so earlier than they stood.
        dots: the lazy dots that it computes, each with its part in terms of the nest's `box`.
    """

    members: list[Op]
    shape: tuple[int, ...]
    tile: tuple[int, ...]
    early: list[Op] = dataclasses.field(default_factory=list)
    dots: dict[DotOp, Box] = dataclasses.field(default_factory=dict)

    @property
    def box(self) -> Box:
        """Stands for any of its tiles."""
        return _any_tile(self.shape, self.tile, None)


def _any_tile(shape: Sequence[int], tile: Sequence[int], loop: Op | None) -> Box:
    pairs = enumerate(zip(shape, tile))
    return tuple(Window(0 if size == n else (loop, axis), size) for axis, (n, size) in pairs)


class _Work(NamedTuple):
    """What computing a value again would take: its dots, and its longest chain of other ops."""

    dots: frozenset[Op] = frozenset()
    depth: int = 0
    is_heavy: bool = False

    @property
    def is_cheap(self) -> bool:
        return not (self.dots or self.is_heavy or self.depth > _MOST_REPEATED)


@dataclasses.dataclass
class _Needs:
    """What one op of a nest needs for a tile.

    Attributes:
        computed: the parts of values that are computed on the spot.
        given: the parts of values that are at hand, or stored.
        repeated: the given values that it needs for a dot, or for several tiles.
        to_store: the values that would have to be stored.
        memories: those that the op and its loads read.
    """

    computed: dict[tuple[Value, Box], None] = dataclasses.field(default_factory=dict)
    given: dict[tuple[Value, Box], None] = dataclasses.field(default_factory=dict)
    repeated: set[Value] = dataclasses.field(default_factory=set)
    to_store: set[Value] = dataclasses.field(default_factory=set)
    memories: set[Value] = dataclasses.field(default_factory=set)


class Plan:
    """`nests` has the nest that runs at the place of an op. Other ops do nothing at their place."""

    def __init__(self, kernel: Kernel, budget: Budget) -> None:
        self.budget, self.axes = budget, functools.cache(Axes.of)
        self._order, self._forms = _Order(kernel), Forms(kernel)
        self._ops = list(kernel.body.walk())
        regions = [kernel.body, *(region for op in self._ops for region in op.regions)]
        self.stored: set[Value] = {
            x for region in regions for x in region.results if budget.is_large(x.shape)
        }
        while True:  # Each round stores more values, so this ends.
            self._find_lazy_values()
            self.nests: dict[Op, Nest] = {}
            for region in regions:
                self._form_nests(region)
            if not (more := self._more_to_store()):
                break
            self.stored |= more

    # Lazy values

    def _find_lazy_values(self) -> None:
        self._lazy: dict[Value, _Work] = {}
        self._repeatable: dict[Value, _Work] = {}  # Small values of which a part can be computed.
        self._parted: set[Value] = set()  # The results of nests that have several tiles.
        for op in self._ops:
            axes = self.axes(op)
            can_wait = len(op.results) == 1 and not op.effectful and op.result not in self.stored
            is_large = can_wait and self.budget.is_large(op.result.shape) and _streams(axes)
            if is_large and (work := self._work(op, self._lazy)).depth <= _MOST_LAZY:
                self._lazy[op.result] = work
            elif (nest := self._nest([op])).tile != nest.shape or is_accumulated(op, self.budget):
                self._parted.update(op.results)
            elif can_wait and axes.is_pointwise and self._has_parts_of_operands(op):
                self._repeatable[op.result] = self._work(op, self._repeatable)

    def _has_parts_of_operands(self, op: Op) -> bool:
        """Whether parts of its operands are to be had without storing more than its result."""
        return isinstance(op, BroadcastOp) or all(
            x.is_ref or not x.ndim or x in self._repeatable or self.is_in_memory(x)
            for x in op.operands
        )

    def is_in_memory(self, value: Value) -> bool:
        return value in self.stored or value in self._parted

    def _work(self, op: Op, known: dict[Value, _Work]) -> _Work:
        parts = [known[x] for x in op.operands if x in known]
        if isinstance(op, DotOp):  # The dots behind its operands are stored.
            return _Work(frozenset([op]), 1 + max((x.depth for x in parts), default=0))
        return _Work(
            frozenset[Op]().union(*(x.dots for x in parts)),
            1 + max((x.depth for x in parts), default=0),
            bool(op.cost.transcendentals) or any(x.is_heavy for x in parts),
        )

    # Nests

    def _nest(self, members: list[Op]) -> Nest:
        first, budget = self.axes(members[0]), self.budget
        dots = frozenset[Op]().union(*(self._work(op, self._lazy).dots for op in members))
        if is_accumulated(first.op, budget):
            first = _elementwise_over(first.op)
        tile = list(first.domain)

        def cuttable(limit: Budget) -> list[int]:
            """The free axes of those arrays that are still too large."""
            box = _any_tile(first.domain, tile, None)
            boxes = [box, *first.of_results(box)[1:]]
            if not isinstance(first.op, DotOp):
                boxes += [
                    y for x, y in zip(first.op.operands, first.of_operands(box)) if not x.is_ref
                ]
            large = [each for each in boxes if limit.is_large(sizes_of(each))]
            return [
                a for a in sorted(first.free) if tile[a] > 1 and any(box[a] in x for x in large)
            ]

        if cuttable(budget):
            while axes := cuttable(budget.for_loop(len(dots))):
                halve_one(tile, axes)
        return Nest(members, first.domain, tuple(tile))

    def _form_nests(self, region: Region) -> None:
        waiting = [op for op in region.ops if not any(x in self._lazy for x in op.results)]
        done: set[Op] = set()
        for position, op in enumerate(waiting):
            if op in done:
                continue
            nest = self._nest([op])
            if nest.tile != nest.shape and self._can_share(op):
                later = [x for x in waiting[position + 1 :][:_MOST_PASSED] if x not in done]
                nest = self._with_later_ops(nest, later)
            self.nests[op] = nest
            done.update(nest.members, nest.early)

    def _can_share(self, op: Op) -> bool:
        is_plain = _streams(self.axes(op)) or is_accumulated(op, self.budget)
        return is_plain and not _is_unusual(op)

    def _with_later_ops(self, nest: Nest, later: Sequence[Op]) -> Nest:
        passed: list[Op] = []
        for op in later:
            if op.regions or _is_unusual(op) or len(nest.members) == _MOST_MEMBERS:
                break
            own = self._nest([op])
            is_alike = own.shape == nest.shape and own.tile != own.shape and self._can_share(op)
            if is_alike and (joined := self._joined(nest, op, passed)):
                nest, passed = joined, [x for x in passed if x not in joined.early]
            else:
                passed.append(op)
        return nest

    def _joined(self, nest: Nest, op: Op, passed: list[Op]) -> Nest | None:
        """The nest with `op` too, if they have a tile in common and `op` can pass the others."""
        new = self._nest([*nest.members, op])
        *others, own = needs = [self._needs(x, new) for x in new.members]
        results = {x: each for each in new.members for x in each.results}
        made = {(x, new.box) for x, op in results.items() if not is_accumulated(op, self.budget)}
        used = made.union(*(x.computed.keys() | x.given.keys() for x in others))
        common = (x for x, box in (*own.computed, *own.given) if (x, box) in used)
        if not any(self.budget.is_large(x.shape) for x in common):
            return None  # They share no large value.
        if any(x in results and (x, box) not in made for each in needs for x, box in each.given):
            return None  # One needs another tile of a member's result.
        if any(not each.repeated.isdisjoint(results) for each in needs):
            return None  # Several tiles would need the same part of a member's result.
        wanted, early = {x for x, _ in own.given}, list[Op]()
        for each in reversed(passed):
            if not wanted.isdisjoint(each.results):
                if each.effectful or any(map(self._is_tiled, (*each.operands, *each.results))):
                    return None
                if not results.keys().isdisjoint(each.operands) or isinstance(each, DotOp):
                    return None
                early.insert(0, each)
                wanted.update(each.operands)
        reads = own.memories | self._order.memories(x for each in early for x in each.reads)
        writes = self._order.memories(op.writes)
        for each in (*nest.members, *passed):
            if not (reads | writes).isdisjoint(self._order.memories(each.writes)):
                return None  # It would pass a write.
            if writes and not writes.isdisjoint(self._needs(each, self._nest([each])).memories):
                return None  # Its own write would pass a read.
        new.early = [*nest.early, *early]
        return new

    def _is_tiled(self, value: Value) -> bool:
        return value in self._lazy or value in self._parted

    # What a nest needs

    def _needs(self, user: Op, nest: Nest) -> _Needs:
        needs = _Needs(memories=self._order.memories(user.reads))
        # Each entry also says whether the nest's tiles need that part of the value only once.
        if is_accumulated(user, self.budget):
            pending = [(user.operand, nest.box, True)]
        else:
            pending = self._operands(user, nest.box, True)
        seen = set()
        while pending:
            if (entry := pending.pop()) in seen:
                continue
            seen.add(entry)
            value, box, is_once = entry
            op, is_lazy = value.producer, value in self._lazy
            if self.is_in_memory(value) or (box == whole(value.shape) and not is_lazy):
                needs.given[value, box] = None
                needs.repeated.update(() if is_once else [value])
                continue
            work = self._lazy.get(value) or self._repeatable.get(value)
            is_once = is_once and is_lazy and self._order.is_beside(value, user)
            is_worthwhile = work and (is_once or work.is_cheap or isinstance(op, BroadcastOp))
            if op is None or not is_worthwhile or self._is_stale(op, box, user, nest):
                needs.given[value, box] = None
                needs.to_store.add(value)
                continue
            needs.computed[value, box] = None
            needs.memories |= self._order.memories(op.reads)
            pending += self._operands(op, box, is_once)
        return needs

    def _operands(self, op: Op, box: Box, is_once: bool) -> list[tuple[Value, Box, bool]]:
        axes = self.axes(op)
        if isinstance(op, DotOp) and axes.op.rule is None:
            summed = _any_tile(depths_of(op), self.budget.slab(op, sizes_of(box)), op)
            return [(x, each, False) for x, each in zip(op.operands, dot_boxes(op, box, summed))]
        loops = {window for window in box if window.start != 0}
        return [
            (x, whole(x.shape), False)
            if x.is_ref
            else (x, each, is_once and axes.is_pointwise and loops <= set(each))
            for x, each in zip(op.operands, axes.of_operands(box))
        ]

    def _is_stale(self, load: Op, box: Box, user: Op, nest: Nest) -> bool:
        """Whether `load` might give another value when `user` runs than it did at its own place."""
        if not isinstance(load, LoadOp):
            return False
        if self._order.is_written_between(load, user):
            return True
        overwrites = self._order.memories(load.reads) & self._order.memories(user.writes)
        if not overwrites or nest.tile == nest.shape:
            return False
        assert isinstance(user, AccessOp)
        is_same = (load.ref, load.static_index, box) == (user.ref, user.static_index, nest.box)
        starts = (map(self._forms.of, x.access.index.flatten()[1]) for x in (load, user))
        return not is_same or load.static_index.has_arrays or any(map(operator.ne, *starts))

    def _more_to_store(self) -> set[Value]:
        """What must be stored, and dots that would be repeated. The last of a chain comes first."""
        wanted: set[Value] = set()
        parts: collections.Counter[Value] = collections.Counter()
        for nest in self.nests.values():
            needs = [self._needs(op, nest) for op in nest.members]
            computed = ((x.producer, box) for each in needs for x, box in each.computed)
            nest.dots = {op: box for op, box in computed if isinstance(op, DotOp)}
            needs += [self._needs(op, self._nest([op])) for op in nest.early]
            wanted.update(*(x.to_store for x in needs))
            parts.update(x for x, _ in {part for each in needs for part in each.computed})
        wanted |= {x for x, work in self._lazy.items() if work.dots and parts[x] > 1}
        behind: set[Value] = set()
        for value in reversed(self._lazy):
            if value.producer is not None and (value in wanted or value in behind):
                behind.update(x for x in value.producer.operands if x in self._lazy)
        return wanted - behind


def _streams(axes: Axes) -> bool:
    """Whether any tile of its result can be computed without holding a whole axis of an operand."""
    return axes.is_pointwise or (isinstance(axes.op, DotOp) and bool(axes.free))


def _elementwise_over(reduction: Op) -> Axes:
    axes = tuple(range(reduction.operand.ndim))
    return Axes(reduction, reduction.operand.shape, frozenset(axes), (axes,))


def _is_unusual(op: Op) -> bool:
    """Whether it may order the accesses of this program with those of others."""
    if isinstance(op, AccessOp):
        return op.has(Trait.ATOMIC) or bool(op.params.get("volatile"))
    return op.effectful and not op.regions


class _Order:
    """Where each op stands, and what may be written between two of them."""

    def __init__(self, kernel: Kernel) -> None:
        self._memory = memory_of(kernel)
        self._ops = list(kernel.body.walk())
        self._positions = {op: n for n, op in enumerate(self._ops)}
        self._parents = {x: op for op in self._ops for region in op.regions for x in region.ops}
        self._writes: dict[Value, list[int]] = {
            x: [] for x in self.memories(kernel.body.refs_written())
        }
        for position, op in enumerate(self._ops):
            for memory in self._writes if _is_unusual(op) else self.memories(op.writes):
                self._writes[memory].append(position)

    def memories(self, refs: Iterable[Value]) -> set[Value]:
        return {self._memory.get(ref.root, ref.root) for ref in refs}

    def _around(self, op: Op | None) -> list[Op]:
        """The ops in whose regions it is, the innermost first."""
        found = []
        while (op := self._parents.get(op)) is not None:  # type: ignore[arg-type]
            found.append(op)
        return found

    def _entered(self, source: Op | None, user: Op) -> list[Op]:
        """The loops that are around `user`, and not around `source`."""
        outer = self._around(source)
        return [x for x in self._around(user) if isinstance(x, LoopOp) and x not in outer]

    def is_beside(self, value: Value, user: Op) -> bool:
        """Whether `user` runs at most once for each time that `value` is computed."""
        return not self._entered(value.producer, user)

    def is_written_between(self, load: Op, user: Op) -> bool:
        end = self._positions[user]
        for loop in self._entered(load, user)[-1:]:  # An earlier iteration runs all of the loop.
            end = self._positions[loop] + 1 + sum(1 for x in loop.regions for _ in x.walk())
        (memory,) = self.memories(load.reads)
        return any(self._positions[load] < n < end for n in self._writes.get(memory, ()))
